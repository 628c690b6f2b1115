"""Quantized weights as Triton reads them, and rows rounded to 8-bit floats to go with FP8 ones."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillgate.kernels.cuda import blocks
from spillgate.kernels.cuda.blocks import widen_blocks
from spillgate.kernels.cuda.encodings import from_e4m3, to_small_float
from spillgate.kernels.cuda.fields import INTERPRETED, TOKENS
from spillgate.kernels.types import Matrix

BLOCK = 1024  # of a row's columns, for a program


class Planes(NamedTuple):
    """The arguments that `read_weights` takes."""

    words: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    tops: Tensor | None = None
    factors: Tensor | None = None
    bits: int = 0
    group: int = 0
    block_rows: int = 1
    form: blocks.Form | None = None


def planes(weight: Matrix, inputs: int) -> Planes:
    if weight.scales is None:
        return Planes(weight.data)
    if form := weight.form:
        scales = weight.scales.view(torch.uint8) if form.scale_dtype == torch.float8_e4m3fn else weight.scales
        own = weight.data, scales, None, weight.tops, weight.factors
        return Planes(*own, form.bits, form.group, form=blocks.describe(form))
    bits = 8 * weight.data.itemsize * weight.data.shape[-1] // inputs
    rows, groups = weight.scales.shape[-2:]
    return Planes(weight.data, weight.scales, weight.zeros, None, None, bits, inputs // groups, weight.outputs // rows)


@triton.jit
def read_weights(
    words, scales, zeros, tops, factors, BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    FORM: tl.constexpr, outputs, done, INPUTS: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr,
    DTYPE: tl.constexpr,
):  # fmt: skip
    """[outputs, DEPTH] of DTYPE, from input `done` on. Each SPAN of inputs lies within one group."""
    WIDTH: tl.constexpr = outputs.shape[0]
    SHAPE: tl.constexpr = (WIDTH, DEPTH // SPAN, SPAN)
    LOW: tl.constexpr = 8 if BITS == 8 else 4
    starts = words.to(tl.pointer_type(tl.uint8)) + outputs[:, None] * (INPUTS * LOW // 8)
    codes = tl.load(starts + tl.multiple_of(done // (8 // LOW), 16) + tl.arange(0, DEPTH * LOW // 8)[None, :])
    groups = (done + SPAN * tl.arange(0, DEPTH // SPAN)[None, :]) // GROUP
    groups += outputs[:, None] // BLOCK_ROWS * (INPUTS // GROUP)
    if FORM is not None:
        weights = widen_blocks(codes, scales, tops, factors, FORM, groups, outputs, done, INPUTS, DEPTH)
    elif words.dtype.element_ty != tl.int32:
        weights = tl.reshape(from_e4m3(codes, True), SHAPE).to(tl.float32) * tl.load(scales + groups)[:, :, None]
    elif BITS == 8:
        # Put into the mantissa of 2**23, a code is a float without the slow conversion.
        steps = (tl.reshape(codes, SHAPE).to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 128)
        weights = steps * tl.load(scales + groups)[:, :, None].to(tl.float32)
    else:
        # The same in 16 bits, where each instruction takes two weights. Both constants' mantissas count in ones.
        HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
        BASE: tl.constexpr = 0x4300 if tl.bfloat16 == DTYPE else 0x6400
        SUMS: tl.constexpr = tl.float32 if INTERPRETED else DTYPE  # the interpreter cannot compute in bfloat16
        raised = tl.reshape(_pairs(codes, BASE), SHAPE).to(HALF, bitcast=True)
        middles = (tl.load(zeros + groups).to(tl.int16) | BASE).to(HALF, bitcast=True)[:, :, None]
        weights = (raised.to(SUMS) - middles.to(SUMS)) * tl.load(scales + groups)[:, :, None].to(SUMS)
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
    out, words, scales, zeros, tops, factors, BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    FORM: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
):  # fmt: skip
    outputs = tl.minimum(tl.program_id(1).to(tl.int64) * WIDTH + tl.arange(0, WIDTH), OUTPUTS - 1)
    done = tl.program_id(0) * DEPTH
    weights = read_weights(
        words, scales, zeros, tops, factors, BITS, GROUP, BLOCK_ROWS, FORM, outputs, done, INPUTS, DEPTH, SPAN,
        out.dtype.element_ty,
    )  # fmt: skip
    tl.store(out + outputs[:, None] * INPUTS + done + tl.arange(0, DEPTH)[None, :], weights)


@triton.jit
def embed_quantized(
    out, words, scales, zeros, tops, factors, BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    FORM: tl.constexpr, order, slot_table, slot_stride, live, slots, positions,
    INPUTS: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    row, done = tl.program_id(0).to(tl.int64), tl.program_id(1) * DEPTH
    if row < tl.load(live):
        slot = slot_table + tl.load(slots + row).to(tl.int64) * slot_stride
        token = tl.load(slot + TOKENS + tl.load(positions + row) + tl.arange(0, 1)).to(tl.int64)
        weights = read_weights(
            words, scales, zeros, tops, factors, BITS, GROUP, BLOCK_ROWS, FORM, token, done, INPUTS, DEPTH, SPAN,
            tl.float32,
        )  # fmt: skip
        columns = done + tl.arange(0, DEPTH)[None, :]
        tl.store(out + row * INPUTS + (columns if order is None else tl.load(order + columns)), weights)


@triton.jit
def matrix_of(row, starts, table, EXPERTS: tl.constexpr):
    """The place in a stack of the matrix that takes a row."""
    later = 1 + tl.arange(0, triton.next_power_of_2(EXPERTS))
    matrix = tl.sum((tl.load(starts + later, later < EXPERTS, 2**31 - 1) <= row).to(tl.int32))
    if table is not None:
        matrix = tl.load(table + matrix)
    return matrix


@triton.jit(do_not_specialize_on_alignment=["live"])
def reorder(
    out, x, x_stride, order, live, starts, table,
    EXPERTS: tl.constexpr, ORDER_STRIDE: tl.constexpr, INPUTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each row's inputs, in the order of its matrix's columns."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_ours = row < tl.load(live)
    if starts is not None:
        matrix = matrix_of(row, starts, table, EXPERTS).to(tl.int64)
        order += matrix * ORDER_STRIDE
        is_ours &= matrix >= 0
    if is_ours:
        sources = tl.load(order + columns, columns < INPUTS, 0)
        tl.store(out + row * INPUTS + columns, tl.load(x + row * x_stride + sources), columns < INPUTS)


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
