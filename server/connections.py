"""Bounds on what a client can hold before a route sees its request: header bytes, and idle connections."""

import asyncio
import logging
import resource
from collections import OrderedDict
from contextlib import suppress
from typing import Any

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from spillgate.server.api.errors import ApiError
from spillgate.server.logs import Throttle

logger = logging.getLogger(__name__)

MAX_HEADER_BYTES = 2**16
MAX_CONNECTIONS = 2**14
_SPARE_FILES = 256  # for all else that the process opens, and for connections that are accepted together

_TOO_LARGE = ApiError(431, f"A request's line and headers may hold at most {MAX_HEADER_BYTES // 1024} KiB.")


class Connections:
    """At the limit, a newcomer takes the place of the connection that has owed us a request for longest."""

    def __init__(self) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(OSError, ValueError):  # services start with 1,024, and may ask for more
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_CONNECTIONS + _SPARE_FILES)), hard))
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.limit = min(MAX_CONNECTIONS, max(files - _SPARE_FILES, files // 2))
        self.idle: OrderedDict[_Protocol, None] = OrderedDict()
        self.log = Throttle(logger)

    def protocol(self, **settings: Any) -> "_Protocol":
        return _Protocol(self, **settings)


class _Protocol(HttpToolsProtocol):
    def __init__(self, all_of_them: Connections, **settings: Any) -> None:
        super().__init__(**settings)
        self._all = all_of_them
        self._unparsed = 0  # bytes since the last that ended a head or a request, or belonged to a body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._all.idle[self] = None
        if len(self.connections) > self._all.limit:
            self._all.log.warn(f"Closed an idle connection, as {self._all.limit:,} are open")
            oldest, _ = self._all.idle.popitem(last=False)
            self.connections.discard(oldest)
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.idle.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            if not (room := MAX_HEADER_BYTES - self._unparsed):
                self._refuse()
                return
            piece, data = data[:room], data[room:]
            self._unparsed += len(piece)
            self._unset_keepalive_if_required()
            try:
                self.parser.feed_data(piece)
            except HttpParserUpgrade as offer:
                data = self._decline_upgrade() + piece[offer.args[0] :] + data
            except HttpParserError:
                self._refuse_as_invalid()

    def _decline_upgrade(self) -> bytes:
        """The parser takes what follows an offer of another protocol, such as Java's of HTTP/2, for that protocol,
        which would lose the body. So a new parser is given the head again, without the offer.
        """
        method, version = self.parser.get_method(), self.parser.get_http_version()
        if method == b"CONNECT":
            self._refuse_as_invalid()
        self.parser = HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own has
        headers = b"".join(b"%b:%b\r\n" % header for header in self.headers if header[0] != b"upgrade")
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version.encode(), headers)

    def on_headers_complete(self) -> None:
        self._unparsed = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        if self in self._all.idle:
            self._all.idle.move_to_end(self)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unparsed = 0
        if self.parser.should_upgrade():
            return
        if not self.cycle.response_complete:
            self._all.idle.pop(self, None)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline and not self.transport.is_closing():
            self._all.idle[self] = None
        super().on_response_complete()

    def _refuse_as_invalid(self) -> None:
        self._all.log.warn("Refused a request that is not valid HTTP")
        self.send_400_response("Invalid HTTP request received.")

    def _refuse(self) -> None:
        self._all.log.warn(f"Refused a request: {_TOO_LARGE.detail}")
        body = bytes(_TOO_LARGE.response({}).body)
        head = (
            b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\nconnection: close\r\n"
        )
        self.transport.write(head + b"content-length: %d\r\n\r\n%b" % (len(body), body))
        self.transport.close()
