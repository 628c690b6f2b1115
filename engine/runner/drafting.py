"""Runs a drafting model, in the same arena and under the same discipline as the target."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from spillgate.engine.batch import ScheduledBatch
from spillgate.engine.devices.arena import Arena
from spillgate.engine.devices.base import Device, Wait
from spillgate.engine.models.cache_layout import PageLayout
from spillgate.engine.models.drafters.base import Drafter, SampleStep
from spillgate.engine.models.drafters.dflash import BlockDrafter
from spillgate.engine.runner.attention_inputs import AttentionInputs
from spillgate.engine.runner.graphs import GraphPool, Stage, buckets
from spillgate.engine.runner.inputs import HostBatch, InputLayout, Inputs, Sample, dummy_batch, size_classes
from spillgate.engine.runner.stages import Stages
from spillgate.kernels.interface import Kernels

logger = logging.getLogger(__name__)

_BLOCK_ROWS = 256  # each keeps a whole row of logits


class DraftPass(NamedTuple):
    """Run the drafter on `scheduled`, if there is one, then draft a token for each of `samples`."""

    scheduled: ScheduledBatch
    samples: list[Sample]
    sampled: bool = True  # if not, `samples` only tells the drafter where its rows stand
    depth: int = 0  # which of the drafter's `by_place` runs


class PassInputs(NamedTuple):
    """All that the device is told of a pass."""

    batch: HostBatch
    inputs: Tensor
    drafts: int
    depth: int


class DraftStages:
    """It shares the target's slot table, so drafts meet the target's own settings, noise and penalties."""

    def __init__(
        self, drafter: Drafter, kernels: Kernels, target: Stages, static: Arena, layout: PageLayout, pool: Tensor
    ) -> None:
        self.drafter, self.kernels, self._target = drafter, kernels, target
        self.drafts = drafts = target.capacity.sequences
        self.capacity = capacity = replace(target.capacity, samples=drafts, adapter_rank=0)
        if isinstance(drafter, BlockDrafter):  # each row of a block is a sequence to attention
            rows = min(_BLOCK_ROWS, target.capacity.samples)
            self.capacity = capacity = replace(capacity, tokens=rows, sequences=rows, samples=max(rows, drafts))
        self.layout = InputLayout(capacity)
        self.inputs = Inputs(self.layout, static)
        self.tokens = static.take(drafts, dtype=torch.int32)
        self._states = static.take(capacity.tokens, drafter.state_size, dtype=target.hidden.dtype)
        self._picked = static.take(drafts, drafter.state_size, dtype=target.hidden.dtype)
        pools = {capacity.groups - 1: (layout, pool)}
        self.attention_inputs = AttentionInputs(drafter.spec, self.inputs, target.slot_table, pools)
        self.following = AttentionInputs(drafter.spec, target.inputs, target.slot_table, pools)
        if capacity.recomputes:
            self.following.allow_recomputing(rebuilds_windows=drafter.keeps_window_only)
        self.forwards: list[Stage] = [partial(self._forward, each) for each in drafter.by_place()]
        self.samplings: list[Stage] = [partial(self._sample, each) for each in drafter.by_place()]

    @property
    def most_rows(self) -> dict[Stage, int]:
        recurrent = self.drafter.follows_target and not isinstance(self.drafter, BlockDrafter)
        rows = {
            stage: min(self.drafts * (depth + 1), self.capacity.tokens) if recurrent else self.capacity.tokens
            for depth, stage in enumerate(self.forwards)
        }
        rows |= dict.fromkeys(self.samplings, self.drafts)
        return rows | ({self.ingest: self._target.capacity.tokens} if self.drafter.follows_target else {})

    def ingest(self, kernels: Kernels, arena: Arena, rows: int) -> None:
        features = [each[:rows] for each in self._target.features or [self._target.hidden]]
        self.drafter.ingest(self.following.step(kernels, arena, rows), features, self._states[:rows])

    def _forward(self, drafter: Drafter, kernels: Kernels, arena: Arena, rows: int) -> None:
        drafter.forward(self.attention_inputs.step(kernels, arena, rows), self._picked[:rows], self._states[:rows])

    def _sample(self, drafter: Drafter, kernels: Kernels, arena: Arena, rows: int) -> None:
        (index, samples), slot_table = self.inputs.samples(rows), self._target.slot_table
        kernels.gather(self._picked[:rows], self._states, index, samples.live)
        logits = drafter.logits(SampleStep(kernels, arena, samples, slot_table), self._picked[:rows])
        scratch = arena.take(kernels.sampling_scratch(*logits.shape), dtype=torch.uint8)
        kernels.sample(self.tokens[:rows], None, logits, slot_table, samples, scratch)


class DraftRunner:
    def __init__(self, device: Device, graphs: GraphPool, stages: DraftStages) -> None:
        self.capacity, self.depth = stages.capacity, len(stages.forwards)
        self.succeeded = True  # of the last round
        self._device, self._graphs, self._stages = device, graphs, stages
        self._drafts: list[Tensor] = []
        self._wait: Wait = lambda: None

    def follow(self, batch: HostBatch) -> None:
        """Call on the device's stream, once the target has sampled `batch`."""
        stages = self._stages
        if stages.drafter.follows_target:
            stages.following.run(self._graphs, stages.kernels, stages.ingest, batch, stages.most_rows[stages.ingest])

    def launch(self, passes: list[DraftPass]) -> None:
        """One round. Its passes run back to back, as each finds the last one's token in the slot table."""
        self._begin(map(self._encode, passes))

    def collect(self) -> list[list[int]]:
        """The tokens of each pass that sampled."""
        try:
            self._wait()
            self.succeeded = True
        except (torch.OutOfMemoryError, MemoryError):
            logger.warning("Drafting ran out of memory, so the next step has no drafts")
            self.succeeded = False
        return [tokens.tolist() for tokens in self._drafts] if self.succeeded else []

    def record(self, target_batch: HostBatch) -> None:
        """Call on the device's stream, with the target's `target_batch` of one token uploaded."""
        stages, graphs = self._stages, self._graphs
        sizes = {stage: buckets(rows, self._device.tuning) for stage, rows in stages.most_rows.items()}
        if stages.drafter.follows_target:
            stages.following.record(graphs, stages.kernels, stages.ingest, target_batch, sizes[stages.ingest])
        batch = self._upload(self._encode(self._filler(1)))
        for forward, sample in zip(stages.forwards, stages.samplings, strict=True):
            stages.attention_inputs.record(graphs, stages.kernels, forward, batch, sizes[forward])
            for rows in sizes[sample]:
                graphs.record(stages.kernels, sample, rows)

    def warm_up(self) -> None:
        """After the target's warm-up, which leaves the slots filled."""
        for depth, forward in enumerate(self._stages.forwards):
            most = min(self._stages.most_rows[forward], self.capacity.sequences * self.capacity.context)
            for tokens in size_classes(most):
                filler = self._filler(tokens)._replace(depth=depth)
                sampling = DraftPass([], filler.samples[: self._stages.drafts], depth=depth)
                self.launch([filler._replace(sampled=False), sampling])
                self._wait()

    def _filler(self, tokens: int) -> DraftPass:
        scheduled = [replace(seq, slot=0) for seq in dummy_batch(self.capacity, tokens)]
        return DraftPass(scheduled, [Sample(0, 0, 0)] * len(scheduled))

    def _begin(self, passes: Iterable[PassInputs]) -> None:
        self._drafts = []
        self._wait = self._device.submit(partial(self._run, passes))

    def _run(self, passes: Iterable[PassInputs]) -> None:
        stages = self._stages
        for each in passes:
            batch, forward = self._upload(each), stages.forwards[each.depth]
            if batch.tokens:
                stages.attention_inputs.run(self._graphs, stages.kernels, forward, batch, stages.most_rows[forward])
            if count := each.drafts:
                self._graphs.run(stages.kernels, stages.samplings[each.depth], count)
                drafts = self._device.allocate_staging(4 * count).view(torch.int32)
                self._drafts.append(drafts.copy_(stages.tokens[:count], non_blocking=True))

    def _encode(self, each: DraftPass) -> PassInputs:
        layout = self._stages.layout
        staged = self._device.allocate_staging(4 * layout.words_for(each.scheduled)).view(torch.int32)
        batch = layout.encode(each.scheduled, staged.numpy(), each.samples)
        return PassInputs(batch, staged, each.sampled * len(each.samples), each.depth)

    def _upload(self, each: PassInputs) -> HostBatch:
        self._stages.inputs.buffer[: len(each.inputs)].copy_(each.inputs, non_blocking=True)
        return each.batch
