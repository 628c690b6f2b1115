"""The frontend's end of the channel to the engine."""

import asyncio
import contextlib
from typing import Protocol

import zmq
import zmq.asyncio

from spillgate.engine.api import EngineInfo, EngineStats, Output, Request
from spillgate.engine.errors import StartupError
from spillgate.server.ipc import messages
from spillgate.server.ipc.process import EngineProcess

SHUTDOWN_SECONDS = 5  # the engine is killed if its last step and clean-up take longer


class Listener(Protocol):
    def on_output(self, output: Output) -> None: ...

    def on_engine_gone(self, reason: str) -> None: ...


class EngineClient:
    def __init__(self, process: EngineProcess) -> None:
        self.stats = EngineStats()
        self.unavailable: str | None = "The model is still loading."  # why no request can run, if none can
        self._process = process
        self._listeners: dict[str, Listener] = {}
        self._context = zmq.asyncio.Context()
        self._socket = messages.open_socket(self._context)
        self._socket.bind(process.address)

    async def ready(self) -> EngineInfo:
        greeting: messages.Ready | messages.StartupFailed = messages.decode_greeting(await self._socket.recv())
        self._process.remove_socket_file()
        if isinstance(greeting, messages.StartupFailed):
            raise StartupError(greeting.reason)
        self.unavailable = None
        return greeting.info

    async def dispatch(self) -> None:
        """Hand each step's outputs to their listeners, for ever."""
        while True:
            step = messages.decode_step(await self._socket.recv())
            self.stats = step.stats
            for output in step.outputs:
                if listener := self._listeners.get(output.request_id):
                    listener.on_output(output)
            await asyncio.sleep(0)  # `recv` does not yield while messages are waiting

    def add(self, requests: list[Request], listener: Listener) -> None:
        """Run `requests`. `listener` hears of each until it is released."""
        if self.unavailable:
            listener.on_engine_gone(self.unavailable)
            return
        self._send(messages.Add(requests))
        self._listeners.update((request.id, listener) for request in requests)

    def abort(self, request_id: str, index: int | None = None) -> None:
        """Outputs that are already on their way still arrive."""
        self._send(messages.Abort(request_id, index))

    def release(self, request_id: str) -> None:
        self._listeners.pop(request_id, None)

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
        self.unavailable = "The engine has died." if self._process.exit_code.done() else "The server is shutting down."
        for listener in set(self._listeners.values()):
            listener.on_engine_gone(self.unavailable)
        if was_running:
            await asyncio.wait([asyncio.wrap_future(self._process.exit_code)], timeout=SHUTDOWN_SECONDS)
        self._context.destroy()
