"""Every failure, in OpenAI's error shape."""

from typing import Any

import msgspec
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from spillgate.engine.errors import RequestError
from spillgate.server.generation import EngineGone, GenerationFailed

_TYPES = {401: "authentication_error", 404: "not_found_error", 500: "server_error", 503: "service_unavailable_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class ApiError(HTTPException):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message, _HEADERS.get(status))
        self.param, self.code = param, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status_code, "invalid_request_error")
        return {"error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return Response(msgspec.json.encode(self.body()), self.status_code, self.headers, "application/json")


# The last is a bug of ours: it is answered like the others, and then logged with its traceback.
HANDLED = HTTPException, RequestValidationError, RequestError, GenerationFailed, Exception


async def handle(_: Request, error: Exception) -> Response:
    return as_api_error(error).response()


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            converted = ApiError(error.status_code, error.detail)
            converted.headers = error.headers
            return converted
        case RequestValidationError():
            return _from_validation(error.errors()[0])
        case RequestError():
            return ApiError(400, str(error), param=error.param)
        case GenerationFailed():
            return ApiError(503 if isinstance(error, EngineGone) else 500, str(error))
    return ApiError(500, "The server failed; its log has the cause.")


def _from_validation(problem: dict[str, Any]) -> ApiError:
    if isinstance(cause := problem.get("ctx", {}).get("error"), RequestError):
        return as_api_error(cause)
    steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"][1:]]
    if not (param := "".join(steps).removeprefix(".")):
        return ApiError(400, "The body must be a JSON object, sent with `Content-Type: application/json`.")
    return ApiError(400, f"{param}: {cause or problem['msg']}", param=param)
