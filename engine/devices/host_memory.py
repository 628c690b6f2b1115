"""Large blocks of ordinary memory, private or shared between processes."""

import ctypes
import fcntl
import mmap
import os
import tempfile
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10
_SEAL_FUTURE_WRITE = 0x10  # no new writable mapping; Python's fcntl lacks the name
_MADV_COLLAPSE = 25  # unlike MADV_HUGEPAGE, it needs no setting to work on shared memory
_MAP_NOW = getattr(mmap, "MAP_POPULATE", 0)  # far quicker than a fault for every few pages

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.mmap.restype = ctypes.c_void_p
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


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
