"""A table that is too large to load. It stays in its file, and the system keeps the rows in use in host memory."""

import ctypes
import json
import logging
import mmap
import os
import threading
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

logger = logging.getLogger(__name__)

_CHUNK = 16 << 20


class MappedRows:
    """A safetensors matrix, as rows of bytes. The mapping is read-only, so it counts against no limit on memory."""

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        length = int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        entry = json.loads(os.pread(self._descriptor, length, 8))[name]
        self.dtype: str = entry["dtype"]
        self.shape: tuple[int, ...] = tuple(entry["shape"])
        self._start, stop = (8 + length + offset for offset in entry["data_offsets"])
        self._stamp, self._memory = self._stamp_now(), mmap.mmap(self._descriptor, 0, prot=mmap.PROT_READ)
        self._memory.madvise(mmap.MADV_RANDOM)  # or each row would bring many of its neighbours
        self.rows = np.frombuffer(self._memory, np.uint8, stop - self._start, self._start).reshape(self.shape[0], -1)

    def ask_for(self, index: NDArray[np.int64]) -> None:
        """Have the disk begin on all these rows at once. Reading them would wait for one after another."""
        width, advise = self.rows.shape[1], self._memory.madvise
        for at in (self._start + index.ravel() * width).tolist():
            advise(mmap.MADV_WILLNEED, at - at % mmap.PAGESIZE, at % mmap.PAGESIZE + width)

    def require_unchanged(self) -> None:
        """A file that is deleted or replaced stays ours, but one that is written over does not."""
        if self._stamp_now() != self._stamp:
            raise RuntimeError(f"{self._path} was written to while it is being served; restart to use it")

    def keep_resident(self) -> None:
        """Read it all in the background, and lock it in memory if that is allowed."""
        threading.Thread(target=_lock, args=[weakref.ref(self)], name="spillgate-engram", daemon=True).start()

    def _stamp_now(self) -> tuple[int, int]:
        about = os.fstat(self._descriptor)
        return about.st_size, about.st_mtime_ns


def _lock(reference: "weakref.ref[MappedRows]") -> None:
    """It ends early if the table is dropped."""
    buffer, done, locks = bytearray(_CHUNK), 0, True
    while (table := reference()) and done < table.rows.nbytes:
        os.preadv(table._descriptor, [buffer], table._start + done)  # fills the cache much faster than page faults
        address, size = table.rows.ctypes.data + done, min(_CHUNK, table.rows.nbytes - done)
        if locks and ctypes.CDLL(None).mlock(ctypes.c_void_p(address), ctypes.c_size_t(size)):
            logger.warning("%s is read into memory but not locked there, which `ulimit -l` would allow", table._path)
            locks = False
        done += size
        del table
