"""Every rank starts up in the same way. From then on, rank 0 sends what it does, and the others do the same."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields, replace
from pathlib import Path
from weakref import WeakSet

from torch import Tensor

from spillgate.engine.config import EngineConfig
from spillgate.engine.devices.base import Device, is_out_of_memory
from spillgate.engine.errors import RankLostError, StartupError
from spillgate.engine.kv.mover import Pieces
from spillgate.engine.kv.offload import Offload
from spillgate.engine.parallel.host_pool import RankMover
from spillgate.engine.parallel.ranks import Ranks
from spillgate.engine.parallel.runners import RankRunner
from spillgate.engine.residents import Resident
from spillgate.engine.runner.drafting import DraftStages
from spillgate.engine.runner.runner import Runner
from spillgate.engine.runner.stages import Stages
from spillgate.engine.team import Team
from spillgate.kernels.interface import Kernels

# These name a machine's own folders or hold secrets, so ranks compare only whether they are set.
_LOCAL = "model", "tokenizer", "download_dir", "weight_cache_socket_dir", "kv_disk_dir", "kv_store_url"
_LOCAL_JSON = "kv_transfer_config", "watermark_config"
_SAMPLES, _SAMPLE_BYTES = 32, 4096  # of each file of weights


class RankTeam(Team):
    def __init__(self, config: EngineConfig, device: Device, ranks: Ranks, resources: ExitStack) -> None:
        super().__init__(config, device, resources)
        self.ranks = self.shard = ranks
        self.lost = ranks.lost
        self._mover = RankMover(ranks, config, device, resources)
        self._runners: WeakSet[RankRunner] = WeakSet()
        self._leading = False

    @contextmanager
    def starting(self) -> Iterator[None]:
        settings = {each.name: getattr(self.config, each.name) for each in fields(EngineConfig)}
        settings |= {name: settings[name] is not None and "set" for name in (*_LOCAL, *_LOCAL_JSON)}
        settings["device"] = self.device.torch_device.type
        try:
            with self.ranks.all_or_none():
                self.agree({f"--{name.replace('_', '-')}": value for name, value in settings.items()})
                yield
        except RankLostError as error:
            raise StartupError(str(error)) from error

    def agree(self, facts: dict[str, object]) -> None:
        first, *others = self.ranks.compare_notes(json.loads(json.dumps(facts, default=str)))
        for rank, theirs in enumerate(others, 1):
            if name := next((name for name in first if theirs.get(name) != first[name]), None):
                raise StartupError(f"{name} is {first[name]} on rank 0, but {theirs.get(name)} on rank {rank}")

    def gather(self, ours: str) -> list[str]:
        return self.ranks.compare_notes(ours)

    def agree_on_files(self, model: str, paths: Iterable[Path]) -> None:
        """Two fine-tunes have one config.json. Samples tell them apart, with no need to read the others' shards."""
        digest = hashlib.sha256()
        for path in paths:
            with path.open("rb") as file:
                for at in range(_SAMPLES):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, at * path.stat().st_size // _SAMPLES))
        self.agree({f"the hash of the {model}'s weights": digest.hexdigest()[:12]})

    def open_offload(self) -> Offload:
        config = self.config
        if self.ranks.rank:  # the tiers below the host are rank 0's business
            config = replace(config, kv_disk_dir=None, kv_disk_size=None, kv_store_url=None, kv_transfer_config=None)
        return Offload(config, self._mover, self._resources)

    def build_runner(
        self, kernels: Kernels, stages: Stages, drafting: DraftStages | None, arena: Tensor, pieces: Pieces
    ) -> Runner:
        self._runners.add(runner := RankRunner(self.ranks, pieces.parts, self.device, kernels, stages, drafting, arena))
        return runner

    def begin(self, runner: Runner, residents: list[Resident]) -> list[Resident]:
        assert isinstance(runner, RankRunner)
        self._runner, self._residents = runner, residents
        self.ranks.compare_notes("ready")
        if not self.ranks.rank:
            self._leading = True
            runner.lead()
            self._mover.lead(lambda: runner.steps_in_flight)
        return [self]

    def obey(self) -> None:
        while True:
            match self.ranks.receive():
                case ["step", *orders]:
                    self._runner.follow(*orders)
                case ["draft", passes]:
                    self._runner.follow_drafter(passes)
                case ["move", in_flight, *move]:
                    self._runner.settle(in_flight)  # the steps that rank 0 has seen end may still be running here
                    self._mover.move(*move)
                case ["leave"]:
                    self.leave()
                case ["come back"]:
                    with suppress(StartupError):  # rank 0 reports it
                        self.come_back()
                case _:
                    return

    def leave(self) -> None:
        self._tell("leave")
        self._runner.settle()
        for resident in self._residents:
            resident.leave()

    def come_back(self) -> None:
        self._tell("come back")
        fault = ""
        try:
            for resident in self._residents:
                resident.come_back()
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
