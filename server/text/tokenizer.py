"""Text to token ids, and each id back to the bytes that it stands for."""

import functools
import re
from collections.abc import Callable

_TAG = re.compile(r"</?(think|tool_call)>")
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies spell a printable byte as itself, and the others, in order, as the characters from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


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
    ) -> None:
        self.encode = encode  # (text, add_special_tokens)
        self.special_ids = special_ids
        # Tokens that mark structure, by their text. Some, such as <think>, are not declared special.
        self.markers = {
            text: token for token, text in added_tokens.items() if token in special_ids or _TAG.fullmatch(text)
        }
        self.piece_of, self._join, self._added_tokens = piece_of, join, added_tokens
        self._is_byte_level = self._joins(["a", "Ġb"], "a b")
        self._has_byte_pieces = self._joins(["a", "<0x62>"], "ab")
        self.adds_leading_space = self._joins(["▁a", "▁b"], "a b")  # to the text it encodes, as SentencePiece does
        self.token_bytes = functools.cache(self._token_bytes)  # filled as ids turn up: most never do

    def encode_within(self, text: str) -> list[int]:
        """The tokens for `text` in the middle of a longer one."""
        anchor = "\n" * self.adds_leading_space  # takes the space that a text's start is given
        return self.encode(anchor + text, False)[len(self.encode(anchor, False)) :]

    def _token_bytes(self, token: int) -> bytes:
        """What `token` adds in the middle of a text. That may be part of a character."""
        if token in self._added_tokens:
            return self._added_tokens[token].encode()
        piece = self.piece_of(token)
        if piece is None:  # embeddings are often padded beyond the vocabulary
            return b""
        if self._is_byte_level and all(character in _BYTE_OF_CHARACTER for character in piece):
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        if self._has_byte_pieces and (match := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return self._join(["a", piece])[1:].encode()  # after an anchor, since decoders treat a first piece specially

    def _joins(self, pieces: list[str], text: str) -> bool:
        try:
            return self._join(pieces) == text
        except KeyError:  # a decoder written in Python may know only its own alphabet
            return False
