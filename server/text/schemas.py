"""A tagged argument is bare text. Its tool's schema says which of JSON's types it may have."""

from collections.abc import Iterator, Mapping
from typing import Any

from spillgate.server.text.literals import read_literal
from spillgate.server.text.syntax import type_of

Schema = Mapping[str, Any]

# Schemas that were made from Python's annotations have its names.
_TYPES = {"integer": "number", "int": "number", "float": "number", "str": "string", "bool": "boolean"}
_TYPES |= {"list": "array", "tuple": "array", "dict": "object"}


def follow(schema: Any, *keys: str) -> Any:
    for key in keys:
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema


def listed(schema: Schema, key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]


def property_of(schema: Any, root: Schema, key: str) -> Schema:
    branches = list(_branches(schema, root))
    named = [each for branch in branches if (each := follow(branch, "properties", key)) is not None]
    return {"anyOf": named or [branch.get("additionalProperties") for branch in branches]}


def items_of(schema: Any, root: Schema) -> Schema:
    return {"anyOf": [branch.get("items") for branch in _branches(schema, root)]}


def types_of(schema: Any, root: Schema) -> set[str]:
    """Empty if it does not say."""
    types = set[str]()
    for branch in _branches(schema, root):
        types.update(_TYPES.get(name := str(each).lower(), name) for each in listed(branch, "type"))
        types.update(map(type_of, _values(branch)))
    return types


def is_quoted(schema: Any, root: Schema) -> bool:
    """A grammar can hold a string to a format or a pattern only as JSON."""
    return any("format" in branch or "pattern" in branch for branch in _branches(schema, root))


def value_of(text: str, types: set[str], schema: Any, root: Schema, *, may_be_quoted: bool = False) -> Any:
    """Text that spells no value of another of these types is a string."""
    value, is_sound = read_literal(text)
    if isinstance(value, str):
        return value if is_sound and may_be_quoted else text
    if "string" not in types:
        return value if is_sound or type_of(value) in types & {"array", "object"} else text  # faults and all
    branches = list(_branches(schema, root))
    is_listed = any(text in _values(branch) for branch in branches)
    takes_floats = any("number" in listed(each, "type") or value in _values(each) for each in branches)
    fits = type_of(value) in types and (takes_floats or not isinstance(value, float))
    return value if is_sound and fits and not is_listed else text


def _values(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else listed(schema, "enum")


def _branches(schema: Any, root: Schema) -> Iterator[Schema]:
    seen, waiting = set[int](), [schema]
    while waiting:
        if isinstance(part := waiting.pop(), Mapping) and id(part) not in seen:
            seen.add(id(part))
            yield part
            waiting += [each for key in ("anyOf", "oneOf", "allOf") for each in listed(part, key)]
            waiting += [follow(root, *str(path).split("/")[1:]) for path in listed(part, "$ref")]
