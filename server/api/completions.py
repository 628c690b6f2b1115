"""/v1/completions: one prompt or several, as text or token ids."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar

from starlette.responses import Response

from spillgate.engine.api import Request, TokenLogprobs
from spillgate.engine.errors import RequestError
from spillgate.server.api.bodies import MAX_REPEATED_TOKENS, CompletionBody
from spillgate.server.api.logprobs import LogprobWriter
from spillgate.server.api.prepare import answer_grammar, engine_request, fit_to_grammar, limit_prompt_scores, text_rules
from spillgate.server.api.replies import Json, openai_response
from spillgate.server.serving.admission import MAX_CHOICES
from spillgate.server.serving.generation import Delta, Generation
from spillgate.server.serving.service import Service
from spillgate.server.text.tokenizer import decode_pieces

DEFAULT_MAX_TOKENS = 16
MAX_BANS = 2**20  # about so many tokens, of which each prompt takes a copy to the engine


@dataclass(frozen=True)
class Echo:
    """A prompt as it is shown before its reply."""

    text: str
    offsets: list[int]


async def respond(service: Service, body: CompletionBody) -> Response:
    generation, echoes = await asyncio.to_thread(prepare, service, body, time.monotonic())
    return openai_response(generation, body, CompletionFormat(service, body, generation, echoes))


def prepare(service: Service, body: CompletionBody, arrived_at: float) -> tuple[Generation, list[Echo]]:
    prompts = body.prompts
    if len(prompts) * body.n > MAX_CHOICES:
        raise RequestError("prompt", f"The number of prompts times n may be at most {MAX_CHOICES}.")
    if len(prompts) * (len(body.allowed_token_ids or ()) + 2 * sum(map(len, body.bad_words))) > MAX_BANS:
        raise RequestError("prompt", "allowed_token_ids and bad_words are too long for so many prompts. Send fewer.")
    if grammar := answer_grammar(body):
        fit_to_grammar(body, len(prompts) * body.n)
    counts = [count for count in (body.prompt_logprobs, body.logprobs if body.echo else None) if count is not None]
    requests = [
        engine_request(
            service,
            body,
            prompt,
            prompt_param="prompt",
            default_max_tokens=DEFAULT_MAX_TOKENS,
            logprobs=body.logprobs,
            prompt_logprobs=max(counts, default=None),
            may_be_empty=body.echo,
        )
        for prompt in prompts
    ]
    tokens = sum(len(request.prompt) for request in requests)
    if (body.echo or body.return_token_ids) and tokens * (body.n - 1) > MAX_REPEATED_TOKENS:
        raise RequestError("n", "n is too large for a reply that repeats these prompts in every choice.")
    limit_prompt_scores("n" if body.n > 1 else "prompt", tokens * body.n * sum(1 + count for count in counts))
    echoes = [_echo(service, body, *pair) for pair in zip(prompts, requests, strict=True)] if body.echo else []
    return Generation(service, requests, text_rules(service, body), arrived_at, grammar), echoes


def _echo(service: Service, body: CompletionBody, given: str | list[int], request: Request) -> Echo:
    pieces = decode_pieces(service.tokenizer, request.prompt, skip_special_tokens=body.skip_special_tokens)
    text = given if isinstance(given, str) and not body.truncate_prompt_tokens else "".join(pieces)
    return Echo(text, list(accumulate(map(len, pieces[:-1]), initial=0)))


class CompletionFormat:
    id_prefix: ClassVar[str] = "cmpl"
    whole_object: ClassVar[str] = "text_completion"
    chunk_object: ClassVar[str] = "text_completion"

    def __init__(self, service: Service, body: CompletionBody, generation: Generation, echoes: list[Echo]) -> None:
        self._body, self._generation, self._echoes = body, generation, echoes
        self._logprobs = LogprobWriter(service.tokenizer, tokens_as_ids=body.return_tokens_as_token_ids)

    def whole(self, choices: list[Delta]) -> Json:
        return {"choices": [self._choice(choice) for choice in choices]}

    def chunks(self, delta: Delta) -> Iterator[Json]:
        yield {"choices": [self._choice(delta)]}

    def _choice(self, delta: Delta) -> Json:
        body, prompt = self._body, self._generation.requests[delta.prompt_index].prompt
        choice: Json = {
            "index": delta.index,
            "text": self._echoes[delta.prompt_index].text + delta.text if body.echo and delta.is_first else delta.text,
            "logprobs": None if body.logprobs is None else self._scores(delta, prompt, body.logprobs),
            "finish_reason": delta.finish_reason,
        }
        if delta.finish_reason:
            choice["stop_reason"] = delta.stop_reason
        if body.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if delta.is_first:
                choice["prompt_token_ids"] = prompt
        if body.return_sampling_mask:
            choice["sampling_mask"] = delta.sampling_masks
        if body.prompt_logprobs is not None:
            scores = self._generation.prompt_scores[delta.prompt_index]
            choice["prompt_logprobs"] = self._logprobs.for_prompt(prompt, scores, body.prompt_logprobs)
        return choice

    def _scores(self, delta: Delta, prompt: list[int], count: int) -> Json:
        tokens, offsets = delta.token_ids, delta.text_offsets
        scores: list[TokenLogprobs | None] = [*delta.logprobs]
        if self._body.echo:
            echo = self._echoes[delta.prompt_index]
            offsets = [len(echo.text) + offset for offset in offsets]
            if delta.is_first:
                tokens, offsets = prompt + tokens, echo.offsets + offsets
                scores = [None, *self._generation.prompt_scores[delta.prompt_index], *scores]
        return self._logprobs.for_completion(tokens, scores, offsets, count)
