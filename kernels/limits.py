"""Sizes of the sampler's fixed buffers. Kept free of torch, so that requests can be checked against them anywhere."""

MAX_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKENS = 128
