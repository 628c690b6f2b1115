"""Split a reply into reasoning, text and tool calls as it grows. Where the text is cut never changes the result."""

import json
import re
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeVar

from spillgate.server.text.detokenizer import start_of_partial
from spillgate.server.text.syntax import CallSyntax, Thinking

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields whenever it needs more text
Kind = Literal["reasoning", "text", "call", "arguments"]

_NAME_CHARACTER = re.compile(r"[\w.:/-]")


class Part(NamedTuple):
    """A `call` holds a tool's whole name, and is followed by its `arguments`. The other kinds come in pieces."""

    kind: Kind
    text: str


def merged(parts: Iterable[Part]) -> list[Part]:
    """With the pieces joined."""
    return [Part(kind, "".join(part.text for part in run)) for kind, run in groupby(parts, lambda part: part.kind)]


@dataclass(frozen=True, kw_only=True)
class ReplySyntax:
    """What to look for in one request's replies."""

    thinking: Thinking | None = None
    starts_thinking: bool = False  # the prompt ends inside the reasoning
    calls: CallSyntax | None = None
    tool_names: frozenset[str] = frozenset()
    single_call: bool = False

    @property
    def markers(self) -> list[str]:
        thinking = [self.thinking.opening, self.thinking.closing] if self.thinking else []
        return thinking + ([self.calls.opening, self.calls.closing, self.calls.name_ending] if self.calls else [])


class ReplyParser:
    """An ordinary top-down parser, written as a generator so that it can pause at the end of the text so far.

    Text before the cursor has been looked at but is not settled: it is then shown, dropped, or read again.
    """

    def __init__(self, syntax: ReplySyntax) -> None:
        self.is_thinking = syntax.starts_thinking
        self.calls = 0
        self._syntax = syntax
        self._text, self._cursor, self._ended = "", 0, False
        self._parts: list[Part] = []
        self._reading = self._reply()

    def push(self, text: str, *, is_last: bool = False) -> list[Part]:
        self._text += text
        self._ended = is_last
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def _reply(self) -> Reading[None]:
        thinking, calls = self._syntax.thinking, self._syntax.calls
        if thinking and ((yield from self._take(thinking.opening)) or self.is_thinking):
            self.is_thinking = True
            yield from self._drop_space()
            yield from self._show_until(thinking.closing, "reasoning")
            self.is_thinking = False
            yield from self._take(thinking.closing)
            yield from self._drop_space()
        if calls and not calls.opening:
            yield from self._calls(calls)
        while calls and calls.opening and (yield from self._show_until(calls.opening, "text")):
            if not (yield from self._calls(calls)):
                yield from self._take(calls.opening)
                self._show("text")
        while (yield from self._peek()):
            self._cursor = len(self._text)
            self._show("text")

    def _calls(self, syntax: CallSyntax) -> Reading[bool]:
        """Read the calls that follow one opening. If there is none, nothing is consumed."""
        before = self.calls
        yield from self._take(syntax.opening)
        is_list = bool(syntax.opening) and (yield from self._take("["))
        while (yield from self._call(syntax)):
            self._drop()
            if not ((yield from self._take(",")) or (yield from self._take(";"))) and syntax.opening:
                break
            self._drop()
        self._cursor = 0
        if self.calls == before:
            return False
        yield from self._take("]" * is_list)
        yield from self._take(syntax.closing)
        yield from self._drop_space()
        return True

    def _call(self, syntax: CallSyntax) -> Reading[bool]:
        if (yield from self._take("{")):
            return (yield from self._call_as_object(syntax))
        if not syntax.name_ending:
            return False
        start = self._cursor
        while _NAME_CHARACTER.match((yield from self._peek())):
            self._cursor += 1
        name = self._text[start : self._cursor]
        if not name or not (yield from self._take(syntax.name_ending)):
            return False
        yield from self._stream_call(name)
        return True

    def _call_as_object(self, syntax: CallSyntax) -> Reading[bool]:
        """The arguments stream if the name comes first. Otherwise the call is reported when its object closes."""
        members: dict[str, Any] = {}
        is_reported = False

        def is_named() -> bool:  # bare JSON may just as well be an answer, so it must name a real tool
            name = members.get("name")
            return isinstance(name, str) and bool(name) and (bool(syntax.opening) or name in self._syntax.tool_names)

        while isinstance(key := (yield from self._value()), str) and (yield from self._take(":")):
            key = "arguments" if key == "parameters" else key
            if key == "arguments" and is_named() and not is_reported and (yield from self._is_next("{")):
                yield from self._stream_call(members["name"])
                is_reported = True
            else:
                members[key] = yield from self._value()
            if not (yield from self._take(",")):
                break
        is_closed = yield from self._take("}")
        if is_reported or not (is_closed and is_named() and (syntax.opening or "arguments" in members)):
            return is_reported
        arguments = members.get("arguments") or {}
        self._report("call", members["name"])
        self._report("arguments", arguments if isinstance(arguments, str) else json.dumps(arguments))
        return True

    def _stream_call(self, name: str) -> Reading[None]:
        self._report("call", name)
        yield from self._drop_space()
        if (yield from self._is_next("{")):
            yield from self._pass_value(streaming=True)
        else:
            self._report("arguments", "{}")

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

    def _report(self, kind: Kind, text: str) -> None:
        self.calls += kind == "call"
        if not (kind in ("call", "arguments") and self._syntax.single_call and self.calls > 1):
            self._parts.append(Part(kind, text))
