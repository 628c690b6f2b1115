"""Read arguments that each stand between tags, and emit JSON. Nothing in them is escaped, so a tag may be quoted."""

import re
from abc import ABC, abstractmethod
from typing import Any

from spillgate.server.text.literals import LiteralReader, as_json
from spillgate.server.text.reader import Emit, Holes, Reading
from spillgate.server.text.schemas import Schema, follow, is_quoted, items_of, property_of, types_of, value_of
from spillgate.server.text.syntax import KEY, TYPE, Tags, start_of


class TagReader(LiteralReader, ABC):
    _is_exact = False
    _call_tail = ""
    # The reply has left a tag or a quote open. Looking ahead for each of them again would take quadratic time.
    _drops_tags = _drops_quotes = False

    @abstractmethod
    def _is_call_over(self) -> Reading[bool]: ...

    def _tagged(self, tags: Tags, tool: Schema, emit: Emit) -> Reading[None]:
        comma, holes, properties = "", Holes(), follow(tool, "properties")
        unseen = set(properties) if isinstance(properties, dict) else set()
        emit("{")
        while (yield from self._argument_head(tags, holes, is_first=not comma)):
            unseen.discard(key := holes[KEY])
            for padding in tags.head[len(tags.head.rstrip()) :]:  # it belongs to the tag
                self._cursor += (yield from self._peek()) == padding
            emit(f"{comma}{as_json(key)}: ")
            comma = ", "
            if not (yield from self._tagged_value(tags, tool, holes, unseen, emit)):
                self._take_back(key, emit)
        is_over = tags.item_key or (yield from self._sees(self._is_call_over()))
        if not is_over and (yield from self._take(start_of(tags.head))):
            yield from self._scan(self._interruptions, lambda _: None)  # a tag that is broken, or cut off
        emit("}")

    def _tagged_value(self, tags: Tags, tool: Schema, holes: Holes, unseen: set[str], emit: Emit) -> Reading[bool]:
        """Whether it ends before the reply does."""
        key, pieces = holes[KEY], list[str]()
        schema = property_of(tool, tool, key)
        types = _narrowed(types_of(schema, tool), tags, holes.get(TYPE))
        may_be_quoted = tags.quotes_strings or is_quoted(schema, tool)
        if types == {"string"} and not may_be_quoted:  # it may be a whole file, so it is not held back
            emit('"')
            is_whole = yield from self._tagged_text(tags, key, unseen, lambda text: emit(as_json(text)[1:-1]))
            emit('"')
            return is_whole
        if may_be_quoted or types & {"array", "object"}:
            pieces.append((yield from self._literal_before(tags.tail.replace(KEY, key).strip())))
        is_whole = yield from self._tagged_text(tags, key, unseen, pieces.append)
        if tags.item_key:
            emit(as_json(_nested("".join(pieces), tags, schema, tool)))
        else:
            emit(as_json(value_of("".join(pieces), types, schema, tool, may_be_quoted=may_be_quoted)))
        return is_whole

    def _argument_head(self, tags: Tags, holes: Holes | None = None, *, is_first: bool = False) -> Reading[bool]:
        for head in tags.heads:
            if (yield from self._match(head if is_first else tags.separator + head, holes)):
                return True
        return False

    def _literal_before(self, closing: str) -> Reading[str]:
        """A literal's strings may hold any tag."""
        start, self._is_sound = self._cursor, True
        if not self._drops_quotes and (yield from self._next()) in ("[", "{", '"'):
            yield from self._captured()
        if not (self._is_sound and (yield from self._sees(self._take(closing)))):
            self._drops_quotes |= self._text.find(closing, start, self._cursor) >= 0
            self._cursor = start
        return self._text[start : self._cursor]

    def _tagged_text(self, tags: Tags, key: str, unseen: set[str], emit: Emit) -> Reading[bool]:
        """A closing tag counts if the call goes on after it. Where one is left out, what would follow it counts."""
        tail = tags.tail.replace(KEY, key)
        opening, closing, padding = start_of(tags.head), tail.strip(), tail[: len(tail) - len(tail.lstrip())]
        if tags.has_cdata and (yield from self._take("<![CDATA[")):
            padding = "]]>"
        others = (self._call_tail,) if tags.item_key else (opening, *self._interruptions)
        others = () if self._is_exact else tuple(filter(None, others))
        markers = (closing, padding + closing, *others, *("\n" + each for each in others))
        while marker := (yield from self._scan(markers, emit)):
            start = self._cursor
            if marker.removeprefix(padding) == closing:
                self._cursor += len(marker)
                if self._is_exact or (yield from self._sees(self._goes_on(tags))):
                    return True
                end = self._cursor
            elif not (yield from self._sees(self._goes_on(tags, None if marker[0] == "\n" else unseen))):
                end = start + len(marker)
            elif end := (yield from self._balancing(opening, closing)):
                end -= len(padding) * self._text.endswith(padding, start + 1, end)
            else:
                return True
            self._cursor = end
            emit(self._text[start:end])
        return False

    def _goes_on(self, tags: Tags, keys: set[str] | None = None) -> Reading[bool]:
        """With an argument, which must be one of `keys` if those are given, or with the call's end."""
        if (yield from self._argument_head(tags, holes := Holes())):
            return keys is None or holes[KEY] in keys
        return (yield from self._is_at_end()) or (yield from self._is_call_over())

    def _balancing(self, opening: str, closing: str) -> Reading[int]:
        """Where the tag is that closes the present value, if all the tags before it are quoted pairs, or else 0."""
        depth, start = 0, self._cursor
        while not self._drops_tags and (found := (yield from self._find((opening, closing), start))):
            depth, start = depth + (1 if found[0] == opening else -1), found.end()
            if depth < 0:
                return found.start()
        self._drops_tags = True
        return 0


def _narrowed(types: set[str], tags: Tags, label: str | None) -> set[str]:
    """A label chooses among the schema's types, but does not overrule them."""
    if label is None or not tags.labels:
        return types
    if label == dict(tags.labels)["string"]:
        return {"string"} if "string" in types or not types else types
    return types - {"string"} or types


def _nested(text: str, tags: Tags, schema: Schema, root: Schema, depth: int = 0) -> Any:
    types = types_of(schema, root)
    head, tail = (re.escape(each.strip()) for each in (tags.head, tags.tail))
    members, opened, start = [], 0, 0
    for tag in re.finditer(f"{head.replace(KEY, '([^/<>][^<>]*)')}|{tail.replace(KEY, '([^<>]+)')}", text):
        opened += 1 if tag[1] else -1
        if tag[1] and opened == 1:
            start = tag.end()
        elif tag[2] and not opened:
            members.append((tag[2], text[start : tag.start()]))
    if types == {"string"} or depth > 32 or not (members or (not text and types & {"array", "object"})):
        return value_of(text, types, schema, root, may_be_quoted=is_quoted(schema, root))
    if "array" in types if not members else all(key == tags.item_key for key, _ in members) and types != {"object"}:
        return [_nested(each, tags, items_of(schema, root), root, depth + 1) for _, each in members]
    return {key: _nested(each, tags, property_of(schema, root, key), root, depth + 1) for key, each in members}
