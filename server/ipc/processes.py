"""The processes of this machine's data-parallel engines. Like process.py, it keeps its imports light."""

import shutil
import tempfile
from concurrent.futures import Future
from dataclasses import replace

from spillgate.engine.errors import StartupError
from spillgate.server.config import ServerConfig
from spillgate.server.ipc.process import EngineProcess


class EngineProcesses:
    """It stands where one EngineProcess does. `exit_code` is set when an engine ends that cannot be replaced."""

    def __init__(self, config: ServerConfig) -> None:
        self.config, self.fate = config, ""
        self.exit_code: Future[int] = Future()
        self.exit_code.set_running_or_notify_cancel()
        self.local = {number: EngineProcess() for number in config.local_engines}
        self._folder: str | None = None

    def configure(self, *configs: ServerConfig, budget: int | None = None) -> None:
        if len(configs) > 1 or budget:
            raise StartupError("--models and --memory-budget cannot be combined with --data-parallel-size")
        self.config = config = configs[0]
        if config.layout.in_lockstep and config.torchrun_rank is None:
            self._folder = tempfile.mkdtemp(prefix="spillgate-")  # only this user may enter
        for number, process in self.local.items():
            process.configure(self._settings(number))

    def restart(self, number: int) -> EngineProcess:
        self.local[number].__exit__()
        self.local[number] = process = EngineProcess()
        process.configure(self._settings(number))
        return process

    @property
    def are_replaceable(self) -> bool:
        """Engines that share experts need each other, and torchrun ends all its ranks with the first that ends."""
        layout = self.config.layout
        return not layout.in_lockstep and (self.config.torchrun_rank is None or layout.engine_size == 1)

    def end(self, fate: str) -> None:
        if not self.exit_code.done():
            self.fate = fate
            self.exit_code.set_result(1)

    def _settings(self, number: int) -> ServerConfig:
        return replace(self.config.for_engine(number), meeting_folder=self._folder)

    def __enter__(self) -> "EngineProcesses":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.local.values():
            process.__exit__()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


AnyProcess = EngineProcess | EngineProcesses


def start_engines(config: ServerConfig) -> AnyProcess:
    return EngineProcesses(config) if config.data_parallel_size > 1 else EngineProcess()
