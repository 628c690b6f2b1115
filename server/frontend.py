"""The frontend's life: load the text tools, wait for the engine, serve, and stop."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
from collections.abc import Iterator, Sequence
from typing import Any

import uvicorn
import uvloop
from starlette.types import ASGIApp, Receive, Scope, Send

from spillgate.server.api.app import create_app
from spillgate.server.api.errors import ApiError
from spillgate.server.api.root_path import RootPath
from spillgate.server.config import ServerConfig
from spillgate.server.connections import Connections
from spillgate.server.ipc.pool import AnyClient, connect
from spillgate.server.ipc.processes import AnyProcess
from spillgate.server.serving.models import Models
from spillgate.server.serving.reports import log_activity, print_summary
from spillgate.server.serving.service import Service
from spillgate.server.text.loading import load_text_tools

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 620  # longer than the common proxies', so that they close idle connections first
FAREWELL_SECONDS = 2  # how long clients get to read their last bytes


def run(configs: list[ServerConfig], listener: socket.socket, process: AnyProcess) -> int:
    """Serve until a signal arrives or the engine dies, and return the exit code."""
    return uvloop.run(_Frontend(configs, listener, process).run())


class _Frontend:
    def __init__(self, configs: list[ServerConfig], listener: socket.socket, process: AnyProcess) -> None:
        self._configs, self._config, self._listener, self._process = configs, configs[0], listener, process
        self._text_tools = list(map(load_text_tools, configs))
        self._models: Models | None = None
        self._stop = asyncio.Event()

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._stop.set)
        loop.add_signal_handler(signal.SIGTERM, self._leave)
        async with _HttpServer(self._listener) as http, connect(self._process, len(self._configs)) as engines:
            serving = asyncio.create_task(self._serve(engines, http))
            died = asyncio.wrap_future(self._process.exit_code)
            endings: list[asyncio.Future[Any]] = [asyncio.create_task(self._stop.wait()), serving, died]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            if not serving.cancel():
                serving.result()  # it ends only by raising
            if self._stop.is_set():
                return 0
            logger.error("The engine process %s; shutting down.", self._process.fate)
            return 1

    async def _serve(self, engines: Sequence[AnyClient], http: "_HttpServer") -> None:
        parts = zip(self._configs, engines, self._text_tools, strict=True)
        services = [Service(config, await engine.ready(), engine, *tools) for config, engine, tools in parts]
        self._models = Models(services)
        for service in services:
            if not service.info.no_images:  # now, or its imports would hold up the streams
                await asyncio.to_thread(getattr, service, "images")
        app, prefix = create_app(*services), self._config.path_prefix
        http.app = RootPath(app, prefix) if prefix else app
        gc.freeze()  # a full collection of the libraries' objects would stall every stream
        print_summary(services, self._listener.getsockname())
        duties = []
        for service in services:
            duties += [service.engine.dispatch(), service.sleep.retry_waking()]
            if not service.config.disable_log_stats:
                duties.append(log_activity(service, is_alone=len(services) == 1))
            if seconds := service.config.idle_sleep_after:
                duties.append(service.sleep.when_idle(seconds))
        await asyncio.gather(*duties)

    def _leave(self) -> None:
        if self._models is None:
            self._stop.set()
        elif not (admission := self._models.first.admission).is_leaving:
            admission.is_leaving = True
            if delay := self._config.shutdown_delay:
                logger.info("Leaving: /ready fails, and requests are taken for %g s more.", delay)
            asyncio.get_running_loop().call_later(delay, self._drain, self._models)

    def _drain(self, models: Models) -> None:
        """Take no more work, and stop when the rest is done or its time is up."""

        def stop_if_done() -> None:
            if not models.choices:
                self._stop.set()

        for service in models:
            service.admission.drain(then=stop_if_done)
        if models.choices:
            seconds = self._config.shutdown_timeout
            logger.info("Draining: %d open choices have %g s to finish.", models.choices, seconds)
            asyncio.get_running_loop().call_later(seconds, self._stop.set)
        stop_if_done()


class _HttpServer(uvicorn.Server):
    """uvicorn as a context manager. It answers 503 until it is given the real `app`."""

    def __init__(self, listener: socket.socket) -> None:
        self.app: ASGIApp = ApiError(503, "The model is still loading.").response({})
        self._listener = listener
        super().__init__(
            uvicorn.Config(
                self._route,
                interface="asgi3",
                http=Connections().protocol,  # type: ignore[arg-type]  # it is only called
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
            )
        )

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `_Frontend` handles them, since the engine must hear of them too

    async def __aenter__(self) -> "_HttpServer":
        self._task = asyncio.create_task(self.serve([self._listener]))
        return self

    async def __aexit__(self, *_: object) -> None:
        self.should_exit = True
        await asyncio.wait([self._task], timeout=FAREWELL_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await self._task
