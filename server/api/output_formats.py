"""The fields in which a request asks for structured output."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json

from spillgate.server.api.fields import Body, List, must_be

ANY_OBJECT = {"type": "object"}

Choices = Annotated[List[str], Field(min_length=1)]
Schema = Annotated[
    dict[str, Any],
    BeforeValidator(lambda given: from_json(given) if isinstance(given, str) else given),
    must_be("a JSON Schema, as an object or as text"),
]


class ClosedBody(Body):
    """It states a constraint, so a key that is not understood could be a part of that."""

    model_config = ConfigDict(extra="forbid")


class NamedSchema(ClosedBody):
    definition: Schema | None = Field(default=None, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True  # it always is


class ResponseFormat(NamedSchema):
    """Chat nests the schema. The Responses API, Anthropic and llama.cpp put it beside the type."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @property
    def enforced(self) -> dict[str, Any] | None:
        given = self.definition if self.json_schema is None else self.json_schema.definition or {}
        return given or {"text": None, "json_object": ANY_OBJECT}.get(self.type, given)

    @model_validator(mode="after")
    def _check_schema(self) -> "ResponseFormat":
        count = (self.json_schema is not None) + (self.definition is not None)
        if count > 1 or (self.type == "json_schema" and not count):
            raise ValueError("needs one schema, as its json_schema")
        return self


class StructuredOutputs(ClosedBody):
    unsupported: ClassVar[dict[str, list[Any]]] = {
        "structural_tag": [],
        "whitespace_pattern": [],
        "disable_any_whitespace": [False],
        "disable_additional_properties": [False],
    }

    @classmethod
    def respelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in given.items() if key not in (*cls.unsupported, "disable_fallback")}

    json_schema: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
