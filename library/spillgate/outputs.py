"""What `LLM` returns, with vLLM's fields."""

from dataclasses import dataclass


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
