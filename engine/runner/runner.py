"""Launches plans and collects their results, with up to two steps in flight."""

import logging
from array import array
from collections import deque
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from spillgate.engine.api import SamplingParams
from spillgate.engine.arena import Arena, measure
from spillgate.engine.devices.base import Device, Wait
from spillgate.engine.plan import Arrival, Outcome, Plan, Work
from spillgate.engine.runner.graphs import GraphPool, buckets, frozen_garbage
from spillgate.engine.runner.inputs import HostBatch, encode_slot
from spillgate.engine.runner.results import Results
from spillgate.engine.runner.stages import Stages
from spillgate.kernels.interface import Kernels

logger = logging.getLogger(__name__)

MAX_STEPS_IN_FLIGHT = 2


@dataclass(frozen=True)
class Staging:
    """Host buffers that belong to one step, from its launch until it is collected."""

    inputs: Tensor
    results: Results


class Runner:
    def __init__(self, device: Device, kernels: Kernels, stages: Stages, arena: Tensor) -> None:
        self.replayed_steps = self.eager_steps = self.step_tokens = self.padding_tokens = 0
        self.graphs = GraphPool(device, kernels, arena)
        self._device, self._kernels, self._stages = device, kernels, stages
        self._staging = cycle([self._new_staging() for _ in range(MAX_STEPS_IN_FLIGHT)])
        self._in_flight: deque[tuple[Plan, Staging, Wait]] = deque()

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    def launch(self, plan: Plan) -> None:
        assert len(self._in_flight) < MAX_STEPS_IN_FLIGHT, "a step in flight still owns the next staging buffers"
        staging = next(self._staging)
        batch = self._stages.layout.encode(plan, staging.inputs.numpy())
        self._in_flight.append((plan, staging, self._device.submit(lambda: self._execute(plan, batch, staging))))

    def collect(self) -> list[Outcome]:
        """Wait for the oldest step in flight."""
        plan, staging, wait = self._in_flight.popleft()
        try:
            wait()
        except (torch.OutOfMemoryError, MemoryError) as error:
            logger.error(
                "A step ran out of memory, which fails its requests; lower --gpu-memory-utilization: %s", error
            )
            return [Outcome([], [], [], "the device ran out of memory")] * len(plan)
        return staging.results.decode(plan)

    def record(self) -> None:
        """Record every bucket. Like `rehearse`, this is for start-up: it scribbles on slots and on page 0."""
        stages, tuning = self._stages, self._device.tuning
        staging, plan = next(self._staging), self._filler(1)
        batch = stages.layout.encode(plan, staging.inputs.numpy())

        def record_all() -> None:
            self._upload(plan, batch, staging)
            for rows in buckets(stages.capacity.tokens, tuning):
                stages.prepare_attention(self._kernels, batch, rows, recorded=True)
                self.graphs.record(stages.forward, rows)
            for rows in buckets(stages.capacity.sequences, tuning):
                self.graphs.record(stages.sample, rows)

        with frozen_garbage():
            self._device.submit(record_all)()

    def rehearse(self) -> None:
        """Run steps of every size class up to the largest, so that all that a library compiles or allocates, it has."""
        capacity = self._stages.capacity
        most = min(capacity.tokens, capacity.sequences * capacity.context)
        for tokens in sorted({most, *(1 << power for power in range(most.bit_length()))}):
            self.launch(self._filler(tokens))
            self._in_flight.pop()[-1]()
        self.replayed_steps = self.eager_steps = self.step_tokens = self.padding_tokens = 0
        self.graphs.peak_borrowed = 0

    def _execute(self, plan: Plan, batch: HostBatch, staging: Staging) -> None:
        stages, graphs = self._stages, self.graphs
        self._upload(plan, batch, staging)
        bucket = graphs.bucket(stages.forward, batch.tokens)
        stages.prepare_attention(self._kernels, batch, bucket or batch.tokens, recorded=bool(bucket))
        graphs.run(stages.forward, batch.tokens)
        if batch.samples:
            graphs.run(stages.sample, batch.samples)
        for work, row in zip(plan, batch.row_starts.tolist(), strict=False):
            if work.scored:
                first = row + work.scored.start - work.start
                rows = range(first, first + len(work.scored))
                graphs.borrow(partial(stages.score_prompt, self._kernels, rows=rows))
        stages.results.copy_to(staging.results, plan)

        self.step_tokens += batch.tokens
        self.padding_tokens += bucket - batch.tokens if bucket else 0
        self.replayed_steps += bool(bucket)
        self.eager_steps += not bucket

    def _upload(self, plan: Plan, batch: HostBatch, staging: Staging) -> None:
        self._stages.inputs.buffer[: batch.words].copy_(staging.inputs[: batch.words], non_blocking=True)
        for work in plan:
            if work.arrival:
                state = encode_slot(work.arrival)
                staged = self._device.allocate_staging(state.nbytes).view(torch.int32)
                staged.numpy()[:] = state
                self._stages.slot_table[work.slot, : len(state)].copy_(staged, non_blocking=True)

    def _filler(self, tokens: int) -> Plan:
        """A step of `tokens` rows over as many sequences as can run, with every feature on, all in page 0."""
        capacity = self._stages.capacity
        count = min(tokens, capacity.sequences)
        sampling = SamplingParams(top_k=2, top_p=0.9, repetition_penalty=1.1, logprobs=1, prompt_logprobs=1)
        plan = []
        for slot in range(count):
            length = (tokens + slot) // count
            pages = [array("i", [0]) * -(-length // capacity.page_size)] * capacity.groups
            arrival = Arrival(array("i", [0]) * length, length, sampling, 0, frozenset())
            plan.append(Work(slot, 0, length, pages, 1, 1, range(0 if slot else length - 1), 1, arrival))
        return plan

    def _new_staging(self) -> Staging:
        def take(arena: Arena) -> Staging:
            inputs = arena.take(self._stages.layout.words, dtype=torch.int32)
            return Staging(inputs, Results.take(arena, self._stages.capacity))

        return take(Arena(self._device.allocate_staging(measure(take))))
