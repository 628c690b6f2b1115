"""Text to token ids, and a growing run of ids back to text that never has to be taken back."""

import codecs
import functools
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import tokenizers

SEAM = secrets.token_hex(6)  # plain ASCII, which JSON and Python's repr both leave alone

_TAG = re.compile(r"</?(think|tool_call)>")
_BRACKETED = re.compile(r"<.+>|\[.+\]|\uff5c.+\uff5c")  # the last is DeepSeek's DSML
_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>|\uff5c.+\uff5c")
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies spell a printable byte as itself, and the others, in order, as the characters from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Escaper:
    """Keeps the control tokens that a message spells out from becoming real ones, which would forge turns.

    Each gets a seam after its first character. The template passes that through, and the tokenizer cuts there.
    """

    def __init__(self, tokens: Iterable[str]) -> None:
        starts = [f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _by_first(t for t in tokens if t[1:])]
        self._first_characters = re.compile("|".join(starts) or "(?!)")

    def __call__(self, value: Any) -> Any:
        """A JSON value, with all of its strings escaped."""
        if isinstance(value, str):
            return self._first_characters.sub(rf"\g<0>{SEAM}", value)
        if isinstance(value, dict):
            return {self(key): self(each) for key, each in value.items()}
        return [self(each) for each in value] if isinstance(value, list) else value


def _any_of(words: list[str]) -> str:
    """A pattern in the shape of a trie, since a flat one would try each of a thousand tokens at every "<"."""
    if "" in words or len(words) == 1:
        return re.escape(min(words))
    return "(?:" + "|".join(re.escape(first) + _any_of(rests) for first, rests in _by_first(words)) + ")"


def _by_first(words: Iterable[str]) -> list[tuple[str, list[str]]]:
    return [(first, [word[1:] for word in run]) for first, run in groupby(sorted(set(words)), lambda word: word[0])]


class Tokenizer:
    """Built from plain functions, so that `tokenizers` and transformers can each stand behind it."""

    def __init__(
        self,
        *,
        encode: Callable[[str, bool], list[int]],
        piece_of: Callable[[int], str | None],
        join: Callable[[list[str]], str],
        added_tokens: dict[int, str],
        special_ids: frozenset[int],
        joins_added_tokens: bool = True,
        backend: tokenizers.Tokenizer | None = None,
    ) -> None:
        self.backend = backend  # which alone can encode a pair
        self._encode = encode  # (text, add_special_tokens)
        self._verbatim = {} if joins_added_tokens else added_tokens
        self.special_ids = special_ids
        # Tokens that mark structure, by their text. Some, such as <think>, are not declared special.
        self.markers = {
            text: token for token, text in added_tokens.items() if token in special_ids or _TAG.fullmatch(text)
        }
        self.piece_of, self._join, self._added_tokens = piece_of, join, added_tokens
        self._is_byte_level = self._joins(["a", "Ġb"], "a b")
        self._has_byte_pieces = self._joins(["a", "<0x62>"], "ab")
        self._adds_leading_space = self._joins(["▁a", "▁b"], "a b")  # to the text it encodes, as SentencePiece does
        self.markers_in = functools.lru_cache(16)(lambda text: [each for each in self.markers if each in text])
        self.token_bytes = functools.cache(self._token_bytes)  # filled as ids turn up: most never do

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """No token spans a seam."""
        first, *others = text.split(SEAM)
        tokens = self._encode(first, add_special_tokens)
        end = len(tokens)
        while others and add_special_tokens and end and tokens[end - 1] in self.special_ids:
            end -= 1  # what the tokenizer adds at the end stays there
        tokens[end:end] = [token for part in map(functools.cache(self.encode_within), others) for token in part]
        return tokens

    def encode_within(self, text: str) -> list[int]:
        """The tokens for `text` in the middle of a longer one."""
        if not self._adds_leading_space:
            return self._encode(text, False)
        return self._encode("\n" + text, False)[len(self._encode("\n", False)) :]  # the anchor takes that space

    def control_tokens(self, template: str) -> set[str]:
        """Those that give a conversation its structure. Many, such as DeepSeek's roles, are not declared special."""
        tags = filter(_BRACKETED.fullmatch, self._added_tokens.values())
        return self.markers.keys() | {tag for tag in tags if tag in template or _BARRED.fullmatch(tag)}

    def opening_bytes(self, token: int) -> bytes:
        """What `token` is at the start of a text, where a decoder takes back the space that encoding put there."""
        within, piece = self.token_bytes(token), self.piece_of(token)
        return self._join([piece]).encode() if self._adds_leading_space and piece and b" " in within else within

    def _token_bytes(self, token: int) -> bytes:
        """What `token` adds in the middle of a text. That may be part of a character."""
        if token in self._verbatim:
            return self._verbatim[token].encode()
        piece = self.piece_of(token)
        if piece is None:  # embeddings are often padded beyond the vocabulary
            return b""
        if self._is_byte_level and all(character in BYTE_OF_CHARACTER for character in piece):
            return bytes(BYTE_OF_CHARACTER[character] for character in piece)
        if self._has_byte_pieces and (match := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return self._join(["a", piece])[1:].encode()  # after an anchor, since decoders treat a first piece specially

    def _joins(self, pieces: list[str], text: str) -> bool:
        try:
            return self._join(pieces) == text
        except KeyError:  # a decoder written in Python may know only its own alphabet
            return False


class Detokenizer:
    """Holds back the bytes of an unfinished character. Bytes that can form none become U+FFFD."""

    def __init__(
        self, tokenizer: Tokenizer, *, skip_special_tokens: bool, starts_text: bool = False, shown: Iterable[str] = ()
    ) -> None:
        """`shown` are special tokens that are never skipped."""
        self._token_bytes = tokenizer.token_bytes
        self._next_bytes = tokenizer.opening_bytes if starts_text else tokenizer.token_bytes
        self._hidden = tokenizer.special_ids if skip_special_tokens else frozenset()
        if exceptions := self._hidden.intersection(map(tokenizer.markers.get, shown)):
            self._hidden -= exceptions
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def push(self, token: int) -> str:
        if token in self._hidden or not self._token_bytes(token):
            return ""
        piece, self._next_bytes = self._next_bytes(token), self._token_bytes
        return self._decode(piece)

    def flush(self) -> str:
        return self._decode(b"", True)


def decode_pieces(tokenizer: Tokenizer, tokens: Sequence[int], *, skip_special_tokens: bool) -> list[str]:
    """What each token adds to a text that starts with them."""
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=skip_special_tokens, starts_text=True)
    pieces = [detokenizer.push(token) for token in tokens]
    if pieces:
        pieces[-1] += detokenizer.flush()
    return pieces
