"""What latent attention and its indexer need in Triton, besides attention itself."""

import triton
import triton.language as tl

from spillgate.kernels.cuda.attention import dot
from spillgate.kernels.cuda.encodings import write_row


@triton.jit
def turning(channels, position, frequencies, scale, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    """RoPE as x * own + x[twins] * other. Channels past the pairs stay as they are."""
    turned = channels < 2 * PAIRS
    if INTERLEAVED:
        pair, leads, twins = channels // 2, channels % 2 == 0, channels ^ 1
    else:
        pair, leads, twins = channels % PAIRS, channels < PAIRS, (channels + PAIRS) % (2 * PAIRS)
    angles = position.to(tl.float32) * tl.load(frequencies + pair, turned, 0.0)
    own, sines = tl.where(turned, tl.cos(angles) * scale, 1.0), tl.sin(angles) * scale
    return own, tl.where(turned, twins, channels), tl.where(leads, -sines, sines)


@triton.jit
def load_turned(starts, present, position, frequencies, scale, SIZE, BLOCK, PAIRS, INTERLEAVED):
    """[heads, BLOCK] in the stored type."""
    channels = tl.arange(0, BLOCK)[None, :]
    own, twins, other = turning(channels, position, frequencies, scale, PAIRS, INTERLEAVED)
    inside = present[:, None] & (channels < SIZE)
    x = tl.load(starts[:, None] + channels, inside, 0.0)
    return (x.to(tl.float32) * own + tl.load(starts[:, None] + twins, inside, 0.0).to(tl.float32) * other).to(x.dtype)


@triton.jit
def rotate_queries(
    queries, query_stride, head_stride, frequencies, scale, live, positions,
    HEADS: tl.constexpr, HEIGHT: tl.constexpr, SIZE: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """In place, for attention that does not rotate them itself. SIZE is a power of two."""
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        heads = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)
        starts, position = queries + row * query_stride + heads * head_stride, tl.load(positions + row)
        tile = load_turned(starts, heads < HEADS, position, frequencies, scale, SIZE, SIZE, SIZE // 2, INTERLEAVED)
        tl.debug_barrier()  # a channel's twin may be another thread's
        tl.store(starts[:, None] + tl.arange(0, SIZE)[None, :], tile, (heads < HEADS)[:, None])


@triton.jit
def halves(SIZE: tl.constexpr, HALF_BLOCK: tl.constexpr):
    """A row's channels in the shape that `write_row` takes, and which are real."""
    within = tl.arange(0, HALF_BLOCK)[None, None, :]
    channels = tl.arange(0, 2)[None, :, None] * (SIZE // 2) + within
    return channels, (within < SIZE // 2) & (channels >= 0)


@triton.jit
def store_latent(
    compressed, gain, eps, frequencies, rotary_scale,
    keys, values, key_scales, value_scales, page_stride, page_starts, pages, live, positions, sequences,
    RANK: tl.constexpr, SIZE: tl.constexpr, RANK_HALF: tl.constexpr, SIZE_HALF: tl.constexpr, PAGE: tl.constexpr,
    INTERLEAVED: tl.constexpr, KEY_ENCODING: tl.constexpr, VALUE_ENCODING: tl.constexpr,
    STRIPE: tl.constexpr, STRIPES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    if (row < tl.load(live)) & (position % STRIPES == STRIPE):
        place, token = position // STRIPES, compressed + row * (RANK + SIZE)
        page = tl.load(pages + tl.load(page_starts + tl.load(sequences + row)) + place // PAGE)
        page_at = page.to(tl.int64) * page_stride
        ranks, real = halves(RANK, RANK_HALF)
        latent = tl.load(token + ranks, real, 0.0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + eps) * tl.load(gain + ranks, real, 0.0).to(tl.float32)
        write_row(values, value_scales, page_at, place % PAGE, latent, VALUE_ENCODING, RANK)
        channels, inside = halves(SIZE, SIZE_HALF)
        own, twins, other = turning(channels, position, frequencies, rotary_scale, SIZE // 2, INTERLEAVED)
        key = tl.load(token + RANK + channels, inside, 0.0).to(tl.float32) * own
        key += tl.load(token + RANK + twins, inside, 0.0).to(tl.float32) * other
        write_row(keys, key_scales, page_at, place % PAGE, key, KEY_ENCODING, SIZE)


@triton.jit
def store_index(
    given, gain, eps, bias, frequencies, rotary_scale,
    keys, page_stride, page_starts, pages, live, positions, sequences,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, PAGE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        position, channels = tl.load(positions + row), tl.arange(0, BLOCK)
        inside = channels < SIZE
        x = tl.load(given + row * SIZE + channels, inside, 0.0).to(tl.float32)
        x = tl.where(inside, x - tl.sum(x) / SIZE, 0.0)
        x *= tl.rsqrt(tl.sum(x * x) / SIZE + eps) * tl.load(gain + channels, inside, 0.0).to(tl.float32)
        x += tl.load(bias + channels, inside, 0.0).to(tl.float32)
        own, twins, other = turning(channels, position, frequencies, rotary_scale, PAIRS, INTERLEAVED)
        page = tl.load(pages + tl.load(page_starts + tl.load(sequences + row)) + position // PAGE)
        at = page.to(tl.int64) * page_stride + position % PAGE * SIZE
        tl.store(keys + at + channels, x * own + tl.gather(x, twins, 0) * other, inside)


@triton.jit(do_not_specialize=["first", "context"])
def score_index(
    scores, context, queries, weights, frequencies, rotary_scale,
    keys, page_stride, page_starts, pages, live, positions, sequences, first,
    HEADS: tl.constexpr, SIZE: tl.constexpr, HEIGHT: tl.constexpr, BLOCK: tl.constexpr, PAGE: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The programs along the second axis take turns at a row's blocks of keys."""
    row = first + tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        position, table = tl.load(positions + row), pages + tl.load(page_starts + tl.load(sequences + row))
        heads, channels = tl.arange(0, HEIGHT), tl.arange(0, BLOCK)[None, :]
        starts, real = queries + (row * HEADS + heads) * SIZE, heads < HEADS
        tile = load_turned(starts, real, position, frequencies, rotary_scale, SIZE, BLOCK, PAIRS, INTERLEAVED)
        gains = tl.load(weights + row * HEADS + heads, real, 0.0).to(tl.float32)
        for start in range(tl.program_id(1) * KEYS, position + 1, tl.num_programs(1) * KEYS):
            at = start + tl.arange(0, KEYS)
            present = at <= position
            rows = keys + tl.load(table + at // PAGE, present, 0).to(tl.int64) * page_stride + at % PAGE * SIZE
            block = tl.load(rows[:, None] + channels, present[:, None] & (channels < SIZE), 0.0)
            products = tl.maximum(dot(block, tl.trans(tile), None), 0.0)
            tl.store(scores + (row - first) * context + at, tl.sum(products * gains[None, :], 1), present)
