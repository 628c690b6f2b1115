"""Decides what each step computes. Plain integers: no tensor comes near it.

A sequence has tokens that it needs and tokens that are planned, and each step spends one budget on the gaps. Plans
run ahead of results, so two rules guard memory: a sequence's slot and pages are released only when no step in
flight has it, and preemption waits until no step is in flight at all.
"""

from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass
from operator import attrgetter

from spillgate.engine.api import Output
from spillgate.engine.kv.cache import Admission, KVCache
from spillgate.engine.plan import Outcome, Plan
from spillgate.engine.sequence import Sequence

_rank = attrgetter("rank")


@dataclass(frozen=True)
class StepLimits:
    sequences: int
    tokens: int  # at least `sequences`, so that every stream advances at every step
    prefill_beside_streams: int  # prompt tokens that a step may take on while clients wait for its tokens
    samples: int  # rows that may yield a token: one for each sequence, and the rest for drafts


class Scheduler:
    def __init__(self, cache: KVCache, limits: StepLimits) -> None:
        self.waiting: list[Sequence] = []  # both lists are most urgent first
        self.running: list[Sequence] = []
        self.preemptions = self.prefix_query_tokens = self.prefix_hit_tokens = 0
        self.cache = cache
        self._limits = limits
        self._free_slots = list(reversed(range(limits.sequences)))
        self._loading: list[Sequence] = []  # running, but with no gap until their pages have come
        self._in_flight: deque[tuple[list[Sequence], Plan]] = deque()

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
        if not (self._grow() and self._admit()):
            return []
        chosen = [sequence for sequence in self.running if sequence.gap == 1]
        prefilling = [sequence for sequence in self.running if sequence.gap > 1]
        prefill_budget = self._prefill_budget()
        plan, spare = [], self.draft_rows()
        for sequence in chosen:
            plan.append(sequence.advance(1, self.cache, most_drafts=spare))
            spare -= len(plan[-1].drafts)
        budget = min(self._limits.tokens - sum(work.length for work in plan), prefill_budget)
        for sequence in prefilling:
            if budget:
                chosen.append(sequence)
                plan.append(sequence.advance(min(sequence.gap, budget), self.cache))
                budget -= plan[-1].length
        if plan:
            self._in_flight.append((chosen, plan))
        return plan

    def complete(self, outcomes: list[Outcome]) -> list[Output]:
        """Take in the result of the oldest step in flight."""
        outputs = []
        for sequence, work, outcome in zip(*self._in_flight.popleft(), outcomes, strict=True):
            if not sequence.done:
                output = sequence.failure(outcome.error) if outcome.error else sequence.absorb(work, outcome)
                if not outcome.error:
                    self.cache.publish(sequence.lease, min(work.start + work.length, len(sequence.tokens) - 1))
                if output:
                    outputs.append(output)
                    if output.finish_reason:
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
        return self.cache.grow(sequence.lease, len(sequence.tokens) + drafts, headroom=len(self.running) - 1)

    def upcoming_tokens(self) -> int:
        """About how many tokens the next step has without drafts."""
        gaps = [sequence.gap for sequence in self.running]
        return gaps.count(1) + min(sum(gap for gap in gaps if gap > 1), self._prefill_budget())

    def _prefill_budget(self) -> int:
        streams = any(sequence.is_streaming and sequence.gap == 1 for sequence in self.running)
        return self._limits.prefill_beside_streams if streams else self._limits.tokens

    def _grow(self) -> bool:
        """Give running sequences the pages that they need next. False if that must wait for what is in flight."""
        for sequence in self.running:  # victims leave from the far end, so the walk stays valid
            while sequence.slot >= 0 and not self.cache.grow(sequence.lease, sequence.needed):
                if not self._preempt_last():
                    return False
        return True

    def _admit(self) -> bool:
        """Seat as many waiting sequences as this step has tokens for. False as in `_grow`."""
        if not self.waiting:
            return True
        budget = self._prefill_budget()
        prefilling = [sequence for sequence in self.running if sequence.gap > 1]
        at, awaiting = 0, None
        while at < len(self.waiting):
            sequence = self.waiting[at]
            if sequence.request is awaiting:  # its other choices want the same pages
                at += 1
                continue
            if sum(other.gap for other in prefilling if other.rank < sequence.rank) >= budget:
                break
            admission = self._seat(sequence)
            if admission is Admission.GRANTED:
                prefilling.append(self.waiting.pop(at))
            elif admission is Admission.PAGES_COMING:
                awaiting = sequence.request
            elif not self._preempting_helps(sequence):
                break  # nobody overtakes, or a long prompt could wait for ever
            elif not self._preempt_last():
                return False
        return True

    def _preempting_helps(self, sequence: Sequence) -> bool:
        """Whether it would fit if all that are less urgent left."""
        priority = sequence.request.priority
        if not self.running or self.running[-1].request.priority <= priority:
            return False
        staying = [other.lease for other in self.running if other.request.priority <= priority]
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
        victim = self.running.pop()
        self._unseat(victim)
        self.add(victim)
        self.preemptions += 1
        return True

    def _unseat(self, sequence: Sequence) -> None:
        if sequence in self._loading:
            self._loading.remove(sequence)
        self.cache.release(sequence.lease)
        self._free_slots.append(sequence.slot)
        sequence.slot = -1


def _remove(ranked: list[Sequence], sequence: Sequence) -> None:
    del ranked[bisect_left(ranked, sequence.rank, key=_rank)]
