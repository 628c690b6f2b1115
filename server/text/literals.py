"""Read values as models write them, and emit JSON that is valid however they go wrong or wherever they end."""

import json
import math
import re
import sys
from typing import Any

from pydantic_core import from_json

from spillgate.server.text.reader import Emit, Reader, Reading, finished

NUMERAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")

_DEEPEST = 64
_CLOSING = {"{": "}", "[": "]", "(": ")"}
_CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", **{same: same for same in "\\\"'/"}}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_BARE_KEY, _BARE_VALUE, _LONGEST_BARE = r"[^\n:=,{}()\[\]<]", r"[^\n,})\]<]", 4096


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class LiteralReader(Reader):
    """Takes JSON with bare line breaks, stray quotes or missing brackets, Python's literals, and bare keys."""

    _quote = ""  # a model's own, between which nothing is escaped
    _interruptions: tuple[str, ...] = ()  # in a string, these may show that its end was left out
    _is_sound = True  # nothing had to be made up

    def _is_interrupted(self) -> Reading[bool]:
        return False
        yield

    def _captured(self) -> Reading[Any]:
        pieces: list[str] = []
        yield from self._value(pieces.append)
        return json.loads("".join(pieces))

    def _value(self, emit: Emit, depth: int = 0) -> Reading[None]:
        if quote := (yield from self._opening_quote()):
            yield from self._string(quote, emit, may_hold_quotes=depth > 0)
        elif (yield from self._peek()) in _CLOSING and depth < _DEEPEST:
            yield from self._items(emit, depth + 1, is_object=self._text[self._cursor] == "{")
        else:
            word = (yield from self._run(_BARE_VALUE, _LONGEST_BARE)).strip()
            self._is_sound &= bool(number := NUMERAL.fullmatch(word)) or word in _CONSTANTS
            if number and math.isinf(float(word)):  # which JSON's readers would refuse, or write back as a word
                word = repr(math.copysign(sys.float_info.max, float(word)))
            emit(word if number else _CONSTANTS.get(word or "null", as_json(word)))

    def _items(self, emit: Emit, depth: int = 1, *, is_object: bool = True) -> Reading[None]:
        """From the opening bracket, which is next."""
        yield from self._pass_space()
        closing, comma = _CLOSING[self._text[self._cursor]], ""
        self._cursor += 1
        emit("{" if is_object else "[")
        while (yield from self._next()) not in ("", "}", "]", ")"):
            key = (yield from self._key()) if is_object else ""
            if key is None:
                break
            emit(f"{comma}{as_json(key)}: " if is_object else comma)
            yield from self._member(key, emit) if depth == 1 else self._value(emit, depth)
            if depth == 1 and is_object and (yield from self._is_at_end()):
                self._take_back(key, emit)
            comma = ", "
            if not (yield from self._take(",")) and not (is_object and (yield from self._next()) == '"'):
                break
        self._is_sound &= yield from self._take(closing)
        emit("}" if is_object else "]")

    def _take_back(self, key: str, emit: Emit) -> None:
        """Agents would run half a command. What was streamed stays, but JSON's readers keep a key's last value."""
        if self._is_cut:
            emit(f", {as_json(key)}: null")

    def _member(self, key: str, emit: Emit) -> Reading[None]:
        """The value of one of the outermost keys."""
        return self._value(emit, 1)

    def _key(self) -> Reading[str | None]:
        """With the `:` or `=` after it. If there is none, stay."""
        start, pieces = self._cursor, list[str]()
        if quote := (yield from self._opening_quote()):
            yield from self._string(quote, pieces.append)
        else:
            pieces.append(as_json((yield from self._run(_BARE_KEY, _LONGEST_BARE)).strip()))
        if (yield from self._take(":")) or (yield from self._take("=")):
            return str(json.loads("".join(pieces)))
        if (yield from self._next()):  # or else it was cut off, and goes with its call
            self._cursor = start
        return None

    def _opening_quote(self) -> Reading[str]:
        yield from self._pass_space()
        for quote in self._quote, '"""', "'''", '"', "'":
            if (yield from self._take(quote)):
                return quote
        return ""

    def _string(self, quote: str, emit: Emit, *, may_hold_quotes: bool = False) -> Reading[None]:
        """It may be a whole file, so it is not held back."""

        def emit_text(text: str) -> None:
            emit(as_json(text)[1:-1])

        emit('"')
        own = (quote,) if quote == self._quote else (quote, "\\")
        markers = (*own, *self._interruptions)
        while marker := (yield from self._scan(markers, emit_text)):
            if marker not in own and (yield from self._sees(self._is_interrupted())):
                if not (yield from self._sees(self._passes_end(own))):
                    break
                markers = own
            self._cursor += len(marker)
            may_end = marker == quote and (len(quote) > 1 or not may_hold_quotes)
            if may_end or (marker == quote and (yield from self._sees(self._follows_value()))):
                break
            emit_text((yield from self._escaped()) if marker == "\\" else marker)
        self._is_sound &= marker == quote
        emit('"')

    def _passes_end(self, markers: tuple[str, ...]) -> Reading[bool]:
        """Whether the string's next quote can be its end. Then all before that is text, whatever it looks like."""
        while found := (yield from self._find(markers, self._cursor)):
            self._cursor = found.end()
            if found[0] != "\\":
                return (yield from self._follows_value())
            self._cursor += len((yield from self._peek()))
        return False

    def _follows_value(self) -> Reading[bool]:
        """Or else the quote before this belongs to the string."""
        yield from self._run(r"[ \t]", _LONGEST_BARE)
        return (yield from self._peek()) in ",:}])\r\n"

    def _escaped(self) -> Reading[str]:
        """What the backslash before the cursor starts. One that starts nothing, as in a regex, stands for itself."""
        start, letter = self._cursor, (yield from self._peek())
        self._cursor += len(letter)
        if letter in _ESCAPES:
            return _ESCAPES[letter]
        digits = yield from self._run("[0-9a-fA-F]", _HEX_DIGITS.get(letter, 0))
        if len(digits) != _HEX_DIGITS.get(letter) or (code := int(digits, 16)) > 0x10FFFF:
            self._cursor = start
            return "\\"
        if 0xD800 <= code < 0xDC00:
            start = self._cursor
            if re.fullmatch(r"\\ud[c-f][0-9a-f]{2}", low := (yield from self._run(r"[\\u0-9a-fA-F]", 6)).lower()):
                return chr(0x10000 + (code - 0xD800 << 10) + int(low[2:], 16) - 0xDC00)
            self._cursor = start
        return "\ufffd" if 0xD800 <= code < 0xE000 else chr(code)


def read_literal(text: str) -> tuple[Any, bool]:
    """The value that `text` starts with, and whether it is all of the text, with no fault in its structure."""
    reader = LiteralReader(text, is_whole=True)
    value = finished(reader._captured())
    return value, reader._is_sound and not text[reader._cursor :].strip()


def as_arguments(given: Any) -> dict[str, Any]:
    """Arguments may come as text, which may be null, cut off, or quoted once more."""
    value = given
    for _ in range(2):
        if isinstance(value, str) and value.lstrip()[:1] in '{"nN':
            try:
                value = from_json(value, allow_inf_nan=False)  # many times quicker
            except ValueError:
                value = read_literal(value)[0]
    return value if isinstance(value, dict) else {} if value is None else {"input": given}
