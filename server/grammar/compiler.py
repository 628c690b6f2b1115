"""Turn a grammar into the engine's Constraint, with llguidance. This runs in the engine's process."""

import functools
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from queue import LifoQueue
from typing import TYPE_CHECKING, Self

from llguidance import LLExecutor, LLMatcher

from spillgate.engine.api import Constraint, EngineInfo
from spillgate.server.grammar.trial import Trial
from spillgate.server.grammar.vocabulary import Tokens, Vocabulary
from spillgate.server.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_THREADS = 2  # so that one slow grammar does not hold up the rest
_NICENESS = 5
_SLOW_SECONDS = 0.003
_STACK_BYTES = 8 * 2**20  # some systems give a thread far less
_CACHED_GRAMMARS = 64
_PIECES_AT_ONCE = 128
_MAX_ERROR_LENGTH = 1000


class GrammarError(Exception):
    """The grammar is at fault."""


class Compiler:
    """Works on threads of its own, where llguidance releases the GIL, so that steps go on meanwhile."""

    def __init__(self, tokenizer: Tokenizer, info: EngineInfo) -> None:
        self._tokenizer, self._info = tokenizer, info
        threading.stack_size(_STACK_BYTES)
        # They, and the trials that they start, yield the cores to steps.
        self._threads = ThreadPoolExecutor(_THREADS, "grammar", initializer=os.nice, initargs=(_NICENESS,))
        self._trials: LifoQueue[Trial] = LifoQueue()  # the second starts only if two grammars ever coincide
        for _ in range(_THREADS):
            self._trials.put(Trial())
        self._loading = threading.Lock()
        self._try_once = functools.lru_cache(_CACHED_GRAMMARS)(self._try)

    def submit(self, grammar: str) -> Future[Constraint]:
        """Each call gets its own, since a matcher's copies share a lock that a slow mask holds."""
        return self._threads.submit(self._compile, grammar)

    def warm_up(self) -> None:
        """Indexing the vocabulary holds the GIL, so it is best done while no stream waits."""
        self._threads.submit(self._load)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _compile(self, grammar: str) -> Constraint:
        tokens, vocabulary = self._load()
        self._try_once(grammar)
        _raise_if_failed(matcher := vocabulary.compile(grammar))
        return _Matcher(matcher, frozenset(tokens.eos))

    def _try(self, grammar: str) -> None:
        trial = self._trials.get()
        try:
            if objection := trial.objection(self._load()[0], grammar):
                raise GrammarError(objection)
        finally:
            self._trials.put(trial)

    def _load(self) -> tuple[Tokens, Vocabulary]:
        with self._loading:
            return self._vocabulary

    @functools.cached_property
    def _vocabulary(self) -> tuple[Tokens, Vocabulary]:
        if not self._info.eos_token_ids:
            raise GrammarError("this model has no end-of-sequence token, with which a grammar could end")
        tokenizer, size = self._tokenizer, self._info.vocab_size
        tokens = Tokens(
            pieces=[piece for start in range(0, size, _PIECES_AT_ONCE) for piece in self._pieces(start)],
            markers=[token for token in tokenizer.markers.values() if token < size],
            eos=list(self._info.eos_token_ids),
        )
        return tokens, Vocabulary(tokens, tokenizer.encode_within)

    def _pieces(self, start: int) -> list[bytes]:
        time.sleep(0)  # or each time that a step wants the GIL back, it would wait 5 ms for it
        return list(map(self._tokenizer.token_bytes, range(start, min(start + _PIECES_AT_ONCE, self._info.vocab_size))))


class _Matcher:
    def __init__(self, matcher: LLMatcher, eos: frozenset[int], ends: int = 0) -> None:
        self._matcher, self._eos = matcher, eos
        self._ends = ends  # end-of-sequence tokens accepted; llguidance refuses those once a grammar is complete
        self._slow_mask = b""  # the current mask, if it took long

    def fill_mask(self, bits: "NDArray[np.int32]") -> None:
        began = time.thread_time()
        mask = self._matcher.compute_bitmask()
        self._slow_mask = mask if time.thread_time() - began > _SLOW_SECONDS else b""
        bits.data.cast("B")[:] = mask[: bits.nbytes]  # it may have a spare word
        _raise_if_failed(self._matcher)

    def accept(self, token: int) -> bool:
        slow_mask, self._slow_mask = self._slow_mask, b""
        if token in self._eos:
            self._ends += (allowed := self._matcher.is_accepting())
            return allowed
        if self._ends:
            return False
        if slow_mask and slow_mask[token // 8] >> token % 8 & 1:
            # This will be slow too, and llguidance lets go of the GIL for it only in a batch of two or more.
            (spare := self._matcher.deep_copy()).reset()
            allowed = LLExecutor(1).consume_token_par([(self._matcher, token), (spare, token)])[0]
        else:
            allowed = self._matcher.try_consume_tokens([token]) == 1
        _raise_if_failed(self._matcher)
        return allowed

    def rollback(self, tokens: int) -> None:
        ends, self._slow_mask = min(tokens, self._ends), b""
        self._ends -= ends
        if tokens > ends:
            self._matcher.rollback(tokens - ends)

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._eos, self._ends)


def _raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        error = matcher.get_error().strip()[:_MAX_ERROR_LENGTH]
        raise GrammarError("the branches of a oneOf may overlap; use anyOf" if "coerce_one_of" in error else error)
