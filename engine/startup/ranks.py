"""What start-up does on one rank, and on each of several. Afterwards the others do as rank 0 tells them."""

import json
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from torch import Tensor

from spillgate.engine.config import EngineConfig
from spillgate.engine.devices.base import Device, Sleepable, is_out_of_memory
from spillgate.engine.errors import RankLostError, StartupError
from spillgate.engine.models.adapters import AdapterFitter
from spillgate.engine.models.sharding import WHOLE, Mesh
from spillgate.engine.offload.host import HostCopier, Pieces
from spillgate.engine.parallel.adapters import RankAdapterLoader
from spillgate.engine.parallel.group import ParallelGroup
from spillgate.engine.parallel.host import RankHostCopier
from spillgate.engine.parallel.pipeline import PipelineRunner
from spillgate.engine.parallel.runner import RankRunner
from spillgate.engine.runner.adapters import AdapterLoader
from spillgate.engine.runner.drafting import DraftStages
from spillgate.engine.runner.runner import Runner
from spillgate.engine.runner.stages import Stages
from spillgate.engine.startup.memory import Division, MemoryPlan
from spillgate.engine.startup.offload import Offload
from spillgate.kernels.interface import Kernels


class SingleRank:
    """This base is one rank alone."""

    is_wanted = False  # whether an engine that shares its experts waits for `keep_step`
    bell: int | None = None  # a descriptor that can be read from once one does

    def __init__(self, config: EngineConfig, device: Device, resources: ExitStack) -> None:
        self.config, self.device, self.shard, self.mesh = config, device, WHOLE, WHOLE.mesh
        self.lost: Future[str] = Future()  # why the engine cannot go on
        self.resources = resources

    @contextmanager
    def starting(self) -> Iterator[None]:
        yield

    def agree(self, facts: dict[str, object]) -> None:
        """Refuse to go on unless every rank has the same."""

    def gather(self, ours: str) -> list[str]:
        """Every rank's."""
        return [ours]

    def open_offload(self) -> Offload:
        return Offload(
            self.config,
            HostCopier(self.device, self.resources, self.config.hisparse_config is not None),
            self.resources,
        )

    def place_kv(self, plan: MemoryPlan, pages: int) -> tuple[Division, Tensor]:
        """The pools, and their memory."""
        division = plan.divide_device(pages)
        return division, self.device.allocate(division.nbytes)

    def build_runner(
        self, kernels: Kernels, stages: Stages, drafting: DraftStages | None, arena: Tensor, pieces: Pieces
    ) -> Runner:
        """`pieces` are those of the first group's host pages."""
        return Runner(self.device, kernels, stages, drafting, arena)

    def capture_graphs(self, runner: Runner) -> None:
        runner.capture_graphs()

    def keep_step(self) -> None:
        """Run this rank's experts for the other engines."""

    def build_adapter_loader(self, fitter: AdapterFitter, pool: Tensor) -> AdapterLoader:
        return self.resources.enter_context(closing(AdapterLoader(self.device, fitter, pool)))

    def begin(self, runner: Runner, sleepables: list[Sleepable]) -> list[Sleepable]:
        """Start-up is over. Returns what a sleep has to let go of."""
        return sleepables


