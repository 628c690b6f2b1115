"""The disk tier's folder and file format, version 1. docs/kv-cache.md describes both. Any thread may call in here."""

import fcntl
import os
import re
import stat
import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from spillgate.engine.errors import StartupError
from spillgate.engine.kv.checksums import crc32

VERSION = 1
_MAGIC = b"SPGKV\0"
_HEADER = struct.Struct("<6sH32sQI12x")  # magic, version, name, payload length, the payload's CRC-32
_PAGE_FILE = re.compile(r"[0-9a-f]{64}")


class DamagedPageError(Exception):
    pass


def size_on_disk(page_bytes: int) -> int:
    return _whole_blocks(_HEADER.size + page_bytes)


class PageFiles:
    """A file for each page. They hold users' prompts in effect, so only their owner may enter the folder."""

    def __init__(self, parent: Path) -> None:
        self.folder = parent / f"spillgate-kv-v{VERSION}"
        try:
            parent.mkdir(parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)
            found = self.folder.lstat()
            if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
                raise StartupError(f"--kv-disk-dir: {self.folder} is a link, or belongs to another user")
            self.folder.chmod(0o700)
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
    return _HEADER.pack(_MAGIC, VERSION, name, len(page), crc32(page))


def _whole_blocks(size: int) -> int:
    return -(-size // 4096) * 4096
