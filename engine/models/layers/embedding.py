"""Embeddings and heads. With several ranks, each holds a run of their rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from spillgate.engine.devices.arena import Arena
from spillgate.engine.models.sharding import RankInfo, ShardedDim
from spillgate.engine.models.weights import Weights
from spillgate.kernels.interface import Kernels
from spillgate.kernels.slots import HEADER_WORDS
from spillgate.kernels.types import Matrix, Rows


@dataclass(frozen=True, kw_only=True)
class VocabParallelMatrix(Matrix):
    tokens: ShardedDim
    shard: RankInfo

    def join(self, out: Tensor, parts: Tensor) -> None:
        """From each rank's logits to the whole vocabulary's."""
        torch.cat([part[:, self.tokens.overlap(rank) :] for rank, part in enumerate(parts)], 1, out=out)


def load_vocabulary(weights: Weights, shard: RankInfo, module: str, size: int, width: int) -> Matrix:
    matrix = weights.vocabulary(module, tokens := shard.cut(size), width)
    return VocabParallelMatrix(**vars(matrix), tokens=tokens, shard=shard) if isinstance(tokens, ShardedDim) else matrix


def embed(kernels: Kernels, arena: Arena, out: Tensor, table: Matrix, slot_table: Tensor, rows: Rows) -> None:
    if not isinstance(table, VocabParallelMatrix):
        kernels.embed(out, table, slot_table, rows)
        return
    with arena.frame():
        # A slot table of one sequence, whose tokens are the step's as this rank numbers them. Its width is rounded,
        # as Triton compiles a kernel anew for a stride that is aligned otherwise.
        local = arena.take(1, -(-(HEADER_WORDS + len(out)) // 16) * 16, dtype=torch.int32)
        places = Rows(rows.live, *(arena.take(len(out), dtype=torch.int32) for _ in range(2)))
        foreign = arena.take(len(out), dtype=torch.bool)
        kernels.call(_renumber, local[0, HEADER_WORDS:][: len(out)], places, foreign, table.tokens, slot_table, rows)
        kernels.embed(out, table, local, places)
        kernels.call(_add_up_own, out, foreign, table.shard, rows.live)


def project(kernels: Kernels, arena: Arena, out: Tensor, x: Tensor, head: Matrix, live: Tensor) -> None:
    """All the logits, on every rank."""
    if not isinstance(head, VocabParallelMatrix):
        kernels.linear(out, x, head, None, live)
        return
    with arena.frame():
        ours = arena.take(len(x), head.outputs, dtype=out.dtype)
        kernels.linear(ours, x, head, None, live)
        kernels.call(_collect, out, arena.take(head.shard.size * ours.numel(), dtype=out.dtype), ours, head, live)


def _renumber(out: Tensor, places: Rows, foreign: Tensor, ours: ShardedDim, slot_table: Tensor, rows: Rows) -> None:
    table = slot_table[:, HEADER_WORDS:]  # rows of padding point anywhere
    tokens = table[rows.slots.clamp(0, len(table) - 1), rows.positions.clamp(0, table.shape[1] - 1)] - ours.start
    torch.logical_or(tokens < ours.overlap(ours.rank), tokens >= int(ours), out=foreign)
    torch.clamp(tokens, 0, ours - 1, out=out)
    places.slots.zero_()
    torch.arange(len(out), out=places.positions)


def _add_up_own(out: Tensor, foreign: Tensor, shard: RankInfo, live: Tensor) -> None:
    shard.all_reduce(out.masked_fill_(foreign[:, None], 0), live)


def _collect(out: Tensor, buffer: Tensor, ours: Tensor, head: VocabParallelMatrix, live: Tensor) -> None:
    ours = ours[: head.shard.rows(ours, live)]
    parts = buffer[: head.shard.size * ours.numel()].view(head.shard.size, *ours.shape)
    head.shard.all_gather(parts, ours)
    head.join(out[: len(ours)], parts)
