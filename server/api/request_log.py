"""Names each request, counts it, and logs it if it was refused or the operator asks. No line holds a client's text."""

import logging
import time
from collections.abc import Collection
from uuid import uuid4

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spillgate.server.api.access import OPEN_PATHS
from spillgate.server.logs import Throttle
from spillgate.server.serving.service import Service

logger = logging.getLogger(__name__)

MAX_ID_LENGTH = 256
_METHODS = "GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"


class RequestLog:
    """Later stages leave the `refusal` and the `usage` in the scope."""

    def __init__(self, app: ASGIApp, service: Service, paths: Collection[str]) -> None:
        self._app, self._service, self._paths = app, service, paths
        self._refusals = Throttle(logger)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["request_id"] = Headers(scope=scope).get("x-request-id", "")[:MAX_ID_LENGTH] or uuid4().hex
        began, status = time.monotonic(), 500

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                header = b"x-request-id", scope["request_id"].encode("latin-1")
                status, message = message["status"], {**message, "headers": [*message["headers"], header]}
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            self._record(scope, status, time.monotonic() - began)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        # A client chooses its method and path, and each new label would be a time series for ever.
        handler = scope["path"] if scope["path"] in self._paths else getattr(scope.get("route"), "path", "none")
        method = scope["method"] if scope["method"] in _METHODS else "other"
        if scope.get("has_left"):
            status = 499  # as nginx has it
        self._service.metrics.http_requests.labels(method, f"{status // 100}xx", handler).inc()
        refusal, is_wanted = scope.get("refusal"), self._service.config.enable_log_requests
        if (handler in OPEN_PATHS and not refusal) or not (is_wanted or (refusal and status != 499)):
            return
        line = f"{method} {handler} {status} in {seconds:.3f} s, id {scope['request_id']!a}"
        if usage := scope.get("usage"):
            line += f", {usage.prompt_tokens} tokens in ({usage.cached_tokens} cached), {usage.completion_tokens} out"
        if refusal:
            line += f": {refusal.summary}"
        if is_wanted:
            logger.log(logging.WARNING if refusal else logging.INFO, "%s", line)
        else:
            self._refusals.warn(line)
