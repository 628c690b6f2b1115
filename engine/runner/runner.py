"""Launches batches and collects their results, with up to two steps in flight."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spillgate.engine.batch import ScheduledBatch, SeqResult
from spillgate.engine.devices.arena import Arena, measure
from spillgate.engine.devices.base import Copy, Device, Wait
from spillgate.engine.runner.drafting import DraftRunner, DraftStages
from spillgate.engine.runner.graphs import GraphPool, buckets, frozen_garbage
from spillgate.engine.runner.images import HostOverlay, ImageRows
from spillgate.engine.runner.inputs import HostBatch, dummy_batch, encode_slot, size_classes
from spillgate.engine.runner.masks import MaskBuilder
from spillgate.engine.runner.results import Results
from spillgate.engine.runner.stages import HiSparseCounters, Stages
from spillgate.kernels.interface import Kernels, Replay

logger = logging.getLogger(__name__)

MAX_STEPS_IN_FLIGHT = 2
_PREFILL_ROWS = 16  # a step with a run this long shows how fast prompts are computed


@dataclass(frozen=True)
class Staging:
    """Host buffers that belong to one step, from its launch until it is collected."""

    inputs: NDArray[np.int32]
    results: Results
    upload_inputs: Copy
    download_tokens: Copy


class StepInputs(NamedTuple):
    """With its buffer of inputs, all that the device is told of a step."""

    batch: HostBatch
    new_seqs: list[tuple[int, NDArray[np.int32]]]  # a slot, and the start of its row in the slot table
    scored: list[tuple[int, int]]  # runs of rows that score a prompt
    has_grammar: bool
    reports_masks: bool
    has_logprobs: bool
    overlay: HostOverlay | None


@dataclass
class _InFlight:
    scheduled: ScheduledBatch
    inputs: StepInputs
    staging: Staging
    idle_seconds: float
    waits: list[Wait] = field(default_factory=list)
    forwarded: bool = False  # set on the device's stream
    sampling: bool = False
    faults: dict[int, str] = field(default_factory=dict)

    def wait(self) -> None:
        for wait in reversed(self.waits):  # the last first, so that nothing still runs when an earlier one raises
            wait()


class Collected(NamedTuple):
    scheduled: ScheduledBatch
    seq_results: list[SeqResult]
    tokens: int
    seconds: float  # since it was launched, or since the step before it ended
    idle_seconds: float  # between the end of the step before it and its launch

    @property
    def prefilled(self) -> bool:
        return any(seq.length - len(seq.drafts) >= _PREFILL_ROWS for seq in self.scheduled)


class Runner:
    depth = MAX_STEPS_IN_FLIGHT  # the sets of staging buffers

    def __init__(
        self, device: Device, kernels: Kernels, stages: Stages, drafting: DraftStages | None, arena: Tensor
    ) -> None:
        self.replayed_steps = self.eager_steps = self.step_tokens = self.padding_tokens = 0
        self.step_sizes: Counter[int] = Counter()
        self.graphs = GraphPool(device, arena)
        self.mask_builder = MaskBuilder()
        self.images: ImageRows | None = None
        self.find_faults: Callable[[], dict[int, str]] = dict  # after a forward pass: why some slots' rows are wrong
        self.drafter = DraftRunner(device, self.graphs, drafting) if drafting else None
        self._device, self._kernels, self._stages = device, kernels, stages
        self._staging = cycle([self._new_staging() for _ in range(self.depth)])
        self._in_flight: deque[_InFlight] = deque()
        self._busy_since = self._idle_seconds = 0.0
        self.hisparse_counters = (
            HiSparseCounters(stages.hot, device.allocate_staging(stages.hot.counts.nbytes)) if stages.hot else None
        )

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    def launch(self, scheduled: ScheduledBatch) -> None:
        staging = self._next_staging()
        self._begin(scheduled, self._encode(scheduled, staging), staging)

    def _next_staging(self) -> Staging:
        assert len(self._in_flight) < self.depth, "a step in flight still owns the next staging buffers"
        self._idle_seconds = 0.0 if self._in_flight else time.perf_counter() - self._busy_since
        self._busy_since += self._idle_seconds
        return next(self._staging)

    def _encode(self, scheduled: ScheduledBatch, staging: Staging) -> StepInputs:
        batch = self._stages.layout.encode(scheduled, staging.inputs)
        new_seqs, scored, row = [], [], 0
        has_grammar = reports_masks = has_logprobs = False
        for seq in scheduled:
            if seq.new:
                new_seqs.append((seq.slot, encode_slot(seq.new)))
            if seq.scored:
                scored.append((row + seq.scored.start - seq.start, row + seq.scored.stop - seq.start))
            has_grammar |= seq.grammar is not None
            reports_masks |= seq.reports_masks
            has_logprobs |= seq.logprobs is not None
            row += seq.length
        overlay = None
        if self.images:
            began, overlay = time.perf_counter(), self.images.overlay(scheduled)
            self._busy_since += time.perf_counter() - began  # the tower's time says nothing of a step's
        return StepInputs(batch, new_seqs, scored, has_grammar, reports_masks, has_logprobs, overlay)

    def _begin(self, scheduled: ScheduledBatch, inputs: StepInputs, staging: Staging) -> None:
        step = _InFlight(scheduled, inputs, staging, self._idle_seconds)
        tokens, images = inputs.batch.tokens, inputs.overlay and HostOverlay(*inputs.overlay)
        forward, bucket = self._stages.prepare(self.graphs, self._kernels, inputs.batch, staging.inputs, images)
        if engram := self._stages.engram:
            forward = engram.before(forward, staging.inputs, tokens, inputs.new_seqs)
        step.waits.append(self._device.submit(partial(self._forward, step, forward)))
        self._in_flight.append(step)
        self.step_tokens += tokens
        self.step_sizes[1 << (tokens - 1).bit_length()] += 1
        self.padding_tokens += bucket - tokens if bucket else 0
        self.replayed_steps += bool(bucket)
        self.eager_steps += not bucket
        self.launch_sampling()

    def launch_sampling(self) -> None:
        """Launch the sampling that can be. Masks wait for the tokens of the step before; the forward pass does not."""
        for step in self._in_flight:
            if step.sampling:
                continue
            if step.inputs.has_grammar and step.scheduled:
                if not self._knows_tokens_before(step):
                    return
                self.mask_builder.fill(step.scheduled, step.staging.results.masks.numpy())
            step.sampling = True
            sample = self.graphs.prepare(self._kernels, self._stages.sample, step.inputs.batch.samples)
            step.waits.append(self._device.submit(partial(self._sample, step, sample)))

    def _knows_tokens_before(self, step: _InFlight) -> bool:
        return step is self._in_flight[0]

    def collect(self) -> Collected:
        """Wait for the oldest step in flight. Call `launch_sampling` once the scheduler has its results."""
        step = self._in_flight.popleft()
        try:
            step.wait()
        except (torch.OutOfMemoryError, MemoryError) as error:
            logger.error(
                "A step ran out of memory, which fails its requests. Lower --gpu-memory-utilization. %s", error
            )
            seq_results = [SeqResult([], [], [], "the device ran out of memory")] * len(step.scheduled)
        else:
            seq_results = step.staging.results.decode(step.scheduled)
        for at, seq in enumerate(step.scheduled if step.faults else ()):
            if fault := step.faults.get(seq.slot):
                seq_results[at] = SeqResult([], [], [], fault)
        if self.images:
            seq_results = self.images.with_failures(step.scheduled, seq_results)
        if self.hisparse_counters:
            self.hisparse_counters.update()
        began, self._busy_since = self._busy_since, time.perf_counter()
        self.mask_builder.step_seconds.append(seconds := self._busy_since - began)
        return Collected(step.scheduled, seq_results, step.inputs.batch.tokens, seconds, step.idle_seconds)

    def capture_graphs(self) -> None:
        """Record every bucket. Like `warm_up`, this is for start-up: it scribbles on slots and on page 0."""
        stages, tuning = self._stages, self._device.tuning
        staging = next(self._staging)
        inputs = self._encode(dummy_batch(stages.capacity, 1), staging)
        batch = inputs.batch

        def record_all() -> None:
            self._upload(inputs, staging)
            sizes = buckets(min(stages.capacity.tokens, stages.model.largest_recording), tuning)
            stages.attention_inputs.record(self.graphs, self._kernels, stages.forward, batch, sizes)
            for rows in buckets(stages.capacity.samples, tuning) if stages.samples else ():
                self.graphs.record(self._kernels, stages.sample, rows)
            if self.drafter:
                self.drafter.record(batch)

        with frozen_garbage():
            self._device.submit(record_all)()

    def warm_up(self) -> None:
        """Run steps of every size class up to the largest, so that all that a library compiles or allocates, it has."""
        capacity = self._stages.capacity
        most = min(capacity.tokens, capacity.sequences * capacity.context)
        for tokens in size_classes(most):
            self.launch(dummy_batch(capacity, tokens))
            self._in_flight.pop().wait()
        if self.drafter:
            self.drafter.warm_up()
        if self._stages.hot:
            self._stages.hot.counts.zero_()
        self.replayed_steps = self.eager_steps = self.step_tokens = self.padding_tokens = 0
        self.step_sizes.clear()
        self.graphs.peak_borrowed = 0

    def _forward(self, step: _InFlight, forward: Replay) -> None:
        self._upload(step.inputs, step.staging)
        forward()
        step.faults, step.forwarded = self.find_faults(), True

    def _sample(self, step: _InFlight, sample: Replay) -> None:
        if not step.forwarded:  # the static inputs may still be another step's
            return
        stages, inputs, samples = self._stages, step.inputs, step.inputs.batch.samples
        if inputs.has_grammar:
            stages.take_masks(step.staging.results.masks[:samples])
        if samples:
            sample()
        for rows in inputs.scored:
            self.graphs.borrow(partial(stages.score_prompt, self._kernels, rows=range(*rows)))
        if inputs.reports_masks:
            stages.gather_masks(samples)
        step.staging.download_tokens(samples)
        if inputs.has_logprobs or inputs.scored or inputs.reports_masks or stages.results.pools:
            stages.results.copy_to(step.staging.results, step.scheduled)
        if self.hisparse_counters:
            self.hisparse_counters.download()
        if self.drafter:
            self.drafter.follow(inputs.batch)

    def _upload(self, inputs: StepInputs, staging: Staging) -> None:
        staging.upload_inputs(inputs.batch.words)
        for slot, state in inputs.new_seqs:
            staged = self._device.allocate_staging(state.nbytes).view(torch.int32)
            staged.numpy()[:] = state
            self._stages.slot_table[slot, : len(state)].copy_(staged, non_blocking=True)
            if self._stages.hot:
                self._stages.hot.state[slot].zero_()

    def _new_staging(self) -> Staging:
        stages, device = self._stages, self._device

        def take(arena: Arena) -> tuple[Tensor, Results]:
            inputs = arena.take(stages.layout.words, dtype=torch.int32)
            return inputs, stages.take_results(arena)

        inputs, results = take(Arena(device.allocate_staging(measure(take))))
        copiers = device.copier(stages.inputs.buffer, inputs), device.copier(results.tokens, stages.results.tokens)
        return Staging(inputs.numpy(), results, *copiers)
