"""Kills a rank that has frozen. The others can only give up on it, and rank 0 would keep its clients waiting."""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the guard's own process imports only the standard library
    from spillgate.engine.config import EngineConfig

_BEAT = 0.5  # seconds
_GRACE = 2  # seconds, so that the ranks that can name the cause do that first


def guard(config: "EngineConfig") -> None:
    """If this process is one of several ranks, have it killed once none of its threads has run for too long."""
    from spillgate.engine.parallel.heartbeat import SILENCE

    if config.layout.engine_size == 1 and not config.layout.in_lockstep:
        return
    name = f"Rank {config.torchrun_rank or (config.engine_number or 0) * config.layout.engine_size}"
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), name, str(SILENCE.total_seconds())]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)

    def beat() -> None:
        with suppress(BrokenPipeError):
            while child.stdin and child.stdin.write(b"."):
                time.sleep(_BEAT)

    threading.Thread(target=beat, name="spillgate-guard", daemon=True).start()


def _watch(pid: int, name: str, seconds: float) -> None:
    """It counts beats and not time, as it may have been stopped along with the rank."""
    missed = 0
    while missed * _BEAT < seconds + _GRACE:
        if not select.select([0], [], [], _BEAT)[0]:
            missed += 1
        elif os.read(0, 4096):
            missed = 0
        else:
            return
    if os.getppid() == pid:
        print(f"ERROR: {name} has been frozen for {seconds:g} seconds, and is killed.", file=sys.stderr, flush=True)
        os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]))
