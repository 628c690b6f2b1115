"""Decides what each step computes. Plain integers: no tensor comes near it.

Each step spends one budget on the tokens that sequences still need. Scheduling runs a step ahead of results, so two
rules guard memory: a sequence's slot and pages are released only when no step in flight has it, and preemption waits
until no step is in flight at all.
"""

from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, Protocol

from spillgate.engine.api import Output
from spillgate.engine.batch import ScheduledBatch, SeqResult
from spillgate.engine.kv.manager import Admission, KVCacheManager
from spillgate.engine.scheduler.sequence import Sequence

_sort_key = attrgetter("sort_key")


@dataclass(frozen=True)
class StepLimits:
    sequences: int
    tokens: int  # at least `sequences`, so that every stream advances at every step
    samples: int  # rows that may yield a token: one for each sequence, and the rest for drafts


class DecodeLoad(NamedTuple):
    """The part of a step that is not prompts."""

    rows: int  # one each, and their drafts
    context: int  # the tokens that they attend to, summed


class Pacer(Protocol):
    """Says how much of the prompts a step may take on while clients wait for its tokens."""

    def budget(self, decodes: DecodeLoad, prompts: list[range]) -> int:
        """A token count, at least 1. It is spent on the positions of `prompts` in order, and then on new prompts."""

    def observe(self, decodes: DecodeLoad, chunks: list[range], seconds: float) -> None:
        """Hear how long a step took that computed these positions of prompts."""


class _InFlight(NamedTuple):
    sequences: list[Sequence]
    batch: ScheduledBatch
    load: tuple[DecodeLoad, list[range]]


class _Needs:
    """The running sequences by what they need. A large batch outgrows the caches, so it is looked through only once."""

    def __init__(self, running: list[Sequence]) -> None:
        self.decoding: list[Sequence] = []  # they lack one token's KV
        self.prefilling: list[Sequence] = []  # they lack more
        self.drafting: list[Sequence] = []
        self.growing: list[Sequence] = []  # they lack pages
        self._context = 0
        self.add(running)

    def add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if sequence.num_remaining == 1:
                self.decoding.append(sequence)
                self._context += sequence.num_computed
                if sequence.drafts:
                    self.drafting.append(sequence)
            elif sequence.num_remaining > 1:
                insort(self.prefilling, sequence, key=_sort_key)
            if sequence.num_needed > sequence.seq_pages.token_room:
                self.growing.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._context -= sequence.num_computed if sequence.num_remaining == 1 else 0
        for each in self.decoding, self.prefilling, self.drafting:
            if sequence in each:
                each.remove(sequence)

    def decode_load(self, drafts: int = 0) -> DecodeLoad:
        return DecodeLoad(len(self.decoding) + drafts, self._context)


