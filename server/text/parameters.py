"""XML calls write every argument as bare text. Only the tool's schema says whether 12 is a number or a string."""

import json
from collections.abc import Mapping
from typing import Any

_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # as the templates write those of past calls
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def types_of(parameter: str, schema: Mapping[str, Any]) -> set[str]:
    """The JSON types that it may have; none if the schema does not say."""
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
