"""What a request passes on its way to a route. The middleware is plain ASGI, which adds nothing to a token's cost."""

import hashlib
import hmac
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

import pydantic_core
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spillgate.server.api.errors import ApiError

MAX_BODY_BYTES = 32 * 2**20
OPEN_PATHS = {"/health", "/metrics"}


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Iterable[str]) -> None:
        self._app = app
        self._digests = [_digest(key.encode()) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in OPEN_PATHS or self._accepts(Headers(scope=scope).get("authorization", "")):
            await self._app(scope, receive, send)
        else:
            refusal = ApiError(401, "Send a valid API key, as `Authorization: Bearer KEY`.", code="invalid_api_key")
            await refusal.response()(scope, receive, send)

    def _accepts(self, authorization: str) -> bool:
        # Digests are all of one length, and every key is tried, so the time taken tells nothing.
        scheme, _, token = authorization.encode("latin-1").partition(b" ")
        offered = _digest(token.strip())
        return sum(hmac.compare_digest(offered, digest) for digest in self._digests) > 0 and scheme.lower() == b"bearer"


class EchoRequestId:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        echoed = [header for header in scope["headers"] if header[0] == b"x-request-id"][:1]

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], *echoed]}
            await send(message)

        await self._app(scope, receive, send_with_id if echoed else send)


class StrictJsonRoute(APIRoute):
    """Bounds the body's size and depth, and refuses lone surrogates, which no later stage could encode."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            return await handler(_StrictJsonRequest(request.scope, request.receive))

        return handle


class _StrictJsonRequest(Request):
    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            received = bytearray()
            async for chunk in self.stream():
                received += chunk
                if len(received) > MAX_BODY_BYTES:
                    raise ApiError(413, f"The body may hold at most {MAX_BODY_BYTES // 2**20} MiB.")
            self._body = bytes(received)
        return self._body

    async def json(self) -> Any:
        try:
            return pydantic_core.from_json((await self.body()).removeprefix(b"\xef\xbb\xbf"))
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}") from error


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
