"""Split a reply into reasoning, text and tool calls as it grows. Where the text is cut never changes the result."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from spillgate.server.text.reader import Kind, Reader, Reading
from spillgate.server.text.stops import Thought, start_of_partial
from spillgate.server.text.syntax import HARMONY, HARMONY_MARKERS, HARMONY_THINKING, CallSyntax, Thinking

_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # as the templates write those of past calls
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}

_NAME_CHARACTER = re.compile(r"[\w.:/-]")
_RECIPIENT = re.compile(r"to=(functions\.)?([\w.:/-]+)")
_PARAMETER_END = "</parameter>"


def types_of(parameter: str, schema: Mapping[str, Any]) -> set[str]:
    """An XML call's arguments are bare text, so only the schema says which JSON types one may have, if it does."""
    types, seen, waiting = set[str](), set[int](), [_follow(schema, "properties", parameter)]
    while waiting:
        if isinstance(part := waiting.pop(), dict) and id(part) not in seen:
            seen.add(id(part))
            types.update("number" if each == "integer" else str(each) for each in _listed(part, "type"))
            values = [*_listed(part, "enum"), *([part["const"]] if "const" in part else [])]
            types.update(map(_type_of, values))
            waiting += [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(part, key)]
            waiting += [_follow(schema, *str(path).split("/")[1:]) for path in _listed(part, "$ref")]
    return types


def as_json(text: str, types: set[str]) -> str:
    """Text that spells no value of another of these types is a string."""
    try:
        value = json.loads(_PYTHONS.get(text.strip(), text))
        written = json.dumps(value, ensure_ascii=False, allow_nan=False)
        written.encode()  # an escape may spell a lone surrogate
        if "string" not in types or _type_of(value) in types - {"string"}:
            return written
    except (ValueError, RecursionError):
        pass
    return json.dumps(text, ensure_ascii=False)


def _type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def _listed(schema: dict[str, Any], key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]


def _follow(schema: Any, *keys: str) -> Any:
    for key in keys:
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema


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
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # their parameters' schemas, by name
    single_call: bool = False

    @property
    def is_harmony(self) -> bool:
        return self.thinking == HARMONY_THINKING or self.calls == HARMONY

    @property
    def markers(self) -> list[str]:
        if self.is_harmony:
            return HARMONY_MARKERS
        thinking = [self.thinking.opening, self.thinking.closing] if self.thinking else []
        return thinking + ([self.calls.opening, self.calls.closing, self.calls.name_ending] if self.calls else [])

    def new_thought(self) -> Thought | None:
        if self.thinking is None:
            return None
        closing = "<|message|>" if self.is_harmony else self.thinking.closing  # which ends the next message's header
        return Thought("" if self.starts_thinking else self.thinking.opening, closing)


class ReplyParser(Reader):
    """An ordinary top-down parser."""

    def __init__(self, syntax: ReplySyntax) -> None:
        super().__init__()
        self.is_thinking = syntax.starts_thinking
        self.calls = 0
        self._syntax = syntax
        self._parts: list[Part] = []
        self._reading = self._messages() if syntax.is_harmony else self._reply()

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

    def _messages(self) -> Reading[None]:
        """Harmony's reply is a run of messages. Each one's header names its channel, and a call's its recipient."""
        previous = None
        while (yield from self._peek()):
            header: str | None = ""
            for opening in ("<|start|>", "<|channel|>", "to="):
                if header == "" and (yield from self._is_next(opening)):
                    header = yield from self._read_until("<|message|>")
                    self._drop()
            self._cursor = 0
            if header is None:
                return
            kind: Kind = "reasoning" if "<|channel|>analysis" in header else "text"
            recipient = _RECIPIENT.search(header)  # the model may also address tools that it was trained with
            if recipient and self._syntax.calls and (recipient[1] or recipient[2] in self._syntax.tools):
                self._report("call", recipient[2])
                kind = "arguments"
                yield from self._drop_space()
                if not (yield from self._peek()) or (yield from self._is_next("<|end|>")):
                    self._report(kind, "{}")
            elif kind == previous:
                self._report(kind, "\n")
            self.is_thinking, previous = kind == "reasoning", kind
            yield from self._show_until("<|end|>", kind)
            self.is_thinking = False
            yield from self._take("<|end|>")
            self._drop()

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
        is_xml = syntax.takes_xml and (yield from self._take("<function="))
        if not (ending := ">" if is_xml else syntax.name_ending):
            return False
        start = self._cursor
        while _NAME_CHARACTER.match((yield from self._peek())):
            self._cursor += 1
        name = self._text[start : self._cursor]
        if not name or not (yield from self._take(ending)):
            return False
        yield from self._stream_parameters(name) if is_xml else self._stream_call(name)
        return True

    def _call_as_object(self, syntax: CallSyntax) -> Reading[bool]:
        """The arguments stream if the name comes first. Otherwise the call is reported when its object closes."""
        members: dict[str, Any] = {}
        is_reported = False

        def is_named() -> bool:  # bare JSON may just as well be an answer, so it must name a real tool
            name = members.get("name")
            return isinstance(name, str) and bool(name) and (bool(syntax.opening) or name in self._syntax.tools)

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

    def _stream_parameters(self, name: str) -> Reading[None]:
        """XML, reported as JSON. Like JSON, it is left open if the reply ends within a parameter."""
        self._report("call", name)
        opening = "{"
        while (yield from self._take("<parameter=")):
            if (key := (yield from self._read_until(">"))) is None:
                self._cursor = len(self._text)
                return
            self._report("arguments", f"{opening}{json.dumps(key.strip(), ensure_ascii=False)}: ")
            opening, types = ", ", types_of(key.strip(), self._syntax.tools.get(name, {}))
            self._cursor += (yield from self._peek()) == "\n"  # a line break on each side belongs to the tags
            self._drop()
            if types == {"string"}:
                yield from self._stream_string()
            if (rest := (yield from self._read_until(_PARAMETER_END))) is None:
                self._cursor = len(self._text)
                return
            self._report("arguments", '"' if types == {"string"} else as_json(rest.removesuffix("\n"), types))
        self._report("arguments", "{}" if opening == "{" else "}")
        yield from self._take("</function>")

    def _stream_string(self) -> Reading[None]:
        """A string may be a whole file, so it is not held back."""
        self._report("arguments", '"')
        while True:
            found = self._text.find(_PARAMETER_END)
            end = found if found >= 0 else start_of_partial(self._text, _PARAMETER_END)
            if piece := self._text[:end].removesuffix("\n"):
                self._report("arguments", json.dumps(piece, ensure_ascii=False)[1:-1])
                self._text = self._text[len(piece) :]
            if found >= 0 or self._ended:
                return
            yield

    def _report(self, kind: Kind, text: str) -> None:
        self.calls += kind == "call"
        if not (kind in ("call", "arguments") and self._syntax.single_call and self.calls > 1):
            self._parts.append(Part(kind, text))
