"""A rank of data-parallel engines that share their experts, and so step, sleep and close together."""

from contextlib import ExitStack, closing, suppress
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from spillgate.engine.config import EngineConfig
from spillgate.engine.devices.base import Device
from spillgate.engine.errors import RankLostError
from spillgate.engine.models.sharding import Mesh
from spillgate.engine.offload.host import Pieces
from spillgate.engine.parallel.group import ParallelGroup
from spillgate.engine.parallel.lockstep import IDLE, RESTING, Lockstep
from spillgate.engine.runner.drafting import DraftStages
from spillgate.engine.runner.runner import Runner
from spillgate.engine.runner.stages import Stages
from spillgate.engine.runner.turns import Turns
from spillgate.engine.startup.ranks import MultiRank
from spillgate.kernels.interface import Kernels


class LockstepRank(MultiRank):
    def __init__(self, config: EngineConfig, device: Device, mesh: Mesh, resources: ExitStack) -> None:
        super().__init__(config, device, mesh, resources)
        assert isinstance(mesh.data, ParallelGroup)
        self._lockstep = resources.enter_context(closing(Lockstep(mesh.data, leads=not self.ranks.rank)))
        self._turns: WeakKeyDictionary[Runner, Turns] = WeakKeyDictionary()
        self._is_resting = False
        self.bell = self._lockstep.bell.fileno() if self._lockstep.bell else None

    @property
    def is_wanted(self) -> bool:  # type: ignore[override]
        return self._lockstep.is_wanted

    def build_runner(
        self, kernels: Kernels, stages: Stages, drafting: DraftStages | None, arena: Tensor, pieces: Pieces
    ) -> Runner:
        runner = super().build_runner(kernels, stages, drafting, arena, pieces)
        self._turns[runner] = Turns(self._lockstep.meet, runner.graphs, kernels, stages, drafting)
        return runner

    def capture_graphs(self, runner: Runner) -> None:
        super().capture_graphs(runner)
        self.device.submit(self._turns[runner].record)()

    def keep_step(self) -> None:
        self._sit_in(RESTING if self._is_resting else IDLE)

    def release(self) -> None:
        self._rest()
        super().release()

    def restore(self) -> None:
        super().restore()
        self._is_resting = False

    def close(self) -> None:
        with suppress(RankLostError):
            self._rest()
        super().close()

    def take_order(self, order: list[Any]) -> bool:
        if order[0] != "sit in":
            return super().take_order(order)
        self._sit_in(order[1])
        return True

    def _rest(self) -> None:
        """Another engine may have a step in flight yet, which needs this one's experts."""
        while self._leading and not self._is_resting:
            self._sit_in(RESTING)
            self._is_resting = self._lockstep.last.stage == RESTING

    def _sit_in(self, state: int) -> None:
        """One round, in which this engine asks for nothing."""

        def run() -> None:
            with self.ranks.all_or_none():
                agreed = self._lockstep.meet(state)
                if agreed.stage < IDLE and self._is_resting:
                    raise RuntimeError("an engine that shares its experts was stepped while another slept")
                self._turns[self._runner].help(*agreed)

        if self._leading:
            self.ranks.send(["sit in", state])
        self.device.submit(run)()
