"""Decides what each step computes. Plain integers: no tensor comes near it.

A sequence has tokens that it needs and tokens that are planned, and each step spends one budget on the gaps. Plans
run ahead of results, so two rules guard memory: a sequence's slot and pages are released only when no step in
flight has it, and preemption waits until no step is in flight at all.
"""

from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, Protocol

from spillgate.engine.api import Output
from spillgate.engine.kv.cache import Admission, KVCache
from spillgate.engine.plan import Outcome, Plan
from spillgate.engine.sequence import Sequence

_rank = attrgetter("rank")


@dataclass(frozen=True)
class StepLimits:
    sequences: int
    tokens: int  # at least `sequences`, so that every stream advances at every step
    samples: int  # rows that may yield a token: one for each sequence, and the rest for drafts


class Streams(NamedTuple):
    """The part of a step that is not prompts."""

    rows: int  # one each, and their drafts
    context: int  # the tokens that they attend to, summed


class Pacer(Protocol):
    """Says how much of the prompts a step may take on while clients wait for its tokens."""

    def budget(self, streams: Streams, prompts: list[range]) -> int:
        """A token count, at least 1. It is spent on the positions of `prompts` in order, and then on new prompts."""

    def observe(self, streams: Streams, chunks: list[range], seconds: float) -> None:
        """Hear how long a step took that computed these positions of prompts."""


class _Step(NamedTuple):
    sequences: list[Sequence]
    plan: Plan
    streams: Streams
    chunks: list[range]


