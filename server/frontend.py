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
from spillgate.server.config import ServerConfig
from spillgate.server.ipc.client import EngineClient
from spillgate.server.ipc.process import EngineProcess
from spillgate.server.metrics import Metrics
from spillgate.server.service import Service
from spillgate.server.summary import print_summary
from spillgate.server.text.loading import load_text_tools

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 620  # longer than the common proxies', so that they close idle connections first
FAREWELL_SECONDS = 2  # how long clients get to read their last bytes


def run(config: ServerConfig, listener: socket.socket, process: EngineProcess) -> int:
    """Serve until a signal arrives or the engine dies, and return the exit code."""
    tokenizer, template = load_text_tools(config)

    async def serve(engine: EngineClient, http: _HttpServer) -> None:
        info = await engine.ready()
        metrics = Metrics(config, info, lambda: engine.stats)
        http.app = create_app(Service(config, info, engine, tokenizer, template, metrics))
        gc.freeze()  # a full collection of the libraries' objects would stall every stream
        print_summary(config, info, listener.getsockname()[1])
        await engine.dispatch()

    async def supervise() -> int:
        signalled = _on_signal()
        async with _HttpServer(listener) as http, EngineClient(process) as engine:
            serving = asyncio.create_task(serve(engine, http))
            died = asyncio.wrap_future(process.exit_code)
            endings: list[asyncio.Future[Any]] = [signalled, serving, died]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            if not serving.cancel():
                serving.result()  # it ends only by raising
            if signalled.done():
                return 0
            logger.error("The engine process %s; shutting down.", _describe_exit(died.result()))
            return 1

    return uvloop.run(supervise())


def _on_signal() -> asyncio.Task[bool]:
    event = asyncio.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    return asyncio.create_task(event.wait())


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"


class _HttpServer(uvicorn.Server):
    """uvicorn as a context manager. It answers 503 until it is given the real `app`."""

    def __init__(self, listener: socket.socket) -> None:
        self.app: ASGIApp = ApiError(503, "The model is still loading.").response()
        self._listener = listener
        super().__init__(
            uvicorn.Config(
                self._route,
                interface="asgi3",
                http="httptools",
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
        yield  # `run` handles them, since the engine must hear of them too

    async def __aenter__(self) -> "_HttpServer":
        self._task = asyncio.create_task(self.serve([self._listener]))
        return self

    async def __aexit__(self, *_: object) -> None:
        self.should_exit = True
        await asyncio.wait([self._task], timeout=FAREWELL_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await self._task