class Scheduler:
    def __init__(self, cache: KVCacheManager, limits: StepLimits, pacer: Pacer) -> None:
        self.waiting: list[Sequence] = []  # both lists are most urgent first
        self.running: list[Sequence] = []
        self.preemptions = self.prefix_query_tokens = self.prefix_hit_tokens = 0
        self.cache = cache
        self._limits, self._pacer = limits, pacer
        self._free_slots = list(reversed(range(limits.sequences)))
        self._loading: list[Sequence] = []  # running, but with nothing to compute until their pages have come
        self._in_flight: deque[_InFlight] = deque()
        self._ended = DecodeLoad(0, 0), list[range]()  # the load of the last step that did

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_sort_key)

    def finish(self, sequence: Sequence) -> None:
        """Drop a sequence, at its end or before."""
        sequence.done = True
        _remove(self.waiting if sequence.slot < 0 else self.running, sequence)
        if sequence.slot >= 0 and not sequence.steps_in_flight:
            self._free_slot(sequence)

    def schedule(self) -> ScheduledBatch:
        """The next step. It is empty if there is nothing to do until a step or a copy ends."""
        self.cache.tiers.poll()
        self._loading = [sequence for sequence in self._loading if not self._begin(sequence)]
        for sequence in [sequence for sequence in self._loading if sequence.seq_pages.lost]:
            self.requeue(sequence)
        needs = _Needs(self.running)
        if self.cache.is_saving() or not (self._grow(needs) and self._admit(needs)):
            return []
        chosen, prefilling, spare = needs.decoding, needs.prefilling, self.draft_rows()
        for sequence in needs.drafting:
            sequence.drafts = sequence.drafts[:spare]
            spare -= len(sequence.drafts)
        decodes, chunks = needs.decode_load(drafts=self.draft_rows() - spare), []
        budget = self._prefill_budget(decodes, prefilling) if prefilling else 0
        batch = [sequence.schedule(1, self.cache) for sequence in chosen]
        room = self._limits.tokens - decodes.rows
        for sequence in prefilling:
            if budget > 0 and (length := sequence.chunk(budget, room)):
                chosen.append(sequence)
                chunks.append(range(sequence.num_computed, sequence.num_computed + length))
                batch.append(sequence.schedule(length, self.cache))
                budget, room = budget - length, room - length
        if batch:
            self._in_flight.append(_InFlight(chosen, batch, (decodes, chunks)))
        return batch

    def update(self, results: list[SeqResult]) -> list[Output]:
        """Take in the result of the oldest step in flight."""
        sequences, batch, self._ended = self._in_flight.popleft()
        outputs, page_size = [], self.cache.page_size
        for sequence, scheduled, result in zip(sequences, batch, results, strict=True):
            if not sequence.done:
                output = sequence.failure(result.error) if result.error else sequence.append_result(scheduled, result)
                ends = output is not None and output.finish_reason is not None
                if (
                    ends or scheduled.drafts or scheduled.start % page_size + scheduled.length >= page_size
                ) and not result.error:
                    self.cache.cache_pages(
                        sequence.seq_pages, min(scheduled.start + scheduled.length, len(sequence.tokens) - 1)
                    )
                if output is not None:
                    outputs.append(output)
                if ends:
                    self.finish(sequence)
            sequence.steps_in_flight -= 1
            if sequence.done and not sequence.steps_in_flight:
                self._free_slot(sequence)
        return outputs

    def observe(self, seconds: float) -> None:
        """Hear how long that step took. This is apart, as it can wait until the next one is launched."""
        self._pacer.observe(*self._ended, seconds)

    def draft_rows(self) -> int:
        """How many drafts a step has room for. Every running sequence keeps a row, so no prompt starves."""
        return self._limits.samples - len(self.running)

    def reserve(self, sequence: Sequence, drafts: int) -> bool:
        """Get pages for drafts, if that leaves one for every other sequence."""
        tokens = len(sequence.tokens) + drafts
        return (
            self.cache.grow(sequence.seq_pages, tokens, headroom=len(self.running) - 1)
            and tokens <= sequence.seq_pages.token_room
        )

    def upcoming_tokens(self) -> int:
        """About how many tokens the next step has without drafts."""
        needs = _Needs(self.running)
        wanted = sum(sequence.num_remaining for sequence in needs.prefilling)
        budget = wanted and self._prefill_budget(needs.decode_load(), needs.prefilling)
        return len(needs.decoding) + min(wanted, budget)

    def _prefill_budget(self, decodes: DecodeLoad, prefilling: list[Sequence]) -> int:
        room = self._limits.tokens - decodes.rows
        if not any(sequence.num_remaining == 1 and sequence.is_decoding for sequence in self.running):
            return room
        return min(
            room, self._pacer.budget(decodes, [range(each.num_computed, each.num_needed) for each in prefilling])
        )

    def _grow(self, needs: _Needs) -> bool:
        """Give running sequences the pages that they need next. False if that must wait for what is in flight."""
        for sequence in needs.growing:
            seq_pages, needed = sequence.seq_pages, sequence.num_needed
            while needed > seq_pages.token_room and sequence.slot >= 0 and not self.cache.grow(seq_pages, needed):
                if not self._preempt_last(needs):
                    return False
        return True

    def _admit(self, needs: _Needs) -> bool:
        """Admit as many waiting sequences as this step has tokens for. False as in `_grow`."""
        if not self.waiting or not (self._free_slots or self._outranks_last(self.waiting[0])):
            return True
        prefilling = deque(needs.prefilling)
        budget = self._prefill_budget(needs.decode_load(), needs.prefilling)
        ahead = 0  # the remaining tokens of the prompts that are more urgent than the one in hand
        at, awaiting = 0, None
        while at < min(len(self.waiting), self._limits.sequences):  # a whole queue may be waiting for the same pages
            sequence = self.waiting[at]
            if sequence.request is awaiting:  # its other choices want the same pages
                at += 1
                continue
            while prefilling and prefilling[0].sort_key < sequence.sort_key:
                ahead += prefilling.popleft().num_remaining
            if ahead and ahead >= budget:
                break
            admission = self._assign_slot(sequence)
            if admission is Admission.GRANTED:
                ahead += self.waiting.pop(at).num_remaining
                needs.add([sequence])
            elif admission is Admission.PAGES_COMING:
                awaiting = sequence.request
            elif not self._preempting_helps(sequence):
                break  # nobody overtakes, or a long prompt could wait for ever
            elif not self._preempt_last(needs):
                return False
        return True

    def _outranks_last(self, sequence: Sequence) -> bool:
        return bool(self.running) and sequence.request.priority < self.running[-1].request.priority

    def _preempting_helps(self, sequence: Sequence) -> bool:
        """Whether it would fit if all that are less urgent left."""
        if not self._outranks_last(sequence):
            return False
        staying = [other.seq_pages for other in self.running if other.request.priority <= sequence.request.priority]
        return self.cache.fits_beside(sequence.seq_pages, sequence.reusable, staying)

    def _assign_slot(self, sequence: Sequence) -> Admission:
        if not self._free_slots:
            return Admission.NO_ROOM
        # With a page of headroom for each running sequence, letting one in does not at once push another out.
        admission = self.cache.admit(sequence.seq_pages, sequence.reusable, headroom=len(self.running))
        if admission is Admission.GRANTED:
            sequence.assign_slot(self._free_slots.pop())
            insort(self.running, sequence, key=_sort_key)
            if not self._begin(sequence):
                self._loading.append(sequence)
        return admission

    def _begin(self, sequence: Sequence) -> bool:
        cached = self.cache.finish_load(sequence.seq_pages)
        if cached is not None and sequence.begin(cached):
            self.prefix_query_tokens += len(sequence.tokens)
            self.prefix_hit_tokens += sequence.num_computed
        return cached is not None

    def _preempt_last(self, needs: _Needs) -> bool:
        """Send the least urgent sequence back to the queue. It resumes by an ordinary cache hit."""
        if self._in_flight or self.cache.tiers.holding_device_pages:  # either may be about to free pages
            return False
        needs.remove(self.running[-1])
        self.requeue(self.running[-1])
        self.preemptions += 1
        return not self.cache.begin_saving()

    def requeue(self, sequence: Sequence) -> None:
        _remove(self.running, sequence)
        self._free_slot(sequence)
        self.add(sequence)

    def _free_slot(self, sequence: Sequence) -> None:
        if sequence in self._loading:
            self._loading.remove(sequence)
        self.cache.release(sequence.seq_pages)
        self._free_slots.append(sequence.slot)
        sequence.slot = -1


def _remove(ranked: list[Sequence], sequence: Sequence) -> None:
    del ranked[bisect_left(ranked, sequence.sort_key, key=_sort_key)]
