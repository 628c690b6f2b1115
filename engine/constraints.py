"""Calls into a request's Constraint. It is the caller's code: what it raises, and the time it takes, cost only it."""

import time
from concurrent.futures import Executor, Future
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from spillgate.engine.api import Constraint

Masks = NDArray[np.int32]

_QUICK_TO_RECOVER = 4  # masks in a row


class GrammarState:
    """One choice's constraint. While that is slow, it works on a thread of its own, ahead of the choice's steps."""

    def __init__(self, source: Constraint, vocab_size: int) -> None:
        self.source = source  # copies of one constraint may share a lock, so they are slow together
        self.fault: str | None = None  # what the constraint raised; it then allows nothing
        self.ahead: Future[Masks] | None = None  # the next mask, while it is slow
        self._constraint, self._words = source.copy(), -(-vocab_size // 32)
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
