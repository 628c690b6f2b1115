"""Finds a step's rows that stand for images, and has the tower make their embeddings. Cached rows never come here."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spillgate.engine.batch import ScheduledBatch, SeqResult
from spillgate.engine.devices.base import Device
from spillgate.engine.images import Run
from spillgate.engine.models.overlay import Block, Overlay

if TYPE_CHECKING:
    from spillgate.engine.vision.tower import Tower

logger = logging.getLogger(__name__)


class HostOverlay(NamedTuple):
    """Plain enough to be sent to other ranks."""

    rows: NDArray[np.int32]
    bits: NDArray[np.int32]  # of the float32 values
    blocks: Iterable[Iterable[int]]

    def uploaded(self, like: Tensor) -> Overlay:
        values = torch.from_numpy(self.bits).view(torch.float32).view(-1, len(self.rows), like.shape[1])
        rows = torch.from_numpy(self.rows).long()
        return Overlay(rows.to(like.device), values.to(like.device), [Block(*each) for each in self.blocks])


class ImageRows:
    def __init__(self, tower: "Tower", device: Device) -> None:
        self._tower, self._device = tower, device

    def overlay(self, scheduled: ScheduledBatch) -> HostOverlay | None:
        rows, values, blocks, row = list[int](), [], [], 0
        for index, seq in enumerate(scheduled):
            for run in seq.images.within(seq.start, seq.start + seq.length) if seq.images else ():
                assert seq.images
                start, stop = max(run.start, seq.start), min(run.stop, seq.start + seq.length)
                try:
                    values.append(self._embeddings(run)[:, run.first + start - run.start :][:, : stop - start])
                except Exception as error:  # whatever it is, it is this request's alone
                    logger.error("The vision tower failed: %s", error)
                    seq.images.failure = f"the vision tower failed on an image: {error}"
                    break
                rows += range(first := row + start - seq.start, first + stop - start)
                blocks.append(Block(index, first, start, stop))
            row += seq.length
        if not rows:
            return None
        bits = torch.cat(values, 1).float().view(torch.int32).flatten().numpy()
        return HostOverlay(np.array(rows, np.int32), bits, blocks if self._tower.processor.rules.longest_block else [])

    def with_failures(self, scheduled: ScheduledBatch, results: list[SeqResult]) -> list[SeqResult]:
        return [
            SeqResult([], [], [], seq.images.failure) if seq.images and seq.images.failure else result
            for seq, result in zip(scheduled, results, strict=True)
        ]

    def _embeddings(self, run: Run) -> Tensor:
        """On the device's stream, where it takes its turn among the steps."""
        if not self._tower.has(run):
            self._device.submit(partial(self._tower.compute, run))()
        return self._tower.embeddings(run)
