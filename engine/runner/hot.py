"""The books of the hot buffers, which the kernels keep on the device."""

import numpy as np
import torch
from torch import Tensor

from spillgate.engine.arena import Arena
from spillgate.engine.runner.inputs import Capacity
from spillgate.kernels.interface import HotBuffers


class HotBooks:
    def __init__(self, capacity: Capacity, selections: int, static: Arena) -> None:
        self.state = static.take(capacity.sequences, selections, 2, capacity.hot_rows, dtype=torch.int32)
        self.counts = static.take(selections, 4, dtype=torch.int32)  # one spare, to align them
        self.buffers = [HotBuffers(self.state[:, at], self.counts[at, :3]) for at in range(selections)]


class Tally:
    """For each selection: the rows that were resident, hits and misses, as of the last step that was collected."""

    def __init__(self, books: HotBooks, staging: Tensor) -> None:
        self.totals = np.zeros(books.counts.shape, np.int64)
        self._counts, self._mirror = books.counts, staging.view(torch.int32).view(books.counts.shape).zero_()

    def download(self) -> None:
        self._mirror.copy_(self._counts, non_blocking=True)

    def update(self) -> None:
        """The device's counts wrap around, but not within a step. So a later step's download does no harm."""
        self.totals += (self._mirror.numpy() - self.totals) % 2**32
