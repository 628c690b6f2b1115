"""The matrix products that cuBLAS cannot do: quantized weights, rows grouped by expert, and float32 results."""

import math

import triton
import triton.language as tl
from torch import Tensor

from spillgate.kernels.cuda.attention import dot
from spillgate.kernels.cuda.fields import TOKENS
from spillgate.kernels.interface import Matrix


def multiply(
    out: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None, live: Tensor | None, starts: Tensor | None
) -> None:
    """With `starts`, `weight` is a stack. The grid has room for any grouping, and spare programs end at once."""
    experts = 1 if starts is None else len(starts) - 1
    # Few rows are bound by memory, and want many narrow tiles.
    height, width = (16, 32) if len(x) <= 16 * experts else (64, 128 // (x.itemsize // 2))
    tiles = (len(x) + min(experts, len(x)) * (height - 1)) // height
    inputs, depth = x.shape[1], 128 // x.itemsize
    bits, group = form_of(weight, inputs)
    if bits:
        depth = math.gcd(inputs, depth * (2 if height == 16 else 1))
    _multiply[tiles, triton.cdiv(weight.outputs, width)](
        out, out.stride(0), x, x.stride(0), weight.data, weight.scales, weight.zeros, bias, live, starts, len(x),
        experts, triton.next_power_of_2(experts), weight.outputs, inputs, bits, group,
        height, width, depth, math.gcd(depth, group),
        num_warps=4, num_stages=3,
    )  # fmt: skip


def form_of(weight: Matrix, inputs: int) -> tuple[int, int]:
    """Its bits and its group, or zeros if it is not quantized."""
    return (
        (0, 0) if weight.scales is None else (32 * weight.data.shape[-1] // inputs, inputs // weight.scales.shape[-1])
    )


@triton.jit
def embed_quantized(
    out, words, scales, zeros, slot_table, slot_stride, live, slots, positions,
    WIDTH: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        slot = slot_table + tl.load(slots + row).to(tl.int64) * slot_stride
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        at, inside = tl.load(slot + TOKENS + tl.load(positions + row)).to(tl.int64) * WIDTH + columns, columns < WIDTH
        codes = tl.load(words + at // (32 // BITS), inside, 0) >> columns % (32 // BITS) * BITS & (2**BITS - 1)
        steps = codes - (128 if zeros is None else tl.load(zeros + at // GROUP, inside, 0).to(tl.int32))
        tl.store(out + row * WIDTH + columns, steps * tl.load(scales + at // GROUP, inside, 0.0).to(tl.float32), inside)


@triton.jit
def _dequantize(
    words, scales, zeros, columns, done,
    INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """[columns, DEPTH], from input `done` on. Each SPAN of inputs lies within one group."""
    at = (columns[:, None] * INPUTS + done) // (8 // BITS) + tl.arange(0, DEPTH * BITS // 8)[None, :]
    codes = tl.load(words.to(tl.pointer_type(tl.uint8)) + at)
    if BITS == 4:
        codes = tl.interleave(codes & 15, codes >> 4)
    groups = columns[:, None] * (INPUTS // GROUP) + (done + SPAN * tl.arange(0, DEPTH // SPAN)[None, :]) // GROUP
    codes, factors = tl.reshape(codes, columns.shape[0], DEPTH // SPAN, SPAN), tl.load(scales + groups)[:, :, None]
    if factors.dtype == tl.uint8:
        # MXFP4. Shifted into place, an e2m1 is the right float16 but for its exponent's bias.
        halves = ((codes.to(tl.int16) << 12) >> 3) & -0x7200
        steps = halves.to(tl.float16, bitcast=True).to(tl.float32)
        factors = (factors.to(tl.int32) << 23).to(tl.float32, bitcast=True) * 2.0**14
    else:
        steps = codes.to(tl.float32) - (128.0 if zeros is None else tl.load(zeros + groups).to(tl.float32)[:, :, None])
    return tl.reshape(steps * factors.to(tl.float32), columns.shape[0], DEPTH)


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
    out, out_stride, x, x_stride, weight, scales, zeros, bias, live, starts, capacity,
    EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    BITS: tl.constexpr, GROUP: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
):  # fmt: skip
    if starts is None:
        expert, first, end = tl.zeros([], tl.int32), tl.program_id(0) * HEIGHT, tl.minimum(tl.load(live), capacity)
    else:
        expert, first, end = _find_tile(starts, EXPERTS, EXPERT_BLOCK, HEIGHT)
    if first < end:
        rows = (first + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
        columns = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)).to(tl.int64)
        # Columns past the last repeat it, so that reading weights needs no mask for them.
        stored = expert.to(tl.int64) * OUTPUTS + tl.minimum(columns, OUTPUTS - 1)
        total = tl.zeros([HEIGHT, WIDTH], tl.float32)
        for done in range(0, INPUTS, DEPTH):
            inputs = done + tl.arange(0, DEPTH)[None, :]
            left = tl.load(x + rows * x_stride + inputs, (rows < end) & (inputs < INPUTS), 0.0)
            if scales is None:
                right = tl.load(weight + stored[:, None] * INPUTS + inputs, inputs < INPUTS, 0.0)
            else:
                right = _dequantize(weight, scales, zeros, stored, done, INPUTS, BITS, GROUP, DEPTH, SPAN)
            total = dot(left, tl.trans(right.to(left.dtype)), total)
        if bias is not None:
            total += tl.load(bias + stored).to(tl.float32)[None, :]
        tl.store(out + rows * out_stride + columns[None, :], total, (rows < end) & (columns[None, :] < OUTPUTS))
