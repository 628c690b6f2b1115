"""The frontend's life: load the text tools, wait for the engine, serve, and stop."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
from collections.abc import Iterator
from typing import Any

import uvicorn
import uvloop
from starlette.types import ASGIApp, Receive, Scope, Send

from spillgate.server.api.app import create_app
from spillgate.server.api.errors import ApiError
from spillgate.server.api.root_path import RootPath
from spillgate.server.config import ServerConfig
from spillgate.server.connections import Connections
from spillgate.server.ipc.client import EngineClient
from spillgate.server.ipc.process import EngineProcess
from spillgate.server.serving.admission import Admission
from spillgate.server.serving.reports import log_activity, print_summary
from spillgate.server.serving.service import Service
from spillgate.server.text.loading import load_text_tools

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 620  # longer than the common proxies', so that they close idle connections first
FAREWELL_SECONDS = 2  # how long clients get to read their last bytes


def run(config: ServerConfig, listener: socket.socket, process: EngineProcess) -> int:
    """Serve until a signal arrives or the engine dies, and return the exit code."""
    return uvloop.run(_Frontend(config, listener, process).run())


class _Frontend:
    def __init__(self, config: ServerConfig, listener: socket.socket, process: EngineProcess) -> None:
        self._config, self._listener, self._process = config, listener, process
        self._tokenizer, self._template = load_text_tools(config)
        self._service: Service | None = None
        self._stop = asyncio.Event()

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._stop.set)
        loop.add_signal_handler(signal.SIGTERM, self._leave)
        async with _HttpServer(self._listener) as http, EngineClient(self._process) as engine:
            serving = asyncio.create_task(self._serve(engine, http))
            died = asyncio.wrap_future(self._process.exit_code)
            endings: list[asyncio.Future[Any]] = [asyncio.create_task(self._stop.wait()), serving, died]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            if not serving.cancel():
                serving.result()  # it ends only by raising
            if self._stop.is_set():
                return 0
            logger.error("The engine process %s; shutting down.", self._process.fate)
            return 1

    async def _serve(self, engine: EngineClient, http: "_HttpServer") -> None:
        info = await engine.ready()
        self._service = service = Service(self._config, info, engine, self._tokenizer, self._template)
        if not info.no_images:  # now, or its imports would hold up the streams
            await asyncio.to_thread(getattr, service, "images")
        app, prefix = create_app(service), self._config.path_prefix
        http.app = RootPath(app, prefix) if prefix else app
        gc.freeze()  # a full collection of the libraries' objects would stall every stream
        print_summary(service, self._listener.getsockname())
        duties = [engine.dispatch(), service.sleep.retry_waking()]
        if not self._config.disable_log_stats:
            duties.append(log_activity(service))
        if seconds := self._config.idle_sleep_after:
            duties.append(service.sleep.when_idle(seconds))
        await asyncio.gather(*duties)

    def _leave(self) -> None:
        if self._service is None:
            self._stop.set()
        elif not (admission := self._service.admission).is_leaving:
            admission.is_leaving = True
            if delay := self._config.shutdown_delay:
                logger.info("Leaving: /ready fails, and requests are taken for %g s more.", delay)
            asyncio.get_running_loop().call_later(delay, self._drain, admission)

    def _drain(self, admission: Admission) -> None:
        """Take no more work, and stop when the rest is done or its time is up."""
        if not admission.choices:
            self._stop.set()
        else:
            seconds = self._config.shutdown_timeout
            logger.info("Draining: %d open choices have %g s to finish.", admission.choices, seconds)
            admission.drain(then=self._stop.set)
            asyncio.get_running_loop().call_later(seconds, self._stop.set)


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
