"""A config dataclass's fields, and how text becomes their values."""

import dataclasses
import json
import re
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_QUANTITY = re.compile(r"(-?\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?(b?)", re.IGNORECASE)


@dataclass(frozen=True)
class Setting:
    name: str
    kind: Any  # the field's type, less None
    default: Any
    help: str
    unit: str | None
    is_secret: bool
    section: str | None  # of --help, if one begins here

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    @property
    def takes_several(self) -> bool:
        return get_origin(self.kind) in (tuple, list)

    @property
    def takes_json(self) -> bool:
        return get_origin(self.kind) is dict or dataclasses.is_dataclass(self.kind)

    @property
    def item_kind(self) -> Any:
        return get_args(self.kind)[0] if self.takes_several else self.kind

    @property
    def choices(self) -> list[str]:
        return [str(choice) for choice in get_args(self.item_kind)] if get_origin(self.item_kind) is Literal else []

    def read(self, given: Any) -> Any:
        """The value that `given` stands for: text, a list of texts, or a mapping. Raises ValueError with the cause."""
        if self.is_secret and given in (None, []):  # to YAML, a key that starts with # is a comment
            raise ValueError(f"{self.flag} has no value; put it in quotes, or leave the line out")
        try:
            return msgspec.convert(self._interpret(given), self.kind | None, strict=False)
        except ValueError as error:
            found = f": {error}" if self.takes_json else "" if self.is_secret else f", not {given!r}"
            raise ValueError(f"{self.flag} must be {self._expectation()}{found}") from None

    def _interpret(self, given: Any) -> Any:
        if self._is_unset(given):
            return self.default
        if self.takes_several and self.unit:
            return [quantity(str(each)) for each in (given if isinstance(given, list) else [given])]
        if self.takes_several and isinstance(given, list) and len(given) == 1:
            given = given[0] if isinstance(given[0], str) else given  # it may be a JSON list, as some of vLLM's are
        if not isinstance(given, str):
            return given
        if self.takes_several:
            return json.loads(given) if given.startswith('["') else [given]
        if self.takes_json:
            return json.loads(given, object_pairs_hook=self._without_repeats)
        if self.kind is bool:
            return BOOLEANS.get(given.lower(), given)
        if self.unit:
            return self.default if given.lower() == "auto" else quantity(given)
        if self.choices:
            return next((each for each in get_args(self.kind) if str(each) == given.lower()), given)
        return self.kind(given) if self.kind in (int, float) else given

    def _is_unset(self, given: Any) -> bool:
        """As vLLM spells it, though text may say None. An unset variable must not turn a secret off."""
        is_empty = given == "" or (given == "None" and self.kind is not str)
        return is_empty and self.default is None and not self.is_secret

    def _without_repeats(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise ValueError(f"{'a key' if self.is_secret else repeated[0]} is set twice")
        return dict(pairs)

    def _expectation(self) -> str:
        if self.choices:
            return f"one of {', '.join(self.choices)}"
        if self.unit:
            return f"a number of {self.unit}, such as {'4GiB' if self.unit == 'bytes' else '8192 or 8K'}"
        if self.takes_json:
            return "a JSON object"
        return {bool: "true or false", int: "a whole number", float: "a number"}.get(self.item_kind, "text")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def settings_of(config: type) -> dict[str, Setting]:
    hints = get_type_hints(config)
    return {
        field.name: Setting(
            field.name,
            _without_none(hints[field.name]),
            field.default,
            field.metadata["help"],
            field.metadata.get("unit"),
            not field.repr,
            field.metadata.get("section"),
        )
        for field in dataclasses.fields(config)
        if field.metadata
    }


def _without_none(hint: Any) -> Any:
    kinds = [kind for kind in get_args(hint) if kind is not NoneType]
    return kinds[0] if get_origin(hint) in (Union, UnionType) and len(kinds) == 1 else hint


def quantity(text: str) -> int:
    """As in vLLM, 1k is 1000 and 1K is 1024. Spelled out, 1KB is 1000 and 1KiB is 1024."""
    if not (match := _QUANTITY.fullmatch(text.strip().replace("_", ""))):
        return int(text)
    number, prefix, binary, byte = match.groups("")
    if not prefix:
        return int(number)
    base = 1024 if binary or (prefix.isupper() and not byte) else 1000
    return int(Decimal(number) * base ** ("kmgt".index(prefix.lower()) + 1))