class MultiRank(SingleRank):
    def __init__(self, config: EngineConfig, device: Device, mesh: Mesh, resources: ExitStack) -> None:
        super().__init__(config, device, resources)
        ranks, world = mesh.engine, mesh.world
        assert isinstance(ranks, ParallelGroup) and isinstance(world, ParallelGroup)
        self.mesh, self.shard, self.ranks, self._world = mesh, mesh.tensor, ranks, world
        ranks.open_copies()
        self.lost = ranks.lost
        self._copier = RankHostCopier(ranks, device, resources, config.hisparse_config is not None)
        self._runners: WeakSet[RankRunner] = WeakSet()
        self._leading = False

    @contextmanager
    def starting(self) -> Iterator[None]:
        try:
            with self.ranks.all_or_none():
                self.agree(self.config.shared_settings() | {"--device": self.device.torch_device.type})
                yield
        except RankLostError as error:
            raise StartupError(str(error)) from error

    def agree(self, facts: dict[str, object]) -> None:
        first, *others = self._world.compare_notes(json.loads(json.dumps(facts, default=str)))
        for rank, theirs in enumerate(others, 1):
            if name := next((name for name in first if theirs.get(name) != first[name]), None):
                raise StartupError(f"{name} is {first[name]} on rank 0, but {theirs.get(name)} on rank {rank}")

    def gather(self, ours: str) -> list[str]:
        return self.ranks.compare_notes(ours)

    def open_offload(self) -> Offload:
        config = self.config
        if self.ranks.rank:  # the tiers below the host are rank 0's business
            config = replace(config, kv_disk_dir=None, kv_disk_size=None, kv_store_url=None, kv_transfer_config=None)
        return Offload(config, self._copier, self.resources)

    def build_runner(
        self, kernels: Kernels, stages: Stages, drafting: DraftStages | None, arena: Tensor, pieces: Pieces
    ) -> Runner:
        kind = PipelineRunner if self.mesh.pipeline.size > 1 and not self.ranks.rank else RankRunner
        self._runners.add(runner := kind(self.ranks, pieces.parts, self.device, kernels, stages, drafting, arena))
        return runner

    def build_adapter_loader(self, fitter: AdapterFitter, pool: Tensor) -> AdapterLoader:
        self._adapters = RankAdapterLoader(self.ranks, lambda: self._runner.orders_in_flight, self.device, fitter, pool)
        return self.resources.enter_context(closing(self._adapters))

    def begin(self, runner: Runner, sleepables: list[Sleepable]) -> list[Sleepable]:
        assert isinstance(runner, RankRunner)
        self._runner, self._sleepables = runner, sleepables
        self.ranks.compare_notes("ready")
        if not self.ranks.rank:
            self._leading = True
            runner.lead()
            self._copier.lead(lambda: runner.orders_in_flight)
        return [self]

    def obey(self) -> None:
        while self.take_order(self.ranks.receive()):
            pass

    def take_order(self, order: list[Any]) -> bool:
        """Returns whether to go on."""
        match order:
            case ["step", *orders]:
                self._runner.follow(*orders)
            case ["draft", passes]:
                self._runner.follow_drafter(passes)
            case ["move", in_flight, *move]:
                self._runner.settle(in_flight)  # the steps that rank 0 has seen end may still be running here
                self._copier.move(*move)
            case ["spread", *spread]:
                self._copier.spread(*spread)
            case ["identify", path]:
                self._adapters.identify(path)
            case ["fill", in_flight, path, digest, pages]:
                self._runner.settle(in_flight)
                self._adapters.fill(path, bytes.fromhex(digest), dict(pages))
            case ["leave"]:
                self.release()
            case ["come back"]:
                with suppress(StartupError):  # rank 0 reports it
                    self.restore()
            case _:
                return False
        return True

    def release(self) -> None:
        self._tell("leave")
        self._runner.settle()
        for sleepable in self._sleepables:
            sleepable.release()

    def restore(self) -> None:
        self._tell("come back")
        fault = ""
        try:
            for sleepable in self._sleepables:
                sleepable.restore()
        except (StartupError, OSError, RuntimeError, MemoryError) as error:
            fault = "the device has no room for its weights and KV pool" if is_out_of_memory(error) else str(error)
        for rank, theirs in enumerate(self.ranks.compare_notes(fault)):
            if theirs:
                raise StartupError(f"on rank {rank}, {theirs}")

    def close(self) -> None:
        with suppress(RankLostError):
            self._tell("stop")
            self.ranks.flush()
        for runner in self._runners:
            runner.retire()

    def _tell(self, order: str) -> None:
        if self._leading:
            self.ranks.send([order])
