"""The sampler's Gumbel noise: the reference's, from the request's seed or from the watermark's key.

A row's noise is a "source" of six words: whether it is keyed, three words of Philox's counter, and two of key. Seeded
noise needs only the key.
"""

import triton
import triton.language as tl

from spillgate.kernels import philox
from spillgate.kernels.cuda import fields
from spillgate.kernels.cuda.fields import as_float

SOURCE_WORDS = tl.constexpr(8)  # padded, so that what follows stays aligned
_CONTEXT_DOMAIN = tl.constexpr(philox.CONTEXT_DOMAIN)
_TOKEN_DOMAIN = tl.constexpr(philox.TOKEN_DOMAIN)
_SEARCHED = tl.constexpr(1024)  # contexts that are compared at once


@triton.jit
def find_source(slot, position):
    """Reads the slot's tokens, so no program of the same launch may write them: its threads could disagree."""
    unsigned = slot.to(tl.pointer_type(tl.uint32))
    low = _mix(tl.load(unsigned + fields.SEED_LOW) ^ _mix(position.to(tl.uint32)))
    high = _mix(tl.load(unsigned + fields.SEED_HIGH) ^ _mix(low ^ 0x9E3779B9))
    zero = tl.full([], 0, tl.uint32)
    keyed, a, b, c = zero, zero, zero, zero
    width = tl.load(slot + fields.MARK_WIDTH)
    start = position - width
    if (width > 0) & (start >= tl.load(slot + fields.PROMPT_LENGTH)):  # noqa: SIM102 (`&` evaluates both sides)
        if _is_new(slot, start, width):
            coin = (high >> 8).to(tl.float32) * 2.0**-24
            key = unsigned + fields.MARK_KEYS + 2 * (coin < as_float(tl.load(slot + fields.MARK_SHARE))).to(tl.int32)
            low, high = tl.load(key), tl.load(key + 1)
            a, b, c, d = _absorb(unsigned + fields.TOKENS + start, width, low, high)
            keyed, low, high = zero + 1, low ^ d, high ^ _TOKEN_DOMAIN
    return keyed, a, b, c, low, high


@triton.jit
def store_source(words, source):
    for word in tl.static_range(6):
        tl.store(words + word, source[word].to(tl.int32))


@triton.jit
def load_source(words):
    at = words.to(tl.pointer_type(tl.uint32))
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)


@triton.jit
def gumbel(source, ids):
    """`ids` is made of aligned runs of four or more tokens, as four share a block of Philox's bits."""
    keyed, a, b, c, low, high = source
    if keyed != 0:
        blocks = (tl.min(tl.reshape(ids, ids.numel // 4, 4), 1) >> 2).to(tl.uint32)
        zeros = tl.zeros_like(blocks)
        w, x, y, z = tl.philox_impl(blocks, zeros + a, zeros + b, zeros + c, low, high)
        bits = tl.reshape(tl.join(tl.join(w, y), tl.join(x, z)), ids.shape)
        uniform = 1 - ((bits >> 8) + 1).to(tl.float32) * (2.0**-24 - 2.0**-48)  # as if divided by 2^24 + 1
    else:
        bits = _mix(_mix(ids.to(tl.uint32) ^ low) ^ high)
        uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log1p(-uniform), which Triton lacks: the ratio undoes the rounding of 1 - uniform.
    rest = 1 - uniform
    return -tl.log(tl.where(rest == 1, uniform, -tl.log(rest) * (uniform / tl.maximum(1 - rest, 1e-30))))


@triton.jit
def _is_new(slot, start, width):
    """Whether the context at `start` is none of those before it."""
    tokens = slot + fields.TOKENS
    first = tl.maximum(tl.load(slot + fields.MARK_SEARCH_FROM), start - tl.load(slot + fields.MARK_HISTORY))
    repeats = tl.zeros([_SEARCHED], tl.int32)
    for stretch in range(first, start, _SEARCHED):
        earlier = stretch + tl.arange(0, _SEARCHED)
        same = earlier < start
        for at in range(width):
            same &= tl.load(tokens + earlier + at, same, -1) == tl.load(tokens + start + at)
        repeats += same.to(tl.int32)
    return tl.sum(repeats) == 0


@triton.jit
def _absorb(context, width, low, high):
    zero = tl.full([], 0, tl.uint32)
    a, b, c, d = zero + _CONTEXT_DOMAIN, width.to(tl.uint32), zero, zero
    for at in range(0, width, 4):
        a ^= tl.load(context + at)
        b ^= tl.load(context + at + 1, at + 1 < width, 0xFFFFFFFE)
        c ^= tl.load(context + at + 2, at + 2 < width, 0xFFFFFFFD)
        d ^= tl.load(context + at + 3, at + 3 < width, 0xFFFFFFFC)
        a, b, c, d = tl.philox_impl(a, b, c, d, low ^ tl.cast(at, tl.uint32), high)
    return a, b, c, d


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)
