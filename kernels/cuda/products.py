"""The matrix products that cuBLAS cannot do: rows grouped by expert, and float32 results of 16-bit operands."""

import triton
import triton.language as tl
from torch import Tensor

from spillgate.kernels.cuda.attention import dot
from spillgate.kernels.interface import Matrix


def multiply(
    out: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None, live: Tensor | None, starts: Tensor | None
) -> None:
    """With `starts`, `weight` is a stack. The grid has room for any grouping, and spare programs end at once."""
    experts = 1 if starts is None else len(starts) - 1
    # Few rows are bound by memory, and want many narrow tiles.
    height, width = (16, 32) if len(x) <= 16 * experts else (64, 128 // (x.itemsize // 2))
    tiles = (len(x) + min(experts, len(x)) * (height - 1)) // height
    _multiply[tiles, triton.cdiv(weight.outputs, width)](
        out, out.stride(0), x, x.stride(0), weight.data, bias, live, starts, len(x),
        experts, triton.next_power_of_2(experts), weight.outputs, x.shape[1], height, width, 128 // x.itemsize,
        num_warps=4, num_stages=3,
    )  # fmt: skip


@triton.jit
def _find_tile(starts, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, HEIGHT: tl.constexpr):
    """This program's expert, its first row and the end of the expert's rows. A spare program gets no rows."""
    tile, experts = tl.program_id(0), tl.arange(0, EXPERT_BLOCK)
    firsts, ends = tl.load(starts + experts, experts < EXPERTS, 0), tl.load(starts + experts + 1, experts < EXPERTS, 0)
    counts = tl.cdiv(ends - firsts, HEIGHT)
    within = tile - (tl.cumsum(counts) - counts)
    mine = (within >= 0) & (within < counts)
    first = tl.sum(tl.where(mine, firsts + within * HEIGHT, 0))
    return tl.sum(tl.where(mine, experts, 0)), first, tl.sum(tl.where(mine, ends, 0))


@triton.jit(do_not_specialize=["capacity"])
def _multiply(
    out, out_stride, x, x_stride, weight, bias, live, starts, capacity,
    EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    if starts is None:
        first, end = tl.program_id(0) * HEIGHT, tl.minimum(tl.load(live), capacity)
    else:
        expert, first, end = _find_tile(starts, EXPERTS, EXPERT_BLOCK, HEIGHT)
        weight += expert.to(tl.int64) * (OUTPUTS * INPUTS)
    if first < end:
        rows = (first + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
        columns = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)).to(tl.int64)
        total = tl.zeros([HEIGHT, WIDTH], tl.float32)
        for done in range(0, INPUTS, DEPTH):
            inputs = done + tl.arange(0, DEPTH)[None, :]
            left = tl.load(x + rows * x_stride + inputs, (rows < end) & (inputs < INPUTS), 0.0)
            at = columns[:, None] * INPUTS + inputs
            right = tl.load(weight + at, (columns[:, None] < OUTPUTS) & (inputs < INPUTS), 0.0)
            total = dot(left, tl.trans(right), total)
        if bias is not None:
            total += tl.load(bias + columns, columns < OUTPUTS, 0.0).to(tl.float32)[None, :]
        tl.store(out + rows * out_stride + columns[None, :], total, (rows < end) & (columns[None, :] < OUTPUTS))
