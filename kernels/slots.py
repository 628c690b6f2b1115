"""The slot table: all that the device knows about each running sequence, as one int32 row per slot.

A row is a header of sampling settings, then the sequence's tokens. The sampler appends to the tokens and the next
step's embedding reads them, so a step can be launched before the host has seen the token that it starts from.
cpu/csrc/slots.h mirrors these layouts.
"""

import numpy as np

from spillgate.kernels.limits import MAX_LOGIT_BIASES, MAX_LOGPROBS, MAX_STOP_TOKENS

MAX_BANS = 2 * MAX_STOP_TOKENS  # the request's stop tokens and the model's

HEADER = np.dtype(
    [
        ("temperature", "f4"),  # 0 is greedy
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("repetition_penalty", "f4"),
        ("top_k", "i4"),  # 0 is off
        ("seed_low", "u4"),
        ("seed_high", "u4"),
        ("prompt_length", "i4"),
        ("logprobs", "i4"),  # how many alternatives to report; -1 scores nothing
        ("prompt_logprobs", "i4"),
        ("bias_count", "i4"),
        ("ban_count", "i4"),
        ("ban_before", "i4"),  # banned tokens may not take a position below this
        ("reports_kept", "i4"),  # whether the sampler says which tokens its filters left
        ("mark_width", "i4"),  # tokens in the watermark's context; 0 is no watermark
        ("mark_search_from", "i4"),  # a context is a repeat if it also starts at or after this position,
        ("mark_history", "i4"),  # and no more than this many tokens earlier
        ("mark_share", "f4"),  # the chance that a position takes the second key
        ("mark_keys", "u4", 4),  # the first key's low and high words, then the second's
        ("bias_tokens", "i4", MAX_LOGIT_BIASES),
        ("bias_values", "f4", MAX_LOGIT_BIASES),
        ("ban_tokens", "i4", MAX_BANS),
    ]
)
HEADER_WORDS = HEADER.itemsize // 4

# One row of the `score` kernel's output.
SCORE = np.dtype(
    [("logprob", "f4"), ("rank", "i4"), ("top_ids", "i4", MAX_LOGPROBS), ("top_logprobs", "f4", MAX_LOGPROBS)]
)
SCORE_WORDS = SCORE.itemsize // 4

NO_TOKEN = -1  # what the sampler reports for a row with a NaN, or with no finite best logit
