"""The forms that a prompt may take, and the way from a call's arguments to a request's body."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json, to_json

from spillgate.engine.errors import RequestError
from spillgate.server.api.errors import as_api_error

Json = dict[str, Any]
Body = TypeVar("Body", bound=BaseModel)


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


@dataclass(frozen=True)
class LoRARequest:
    """An adapter. Its folder is read anew under another name or id, or at every call with `load_inplace`."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    load_inplace: bool = False


Prompt = str | list[int] | TextPrompt | TokensPrompt


def several(given: Any, part: type) -> list[Any]:
    """A list of `part`s is a single item."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str | bytes | Mapping) or not hasattr(given, "__iter__"):
        return [given]
    items = list(given)
    return [items] if items and isinstance(items[0], part) else items


def for_each(name: str, given: Any, count: int) -> list[Any]:
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise RequestError(name, f"{name} holds {len(given)} items, for {count} prompts")
    return list(given)


def read_prompt(given: Any) -> Json:
    others = dict(given) if isinstance(given, Mapping) else {"prompt": given}
    salt, prompt = others.pop("cache_salt", None), others.pop("prompt_token_ids", others.pop("prompt", None))
    if others and "role" not in others:
        raise RequestError("prompts", f"A prompt's {next(iter(others))} is not supported.")
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    is_ids = isinstance(prompt, list | tuple) and all(hasattr(each, "__index__") for each in prompt[:1])
    if not (is_ids or isinstance(prompt, str)):
        raise RequestError("prompts", "A prompt must be text or a list of token ids. For conversations, use `chat`.")
    return {"prompt": prompt, "cache_salt": salt}


def read_tokenization(given: Json | None) -> Json:
    if others := set(given or {}) - {"add_special_tokens", "truncate_prompt_tokens", "truncation_side"}:
        raise RequestError("tokenization_kwargs", f"tokenization_kwargs' {min(others)} is not supported.")
    return given or {}


def as_json(given: Json) -> bytes:
    try:
        return to_json(given, fallback=lambda array: array.tolist())
    except (ValueError, AttributeError) as error:
        raise RequestError("prompts", f"A prompt and its parameters must be plain data: {error}") from None


def validated(kind: type[Body], given: Json) -> Body:
    """By way of JSON, so that it holds nothing that a client could not have sent."""
    try:
        return kind.model_validate(from_json(as_json(given)))
    except ValidationError as error:
        refusal = as_api_error(error)
        raise RequestError(refusal.param or "prompts", refusal.detail) from None
