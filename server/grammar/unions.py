"""Tagged unions, as pydantic and OpenAPI write them.

llguidance takes a `oneOf` only if it can prove that the branches exclude each other, and it does not look behind a
`$ref`. Where a tag proves it, `anyOf` means the same.
"""

import functools
from collections.abc import Callable
from typing import Any

_DATA = "const", "enum", "default", "examples"


def with_tagged_unions_as_any_of(schema: dict[str, Any]) -> dict[str, Any]:
    @functools.cache
    def tags_at(reference: str) -> dict[str, list[Any]]:
        return _tags(functools.reduce(_get, reference.split("/"), {"#": schema}))

    def rewrite(part: Any) -> Any:
        if not isinstance(part, dict):
            return [rewrite(each) for each in part] if isinstance(part, list) else part
        part = {key: each if key in _DATA else rewrite(each) for key, each in part.items()}
        if "anyOf" not in part and _is_tagged(part.get("oneOf"), tags_at):
            part["anyOf"] = part.pop("oneOf")
        return part

    return dict(rewrite(schema))


def _is_tagged(branches: Any, tags_at: Callable[[str], dict[str, list[Any]]]) -> bool:
    if not (isinstance(branches, list) and branches and all(isinstance(each, dict) for each in branches)):
        return False
    tags = [tags_at(str(each["$ref"])) if "$ref" in each else _tags(each) for each in branches]
    for name in min(tags, key=len):
        values = [value for each in tags for value in each.get(name, [None, None])]
        if len(set(values)) == len(values):
            return True
    return False


def _tags(schema: Any) -> dict[str, list[Any]]:
    """The values that an object's properties must take, for the first four that have few, to bound the work."""
    if not (isinstance(schema, dict) and schema.get("type") == "object" and isinstance(schema.get("required"), list)):
        return {}
    tags = {}
    for name in map(str, schema["required"]):
        rule = _get(schema.get("properties"), name)
        values = ([rule["const"]] if "const" in rule else rule.get("enum")) if isinstance(rule, dict) else None
        if isinstance(values, list) and len(values) <= 16 and all(isinstance(each, str | int) for each in values):
            tags[name] = values
        if len(tags) == 4:
            break
    return tags


def _get(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None
