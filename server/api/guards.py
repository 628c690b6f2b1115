"""What a request passes on its way to a route. The middleware is plain ASGI, which adds nothing to a token's cost."""

import asyncio
import hashlib
import hmac
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

import pydantic_core
from fastapi.routing import APIRoute
from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spillgate.server.api.errors import ApiError, as_api_error

MAX_BODY_BYTES = 32 * 2**20
SPARE_VALUES = 2**20  # a body may hold this many JSON values beyond a context of token ids
_SMALL_BODY_BYTES = 2**15  # checked in less time than a hop to a thread is worth
OPEN_PATHS = {"/health", "/ready", "/metrics"}


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Iterable[str]) -> None:
        self._app = app
        self._digests = [_digest(key.encode()) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in OPEN_PATHS or any(map(self._accepts, _offered_keys(Headers(scope=scope)))):
            await self._app(scope, receive, send)
        else:
            refusal = ApiError(401, "Send a valid API key, as `Authorization: Bearer KEY`.", code="invalid_api_key")
            await refusal.response(scope["path"])(scope, receive, send)

    def _accepts(self, key: str) -> bool:
        # Digests are all of one length, and every key is tried, so the time taken tells nothing.
        offered = _digest(key.encode("latin-1").strip())
        return sum(hmac.compare_digest(offered, digest) for digest in self._digests) > 0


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
            strict = _StrictJsonRequest(request.scope, request.receive)
            strict.model = self.body_field and self.body_field.field_info.annotation
            return await handler(strict)

        return handle


class _StrictJsonRequest(Request):
    model: Any

    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            # Parsing holds the GIL for a time that goes by values, not bytes. So count what can precede a value.
            received, values, limit = bytearray(), 0, self.app.state.max_body_values
            async for chunk in self.stream():
                received += chunk
                values += len(chunk) - len(chunk.translate(None, b",[{"))
                if len(received) > MAX_BODY_BYTES:
                    raise ApiError(413, f"The body may hold at most {MAX_BODY_BYTES // 2**20} MiB.")
                if values > limit:
                    raise ApiError(413, f"The body may hold at most {limit:,} commas and opening brackets.")
            self._body = bytes(received)
        return self._body

    async def json(self) -> Any:
        content = await self.body()
        is_small = len(content) < _SMALL_BODY_BYTES
        return self._parse(content) if is_small else await asyncio.to_thread(self._validate, content)

    def _validate(self, content: bytes) -> Any:
        """FastAPI would do this on the event loop. It passes a finished model through."""
        try:
            return self.model.model_validate(self._parse(content))
        except ValidationError as error:
            raise as_api_error(error) from None

    def _parse(self, content: bytes) -> Any:
        try:
            parsed = pydantic_core.from_json(content.removeprefix(b"\xef\xbb\xbf"))
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}") from error
        if isinstance(parsed, dict):
            self.scope["kv_transfer_params"] = parsed.get("kv_transfer_params")  # needed even if the rest is invalid
        return parsed


def _offered_keys(headers: Headers) -> list[str]:
    """OpenAI's clients send a bearer token, and Anthropic's a header of their own."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
