"""What `LLM` returns, with vLLM's fields."""

import itertools
from dataclasses import dataclass
from typing import Generic, TypeVar

from spillgate.engine.api import TokenLogprobs
from spillgate.server.serving.generation import Delta, Generation

T = TypeVar("T")


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 is the likeliest token
    decoded_token: str


@dataclass
class CompletionOutput:
    """One of a prompt's `n` replies."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None  # like the next, only if logprobs were asked for
    logprobs: list[dict[int, Logprob]] | None  # for each token, by id: itself, and then the likeliest
    finish_reason: str | None = None
    stop_reason: int | str | None = None  # the stop string or stop token that the parameters named

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None  # None if it was given as ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int = 0


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[T]):
    request_id: str
    outputs: T
    finished: bool = True


def from_generation(request_id: str, generation: Generation, choices: list[Delta], has_text: bool) -> RequestOutput:
    (request,), token_bytes = generation.requests, generation.service.tokenizer.token_bytes

    def by_id(token: int, score: TokenLogprobs) -> dict[int, Logprob]:
        likeliest = zip(score.top_ids, score.top_logprobs, itertools.count(1))
        return {
            each: Logprob(logprob, rank, token_bytes(each).decode(errors="replace"))
            for each, logprob, rank in [(token, score.logprob, score.rank), *likeliest]
        }

    def reply(choice: Delta) -> CompletionOutput:
        is_scored = request.sampling.logprobs is not None
        return CompletionOutput(
            index=choice.index,
            text=choice.text if has_text else "",
            token_ids=choice.token_ids,
            cumulative_logprob=sum(score.logprob for score in choice.logprobs) if is_scored else None,
            logprobs=list(map(by_id, choice.token_ids, choice.logprobs)) if is_scored else None,
            finish_reason=choice.finish_reason,
            stop_reason=choice.stop_reason,
        )

    scores = [None, *map(by_id, request.prompt[1:], generation.prompt_scores[0])]
    return RequestOutput(
        request_id=request_id,
        prompt=None,
        prompt_token_ids=request.prompt,
        prompt_logprobs=None if request.sampling.prompt_logprobs is None else scores,
        outputs=list(map(reply, choices)),
        num_cached_tokens=generation.usage.cached_tokens,
    )
