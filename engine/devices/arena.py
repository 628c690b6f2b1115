"""Hands out parts of one block of memory, in stack order."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

ALIGNMENT = 256  # what cuBLAS likes; a multiple of every cache line and vector


class ArenaError(RuntimeError):
    """The arena was asked for more than it has, or used against its rules."""


class Arena:
    def __init__(self, memory: Tensor) -> None:
        self.peak = 0
        self._memory = memory
        self._used = 0

    def fits(self, *sizes: int) -> bool:
        """Whether buffers of these sizes, in bytes, can all be taken."""
        return self._used + sum(map(round_up, sizes)) <= len(self._memory)

    def take(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Uninitialized memory, valid until the enclosing frame ends."""
        size = math.prod(shape) * dtype.itemsize
        if not self.fits(size):
            raise ArenaError(f"{size} bytes were asked of an arena that has {len(self._memory) - self._used} left")
        start = self._used
        self._used += round_up(size)
        self.peak = max(self.peak, self._used)
        return self._memory[start : start + size].view(dtype).view(shape)

    @contextmanager
    def frame(self) -> Iterator[None]:
        mark = self._used
        try:
            yield
        finally:
            self._used = mark


def endless_arena() -> Arena:
    """An arena whose tensors have shapes but no memory."""
    return Arena(torch.empty(2**60, dtype=torch.uint8, device="meta"))


def measure(use: Callable[[Arena], object]) -> int:
    """The size of the smallest arena that `use` can run in."""
    arena = endless_arena()
    use(arena)
    return arena.peak


def round_up(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit
