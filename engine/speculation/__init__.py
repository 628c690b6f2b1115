"""Speculative decoding: who proposes tokens, and how many are worth verifying.

Verification needs no code of its own. The target samples every drafted position as it would have anyway, and a draft
stands while it equals that sample.
"""
