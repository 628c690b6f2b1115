"""The routes."""

import time
from importlib.metadata import version
from typing import Annotated

from fastapi import FastAPI, Header
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from spillgate.server.api import chat, completions, errors
from spillgate.server.api.bodies import ChatBody, CompletionBody, GenerationBody, Int64
from spillgate.server.api.errors import ApiError
from spillgate.server.api.guards import EchoRequestId, RequireKey, StrictJsonRoute
from spillgate.server.api.replies import Json
from spillgate.server.service import Service

RequestId = Annotated[str | None, Header(alias="X-Request-Id", max_length=256)]
Priority = Annotated[Int64 | None, Header(alias="X-Vllm-Priority")]


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="Spillgate", version=version("spillgate"), docs_url=None, redoc_url=None)
    app.router.route_class = StrictJsonRoute
    for kind in errors.HANDLED:
        app.add_exception_handler(kind, errors.handle)
    if keys := service.config.accepted_keys:
        app.add_middleware(RequireKey, keys)
    app.add_middleware(EchoRequestId)
    names, started = service.config.model_names, int(time.time())

    def require_engine() -> None:
        if reason := service.engine.unavailable:
            raise ApiError(503, reason)

    def resolve(name: str | None) -> str:
        if name and name not in names:
            message = f"The model `{name}` does not exist. This server has: {', '.join(names)}."
            raise ApiError(404, message, param="model", code="model_not_found")
        return name or names[0]

    def admit(body: GenerationBody, request_id: str | None, priority: int | None) -> str:
        """Fold the headers into `body`, and return the model's name for the reply."""
        require_engine()
        body.request_id = request_id or body.request_id
        body.priority = body.priority if priority is None else priority
        return resolve(body.model)

    def describe(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "spillgate",
            "root": service.config.model,
            "max_model_len": service.info.max_model_len,
        }

    @app.post("/v1/chat/completions")
    async def chat_completion(body: ChatBody, request_id: RequestId = None, priority: Priority = None) -> Response:
        return await chat.respond(service, body, admit(body, request_id, priority))

    @app.post("/v1/completions")
    async def completion(body: CompletionBody, request_id: RequestId = None, priority: Priority = None) -> Response:
        return await completions.respond(service, body, admit(body, request_id, priority))

    @app.get("/v1/models")
    async def models() -> Json:
        require_engine()
        return {"object": "list", "data": [describe(name) for name in names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return describe(resolve(name))

    @app.get("/health")
    async def health() -> Response:
        require_engine()
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return app
