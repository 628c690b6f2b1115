"""One choice of one request: its tokens, how far they are computed, and when it stops."""

import time
from array import array
from copy import copy
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING

from spillgate.engine.api import DraftStats, Output, Prefill, Request, TokenLogprobs
from spillgate.engine.kv.cache import KVCache
from spillgate.engine.kv.lease import Lease
from spillgate.engine.plan import Arrival, Outcome, Work
from spillgate.engine.watermark.config import Watermark

if TYPE_CHECKING:
    from spillgate.engine.constraints import Guide

_NOTHING = range(0)


class Sequence:
    """Its methods run for every stream at every step, so they do the rare things only where those are asked for."""

    def __init__(
        self,
        request: Request,
        index: int,
        *,
        order: int,
        seed: int,
        lease: Lease,
        eos_tokens: tuple[int, ...],
        guide: "Guide | None" = None,
        watermark: Watermark | None = None,
    ) -> None:
        sampling = request.sampling
        self.request, self.index = request, index
        self.rank = (request.priority, order)  # lower is more urgent
        self.lease = lease
        self.slot = -1
        self.planned = 0  # tokens whose KV is computed, or will be by a step in flight
        self.needed = len(request.prompt)  # tokens that must have KV before the next one can be sampled
        self.gap = self.needed  # the difference, kept because the scheduler reads it most
        self.drafts: tuple[int, ...] = ()  # for the next step
        self.steps_in_flight = 0
        self.done = False
        self._seed, self._watermark = seed, watermark
        self.guide = guide
        self._is_held = False  # until a slow constraint has made its next mask
        self._stop_tokens = frozenset(sampling.stop_token_ids).union(() if sampling.ignore_eos else eos_tokens)
        self._prompt_length = len(request.prompt)
        self._length = self._prompt_length  # with the tokens that steps in flight will have sampled
        self._limit = self._prompt_length + sampling.max_tokens
        self._end = max(self._prompt_length, self._limit - 1)  # the last token is never fed back
        self._prompt_scores: list[TokenLogprobs] | None = None if sampling.prompt_logprobs is None or index else []
        self._arriving = False
        self._tables: list[array[int]] = []  # steps share them until one ends in another page
        self._last_page = -1
        self._draft_stats: DraftStats | None = None
        self._first_admission: Prefill | None = None

    @property
    def tokens(self) -> "array[int]":
        return self.lease.tokens

    @property
    def tokens_left(self) -> int:
        return self._end + 1 - len(self.tokens)

    @property
    def is_streaming(self) -> bool:
        return self._length > self._prompt_length

    @property
    def reusable(self) -> int:
        """How many leading tokens may come from the cache: those whose logits nobody wants."""
        return self._unscored.start if self._unscored else len(self.tokens) - 1

    @property
    def _unscored(self) -> range:
        return _NOTHING if self._prompt_scores is None else range(len(self._prompt_scores), self._prompt_length - 1)

    def seat(self, slot: int) -> None:
        """Take `slot`. There is no gap to fill until `begin` says how much the cache had."""
        self.slot, self.drafts, self._arriving = slot, (), True
        self._move(self.needed, self._length)

    def begin(self, cached: dict[str, int]) -> bool:
        """Start after the tokens that each tier supplied. Returns whether this is the first start."""
        self._move(sum(cached.values()), self._length)
        first = self._first_admission is None
        if first:
            self._first_admission = Prefill(
                scheduled_at=time.monotonic(), cached_tokens=self.planned, cached_by_tier=cached
            )
        return first

    def propose(self, drafts: list[int], longest: int) -> None:
        """Have the next step verify `drafts`. No step may be in flight, now or beside that one."""
        drafts = list(takewhile(lambda token: token not in self._stop_tokens, drafts))
        self.drafts = tuple(self.guide.allowed_prefix(drafts) if self.guide else drafts)
        self._draft_stats = self._draft_stats or DraftStats(accepted_per_position=[0] * longest)

    def advance(self, length: int, cache: KVCache) -> Work:
        """Plan the next `length` tokens, and drafts after them."""
        sampling, start, drafts = self.request.sampling, self.planned, self.drafts
        arrival, scored = None, _NOTHING
        if self._arriving:
            arrival = Arrival(
                self.tokens[:], self._prompt_length, sampling, self._seed, self._stop_tokens, self._watermark
            )
            self._arriving = False
        if self._prompt_scores is not None:
            scored = range(max(start, self._unscored.start), min(start + length, self._unscored.stop))
        samples = 1 if length == self.gap else 0
        if drafts:
            length, samples, self.drafts = length + len(drafts), samples + len(drafts), ()
        if self.guide and samples:
            self._is_held = self.guide.ahead is not None
        self._move(end := start + length, self._length + samples)
        self.steps_in_flight += 1
        if (last_page := (end - 1) // cache.page_size) != self._last_page or arrival or self.lease.moved:
            self._tables, self._last_page, self.lease.moved = cache.tables(self.lease, end), last_page, False
        work = Work(
            self.slot,
            start,
            length,
            self._tables,
            samples,
            sampling.logprobs,
            scored,
            sampling.prompt_logprobs,
            arrival,
            self.guide if samples else None,
            drafts,
            sampling.return_sampling_mask,
        )
        if cache.is_bounded:
            cache.complete_work(self.lease, work)
        return work

    def absorb(self, work: Work, outcome: Outcome) -> Output | None:
        """Take in a step's result, and say what the client should hear of it."""
        tokens, lease, request = outcome.tokens, self.lease, self.request
        if work.drafts and self._draft_stats:
            self._draft_stats.count(len(work.drafts), len(tokens) - 1)
            rejected = work.samples - len(tokens)  # their rows are simply written over
            self._move(self.planned - rejected, self._length - rejected)
        if self._prompt_scores is not None:
            self._prompt_scores += outcome.prompt_logprobs
        if not tokens:
            return None

        before = len(lease.tokens)
        left = self._limit - before
        kept = tokens if len(tokens) <= left else tokens[:left]
        output = Output(request.id, self.index, kept)
        for token in kept:
            lease.append(token)
            if token in self._stop_tokens:
                output.token_ids = kept = kept[: len(lease.tokens) - before]
                output.finish_reason = "stop"
                break
            if self.guide and not self.guide.accept(token):
                return self.failure("the grammar refused a token that it had allowed")
        if lease.drafted >= before:
            lease.drafted = min(lease.drafted, len(lease.tokens) - 1)

        if before == self._prompt_length and self._first_admission:
            output.prefill = replace(self._first_admission, logprobs=self._prompt_scores)
        if request.sampling.logprobs is not None:
            output.logprobs = outcome.logprobs[: len(kept)]
        if outcome.sampling_masks:
            output.sampling_masks = outcome.sampling_masks[: len(kept)]
        if output.finish_reason or len(kept) == left:
            output.finish_reason = output.finish_reason or "length"
            output.speculation = self._draft_stats
        return output

    def successor(self) -> "Sequence":
        """The same choice, as if preempted, for when its steps in flight are void."""
        again, lease = copy(self), self.lease
        again.lease = Lease(lease.tokens[:], lease.salt, lease.priority)
        again.slot, again.steps_in_flight = -1, 0
        again._move(0, len(lease.tokens))
        return again

    def hold(self) -> None:
        self._is_held, self.gap = True, 0

    def resume_if_masked(self) -> None:
        if self._is_held and not self.steps_in_flight and self.guide:
            self._is_held = self.guide.ahead is not None and not self.guide.ahead.done()
            self._move(self.planned, self._length)

    def failure(self, message: str) -> Output:
        fault = self.guide.fault if self.guide else None
        return Output(
            self.request.id, self.index, [], finish_reason="error", error=fault or message, by_constraint=bool(fault)
        )

    def _move(self, planned: int, length: int) -> None:
        self.planned, self._length = planned, length
        self.needed = length if length < self._end else self._end
        self.gap = 0 if self._is_held else self.needed - planned
