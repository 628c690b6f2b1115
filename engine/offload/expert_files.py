"""A model's experts on disk: a file for each, in the format of a stored page and the layout of its kernels."""

import fcntl
import logging
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from spillgate.engine.errors import StartupError, format_bytes
from spillgate.engine.offload.format import HEADER_BYTES, VERSION, make_private_folder, page_header, page_name

logger = logging.getLogger(__name__)

_KEPT_SECONDS = 30 * 86400  # a folder that nobody has used for so long is deleted
_SPARE_BYTES = 64 << 20


class ExpertFiles:
    """Any number of processes may share the folder, as they would all write the same bytes."""

    def __init__(self, parent: Path, identity: bytes, names: Sequence[str], sizes: Sequence[int]) -> None:
        """`identity` covers all that decides the bytes. `sizes` are the files', headers included."""
        self.folder = parent / f"spillgate-experts-v{VERSION}" / identity.hex()
        self.paths, self.sizes = [f"{self.folder}/{name}" for name in names], sizes
        self._names = [page_name(identity, name.encode()) for name in names]
        try:
            parent.mkdir(parents=True, exist_ok=True)
            for folder in self.folder.parent, self.folder:
                make_private_folder(folder, "--expert-disk-dir")
            self._lock = os.open(self.folder / "lock", os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_SH)
            os.utime(self._lock)
        except OSError as error:
            raise StartupError(f"--expert-disk-dir: cannot use {self.folder}: {error.strerror}") from error

    def missing(self) -> list[int]:
        """Those with no file of their size. What is in a file is checked whenever it is read."""
        with os.scandir(self.folder) as entries:
            found = {entry.path: entry.stat().st_size for entry in entries if not entry.name.startswith("partial")}
        return [expert for expert, path in enumerate(self.paths) if found.get(path) != self.sizes[expert]]

    def make_room(self, needed: int) -> None:
        """Delete other folders that no server has open: the long unused, then the oldest until there is room."""
        locks = []
        for lock in self.folder.parent.glob("*/lock"):
            with suppress(OSError):
                locks.append((lock.stat().st_mtime, lock))
        for used_at, lock in sorted(locks):
            if used_at < time.time() - _KEPT_SECONDS or self._free() < needed:
                with suppress(OSError), lock.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    logger.info("Deleting the unused experts in %s", lock.parent)
                    shutil.rmtree(lock.parent)
        if (free := self._free()) < needed:
            raise StartupError(
                f"the experts need {format_bytes(needed)} of disk, but {self.folder.parent} has only "
                f"{format_bytes(max(free, 0))} free; give another --expert-disk-dir"
            )

    def write(self, expert: int, record: memoryview) -> None:
        """A file appears whole or not at all. There is no fsync: after a power cut, the checksum tells."""
        payload, partial = record[HEADER_BYTES : self.sizes[expert]], self.folder / f"partial-{os.urandom(8).hex()}"
        try:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            with partial.open("xb") as file:
                file.writelines([page_header(self._names[expert], payload), payload])
                file.flush()
                if hasattr(os, "posix_fadvise"):  # it starts the write-back, which a direct read would wait for
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            partial.replace(self.paths[expert])
        finally:
            partial.unlink(missing_ok=True)

    def read(self, expert: int, record: memoryview) -> str | None:
        """Plainly, as a file system may decline direct reads. Returns what is wrong with the file, if anything."""
        try:
            with open(self.paths[expert], "rb") as file:  # noqa: PTH123
                size = file.readinto(record[: self.sizes[expert]])
        except OSError as error:
            return "missing" if isinstance(error, FileNotFoundError) else f"unreadable ({error.strerror})"
        return None if self.is_whole(expert, record, size) else "damaged"

    def is_whole(self, expert: int, record: memoryview, size: int) -> bool:
        header, payload = record[:HEADER_BYTES], record[HEADER_BYTES:size]
        return size == self.sizes[expert] and header == page_header(self._names[expert], payload)

    def close(self, delete: bool = False) -> None:
        if delete:
            shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):
            os.utime(self._lock)
        os.close(self._lock)

    def _free(self) -> int:
        return shutil.disk_usage(self.folder).free - _SPARE_BYTES
