"""The product that follows compressed attention: its MXFP8 results by FP8 matrices, one for each group of heads."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillgate.kernels.cuda import packed
from spillgate.kernels.cuda.attention import dot
from spillgate.kernels.cuda.encodings import power_of_two
from spillgate.kernels.types import Matrix

_WIDTH = 64  # outputs of a tile


def multiply_heads(out: Tensor, codes: Tensor, exponents: Tensor, weights: Matrix, live: Tensor) -> None:
    rows, heads, inputs = codes.shape
    planes, height = packed.planes(weights, inputs), 16 if rows <= 64 else 128
    _multiply_heads[triton.cdiv(rows, height), triton.cdiv(weights.outputs, _WIDTH), heads](
        out, out.stride(0), codes.view(torch.float8_e4m3fn), exponents, weights.data, weights.scales, live, rows,
        planes.group, planes.block_rows, heads, weights.outputs, inputs, height, _WIDTH,
        num_warps=4 if height == 16 else 8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["live"])
def _multiply_heads(
    out, out_stride, x, exponents, weight, scales, live, capacity,
    GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr, HEADS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    first, end, head = tl.program_id(0) * HEIGHT, tl.minimum(tl.load(live), capacity), tl.program_id(2)
    if first < end:
        # Rows and columns past the last repeat it, so that the loop needs no mask for them.
        rows, columns = first + tl.arange(0, HEIGHT), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
        read = tl.minimum(rows, end - 1).to(tl.int64) * HEADS + head
        stored = (head * OUTPUTS + tl.minimum(columns, OUTPUTS - 1)).to(tl.int64)
        total = tl.zeros([WIDTH, HEIGHT], tl.float32)
        for block in tl.range(INPUTS // 32, num_stages=4):
            inputs = block * 32 + tl.arange(0, 32)[None, :]
            weights = tl.load(weight + stored[:, None] * INPUTS + inputs)
            tile = tl.load(x + read[:, None] * INPUTS + inputs)
            theirs = tl.load(scales + stored // BLOCK_ROWS * (INPUTS // GROUP) + block * 32 // GROUP)
            ours = power_of_two(tl.load(exponents + read * (INPUTS // 32) + block))
            total += dot(weights, tl.trans(tile), None) * (theirs[:, None] * ours[None, :])
        at = rows.to(tl.int64)[None, :] * out_stride + head * OUTPUTS + columns[:, None]
        tl.store(out + at, total, (rows < end)[None, :] & (columns < OUTPUTS)[:, None])
