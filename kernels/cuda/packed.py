"""Quantized weights as Triton reads them, and rows rounded to 8-bit floats to go with FP8 ones."""

import triton
import triton.language as tl
from torch import Tensor

from spillgate.kernels.cuda.encodings import from_e4m3, to_small_float
from spillgate.kernels.cuda.fields import INTERPRETED, TOKENS
from spillgate.kernels.types import Matrix

BLOCK = 1024  # of a row's columns, for a program


def planes(weight: Matrix, inputs: int) -> tuple[Tensor, Tensor | None, Tensor | None, int, int, int]:
    """The arguments that `read_weights` takes: codes, scales, zeros, then BITS, GROUP and BLOCK_ROWS."""
    if weight.scales is None:
        return weight.data, None, None, 0, 0, 1
    bits = 8 * weight.data.itemsize * weight.data.shape[-1] // inputs
    blocks, groups = weight.scales.shape[-2:]
    return weight.data, weight.scales, weight.zeros, bits, inputs // groups, weight.outputs // blocks


@triton.jit
def read_weights(
    words, scales, zeros, BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    outputs, done, INPUTS: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """[outputs, DEPTH] of DTYPE, from input `done` on. Each SPAN of inputs lies within one group."""
    WIDTH: tl.constexpr = outputs.shape[0]
    SHAPE: tl.constexpr = (WIDTH, DEPTH // SPAN, SPAN)
    starts = words.to(tl.pointer_type(tl.uint8)) + outputs[:, None] * (INPUTS * BITS // 8)
    codes = tl.load(starts + tl.multiple_of(done // (8 // BITS), 16) + tl.arange(0, DEPTH * BITS // 8)[None, :])
    groups = (done + SPAN * tl.arange(0, DEPTH // SPAN)[None, :]) // GROUP
    groups += outputs[:, None] // BLOCK_ROWS * (INPUTS // GROUP)
    factors = tl.load(scales + groups)[:, :, None]
    if words.dtype.element_ty != tl.int32:
        weights = tl.reshape(from_e4m3(codes, True), SHAPE).to(tl.float32) * factors
    elif factors.dtype == tl.uint8:
        # MXFP4. Shifted into place, an e2m1 is the right float16 but for its exponent's bias.
        steps = (tl.reshape(tl.interleave(codes & 15, codes >> 4), SHAPE).to(tl.int16) << 12 >> 3) & -0x7200
        factors = (factors.to(tl.int32) << 23).to(tl.float32, bitcast=True) * 2.0**14
        weights = steps.to(tl.float16, bitcast=True).to(tl.float32) * factors
    elif BITS == 8:
        # Put into the mantissa of 2**23, a code is a float without the slow conversion.
        steps = (tl.reshape(codes, SHAPE).to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 128)
        weights = steps * factors.to(tl.float32)
    else:
        # The same in 16 bits, where each instruction takes two weights. Both constants' mantissas count in ones.
        HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
        BASE: tl.constexpr = 0x4300 if tl.bfloat16 == DTYPE else 0x6400
        SUMS: tl.constexpr = tl.float32 if INTERPRETED else DTYPE  # the interpreter cannot compute in bfloat16
        raised = tl.reshape(_pairs(codes, BASE), SHAPE).to(HALF, bitcast=True)
        middles = (tl.load(zeros + groups).to(tl.int16) | BASE).to(HALF, bitcast=True)[:, :, None]
        weights = (raised.to(SUMS) - middles.to(SUMS)) * factors.to(SUMS)
    return tl.reshape(weights.to(DTYPE), WIDTH, DEPTH)


@triton.jit
def _pairs(codes, BASE: tl.constexpr):
    """Each byte's two nibbles as int16s with BASE's bits set, worked out in the halves of one word."""
    spread = codes.to(tl.int32) * 0x1001
    if INTERPRETED:
        both = spread & 0x000F000F | BASE * 0x10001
        low, high = both.to(tl.int16), (both >> 16).to(tl.int16)
    else:  # the same in one instruction; the compiler would take the halves apart and join them again
        low, high = tl.inline_asm_elementwise(
            "{ .reg .b32 both; lop3.b32 both, $2, 0x000F000F, $3, 0xEA; mov.b32 {$0, $1}, both; }", "=h,=h,r,r",
            [spread, tl.full([], BASE * 0x10001, tl.int32)], (tl.int16, tl.int16), True, 1,
        )  # fmt: skip
    return tl.interleave(low, high)


@triton.jit
def dequantize(
    out, words, scales, zeros, BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    outputs = tl.minimum(tl.program_id(1).to(tl.int64) * WIDTH + tl.arange(0, WIDTH), OUTPUTS - 1)
    done = tl.program_id(0) * DEPTH
    weights = read_weights(
        words, scales, zeros, BITS, GROUP, BLOCK_ROWS, outputs, done, INPUTS, DEPTH, SPAN, out.dtype.element_ty
    )
    tl.store(out + outputs[:, None] * INPUTS + done + tl.arange(0, DEPTH)[None, :], weights)


@triton.jit
def embed_quantized(
    out, words, scales, zeros, BITS: tl.constexpr, GROUP: tl.constexpr, slot_table, slot_stride, live, slots, positions,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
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
def round_rows(codes, factors, x, x_stride, INPUTS: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr):
    """To e4m3, with a float32 scale for each RUN: 128 inputs, or all. `factors` is [runs, rows], as cuBLAS wants."""
    row = tl.program_id(0).to(tl.int64)
    x, codes = x + row * x_stride, codes + row * INPUTS
    columns = tl.arange(0, BLOCK // 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
    if RUN == INPUTS:
        sizes = tl.zeros(columns.shape, tl.float32)
        for done in range(0, INPUTS, BLOCK):
            sizes = tl.maximum(sizes, tl.abs(tl.load(x + done + columns, done + columns < INPUTS, 0.0)))
        whole = _fitting(tl.max(sizes))
        tl.store(factors + row, whole)
    for done in range(0, INPUTS, BLOCK):
        values = tl.load(x + done + columns, done + columns < INPUTS, 0.0).to(tl.float32)
        if RUN == INPUTS:
            values *= 1 / whole
        else:
            runs, fitted = done // 128 + tl.arange(0, BLOCK // 128), _fitting(tl.max(tl.abs(values), 1))
            tl.store(factors + runs * tl.num_programs(0) + row, fitted, runs < INPUTS // 128)
            values *= (1 / fitted)[:, None]
        tl.store(codes + done + columns, to_small_float(values, 4, 3, 448.0)[1], done + columns < INPUTS)


@triton.jit
def _fitting(peak):
    return tl.maximum(peak, 1e-10) * (1 / 448)
