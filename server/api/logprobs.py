"""Token scores in the shapes that clients expect."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Raw, json

from spillgate.engine.api import TokenLogprobs
from spillgate.server.serving.generation import Delta, Generation
from spillgate.server.text.tokenizer import Tokenizer

FLOOR = -9999.0  # JSON has no -Infinity


class LogprobWriter:
    """Each token's entry is encoded at once. As objects, they would take ten times the memory, and encoding a whole
    reply of them would hold the GIL for seconds.
    """

    def __init__(self, tokenizer: Tokenizer, *, tokens_as_ids: bool) -> None:
        self._bytes, self._tokens_as_ids = tokenizer.token_bytes, tokens_as_ids

    def for_chat(self, tokens: list[int], scores: list[TokenLogprobs]) -> dict[str, Any]:
        return {"content": [self.for_token(*pair) for pair in zip(tokens, scores, strict=True)], "refusal": None}

    def for_token(self, token: int, score: TokenLogprobs) -> Raw:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self._name(token), "logprob": _floor(logprob), "bytes": list(self._bytes(token))}

        return _raw(entry(token, score.logprob) | {"top_logprobs": [entry(*pair) for pair in _top(score)]})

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


class TextScores:
    """Picks out the scores of the tokens that spell a reply's text, without its reasoning, markers and calls."""

    def __init__(self, generation: Generation, *, tokens_as_ids: bool) -> None:
        tokenizer, rules = generation.service.tokenizer, generation.rules
        self._writer = LogprobWriter(tokenizer, tokens_as_ids=tokens_as_ids)
        self._hidden = tokenizer.special_ids if rules.skip_special_tokens else frozenset()
        self._tokens: deque[tuple[int, int, TokenLogprobs]] = deque()  # each after where it starts
        self._spans: deque[tuple[int, int]] = deque()  # of the text's parts, with their lengths

    def push(self, delta: Delta) -> None:
        self._tokens += zip(delta.text_offsets, delta.token_ids, delta.logprobs, strict=True)
        lengths = (len(part.text) for part in delta.parts if part.kind == "text")
        self._spans += zip(delta.answer_offsets, lengths, strict=True)

    def take(self, characters: int) -> list[Raw]:
        """For the text's next parts, which are so long together."""
        spelling = []
        while characters:
            (start, length), passed = self._spans.popleft(), []
            while self._tokens and self._tokens[0][0] < start + length:
                passed.append(self._tokens.popleft())
            first = max((offset for offset, _, _ in passed if offset <= start), default=start)  # it may start in markup
            spelling += [(token, score) for offset, token, score in passed if offset >= first]
            characters -= length
        return [self._writer.for_token(token, score) for token, score in spelling if token not in self._hidden]


def _raw(value: object) -> Raw:
    return Raw(json.encode(value))


def _top(score: TokenLogprobs, count: int | None = None) -> Iterator[tuple[int, float]]:
    return zip(score.top_ids[:count], score.top_logprobs[:count], strict=True)


def _floor(logprob: float) -> float:
    return logprob if logprob > FLOOR else FLOOR  # NaN too
