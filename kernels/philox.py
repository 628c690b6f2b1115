"""The watermark's keyed function, `philox4x32-10-v1`. Only NumPy, as the detector runs without torch."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Words = NDArray[np.uint64]  # 32-bit values, with room for their products

CONTEXT_DOMAIN = 0x574D4358
TOKEN_DOMAIN = 0x574D544B
_LOW = 0xFFFFFFFF


def keyed_bits(key: int, contexts: ArrayLike, tokens: ArrayLike) -> Words:
    """32 bits for each token after its context. The last axis of `contexts` is one context; the rest broadcasts."""
    context, candidates = (np.asarray(ids, np.int64).astype(np.uint64) & _LOW for ids in (contexts, tokens))
    high, low = divmod(key, 2**32)
    width = context.shape[-1]
    state: list[Any] = [CONTEXT_DOMAIN, width, 0, 0]
    for offset in range(0, width, 4):
        group = [context[..., offset + word] if offset + word < width else _LOW - word for word in range(4)]
        state = _philox([old ^ new for old, new in zip(state, group, strict=True)], low ^ offset, high)
    words = _philox([candidates >> 2, *state[:3]], low ^ state[3], high ^ TOKEN_DOMAIN)
    return np.asarray(np.choose((candidates & 3).astype(np.intp), words))


def as_uniform(bits: Words) -> NDArray[np.float32]:
    """Strictly between 0 and 1. The sampler favours tokens whose value is high."""
    return (((bits >> 8) + 1) / (2**24 + 1)).astype(np.float32)


def _philox(counter: list[Any], low: Any, high: Any) -> list[Words]:
    words: list[Any] = [np.asarray(word, np.uint64) for word in (*counter, low, high)]
    a, b, c, d, low, high = words
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (second >> 32) ^ b ^ low, second & _LOW, (first >> 32) ^ d ^ high, first & _LOW
        low, high = (low + 0x9E3779B9) & _LOW, (high + 0xBB67AE85) & _LOW
    return [a, b, c, d]
