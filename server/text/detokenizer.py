"""Turn a growing run of token ids into text that never has to be taken back."""

import codecs
from collections.abc import Iterable, Sequence

from spillgate.server.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of an unfinished character. Bytes that can form none become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool, shown: Iterable[str] = ()) -> None:
        """`shown` are special tokens that are never skipped."""
        self._token_bytes = tokenizer.token_bytes
        self._hidden = tokenizer.special_ids if skip_special_tokens else frozenset()
        if exceptions := self._hidden.intersection(map(tokenizer.markers.get, shown)):
            self._hidden -= exceptions
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def push(self, token: int) -> str:
        return "" if token in self._hidden else self._decode(self._token_bytes(token))

    def flush(self) -> str:
        return self._decode(b"", True)


def decode_pieces(tokenizer: Tokenizer, tokens: Sequence[int], *, skip_special_tokens: bool) -> list[str]:
    """What each token adds to a text that starts with them."""
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=skip_special_tokens)
    pieces = [detokenizer.push(token) for token in tokens]
    if pieces:
        pieces[-1] += detokenizer.flush()
    first = next((place for place, piece in enumerate(pieces) if piece), None)
    if first is not None and tokenizer.adds_leading_space:
        pieces[first] = pieces[first].removeprefix(" ")
    return pieces


class StopScanner:
    """Finds stop strings in a text that comes in pieces, holding back just what could be the start of one."""

    def __init__(self, stops: Sequence[str], *, keep_stop: bool) -> None:
        self.found: str | None = None
        self._stops, self._keep_stop = stops, keep_stop
        self._held = ""

    def push(self, piece: str, *, may_stop: bool) -> str:
        """The text that is now safe to show. Once `found` is set, there is no more."""
        if not self._stops:
            return piece
        text = self._held + piece
        # Only a match that ends in `piece` counts: an earlier one was passed over on purpose.
        matches = [(text.find(stop, max(len(self._held) - len(stop) + 1, 0)), stop) for stop in self._stops]
        if may_stop and (match := min((match for match in matches if match[0] >= 0), default=None)):
            start, self.found = match
            self._held = ""
            return text[: start + len(self.found) * self._keep_stop]
        safe = min(start_of_partial(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
