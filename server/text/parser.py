"""Split a reply into reasoning, text and tool calls as it grows. Where the text is cut never changes the result."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple

from spillgate.server.text.calls import CallReader
from spillgate.server.text.known import HARMONY, HERMES
from spillgate.server.text.reader import Emit, Reading
from spillgate.server.text.schemas import Schema
from spillgate.server.text.syntax import Markers, Syntax

Kind = Literal["reasoning", "text", "call", "arguments"]

_RECIPIENT = re.compile(r"to=(functions\.)?([\w.:/-]+)")


class Part(NamedTuple):
    """A `call` holds a tool's whole name, and is followed by its `arguments`. The other kinds come in pieces."""

    kind: Kind
    text: str


def merged(parts: Iterable[Part]) -> list[Part]:
    """With the pieces joined."""
    return [Part(kind, "".join(part.text for part in run)) for kind, run in groupby(parts, lambda part: part.kind)]


@dataclass(frozen=True, kw_only=True)
class ReplySyntax(Syntax):
    """What to look for in one request's replies."""

    starts_thinking: bool = False  # the prompt ends inside the reasoning
    may_wait: bool = False  # nobody reads along, so text can be held until it shows whether it was a thought
    is_exact: bool = False  # a grammar holds the model to this syntax
    tools: Mapping[str, Schema] = field(default_factory=dict)  # their parameters, by name
    single_call: bool = False

    @property
    def is_harmony(self) -> bool:
        return self.answer.closing == HARMONY.answer.closing and self.answer.opening in ("", HARMONY.answer.opening)


class ReplyParser(CallReader):
    """An ordinary top-down parser."""

    def __init__(self, syntax: ReplySyntax) -> None:
        super().__init__(syntax.calls or HERMES, syntax.tools, is_exact=syntax.is_exact)
        self._triggers = self._triggers if syntax.calls else ()
        self.is_thinking = syntax.starts_thinking
        self._syntax, self._call_count = syntax, 0
        self._found: list[tuple[str, Part | None]] = []
        self._reading = self._messages() if syntax.is_harmony else self._reply()

    def push(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> list[tuple[str, Part | None]]:
        """The runs of text that are now settled, each with what it means. Markup means nothing."""
        self._text += text
        self._ended, self._is_cut = is_last, is_cut
        next(self._reading, None)
        found, self._found = self._found, []
        return found

    def _reply(self) -> Reading[None]:
        thinking, answer = self._syntax.thinking, self._syntax.answer
        if thinking and (yield from self._opens_thought(thinking)):
            yield from self._thought(thinking.closing)
        yield from self._take(answer.opening)
        self._settle()
        if self._syntax.calls and (yield from self._read_calls(starts_answer=True)):
            yield from self._drop_space()
        # Where the answer is a message of its own, what ends a thought's message may end it too.
        message_end = thinking.closing if thinking and answer.opening else ""
        wrappers = tuple(each for each in (*answer, message_end) if "<" in each)
        while marker := (yield from self._scan(wrappers + self._triggers, self._emitter("text"), trims=True)):
            if marker in self._triggers and (yield from self._read_calls()):
                yield from self._drop_space()
            elif marker in wrappers:
                yield from self._take(marker)
                self._settle()
                if self._syntax.calls and self._calls.is_bare:  # a new message starts
                    yield from self._read_calls(starts_answer=True)
            else:
                yield from self._show_next("text")
        self._settle()

    def _opens_thought(self, thinking: Markers) -> Reading[bool]:
        if (yield from self._take(thinking.opening)) or self.is_thinking:
            return True
        if (yield from self._sees(self._take(thinking.closing))):
            return True
        if not self._syntax.may_wait or (self._syntax.calls and (yield from self._sees_call())):
            return False
        found = yield from self._find_outside_calls(thinking)
        if not found or found[0] != thinking.closing:
            return False
        before = self._text[found.start() - 1]
        self._cursor = found.end()
        after, self._cursor = (yield from self._peek()), 0
        return before not in "`'\"" and (before != " " or after == "\n")  # or else it is only mentioned

    def _thought(self, closing: str) -> Reading[None]:
        """A call in it is a draft, unless the model ends its reply without closing the thought."""
        self.is_thinking = True
        yield from self._drop_space()
        triggers = () if self._is_exact else self._triggers
        while marker := (yield from self._scan((closing, *triggers), self._emitter("reasoning"), trims=True)):
            if marker == closing:
                yield from self._take(closing)
                break
            if not (yield from self._sees_call()):
                yield from self._show_next("reasoning")
            elif (yield from self._find_outside_calls((closing,))) or self._is_cut:
                triggers = ()
            elif (yield from self._read_calls()):
                break
            else:
                yield from self._show_next("reasoning")
        self.is_thinking = False
        yield from self._drop_space()

    def _messages(self) -> Reading[None]:
        """Harmony's reply is a run of messages. Each one's header names its channel, and a call's its recipient."""
        previous = None
        while (yield from self._peek()):
            header = "<|channel|>analysis" * self.is_thinking
            for opening in "<|start|>", "<|channel|>", "to=":
                if not header and (yield from self._sees(self._take(opening))):
                    found = yield from self._find(("<|message|>",), self._cursor)
                    self._cursor = found.end() if found else len(self._text)
                    header = self._text[: self._cursor] if found else "cut off"
                    self._settle()
            kind: Kind = "reasoning" if "<|channel|>analysis" in header else "text"
            recipient = _RECIPIENT.search(header)  # the model may also address tools that it was trained with
            emit = self._emitter(kind)
            if recipient and self._syntax.calls and (recipient[1] or recipient[2] in self._tools):
                self._begin_call(recipient[2])
                kind, emit, self._interruptions = "arguments", lambda _: None, ()
                if (yield from self._next()) == "{":
                    yield from self._items(self._emit_arguments)
                else:
                    self._emit_arguments("{}")
            elif kind == previous and (yield from self._peek()):
                emit("\n")
            self.is_thinking, previous = kind == "reasoning", kind
            yield from self._scan(("<|end|>",), emit, trims=True)
            self.is_thinking = False
            yield from self._take("<|end|>")
            self._settle()

    def _begin_call(self, name: str) -> None:
        self._call_count += 1
        self.is_thinking = False
        self._settle(Part("call", name))

    def _emit_arguments(self, text: str) -> None:
        self._settle(Part("arguments", text))

    def _emitter(self, kind: Kind) -> Emit:
        return lambda text: self._settle(Part(kind, text))

    def _show_next(self, kind: Kind) -> Reading[None]:
        """What looked like a marker is none."""
        yield from self._pass_space()
        self._cursor += 1
        self._settle(Part(kind, self._text[: self._cursor]))

    def _drop_space(self) -> Reading[None]:
        yield from self._pass_space()
        self._settle()

    def _settle(self, part: Part | None = None) -> None:
        if part and part.kind in ("call", "arguments") and self._syntax.single_call and self._call_count > 1:
            part = None
        if part or self._cursor:
            self._found.append((self._text[: self._cursor], part))
        self._text, self._cursor = self._text[self._cursor :], 0
