"""Calls into a request's Constraint. It is the caller's code: what it raises, and the time it takes, cost only it."""

import time
from collections import defaultdict
from concurrent.futures import Executor, Future
from copy import copy
from itertools import takewhile
from typing import Self

import numpy as np
from numpy.typing import NDArray

from spillgate.engine.api import Constraint, SamplingParams

Masks = NDArray[np.int32]

_QUICK_TO_RECOVER = 4  # masks in a row


class Bans:
    """A request's `allowed_token_ids` and `bad_words_ids`, beside its grammar if it has one."""

    def __init__(self, sampling: SamplingParams, vocab_size: int, grammar: Constraint | None) -> None:
        self.grammar = grammar
        self._tokens: list[int] = []
        self._endings: dict[tuple[int, ...], set[int]] = defaultdict(set)  # of bad words, by their other tokens
        for *start, last in sampling.bad_words_ids:
            self._endings[tuple(start)].add(last)
        self._is_allowed = np.full(-(-vocab_size // 32) * 32, sampling.allowed_token_ids is None)
        self._is_allowed[list(sampling.allowed_token_ids or ())] = True
        self._is_allowed[list(self._endings.pop((), ()))] = False
        self._mask = np.packbits(self._is_allowed, bitorder="little").view("<i4")
        self._lengths = {len(start) for start in self._endings}

    def fill_mask(self, bits: Masks) -> None:
        if self.grammar:
            self.grammar.fill_mask(bits)
            bits &= self._mask
        else:
            bits[:] = self._mask
        for token in self._banned_now():
            bits.view("uint32")[token // 32] &= ~np.uint32(1 << token % 32)

    def accept(self, token: int) -> bool:
        is_allowed = bool(self._is_allowed[token]) and token not in self._banned_now()
        if is_allowed := is_allowed and (not self.grammar or self.grammar.accept(token)):
            self._tokens.append(token)
        return is_allowed

    def rollback(self, tokens: int) -> None:
        del self._tokens[len(self._tokens) - tokens :]
        if self.grammar:
            self.grammar.rollback(tokens)

    def copy(self) -> Self:
        twin = copy(self)
        twin._tokens, twin.grammar = self._tokens[:], self.grammar and self.grammar.copy()
        return twin

    def _banned_now(self) -> set[int]:
        return {token for length in self._lengths for token in self._endings.get(tuple(self._tokens[-length:]), ())}


class GrammarState:
    """One choice's constraint. While that is slow, it works on a thread of its own, ahead of the choice's steps."""

    def __init__(self, constraint: Constraint, vocab_size: int) -> None:
        inner = constraint.grammar if isinstance(constraint, Bans) else None
        self.source = inner or constraint  # copies of one constraint may share a lock, so they are slow together
        self.fault: str | None = None  # what the constraint raised; it then allows nothing
        self.ahead: Future[Masks] | None = None  # the next mask, while it is slow
        self._constraint, self._words = constraint.copy(), -(-vocab_size // 32)
        self._thread: Executor | None = None
        self._quick_seconds, self._quick_masks = 0.0, 0

    def step_aside(self, thread: Executor, quick_seconds: float) -> None:
        """`thread` may still be busy with the constraint. Once masks take under `quick_seconds`, it is left again."""
        self._thread, self._quick_seconds, self._quick_masks = thread, quick_seconds, 0
        self.ahead = thread.submit(self.masks, ())

    def accept(self, token: int) -> bool:
        if self._thread and self._quick_masks < _QUICK_TO_RECOVER:
            self.ahead = self._thread.submit(self._mask_after, token)
            return True
        self._thread = self.ahead = None
        return self._accept(token)

    def allowed_prefix(self, drafts: list[int]) -> list[int]:
        allowed = [] if self.ahead else list(takewhile(self._accept, drafts))
        try:
            if allowed:
                self._constraint.rollback(len(allowed))
        except Exception as error:
            self.fault = _describe(error)
        return allowed

    def masks(self, drafts: tuple[int, ...]) -> Masks:
        """For the next token, and for the one after each draft."""
        masks = np.zeros((1 + len(drafts), self._words), np.int32)
        try:
            self._constraint.fill_mask(masks[0])
            for token, mask in zip(drafts, masks[1:], strict=True):
                self._constraint.accept(token)
                self._constraint.fill_mask(mask)
            if drafts:
                self._constraint.rollback(len(drafts))
        except Exception as error:
            self.fault = self.fault or _describe(error)
        return masks if self.fault is None else np.zeros_like(masks)

    def _mask_after(self, token: int) -> Masks:
        began = time.thread_time()
        if not self._accept(token):
            self.fault = self.fault or "it refused a token that it had allowed"
        masks = self.masks(())
        self._quick_masks = self._quick_masks + 1 if time.thread_time() - began < self._quick_seconds else 0
        return masks

    def _accept(self, token: int) -> bool:
        try:
            return self._constraint.accept(token)
        except Exception as error:
            self.fault = self.fault or _describe(error)
            return False


def _describe(error: Exception) -> str:
    return str(error) or type(error).__name__
