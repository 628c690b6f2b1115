"""One data-parallel engine as the frontend knows it, through as many processes as it takes."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import replace

import msgspec
import zmq

from spillgate.engine.api import EngineInfo, EngineStats
from spillgate.engine.errors import StartupError
from spillgate.server.ipc.client import EngineClient
from spillgate.server.ipc.process import EngineProcess
from spillgate.server.ipc.processes import EngineProcesses
from spillgate.server.ipc.remote import JOIN_SECONDS, RemoteProcess

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.2


class Member:
    info: EngineInfo
    client: EngineClient

    def __init__(self, processes: EngineProcesses, number: int) -> None:
        self.number, self.restarts, self.is_up = number, 0, False
        self.clock_offset = 0.0  # from its machine's monotonic clock to ours
        self.transfer_host: str | None = None  # if it is on another machine
        self._processes, self._config = processes, processes.config
        self._process: EngineProcess | RemoteProcess | None = None
        self._tasks: list[asyncio.Task[object]] = []

    @property
    def stats(self) -> EngineStats:
        """One that is down has no gauges to show, and its totals begin again."""
        stats = self.client.stats if self.is_up else EngineStats(is_up=False)
        return replace(stats, restarts=self.restarts) if self.restarts else stats

    async def start(self) -> None:
        """Raises StartupError. After that, or once `ended` has returned, call `stop`."""
        processes, number = self._processes, self.number
        if number not in processes.local:
            self._process = RemoteProcess(self._config, number)
        elif self._process:
            await asyncio.wrap_future(self._process.exit_code)  # only then is its memory free
            self._process = processes.restart(number)
        else:
            self._process = processes.local[number]
        try:
            self.client = EngineClient(self._process, patience=self._config.patience)
        except zmq.ZMQError as error:
            raise StartupError(
                f"cannot listen for engine {number} on {self._process.address(0)}: {zmq.strerror(error.errno or 0)}; "
                "pick other ports with --data-parallel-rpc-port"
            ) from error
        if isinstance(self._process, RemoteProcess):
            await self._greet()
        ready, watch = asyncio.create_task(self.client.ready()), asyncio.create_task(self._watch())
        self._tasks = [watch, ready]
        await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        if not ready.done():
            raise StartupError(f"engine {number} {watch.result()}")
        self.info = ready.result()
        self._tasks.append(asyncio.create_task(self.client.dispatch()))

    async def ended(self) -> str:
        """Wait until it dies, freezes or stalls, and say how."""
        watch, _, dispatch = self._tasks
        while not (await asyncio.wait([watch, dispatch], timeout=1, return_when=asyncio.FIRST_COMPLETED))[0]:
            if self._processes.are_replaceable and self.client.silent_seconds > self._config.stall_timeout:
                return f"has not finished a step for {self._config.stall_timeout:g} s"
        if watch.done():
            return str(watch.result())
        if not isinstance(dispatch.exception(), msgspec.DecodeError):
            dispatch.result()
        return "has sent what is no report"

    def stop(self, reason: str) -> None:
        """Fail its requests, and free what its process holds."""
        self.is_up = False
        for task in self._tasks:
            task.cancel()
        if hasattr(self, "client"):
            self.client.abandon(reason)
        if isinstance(self._process, EngineProcess):
            self._process.kill()

    async def close(self) -> None:
        """Let it write its tiers first, if it is running."""
        if hasattr(self, "client"):
            await self.client.__aexit__()
        for task in self._tasks:
            task.cancel()

    async def _greet(self) -> None:
        logger.info("Waiting for engine %d to join.", self.number)
        try:
            hello = await asyncio.wait_for(self.client.hello(), None if hasattr(self, "info") else JOIN_SECONDS)
        except (TimeoutError, msgspec.DecodeError) as error:
            raise StartupError(
                f"engine {self.number} has not joined; it must run this release, and reach --data-parallel-rpc-port"
            ) from error
        ours = self._config.shared_settings()
        if name := next((name for name in ours if hello.settings.get(name) != ours[name]), None):
            raise StartupError(f"{name} is {ours[name]} here, but {hello.settings.get(name)} for engine {self.number}")
        self.clock_offset, self.transfer_host = time.monotonic() - hello.clock, hello.transfer_host

    async def _watch(self) -> str:
        """A connection ends with its process, and also when that has answered no heartbeat for a while."""
        process, client = self._process, self.client
        assert process
        exited, was_connected = asyncio.wrap_future(process.exit_code), isinstance(process, RemoteProcess)
        while not exited.done() and (client.is_connected or not was_connected):
            was_connected |= client.is_connected
            await asyncio.wait([exited], timeout=_WATCH_SECONDS)
        if isinstance(process, RemoteProcess):
            process.exit_code.set_result(1)
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(exited), 2)
            return process.fate
        return f"has been silent for {self._config.patience:g} s"
