"""Finds the watermark in token ids. It needs the key, but neither the model nor the prompt, nor torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from spillgate.engine.watermark.config import Watermark
from spillgate.kernels.philox import as_uniform, keyed_bits

SIGNIFICANCE = 0.01


@dataclass(frozen=True)
class Detection:
    score: float  # about 1 a token on unmarked text
    p_value: float  # the chance that unmarked text scores as much
    num_scored_tokens: int
    is_watermarked: bool


def detect(watermark: Watermark, token_ids: Sequence[int]) -> Detection:
    """Each context is scored only where it first occurs, which makes the scores of unmarked text independent."""
    width = watermark.context_width
    padded = np.array([-1] * width + list(token_ids), np.int32)
    contexts, first = np.unique(sliding_window_view(padded, width)[:-1], axis=0, return_index=True)
    weights = 1 - watermark.second_share, watermark.second_share
    score = 0.0
    for key, weight in zip(watermark.keys, weights, strict=True):
        if weight:
            uniform = as_uniform(keyed_bits(key, contexts, padded[width + first]))
            score -= weight * float(np.log1p(-uniform, dtype=np.float64).sum())
    # A sum of exponentials is a gamma. For two keys' weighted sum, take the gamma with its mean and variance.
    variance = sum(weight**2 for weight in weights)
    p_value = gamma_tail(len(first) / variance, score / variance)
    return Detection(score, p_value, len(first), p_value <= SIGNIFICANCE)


def gamma_tail(shape: float, x: float) -> float:
    """The regularized upper incomplete gamma function, Q(shape, x)."""
    if x <= 0:
        return 1.0
    scale = math.exp(shape * math.log(x) - x - math.lgamma(shape))
    if x < shape + 1:  # the power series of the lower tail
        total = term = 1 / shape
        for step in count(1):
            term *= x / (shape + step)
            total += term
            if term < 1e-16 * total:
                return 1 - scale * total
    # Legendre's continued fraction, from the bottom up. It converges slowest just above the mean.
    fraction = 0.0
    for step in range(100 + 10 * math.isqrt(int(shape)), 0, -1):
        fraction = step * (shape - step) / (x - shape + 2 * step + 1 + fraction)
    return scale / (x - shape + 1 + fraction)
