"""Runners that take every step together.

At start-up each rank makes up the same steps for itself. After that, rank 0 sends its own, ready for the device.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spillgate.engine.devices.base import Device
from spillgate.engine.parallel.ranks import Ranks
from spillgate.engine.plan import Plan
from spillgate.engine.runner.drafting import DraftRunner, DraftStages, PassOrders
from spillgate.engine.runner.inputs import HostBatch, InputLayout
from spillgate.engine.runner.runner import MAX_STEPS_IN_FLIGHT, Collected, Orders, Runner, Staging
from spillgate.engine.runner.stages import Stages
from spillgate.kernels.interface import Kernels

Packed = tuple[dict[str, Any], NDArray[np.int32]]  # a HostBatch, and the used parts of its inputs


class RankRunner(Runner):
    def __init__(
        self,
        ranks: Ranks,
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
        self._begin([], Orders(_unpack(packed, self._stages.layout, staging.inputs), *rest), staging)

    def follow_drafter(self, passes: list[tuple[Packed, int]]) -> None:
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

    def _encode(self, plan: Plan, staging: Staging) -> Orders:
        orders = super()._encode(plan, staging)
        if self._stages.hot:  # to the kernels, each piece of a host page is a page
            pages = staging.inputs.numpy()[self._stages.layout.fields["pages"].start : orders.batch.words]
            pages[pages < 0] = ~(~pages[pages < 0] * self._host_pieces)
        return orders

    def _begin(self, plan: Plan, orders: Orders, staging: Staging) -> None:
        if self._leading:
            self._ranks.send(["step", _pack(orders.batch, self._stages.layout, staging.inputs), orders[1:]])
        super()._begin(plan, orders, staging)

    def _forward(self, step: Any) -> None:
        with self._ranks.all_or_none():
            super()._forward(step)

    def _sample(self, step: Any) -> None:
        with self._ranks.all_or_none():
            super()._sample(step)


class _RankDraftRunner(DraftRunner):
    def __init__(self, ranks: Ranks, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ranks, self.leading = ranks, False

    def follow_round(self, passes: list[tuple[Packed, int]]) -> None:
        def restore(packed: Packed, drafts: int) -> PassOrders:
            inputs = self._device.allocate_staging(4 * packed[0]["words"]).view(torch.int32)
            return PassOrders(_unpack(packed, self._stages.layout, inputs), inputs, drafts)

        self._begin(restore(*each) for each in passes)

    def _begin(self, passes: Iterable[PassOrders]) -> None:
        if self.leading:
            passes, layout = list(passes), self._stages.layout
            self._ranks.send(["draft", [(_pack(each.batch, layout, each.inputs), each.drafts) for each in passes]])
        super()._begin(passes)

    def _run(self, passes: Iterable[PassOrders]) -> None:
        with self._ranks.all_or_none():
            super()._run(passes)


def _pack(batch: HostBatch, layout: InputLayout, inputs: Tensor) -> Packed:
    buffer = inputs.numpy()
    return vars(batch), np.concatenate([buffer[part] for part in layout.used(batch)])


def _unpack(packed: Packed, layout: InputLayout, inputs: Tensor) -> HostBatch:
    batch, words, buffer = HostBatch(**packed[0]), packed[1], inputs.numpy()
    for part in layout.used(batch):
        buffer[part], words = words[: part.stop - part.start], words[part.stop - part.start :]
    return batch
