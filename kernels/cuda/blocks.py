"""Block formats as Triton reads them."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl

from spillgate.kernels.blocks import MXFP4, BlockFormat
from spillgate.kernels.cuda.encodings import from_e4m3


@dataclass(frozen=True)
class Form:
    """A BlockFormat in the terms that a kernel can be compiled for."""

    bits: int
    group: int
    zero: int
    sides: int  # numbers for each group and each block: 2 with mins
    block: int
    is_e2m1: bool
    is_e4m3: bool
    has_e4m3_scales: bool
    low_levels: int  # any other table, as the bytes of two words
    high_levels: int


@cache
def describe(form: BlockFormat) -> Form:
    is_e2m1, has_e4m3_scales = form.table == MXFP4.table, form.scale_dtype == torch.float8_e4m3fn
    levels = np.array(form.table if form.table and not is_e2m1 else [0] * 16, np.int8)
    sizes = form.bits, form.group, form.zero, 1 + form.has_mins, form.block
    return Form(*sizes, is_e2m1, form.is_float, has_e4m3_scales, *levels.view("<i8").tolist())


@triton.jit
def widen_blocks(
    octets, scales, tops, factors, FORM: tl.constexpr, groups, outputs, done, INPUTS: tl.constexpr, DEPTH: tl.constexpr
):
    """Float32 [outputs, groups, their inputs], from the bytes of `data`. `groups` are counted through the matrix."""
    SHAPE: tl.constexpr = (outputs.shape[0], DEPTH // FORM.group, FORM.group)
    codes = tl.reshape(octets if FORM.bits == 8 else tl.interleave(octets & 15, octets >> 4), SHAPE)
    sizes = _read_scales(scales, factors, FORM, groups, outputs, 0)
    if FORM.is_e4m3:
        levels = from_e4m3(codes, False).to(tl.float32)
    elif FORM.is_e2m1:  # shifted into place, it is the right float16 but for its exponent's bias
        levels = ((codes.to(tl.int16) << 12 >> 3) & -0x7200).to(tl.float16, bitcast=True).to(tl.float32)
        sizes *= 2.0**14
    else:
        steps, zero = codes.to(tl.int32), FORM.zero
        if FORM.low_levels != 0:
            entries = tl.where(steps < 8, tl.full([], FORM.low_levels, tl.int64), FORM.high_levels)
            steps, zero = (entries >> (steps & 7) * 8).to(tl.int32) & 0xFF ^ 0x80, 128
        if tops is not None:
            steps |= tl.reshape(_read_tops(tops, FORM.bits - 4, outputs, done, INPUTS, DEPTH), SHAPE) << 4
        # Put into the mantissa of 2**23, a code is a float without the slow conversion.
        levels = (steps | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + zero)
    weights = levels * sizes
    if FORM.sides == 2:
        weights -= _read_scales(scales, factors, FORM, groups, outputs, 1)
    return weights


@triton.jit
def _read_scales(scales, factors, FORM: tl.constexpr, groups, outputs, SIDE: tl.constexpr):
    """The scales, or the mins, times their factors."""
    stored = tl.load(scales + groups * FORM.sides + SIDE)
    if FORM.has_e4m3_scales:
        numbers = from_e4m3(stored, False).to(tl.float32)
    elif stored.dtype == tl.uint8:
        numbers = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        numbers = stored.to(tl.float32)
    if FORM.block > 0:
        numbers *= tl.load(factors + groups // (FORM.block // FORM.group) * FORM.sides + SIDE).to(tl.float32)
    elif FORM.block < 0:
        numbers *= tl.load(factors + outputs)[:, None]
    return numbers[:, :, None]


@triton.jit
def _read_tops(tops, BITS: tl.constexpr, outputs, done, INPUTS: tl.constexpr, DEPTH: tl.constexpr):
    IN_WORD: tl.constexpr = 32 // BITS
    at = outputs[:, None] * (INPUTS // IN_WORD) + done // IN_WORD + tl.arange(0, DEPTH // IN_WORD)[None, :]
    inputs = tl.arange(0, IN_WORD)[None, None, :]
    return tl.load(tops + at)[:, :, None] >> inputs % 8 // 2 * 8 + (inputs // 8 * 2 + inputs % 2) * BITS & 2**BITS - 1
