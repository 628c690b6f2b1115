"""Proposers that run a model. Positions never depend on what is drafted, so a round's passes are all laid out at once.

Below, a sequence has n tokens, and the target has yet to see the last. Drafts take positions n and up.
"""

from abc import abstractmethod
from itertools import takewhile

from spillgate.engine.batch import ScheduledSeq
from spillgate.engine.kv.manager import KVCacheManager
from spillgate.engine.models.drafters.dflash import BlockDrafter
from spillgate.engine.runner.drafting import DraftPass, DraftRunner
from spillgate.engine.runner.inputs import Sample
from spillgate.engine.scheduler.sequence import Sequence
from spillgate.engine.speculation.proposer import Job, Offer, Proposer
from spillgate.kernels.slots import NO_TOKEN


class ModelProposer(Proposer):
    def __init__(self, longest: int, runner: DraftRunner, cache: KVCacheManager) -> None:
        self.longest = longest
        self._runner, self._cache = runner, cache
        self._jobs: list[Job] = []
        self._order: list[Job] = []  # longest first, so that each pass is for the first few of the pass before

    def prior(self, kind: int) -> float:
        return 0.7

    def offer(self, sequence: Sequence, most: int) -> Offer:
        return Offer(list(range(most)))

    def passes(self, length: int) -> int:
        return length

    def start(self, jobs: list[Job]) -> int:
        self._jobs, self._order = jobs, sorted(jobs, key=lambda job: -job.length)
        self._runner.launch(self._plan())
        return 0

    def finish(self) -> list[list[int]]:
        drafts: dict[Sequence, list[int]] = {job.sequence: [] for job in self._jobs}
        for tokens in self._runner.collect():
            for job, token in zip(self._order, tokens, strict=False):
                drafts[job.sequence].append(token)
        return [list(takewhile(NO_TOKEN.__ne__, tokens)) for tokens in drafts.values()]

    @abstractmethod
    def _plan(self) -> list[DraftPass]: ...

    def _rounds(self) -> list[tuple[int, list[Job]]]:
        """For each place in a draft, the jobs that reach it."""
        longest = self._order[0].length if self._order else 0
        return [(at, [job for job in self._order if job.length > at]) for at in range(longest)]

    def _work(self, job: Job, start: int, length: int = 1, put: tuple[int, ...] = ()) -> ScheduledSeq:
        slot, images = job.sequence.slot, job.sequence.images  # which shift the positions of the text after them
        pages = self._cache.page_lists(job.sequence.seq_pages, start + length)
        return ScheduledSeq(slot, start, length, pages, 0, None, range(0), None, None, drafts=put, images=images)


def _sample(job: Job, row: int, at: int) -> Sample:
    """Draft token `at` from a row of the drafter's state."""
    return Sample(row, job.sequence.slot, len(job.sequence.tokens) - 1 + at)


class DraftModelProposer(ModelProposer):
    """A small model of its own. It runs only while drafts are wanted, and catches up when they are again."""

    def offer(self, sequence: Sequence, most: int) -> Offer:
        # Two rows are usual: the last token, and the last draft if it was accepted.
        return Offer(list(range(most)), backlog=max(0, len(sequence.tokens) - sequence.seq_pages.num_draft_kv - 2))

    def start(self, jobs: list[Job]) -> int:
        super().start(jobs)
        return self._backlog

    def finish(self) -> list[list[int]]:
        drafts = super().finish()
        for sequence, end in self._reached.items() if self._runner.succeeded else ():
            sequence.seq_pages.num_draft_kv = end
        return drafts

    def _plan(self) -> list[DraftPass]:
        # The first pass has a step's worth of rows. Sequences that it cannot bring up to date draft nothing yet.
        room, ready, behind = self._runner.capacity.tokens, [], []
        for job in self._order:
            lag = len(job.sequence.tokens) - job.sequence.seq_pages.num_draft_kv
            if lag <= room:
                ready.append(job)
                room -= lag
            else:
                behind.append(job)
        self._order = ready
        self._reached = {job.sequence: len(job.sequence.tokens) + job.length - 1 for job in ready}

        first, samples, row = [], [], -1
        for job in ready:
            start = job.sequence.seq_pages.num_draft_kv
            first.append(self._work(job, start, len(job.sequence.tokens) - start))
            row += first[-1].length
            samples.append(_sample(job, row, 0))
        if behind and room:
            start = behind[0].sequence.seq_pages.num_draft_kv
            first.append(self._work(behind[0], start, room))
            self._reached[behind[0].sequence] = start + room
        self._backlog = sum(max(0, seq.length - 2) for seq in first)
        return [DraftPass(first, samples)] + [
            DraftPass(
                [self._work(job, len(job.sequence.tokens) + at - 1) for job in jobs],
                [_sample(job, row, at) for row, job in enumerate(jobs)],
            )
            for at, jobs in self._rounds()[1:]
        ]


class FeatureProposer(ModelProposer):
    """EAGLE-3 and MTP. They follow every step of the target, which leaves the state for the first draft ready."""

    def _plan(self) -> list[DraftPass]:
        # Their row at a position pairs with the token after it, so it runs one behind a draft model's.
        return [
            DraftPass(
                [self._work(job, len(job.sequence.tokens) + at - 2) for job in jobs] if at else [],
                [_sample(job, row if at else job.row, at) for row, job in enumerate(jobs)],
            )
            for at, jobs in self._rounds()
        ]


class MultiLayerProposer(ModelProposer):
    """Each place's layer runs on the last token and on the drafts so far, which it has not seen."""

    def _plan(self) -> list[DraftPass]:
        passes = []
        for at, jobs in self._rounds():
            depth, rows = (at, at + 1) if at < self._runner.depth else (self._runner.depth - 1, 1)
            scheduled = [self._work(job, len(job.sequence.tokens) + at - rows, rows) for job in jobs]
            samples = [_sample(job, (index + 1) * rows - 1, at) for index, job in enumerate(jobs)]
            passes.append(DraftPass(scheduled, samples, depth=depth))
        return passes


class BlockProposer(ModelProposer):
    """DFlash and DSpark: one pass over the last token and a row of masks, then cheap samples from left to right."""

    def __init__(self, longest: int, runner: DraftRunner, cache: KVCacheManager, drafter: BlockDrafter) -> None:
        super().__init__(longest, runner, cache)
        self._drafter = drafter

    def passes(self, length: int) -> int:
        return min(length, 1)

    def _plan(self) -> list[DraftPass]:
        drafter, block, places, first_rows = self._drafter, list[ScheduledSeq](), list[Sample](), {}
        unsampled = 0 if drafter.samples_anchor else 1
        for job in self._order:
            anchor, size = len(job.sequence.tokens) - 1, job.length + unsampled
            if len(block) + size > self._runner.capacity.tokens:
                break
            first_rows[job.sequence] = len(block) + unsampled
            # To see the whole block, each row attends as a sequence of its own that ends where the block does.
            for at in range(size):
                horizon = anchor + (at if drafter.causal else size - 1)
                places.append(Sample(len(block), job.sequence.slot, anchor + at))
                block.append(self._work(job, horizon, put=(drafter.mask_token,) if at else ()))
        del self._order[len(first_rows) :]
        return [DraftPass(block, places, sampled=False)] + [
            DraftPass([], [_sample(job, first_rows[job.sequence] + at, at) for job in jobs])
            for at, jobs in self._rounds()
        ]
