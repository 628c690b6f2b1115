"""How stored pages are named and laid out, in version 1 of docs/formats.md. Any thread may call in here."""

import fcntl
import hashlib
import json
import os
import re
import stat
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from spillgate.engine.errors import StartupError
from spillgate.engine.offload.direct_io import DirectReader, is_cached, pieces_of

try:  # every page that leaves the process is summed on both sides, which this does four times as fast
    from zlib_ng.zlib_ng import adler32, crc32
except ImportError:  # the engine also runs with nothing but torch and transformers
    from zlib import adler32, crc32

__all__ = ["adler32", "crc32"]

_MOST_DIGESTS = 4096
_CACHED_TOGETHER = 16  # neighbours are written and read together, and asking about each would slow a load

VERSION = 1
_MAGIC = b"SPGKV\0"
_HEADER = struct.Struct("<6sH32sQI12x")  # magic, version, name, payload length, the payload's CRC-32
HEADER_BYTES = _HEADER.size
_PAGE_FILE = re.compile(r"[0-9a-f]{64}")


def cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (it never raises)
    return Path(cache, "spillgate")


class Digests:
    """The SHA-256 of files, by their stamps. Hashing weights takes seconds a gigabyte, so a folder remembers them."""

    def __init__(self, folder: Path | None) -> None:
        """Without a folder, the user's cache is used."""
        self._path = (folder or cache_folder()) / "digests.json"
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


class DamagedPageError(Exception):
    pass


def size_on_disk(page_bytes: int) -> int:
    return _whole_blocks(_HEADER.size + page_bytes)


def make_private_folder(folder: Path, flag: str) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise StartupError(f"{flag}: {folder} is a link, or belongs to another user")
    folder.chmod(0o700)


class PageFiles:
    """A file for each page. They hold users' prompts in effect, so only their owner may enter the folder."""

    def __init__(self, parent: Path) -> None:
        self.folder = parent / f"spillgate-kv-v{VERSION}"
        try:
            parent.mkdir(parents=True, exist_ok=True)
            make_private_folder(self.folder, "--kv-disk-dir")
            self._lock = os.open(self.folder / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        except OSError as error:
            raise StartupError(f"--kv-disk-dir: cannot use {self.folder}: {error.strerror}") from error
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the kernel drops it however we end
        except OSError as error:
            self.close()
            cause = "another server is using it" if isinstance(error, BlockingIOError) else error.strerror
            raise StartupError(f"--kv-disk-dir: cannot lock {self.folder}: {cause}; give each its own") from error

    def scan(self) -> list[tuple[bytes, int]]:
        """Every page's name and size on disk, least recently used first."""
        with os.scandir(self.folder) as entries:
            found = [(entry.stat(), entry.name) for entry in entries if _PAGE_FILE.fullmatch(entry.name)]
        found.sort(key=lambda each: each[0].st_mtime_ns)
        return [(bytes.fromhex(name), _whole_blocks(about.st_size)) for about, name in found]

    def write(self, name: bytes, page: memoryview, used_at: int) -> None:
        """For one thread only. There is no fsync: after a power cut, the checksum tells."""
        self.replace(name.hex(), page_header(name, page), page)
        self.touch([(name, used_at)])

    def replace(self, file_name: str, *parts: bytes | memoryview) -> None:
        """A file appears whole or not at all."""
        partial = self.folder / "partial"
        try:
            with os.fdopen(os.open(partial, os.O_CREAT | os.O_TRUNC | os.O_WRONLY, 0o600), "wb") as file:
                file.writelines(parts)
            partial.replace(self.folder / file_name)
        except OSError:
            with suppress(OSError):
                partial.unlink()
            raise

    def read(self, name: bytes, page: memoryview) -> None:
        """If this raises, `page` holds garbage."""
        header = bytearray(_HEADER.size)
        with (self.folder / name.hex()).open("rb", buffering=0) as file:
            size = os.readv(file.fileno(), [header, page, bytearray(1)])  # the last catches a file that is too long
        if size != len(header) + len(page) or header != page_header(name, page):
            raise DamagedPageError

    def read_uncached(self, reader: DirectReader, names: list[bytes], pages: Sequence[memoryview]) -> set[int]:
        """Fill those pages that the OS has not cached, and say which came whole. `read` must try the others."""
        paths = [f"{self.folder}/{name.hex()}" for name in names]
        cached = list(map(is_cached, paths[::_CACHED_TOGETHER]))
        wanted = [at for at in range(len(names)) if not cached[at // _CACHED_TOGETHER]]
        spans = pieces_of(_HEADER.size + len(pages[0]) + 1)  # a byte more catches a file that is too long
        pieces = reader.read((paths[at], *span) for at in wanted for span in spans)
        return {at for at in wanted if _assemble(names[at], pages[at], islice(pieces, len(spans)))}

    def touch(self, uses: Iterable[tuple[bytes, int]]) -> None:
        """Note when each page was last used, in nanoseconds since 1970."""
        for name, used_at in uses:
            with suppress(FileNotFoundError):
                os.utime(self.folder / name.hex(), ns=(used_at, used_at))

    def delete(self, names: Iterable[bytes]) -> None:
        for name in names:
            (self.folder / name.hex()).unlink(missing_ok=True)

    def close(self) -> None:
        os.close(self._lock)


def page_header(name: bytes, page: memoryview) -> bytes:
    return _header(name, len(page), crc32(page))


def _header(name: bytes, length: int, checksum: int) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, name, length, checksum)


def _assemble(name: bytes, page: memoryview, pieces: Iterable[memoryview]) -> bool:
    """Fill `page` from all the pieces of its file, and say whether it is whole."""
    header, length, checksum = b"", 0, 0
    for piece in pieces:
        if not header:
            header, piece = bytes(piece[: _HEADER.size]), piece[_HEADER.size :]
        if length + len(piece) <= len(page):
            page[length : length + len(piece)] = piece
        length, checksum = length + len(piece), crc32(piece, checksum)
    return length == len(page) and header == _header(name, length, checksum)


def _whole_blocks(size: int) -> int:
    return -(-size // 4096) * 4096
