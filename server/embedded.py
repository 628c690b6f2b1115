"""The server without a socket, inside another program: a batch, a chat in the terminal, or a user's script."""

import asyncio
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from fastapi import FastAPI
from starlette.types import Message

from spillgate.engine.errors import StartupError
from spillgate.server.api.app import create_app
from spillgate.server.config import ServerConfig
from spillgate.server.ipc.pool import AnyClient, connect
from spillgate.server.ipc.processes import AnyProcess, start_engines
from spillgate.server.serving.generation import EngineGone
from spillgate.server.serving.service import Service
from spillgate.server.text.loading import load_text_tools

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Embedded:
    """Its event loop has a thread of its own, so the caller may have none, or be running one as a notebook is."""

    def __init__(self, config: ServerConfig) -> None:
        if config.torchrun_rank is not None:
            raise StartupError("only `spillgate serve` runs under torchrun; without it, the ranks start by themselves")
        config = replace(config, max_num_queued_reqs=2**62)  # the one caller bounds its own work
        self._pid, self._stop, self._ended = os.getpid(), Future[None](), Future[None]()  # cancelling `_stop` stops it
        with ExitStack() as cleanup:
            cleanup.push(process := start_engines(config))
            process.configure(config)
            tokenizer, template = load_text_tools(config)
            started = Future[Service]()

            async def serve(engine: AnyClient) -> None:
                self._loop = asyncio.get_running_loop()
                started.set_result(Service(config, await engine.ready(), engine, tokenizer, template))
                await engine.dispatch()

            self._thread = threading.Thread(target=self._live, args=(process, serve), name="spillgate", daemon=True)
            self._thread.start()
            cleanup.callback(self.close)
            wait([started, self._ended], return_when=FIRST_COMPLETED)  # type: ignore[arg-type]
            if not started.done():
                raise self._ended.exception() or StartupError(f"the engine's process {process.fate}")
            self.service = started.result()
            cleanup.pop_all()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for `work`. Ctrl-C cancels it, and leaves the model loaded."""
        if os.getpid() != self._pid:
            work.close()
            raise EngineGone("The model belongs to the process that loaded it.")
        if self.service.engine.unavailable:
            work.close()
        else:
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
            try:
                wait([future, self._ended], return_when=FIRST_COMPLETED)  # type: ignore[arg-type]
            finally:
                is_unfinished = future.cancel()
            if not is_unfinished:
                return future.result()
        raise EngineGone("The model was closed." if self._stop.cancelled() else "The engine has died.")

    @cached_property
    def app(self) -> FastAPI:
        return create_app(self.service)

    async def post(self, path: str, body: bytes, write: Callable[[bytes], object]) -> int:
        """Call a route as a client would. Its reply goes to `write` as it comes, and its status is returned."""
        headers = [(b"content-type", b"application/json")]
        headers += [(b"x-api-key", key.encode()) for key in self.service.config.accepted_keys[:1]]
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
        inbox, status = asyncio.Queue[Message](), 500
        inbox.put_nowait({"type": "http.request", "body": body})

        async def send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            write(message.get("body", b""))

        try:
            await self.app(scope, inbox.get, send)
        except Exception:  # it has been answered with a 500, and must cost no other request
            logger.exception("A request failed.")
        return status

    async def ask(self, path: str, body: bytes) -> tuple[int, bytes]:
        """The status and the whole reply. A 503 is no answer to the request: it is sent again, or raises EngineGone."""
        while (status := await self.post(path, body, (reply := bytearray()).extend)) == 503:
            if reason := self.service.engine.unavailable or self.service.sleep.wake_error:
                raise EngineGone(reason)
            await asyncio.sleep(0.1)  # too many large bodies at once
        return status, bytes(reply)

    async def map(self, work: Callable[[T], Awaitable[None]], items: Iterable[T], at_once: int | None = None) -> None:
        """In order, and with enough under way that the engine never runs dry. The first failure ends it all."""
        remaining = iter(items)

        async def take_turns() -> None:
            for item in remaining:
                await work(item)

        tasks = [asyncio.create_task(take_turns()) for _ in range(at_once or 2 * self.service.slots)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def close(self) -> None:
        """Returns when the engine's process has ended. It may be called again, and from a finalizer on any thread."""
        if os.getpid() == self._pid:
            self._stop.cancel()
            if threading.current_thread() is not self._thread:
                wait([self._ended])

    def _live(self, process: AnyProcess, serve: Callable[[AnyClient], Coroutine[Any, Any, None]]) -> None:
        async def until_stopped() -> None:
            async with connect(process) as (engine,):
                serving = asyncio.create_task(serve(engine))
                endings: list[asyncio.Future[Any]] = [serving, asyncio.wrap_future(process.exit_code)]
                await asyncio.wait([*endings, asyncio.wrap_future(self._stop)], return_when=asyncio.FIRST_COMPLETED)
                if not serving.cancel():
                    serving.result()  # it ends only by raising

        with asyncio.Runner() as runner:
            try:
                with process:
                    runner.run(until_stopped())
                self._ended.set_result(None)
            except Exception as error:
                self._ended.set_exception(error)

    def __enter__(self) -> "Embedded":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
