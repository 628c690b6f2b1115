"""One choice of one request: its tokens, how far they are computed, and when it stops."""

import time
from array import array
from copy import copy
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from typing import TYPE_CHECKING

from spillgate.engine.api import DraftStats, Output, Prefill, Request, TokenLogprobs
from spillgate.engine.batch import NewSeqData, ScheduledSeq, SeqResult
from spillgate.engine.kv.manager import KVCacheManager
from spillgate.engine.kv.page_table import SeqPages
from spillgate.engine.watermark.config import Watermark

if TYPE_CHECKING:
    from spillgate.engine.constraints import GrammarState
    from spillgate.engine.images import PromptImages


_NOTHING = range(0)


@lru_cache
def _shared_set(*tokens: int) -> frozenset[int]:
    """Most requests stop at the same tokens, and one set for all stays in the core's cache."""
    return frozenset(tokens)


class Sequence:
    """Its methods run for every stream at every step, so they do the rare things only where those are asked for.

    tokens   | cached or computed | in a step in flight |  num_remaining  |
                                           num_computed ^      num_needed ^ then the next token is sampled
    """

    def __init__(
        self,
        request: Request,
        index: int,
        *,
        order: int,
        seed: int,
        seq_pages: SeqPages,
        eos_tokens: tuple[int, ...],
        grammar: "GrammarState | None" = None,
        watermark: Watermark | None = None,
        images: "PromptImages | None" = None,
    ) -> None:
        sampling = request.sampling
        self.request, self.index = request, index
        self.sort_key = (request.priority, order)  # lower is more urgent
        self.seq_pages = seq_pages
        self.slot = -1  # its row in the slot table, where the device keeps its tokens and sampling settings
        self.num_computed = 0  # tokens whose KV is computed, or will be by a step in flight
        self.num_needed = len(request.prompt)  # tokens that must have KV before the next one can be sampled
        self.num_remaining = self.num_needed  # the difference, kept because the scheduler reads it most
        self.drafts: tuple[int, ...] = ()  # for the next step
        self.steps_in_flight = 0
        self.done = False
        self._seed, self._watermark, self.images = seed, watermark, images
        self.grammar = grammar
        self._is_paused = False  # until a slow constraint has made its next mask
        self._stop_tokens = _shared_set(*sampling.stop_token_ids, *(() if sampling.ignore_eos else eos_tokens))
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
        return self.seq_pages.tokens

    @property
    def tokens_left(self) -> int:
        return self._end + 1 - len(self.tokens)

    @property
    def is_decoding(self) -> bool:
        return self._length > self._prompt_length

    @property
    def reusable(self) -> int:
        """How many leading tokens may come from the cache: those whose logits nobody wants."""
        return self._unscored.start if self._unscored else len(self.tokens) - 1

    @property
    def _unscored(self) -> range:
        return _NOTHING if self._prompt_scores is None else range(len(self._prompt_scores), self._prompt_length - 1)

    def assign_slot(self, slot: int) -> None:
        """Take `slot`. Nothing remains to compute until `begin` says how much the cache had."""
        self.slot, self.drafts, self._arriving = slot, (), True
        self._move(self.num_needed, self._length)

    def begin(self, cached: dict[str, int]) -> bool:
        """Start after the tokens that each tier supplied. Returns whether this is the first start."""
        self._move(sum(cached.values()), self._length)
        first = self._first_admission is None
        if first:
            self._first_admission = Prefill(
                scheduled_at=time.monotonic(), cached_tokens=self.num_computed, cached_by_tier=cached
            )
        return first

    def propose(self, drafts: list[int], longest: int) -> None:
        """Have the next step verify `drafts`. No step may be in flight, now or beside that one."""
        drafts = list(takewhile(lambda token: token not in self._stop_tokens, drafts))
        self.drafts = tuple(self.grammar.allowed_prefix(drafts) if self.grammar else drafts)
        self._draft_stats = self._draft_stats or DraftStats(accepted_per_position=[0] * longest)

    def chunk(self, budget: int, room: int) -> int:
        """How much of its prompt to compute. What cannot be cut may pass the budget, but not the step's `room`."""
        room = min(self.num_remaining, room, self.seq_pages.token_room - self.num_computed)
        length = min(budget, room)
        return self.images.chunk(self.num_computed, length, room) if self.images else length

    def schedule(self, length: int, cache: KVCacheManager) -> ScheduledSeq:
        """Schedule the next `length` tokens, and drafts after them."""
        sampling, start, drafts = self.request.sampling, self.num_computed, self.drafts
        new, scored = None, _NOTHING
        if self._arriving:
            new = NewSeqData(
                self.tokens[:], self._prompt_length, sampling, self._seed, self._stop_tokens, self._watermark
            )
            self._arriving = False
        if self._prompt_scores is not None:
            scored = range(max(start, self._unscored.start), min(start + length, self._unscored.stop))
        samples = 1 if length == self.num_remaining else 0
        if drafts:
            length, samples, self.drafts = length + len(drafts), samples + len(drafts), ()
        if self.grammar and samples:
            self._is_paused = self.grammar.ahead is not None
        self._move(end := start + length, self._length + samples)
        self.steps_in_flight += 1
        if (last_page := (end - 1) // cache.page_size) != self._last_page or new or self.seq_pages.moved:
            self._tables, self._last_page, self.seq_pages.moved = (
                cache.page_lists(self.seq_pages, end),
                last_page,
                False,
            )
        scheduled = ScheduledSeq(
            self.slot,
            start,
            length,
            self._tables,
            samples,
            sampling.logprobs,
            scored,
            sampling.prompt_logprobs,
            new,
            self.grammar if samples else None,
            drafts,
            sampling.return_sampling_mask,
        )
        if self.seq_pages.is_long or self.images:
            scheduled.is_long, scheduled.images = self.seq_pages.is_long, self.images
        if self.seq_pages.adapter:
            scheduled.adapter = self.seq_pages.adapter.pages
        if cache.is_bounded:
            cache.describe_step(self.seq_pages, scheduled)
        return scheduled

    def append_result(self, scheduled: ScheduledSeq, result: SeqResult) -> Output | None:
        """Take in a step's result, and say what the client should hear of it."""
        tokens, seq_pages, request = result.tokens, self.seq_pages, self.request
        if scheduled.drafts and self._draft_stats:
            self._draft_stats.count(len(scheduled.drafts), len(tokens) - 1)
            rejected = scheduled.samples - len(tokens)  # their rows are simply written over
            self._move(self.num_computed - rejected, self._length - rejected)
        if self._prompt_scores is not None:
            self._prompt_scores += result.prompt_logprobs
        if not tokens:
            return None

        before = len(seq_pages.tokens)
        left = self._limit - before
        kept = tokens if len(tokens) <= left else tokens[:left]
        output = Output(request.id, self.index, kept)
        for token in kept:
            seq_pages.append(token)
            if token in self._stop_tokens:
                output.token_ids = kept = kept[: len(seq_pages.tokens) - before]
                output.finish_reason = "stop"
                break
            if self.grammar and not self.grammar.accept(token):
                return self.failure("the grammar refused a token that it had allowed")
        if seq_pages.num_draft_kv >= before:
            seq_pages.num_draft_kv = min(seq_pages.num_draft_kv, len(seq_pages.tokens) - 1)

        if before == self._prompt_length and self._first_admission:
            output.prefill = replace(self._first_admission, logprobs=self._prompt_scores)
            output.pooled = result.pooled
        if request.sampling.logprobs is not None:
            output.logprobs = result.logprobs[: len(kept)]
        if result.sampling_masks:
            output.sampling_masks = result.sampling_masks[: len(kept)]
        if output.finish_reason or len(kept) == left:
            output.finish_reason = output.finish_reason or "length"
            output.speculation = self._draft_stats
        return output

    def successor(self) -> "Sequence":
        """The same choice, as if preempted, for when its steps in flight are void."""
        again, seq_pages = copy(self), self.seq_pages
        again.seq_pages = SeqPages(
            seq_pages.tokens[:], seq_pages.salt, seq_pages.priority, seq_pages.extra_keys, seq_pages.is_long
        )
        again.slot, again.steps_in_flight, again.seq_pages.adapter = -1, 0, seq_pages.adapter
        again._move(0, len(seq_pages.tokens))
        return again

    def end_at(self, length: int) -> None:
        """Have at most so many tokens, if that is fewer than were asked for. It must not have run."""
        self._limit = min(self._limit, length)
        self.hold_at(None)

    def hold_at(self, length: int | None) -> None:
        """Compute at most so many tokens, and then wait. It must not be running."""
        end = max(self._prompt_length, self._limit - 1)
        self._end = min(end, length or end)
        self._move(0, self._length)

    def pause(self) -> None:
        self._is_paused, self.num_remaining = True, 0

    def resume_if_masked(self) -> None:
        if self._is_paused and not self.steps_in_flight and self.grammar:
            self._is_paused = self.grammar.ahead is not None and not self.grammar.ahead.done()
            self._move(self.num_computed, self._length)

    def failure(self, message: str) -> Output:
        fault = self.grammar.fault if self.grammar else None
        return Output(
            self.request.id, self.index, [], finish_reason="error", error=fault or message, by_constraint=bool(fault)
        )

    def _move(self, num_computed: int, length: int) -> None:
        self.num_computed, self._length = num_computed, length
        self.num_needed = length if length < self._end else self._end
        self.num_remaining = 0 if self._is_paused else self.num_needed - num_computed
