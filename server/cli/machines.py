"""vLLM's flags for a model on several machines. They come to a torchrun command, which then starts the ranks."""

import math
import os
import sys
from dataclasses import dataclass

from spillgate.engine.config import setting
from spillgate.engine.errors import StartupError
from spillgate.server.config import ServerConfig

_CLOSING_SECONDS = 35  # that the engine has after the drain


@dataclass(frozen=True, kw_only=True)
class MachinesConfig(ServerConfig):
    nnodes: int = setting(1, "the machines that share the ranks; run the command on each", section="Several machines")
    node_rank: int = setting(0, "this machine's number; the first serves HTTP")
    master_addr: str | None = setting(None, "the first machine's address")
    master_port: int = setting(29501, "the port on which the ranks meet there")
    data_parallel_address: str | None = setting(None, "instead of --master-addr")
    data_parallel_size_local: int | None = setting(None, "instead of --nnodes: the engines on each machine")
    data_parallel_start_rank: int | None = setting(None, "instead of --node-rank: this machine's first engine")
    headless: bool = setting(False, "serve no HTTP, as holds anyway for every machine but the first")

    def __post_init__(self) -> None:
        super().__post_init__()
        local, first, engines = self.data_parallel_size_local, self.data_parallel_start_rank, self.data_parallel_size
        is_even = local is None or (local > 0 and not engines % local)
        self._require("data_parallel_size_local", is_even, f"a divisor of the {engines} engines")
        is_first = first is None or first in range(0, engines, local or engines)
        self._require("data_parallel_start_rank", is_first, f"a multiple of {local or engines} below {engines}")
        self._require("nnodes", self.nnodes > 0, "positive")
        count, number = self.machine
        self._require("nnodes", not self.layout.size % count, f"a divisor of the {self.layout.size} ranks")
        self._require("node_rank", 0 <= number < count, f"from 0 to {count - 1}")
        self._require("master_port", 0 < self.master_port <= 65535, "between 1 and 65535")
        if self.headless and not (number or self.torchrun_rank):
            raise StartupError("--headless is for the machines after the first: give --nnodes and --node-rank")
        if count > 1 and not (self.master_addr or self.data_parallel_address):
            raise StartupError(f"--master-addr must give the address of the first of the {count} machines")

    @property
    def machine(self) -> tuple[int, int]:
        """How many there are, and this one's number."""
        if self.nnodes == 1 and (local := self.data_parallel_size_local):
            return self.data_parallel_size // local, (self.data_parallel_start_rank or 0) // local
        return self.nnodes, self.node_rank


def hand_over_to_torchrun(config: MachinesConfig) -> None:
    """Returns only if there is one machine, or if this is one of the ranks that torchrun started."""
    count, number = config.machine
    if count == 1 or config.torchrun_rank is not None:
        return
    leaving = math.ceil(config.shutdown_delay + config.shutdown_timeout) + _CLOSING_SECONDS
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(leaving))  # or it kills the ranks after 30 s
    options = {"nnodes": count, "node-rank": number, "nproc-per-node": config.layout.size // count}
    meeting = {"master-addr": config.master_addr or config.data_parallel_address, "master-port": config.master_port}
    flags = [f"--{name}={value}" for name, value in (options | meeting).items()]
    torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", *flags, "--no-python", "--"]
    # It would give each rank one thread, where they can share out the cores by themselves.
    threads = [] if "OMP_NUM_THREADS" in os.environ else ["env", "-u", "OMP_NUM_THREADS"]
    os.execv(sys.executable, [*torchrun, *threads, sys.executable, *sys.orig_argv[1:]])
