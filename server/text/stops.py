"""Find stop strings in a reply that comes in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Holds back just what could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], *, keep_stop: bool) -> None:
        self.found: str | None = None
        self._stops, self._keep_stop = stops, keep_stop
        self._held = ""

    def push(self, piece: str, *, may_stop: bool, is_last: bool = False) -> str:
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
        safe = len(text) if is_last else min(start_of_partial(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
