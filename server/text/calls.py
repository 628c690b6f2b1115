"""Read tool calls in a model's syntax, with the slips that models make, as names and JSON arguments."""

import functools
import json
import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from spillgate.server.text.known import AFTER_MISTRALS_NAME, STRAY_CLOSING, STRAY_OPENINGS
from spillgate.server.text.literals import as_arguments, as_json
from spillgate.server.text.reader import Emit, Holes, Reading
from spillgate.server.text.schemas import Schema, property_of, types_of, value_of
from spillgate.server.text.syntax import NAME, CallSyntax, Literals, Tags, is_tag, start_of, units
from spillgate.server.text.tagged import TagReader

_UNTAGGED = "\n{"  # how a call starts whose opening tag is left out


class _Head(NamedTuple):
    name: str
    is_object: bool = False  # the call is one, and its arguments are a member
    arguments: dict[str, Any] | None = None  # if they could not wait to be streamed


class _Landmarks:
    """What is derived from a syntax once."""

    def __init__(self, syntax: CallSyntax) -> None:
        head = units(syntax.head)
        if syntax.keys:  # the object in between is read as JSON
            start = syntax.head.rindex("{")
            self.before, self.name, self.after = syntax.head[:start], "", ""
            self.tail = syntax.tail.partition("}")[2]
        else:
            place = next(place for place, unit in enumerate(head) if NAME in unit)
            quotes = head[place - 1 : place + 2] == ('"', NAME, '"')
            # A name may hold a colon, so one that ends it is matched together with it.
            start, end = place - quotes, place + 1 + (quotes or head[place : place + 2] == (NAME, ":"))
            self.before, self.name, self.after = "".join(head[:start]), "".join(head[start:end]), "".join(head[end:])
            self.tail = syntax.tail
        self.before = syntax.opening + self.before
        self.list_end = "]" if isinstance(syntax.arguments, Literals) and not syntax.closing.strip() else ""
        self.ending = self.tail + syntax.closing
        inner = [start_of(unit) for unit in units(self.before + self.name) if is_tag(unit)]
        self.trigger = start_of(syntax.after_text)
        # Models leave out a call's outer tags, or its only one.
        self.triggers = tuple(
            filter(None, {self.trigger, *inner, _UNTAGGED * bool(syntax.keys and self.ending.strip())})
        )
        self.ends = tuple(unit for unit in dict.fromkeys(units(self.ending)) if is_tag(unit) and unit not in head)


_landmarks = functools.lru_cache(16)(_Landmarks)


