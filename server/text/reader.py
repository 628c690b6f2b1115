"""The steps that parsers of a growing text are made of. Each is a generator, so it can pause where the text ends."""

import json
from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any, Literal, TypeVar

from spillgate.server.text.stops import start_of_partial

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields whenever it needs more text
Kind = Literal["reasoning", "text", "call", "arguments"]


class Reader(ABC):
    """Text before the cursor has been looked at but is not settled: it is then shown, dropped, or read again."""

    def __init__(self) -> None:
        self._text, self._cursor, self._ended = "", 0, False

    @abstractmethod
    def _report(self, kind: Kind, text: str) -> None: ...

    def _read_until(self, marker: str) -> Reading[str | None]:
        """Move past `marker`, and return what stood before it. If it never comes, stay."""
        start = searched = self._cursor
        while (end := self._text.find(marker, searched)) < 0:
            if self._ended:
                return None
            searched = max(start, len(self._text) - len(marker))
            yield
        self._cursor = end + len(marker)
        return self._text[start:end]

    def _value(self) -> Reading[Any]:
        """The next JSON value, or None if there is no valid one."""
        yield from self._pass_space()
        start = self._cursor
        yield from self._pass_value(streaming=False)
        try:
            value = json.loads(self._text[start : self._cursor])
            json.dumps(value, ensure_ascii=False).encode()  # an escape may spell a lone surrogate
        except (ValueError, RecursionError):
            return None
        return value

    def _pass_value(self, *, streaming: bool) -> Reading[None]:
        """Move past a JSON value, minding only its strings and brackets."""
        depth, in_string, escaped = 0, False, False
        while character := (yield from self._peek()):
            if not in_string and not depth and character in ",}]":
                break
            self._cursor += 1
            if in_string:
                in_string, escaped = escaped or character != '"', not escaped and character == "\\"
            else:
                in_string = character == '"'
                depth += (character in "{[") - (character in "}]")
            is_over = not in_string and not depth and character in '"}]'
            if streaming and (is_over or self._cursor == len(self._text)):
                self._show("arguments")
            if is_over:
                break

    def _show_until(self, marker: str, kind: Kind) -> Reading[bool]:
        """Show the text before `marker`, less the space next to it. Returns whether it came."""
        while (start := self._text.find(marker)) < 0 and not self._ended:
            self._cursor = len(self._text[: start_of_partial(self._text, marker)].rstrip())
            self._show(kind)
            yield
        self._cursor = len(self._text if start < 0 else self._text[:start].rstrip())
        self._show(kind)
        return start >= 0

    def _take(self, literal: str) -> Reading[bool]:
        """Move past any space and `literal`, or else stay."""
        start = self._cursor
        found = yield from self._is_next(literal)
        self._cursor = self._cursor + len(literal) if found else start
        return found

    def _is_next(self, literal: str) -> Reading[bool]:
        """Move past any space, and look."""
        yield from self._pass_space()
        while not self._text.startswith(literal, self._cursor):
            if self._ended or not literal.startswith(self._text[self._cursor :]):
                return False
            yield
        return True

    def _pass_space(self) -> Reading[None]:
        while (yield from self._peek()).isspace():
            self._cursor += 1

    def _drop_space(self) -> Reading[None]:
        yield from self._pass_space()
        self._drop()

    def _peek(self) -> Reading[str]:
        """The character at the cursor, or "" at the reply's end."""
        while self._cursor == len(self._text) and not self._ended:
            yield
        return self._text[self._cursor : self._cursor + 1]

    def _show(self, kind: Kind) -> None:
        if self._cursor:
            self._report(kind, self._text[: self._cursor])
        self._drop()

    def _drop(self) -> None:
        self._text, self._cursor = self._text[self._cursor :], 0
