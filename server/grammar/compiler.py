"""Turn a grammar into the engine's Constraint, with llguidance. This runs in the engine's process."""

import functools
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Self

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from spillgate.engine.api import Constraint, EngineInfo
from spillgate.engine.config import EngineConfig
from spillgate.server.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error quotes the reply so far
_CACHED_GRAMMARS = 64
_MAX_ERROR_LENGTH = 1000


class GrammarError(Exception):
    pass


class Compiler:
    """Works on threads of its own, where llguidance releases the GIL, so that steps go on meanwhile."""

    def __init__(self, tokenizer_name: str, config: EngineConfig, info: EngineInfo) -> None:
        self._tokenizer_name, self._config, self._info = tokenizer_name, config, info
        self._threads = ThreadPoolExecutor(2, "grammar")  # one slow grammar does not hold up the rest
        self._vocabulary: LLTokenizer | None = None  # built for the first grammar: many servers never see one
        self._building = threading.Lock()
        self.compile = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def submit(self, grammar: str) -> Future[Constraint]:
        """The result is shared, so it is only for copying."""
        return self._threads.submit(self.compile, grammar)

    def _compile(self, grammar: str) -> Constraint:
        with self._building:
            vocabulary = self._vocabulary = self._vocabulary or self._build_vocabulary()
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # finds a grammar that allows nothing, and warms the lexer for every copy
        _raise_if_failed(matcher)
        return _Matcher(matcher, frozenset(self._info.eos_token_ids))

    def _build_vocabulary(self) -> LLTokenizer:
        from spillgate.server.text.loading import load_tokenizer

        if not (eos := list(self._info.eos_token_ids)):
            raise GrammarError("this model has no end-of-sequence token, with which a grammar could end")
        tokenizer = load_tokenizer(self._tokenizer_name, self._config)
        return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, self._info.vocab_size, eos[0])), eos_token=eos)


class _Vocabulary:
    """A Tokenizer in the shape that llguidance asks for. So a grammar sees the very bytes that clients will."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos: int) -> None:
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self.eos_token_id = eos
        self.special_token_ids = {token for token in tokenizer.markers.values() if token < size}
        self._encode = tokenizer.encode
        self._anchor = "\n" if tokenizer.adds_leading_space else ""  # takes the space that a text's start is given
        self._anchor_length = len(self._encode(self._anchor, False))
        self._plain = {piece: token for token, piece in enumerate(self.tokens) if token not in self.special_token_ids}

    def __call__(self, text: bytes) -> list[int]:
        """How to spell text that the grammar forces: as the tokenizer would, if that is exact and has no marker."""
        tokens = self._encode(self._anchor + text.decode(), False)[self._anchor_length :]
        is_plain = all(token < len(self.tokens) and token not in self.special_token_ids for token in tokens)
        if is_plain and b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        return [self._plain[piece] for byte in text if (piece := bytes([byte])) in self._plain]


class _Matcher:
    def __init__(self, matcher: LLMatcher, eos: frozenset[int], ends: int = 0) -> None:
        self._matcher, self._eos = matcher, eos
        self._ends = ends  # end-of-sequence tokens accepted; llguidance refuses those once a grammar is complete

    def fill_mask(self, bits: "NDArray[np.int32]") -> None:
        bits.data.cast("B")[:] = self._matcher.compute_bitmask()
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
