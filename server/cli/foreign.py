"""The answers that another program's flag can get: ignored, refused, or put in our words."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from spillgate.server.cli.settings import BOOLEANS

Takes = Literal["nothing", "one", "one or none", "several"]
Settings = dict[str, Any]  # by name, or by a dotted path into a JSON one

ANY_OTHER = "*"  # among values
_NOTHING = "false", "none", "null", "", "{}", "[]"


@dataclass(frozen=True, kw_only=True)
class Foreign:
    """This base is a flag that changes no reply, and is ignored."""

    takes: Takes = "one"
    hint: str = ""  # what to use instead
    name: str | None = None  # of our setting, if it stands for one

    def translate(self, flag: str, value: Any) -> Settings | None:
        """What it sets, or None if it is ignored. Raises ValueError if it is refused."""
        return None


@dataclass(frozen=True, kw_only=True)
class Refused(Foreign):
    """It would change replies or safety, unless its value asks for what we do anyway."""

    unless: tuple[str, ...] = ()

    def translate(self, flag: str, value: Any) -> Settings:
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        if self.takes == "nothing":
            text = str(BOOLEANS.get(text.lower(), text))
        if text.lower() not in (*_NOTHING, *self.unless):
            raise ValueError(f"{flag} is not supported: {self.hint}")
        return {}


@dataclass(frozen=True, kw_only=True)
class Renamed(Foreign):
    name: str

    def translate(self, flag: str, value: Any) -> Settings:
        return {self.name: value}


@dataclass(frozen=True, kw_only=True)
class Respelled(Foreign):
    """Values that we have by other names, or for which None, the default, will do."""

    name: str
    values: Mapping[str, str | None] = field(default_factory=dict)
    refusals: Mapping[str, str] = field(default_factory=dict)  # with their remedies

    def translate(self, flag: str, value: Any) -> Settings:
        if (text := str(value).lower()) not in {*self.values, *self.refusals}:
            text = ANY_OTHER
        if remedy := self.refusals.get(text):
            raise ValueError(f"{flag} {value} is not supported: {remedy}")
        return {} if self.values.get(text, text) is None else {self.name: self.values.get(text, value)}


@dataclass(frozen=True, kw_only=True)
class ByKey(Foreign):
    """JSON whose keys are like flags. Any that is not listed is ignored."""

    keys: Mapping[str, Foreign]

    def translate(self, flag: str, value: Any) -> Settings | None:
        try:
            given = dict(value if isinstance(value, dict) else json.loads(value))
        except (TypeError, ValueError):
            raise ValueError(f"{flag} must be a JSON object") from None
        answers = [self.keys.get(key, Foreign()).translate(f"{flag} with {key}", each) for key, each in given.items()]
        return {name: each for answer in answers for name, each in (answer or {}).items()} or None
