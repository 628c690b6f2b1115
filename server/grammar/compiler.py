"""Turn a grammar into the engine's Constraint, with llguidance. This runs in the engine's process."""

import functools
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from queue import LifoQueue
from typing import TYPE_CHECKING, Self

from llguidance import LLMatcher

from spillgate.engine.api import Constraint, EngineInfo
from spillgate.engine.config import EngineConfig
from spillgate.server.grammar.trial import Trial
from spillgate.server.grammar.vocabulary import Tokens, Vocabulary

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_THREADS = 2  # so that one slow grammar does not hold up the rest
_STACK_BYTES = 8 * 2**20  # some systems give a thread far less
_CACHED_GRAMMARS = 64
_MAX_ERROR_LENGTH = 1000


class GrammarError(Exception):
    """The grammar is at fault."""


class Compiler:
    """Works on threads of its own, where llguidance releases the GIL, so that steps go on meanwhile."""

    def __init__(self, tokenizer_name: str, config: EngineConfig, info: EngineInfo) -> None:
        self._tokenizer_name, self._config, self._info = tokenizer_name, config, info
        threading.stack_size(_STACK_BYTES)
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._trials: LifoQueue[Trial] = LifoQueue()  # the second starts only if two grammars ever coincide
        for _ in range(_THREADS):
            self._trials.put(Trial())
        self._loading = threading.Lock()
        self._compile_once = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def submit(self, grammar: str) -> Future[Constraint]:
        """The result is shared, so it is only for copying."""
        return self._threads.submit(self._compile_once, grammar)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _compile(self, grammar: str) -> Constraint:
        with self._loading:
            tokens, vocabulary = self._vocabulary
        trial = self._trials.get()
        try:
            if objection := trial.objection(tokens, grammar):
                raise GrammarError(objection)
        finally:
            self._trials.put(trial)
        _raise_if_failed(matcher := vocabulary.compile(grammar))
        return _Matcher(matcher, frozenset(tokens.eos))

    @functools.cached_property
    def _vocabulary(self) -> tuple[Tokens, Vocabulary]:
        """Built for the first grammar: many servers never see one."""
        from spillgate.server.text.loading import load_tokenizer

        if not self._info.eos_token_ids:
            raise GrammarError("this model has no end-of-sequence token, with which a grammar could end")
        tokenizer, size = load_tokenizer(self._tokenizer_name, self._config), self._info.vocab_size
        tokens = Tokens(
            pieces=[tokenizer.token_bytes(token) for token in range(size)],
            markers=[token for token in tokenizer.markers.values() if token < size],
            eos=list(self._info.eos_token_ids),
        )
        return tokens, Vocabulary(tokens, tokenizer.encode_within)


class _Matcher:
    def __init__(self, matcher: LLMatcher, eos: frozenset[int], ends: int = 0) -> None:
        self._matcher, self._eos = matcher, eos
        self._ends = ends  # end-of-sequence tokens accepted; llguidance refuses those once a grammar is complete

    def fill_mask(self, bits: "NDArray[np.int32]") -> None:
        bits.data.cast("B")[:] = self._matcher.compute_bitmask()[: bits.nbytes]  # it may have a spare word
        _raise_if_failed(self._matcher)

    def accept(self, token: int) -> bool:
        if token in self._eos:
            self._ends += (allowed := self._matcher.is_accepting())
            return allowed
        return not self._ends and self._matcher.try_consume_tokens([token]) == 1

    def rollback(self, tokens: int) -> None:
        ends = min(tokens, self._ends)
        self._ends -= ends
        if tokens > ends:
            self._matcher.rollback(tokens - ends)

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._eos, self._ends)


def _raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise GrammarError(matcher.get_error().strip()[:_MAX_ERROR_LENGTH])
