"""One call's work in the engine, as a stream of text. It knows nothing of any wire format."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from spillgate.engine.api import NOTHING_TO_PICK, DraftStats, Output, Request, TokenLogprobs
from spillgate.engine.errors import RequestError
from spillgate.server.grammar.budget import ThinkingBudget
from spillgate.server.grammar.writing import Grammar
from spillgate.server.serving.metrics import ChoiceMeter
from spillgate.server.serving.service import Service
from spillgate.server.text.parser import Part, ReplyParser, ReplySyntax
from spillgate.server.text.stops import StopScanner
from spillgate.server.text.tokenizer import Detokenizer

MAX_UNREAD_DELTAS = 2**13  # beyond what the socket's buffers hold
MAX_SCORES = 2**21  # logprobs, alternatives included, that a reply holds at once: of its prompts, and of its choices
MAX_MASK_IDS = 2**23  # in all the sampling masks of one call, which may all be in memory at once


class GenerationFailed(Exception):
    """The engine could not finish this request."""


class EngineGone(GenerationFailed):
    """The engine can finish no request."""


class AskedTooMuch(RequestError, GenerationFailed):
    """The request is at fault, though that showed only as it ran."""


@dataclass(frozen=True, kw_only=True)
class TextRules:
    stop: tuple[str, ...] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    starts_text: bool = False  # or else the reply goes on from the prompt's last word
    syntax: ReplySyntax | None = None
    budget: ThinkingBudget | None = None


@dataclass(slots=True)
class Delta:
    """What one choice gained. Its text may lag behind its tokens."""

    index: int  # the prompt's position times n, plus the sample's
    prompt_index: int
    is_first: bool
    pieces: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)  # the text again, by meaning
    answer_offsets: list[int] = field(default_factory=list)  # where each part of the kind `text` starts
    made_up: int = 0  # how many of the last parts the model never wrote, such as the brackets that close a cut call
    token_ids: list[int] = field(default_factory=list)
    text_offsets: list[int] = field(default_factory=list)  # where each token starts in the choice's whole text
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    sampling_masks: list[list[int]] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: str | int | None = None  # the stop string or stop token that the request named
    pooled: bytes = b""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def extend(self, later: "Delta") -> None:
        self.pieces += later.pieces
        self.parts += later.parts
        self.answer_offsets += later.answer_offsets
        self.made_up = later.made_up
        self.token_ids += later.token_ids
        self.text_offsets += later.text_offsets
        self.logprobs += later.logprobs
        self.sampling_masks += later.sampling_masks
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    cached_by_tier: dict[str, int]
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    speculation: DraftStats | None = None  # of a call with one choice


class Generation:
    """Runs inside a `with` block, and leaving the block frees whatever is unfinished.

    Outputs are decoded as they arrive, not as they are read, so a slow client cannot delay a stop string.
    """

    def __init__(
        self,
        service: Service,
        requests: list[Request],
        rules: TextRules,
        arrived_at: float,
        grammar: Grammar | None = None,
    ) -> None:
        self.service, self.requests, self.rules = service, requests, rules
        self.prompt_scores: dict[int, list[TokenLogprobs]] = {}  # by position; if asked for, set before any delta
        self.usage = Usage(
            sum(len(request.prompt) for request in requests), dict.fromkeys(service.engine.stats.tiers, 0)
        )
        self.homes: list[int] = []  # the engine of each request
        self._engine = service.engine
        self._watermark = service.watermark
        self._running = {
            (request.id, sample): _Choice(service, request, rules, arrived_at, position, sample)
            for position, request in enumerate(requests)
            for sample in range(request.n)
        }
        self._is_single = len(self._running) == 1
        self._grammar, self._is_compiled = grammar, grammar is None
        self._longest = self._mask_ids = self._scores = 0
        self._is_collected = False
        self._early: dict[int, list[Output]] = {}
        self._unread: list[Delta] = []
        self.failure: GenerationFailed | None = None
        self._changed = asyncio.Event()

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def __enter__(self) -> "Generation":
        self._engine.add(self.requests, self._grammar.text if self._grammar else None, self, self.rules.budget)
        self.homes = [self.service.home(request.id) for request in self.requests]
        metrics = [self.service.engine_metrics[home] for home in self.homes]
        for choice in self._running.values():
            choice.meter.metrics = metrics[choice.prompt_index]
        for request, its in zip(self.requests, metrics, strict=True):
            status = self._watermark.status(request.sampling) if self._watermark else "not_watermarked"
            its.watermark[status].inc(request.n)
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()
        for request in self.requests:
            self._engine.remove_listener(request.id)

    async def accepted(self) -> None:
        """Wait until the engine has taken the grammar, if there is one. Raises GenerationFailed."""
        if not self._is_compiled:
            await self._changed.wait()  # left set, for `stream`: outputs may already have followed
        if self.failure and not self._is_compiled:
            raise self.failure

    async def stream(self) -> AsyncIterator[list[Delta]]:
        """Each item is all that has arrived since the last. Raises GenerationFailed."""
        while self._running or self._unread:
            await self._changed.wait()
            self._changed.clear()
            if self._unread:
                deltas, self._unread = self._unread, []
                yield deltas
        if self.failure:
            raise self.failure

    async def collect(self) -> list[Delta]:
        """Each choice whole, in order."""
        self._is_collected = True
        choices: dict[int, Delta] = {}
        async for deltas in self.stream():
            for delta in deltas:
                if delta.is_first:
                    choices[delta.index] = delta
                else:
                    choices[delta.index].extend(delta)
        return [choices[index] for index in sorted(choices)]

    def cancel(self) -> None:
        self._fail(GenerationFailed("The request was cancelled."), "abort")

    def on_engine_gone(self, reason: str) -> None:
        self._fail(EngineGone(reason), "error")

    def on_compiled(self, error: str | None) -> None:
        if error is None:
            self._is_compiled = True
        else:
            self._running.clear()
            self.failure = self._refuse_grammar(error)
        self._changed.set()

    def on_output(self, output: Output) -> None:
        choice = self._running.get((output.request_id, output.index))
        if choice is None:  # it was already on its way when the choice was aborted
            return
        if output.by_constraint and self._grammar:
            self._fail(self._refuse_grammar(output.error), "error")
        elif output.error == NOTHING_TO_PICK and (sampling := choice.request.sampling).has_bans:
            param = "allowed_token_ids" if sampling.allowed_token_ids else "bad_words"
            self._fail(AskedTooMuch(param, f"{param} and the other constraints left no token to come next."), "error")
        elif output.finish_reason == "error":
            self._fail(GenerationFailed(output.error or "The engine failed."), "error")
        elif output.index == 0 and output.prefill:
            self.prompt_scores[choice.prompt_index] = output.prefill.logprobs or []
            self.usage.cached_tokens += output.prefill.cached_tokens
            for tier, tokens in output.prefill.cached_by_tier.items():
                self.usage.cached_by_tier[tier] = self.usage.cached_by_tier.get(tier, 0) + tokens
            choice.meter.metrics.record_prompt(choice.request, output.prefill)
            self._advance(choice, output)
            for early in self._early.pop(choice.prompt_index, []):
                self.on_output(early)
        elif choice.request.sampling.prompt_logprobs is None or choice.prompt_index in self.prompt_scores:
            self._advance(choice, output)
        else:  # every choice shows the prompt's scores, which only choice 0 brings
            self._early.setdefault(choice.prompt_index, []).append(output)

    def _refuse_grammar(self, cause: str | None) -> AskedTooMuch:
        assert self._grammar
        return AskedTooMuch(self._grammar.param, f"{self._grammar.param} cannot be enforced: {cause}")

    def _advance(self, choice: "_Choice", output: Output) -> None:
        self._mask_ids += sum(map(len, output.sampling_masks or ()))
        if self._mask_ids > MAX_MASK_IDS:
            message = f"The sampling masks hold over {MAX_MASK_IDS:,} ids; lower top_k, top_p, n or max_tokens."
            self._fail(AskedTooMuch("return_sampling_mask", message), "abort")
            return
        if output.logprobs and self._is_collected:
            self._scores += sum(1 + len(each.top_ids) for each in output.logprobs)
            if self._scores > MAX_SCORES:
                message = f"A reply may hold {MAX_SCORES:,} logprobs; stream it, or ask for fewer."
                self._fail(AskedTooMuch("logprobs", message), "abort")
                return
        delta = choice.advance(output, self.usage)
        if self._is_single:
            self.usage.speculation = output.speculation
        self._unread.append(delta)
        self._changed.set()
        if delta.finish_reason:
            del self._running[output.request_id, output.index]
            if not output.finish_reason:  # a stop string, which the engine cannot see
                self._engine.abort(output.request_id, output.index)
            self._longest = max(self._longest, choice.tokens)
            if not self._running:
                choice.meter.metrics.longest_reply.observe(self._longest)
        if len(self._unread) > MAX_UNREAD_DELTAS:
            self._fail(GenerationFailed("The client fell too far behind in reading the reply."), "abort")

    def _fail(self, failure: GenerationFailed, reason: str) -> None:
        if not self._running:
            return
        # In order: while their grammar compiles, the engine knows them all by the first.
        for request_id in dict.fromkeys(request_id for request_id, _ in self._running):
            self._engine.abort(request_id)
        if hold := self.requests[0].hold:  # the engine may have finished, and would keep it for its whole lease
            self._engine.release_hold(hold)
        for choice in self._running.values():
            choice.meter.record_end(reason, choice.tokens)
        self._running.clear()
        self.failure = failure
        self._changed.set()


class _Choice:
    def __init__(
        self, service: Service, request: Request, rules: TextRules, arrived_at: float, prompt_index: int, sample: int
    ) -> None:
        self.request, self.prompt_index = request, prompt_index
        self.meter = ChoiceMeter(service.metrics, request, arrived_at)
        self.tokens = 0
        self._index = prompt_index * request.n + sample
        self._characters = self._shown = 0  # decoded, and of those handed on
        self._detokenizer = Detokenizer(
            service.tokenizer,
            skip_special_tokens=rules.skip_special_tokens,
            starts_text=rules.starts_text,
            shown=service.tokenizer.markers_in(rules.syntax.spelling()) if rules.syntax else (),
        )
        self._parser = ReplyParser(rules.syntax) if rules.syntax else None
        self._scanner = StopScanner(rules.stop, keep_stop=rules.include_stop_str_in_output)

    def advance(self, output: Output, usage: Usage) -> Delta:
        """Decode `output`, as far as a stop string. Tokens after one are dropped, and not counted."""
        sampling, scanner = self.request.sampling, self._scanner
        delta = Delta(self._index, self.prompt_index, is_first=output.prefill is not None, pooled=output.pooled)
        last = self.tokens + len(output.token_ids)
        for token in output.token_ids:
            self.tokens += 1
            delta.token_ids.append(token)
            delta.text_offsets.append(self._characters)
            is_stop_token = output.finish_reason == "stop" and self.tokens == last
            piece = "" if is_stop_token else self._detokenizer.push(token)
            self._characters += len(piece)
            usage.completion_tokens += 1
            usage.reasoning_tokens += bool(self._parser and self._parser.is_thinking)
            self._show(delta, piece)
            if scanner.found:
                break
        if output.logprobs:
            delta.logprobs = output.logprobs[: len(delta.token_ids)]
        if output.sampling_masks:
            delta.sampling_masks = output.sampling_masks[: len(delta.token_ids)]

        if output.finish_reason and not scanner.found:
            delta.finish_reason = output.finish_reason
            self._show(delta, self._detokenizer.flush())
            if output.finish_reason == "stop" and output.token_ids[-1] in sampling.stop_token_ids:
                delta.stop_reason = output.token_ids[-1]
        if scanner.found:
            delta.finish_reason, delta.stop_reason = "stop", scanner.found

        self.meter.record_output(len(delta.token_ids), output.prefill)
        if delta.finish_reason:
            self.meter.record_end(delta.finish_reason, self.tokens)
        return delta

    def _show(self, delta: Delta, text: str) -> None:
        """Stop strings apply to the answer: in a thought they mean nothing, and a call that they cut would be wrong."""
        found: list[tuple[str, Part | None]] = [(text, Part("text", text))]
        if self._parser:
            found = self._parser.push(text, is_last=bool(delta.finish_reason), is_cut=delta.finish_reason == "length")
        for source, part in found:
            is_answer = part is not None and part.kind == "text"
            self._answer(delta, part.text if part and is_answer else "", is_last=not is_answer)
            if self._scanner.found:
                return
            if part:
                delta.made_up = delta.made_up + 1 if part.kind == "arguments" and not source.strip() else 0
            if not is_answer:
                self._shown += len(source)
                delta.pieces.append(source)
                delta.parts += filter(None, [part])
        if delta.finish_reason:
            self._answer(delta, "", is_last=True)

    def _answer(self, delta: Delta, text: str, *, is_last: bool) -> None:
        if text := self._scanner.push(text, may_stop=self.tokens > self.request.sampling.min_tokens, is_last=is_last):
            delta.answer_offsets.append(self._shown)
            self._shown += len(text)
            delta.pieces.append(text)
            delta.parts.append(Part("text", text))
