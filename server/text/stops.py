"""Find stop strings in a reply that comes in pieces."""

from collections.abc import Sequence
from typing import Literal


class Thought:
    """Tells the reasoning that a reply starts with, its markers and the space after it included, from the answer."""

    def __init__(self, opening: str, closing: str) -> None:
        """`opening` is empty if the prompt ends inside the reasoning."""
        self._opening, self._closing, self._held = opening, closing, ""
        self._place: Literal["before", "inside", "after", "answer"] = "before"

    def split(self, piece: str, *, is_last: bool = False) -> tuple[str, str]:
        text, self._held = self._held + piece, ""
        end = 0  # of the thought
        if self._place == "before":
            if (start := text.lstrip()).startswith(self._opening):
                self._place, end = "inside", len(text) - len(start) + len(self._opening)
            elif self._opening.startswith(start) and not is_last:
                self._held = text
                return "", ""
            else:
                self._place = "answer"
        if self._place == "inside":
            if (closing := text.find(self._closing, end)) < 0:
                end = len(text) if is_last else max(end, start_of_partial(text, self._closing))
                self._held = text[end:]
                return text[:end], ""
            self._place, end = "after", closing + len(self._closing)
        if self._place == "after":
            end = len(text) - len(text[end:].lstrip())
            self._place = "answer" if text[end:] else "after"
        return text[:end], text[end:]


class StopScanner:
    """Holds back just what could be the start of a stop string. They apply to the answer, and not to a `thought`."""

    def __init__(self, stops: Sequence[str], *, keep_stop: bool, thought: Thought | None = None) -> None:
        self.found: str | None = None
        self._stops, self._keep_stop, self._thought = stops, keep_stop, thought
        self._held = ""

    def push(self, piece: str, *, may_stop: bool, is_last: bool = False) -> str:
        """The text that is now safe to show. Once `found` is set, there is no more."""
        if not self._stops:
            return piece
        thought, piece = self._thought.split(piece, is_last=is_last) if self._thought else ("", piece)
        text = self._held + piece
        # Only a match that ends in `piece` counts: an earlier one was passed over on purpose.
        matches = [(text.find(stop, max(len(self._held) - len(stop) + 1, 0)), stop) for stop in self._stops]
        if may_stop and (match := min((match for match in matches if match[0] >= 0), default=None)):
            start, self.found = match
            self._held = ""
            return thought + text[: start + len(self.found) * self._keep_stop]
        safe = len(text) if is_last else min(start_of_partial(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return thought + text[:safe]


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
