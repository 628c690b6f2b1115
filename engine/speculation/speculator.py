"""Between two steps: learns from the last drafts, decides on the next, and hands them to their sequences."""

import logging
import time
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from spillgate.engine.api import DraftStats
from spillgate.engine.kv.store import MovingAverage
from spillgate.engine.runner.runner import Collected
from spillgate.engine.scheduler.scheduler import Scheduler
from spillgate.engine.scheduler.sequence import Sequence
from spillgate.engine.speculation.estimates import Acceptance, Bias, CostCurve, choose_lengths
from spillgate.engine.speculation.proposer import Job, Offer, Proposer

logger = logging.getLogger(__name__)

_PATIENCE = 16  # rounds without a draft, after which steps overlap again
_SMALL_BACKLOG = 8  # rows; so few ride along with a pass
_VERDICT_AFTER = 64  # drafts, after which a drafter that is nearly never right is reported


@dataclass
class _Stream:
    bias: Bias = field(default_factory=Bias)
    # The last guess at the tokens from `position` on, drafted or not: the text that follows tells how good it was.
    position: int = 0
    guess: list[tuple[int, int]] = field(default_factory=list)  # token, kind


class Speculator:
    def __init__(self, proposer: Proposer, scheduler: Scheduler, *, adaptive: bool) -> None:
        self.stats = DraftStats(accepted_per_position=[0] * proposer.longest)
        self._proposer, self._scheduler, self._adaptive = proposer, scheduler, adaptive
        self._decode_load: WeakKeyDictionary[Sequence, _Stream] = WeakKeyDictionary()
        self._acceptance = Acceptance(proposer.prior)
        self._step_cost, self._pass_cost, self._backlog_pace = CostCurve(), CostCurve(), MovingAverage()
        self._jobs: list[Job] = []
        self._began, self._backlog = 0.0, 0
        self._quiet_rounds = 0
        self._judged = not proposer.passes(1)  # text may well have nothing to quote

    @property
    def needs_results(self) -> bool:
        """Drafts follow from a step's tokens, so while they pay, the next step is not scheduled until it has ended."""
        return self._quiet_rounds < _PATIENCE

    def after_step(self, step: Collected, *, last_in_flight: bool) -> None:
        """Begin drafting for the step's sequences. With another step in flight, only notice if that would pay."""
        self._step_cost.observe(step.tokens, step.seconds)
        self._acceptance.fade()
        rows, row = {}, 0
        for seq, result in zip(step.scheduled, step.seq_results, strict=True):
            row += seq.length
            if result.tokens:
                rows[seq.slot] = row - seq.samples + len(result.tokens) - 1
            if seq.drafts and not result.error:
                self.stats.count(len(seq.drafts), len(result.tokens) - 1)
        self._judge()

        sequences = [sequence for sequence in self._scheduler.running if sequence.slot in rows]
        offers = list(map(self._offer, sequences))
        wanted = zip(sequences, self._lengths(sequences, offers), offers, strict=True)
        jobs = [Job(sequence, length, offer, rows[sequence.slot]) for sequence, length, offer in wanted if length]
        self._quiet_rounds = 0 if jobs else self._quiet_rounds + bool(sequences)
        if sequences and not jobs:  # costs that are not paid are not measured, so one bad reading must not stand
            self._pass_cost.relent(0.998)
            self._backlog_pace.relent(0.998)
        if last_in_flight:
            self._jobs = [job for job in jobs if self._scheduler.reserve(job.sequence, job.length)]
            if self._jobs:
                self._began = time.perf_counter()
                self._backlog = self._proposer.start(self._jobs)

    def before_step(self) -> None:
        """Wait for the drafts. No page may be handed out until they are done, as an aborted sequence's are in use."""
        jobs, self._jobs = self._jobs, []
        if not jobs:
            return
        drafts = self._proposer.finish()
        if not any(job.sequence.done for job in jobs):  # after an abort, the engine may have stood idle since
            self._time_drafting(jobs, time.perf_counter() - self._began)
        for job, tokens in zip(jobs, drafts, strict=True):
            if not job.sequence.done:
                job.sequence.propose(tokens, self._proposer.longest)
                if job.offer.known is None:
                    self._decode_load[job.sequence].guess = list(zip(tokens, job.offer.kinds, strict=False))

    def _offer(self, sequence: Sequence) -> Offer:
        stream = self._decode_load.setdefault(sequence, _Stream())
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

        useful = max(len(sequences), self._scheduler.upcoming_tokens())
        token_seconds = self._step_cost.estimate(useful) / useful
        chances = []
        for sequence, offer in zip(sequences, offers, strict=True):
            # Catching up is paid once. It may cost a tenth of the time that the rest of the reply would take.
            affordable = 0.1 * min(sequence.tokens_left, 256) * token_seconds
            kinds = offer.kinds if (self._backlog_pace.estimate(offer.backlog) or 0) <= affordable else []
            bias = self._decode_load[sequence].bias
            chances.append([self._acceptance.chance(kind, bias) for kind in kinds])

        def cost(tokens: int, drafting: int, longest: int) -> float:
            passes = self._proposer.passes(longest)
            return self._step_cost.estimate(useful + tokens) + (passes and passes * self._pass_cost.estimate(drafting))

        return choose_lengths(chances, useful, spare, cost)

    def _time_drafting(self, jobs: list[Job], seconds: float) -> None:
        if passes := self._proposer.passes(max(job.length for job in jobs)):
            if self._backlog < _SMALL_BACKLOG:
                self._pass_cost.observe(len(jobs), seconds / passes)
            elif self._pass_cost:
                self._backlog_pace.observe(
                    max(0, seconds - passes * self._pass_cost.estimate(len(jobs))), self._backlog
                )

    def _judge(self) -> None:
        if not self._judged and self.stats.drafts >= _VERDICT_AFTER:
            self._judged = True
            if (accepted := self.stats.accepted_per_position[0]) < 0.05 * self.stats.drafts:
                logger.warning(
                    "Only %d of %d drafts began with an accepted token. Was the drafter trained for this model?",
                    accepted,
                    self.stats.drafts,
                )
