"""Keeps a pipeline's stages busy. To the engine it is a runner like any other, whose steps it runs as microbatches.

    waiting   until the host has the tokens that it starts from, which only the last stage's device knows
    sent      to the other ranks, while this one waits until its grammars have seen those tokens
    begun     here too, and then as any step in flight

So the first stage starts on the next step as soon as this one's first microbatch has come out of the last.
"""

import time
from collections import deque
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

from spillgate.engine.batch import ScheduledBatch, ScheduledSeq, SeqResult
from spillgate.engine.parallel import microbatches
from spillgate.engine.parallel.runner import RankRunner
from spillgate.engine.runner.runner import Collected, Staging, StepInputs

# With fewer rows, reading the weights takes most of a pass's time, so two halves take twice as long as the whole.
_FEWEST_ROWS = {"cpu": 8, "cuda": 128}


@dataclass(eq=False)
class _Step:
    scheduled: ScheduledBatch
    parts: int
    idle_seconds: float


class _Microbatch(NamedTuple):
    step: _Step
    scheduled: ScheduledBatch
    first_row: int


class PipelineRunner(RankRunner):
    """Rank 0's. The other ranks see each microbatch as a step."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._steps: deque[_Step] = deque()
        self._waiting: deque[_Microbatch] = deque()
        self._sent: deque[tuple[_Microbatch, StepInputs, Staging]] = deque()
        self._sampling: set[int] = set()  # the slots whose next tokens are on their way
        self._sampled: dict[int, tuple[int, int]] = {}  # by slot: a position and its token, which other stages lack

    @property
    def steps_in_flight(self) -> int:
        return len(self._steps)

    @property
    def orders_in_flight(self) -> int:
        return len(self._in_flight) + len(self._sent)

    def launch(self, scheduled: ScheduledBatch) -> None:
        if not self._leading:  # it is warming up
            super().launch(scheduled)
            return
        count, fewest = self._ranks.mesh.pipeline.size, _FEWEST_ROWS[self._device.torch_device.type]
        if not self._steps:  # with no step to overlap, small microbatches would only add to this one's time
            count = min(count, max(1, sum(seq.length for seq in scheduled) // fewest))
        parts = microbatches.split(scheduled, count, fewest, self._stages.capacity.page_size)
        step = _Step(scheduled, len(parts), 0.0 if self._steps else time.perf_counter() - self._busy_since)
        self._steps.append(step)
        rows = accumulate((sum(seq.length for seq in part) for part in parts), initial=0)
        self._waiting += [_Microbatch(step, *each) for each in zip(parts, rows, strict=False)]
        self.launch_sampling()

    def launch_sampling(self) -> None:
        """And whatever else has become ready."""
        super().launch_sampling()
        while self._waiting and self._sampling.isdisjoint(seq.slot for seq in self._waiting[0].scheduled):
            self._send(self._waiting.popleft())
        if self._sent:
            part, inputs, staging = self._sent[0]
            if not (inputs.has_grammar and self._steps) or part.step is self._steps[0]:
                self._sent.popleft()
                self._begin(part.scheduled, inputs, staging)  # which comes back here for the next

    def collect(self) -> Collected:
        step, results, tokens, seconds = self._steps[0], list[tuple[ScheduledSeq, SeqResult]](), 0, 0.0
        for _ in range(step.parts):
            part = super().collect()
            results += (pairs := list(zip(part.scheduled, part.seq_results, strict=True)))
            for seq, result in pairs:
                if seq.samples:
                    self._sampling.remove(seq.slot)
                if result.tokens:
                    before = seq.start + seq.length - seq.samples
                    self._sampled[seq.slot] = before + len(result.tokens), result.tokens[-1]
            tokens, seconds = tokens + part.tokens, seconds + part.seconds
            self.launch_sampling()
        self._steps.popleft()
        return Collected(step.scheduled, microbatches.join(results), tokens, seconds, step.idle_seconds)

    def retire(self) -> None:
        """The other stages wait for this one to take what they have been sent."""
        self._steps.clear()
        self._waiting.clear()
        if not self._ranks.lost.done():
            self.launch_sampling()
        super().retire()

    def _send(self, part: _Microbatch) -> None:
        staging = self._next_staging()
        inputs = self._encode(part.scheduled, staging)
        given = staging.inputs[self._stages.layout.fields["drafts"]]
        for seq, row in zip(part.scheduled, inputs.batch.row_starts, strict=False):
            position, token = self._sampled.pop(seq.slot, (-1, 0))
            if position == seq.start and not seq.new:
                given[row] = token
        self._sampling.update(seq.slot for seq in part.scheduled if seq.samples)
        inputs = inputs._replace(batch=replace(inputs.batch, first_row=part.first_row))
        super()._announce(inputs, staging)
        self._sent.append((part, inputs, staging))

    def _announce(self, inputs: StepInputs, staging: Staging) -> None:
        """That is done before a microbatch begins."""

    def _knows_tokens_before(self, step: object) -> bool:
        return True
