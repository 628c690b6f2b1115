"""A tagged argument is bare text. Its tool's schema says which of JSON's types it may have."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from spillgate.server.text.literals import quoted, read_literal
from spillgate.server.text.syntax import type_of

Schema = Mapping[str, Any]


def follow(schema: Any, *keys: str) -> Any:
    for key in keys:
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema


def listed(schema: Schema, key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]


def member(schema: Any, root: Schema, *path: str) -> Schema:
    """What any branch of `schema` has at `path`, such as a property."""
    return {"anyOf": [follow(branch, *path) for branch in _branches(schema, root)]}


def types_of(schema: Any, root: Schema) -> set[str]:
    """Empty if it does not say."""
    types = set[str]()
    for branch in _branches(schema, root):
        types.update("number" if each == "integer" else str(each) for each in listed(branch, "type"))
        types.update(map(type_of, [*listed(branch, "enum"), *([branch["const"]] if "const" in branch else [])]))
    return types


def is_quoted(schema: Any, root: Schema) -> bool:
    """A grammar can hold a string to a format or a pattern only as JSON."""
    return any("format" in branch or "pattern" in branch for branch in _branches(schema, root))


def as_json(text: str, types: set[str], *, may_be_quoted: bool = False) -> str:
    """Text that spells no value of another of these types is a string."""
    value, is_sound = read_literal(text)
    is_container = type_of(value) in types & {"array", "object"} and "string" not in types  # faults and all
    is_taken = may_be_quoted if isinstance(value, str) else "string" not in types or type_of(value) in types
    return json.dumps(value, ensure_ascii=False) if is_container or (is_sound and is_taken) else quoted(text)


def _branches(schema: Any, root: Schema) -> Iterator[Schema]:
    seen, waiting = set[int](), [schema]
    while waiting:
        if isinstance(part := waiting.pop(), Mapping) and id(part) not in seen:
            seen.add(id(part))
            yield part
            waiting += [each for key in ("anyOf", "oneOf", "allOf") for each in listed(part, key)]
            waiting += [follow(root, *str(path).split("/")[1:]) for path in listed(part, "$ref")]
