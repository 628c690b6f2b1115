"""How to generate. The fields are those of a request's body, and are checked as one when they are used."""

import copy
from dataclasses import dataclass
from typing import Any, Self

from spillgate.engine.errors import RequestError, suggestion


class _Params:
    """A field that does not exist would be a setting that is not obeyed."""

    def __new__(cls, *_: Any, **given: Any) -> Self:
        for name in given:
            cls._check(name)
        return super().__new__(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        self._check(name)
        super().__setattr__(name, value)

    @classmethod
    def _check(cls, name: str) -> None:
        if name not in (known := cls.__dataclass_fields__):  # type: ignore[attr-defined]
            raise RequestError(name, f"{cls.__name__} has no {name}{suggestion(name, known)}")


@dataclass
class StructuredOutputsParams(_Params):
    """One of these."""

    json: str | dict[str, Any] | None = None  # a JSON Schema
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None

    def __post_init__(self) -> None:
        if sum(value not in (None, False) for value in vars(self).values()) != 1:
            raise RequestError("structured_outputs", f"Set one of {', '.join(vars(self))}.")


@dataclass
class SamplingParams(_Params):
    """The defaults are vLLM's. None is the model's own value, or as max_tokens the rest of the context."""

    n: int = 1
    presence_penalty: float | None = 0.0
    frequency_penalty: float | None = 0.0
    repetition_penalty: float | None = 1.0
    temperature: float | None = 1.0
    top_p: float | None = 1.0
    top_k: int | None = 0
    min_p: float | None = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True  # if not, a reply's text is empty
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # has no effect: none are ever added
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    thinking_token_budget: int | None = None
    watermarking: bool | None = None

    def clone(self) -> Self:
        return copy.deepcopy(self)


@dataclass
class PoolingParams(_Params):
    """None is the model's own value."""

    dimensions: int | None = None
    use_activation: bool | None = None  # whether a vector is normalized, and a score goes through a sigmoid
    truncate_prompt_tokens: int | None = None
