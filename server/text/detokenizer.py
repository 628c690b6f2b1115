"""Turn a growing run of token ids into text that never has to be taken back."""

import codecs
from collections.abc import Iterable, Sequence

from spillgate.server.text.tokenizer import Tokenizer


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
