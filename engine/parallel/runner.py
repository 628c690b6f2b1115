"""The runner and the host copier of one rank among several. Rank 0 sends each step and each copy to the others."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spillgate.engine.batch import ScheduledBatch
from spillgate.engine.devices import host_memory
from spillgate.engine.devices.base import Device
from spillgate.engine.kv.store import Copied
from spillgate.engine.offload.host import HostCopier
from spillgate.engine.parallel.group import ParallelGroup
from spillgate.engine.runner.drafting import DraftRunner, DraftStages, PassInputs
from spillgate.engine.runner.inputs import HostBatch, InputLayout
from spillgate.engine.runner.runner import MAX_STEPS_IN_FLIGHT, Collected, Runner, Staging, StepInputs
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
        super().__init__(device, kernels, stages, None, arena)
        self._ranks, self._host_pieces, self._leading = ranks, host_pieces, False
        self.drafter = self._drafter = _RankDraftRunner(ranks, device, self.graphs, drafting) if drafting else None

    def lead(self) -> None:
        self._leading = True
        if self._drafter:
            self._drafter.leading = True

    def follow(self, packed: Packed, rest: list[Any]) -> None:
        self.settle(MAX_STEPS_IN_FLIGHT - 1)
        staging = self._next_staging()
        self._begin([], StepInputs(_unpack(packed, self._stages.layout, staging.inputs), *rest), staging)

    def follow_drafter(self, passes: list[tuple[Packed, int, int]]) -> None:
        assert self._drafter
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
        if self._leading:
            self._ranks.send(["step", _pack(inputs.batch, self._stages.layout, staging.inputs), inputs[1:]])
        super()._begin(scheduled, inputs, staging)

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


class RankHostCopier(HostCopier):
    """One host pool for each machine. Rank 0 keeps its books, and a copy has landed once it has on every rank."""

    def __init__(self, ranks: ParallelGroup, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ranks = ranks
        self._steps_in_flight: Callable[[], int] | None = None

    def lead(self, steps_in_flight: Callable[[], int]) -> None:
        self._steps_in_flight = steps_in_flight

    def move(self, group: int, to_host: bool, device_pages: list[int], host_pages: list[int]) -> Future[Copied]:
        if self._steps_in_flight:
            self._ranks.send(["move", self._steps_in_flight(), group, to_host, device_pages, host_pages])
        return super().move(group, to_host, device_pages, host_pages)

    def _map(self, nbytes: int) -> Tensor:
        """The memory has no name, so /dev/shm's size does not bound it, and it is freed however the ranks end."""
        ranks = self._ranks
        first = ranks.neighbours[0]
        with ExitStack() as opened:
            descriptor = host_memory.create_shared(nbytes) if ranks.rank == first else -1
            path = ranks.compare_notes(f"/proc/{os.getpid()}/fd/{descriptor}")[first]
            descriptor = descriptor if ranks.rank == first else os.open(path, os.O_RDWR)
            opened.callback(os.close, descriptor)
            ranks.compare_notes("opened")
            return host_memory.map_shared(descriptor, nbytes, writable=True)

    def _copy(self, group: int, to_host: bool, runs: list[list[int]]) -> None:
        with self._ranks.all_or_none():
            super()._copy(group, to_host, runs)
            self._ranks.meet_copiers(to_host)
