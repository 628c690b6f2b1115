"""An encoder's attention in Triton. torch's own norms and activations are one launch each, and serve as they are."""

import math

import triton
import triton.language as tl
from torch import Tensor

from spillgate.kernels.cuda.attention import dot
from spillgate.kernels.encoder import BLOCK_ROWS, EncoderKernels


class TritonEncoderKernels(EncoderKernels):
    def attend_both_ways(self, out: Tensor, qkv: Tensor, blocks: Tensor, reach: int) -> None:
        _, heads, size = out.shape
        _attend_both_ways[len(blocks), heads](
            out, qkv, blocks, reach, math.log2(math.e) / math.sqrt(size),
            heads, size, max(16, triton.next_power_of_2(size)), BLOCK_ROWS, 128 // out.itemsize, num_stages=2,
        )  # fmt: skip


@triton.jit(do_not_specialize=["reach"])
def _attend_both_ways(
    out, qkv, blocks, reach, scale,
    HEADS: tl.constexpr, SIZE: tl.constexpr, WIDE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A program takes one head of one block of queries. `scale` turns a product into a power of two."""
    block, width = blocks + 3 * tl.program_id(0), HEADS * SIZE
    first, begin, end = tl.load(block), tl.load(block + 1), tl.load(block + 2)
    rows, is_channel = first + tl.arange(0, ROWS), tl.arange(0, WIDE)[None, :] < SIZE
    columns = tl.program_id(1) * SIZE + tl.arange(0, WIDE)[None, :]
    is_query = (rows[:, None] < end) & is_channel
    queries = tl.load(qkv + rows[:, None].to(tl.int64) * 3 * width + columns, is_query, 0)

    peaks = tl.full([ROWS], -1e30, tl.float32)  # finite, as a window may hide all of a run of keys
    totals, sums = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDE], tl.float32)
    high = tl.minimum(end, first + ROWS + reach)
    for start in range(tl.maximum(begin, first - reach), high, KEYS):
        others = start + tl.arange(0, KEYS)
        keys_at, is_key = qkv + others[:, None].to(tl.int64) * 3 * width + width + columns, others < high
        keys = tl.load(keys_at, is_key[:, None] & is_channel, 0)
        values = tl.load(keys_at + width, is_key[:, None] & is_channel, 0)
        logits = dot(queries, tl.trans(keys), tl.zeros([ROWS, KEYS], tl.float32)) * scale
        logits = tl.where(is_key[None, :] & (tl.abs(rows[:, None] - others[None, :]) <= reach), logits, -float("inf"))
        higher = tl.maximum(peaks, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - higher[:, None]), tl.exp2(peaks - higher)
        sums = dot(weights.to(values.dtype), values, sums * decay[:, None])
        totals, peaks = totals * decay + tl.sum(weights, 1), higher
    tl.store(out + rows[:, None].to(tl.int64) * width + columns, sums / totals[:, None], is_query)
