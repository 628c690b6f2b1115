"""Ends a model's reasoning once it has used its budget of tokens, by forcing the marker that closes it."""

from copy import copy
from typing import TYPE_CHECKING, Self

import msgspec

from spillgate.engine.api import Constraint
from spillgate.server.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class ThinkingBudget(msgspec.Struct, frozen=True):
    tokens: int
    opening: str  # empty if the prompt ends inside the reasoning
    closing: str


class BudgetConstraint:
    """Beside the request's grammar, if it has one, which lets a thought close between any two characters."""

    def __init__(self, budget: ThinkingBudget, tokenizer: Tokenizer, grammar: Constraint | None) -> None:
        self._budget, self._bytes, self._grammar = budget, tokenizer.token_bytes, grammar
        self._opening, self._closing = budget.opening.encode(), budget.closing.encode()
        self._closing_tokens = tokenizer.encode_within(budget.closing)
        self._tokens: list[int] = []
        # How many tokens there were when the thought began, and when it ended or turned out not to come.
        self._opened = None if budget.opening else 0
        self._closed: int | None = None

    def fill_mask(self, bits: "NDArray[np.int32]") -> None:
        if (forced := self._forced()) is not None:
            bits[:] = 0
            bits.view("uint32")[forced // 32] = 1 << forced % 32
        elif self._grammar:
            self._grammar.fill_mask(bits)
        else:
            bits[:] = -1

    def accept(self, token: int) -> bool:
        if self._forced() not in (None, token) or (self._grammar and not self._grammar.accept(token)):
            return False
        self._tokens.append(token)
        if self._closed is None and self._opened is None:
            start = self._text(len(self._opening)).lstrip()
            self._opened = len(self._tokens) if start.startswith(self._opening) else None
            self._closed = None if self._opened or self._opening.startswith(start) else len(self._tokens)
        elif self._closed is None and self._closing in self._text(len(self._closing)):
            self._closed = len(self._tokens)
        return True

    def rollback(self, tokens: int) -> None:
        del self._tokens[len(self._tokens) - tokens :]
        self._opened, self._closed = (
            None if count is None or count > len(self._tokens) else count for count in (self._opened, self._closed)
        )
        if self._grammar:
            self._grammar.rollback(tokens)

    def copy(self) -> Self:
        twin = copy(self)
        twin._tokens, twin._grammar = self._tokens[:], self._grammar and self._grammar.copy()
        return twin

    def _forced(self) -> int | None:
        if self._opened is None or self._closed is not None or len(self._tokens) - self._opened < self._budget.tokens:
            return None
        if self._text(4).decode(errors="replace").endswith("\ufffd"):  # a character is unfinished
            return None
        closing = self._closing_tokens
        return closing[next((n for n in range(len(closing) - 1, 0, -1) if self._tokens[-n:] == closing[:n]), 0)]

    def _text(self, last_tokens: int) -> bytes:
        return b"".join(map(self._bytes, self._tokens[-last_tokens:]))
