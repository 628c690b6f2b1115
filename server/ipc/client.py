"""The frontend's end of the channel to the engine."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future
from typing import Protocol

import zmq
import zmq.asyncio

from spillgate.engine.api import EngineInfo, EngineStats, Output, RemoteHold, Request
from spillgate.engine.errors import StartupError, WakeError
from spillgate.server.grammar.budget import ThinkingBudget
from spillgate.server.ipc import messages
from spillgate.server.ipc.process import EngineProcess

RESET_SECONDS = 20
SHUTDOWN_SECONDS = 30  # the engine is killed if its last step and the flush of its tiers (up to 25 s) take longer


class Listener(Protocol):
    def on_compiled(self, error: str | None) -> None: ...

    def on_output(self, output: Output) -> None: ...

    def on_engine_gone(self, reason: str) -> None: ...


class Process(Protocol):
    exit_code: Future[int]

    def address(self, model: int) -> str: ...

    def remove_socket_file(self, model: int) -> None: ...


class EngineClient:
    def __init__(self, process: Process, model: int = 0, patience: float | None = None) -> None:
        """Each of the process's models has a channel of its own."""
        self.stats = EngineStats()
        self.unavailable: str | None = "The model is still loading."  # why no request can run, if none can
        self._process, self._model = process, model
        self._listeners: dict[str, Listener] = {}
        self._due_since: float | None = None
        self._resets = 0
        self._settled: asyncio.Queue[str | None] = asyncio.Queue()
        self._context = zmq.asyncio.Context()
        self._socket = messages.open_socket(self._context, patience)
        self._socket.ipv6 = "[" in process.address(model)
        self._socket.bind(process.address(model))

    async def hello(self) -> messages.Hello:
        return messages.decode_hello(await self._socket.recv())

    async def ready(self) -> EngineInfo:
        greeting: messages.Ready | messages.StartupFailed = messages.decode_greeting(await self._socket.recv())
        self._process.remove_socket_file(self._model)
        if isinstance(greeting, messages.StartupFailed):
            raise StartupError(greeting.reason)
        self.unavailable, self.stats = None, greeting.stats
        return greeting.info

    @property
    def is_connected(self) -> bool:
        return bool(int(self._socket.get(zmq.EVENTS)) & zmq.POLLOUT)

    @property
    def silent_seconds(self) -> float:
        """How long the engine has had work without a word."""
        return 0 if self._due_since is None else time.monotonic() - self._due_since

    async def dispatch(self) -> None:
        """Hand what the engine reports to its listeners, for ever."""
        while True:
            match messages.decode_report(await self._socket.recv()):
                case messages.Step(outputs, stats, busy):
                    self.stats, self._due_since = stats, time.monotonic() if busy else None
                    for output in outputs:
                        if listener := self._listeners.get(output.request_id):
                            listener.on_output(output)
                case messages.Compiled(request_id, error) if request_id in self._listeners:
                    self._listeners[request_id].on_compiled(error)
                case messages.Settled(stats, error):
                    self.stats = stats
                    self._settled.put_nowait(error)
            await asyncio.sleep(0)  # `recv` does not yield while messages are waiting

    def add(
        self, requests: list[Request], grammar: str | None, listener: Listener, budget: ThinkingBudget | None = None
    ) -> None:
        """Run `requests`. `listener` hears of each until it is removed."""
        if self.unavailable:
            listener.on_engine_gone(self.unavailable)
            return
        self._send(messages.Add(requests, grammar, budget))
        self._listeners.update((request.id, listener) for request in requests)
        self._due_since = self._due_since or time.monotonic()

    async def reset_prefix_cache(self) -> list[str]:
        """Returns the tiers that are not empty yet. Commands keep their order, so no later request hits old pages."""
        self._send(messages.ResetCache())
        self._resets = ours = self._resets + 1
        deadline = time.monotonic() + RESET_SECONDS
        while True:
            states = {
                name: tier.reset if self.stats.resets >= ours else "running" for name, tier in self.stats.tiers.items()
            }
            if "running" not in states.values() or time.monotonic() > deadline or self.unavailable:
                return [name for name, state in states.items() if state != "done"]
            await asyncio.sleep(0.01)

    def release_hold(self, hold: RemoteHold | str) -> None:
        self._send(messages.Release(hold))

    async def sleep(self) -> None:
        await self._settle(messages.Sleep())

    async def wake_up(self) -> None:
        if error := await self._settle(messages.WakeUp()):
            raise WakeError(error)

    def fail_requests(self, reason: str) -> None:
        for listener in set(self._listeners.values()):
            listener.on_engine_gone(reason)

    def abandon(self, reason: str) -> None:
        """Give up on an engine that has died, or seems to have."""
        self._end(reason)
        self._context.destroy()

    def abort(self, request_id: str, index: int | None = None) -> None:
        """Outputs that are already on their way still arrive."""
        self._send(messages.Abort(request_id, index))

    def remove_listener(self, request_id: str) -> None:
        self._listeners.pop(request_id, None)

    def _end(self, reason: str) -> None:
        self.unavailable = reason
        self.fail_requests(reason)
        self._settled.put_nowait(reason)

    async def _settle(self, command: messages.Command) -> str | None:
        self._send(command)
        return self.unavailable or await self._settled.get()

    def _send(self, command: messages.Command) -> None:
        if not self.unavailable:
            sent = asyncio.ensure_future(self._socket.send(messages.encode(command), zmq.DONTWAIT))
            with contextlib.suppress(zmq.Again):  # the engine has just died, and `__aexit__` is about to say so
                sent.result()  # with DONTWAIT, it is already done

    async def __aenter__(self) -> "EngineClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        """Fail the open requests, and let a running engine close."""
        was_running = not self.unavailable
        self._send(messages.Shutdown())
        self._end("The engine has died." if self._process.exit_code.done() else "The server is shutting down.")
        if was_running:
            await asyncio.wait([asyncio.wrap_future(self._process.exit_code)], timeout=SHUTDOWN_SECONDS)
        self._context.destroy()


@contextlib.asynccontextmanager
async def connect(process: EngineProcess, models: int) -> AsyncIterator[list[EngineClient]]:
    clients = [EngineClient(process, model) for model in range(models)]
    try:
        yield clients
    finally:  # together, as the first to leave ends the process
        await asyncio.gather(*(client.__aexit__() for client in clients))
