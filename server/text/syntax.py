"""How a model marks its reasoning, answer and tool calls. The parser, the grammar and past turns all follow this.

A pattern is literal text with holes, each of which is one private-use character.
"""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

HOLES = NAME, ID, NUMBER, KEY, TYPE = "\ue000", "\ue001", "\ue002", "\ue003", "\ue004"
HOLE = f"[{NAME}-{TYPE}]"

_TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z][A-Z_ ]+\]")
_UNIT = re.compile(rf"{_TAG.pattern}|\w+|(?s:.)")
_NAME_MEMBER = re.compile(rf'"(\w+)":\s*"{NAME}"')
_LAST_MEMBER = re.compile(r'\{[^{]*"(\w+)":\s*$')
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


@functools.lru_cache(1024)
def units(pattern: str) -> tuple[str, ...]:
    """Its tags, its words and its other characters."""
    return tuple(_UNIT.findall(pattern))


def is_tag(unit: str) -> bool:
    return bool(_TAG.fullmatch(unit))


def start_of(pattern: str) -> str:
    """What to look for in a text: the pattern as far as its first hole, space between tags, or tag's end."""
    start = ""
    for unit in units(pattern.lstrip()):
        start += unit
        if unit.isspace() or is_tag(unit):
            break
    return re.split(f'"?{HOLE}', start)[0].rstrip()


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


class Markers(NamedTuple):
    opening: str = ""
    closing: str = ""


@dataclass(frozen=True, kw_only=True)
class Literals:
    """Arguments as JSON, or as its kin: Python's `(a='x', b=True)`, or Gemma's `{a:<|"|>x<|"|>}`."""

    brackets: str = "{}"
    assignment: str = ": "
    comma: str = ", "
    quote: str = '"'  # if it is longer than a character, strings have no escapes
    has_bare_keys: bool = False
    is_sorted: bool = False  # by key

    @property
    def is_python(self) -> bool:
        return self.brackets == "()"

    def write(self, arguments: Mapping[str, Any]) -> str:
        if not self.has_bare_keys:
            return json.dumps(arguments, ensure_ascii=False)
        members = (f"{key}{self.assignment}{self.value(each)}" for key, each in arguments.items())
        return self.brackets[0] + self.comma.join(members) + self.brackets[1]

    def value(self, value: Any) -> str:
        if self.is_python and not isinstance(value, str):
            return repr(value)
        if isinstance(value, dict):
            return self.write(value)
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.value, value))}]"
        is_raw = isinstance(value, str) and len(self.quote) > 1
        return f"{self.quote}{value}{self.quote}" if is_raw else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True, kw_only=True)
class Tags:
    """Each argument between tags of its own. A string is bare text, so only the tool's schema says what `1` is."""

    head: str  # holds KEY, and perhaps TYPE
    tail: str
    separator: str = ""
    labels: tuple[tuple[str, str], ...] = ()  # for each of JSON's types, what stands for TYPE
    quotes_strings: bool = False
    has_cdata: bool = False  # a string may stand in XML's CDATA
    item_key: str = ""  # if set, lists and objects are made of such tags too, and a list's have this key
    is_sorted: bool = False
    blank: str = ""  # the space that stands for no arguments

    @property
    def is_readable(self) -> bool:
        return KEY in self.head and bool(start_of(self.head) and self.tail.strip())

    @property
    def heads(self) -> tuple[str, ...]:
        """The head, and the same without the tag that closes its key."""
        return tuple(dict.fromkeys([self.head, re.sub(r"</[^<>]+>", "", self.head)]))

    def around(self, key: str, kind: str) -> Markers:
        return Markers(
            self.head.replace(TYPE, dict(self.labels).get(kind, kind)).replace(KEY, key), self.tail.replace(KEY, key)
        )

    def write(self, arguments: Mapping[str, Any]) -> str:
        def text(value: Any) -> str:
            if self.item_key and isinstance(value, dict | list):
                members = value.items() if isinstance(value, dict) else [(self.item_key, each) for each in value]
                return "".join(self.write({key: each}) for key, each in members)
            return (
                value if isinstance(value, str) and not self.quotes_strings else json.dumps(value, ensure_ascii=False)
            )

        written = (text(each).join(self.around(key, type_of(each))) for key, each in arguments.items())
        return self.separator.join(written) or self.blank


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """The opening; each call's head, arguments and tail, with the separator between calls; and the closing."""

    opening: str = ""
    head: str
    arguments: Literals | Tags = Literals()
    tail: str = ""
    separator: str = ""
    closing: str = ""

    @functools.cached_property
    def keys(self) -> tuple[str, str] | None:
        """If a call is one JSON object, those of its name and its arguments."""
        last = _LAST_MEMBER.search(self.head)
        name = last and _NAME_MEMBER.search(last[0] + self.tail)
        return (name[1], last[1]) if last and name and NAME not in self.head[: last.start()] else None

    @functools.cached_property
    def is_bare(self) -> bool:
        """Nothing announces the calls, so they must start the answer and name real tools."""
        return not re.search(r"[\w<]", re.split(f"[{{{NAME}]", self.opening + self.head)[0])

    @functools.cached_property
    def after_text(self) -> str:
        """All before a call's arguments, where text precedes it. Empty if none may."""
        if not self.is_bare:
            return (self.opening + self.head).lstrip()
        return (self.separator + self.head).lstrip() if len(self.separator.strip()) > 1 else ""

    def write(self, calls: list[tuple[str, Mapping[str, Any]]]) -> str:
        def one(number: int, name: str, arguments: Mapping[str, Any]) -> str:
            holes = str.maketrans({NAME: name, NUMBER: str(number), ID: f"call{number:05}"})
            return self.head.translate(holes) + self.arguments.write(arguments) + self.tail.translate(holes)

        written = self.separator.join(one(number, *call) for number, call in enumerate(calls))
        return f"{self.opening}{written}{self.closing}".strip()

    def spelling(self) -> str:
        own = self.arguments
        inner = own.quote if isinstance(own, Literals) else f"{own.head} {own.tail} {own.separator}"
        return f"{self.opening} {self.head} {inner} {self.tail} {self.separator} {self.closing}"


@dataclass(frozen=True, kw_only=True)
class Syntax:
    thinking: Markers | None = None
    answer: Markers = Markers()  # most models have none around it
    calls: CallSyntax | None = None

    def spelling(self) -> str:
        """All of its markup, in which to look for special tokens."""
        return " ".join([*(self.thinking or ()), *self.answer, self.calls.spelling() if self.calls else ""])
