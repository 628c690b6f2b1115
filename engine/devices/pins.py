"""Pins a block of host memory in pieces, as copies come to need them. All at once, it would hold up start-up."""

import threading
from collections.abc import Callable
from itertools import pairwise

from torch import Tensor

PIECE = 64 << 20  # pinning one takes some milliseconds, during which the driver may hold up launches

Pairs = list[tuple[Tensor, Tensor]]


class Pins:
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
