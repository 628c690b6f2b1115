"""One choice of one request: its tokens, how far they are computed, and when it stops."""

import time
from array import array
from dataclasses import replace
from itertools import takewhile

from spillgate.engine.api import Constraint, DraftStats, FinishReason, Output, Prefill, Request, TokenLogprobs
from spillgate.engine.constraints import accepts, allowed_prefix
from spillgate.engine.kv.cache import KVCache
from spillgate.engine.kv.lease import Lease
from spillgate.engine.plan import Arrival, Outcome, Work
from spillgate.engine.watermark.config import Watermark


class Sequence:
    def __init__(
        self,
        request: Request,
        index: int,
        *,
        order: int,
        seed: int,
        lease: Lease,
        eos_tokens: tuple[int, ...],
        constraint: Constraint | None = None,
        watermark: Watermark | None = None,
    ) -> None:
        sampling = request.sampling
        self.request, self.index = request, index
        self.rank = (request.priority, order)  # lower is more urgent
        self.lease = lease
        self.slot = -1
        self.planned = 0  # tokens whose KV is computed, or will be by a step in flight
        self.steps_in_flight = 0
        self.done = False
        self._seed, self._watermark = seed, watermark
        self._constraint = constraint
        self._stop_tokens = frozenset(sampling.stop_token_ids).union(() if sampling.ignore_eos else eos_tokens)
        self._prompt_length = len(request.prompt)
        self._unread = 0  # tokens that steps in flight will have sampled
        self._end = self._prompt_length + max(sampling.max_tokens, 1) - 1  # the last token is never fed back
        self._prompt_scores: list[TokenLogprobs] | None = None if sampling.prompt_logprobs is None or index else []
        self._arriving = False
        self._drafts: list[int] = []  # for the next step
        self._draft_stats: DraftStats | None = None
        self._first_admission: Prefill | None = None

    @property
    def tokens(self) -> "array[int]":
        return self.lease.tokens

    @property
    def needed(self) -> int:
        """How many tokens must have KV before the next one can be sampled."""
        return min(len(self.tokens) + self._unread, self._end)

    @property
    def gap(self) -> int:
        return self.needed - self.planned

    @property
    def tokens_left(self) -> int:
        return self._end + 1 - len(self.tokens)

    @property
    def is_streaming(self) -> bool:
        return len(self.tokens) + self._unread > self._prompt_length

    @property
    def reusable(self) -> int:
        """How many leading tokens may come from the cache: those whose logits nobody wants."""
        return self._unscored.start if self._unscored else len(self.tokens) - 1

    @property
    def _unscored(self) -> range:
        return range(0) if self._prompt_scores is None else range(len(self._prompt_scores), self._prompt_length - 1)

    def seat(self, slot: int) -> None:
        """Take `slot`. There is no gap to fill until `begin` says how much the cache had."""
        self.slot, self.planned, self._arriving = slot, self.needed, True
        self._drafts = []

    def begin(self, cached: dict[str, int]) -> bool:
        """Start after the tokens that each tier supplied. Returns whether this is the first start."""
        self.planned = sum(cached.values())
        first = self._first_admission is None
        if first:
            self._first_admission = Prefill(
                scheduled_at=time.monotonic(), cached_tokens=self.planned, cached_by_tier=cached
            )
        return first

    def propose(self, drafts: list[int], longest: int) -> None:
        """Have the next step verify `drafts`. No step may be in flight, now or beside that one."""
        drafts = list(takewhile(lambda token: token not in self._stop_tokens, drafts))
        self._drafts = allowed_prefix(self._constraint, drafts) if self._constraint else drafts
        self._draft_stats = self._draft_stats or DraftStats(accepted_per_position=[0] * longest)

    def advance(self, length: int, cache: KVCache, most_drafts: int = 0) -> Work:
        """Plan the next `length` tokens, and drafts after them."""
        sampling, start, unscored = self.request.sampling, self.planned, self._unscored
        arrival = None
        if self._arriving:
            arrival = Arrival(
                self.tokens[:], self._prompt_length, sampling, self._seed, self._stop_tokens, self._watermark
            )
            self._arriving = False
        drafts, self._drafts = tuple(self._drafts[:most_drafts]), []
        samples = int(length == self.gap) + len(drafts)
        length += len(drafts)
        self.planned += length
        self._unread += samples
        self.steps_in_flight += 1
        return Work(
            self.slot,
            start,
            length,
            cache.tables(self.lease, start + length),
            samples,
            sampling.logprobs,
            range(max(start, unscored.start), min(start + length, unscored.stop)),
            sampling.prompt_logprobs,
            arrival,
            self._constraint if samples else None,
            drafts,
            sampling.return_sampling_mask,
        )

    def absorb(self, work: Work, outcome: Outcome) -> Output | None:
        """Take in a step's result, and say what the client should hear of it."""
        self._unread -= work.samples
        if work.drafts and self._draft_stats:
            self._draft_stats.count(len(work.drafts), len(outcome.tokens) - 1)
            self.planned -= work.samples - len(outcome.tokens)  # rejected rows are simply written over
        if self._prompt_scores is not None:
            self._prompt_scores += outcome.prompt_logprobs
        if not outcome.tokens:
            return None

        sampling, before = self.request.sampling, len(self.tokens)
        limit = self._prompt_length + sampling.max_tokens
        reason: FinishReason | None = None
        for token in outcome.tokens[: limit - before]:
            self.lease.append(token)
            if token in self._stop_tokens:
                reason = "stop"
                break
            if self._constraint and not accepts(self._constraint, token):
                return self.failure("the grammar refused a token that it had allowed")
        self.lease.drafted = min(self.lease.drafted, len(self.tokens) - 1)
        reason = reason or ("length" if len(self.tokens) == limit else None)
        prefill = None
        if before == self._prompt_length and self._first_admission:
            prefill = replace(self._first_admission, logprobs=self._prompt_scores)
        return Output(
            request_id=self.request.id,
            index=self.index,
            token_ids=self.tokens[before:].tolist(),
            logprobs=None if sampling.logprobs is None else outcome.logprobs[: len(self.tokens) - before],
            sampling_masks=outcome.sampling_masks and outcome.sampling_masks[: len(self.tokens) - before],
            prefill=prefill,
            finish_reason=reason,
            speculation=self._draft_stats if reason else None,
        )

    def failure(self, message: str) -> Output:
        return Output(request_id=self.request.id, index=self.index, token_ids=[], finish_reason="error", error=message)
