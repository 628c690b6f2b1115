"""Names all that shapes a page's bytes apart from its tokens, so that a stored page is found by no other model."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_MOST_DIGESTS = 4096


class Digests:
    """The SHA-256 of files, by their stamps. Hashing weights takes seconds a gigabyte, so a folder remembers them."""

    def __init__(self, folder: Path | None) -> None:
        """Without a folder, the user's cache is used."""
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (it never raises)
        self._path = (folder or Path(cache, "spillgate")) / "digests.json"
        try:
            self._known = dict(json.loads(self._path.read_bytes()))
        except (OSError, ValueError, TypeError):
            self._known = {}

    def of(self, path: Path, stamp: str) -> str:
        if not isinstance(self._known.get(stamp), str):
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            if _stamp(path) != stamp:
                raise OSError(f"{path} changed after it was loaded")
            self._known[stamp] = digest
            with suppress(OSError):  # the next start is then slower, and that is all
                self._save()
        return str(self._known[stamp])

    def _save(self) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = self._path.with_suffix(f".{os.getpid()}")  # replicas may share the folder
        partial.write_text(json.dumps(dict(list(self._known.items())[-_MOST_DIGESTS:])))
        partial.replace(self._path)


class Sources:
    """The files that a model is being loaded from, as they are now."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: _stamp(path) for path in paths}

    @property
    def paths(self) -> list[Path]:
        return list(self._stamps)

    def digests(self, known: Digests) -> list[str]:
        return [known.of(path, stamp) for path, stamp in self._stamps.items()]


def identity(facts: dict[str, object]) -> bytes:
    """Stored pages are named by this. A fact that is added must be left out while it has its old value."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True, separators=(",", ":")).encode()).digest()


def page_name(identity: bytes, key: bytes) -> bytes:
    return hashlib.sha256(identity + key).digest()


def _stamp(path: Path) -> str:
    about = path.stat()
    return f"{path.resolve()}:{about.st_ino}:{about.st_size}:{about.st_mtime_ns}:{about.st_ctime_ns}"
