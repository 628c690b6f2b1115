"""Sequence parallelism: in a large step, each tensor-parallel rank sums, adds and norms only its own run of rows.

The all-reduce after a block becomes a reduce-scatter, and the normed rows are gathered for the next block.
"""

import torch
from torch import Tensor

from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.sharding import RankInfo
from spillgate.kernels.types import Norm

# A rank is spared a few passes over the others' rows, and waits for one more collective. So many bytes pay for that.
LEAST_SPARED = {"cpu": 256 << 10, "cuda": 16 << 20}


def is_worth_dividing(shard: RankInfo, hidden: Tensor) -> bool:
    """A step that is only measured counts as a CPU's, which asks more of the arena."""
    spared = hidden.nbytes - hidden.nbytes // shard.size
    return shard.size > 1 and spared >= LEAST_SPARED["cuda" if hidden.is_cuda else "cpu"]


class DividedStream:
    """The residual stream, of which this rank keeps a run. Blocks read and replace `hidden`, which has all rows."""

    def __init__(self, step: ForwardBatch, shard: RankInfo, residual: Tensor, hidden: Tensor) -> None:
        (rows, width), take = hidden.shape, step.arena.take
        most = -(-rows // shard.size)
        self._step, self._shard, self._live = step, shard, take(1, dtype=torch.int32)
        self._runs = take(shard.size * most, width, dtype=hidden.dtype)
        self._residual, self._update = (take(most, width, dtype=hidden.dtype) for _ in range(2))
        self.hidden = self._runs[:rows]
        step.copy(self.hidden, hidden)
        step.kernels.call(self._take_ours, residual)

    def add_and_norm(self, output_norm: Norm | None, norm: Norm) -> None:
        """`hidden` has this rank's part of a block's update."""
        kernels, update = self._step.kernels, self._update
        kernels.call(self._add_up)
        if output_norm:
            kernels.add_rms_norm(update, update, None, output_norm, self._live)
        kernels.add_rms_norm(update, self._residual, update if norm.update_scale else None, norm, self._live)
        kernels.call(self._gather, self._runs, update)

    def copy_residual(self, out: Tensor) -> None:
        with self._step.arena.frame():
            runs = self._step.arena.take(*self._runs.shape, dtype=out.dtype)
            self._step.kernels.call(self._gather, runs, self._residual)
            self._step.copy(out, runs)

    def _by_rank(self, runs: Tensor) -> Tensor:
        """The runs are as short as the rows that are sent allow."""
        each = -(-self._shard.rows(self.hidden, self._step.batch.rows.live) // self._shard.size)
        return runs[: self._shard.size * each].view(self._shard.size, each, runs.shape[1])

    def _take_ours(self, residual: Tensor) -> None:
        each = self._by_rank(self._runs).shape[1]
        ours = residual[self._shard.rank * each :][:each]
        self._residual[: len(ours)] = ours
        torch.sub(self._step.batch.rows.live, self._shard.rank * each, out=self._live).clamp_(0, len(ours))

    def _add_up(self) -> None:
        parts = self._by_rank(self._runs)
        self._shard.reduce_scatter(self._update[: parts.shape[1]], parts)

    def _gather(self, runs: Tensor, ours: Tensor) -> None:
        by_rank = self._by_rank(runs)
        self._shard.all_gather(by_rank, ours[: by_rank.shape[1]])
