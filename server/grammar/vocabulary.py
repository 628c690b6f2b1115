"""A model's tokens in the shape that llguidance asks for, so that a grammar sees the very bytes that clients will."""

from collections.abc import Callable

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

_LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error quotes the reply so far


class Tokens(msgspec.Struct):
    pieces: list[bytes]
    markers: list[int]  # never part of a grammar's text
    eos: list[int]


class Vocabulary:
    def __init__(self, tokens: Tokens, encode: Callable[[str], list[int]] = lambda _: []) -> None:
        self.tokens, self.special_token_ids = tokens.pieces, tokens.markers
        self.eos_token_id, self.bos_token_id = tokens.eos[0], None
        self._encode = encode
        markers = set(tokens.markers)
        self._plain = {token: piece for token, piece in enumerate(tokens.pieces) if token not in markers}
        self._of_byte = {piece[0]: token for token, piece in self._plain.items() if len(piece) == 1}
        self._trie = LLTokenizer(TokenizerWrapper(self), eos_token=tokens.eos)

    def __call__(self, text: bytes) -> list[int]:
        """How to spell text that a grammar forces: as the tokenizer would, if that is exact and has no marker."""
        tokens = self._encode(text.decode())
        if b"".join(self._plain.get(token, b"\xff") for token in tokens) == text:
            return tokens
        return [self._of_byte[byte] for byte in text if byte in self._of_byte]

    def compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._trie, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # finds a grammar that allows nothing, and warms the lexer for every copy
        return matcher
