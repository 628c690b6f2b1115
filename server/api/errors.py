"""Every failure, in OpenAI's error shape."""

import re
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from spillgate.engine.errors import RequestError, WakeError
from spillgate.server.serving.admission import NotAdmitted
from spillgate.server.serving.generation import EngineGone, GenerationFailed

_TYPES = {401: "authentication_error", 404: "not_found_error", 500: "server_error", 503: "service_unavailable_error"}
_ANTHROPIC_TYPES = {403: "permission_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class ApiError(HTTPException):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message, _HEADERS.get(status))
        self.param, self.code = param, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status_code, "invalid_request_error")
        return {"error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status_code) or self.body()["error"]["type"]
        return {"type": "error", "error": {"type": kind, "message": self.detail}}

    @property
    def summary(self) -> str:
        """For the log. A message about a request's contents may quote them."""
        if self.status_code not in (400, 404):
            return str(self.detail)
        field = re.match(r"[\w.\[\]]{0,64}", self.param or "")
        return self.code or (f"bad {field[0]}" if field and field[0] else HTTPStatus(self.status_code).phrase)

    def response(self, scope: Scope) -> Response:
        scope["refusal"] = self
        body = self.anthropic_body() if is_anthropic(scope) else self.body()
        return Response(msgspec.json.encode(body), self.status_code, self.headers, "application/json")


def is_anthropic(scope: Scope) -> bool:
    """Whether the client expects Anthropic's shapes. Both APIs list their models at the same path."""
    has_header = any(name == b"anthropic-version" for name, _ in scope.get("headers", ()))
    return has_header or scope.get("path", "").startswith("/v1/messages")


# The last is a bug of ours: it is answered like the others, and then logged with its traceback.
HANDLED = (
    HTTPException,
    RequestValidationError,
    ValidationError,
    RequestError,
    GenerationFailed,
    NotAdmitted,
    WakeError,
    Exception,
)


async def handle(request: Request, error: Exception) -> Response:
    return as_api_error(error).response(request.scope)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            converted = ApiError(error.status_code, error.detail)
            converted.headers = error.headers
            return converted
        case RequestValidationError():
            return _from_validation(error.errors()[0], error.errors()[0]["loc"][1:])  # after "body" or "header"
        case ValidationError():
            problem = error.errors(include_input=False)[0]
            return _from_validation(problem, problem["loc"])
        case NotAdmitted() | WakeError():
            return ApiError(503, str(error))
        case RequestError():
            return ApiError(400, str(error), param=error.param)
        case GenerationFailed():
            return ApiError(503 if isinstance(error, EngineGone) else 500, str(error))
    return ApiError(500, "The server failed; its log has the cause.")


def _from_validation(problem: Mapping[str, Any], place: Sequence[str | int]) -> ApiError:
    if isinstance(cause := problem.get("ctx", {}).get("error"), RequestError):
        return as_api_error(cause)
    steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in place]
    if not (param := "".join(steps).removeprefix(".")):
        return ApiError(400, "The body must be a JSON object, sent with `Content-Type: application/json`.")
    return ApiError(400, f"{param}: {cause or problem['msg']}", param=param)
