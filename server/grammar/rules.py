"""Put together a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from spillgate.engine.errors import RequestError
from spillgate.server.grammar.unions import with_tagged_unions_as_any_of
from spillgate.server.text.syntax import HOLE, ID, KEY, NUMBER, TYPE, units

MAX_GRAMMAR_LENGTH = 2**20  # characters
ANY_TEXT, NOTHING = "/(?s:.*)/", '""'
KEY_CHARACTER = r"[a-zA-Z0-9_$@.\u00c0-\ud7ff-]"  # of one that needs no quotes in any syntax

# Enough for indented JSON. Without a bound, a model may spend its whole budget on space.
_JSON_OPTIONS = {"whitespace_pattern": r" |\r?\n[ \t]{0,32}"}
_FILLINGS = {
    ID: "/[a-zA-Z0-9]{9}/",
    NUMBER: "/[0-9]{1,4}/",
    KEY: f"/{KEY_CHARACTER}{{1,64}}/",
    TYPE: "/[a-z]{1,9}/",
}


class Rules:
    def __init__(self, markers: Mapping[str, int], spelling: str) -> None:
        """Of the tokenizer's `markers`, those in `spelling` are written as their tokens."""
        self._markers = {text: token for text, token in markers.items() if text in spelling}
        self._marker = re.compile(f"({'|'.join(map(re.escape, sorted(self._markers, key=len)[::-1])) or '(?!)'})")
        self._names: dict[str, str] = {}  # by definition
        self._lines: list[str] = []
        self._length = 0

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def add(self, definition: str, *, is_terminal: bool = False, options: str = "") -> str:
        """Returns its name."""
        if (key := f"{is_terminal}{options}{definition}") not in self._names:
            self._names[key] = f"{'T' if is_terminal else 'r'}{len(self._lines)}"
            self.define(self._names[key] + options, definition)
        return self._names[key]

    def define(self, name: str, definition: str) -> None:
        self._lines.append(f"{name}: {definition}")
        self._length += len(definition)
        if self._length > MAX_GRAMMAR_LENGTH:
            check_length("tools", self.lark(""))

    def text(self, pattern: str) -> str:
        """In units, since the lexer never goes back: a literal that starts a longer one could not be written."""
        atoms = []
        for part in self._marker.split(pattern):
            if part in self._markers:
                atoms.append(f"<[{self._markers[part]}]>")
            else:
                pieces = (piece for unit in units(part) for piece in re.split(f"({HOLE})", unit) if piece)
                atoms += [_FILLINGS.get(piece) or quoted(piece) for piece in pieces]
        return " ".join(atoms) or NOTHING

    def whole_start(self, pattern: str, start: str) -> str:
        """The pattern's `start`, with the rest of any marker that it ends in."""
        ends = (found.end() for found in self._marker.finditer(pattern) if found.start() < len(start))
        return pattern[: max([len(start), *ends])]

    def until(self, ending: str, text: str = ANY_TEXT) -> str:
        """Text with no `ending` in it, and then that."""
        spelled, *marked = self._marker.split(ending, maxsplit=1)
        text = f"({text}) & ~({ANY_TEXT} {quoted(ending.strip())} {ANY_TEXT})"
        whole = self.add(f"({text}) {quoted(spelled)}" if spelled else text, is_terminal=True)
        return f"{whole} {self.text(''.join(marked))}"


def with_options(schema: Mapping[str, Any], *, is_strict: bool = True) -> dict[str, Any]:
    own = schema.get("x-guidance")
    options = (own if isinstance(own, dict) else {}) | _JSON_OPTIONS
    if not is_strict:
        options |= {"lenient": True, "coerce_one_of": True}
    return with_tagged_unions_as_any_of(dict(schema)) | {"x-guidance": options}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark's strings take no raw DEL


def check_length(param: str, text: str) -> None:
    if len(text) > MAX_GRAMMAR_LENGTH:
        raise RequestError(param, f"The grammar of {param} may hold at most {MAX_GRAMMAR_LENGTH:,} characters.")
