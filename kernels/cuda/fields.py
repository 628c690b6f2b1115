"""The slot table's layout as constants that Triton can compile in: each is a field's offset in 32-bit words."""

import numpy as np
import triton
import triton.language as tl

from spillgate.kernels import slots


def _word(record: np.dtype, name: str) -> tl.constexpr:
    assert record.fields is not None
    return tl.constexpr(record.fields[name][1] // 4)


TEMPERATURE = _word(slots.HEADER, "temperature")
TOP_P = _word(slots.HEADER, "top_p")
MIN_P = _word(slots.HEADER, "min_p")
PRESENCE_PENALTY = _word(slots.HEADER, "presence_penalty")
FREQUENCY_PENALTY = _word(slots.HEADER, "frequency_penalty")
REPETITION_PENALTY = _word(slots.HEADER, "repetition_penalty")
TOP_K = _word(slots.HEADER, "top_k")
SEED_LOW = _word(slots.HEADER, "seed_low")
SEED_HIGH = _word(slots.HEADER, "seed_high")
PROMPT_LENGTH = _word(slots.HEADER, "prompt_length")
LOGPROBS = _word(slots.HEADER, "logprobs")
PROMPT_LOGPROBS = _word(slots.HEADER, "prompt_logprobs")
BIAS_COUNT = _word(slots.HEADER, "bias_count")
BAN_COUNT = _word(slots.HEADER, "ban_count")
BAN_BEFORE = _word(slots.HEADER, "ban_before")
REPORTS_KEPT = _word(slots.HEADER, "reports_kept")
MARK_WIDTH = _word(slots.HEADER, "mark_width")
MARK_SEARCH_FROM = _word(slots.HEADER, "mark_search_from")
MARK_HISTORY = _word(slots.HEADER, "mark_history")
MARK_SHARE = _word(slots.HEADER, "mark_share")
MARK_KEYS = _word(slots.HEADER, "mark_keys")
BIAS_TOKENS = _word(slots.HEADER, "bias_tokens")
BIAS_VALUES = _word(slots.HEADER, "bias_values")
BAN_TOKENS = _word(slots.HEADER, "ban_tokens")
TOKENS = tl.constexpr(slots.HEADER_WORDS)

SCORE_LOGPROB = _word(slots.SCORE, "logprob")
SCORE_RANK = _word(slots.SCORE, "rank")
SCORE_TOP_IDS = _word(slots.SCORE, "top_ids")
SCORE_TOP_LOGPROBS = _word(slots.SCORE, "top_logprobs")
SCORE_WORDS = tl.constexpr(slots.SCORE_WORDS)

NO_TOKEN = tl.constexpr(slots.NO_TOKEN)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INF = tl.constexpr(float("inf"))
NO_KEY = tl.constexpr(1 - 2**31)  # below the key of every logit


@triton.jit
def as_float(word):
    return word.to(tl.float32, bitcast=True)


@triton.jit
def as_word(number):
    return number.to(tl.int32, bitcast=True)


@triton.jit
def to_key(logit):
    """An int32 that sorts as the float32 does, so that a cut can be bisected and "above" is "at least key + 1"."""
    word = as_word(logit)
    return tl.where(word < 0, -(word & 0x7FFFFFFF), word)


@triton.jit
def from_key(key):
    size = as_float(tl.abs(key))
    return tl.where(key < 0, -size, size)
