"""Between two steps: learns from the last drafts, decides on the next, and hands them to their sequences."""

import logging
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from spillgate.engine.api import DraftStats
from spillgate.engine.runner.runner import Collected
from spillgate.engine.scheduler.scheduler import Scheduler
from spillgate.engine.scheduler.sequence import Sequence
from spillgate.engine.speculation.estimates import Acceptance, Bias, DraftingTime, Load, StepTime, choose_lengths
from spillgate.engine.speculation.proposer import Job, Offer, Proposer

logger = logging.getLogger(__name__)

_MOST_PATIENCE = 8  # rounds
_FIRST_DECODES = 2  # steps that are timed before any draft, as prompts say little of what few rows cost
_HORIZON = 256  # tokens; a reply may well end long before its limit
_VERDICT_AFTER = 64  # drafts, after which a drafter that is nearly never right is reported


@dataclass
class _Stream:
    bias: Bias = field(default_factory=Bias)
    # The last guess at the tokens from `position` on, drafted or not: the text that follows tells how good it was.
    position: int = 0
    guess: list[tuple[int, int]] = field(default_factory=list)  # token, kind


class Speculator:
    def __init__(self, proposer: Proposer, scheduler: Scheduler, *, adaptive: bool, drafter_share: float) -> None:
        """`drafter_share` is a first guess at a pass's time, as a share of a step's."""
        self.stats = DraftStats(accepted_per_position=[0] * proposer.longest)
        self._proposer, self._scheduler, self._adaptive = proposer, scheduler, adaptive
        self._streams: WeakKeyDictionary[Sequence, _Stream] = WeakKeyDictionary()
        self._acceptance = Acceptance(proposer.prior)
        self._step_time, self._drafting_time = StepTime(), DraftingTime(drafter_share)
        self._jobs: list[Job] = []
        self._round_seconds = 0.0  # what the target would take for the last round's work
        self._timed_decodes = 0
        self._patience = 1.0
        self._judged = not proposer.passes(1)  # text may well have nothing to quote

    @property
    def needs_results(self) -> bool:
        """Whether the next step is to be scheduled only when those in flight have ended.

        Drafts follow from a step's tokens, and where a sequence goes on depends on how many were accepted. So steps
        wait while drafts are wanted. After that, each accepted token pays for one more wait, as a quotation that broke
        off often resumes.
        """
        return self._patience > 0

    @property
    def is_drafting(self) -> bool:
        """Whether the device is."""
        return bool(self._jobs and self._proposer.passes(1))

    def after_step(self, step: Collected, *, last_in_flight: bool) -> None:
        """Begin drafting for the step's sequences. With another step in flight, only notice if that would pay."""
        if self._round_seconds:
            self._drafting_time.observe(self._round_seconds, step.idle_seconds)
            self._round_seconds = 0
        rows, row, accepted = {}, 0, 0
        for seq, result in zip(step.scheduled, step.seq_results, strict=True):
            row += seq.length
            if result.tokens:
                rows[seq.slot] = row - seq.samples + len(result.tokens) - 1
                accepted += len(result.tokens) - 1

        sequences = [sequence for sequence in self._scheduler.running if sequence.slot in rows]
        offers = list(map(self._offer, sequences))
        wanted = zip(sequences, self._lengths(sequences, offers), offers, strict=True)
        jobs = [Job(sequence, length, offer, rows[sequence.slot]) for sequence, length, offer in wanted if length]
        if rows:
            self._patience = min(self._patience + accepted / len(rows) - 1, _MOST_PATIENCE)
        # With nobody left, the next request is waited for: it may quote from its first token.
        self._patience = max(self._patience, bool(jobs or not self._scheduler.running))
        if sequences and not jobs:
            self._drafting_time.fade()
        if last_in_flight:
            self._start([job for job in jobs if self._scheduler.reserve(job.sequence, job.length)])

    def before_step(self) -> None:
        """Wait for the drafts. No page may be handed out until they are done, as an aborted sequence's are in use."""
        jobs, self._jobs = self._jobs, []
        for job, tokens in zip(jobs, self._proposer.finish() if jobs else (), strict=True):
            if job.sequence.done:
                self._round_seconds = 0  # after an abort, the engine may have stood idle since
                continue
            job.sequence.propose(tokens, self._proposer.longest)
            if job.offer.known is None:
                self._streams[job.sequence].guess = list(zip(tokens, job.offer.kinds, strict=False))

    def observe(self, step: Collected) -> None:
        """Learn what can wait until the device is busy again."""
        self._step_time.observe(load := Load.of(step.scheduled), step.seconds)
        self._timed_decodes += 2 * load.samples >= load.rows
        self._acceptance.fade()
        for seq, result in zip(step.scheduled, step.seq_results, strict=True):
            if seq.drafts and not result.error:
                self.stats.count(len(seq.drafts), len(result.tokens) - 1)
        self._judge()

    def _start(self, jobs: list[Job]) -> None:
        self._jobs = jobs
        if jobs:
            backlog = self._proposer.start(jobs)
            context = sum(len(job.sequence.tokens) for job in jobs) / len(jobs)
            passes = self._passes_seconds(len(jobs), context, max(job.length for job in jobs))
            self._round_seconds = passes + self._backlog_seconds(backlog)

    def _offer(self, sequence: Sequence) -> Offer:
        stream = self._streams.get(sequence) or self._streams.setdefault(sequence, _Stream())
        stream.bias.fade()
        for (token, kind), actual in zip(stream.guess, sequence.tokens[stream.position :], strict=False):
            self._acceptance.observe(kind, stream.bias, token == actual)
            if token != actual:
                break
        offer = self._proposer.offer(sequence, min(self._proposer.longest, sequence.tokens_left - 1))
        stream.position, stream.guess = len(sequence.tokens), list(zip(offer.known or (), offer.kinds, strict=False))
        return offer

    def _lengths(self, sequences: list[Sequence], offers: list[Offer]) -> list[int]:
        if not any(offer.kinds for offer in offers):
            return [0] * len(offers)
        spare = self._scheduler.draft_rows()
        if not self._adaptive:
            return [min(len(offer.kinds), spare // len(offers)) for offer in offers]

        if self._timed_decodes < _FIRST_DECODES:
            return [0] * len(offers)

        contexts = [len(sequence.tokens) for sequence in sequences]
        useful, keys = max(len(sequences), self._scheduler.upcoming_tokens()), sum(contexts)
        step_seconds, share = self._step_time.estimate, self._drafting_time.share
        token_seconds = step_seconds(Load(useful, len(sequences), keys, keys)) / useful
        chances, catching_up = [], 0.0
        for sequence, offer in zip(sequences, offers, strict=True):
            # Catching up is paid once, so it is spread over the rest of the reply. It may add a tenth to that.
            seconds = share * self._backlog_seconds(offer.backlog) / min(sequence.tokens_left, _HORIZON)
            affordable = seconds <= 0.1 * token_seconds
            bias = self._streams[sequence].bias
            chances.append([self._acceptance.chance(kind, bias) for kind in offer.kinds] if affordable else [])
            catching_up += seconds * affordable / len(sequences)

        def cost(tokens: int, pairs: int, drafting: int, longest: int) -> float:
            seconds = step_seconds(Load(useful + tokens, len(sequences) + tokens, keys, keys + pairs))
            if tokens:
                seconds += share * self._passes_seconds(drafting, pairs / tokens, longest)
            return seconds + catching_up * (drafting + tokens)

        return choose_lengths(chances, contexts, useful, spare, cost)

    def _passes_seconds(self, sequences: int, context: float, longest: int) -> float:
        """At the target's pace. Without a model, the wait for the host counts as a pass."""
        keys = sequences * context
        return max(1, self._proposer.passes(longest)) * self._step_time.estimate(Load(sequences, sequences, keys, keys))

    def _backlog_seconds(self, rows: int) -> float:
        """At the target's pace, beside a pass that is run anyway."""
        estimate = self._step_time.estimate
        return rows and max(0, estimate(Load(1 + rows, 1, rows, rows * rows / 2)) - estimate(Load(1, 1, 0, 0)))

    def _judge(self) -> None:
        if not self._judged and self.stats.drafts >= _VERDICT_AFTER:
            self._judged = True
            if (accepted := self.stats.accepted_per_position[0]) < 0.05 * self.stats.drafts:
                logger.warning(
                    "Only %d of %d drafts began with an accepted token. Was the drafter trained for this model?",
                    accepted,
                    self.stats.drafts,
                )
