"""From a request body to the engine's requests. Tokenizing is slow, so routes call this on a worker thread."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from uuid import uuid4

from spillgate.engine.api import Request, SamplingParams
from spillgate.engine.errors import RequestError
from spillgate.server.api.adapters import adapter_for
from spillgate.server.api.bodies import GenerationBody
from spillgate.server.api.output_formats import ANY_OBJECT
from spillgate.server.config import ServerConfig
from spillgate.server.grammar import writing
from spillgate.server.grammar.writing import Grammar
from spillgate.server.serving.generation import MAX_SCORES, TextRules
from spillgate.server.serving.service import Service
from spillgate.server.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHOICES = 256  # each takes a copy of the compiled grammar, between two steps

_SAMPLING_FIELDS = (
    "min_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "ignore_eos",
    "watermarking",
    "return_sampling_mask",
)
_LONG_TEXT = 2**19  # characters


def text_rules(service: Service, body: GenerationBody) -> TextRules:
    stops = [body.stop] if isinstance(body.stop, str) else body.stop or service.info.stop_strings
    return TextRules(
        stop=tuple(stop for stop in stops if stop),
        include_stop_str_in_output=body.include_stop_str_in_output,
        skip_special_tokens=body.skip_special_tokens,
    )


def answer_grammar(body: GenerationBody) -> Grammar | None:
    """The one grammar that the body asks for, under any of its names."""
    schema, outputs = body.response_format and body.response_format.enforced, body.structured_outputs
    offers: list[tuple[Callable[[str, Any], Grammar], str, Any]] = [
        (writing.from_schema, "response_format", schema),
        (writing.from_schema, "structured_outputs.json", outputs.json_schema),
        (writing.from_schema, "structured_outputs.json_object", ANY_OBJECT if outputs.json_object else None),
        (writing.from_regex, "structured_outputs.regex", outputs.regex),
        (writing.from_choices, "structured_outputs.choice", outputs.choice),
        (writing.from_rules, "structured_outputs.grammar", outputs.grammar),
        (writing.from_schema, "guided_json", body.guided_json),
        (writing.from_regex, "guided_regex", body.guided_regex),
        (writing.from_choices, "guided_choice", body.guided_choice),
        (writing.from_rules, "guided_grammar", body.guided_grammar),
    ]
    grammars = [write(param, value) for write, param, value in offers if value is not None]
    if len(grammars) > 1:
        raise RequestError(grammars[1].param, f"{grammars[1].param} cannot be combined with {grammars[0].param}")
    return grammars[0] if grammars else None


def fit_to_grammar(body: GenerationBody, choices: int) -> None:
    """A grammar decides where its choices end: once it is complete, it allows nothing but an end."""
    if body.min_tokens:
        raise RequestError("min_tokens", "min_tokens cannot be combined with structured output or a forced tool call")
    if choices > MAX_GRAMMAR_CHOICES:
        raise RequestError("n", f"With a grammar, the number of prompts times n may be at most {MAX_GRAMMAR_CHOICES}.")
    body.ignore_eos, body.min_tokens = False, 0


def limit_prompt_scores(param: str, scores: int) -> None:
    """They are cheap to compute, but the reply could fill the memory."""
    if scores > MAX_SCORES:
        message = f"A reply may hold {MAX_SCORES:,} logprobs of prompts, and this one would hold {scores:,}."
        raise RequestError(param, f"{message} Lower {param}, or ask for fewer alternatives.")


def engine_request(
    service: Service,
    body: GenerationBody,
    prompt: str | list[int],
    *,
    prompt_param: str,
    default_max_tokens: int,
    logprobs: int | None,
    prompt_logprobs: int | None,
    may_be_empty: bool = False,
) -> Request:
    """A request that the engine will accept. Each sampling field is the body's, else the model's, else neutral."""
    info = service.info
    asked = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    ceiling = info.max_tokens_limit or math.inf
    limit_param = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    try:
        if asked == 0 and not may_be_empty and prompt_logprobs is None:
            raise RequestError("max_tokens", f"{limit_param} must be at least 1")
        tokens = _encode(service, body, prompt) if isinstance(prompt, str) else prompt
        if keep := body.truncate_prompt_tokens:
            room = info.max_model_len - (1 if asked is None else int(min(asked, ceiling)))
            tokens = tokens[-(keep if keep > 0 else max(room, 1)) :]

        values: dict[str, Any] = {"max_tokens": default_max_tokens, **info.sampling_defaults}
        values |= {name: value for name in _SAMPLING_FIELDS if (value := getattr(body, name)) is not None}
        values["logit_bias"] = dict.fromkeys(info.suppressed_token_ids, -100.0) | (body.logit_bias or {})
        values["allowed_token_ids"] = None if body.allowed_token_ids is None else tuple(body.allowed_token_ids)
        values["bad_words_ids"] = _encode_bad_words(service.tokenizer, tuple(body.bad_words))
        values["seed"] = None if body.seed == -1 else body.seed  # which is llama.cpp's way to ask for none
        if asked and body.cuts_max_tokens:
            values["max_tokens"], asked = asked, None
        fitting = max(min(values["max_tokens"], info.max_model_len - len(tokens)), body.min_tokens or 0, 1)
        values["max_tokens"] = min(fitting if asked is None else asked, ceiling)
        if body.min_tokens is None:
            values["min_tokens"] = min(values.get("min_tokens", 0), values["max_tokens"])
        sampling = SamplingParams(
            **values, stop_token_ids=tuple(body.stop_token_ids), logprobs=logprobs, prompt_logprobs=prompt_logprobs
        )
        request = Request(
            id=uuid4().hex,  # the client's own id may repeat
            prompt=tokens,
            sampling=sampling,
            n=body.n,
            priority=body.priority,
            cache_salt=body.cache_salt,
            hold=transfer.hold if (transfer := body.kv_transfer_params) else None,
            pull=transfer.pull if transfer else None,
            adapter=adapter_for(service, body.model),
        )
        info.check(request)
        check_policy(service.config, request)
    except RequestError as error:
        error.param = {"prompt": prompt_param, "max_tokens": limit_param}.get(error.param, error.param)
        raise
    return request


@lru_cache(1)  # a call's prompts all have the same
def _encode_bad_words(tokenizer: Tokenizer, words: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
    """Each as it is spelled at the start of a line, and after a space."""
    return tuple(tuple(tokenizer.encode_within(space + word.lstrip())) for word in words for space in ("", " "))


def check_policy(config: ServerConfig, request: Request) -> None:
    for param in "logprobs", "prompt_logprobs":
        if 0 <= config.max_logprobs < (getattr(request.sampling, param) or 0):
            raise RequestError(param, f"This server gives at most {config.max_logprobs} alternatives to a token.")
    if request.priority and config.scheduling_policy == "fcfs":
        raise RequestError("priority", "This server takes requests in their order of arrival, so priority must be 0.")


def _encode(service: Service, body: GenerationBody, text: str) -> list[int]:
    # Tokenizing takes a hundred times a text's size in memory. So try ever longer ends of a huge one: as soon as
    # one overflows the context by far, the rest cannot matter.
    limit, size = service.info.max_model_len, _LONG_TEXT
    while size < len(text):
        tokens = service.tokenizer.encode(text[-size:], body.add_special_tokens)
        if len(tokens) > 2 * limit:
            if body.truncate_prompt_tokens:
                return tokens
            message = f"This model's maximum context length is {limit} tokens, but the prompt has over {len(tokens)}."
            raise RequestError("prompt", message)
        size *= 2
    return service.tokenizer.encode(text, body.add_special_tokens)
