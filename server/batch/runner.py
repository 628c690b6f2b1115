"""Run a batch's lines through the server's own routes."""

import json
import logging
import sys
from contextlib import nullcontext
from typing import Any

from fastapi.routing import APIRoute
from tqdm import tqdm

from spillgate.server.batch.requests import Line
from spillgate.server.batch.results import Results
from spillgate.server.embedded import Embedded

logger = logging.getLogger(__name__)

MAX_LOGGED_FAILURES = 20
_BAR_IN_A_LOG = {"mininterval": 10, "miniters": 1, "bar_format": "{percentage:.0f}% {r_bar}\n"}


class Runner:
    def __init__(self, results: Results, total: int) -> None:
        self._results, self._total = results, total
        for line in results.missing:
            if line.fault:
                self._fail(line, line.fault)

    def run(self, server: Embedded, at_once: int | None) -> None:
        """Lines that begin alike run side by side, so their prefix is computed once however small the cache is."""
        lines = sorted(self._results.missing, key=lambda line: (line.url, line.body))
        # Those that take a body. The operator's, such as /sleep, take none.
        urls = [route.path for route in server.app.routes if isinstance(route, APIRoute) and route.body_field]
        style: dict[str, Any] = {} if sys.stderr.isatty() else _BAR_IN_A_LOG
        with tqdm(total=self._total, initial=self._total - len(lines), unit="line", smoothing=0, **style) as bar:

            async def answer(line: Line) -> None:
                if line.url in urls:
                    await self._post(server, line)
                else:
                    self._fail(line, f"url must be one of {', '.join(urls)}")
                bar.update()

            server.run(server.map(answer, lines, at_once))

    async def _post(self, server: Embedded, line: Line) -> None:
        status, reply = await server.ask(line.url, line.body)
        if status == 200:
            self._results.add(line, status, reply)
        else:
            self._fail(line, json.loads(reply)["error"]["message"], status, reply)

    def _fail(self, line: Line, cause: str, status: int | None = None, body: bytes = b"") -> None:
        self._results.add(line, status, body, cause)
        if self._results.failures <= MAX_LOGGED_FAILURES:
            with tqdm.external_write_mode(sys.stderr) if sys.stderr.isatty() else nullcontext():
                logger.warning("Line %d: %s", line.number, cause)
