"""The runner of one rank among several. Rank 0 sends each step to the others."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spillgate.engine.batch import ScheduledBatch
from spillgate.engine.devices.base import Device
from spillgate.engine.parallel.group import ParallelGroup
from spillgate.engine.runner.drafting import DraftRunner, DraftStages, PassInputs
from spillgate.engine.runner.inputs import HostBatch, InputLayout
from spillgate.engine.runner.runner import MAX_STEPS_IN_FLIGHT, Collected, Runner, Staging, StepInputs
from spillgate.engine.runner.staged import PipelinedDraftStages
from spillgate.engine.runner.stages import Stages
from spillgate.kernels.interface import Kernels

Packed = tuple[dict[str, Any], NDArray[np.int32]]  # a HostBatch, and the used parts of its inputs


class RankRunner(Runner):
    """At start-up each rank makes up the same steps for itself. Later rank 0 sends its own, ready for the device."""

    def __init__(
        self,
        ranks: ParallelGroup,
        host_pieces: int,
        device: Device,
        kernels: Kernels,
        stages: Stages,
        drafting: DraftStages | None,
        arena: Tensor,
    ) -> None:
        self.depth = MAX_STEPS_IN_FLIGHT * ranks.mesh.pipeline.size  # a step has a microbatch for each stage
        super().__init__(device, kernels, stages, None, arena)
        self._ranks, self._host_pieces, self._leading = ranks, host_pieces, False
        self.drafter = self._drafter = _RankDraftRunner(ranks, device, self.graphs, drafting) if drafting else None

    @property
    def orders_in_flight(self) -> int:
        """The steps that the other ranks were sent, and that this one has not seen end."""
        return len(self._in_flight)

    def lead(self) -> None:
        self._leading = True
        if self._drafter:
            self._drafter.leading = True

    def follow(self, packed: Packed, rest: list[Any]) -> None:
        self.settle(self.depth - 1)
        staging = self._next_staging()
        self._begin([], StepInputs(_unpack(packed, self._stages.layout, staging.inputs), *rest), staging)

    def follow_drafter(self, passes: list[tuple[Packed, int, int]]) -> None:
        if self._drafter:  # of a pipeline's stages, only the last has it
            self._drafter.follow_round(passes)

    def settle(self, in_flight: int = 0) -> None:
        """Wait until no more than so many steps are."""
        while len(self._in_flight) > in_flight:
            self._in_flight.popleft().wait()

    def retire(self) -> None:
        with suppress(Exception):  # nobody is left to hear of a step that failed
            self.settle()
            self._device.submit(lambda: None)()
        self.graphs.clear()

    def collect(self) -> Collected:
        step = super().collect()
        self._ranks.check()  # NCCL's kernels may have been cut short, and have left garbage
        return step

    def _encode(self, scheduled: ScheduledBatch, staging: Staging) -> StepInputs:
        inputs = super()._encode(scheduled, staging)
        if self._stages.hot:  # to the kernels, each piece of a host page is a page
            pages = staging.inputs[self._stages.layout.fields["pages"].start : inputs.batch.words]
            pages[pages < 0] = ~(~pages[pages < 0] * self._host_pieces)
        return inputs

    def _begin(self, scheduled: ScheduledBatch, inputs: StepInputs, staging: Staging) -> None:
        self._announce(inputs, staging)
        super()._begin(scheduled, inputs, staging)

    def _announce(self, inputs: StepInputs, staging: Staging) -> None:
        if self._leading:
            self._ranks.send(["step", _pack(inputs.batch, self._stages.layout, staging.inputs), inputs[1:]])

    def _forward(self, *arguments: Any) -> None:
        with self._ranks.all_or_none():
            super()._forward(*arguments)

    def _sample(self, *arguments: Any) -> None:
        with self._ranks.all_or_none():
            super()._sample(*arguments)


class _RankDraftRunner(DraftRunner):
    def __init__(self, ranks: ParallelGroup, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ranks, self.leading = ranks, False

    def follow(self, batch: HostBatch) -> None:
        super().follow(batch)
        if isinstance(self._stages, PipelinedDraftStages):
            self._stages.join_step(batch)

    def follow_round(self, passes: list[tuple[Packed, int, int]]) -> None:
        def restore(packed: Packed, drafts: int, depth: int) -> PassInputs:
            inputs = self._device.allocate_staging(4 * packed[0]["words"]).view(torch.int32)
            return PassInputs(_unpack(packed, self._stages.layout, inputs.numpy()), inputs, drafts, depth)

        self._begin(restore(*each) for each in passes)

    def _begin(self, passes: Iterable[PassInputs]) -> None:
        if self.leading:
            passes, layout = list(passes), self._stages.layout
            packed = [(_pack(each.batch, layout, each.inputs.numpy()), each.drafts, each.depth) for each in passes]
            self._ranks.send(["draft", packed])
        super()._begin(passes)

    def _run(self, passes: Iterable[PassInputs]) -> None:
        with self._ranks.all_or_none():
            super()._run(passes)


def _pack(batch: HostBatch, layout: InputLayout, buffer: NDArray[np.int32]) -> Packed:
    return vars(batch), np.concatenate([buffer[part] for part in layout.used(batch)])


def _unpack(packed: Packed, layout: InputLayout, buffer: NDArray[np.int32]) -> HostBatch:
    batch, words = HostBatch(**packed[0]), packed[1]
    for part in layout.used(batch):
        buffer[part], words = words[: part.stop - part.start], words[part.stop - part.start :]
    return batch
