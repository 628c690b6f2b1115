"""Takes in a request's body, within limits."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import pydantic_core
from fastapi.routing import APIRoute
from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from spillgate.server.api.errors import ApiError, as_api_error

MAX_BODY_BYTES = 32 * 2**20
SPARE_VALUES = 2**20  # a body may hold this many JSON values beyond a context of token ids
_SMALL_BODY_BYTES = 2**15  # checked in less time than a hop to a thread is worth
MAX_UPLOAD_BYTES = 4 * MAX_BODY_BYTES  # in all the large bodies that have not been parsed yet


class Uploads:
    """When they outgrow their budget, the unfinished one that has been silent for longest is given up."""

    def __init__(self) -> None:
        self._bytes = 0
        self._unfinished: dict[_StrictJsonRequest, None] = {}

    def grow(self, upload: "_StrictJsonRequest", chunk: bytes) -> None:
        upload.received += chunk
        if len(upload.received) < _SMALL_BODY_BYTES:
            return
        self._bytes, upload.counted = self._bytes + len(upload.received) - upload.counted, len(upload.received)
        self._unfinished.pop(upload, None)
        self._unfinished[upload] = None
        while self._bytes > MAX_UPLOAD_BYTES:
            oldest = next(iter(self._unfinished))
            oldest.is_given_up = True
            self.release(oldest)

    def finish(self, upload: "_StrictJsonRequest") -> None:
        self._unfinished.pop(upload, None)

    def release(self, upload: "_StrictJsonRequest") -> None:
        self.finish(upload)
        self._bytes -= upload.counted
        upload.received, upload.counted = bytearray(), 0


class StrictJsonRoute(APIRoute):
    """Bounds the body's size and depth, and refuses lone surrogates, which no later stage could encode."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            strict = _StrictJsonRequest(request.scope, request.receive)
            strict.model = self.body_field and self.body_field.field_info.annotation
            try:
                return await handler(strict)
            finally:
                request.app.state.uploads.release(strict)

        return handle


class _StrictJsonRequest(Request):
    model: Any
    received: bytearray
    counted, is_given_up = 0, False

    __hash__, __eq__ = object.__hash__, object.__eq__  # a request is a mapping, and would be compared as one

    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            try:
                await self._receive_all(self.app.state.uploads, self.app.state.max_body_values)
            except ClientDisconnect:
                self.scope["has_left"] = True
                raise
            self._body, self.received = bytes(self.received), bytearray()
        return self._body

    async def _receive_all(self, uploads: Uploads, most_values: int) -> None:
        self.received, values = bytearray(), 0
        async for chunk in self.stream():
            if not self.is_given_up:
                uploads.grow(self, chunk)
            if self.is_given_up:
                raise ApiError(503, "Too many large requests are being sent at once.")
            # Parsing holds the GIL for a time that goes by values, not bytes. So count what can precede a value.
            values += len(chunk) - len(chunk.translate(None, b",[{"))
            if len(self.received) > MAX_BODY_BYTES:
                raise ApiError(413, f"The body may hold at most {MAX_BODY_BYTES // 2**20} MiB.")
            if values > most_values:
                raise ApiError(413, f"The body may hold at most {most_values:,} commas and opening brackets.")
        uploads.finish(self)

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
