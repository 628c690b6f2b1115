"""Reads many small files at the disk's rate: past the OS's cache, and several at a time, by Linux's AIO.

Filling that cache takes longer than a fast disk does, and so does waking a thread for each file. io_uring would serve
too, but containers seldom allow it.
"""

import ctypes
import errno
import mmap
import os
import platform
import struct
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import cycle, islice

from spillgate.engine.devices.host_memory import map_memory

_PIECE_BYTES = 512 << 10  # at most; a piece then stays in a core's cache while it is copied and summed
_BATCH, _BATCHES = 4, 2  # the disk works on one batch while the caller has the other

_SYSCALLS = {  # libc has no functions for them
    "x86_64": {"io_setup": 206, "io_destroy": 207, "io_submit": 209, "io_getevents": 208},
    "aarch64": {"io_setup": 0, "io_destroy": 1, "io_submit": 2, "io_getevents": 4},
}.get(platform.machine() if sys.platform == "linux" else "", {})
_IOCB = struct.Struct("<Q12xIQQq16x")  # of a read: our tag, the descriptor, the buffer, its length, the offset
_EVENT = struct.Struct("<Q8xq8x")  # the tag, and the bytes read or a negative error

_libc = ctypes.CDLL(None, use_errno=True)

Piece = tuple[str, int, int]  # a path, an offset and a length


def pieces_of(size: int) -> list[tuple[int, int]]:
    """Offsets and lengths that cover a file's first `size` bytes, in the whole blocks that direct I/O needs."""
    size += -size % mmap.PAGESIZE
    return [(offset, min(_PIECE_BYTES, size - offset)) for offset in range(0, size, _PIECE_BYTES)]


def is_cached(path: str) -> bool:
    """Whether the OS has the start of the file in memory. If it will not say, the answer is yes."""
    resident = ctypes.c_uint8(1)
    with (
        suppress(OSError, ValueError),
        open(path, "rb", buffering=0) as file,  # noqa: PTH123
        mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_COPY) as start,
    ):
        _libc.mincore(ctypes.byref(ctypes.c_char.from_buffer(start)), ctypes.c_size_t(1), ctypes.byref(resident))
    return bool(resident.value & 1)


class DirectReader:
    """For one thread."""

    def __init__(self) -> None:
        self._batches: list[_Batch] = []

    def read(self, pieces: Iterable[Piece]) -> Iterator[memoryview]:
        """Each one's bytes, valid until the next are taken. There are none if it cannot be read in this way."""
        self._batches = self._batches or [_Batch() for _ in range(_BATCHES)]
        pieces, submitted = iter(pieces), deque[_Batch]()
        for batch in cycle(self._batches):
            if len(submitted) == _BATCHES:
                yield from submitted.popleft().wait()
            if not (some := list(islice(pieces, _BATCH))):
                break
            batch.submit(some)
            submitted.append(batch)
        for batch in submitted:
            yield from batch.wait()

    def close(self) -> None:
        while self._batches:
            self._batches.pop().close()


class ReadQueue:
    """Reads into the caller's aligned memory, which go on while it works. For one thread at a time."""

    def __init__(self, depth: int) -> None:
        """No more than `depth` may be in flight."""
        self.in_flight: dict[int, int] = {}  # descriptors, by tag
        self._context = ctypes.c_ulong()  # if it stays 0, nothing can be submitted
        self._events = (ctypes.c_char * (depth * _EVENT.size))()
        with suppress(OSError):
            _call("io_setup", depth, ctypes.addressof(self._context))

    def submit(self, reads: Iterable[tuple[int, str, int, int, int]]) -> None:
        """Each is a tag, a Piece and an address. One that cannot be read in this way is never heard of again."""
        opened, blocks, taken = [], [], 0
        for tag, path, offset, length, address in reads if self._context else ():
            try:
                opened.append((tag, descriptor := os.open(path, os.O_RDONLY | os.O_DIRECT)))
            except OSError:
                continue
            blocks.append(_IOCB.pack(tag, descriptor, address, length, offset))
        pointers = (ctypes.c_char_p * len(blocks))(*blocks)
        with suppress(OSError):
            taken = _call("io_submit", self._context.value, len(blocks), ctypes.addressof(pointers))
        self.in_flight.update(opened[:taken])
        for _, descriptor in opened[taken:]:
            os.close(descriptor)

    def ended(self, least: int) -> dict[int, int]:
        """Wait for so many. Returns the bytes read, by tag, of all that have ended."""
        sizes: dict[int, int] = {}
        while most := len(self.in_flight):
            try:
                count = _call(
                    "io_getevents", self._context.value, least - len(sizes), most, ctypes.addressof(self._events), 0
                )
            except InterruptedError:
                continue
            for tag, size in islice(_EVENT.iter_unpack(self._events), count):
                os.close(self.in_flight.pop(tag))
                sizes[tag] = max(0, size)
            if len(sizes) >= least:
                break
        return sizes

    def close(self) -> None:
        self.ended(len(self.in_flight))
        with suppress(OSError):
            _call("io_destroy", self._context.value)
        self._context.value = 0


class _Batch:
    """Reads that begin and end together, into aligned memory of their own."""

    def __init__(self) -> None:
        self._memory, self._queue = map_memory(_BATCH * _PIECE_BYTES), ReadQueue(_BATCH)
        self._view = self._memory.numpy().data
        self._count = 0

    def submit(self, pieces: list[Piece]) -> None:
        self.wait()  # for those of a caller who left early
        self._count, start = len(pieces), self._memory.data_ptr()
        self._queue.submit((slot, *piece, start + slot * _PIECE_BYTES) for slot, piece in enumerate(pieces))

    def wait(self) -> list[memoryview]:
        sizes = self._queue.ended(len(self._queue.in_flight))
        return [self._view[slot * _PIECE_BYTES :][: sizes.get(slot, 0)] for slot in range(self._count)]

    def close(self) -> None:
        self._queue.close()


def _call(name: str, *arguments: int) -> int:
    if name not in _SYSCALLS:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if (result := _libc.syscall(*map(ctypes.c_long, (_SYSCALLS[name], *arguments)))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)
