"""What start-up does differently when there are several ranks."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch import Tensor

from spillgate.engine.config import EngineConfig
from spillgate.engine.devices.base import Device
from spillgate.engine.kv.mover import Mover, Pieces
from spillgate.engine.kv.offload import Offload
from spillgate.engine.models.shares import WHOLE
from spillgate.engine.residents import Resident
from spillgate.engine.runner.drafting import DraftStages
from spillgate.engine.runner.runner import Runner
from spillgate.engine.runner.stages import Stages
from spillgate.kernels.interface import Kernels


class Team:
    """This base is one rank alone."""

    def __init__(self, config: EngineConfig, device: Device, resources: ExitStack) -> None:
        self.config, self.device, self.shard = config, device, WHOLE
        self.lost: Future[str] = Future()  # why the engine cannot go on
        self._resources = resources

    @contextmanager
    def starting(self) -> Iterator[None]:
        yield

    def agree(self, facts: dict[str, object]) -> None:
        """Refuse to go on unless every rank has the same."""

    def gather(self, ours: str) -> list[str]:
        """Every rank's."""
        return [ours]

    def agree_on_files(self, model: str, paths: Iterable[Path]) -> None:
        """The same, for the files that a model was loaded from."""

    def open_offload(self) -> Offload:
        return Offload(self.config, Mover(self.config, self.device, self._resources), self._resources)

    def build_runner(
        self, kernels: Kernels, stages: Stages, drafting: DraftStages | None, arena: Tensor, pieces: Pieces
    ) -> Runner:
        """`pieces` are those of the first group's host pages."""
        return Runner(self.device, kernels, stages, drafting, arena)

    def begin(self, runner: Runner, residents: list[Resident]) -> list[Resident]:
        """Start-up is over. Returns what a sleep has to let go of."""
        return residents
