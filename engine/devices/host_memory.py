"""Large blocks of ordinary memory, private or shared between processes."""

import ctypes
import fcntl
import mmap
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise

import torch
from torch import Tensor

PIECE = 64 << 20  # pinning one takes some milliseconds, during which the driver may hold up launches

Pairs = list[tuple[Tensor, Tensor]]

_HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10
_SEAL_FUTURE_WRITE = 0x10  # no new writable mapping; Python's fcntl lacks the name
_MADV_COLLAPSE = 25  # unlike MADV_HUGEPAGE, it needs no setting to work on shared memory
_MAP_NOW = getattr(mmap, "MAP_POPULATE", 0)  # far quicker than a fault for every few pages

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.mmap.restype = ctypes.c_void_p
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Pins:
    """Pins a block of host memory in pieces, as copies come to need them. All at once, it would hold up start-up."""

    def __init__(self, memory: Tensor, pin: Callable[[Tensor], bool], unpin: Callable[[Tensor], None]) -> None:
        self._memory, self._pin, self._unpin = memory, pin, unpin
        self._pinned: dict[int, Tensor] = {}
        self._refused = False
        self._lock = threading.Lock()

    def ready(self, pairs: Pairs) -> Pairs:
        """The same copies of contiguous bytes, pinned, and cut between pieces: CUDA refuses one that spans two."""
        ready = []
        for pair in pairs:
            offsets = [each.data_ptr() - self._memory.data_ptr() for each in pair]
            if (start := next((at for at in offsets if 0 <= at < len(self._memory)), None)) is None:
                ready.append(pair)
                continue
            target, source = (each.view(-1) for each in pair)
            for low, high in pairwise([0, *range(PIECE - start % PIECE, len(target), PIECE), len(target)]):
                self._require((start + low) // PIECE)
                ready.append((target[low:high], source[low:high]))
        return ready

    def close(self) -> None:
        while self._pinned:
            self._unpin(self._pinned.popitem()[1])

    def _require(self, number: int) -> None:
        if number in self._pinned:
            return
        with self._lock:
            if number not in self._pinned and not self._refused:
                piece = self._memory[number * PIECE : (number + 1) * PIECE]
                if self._pin(piece):
                    self._pinned[number] = piece
                else:
                    self._refused = True  # a limit was met, and copies work without


def map_memory(size: int) -> Tensor:
    """Zeroed memory. The OS supplies each page when it is first written."""
    try:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError from error
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE
    return _on_huge_pages(memory[start : start + size])


def create_shared(size: int) -> int:
    """A descriptor of zeroed memory. It has no name, and Docker's small /dev/shm does not bound it."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("spillgate", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)  # noqa: PTH108
    os.ftruncate(descriptor, size)
    return descriptor


def seal(descriptor: int) -> None:
    """From now on, nobody who is given the descriptor can change the memory."""
    if hasattr(os, "memfd_create"):
        seals = _SEAL_FUTURE_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
        # On huge pages it is mapped a hundred times sooner. If there are none to be had, it stays as it is.
        memory = map_shared(descriptor, os.fstat(descriptor).st_size, writable=False)
        _libc.madvise(memory.data_ptr(), len(memory), _MADV_COLLAPSE)


def map_shared(descriptor: int, size: int, *, writable: bool) -> Tensor:
    if writable:
        return _on_huge_pages(torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8))
    memory = map_memory(size)  # only for its addresses; Python's own mapping would hold on to the descriptor
    remap_shared(memory, descriptor)
    return memory


def remap_shared(memory: Tensor, descriptor: int) -> None:
    _replace(memory, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_NOW, descriptor)


def vacate(memory: Tensor) -> None:
    """Swap what is behind the addresses for untouched, private memory."""
    _replace(memory, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)


def _replace(memory: Tensor, protection: int, flags: int, descriptor: int) -> None:
    address = memory.data_ptr()
    if len(memory) and _libc.mmap(address, len(memory), protection, flags | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _on_huge_pages(memory)


def _on_huge_pages(memory: Tensor) -> Tensor:
    with suppress(AttributeError):  # they spare the weights' stream its TLB misses
        _libc.madvise(memory.data_ptr(), len(memory), mmap.MADV_HUGEPAGE)
    return memory
