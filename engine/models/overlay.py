"""What images change in a forward pass. A step that has some runs eagerly, so this is plain torch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from spillgate.kernels.reference.layers import read_pages
from spillgate.kernels.types import PagedKV

_KEYS_AT_ONCE = 1024


class Block(NamedTuple):
    """Tokens that see each other. Any of them before `start` are in the cache."""

    sequence: int
    row: int  # of the token at `start`
    start: int
    stop: int


@dataclass(frozen=True)
class Overlay:
    rows: Tensor
    values: Tensor  # [levels, rows, width]: the embeddings, then what is added after each of the first layers
    blocks: list[Block]

    def embed(self, residual: Tensor, scale: float) -> None:
        """The stack multiplies embeddings by `scale`, which is not meant for these."""
        residual[self.rows] = (self.values[0] / scale).to(residual.dtype)

    def add(self, residual: Tensor, level: int) -> None:
        residual[self.rows] += self.values[level].to(residual.dtype)

    def attend(self, out: Tensor, queries: Tensor, kv: PagedKV, scale: float) -> None:
        """Redo the blocks' rows, for which the causal kernel has seen too little."""
        for block in self.blocks:
            rows = slice(block.row, block.row + block.stop - block.start)
            out[rows] = _attend(queries[rows].float() * scale, kv, block)


def _attend(queries: Tensor, kv: PagedKV, block: Block) -> Tensor:
    """A run of keys at a time, so that a long context needs no more memory than a short one."""
    _, kv_heads, page_size, _ = kv.keys.shape
    window, queries = kv.window or block.stop, queries.unflatten(1, (kv_heads, -1))
    oldest = torch.arange(block.start, block.stop, device=queries.device) + 1 - window
    if kv.seen_from is not None:
        oldest = oldest.maximum(kv.seen_from[block.sequence])
    out, total = torch.zeros_like(queries), queries.new_full((*queries.shape[:-1], 1), torch.finfo().min)
    pages = range(max(0, block.start + 1 - window) // page_size, -(-block.stop // page_size))
    for first in pages[:: (count := -(-_KEYS_AT_ONCE // page_size))]:
        numbers = torch.arange(first, min(first + count, pages.stop), device=queries.device)
        seen = torch.arange(first * page_size, min((first + count) * page_size, block.stop), device=queries.device)
        stored = read_pages(kv, kv.pages[kv.page_starts[block.sequence] + numbers])
        keys, values = (part.transpose(1, 2).flatten(0, 1)[: len(seen)].nan_to_num() for part in stored)
        scores = torch.einsum("qhgd,khd->qhgk", queries, keys)
        scores = scores.masked_fill((seen < oldest[:, None])[:, None, None], -math.inf)
        before, total = total, torch.logaddexp(total, scores.logsumexp(-1, keepdim=True))
        out = out * (before - total).exp() + torch.einsum("qhgk,khd->qhgd", (scores - total).exp(), values)
    return out.flatten(1, 2)
