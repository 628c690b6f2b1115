"""The steps that parsers of a growing text are made of. Each is a generator, so it can pause where the text ends."""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from spillgate.server.text.stops import start_of_partial
from spillgate.server.text.syntax import HOLE, HOLES, ID, KEY, NAME, NUMBER, TYPE, units

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields whenever it needs more text
Emit = Callable[[str], None]
Holes = dict[str, str]  # what filled each

_LONGEST_HOLE = _LONGEST_GAP = 256
_FILLINGS = {NAME: r"[\w.:/-]", ID: r"[\w.:-]", NUMBER: r"\d", KEY: r'[^\n"<>]', TYPE: r"\w"}


class Reader:
    """Text before the cursor has been looked at but is not settled, so a step that fails can go back."""

    def __init__(self, text: str = "", *, is_whole: bool = False) -> None:
        self._text, self._cursor, self._ended = text, 0, is_whole
        self._is_cut = False  # it ended for want of tokens

    def _scan(self, markers: tuple[str, ...], emit: Emit, *, trims: bool = False) -> Reading[str]:
        """Emit the text up to the first marker and return that, or "" at the end. `trims` stops before its space."""
        pattern, longest = _any_of(markers), max(map(len, markers), default=0)
        while True:
            found, start = pattern.search(self._text, self._cursor), self._cursor
            end = len(self._text)
            if not self._ended and markers:
                near = max(start, end - longest)
                end = near + min(start_of_partial(self._text[near:], marker) for marker in markers)
            marker = found[0] if found and found.start() < end else ""
            piece = self._text[start : found.start() if found and marker else end]
            if trims and markers and (marker or not self._ended):
                piece = piece[: max(len(piece.rstrip()), len(piece) - _LONGEST_GAP)]
            if piece:
                self._cursor += len(piece)
                emit(piece)
            if marker or self._ended:
                return marker
            yield

    def _find(self, markers: tuple[str, ...], start: int) -> Reading[re.Match[str] | None]:
        """Look ahead, as far as it takes."""
        while not (found := _any_of(markers).search(self._text, start)) and not self._ended:
            start = max(start, len(self._text) - max(map(len, markers)))
            yield
        return found

    def _match(self, pattern: str, holes: Holes | None = None) -> Reading[bool]:
        """Move past all of `pattern`, with any space between its units, or else stay."""
        start = self._cursor
        for unit in _steps(pattern):
            if not (yield from self._unit(unit, holes)):
                self._cursor = start
                return False
        return True

    def _skip(self, pattern: str, holes: Holes | None = None) -> Reading[list[str]]:
        """Move past those of the pattern's units that are there, and return them."""
        found = []
        for unit in _steps(pattern):
            if (yield from self._unit(unit, holes)):
                found.append("".join(piece for piece, _ in unit))
        return found

    def _unit(self, unit: tuple[tuple[str, str], ...], holes: Holes | None) -> Reading[bool]:
        start, filled = self._cursor, {}
        for piece, following in unit:
            if piece in HOLES:
                filled[piece] = yield from self._hole(piece, following)
            if not (filled[piece] if piece in HOLES else (yield from self._take(piece))):
                self._cursor = start
                return False
        if holes is not None:
            holes |= filled
        return True

    def _hole(self, hole: str, following: str) -> Reading[str]:
        is_quoted = yield from self._take('"')
        yield from self._pass_space()
        filling = yield from self._run(_FILLINGS[hole], _LONGEST_HOLE)
        if not is_quoted and following and following in filling:  # as the colon in `functions.f:0`
            end = filling.rindex(following) if hole == NAME else filling.index(following)
            self._cursor, filling = self._cursor - len(filling) + end, filling[:end]
        is_closed = not is_quoted or (yield from self._take('"'))
        return filling.strip() if is_closed and not filling.startswith("/") else ""  # which is a closing tag's

    def _run(self, character: str, longest: int) -> Reading[str]:
        start = self._cursor
        while self._cursor < start + longest and re.match(character, (yield from self._peek())):
            self._cursor += 1
        return self._text[start : self._cursor]

    def _take(self, literal: str) -> Reading[bool]:
        """Move past any space and `literal`, or else stay. An empty one is never there."""
        start = self._cursor
        if literal:
            yield from self._pass_space()
            while not (found := self._text.startswith(literal, self._cursor)) and not self._ended:
                if not literal.startswith(self._text[self._cursor : self._cursor + len(literal)]):
                    break
                yield
            self._cursor = self._cursor + len(literal) if found else start
        return self._cursor > start

    def _sees(self, step: Reading[T]) -> Reading[T]:
        """What `step` finds, without moving."""
        start = self._cursor
        found = yield from step
        self._cursor = start
        return found

    def _next(self) -> Reading[str]:
        """The first character after any space, without moving."""
        start = self._cursor
        yield from self._pass_space()
        found, self._cursor = self._text[self._cursor : self._cursor + 1], start
        return found

    def _is_at_end(self) -> Reading[bool]:
        """Only space is left, or the start of a tag."""
        following = yield from self._next()
        return not following or (following == "<" and not (yield from self._find((">",), self._cursor)))

    def _pass_space(self) -> Reading[None]:
        while (yield from self._peek()).isspace():
            self._cursor += 1

    def _peek(self) -> Reading[str]:
        """The character at the cursor, or "" at the end."""
        while self._cursor == len(self._text) and not self._ended:
            yield
        return self._text[self._cursor : self._cursor + 1]


def finished(reading: Reading[T]) -> T:
    """What a step finds in a text that is whole."""
    try:
        while True:
            next(reading)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


@functools.lru_cache(256)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")


@functools.lru_cache(256)
def _steps(pattern: str) -> list[tuple[tuple[str, str], ...]]:
    """For each unit, its literals and holes, each with the character after it. Quotes around a hole are optional."""
    pattern = re.sub(f'"({HOLE})"', r"\1", pattern)
    steps, start = [], 0
    for unit in units(pattern):
        pieces = re.finditer(rf"{HOLE}|(?:(?!{HOLE})\S)+", unit)
        steps.append(tuple((each[0], pattern[start + each.end() :][:1]) for each in pieces))
        start += len(unit)
    return [step for step in steps if step]
