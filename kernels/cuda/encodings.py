"""Reading and writing a KV row in Triton, as ../reference/encodings.py defines its bytes.

Rounding is done by integer steps: sm_80 has no 8-bit float, and the interpreter rounds to one wrongly.
"""

import triton
import triton.language as tl

from spillgate.kernels import formats
from spillgate.kernels.cuda.fields import INF

PLAIN, FP8, MXFP8, NVFP4, MXFP4 = (tl.constexpr(each.value) for each in formats.Encoding)
_LEAST_PEAK, _GREATEST_PEAK = tl.constexpr(formats.LEAST_PEAK), tl.constexpr(formats.GREATEST_PEAK)
_FIRST_STEP, _END_STEP = tl.constexpr(formats.SCALE_STEPS.start), tl.constexpr(formats.SCALE_STEPS.stop)


@triton.jit
def read_rows(
    codes, scales, page_at, row, present, DTYPE: tl.constexpr,
    ENCODING: tl.constexpr, HEAD: tl.constexpr, CHANNELS: tl.constexpr, HAS_E4M3: tl.constexpr,
):  # fmt: skip
    """[rows, CHANNELS] of DTYPE. Absent rows read as 0: a page's tail may hold NaN."""
    # No early returns here or below: Triton would still compile what follows them.
    if ENCODING == PLAIN:
        rows = _load(codes + page_at + row * HEAD, present, HEAD, CHANNELS)
    else:
        if ENCODING >= NVFP4:  # or MXFP4
            pairs = _load(codes + page_at + row * (HEAD // 2), present, HEAD // 2, CHANNELS // 2).to(tl.uint16)
            halves = tl.interleave(pairs << 12, pairs << 8).to(tl.int16, bitcast=True)
            # Shifted into place, an e2m1 is the right float16 but for its exponent's bias.
            numbers = ((halves >> 3) & -0x7200).to(tl.float16, bitcast=True)
            if ENCODING == NVFP4:
                factors = _load(scales + page_at + row * (HEAD // 16), present, HEAD // 16, CHANNELS // 16)
                factors = from_e4m3(factors, HAS_E4M3).to(tl.float32) * 2.0**14
            else:
                factors = _load_powers(scales + page_at, row, present, HEAD, CHANNELS) * 2.0**14
        else:
            numbers = from_e4m3(_load(codes + page_at + row * HEAD, present, HEAD, CHANNELS), HAS_E4M3)
            if ENCODING == MXFP8:
                factors = _load_powers(scales + page_at, row, present, HEAD, CHANNELS)
            else:
                factors = _load((scales + page_at).to(tl.pointer_type(tl.float32)) + row, present, 1, 1)
        blocks = tl.reshape(numbers, [row.shape[0], factors.shape[1], CHANNELS // factors.shape[1]])
        rows = tl.reshape((blocks.to(tl.float32) * factors[:, :, None]).to(DTYPE), [row.shape[0], CHANNELS])
    return rows


@triton.jit
def _load(starts, present, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + columns, present[:, None] & (columns < WIDTH), 0)


@triton.jit
def _load_powers(scales, row, present, HEAD: tl.constexpr, CHANNELS: tl.constexpr):
    return power_of_two(_load(scales + row * (HEAD // 32), present, HEAD // 32, CHANNELS // 32))


@triton.jit
def power_of_two(exponents):
    return (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def from_e4m3(codes, HAS_E4M3: tl.constexpr):
    if HAS_E4M3:
        numbers = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        halves = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7
        numbers = (halves & -0x4080).to(tl.float16, bitcast=True) * 256
    return numbers


@triton.jit
def write_row(codes, scales, page_at, row, head, ENCODING: tl.constexpr, HEAD: tl.constexpr):
    """`head` is [1, 2 halves, channels], with zeros past each half."""
    HALF_BLOCK: tl.constexpr = head.shape[2]
    channels = tl.arange(0, 2 * HALF_BLOCK)
    x = tl.reshape(head, [2 * HALF_BLOCK])
    if HEAD != 2 * HALF_BLOCK:
        sources = tl.where(channels < HEAD // 2, channels, channels + (HALF_BLOCK - HEAD // 2))
        x = tl.gather(x, tl.minimum(sources, 2 * HALF_BLOCK - 1), 0)
    write_vector(codes, scales, page_at, row, x, ENCODING, HEAD, True)


@triton.jit
def write_vector(codes, scales, page_at, row, x, ENCODING: tl.constexpr, HEAD: tl.constexpr, SEARCH: tl.constexpr):
    """`x` has zeros past HEAD. Without SEARCH, an NVFP4 scale fits its block's peak to 6."""
    SIZE: tl.constexpr = x.shape[0]
    if ENCODING == PLAIN:
        _store(codes + page_at + row * HEAD, x, HEAD)
    else:
        BLOCK: tl.constexpr = 16 if ENCODING == NVFP4 else SIZE if ENCODING == FP8 else 32
        blocks = tl.reshape(x.to(tl.float32), [SIZE // BLOCK, BLOCK])
        if ENCODING == FP8:
            factors = _fitted_to_e4m3(blocks)
            _, numbers = to_small_float(tl.div_rn(blocks, factors[:, None]), 4, 3, 448.0)
            _store((scales + page_at).to(tl.pointer_type(tl.float32)) + row, factors, 1)
        else:
            if ENCODING == NVFP4:
                scale_codes, factors = _best_scales(blocks, _FIRST_STEP if SEARCH else 0, _END_STEP if SEARCH else 1)
                _, numbers = to_small_float(tl.div_rn(blocks, factors[:, None]), 2, 1, 6.0)
            else:
                _, numbers, scale_codes = microscale(blocks, ENCODING)
            _store(scales + page_at + row * (HEAD // BLOCK), scale_codes, HEAD // BLOCK)
        if ENCODING >= NVFP4:  # or MXFP4
            low, high = tl.split(tl.reshape(numbers, [SIZE // 2, 2]))
            _store(codes + page_at + row * (HEAD // 2), low | high << 4, HEAD // 2)
        else:
            _store(codes + page_at + row * HEAD, tl.reshape(numbers, [SIZE]), HEAD)


@triton.jit
def microscale(blocks, ENCODING: tl.constexpr):
    """[blocks, 32] in MXFP8 or MXFP4: the magnitudes that they become, their codes, and each block's exponent."""
    if ENCODING == MXFP8:
        fitted = _fitted_to_e4m3(blocks)
    else:
        fitted = tl.div_rn(tl.maximum(tl.max(tl.abs(blocks), 1), 6 * 2.0**-126), 6.0)
    exponents = (fitted.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
    scaled = blocks * power_of_two(254 - exponents)[:, None]
    if ENCODING == MXFP8:
        sizes, codes = to_small_float(scaled, 4, 3, 448.0)
    else:
        sizes, codes = to_small_float(scaled, 2, 1, 6.0)
    return sizes * power_of_two(exponents)[:, None], codes, exponents


@triton.jit
def _fitted_to_e4m3(blocks):
    return tl.div_rn(tl.minimum(tl.maximum(tl.max(tl.abs(blocks), 1), _LEAST_PEAK), _GREATEST_PEAK), 448.0)


@triton.jit
def _store(start, x, WIDTH: tl.constexpr):
    columns = tl.arange(0, x.shape[0])
    tl.store(start + columns, x, columns < WIDTH)


@triton.jit
def _best_scales(blocks, FIRST_STEP: tl.constexpr, END_STEP: tl.constexpr):
    """Each block's e4m3 scale of least squared error, as a code and as a number."""
    sizes = tl.abs(blocks)
    _, fitted = to_small_float(tl.div_rn(tl.max(sizes, 1), 6.0), 4, 3, 448.0)
    best, least = fitted, tl.full(fitted.shape, INF, tl.float32)
    for step in range(FIRST_STEP, END_STEP):
        tried = tl.minimum(tl.maximum(fitted + step, 1), 126)
        factors = from_e4m3(tried.to(tl.uint8), False).to(tl.float32)[:, None]
        nearest, _codes = to_small_float(tl.div_rn(sizes, factors), 2, 1, 6.0)
        misses = nearest * factors - sizes
        error = tl.sum(misses * misses, 1)
        best, least = tl.where(error < least, tried, best), tl.minimum(error, least)
    return best, from_e4m3(best.to(tl.uint8), False).to(tl.float32)


@triton.jit
def to_small_float(x, EXPONENT_BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr, LARGEST: tl.constexpr):
    """To a float of a few bits: the nearest magnitude that it has, and its code with the sign. Ties go to even."""
    LEAST_NORMAL: tl.constexpr = (129 - (1 << (EXPONENT_BITS - 1))) << 23
    size = tl.minimum(tl.abs(x), LARGEST)
    binade = tl.maximum(size.to(tl.int32, bitcast=True) & 0x7F800000, LEAST_NORMAL)
    magic = binade + ((23 - MANTISSA_BITS) << 23)  # as a float, its ulp is our step
    total = size + magic.to(tl.float32, bitcast=True)
    codes = total.to(tl.int32, bitcast=True) - magic + ((binade - LEAST_NORMAL) >> (23 - MANTISSA_BITS))
    sign = (x.to(tl.int32, bitcast=True) >> 31) & (1 << (EXPONENT_BITS + MANTISSA_BITS))
    return total - magic.to(tl.float32, bitcast=True), codes | sign


@triton.jit
def mix(heads, HEAD: tl.constexpr):
    """The Hadamard transform of [heads, 2 halves, channels]."""
    RUN: tl.constexpr = (HEAD // 2) & -(HEAD // 2)
    for bit in tl.static_range(8):
        if (1 << bit) < RUN:
            heads = _butterflies(heads, 1 << bit)
    return _butterflies(heads, heads.shape[2]) * (2 * RUN) ** -0.5


@triton.jit
def _butterflies(x, SPAN: tl.constexpr):
    pairs = tl.reshape(x, [x.numel // (2 * SPAN), 2, SPAN])
    # Integer sums wrap, so this is exactly the partner, whichever thread holds it.
    bits = pairs.to(tl.int32, bitcast=True)
    partners = (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
    return tl.reshape(partners + tl.where(tl.arange(0, 2)[None, :, None] == 0, pairs, -pairs), x.shape)
