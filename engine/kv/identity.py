"""Names all that shapes a page's bytes apart from its tokens, so that a stored page is found by no other model."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from spillgate.engine.kv.page_files import PageFiles

_CACHE = "digests.json"
Digests = PageFiles


class Sources:
    """The files that a model is being loaded from, as they are now."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: _stamp(path) for path in paths}

    def digests(self, files: PageFiles) -> list[str]:
        """Each file's SHA-256. Hashing weights takes seconds a gigabyte, so it is done once for each file."""
        try:
            known = dict(json.loads((files.folder / _CACHE).read_bytes()))
        except (OSError, ValueError, TypeError):
            known = {}
        for path, stamp in self._stamps.items():
            if not isinstance(known.get(stamp), str):
                with path.open("rb") as file:
                    known[stamp] = hashlib.file_digest(file, "sha256").hexdigest()
                if _stamp(path) != stamp:
                    raise OSError(f"{path} changed after it was loaded")
                files.replace(_CACHE, json.dumps(known).encode())
        return [known[stamp] for stamp in self._stamps.values()]


def identity(facts: dict[str, object]) -> bytes:
    """Stored pages are named by this. A fact that is added must be left out while it has its old value."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True, separators=(",", ":")).encode()).digest()


def _stamp(path: Path) -> str:
    about = path.stat()
    return f"{path.resolve()}:{about.st_ino}:{about.st_size}:{about.st_mtime_ns}:{about.st_ctime_ns}"