class Scheduler:
    def __init__(self, cache: KVCache, limits: StepLimits, pacer: Pacer) -> None:
        self.waiting: list[Sequence] = []  # both lists are most urgent first
        self.running: list[Sequence] = []
        self.preemptions = self.prefix_query_tokens = self.prefix_hit_tokens = 0
        self.cache = cache
        self._limits, self._pacer = limits, pacer
        self._free_slots = list(reversed(range(limits.sequences)))
        self._loading: list[Sequence] = []  # running, but with no gap until their pages have come
        self._in_flight: deque[_Step] = deque()

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_rank)

    def finish(self, sequence: Sequence) -> None:
        """Drop a sequence, at its end or before."""
        sequence.done = True
        _remove(self.waiting if sequence.slot < 0 else self.running, sequence)
        if sequence.slot >= 0 and not sequence.steps_in_flight:
            self._unseat(sequence)

    def plan(self) -> Plan:
        """The next step. It is empty if there is nothing to do until a step or a copy ends."""
        self.cache.tiers.poll()
        self._loading = [sequence for sequence in self._loading if not self._begin(sequence)]
        for sequence in [sequence for sequence in self._loading if sequence.lease.lost]:
            self._requeue(sequence)
        if self.cache.is_saving() or not (self._grow() and self._admit()):
            return []
        chosen, prefilling = self._split()
        spare = self.draft_rows()
        for sequence in chosen:
            if sequence.drafts:
                sequence.drafts = sequence.drafts[:spare]
                spare -= len(sequence.drafts)
        streams, chunks = _streams(chosen, drafts=self.draft_rows() - spare), []
        budget = self._prefill_budget(streams, prefilling) if prefilling else 0
        plan = [sequence.advance(1, self.cache) for sequence in chosen]
        for sequence in prefilling:
            if length := min(sequence.gap, budget, sequence.lease.room - sequence.planned):
                chosen.append(sequence)
                chunks.append(range(sequence.planned, sequence.planned + length))
                plan.append(sequence.advance(length, self.cache))
                budget -= length
        if plan:
            self._in_flight.append(_Step(chosen, plan, streams, chunks))
        return plan

    def complete(self, outcomes: list[Outcome], seconds: float) -> list[Output]:
        """Take in the result of the oldest step in flight, and how long it took."""
        sequences, plan, streams, chunks = self._in_flight.popleft()
        self._pacer.observe(streams, chunks, seconds)
        outputs, page_size = [], self.cache.page_size
        for sequence, work, outcome in zip(sequences, plan, outcomes, strict=True):
            if not sequence.done:
                output = sequence.failure(outcome.error) if outcome.error else sequence.absorb(work, outcome)
                ends = output is not None and output.finish_reason is not None
                if (ends or work.drafts or work.start % page_size + work.length >= page_size) and not outcome.error:
                    self.cache.publish(sequence.lease, min(work.start + work.length, len(sequence.tokens) - 1))
                if output is not None:
                    outputs.append(output)
                if ends:
                    self.finish(sequence)
            sequence.steps_in_flight -= 1
            if sequence.done and not sequence.steps_in_flight:
                self._unseat(sequence)
        return outputs

    def draft_rows(self) -> int:
        """How many drafts a step has room for. Every running sequence keeps a row, so no prompt starves."""
        return self._limits.samples - len(self.running)

    def reserve(self, sequence: Sequence, drafts: int) -> bool:
        """Get pages for drafts, if that leaves one for every other sequence."""
        tokens = len(sequence.tokens) + drafts
        return self.cache.grow(sequence.lease, tokens, headroom=len(self.running) - 1) and tokens <= sequence.lease.room

    def upcoming_tokens(self) -> int:
        """About how many tokens the next step has without drafts."""
        decoding, prefilling = self._split()
        wanted = sum(sequence.gap for sequence in prefilling)
        return len(decoding) + (wanted and min(wanted, self._prefill_budget(_streams(decoding), prefilling)))

    def _split(self) -> tuple[list[Sequence], list[Sequence]]:
        """The running sequences that lack one token's KV, and those that lack more."""
        decoding, prefilling = [], []
        for sequence in self.running:
            if sequence.gap == 1:
                decoding.append(sequence)
            elif sequence.gap > 1:
                prefilling.append(sequence)
        return decoding, prefilling

    def _prefill_budget(self, streams: Streams, prefilling: list[Sequence]) -> int:
        room = self._limits.tokens - streams.rows
        if not any(sequence.gap == 1 and sequence.is_streaming for sequence in self.running):
            return room
        return min(room, self._pacer.budget(streams, [range(each.planned, each.needed) for each in prefilling]))

    def _grow(self) -> bool:
        """Give running sequences the pages that they need next. False if that must wait for what is in flight."""
        for sequence in self.running:  # victims leave from the far end, so the walk stays valid
            lease, needed = sequence.lease, sequence.needed
            while needed > lease.room and sequence.slot >= 0 and not self.cache.grow(lease, needed):
                if not self._preempt_last():
                    return False
        return True

    def _admit(self) -> bool:
        """Seat as many waiting sequences as this step has tokens for. False as in `_grow`."""
        if not self.waiting or not (self._free_slots or self._outranks_last(self.waiting[0])):
            return True
        decoding, prefilling = self._split()
        budget = self._prefill_budget(_streams(decoding), prefilling)
        ahead = 0  # the gaps of the prompts that are more urgent than the one in hand
        at, awaiting = 0, None
        while at < min(len(self.waiting), self._limits.sequences):  # a whole queue may be waiting for the same pages
            sequence = self.waiting[at]
            if sequence.request is awaiting:  # its other choices want the same pages
                at += 1
                continue
            while prefilling and prefilling[0].rank < sequence.rank:
                ahead += prefilling.pop(0).gap
            if ahead and ahead >= budget:
                break
            admission = self._seat(sequence)
            if admission is Admission.GRANTED:
                ahead += self.waiting.pop(at).gap
            elif admission is Admission.PAGES_COMING:
                awaiting = sequence.request
            elif not self._preempting_helps(sequence):
                break  # nobody overtakes, or a long prompt could wait for ever
            elif not self._preempt_last():
                return False
        return True

    def _outranks_last(self, sequence: Sequence) -> bool:
        return bool(self.running) and sequence.request.priority < self.running[-1].request.priority

    def _preempting_helps(self, sequence: Sequence) -> bool:
        """Whether it would fit if all that are less urgent left."""
        if not self._outranks_last(sequence):
            return False
        staying = [other.lease for other in self.running if other.request.priority <= sequence.request.priority]
        return self.cache.fits_beside(sequence.lease, sequence.reusable, staying)

    def _seat(self, sequence: Sequence) -> Admission:
        if not self._free_slots:
            return Admission.NO_ROOM
        # With a page of headroom for each runner, letting one in does not at once push another out.
        admission = self.cache.admit(sequence.lease, sequence.reusable, headroom=len(self.running))
        if admission is Admission.GRANTED:
            sequence.seat(self._free_slots.pop())
            insort(self.running, sequence, key=_rank)
            if not self._begin(sequence):
                self._loading.append(sequence)
        return admission

    def _begin(self, sequence: Sequence) -> bool:
        cached = self.cache.settle(sequence.lease)
        if cached is not None and sequence.begin(cached):
            self.prefix_query_tokens += len(sequence.tokens)
            self.prefix_hit_tokens += sequence.planned
        return cached is not None

    def _preempt_last(self) -> bool:
        """Send the least urgent sequence back to the queue. It resumes by an ordinary cache hit."""
        if self._in_flight or self.cache.tiers.holding_device_pages:  # either may be about to free pages
            return False
        self._requeue(self.running[-1])
        self.preemptions += 1
        return not self.cache.begin_saving()

    def _requeue(self, sequence: Sequence) -> None:
        _remove(self.running, sequence)
        self._unseat(sequence)
        self.add(sequence)

    def _unseat(self, sequence: Sequence) -> None:
        if sequence in self._loading:
            self._loading.remove(sequence)
        self.cache.release(sequence.lease)
        self._free_slots.append(sequence.slot)
        sequence.slot = -1


def _streams(decoding: list[Sequence], drafts: int = 0) -> Streams:
    return Streams(len(decoding) + drafts, sum([sequence.planned for sequence in decoding]))


def _remove(ranked: list[Sequence], sequence: Sequence) -> None:
    del ranked[bisect_left(ranked, sequence.rank, key=_rank)]
