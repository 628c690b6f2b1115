"""Reads a flag's JSON into a dataclass, whose annotations say what each key may be."""

import json
from contextlib import suppress
from dataclasses import fields
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

from spillgate.engine.errors import StartupError, suggestion

T = TypeVar("T")

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}


class Range(NamedTuple):
    low: float
    high: float


def read_json_flag(flag: str, kind: type[T], given: dict[str, Any], *, is_secret: bool = False) -> T:
    """Null is unset. With `is_secret`, no message repeats what was given: a slip can put a secret anywhere in it."""
    hints = get_type_hints(kind, include_extras=True)
    known, values = [each.name for each in fields(kind)], {}  # type: ignore[arg-type]
    for key, value in given.items():
        if key not in known:
            hint = suggestion(str(key), known) or f"; the known ones are {', '.join(known)}"
            raise StartupError(f"{flag}: {'one of its keys' if is_secret else key} is unknown{hint}")
        if value is not None:
            values[key], wanted = _read(value, hints[key])
            if wanted:
                raise StartupError(f"{flag}: {key} must be {wanted}" + ("" if is_secret else f", not {value!r}"))
    return kind(**values)


def _read(value: Any, hint: Any) -> tuple[Any, str | None]:
    """The value, and what it should have been if it is not."""
    if type(None) in get_args(hint):
        hint = get_args(hint)[0]
    hint, limits = get_args(hint) if get_origin(hint) is Annotated else (hint, None)
    if get_origin(hint) is Literal:
        return value, None if value in get_args(hint) else f"one of {', '.join(get_args(hint))}"
    if (kind := get_origin(hint) or hint) in (bool, int, float) and isinstance(value, str):  # as templates write them
        with suppress(ValueError):
            value = json.loads(value)
    is_right = type(value) is kind or (kind is float and type(value) is int)
    if limits:
        is_right = is_right and limits.low <= value <= limits.high
    return value, None if is_right else _KINDS[kind] + (f" from {limits.low} to {limits.high}" if limits else "")