class CallReader(TagReader):
    def __init__(self, syntax: CallSyntax, tools: Mapping[str, Schema], *, is_exact: bool) -> None:
        """`is_exact` if a grammar rules out slips, and so would not see a call that is one."""
        super().__init__()
        self._calls, self._marks, self._tools, self._is_exact = syntax, _landmarks(syntax), tools, is_exact
        self._call_tail = syntax.tail.strip()
        self._tool: Schema = {}  # of the call that is being read
        self._triggers = tuple(filter(None, [self._marks.trigger])) if is_exact else self._marks.triggers
        self._interruptions = () if is_exact else (*self._marks.ends, *filter(is_tag, self._triggers))
        if isinstance(syntax.arguments, Literals) and len(syntax.arguments.quote) > 1:
            self._quote = syntax.arguments.quote

    @abstractmethod
    def _begin_call(self, name: str) -> None: ...

    @abstractmethod
    def _emit_arguments(self, text: str) -> None: ...

    def _read_calls(self, *, starts_answer: bool = False) -> Reading[bool]:
        """A run of calls. If none starts here, stay."""
        is_announced = yield from self._sees(self._take(self._marks.trigger))
        if self._is_exact and not (is_announced or self._calls.is_bare):
            return False
        is_in_prose = not (is_announced or starts_answer) and (yield from self._next()) == "{"
        if is_in_prose and not (yield from self._sees(self._closed_objects())):
            return False
        count, is_trusted = 0, is_announced and is_tag(units(self._marks.trigger)[-1])
        in_section = is_trusted and bool(self._calls.opening.strip())
        while (yield from self._call(is_trusted=is_trusted, is_first=not count)):
            count += 1
            while not self._is_exact and (yield from self._take("}")):  # one too many
                pass
            yield from self._skip(self._marks.list_end + self._marks.tail)
            is_trusted = in_section
        if count:
            yield from self._skip(self._calls.closing + STRAY_CLOSING)
        return count > 0

    def _closed_objects(self) -> Reading[bool]:
        """JSON in prose is a call only if a closing tag follows it."""
        while (yield from self._sees_call()) and (yield from self._next()) == "{":
            yield from self._captured()
            if not (yield from self._take(",")):
                return any(unit in self._marks.ends for unit in (yield from self._skip("}" + self._marks.ending)))
        return False

    def _sees_call(self) -> Reading[bool]:
        return (yield from self._sees(self._head(is_trusted=False))) is not None

    def _find_outside_calls(self, markers: tuple[str, ...]) -> Reading[re.Match[str] | None]:
        """The first that no call's arguments quote. A call that is never closed quotes nothing."""
        ends, openings = self._marks.ends, tuple(each for each in self._triggers if each != _UNTAGGED)
        start, is_in_call, quoted = self._cursor, False, None
        while found := (yield from self._find((*filter(None, markers), *openings, *ends), start)):
            start = found.end()
            if found[0] in markers and not is_in_call:
                return found
            if found[0] in markers:
                quoted = quoted or found
            elif found[0] in ends:
                is_in_call, quoted = False, None
            elif quoted:
                break
            else:
                is_in_call = True
        return quoted

    def _call(self, *, is_trusted: bool, is_first: bool) -> Reading[bool]:
        """A trusted call may name a tool that was not offered."""
        start = self._cursor
        if not is_first:
            yield from self._skip(f"{self._calls.separator},;")
        if (found := (yield from self._head(is_trusted=is_trusted))) is None:
            self._cursor = start
            return False
        name, is_object, arguments = found
        self._begin_call(name)
        own, self._tool = self._calls.arguments, self._tools.get(name, {})
        if arguments is not None:
            self._emit_arguments(as_json(arguments))
        elif (yield from self._next()) == "{" or (
            isinstance(own, Literals) and (yield from self._sees(self._take("(")))
        ):
            yield from self._items(self._emit_arguments)
            while is_object and (yield from self._take(",")) and (yield from self._key()) is not None:
                yield from self._captured()
            yield from self._take("}" * is_object)
        elif isinstance(own, Tags):
            yield from self._tagged(own, self._tool, self._emit_arguments)
        else:
            self._emit_arguments("{}")
        return True

    def _head(self, *, is_trusted: bool) -> Reading[_Head | None]:
        marks, holes = self._marks, Holes()
        seen = yield from self._skip(STRAY_OPENINGS + marks.before)
        is_tagged = any(map(is_tag, seen))
        # Qwen2.5's instructions double the brace, and Mistral's models differ in whether their calls are a list.
        for opening in "{{", "{", *["[{"] * is_tagged:
            if (yield from self._match(opening)):
                return (yield from self._object(is_trusted=is_trusted))
        if not (yield from self._match(marks.name or NAME, holes)):
            return None
        name = holes[NAME]
        if not marks.name:
            yield from self._skip(AFTER_MISTRALS_NAME)
            is_call = is_tagged and name in self._tools and (yield from self._next()) == "{"
        else:
            is_call = (is_trusted or name in self._tools) and (yield from self._follows_name(name, seen, is_trusted))
        return _Head(name) if is_call else None

    def _follows_name(self, name: str, seen: list[str], is_trusted: bool) -> Reading[bool]:
        """Whether the rest is a call's. The fewer of its marks were `seen`, the more its arguments must show that."""
        marks, own = self._marks, self._calls.arguments
        is_whole = bool(marks.after.strip() or is_tag(marks.name))
        if not (yield from self._match(marks.after)):
            seen, is_whole = seen + (yield from self._skip(marks.after)), False
        if isinstance(own, Tags) and (yield from self._sees(self._argument_head(own, is_first=True))):
            return True
        if isinstance(own, Literals) and own.is_python and (yield from self._sees(self._opens_keywords())):
            return True
        is_marked = is_trusted or any(map(is_tag, [*seen, marks.name, *units(marks.after) * is_whole]))
        if (following := (yield from self._next())) == "{":
            return is_marked or bool(seen) or self._calls.is_bare
        is_over = (yield from self._sees(self._skip(" ".join(marks.ends)))) or (not following and name in self._tools)
        return is_marked and bool(is_whole or is_over)

    def _member(self, key: str, emit: Emit) -> Reading[None]:
        """Some models quote every value, so the schema has the last word on those that are not JSON."""
        own, tool = self._calls.arguments, self._tool
        types = types_of(schema := property_of(tool, tool, key), tool)
        if isinstance(own, Tags) or not own.has_bare_keys or not types or "string" in types or self._is_exact:
            yield from self._value(emit, 1)
        else:
            pieces: list[str] = []
            yield from self._value(pieces.append, 1)
            value = json.loads("".join(pieces))
            emit(as_json(value_of(value, types, schema, tool) if isinstance(value, str) else value))

    def _opens_keywords(self) -> Reading[bool]:
        return (yield from self._take("(")) and ((yield from self._take(")")) or (yield from self._key()) is not None)

    def _object(self, *, is_trusted: bool) -> Reading[_Head | None]:
        """The arguments stream if the name comes first. Otherwise the call is known only when its object closes."""
        name_key, arguments_key = self._calls.keys or ("name", "arguments")
        name, arguments = "", None
        while (key := (yield from self._key())) is not None:
            if key in (arguments_key, "arguments", "parameters"):
                if name and (yield from self._next()) == "{":
                    return _Head(name, is_object=True)
                arguments = as_arguments((yield from self._captured()))
            elif key in (name_key, "name"):
                name = yield from self._captured()
                if not (isinstance(name, str) and re.fullmatch(r"[\w.:/-]+", name)):
                    return None
                if not (is_trusted or name in self._tools):
                    return None
            elif is_trusted or key in ("type", "id") or f'"{key}"' in self._calls.head + self._calls.tail:
                yield from self._captured()
            else:  # an answer in JSON, which must not be held back
                return None
            if not (yield from self._take(",")):
                break
        is_call = name and (yield from self._take("}")) and (is_trusted or arguments is not None)
        return _Head(name, is_object=True, arguments=arguments or {}) if is_call else None

    def _is_interrupted(self) -> Reading[bool]:
        """By the call's closing tag at the reply's end, or by the next call."""
        if (yield from self._skip(self._marks.ending + self._calls.separator)) and not (yield from self._next()):
            return True
        self._interruptions, interruptions = (), self._interruptions  # or this would recur
        is_call = yield from self._sees_call()
        self._interruptions = interruptions
        return is_call

    def _is_call_over(self) -> Reading[bool]:
        marks = self._marks
        if (yield from self._match(marks.tail)) and marks.tail.strip():
            return True
        return bool((yield from self._skip(" ".join(marks.ends)))) or (yield from self._sees_call())
