"""Token scores in the three shapes that clients expect."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Raw, json

from spillgate.engine.api import TokenLogprobs
from spillgate.server.text.tokenizer import Tokenizer

FLOOR = -9999.0  # JSON has no -Infinity


class LogprobWriter:
    """Each token's entry is encoded at once. As objects, they would take ten times the memory, and encoding a whole
    reply of them would hold the GIL for seconds.
    """

    def __init__(self, tokenizer: Tokenizer, *, tokens_as_ids: bool) -> None:
        self._bytes, self._tokens_as_ids = tokenizer.token_bytes, tokens_as_ids

    def for_chat(self, tokens: list[int], scores: list[TokenLogprobs]) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self._name(token), "logprob": _floor(logprob), "bytes": list(self._bytes(token))}

        content = [
            _raw(entry(token, score.logprob) | {"top_logprobs": [entry(*pair) for pair in _top(score)]})
            for token, score in zip(tokens, scores, strict=True)
        ]
        return {"content": content, "refusal": None}

    def for_completion(
        self, tokens: list[int], scores: Sequence[TokenLogprobs | None], offsets: list[int], count: int
    ) -> dict[str, Any]:
        """A prompt's first token has no score."""

        def alternatives(token: int, score: TokenLogprobs) -> Raw:
            named: dict[str, float] = {}
            for candidate, logprob in [*_top(score, count), (token, score.logprob)]:
                named.setdefault(self._name(candidate), _floor(logprob))  # of two tokens with one name, the likelier
            return _raw(named)

        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [score and _floor(score.logprob) for score in scores],
            "top_logprobs": [score and alternatives(token, score) for token, score in zip(tokens, scores, strict=True)],
            "text_offset": offsets,
        }

    def for_prompt(self, prompt: list[int], scores: list[TokenLogprobs], count: int) -> list[Raw | None]:
        """vLLM's `prompt_logprobs`."""

        def by_id(token: int, score: TokenLogprobs) -> dict[int, Any]:
            ranked = [(token, score.logprob, score.rank)]
            ranked += [(*pair, rank) for rank, pair in enumerate(_top(score, count), 1)]
            return {
                candidate: {"logprob": _floor(logprob), "rank": rank, "decoded_token": self._name(candidate)}
                for candidate, logprob, rank in ranked
            }

        return [None, *(_raw(by_id(token, score)) for token, score in zip(prompt[1:], scores, strict=True))]

    def _name(self, token: int) -> str:
        if self._tokens_as_ids:
            return f"token_id:{token}"
        try:
            return self._bytes(token).decode()
        except UnicodeDecodeError:  # part of a character, spelled as OpenAI does so that names stay distinct
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))


def _raw(value: object) -> Raw:
    return Raw(json.encode(value))


def _top(score: TokenLogprobs, count: int | None = None) -> Iterator[tuple[int, float]]:
    return zip(score.top_ids[:count], score.top_logprobs[:count], strict=True)


def _floor(logprob: float) -> float:
    return logprob if logprob > FLOOR else FLOOR  # NaN too
