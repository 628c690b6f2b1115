"""Hold a call's arguments to their schema, in a model's own syntax.

llguidance knows only JSON. So the schema's plain parts are spelled out here, and any other part is left to it as JSON,
which the parser takes in every syntax.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from spillgate.server.grammar.rules import ANY_TEXT, KEY_CHARACTER, NOTHING, Rules, quoted, with_options
from spillgate.server.text.literals import NUMERAL, as_json
from spillgate.server.text.schemas import Schema, follow, is_quoted, listed, types_of
from spillgate.server.text.syntax import HOLE, KEY, Literals, Tags, start_of, type_of

# Keywords that constrain a value in ways that are not spelled out here.
_INTRICATE = frozenset(
    {"allOf", "oneOf", "not", "if", "patternProperties", "propertyNames", "minProperties", "maxProperties"}
    | {"dependentRequired", "dependentSchemas", "unevaluatedProperties"}
    | {"prefixItems", "contains", "uniqueItems", "unevaluatedItems"}
)
_SHAPING = _INTRICATE | {"type", "enum", "const", "properties", "required", "items", "anyOf", "$ref", "pattern"}
_SHAPING |= {"format", "minLength", "maxLength", "minItems", "maxItems", "additionalProperties", "multipleOf"}
_SHAPING |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_DEEPEST = 12
_MOST_BRANCHES = 256
_PLAIN_KEY = re.compile(f"{KEY_CHARACTER}+")
_ANYTHING: Schema = {}
_EVERY_TYPE: list[Schema] = [{"type": each} for each in ("string", "number", "boolean", "null", "array", "object")]
_PYTHON_CHARACTER = r"""([^'\\\n\r]|\\[nrt\\'"])"""


def arguments_rule(rules: Rules, syntax: Literals | Tags, schema: Schema, *, is_strict: bool) -> str:
    root = with_options({**schema, "type": "object"}, is_strict=is_strict)
    whole = f"%json {json.dumps(root)}"
    is_json = isinstance(syntax, Literals) and not syntax.has_bare_keys
    if is_json or re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', whole):
        return whole
    return _Speller(rules, syntax, root, is_strict).arguments() or whole


class _Speller:
    """A method returns None for a schema that it cannot spell out."""

    def __init__(self, rules: Rules, syntax: Literals | Tags, root: Schema, is_strict: bool) -> None:
        self._rules, self._syntax, self._root, self._is_strict = rules, syntax, root, is_strict
        self._literals: dict[tuple[int, int], tuple[Any, str]] = {}  # or references could multiply the work

    def arguments(self) -> str | None:
        syntax = self._syntax
        if isinstance(syntax, Literals):
            return self._object(self._root, syntax, 0)
        members = self._tagged_object(self._root, syntax, 0)
        may_be_blank = members and syntax.blank and not self._root.get("required")
        return f"{members} | {quoted(syntax.blank)}" if may_be_blank else members

    def _members(self, schema: Schema, separator: str, member: Callable[[str, Any], str | None]) -> str | None:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)) or self._is_intricate(
            schema, "anyOf", "$ref"
        ):
            return None
        others, comma = schema.get("additionalProperties", _ANYTHING), self._rules.text(separator)
        properties = properties | {str(key): others for key in required if str(key) not in properties}
        if not all(map(_PLAIN_KEY.fullmatch, properties)) or {"enum", "const"} & schema.keys():
            return None
        if not properties and others is not False:
            return (any_one := member(KEY, others)) and f"({any_one} ({comma} {any_one})*)?"
        first, rest = NOTHING, NOTHING  # those from a key on, with none before them, and with some
        for key in sorted(properties, reverse=True) if self._syntax.is_sorted else reversed(properties):
            if not (one := member(key, properties[key])):
                return None
            one, is_required = self._rules.add(one), key in required
            first = self._rules.add(f"{one} {rest}" if is_required else f"{one} {rest} | {first}")
            rest = self._rules.add(f"({comma} {one}){'' if is_required else '?'} {rest}")
        return first

    def _tagged_object(self, schema: Schema, tags: Tags, depth: int) -> str | None:
        return self._members(schema, tags.separator, lambda key, each: self._tagged(key, each, tags, depth + 1))

    def _tagged(self, key: str, schema: Any, tags: Tags, depth: int) -> str | None:
        types, branches = types_of(schema, self._root), self._branches(schema)
        if branches is None and (not types or "string" in types):
            return None
        if key == KEY and KEY in tags.tail:  # no rule can say that a key which is not known comes twice
            return None
        if branches == [_ANYTHING] and (tags.labels or tags.quotes_strings):
            branches = _EVERY_TYPE
        choices, text = [], self._rules.text
        for branch in [schema] if branches is None else branches:
            for kind in sorted(types_of(branch, self._root)) or ["string"]:
                head, tail = tags.around(key, kind)
                if tags.item_key and len(types) == 1 and depth < 4 and (inner := self._nested(branch, tags, depth)):
                    value = f"{inner} {text(tail)}"
                elif kind != "string" or tags.quotes_strings or is_quoted(schema, self._root):
                    value = f"{self._json(branch)} {text(tail)}"
                elif "const" in branch:
                    value = text(branch["const"] + tail)
                else:
                    value = self._rules.until(tail, _string(branch) + _unlike(types))
                choices.append(f"{text(head)} {value}")
        return self._rules.add(" | ".join(choices)) if choices else None

    def _nested(self, schema: Schema, tags: Tags, depth: int) -> str | None:
        if self._is_plain_list(schema):
            item = self._tagged(tags.item_key, schema.get("items", {}), tags, depth + 1)
            return item and item + ("+" if schema.get("minItems") else "*")
        return self._tagged_object(schema, tags, depth) if schema.get("type") == "object" else None

    def _object(self, schema: Schema, syntax: Literals, depth: int) -> str | None:
        is_dict, text = syntax.is_python and depth > 0, self._rules.text

        def member(key: str, schema: Any) -> str:
            heads = [f"{quote}{key}{quote}: " for quote in "'\""] if is_dict else [key + syntax.assignment]
            return f"({' | '.join(map(text, heads))}) {self._literal(schema, syntax, depth + 1)}"

        members, brackets = self._members(schema, syntax.comma, member), "{}" if is_dict else syntax.brackets
        return members and f"{quoted(brackets[0])} {members} {quoted(brackets[1])}"

    def _literal(self, schema: Any, syntax: Literals, depth: int) -> str:
        if (key := (id(schema), depth)) not in self._literals:
            branches = self._branches(schema) if depth < _DEEPEST else None
            if branches == [_ANYTHING] and depth < 4:
                branches = _EVERY_TYPE
            choices = [self._branch(each, syntax, depth) or self._json(each) for each in branches or ()]
            self._literals[key] = schema, self._rules.add(" | ".join(choices) or self._json(schema))
        return self._literals[key][1]

    def _branch(self, schema: Schema, syntax: Literals, depth: int) -> str | None:
        kind, text = schema.get("type"), self._rules.text
        if "const" in schema:
            spellings = [syntax.value(schema["const"]), *[repr(schema["const"])] * syntax.is_python]
            return " | ".join(map(text, dict.fromkeys(spellings)))
        if kind in ("boolean", "null"):
            return " | ".join(quoted(syntax.value(each)) for each in ([None] if kind == "null" else [True, False]))
        if kind in ("string", None) and not is_quoted(schema, self._root):
            if len(syntax.quote) == 1:
                return f"/'{_counted(_PYTHON_CHARACTER, schema)}'/ | {self._json(schema)}"
            string = f"{text(syntax.quote)} {self._rules.until(syntax.quote, _string(schema))}"
            return string if kind else f"{string} | {self._json(schema)}"
        if self._is_plain_list(schema):
            item = self._literal(schema.get("items", _ANYTHING), syntax, depth + 1)
            return f'"[" ({item} ({text(syntax.comma)} {item})*){"" if schema.get("minItems") else "?"} "]"'
        return self._object(schema, syntax, depth) if kind == "object" else None

    def _is_plain_list(self, schema: Schema) -> bool:
        is_counted = self._is_intricate(schema, "maxItems") or schema.get("minItems", 0) not in (0, 1)
        return schema.get("type") == "array" and not is_counted

    def _branches(self, schema: Any, depth: int = 0) -> list[Schema] | None:
        """As a union of schemas that each have one type at most, or one value."""
        if schema is True or not isinstance(schema, dict) or depth > 3:
            return [{}] if schema is True else None
        shaping = schema.keys() & _SHAPING
        if shaping == {"$ref"}:
            return self._branches(follow(self._root, *str(schema["$ref"]).split("/")[1:]), depth + 1)
        is_union = shaping == {"anyOf"} or (shaping == {"oneOf"} and not self._is_strict)
        if is_union or (shaping == {"allOf"} and len(listed(schema, "allOf")) == 1):
            branches: list[Schema] = []
            for each in listed(schema, min(shaping)):
                if (more := self._branches(each, depth + 1)) is None or len(branches) > _MOST_BRANCHES:
                    return None
                branches += more
            return branches
        kinds = listed(schema, "type")
        if shaping - {"type"} in ({"enum"}, {"const"}):
            values = [schema["const"]] if "const" in schema else listed(schema, "enum")
            allowed = types_of({"type": kinds}, {})
            values = [each for each in values if not allowed or type_of(each) in allowed]
            return [{"const": each} for each in values] if all(map(self._can_spell, values)) else None
        if shaping & {"enum", "const", "$ref", "anyOf"} or (shaping and not kinds):
            return None
        is_textual = "string" in kinds and (self._is_intricate(schema) or not _is_bounded_well(schema))
        return None if is_textual else [schema | {"type": kind} for kind in kinds] or [{}]

    def _can_spell(self, value: Any) -> bool:
        """Bare text cannot hold what ends it, nor a pattern a character that stands for a hole."""
        syntax, text = self._syntax, value if isinstance(value, str) else as_json(value)
        ending = start_of(syntax.tail) if isinstance(syntax, Tags) else syntax.quote
        return not re.search(HOLE, text) and (len(ending) == 1 or ending not in text)

    def _is_intricate(self, schema: Schema, *more: str) -> bool:
        keywords = schema.keys() & {*(_INTRICATE if self._is_strict else ["allOf", "oneOf", "prefixItems"]), *more}
        return bool(keywords)

    def _json(self, schema: Any) -> str:
        own = schema if isinstance(schema, dict) else {} if schema is True else {"allOf": [schema]}
        shared = ["x-guidance", *["$defs", "definitions"] * ('"$ref"' in json.dumps(own))]
        return self._rules.add(
            f"%json {json.dumps(own | {key: self._root[key] for key in shared if key in self._root})}"
        )


def _is_bounded_well(schema: Schema) -> bool:
    lengths = (schema.get(key, 0) for key in ("minLength", "maxLength"))
    return all(type(each) is int and each >= 0 for each in lengths)


def _string(schema: Schema) -> str:
    """A terminal for the text of a string."""
    return f"/{_counted('(?s:.)', schema)}/"


def _counted(character: str, schema: Schema) -> str:
    return f"{character}{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}"


def _unlike(types: set[str]) -> str:
    """Keeps bare text from reading as a value of another branch, which might not allow it."""
    containers = rf' & ~(/\s*[\[{{("]/ {ANY_TEXT})' if types & {"array", "object"} else ""
    return containers + (rf" & ~/\s*{NUMERAL.pattern}\s*/" if "number" in types else "")
