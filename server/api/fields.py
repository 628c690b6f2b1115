"""What every request body is made of."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, Field, ValidationError, WrapValidator, model_validator
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from spillgate.engine.errors import RequestError


def must_be(description: str) -> WrapValidator:
    """One plain message, in place of one for each member of a union or each key of a mapping."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {description}") from None

    return WrapValidator(validate)


T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]  # a million bad items make one error, not a million
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]  # what the channel to the engine can carry


class Body(BaseModel):
    """Null means unset, and unknown keys are ignored."""

    unsupported: ClassVar[dict[str, list[Any]]] = {}

    @classmethod
    def respelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, harmless in cls.unsupported.items():
            if given.get(name) not in (None, *harmless):
                raise RequestError(name, f"{name} is not supported")
        return cls.respelled({key: value for key, value in given.items() if value is not None})
