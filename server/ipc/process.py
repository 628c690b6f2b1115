"""Start and end the engine's process. This runs before the frontend's imports, so it keeps its own light."""

import contextlib
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path

from spillgate.engine.config import EngineConfig
from spillgate.server.config import ServerConfig

_MAX_TEMP_DIR_BYTES = 70  # a Unix socket's whole path must fit in about 100


class EngineProcess:
    """The child's stdin carries its config and then stays open: it reaches its end when we die, however we die."""

    def __init__(self) -> None:
        fits = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_DIR_BYTES
        self._folder = tempfile.mkdtemp(prefix="spillgate-", dir=None if fits else "/tmp")  # only this user may enter
        self.exit_code: Future[int] = Future()
        self.exit_code.set_running_or_notify_cancel()

        # Terminals and service managers signal both processes, but the frontend decides when the engine stops.
        # The child inherits this mask, so it is deaf from its first instruction. -P keeps the working directory
        # off its import path.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            command = [sys.executable, "-P", "-m", "spillgate.server.ipc.worker", self._folder]
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
            threading.Thread(target=lambda: self.exit_code.set_result(self._child.wait()), daemon=True).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def configure(self, *configs: ServerConfig, budget: int | None = None) -> None:
        """The child imports its libraries meanwhile, so it loses no time while the hub is asked."""
        from spillgate.engine.checkpoints import hub

        settings, snapshots = [], list[hub.Snapshot]()
        for config in configs:
            # Settled here for both processes, or the tokenizer and the weights could come from two commits.
            snapshots += hub.prefetch(config.source, config.tokenizer_source)
            config.read_recipe()  # it has files of its own to fetch
            everything = dataclasses.asdict(config)
            settings.append({field.name: everything[field.name] for field in dataclasses.fields(EngineConfig)})
        assert self._child.stdin
        with contextlib.suppress(BrokenPipeError):  # `exit_code` reports it
            orders = [settings, budget, configs[0].log_level, list(map(vars, snapshots))]
            self._child.stdin.write(json.dumps(orders, default=str).encode() + b"\n")

    def kill(self) -> None:
        self._child.kill()

    def address(self, model: int) -> str:
        return f"ipc://{self._folder}/{model}"

    @property
    def fate(self) -> str:
        """How it ended, in words."""
        if (code := self.exit_code.result()) == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory"
        return f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"

    def remove_socket_file(self, model: int) -> None:
        """A connection outlives its file. Removed early, it is not left behind even if both processes are killed."""
        with contextlib.suppress(OSError):  # the folder goes with the last
            Path(self._folder, str(model)).unlink()
            Path(self._folder).rmdir()

    def __enter__(self) -> "EngineProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.exit_code.result()
        assert self._child.stdin
        self._child.stdin.close()
        shutil.rmtree(self._folder, ignore_errors=True)
