"""The routes that clients call, and what stands in front of them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, FastAPI, Header
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from spillgate.server.api import (
    chat_completions,
    completions,
    errors,
    messages,
    operations,
    responses,
    tokens,
    transfer,
    watermark,
)
from spillgate.server.api.bodies import MAX_CHOICES, ChatBody, CompletionBody, GenerationBody, Int64
from spillgate.server.api.errors import ApiError
from spillgate.server.api.guards import SPARE_VALUES, EchoRequestId, RequireKey, StrictJsonRoute
from spillgate.server.api.replies import Admitted, Json
from spillgate.server.service import Service

RequestId = Annotated[str | None, Header(alias="X-Request-Id", max_length=256)]
Priority = Annotated[Int64 | None, Header(alias="X-Vllm-Priority")]


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="Spillgate", version=version("spillgate"), docs_url=None, redoc_url=None)
    app.state.max_body_values = service.info.max_model_len + SPARE_VALUES
    app.router.route_class = StrictJsonRoute
    _add_routes(app.router, service)
    operations.add_routes(app.router, service)
    for kind in errors.HANDLED:
        app.add_exception_handler(kind, errors.handle)
    if service.info.transfer_port is not None:
        app.add_middleware(transfer.ReleaseIfRefused, service.engine)
    if keys := service.config.accepted_keys:
        app.add_middleware(RequireKey, keys)
    app.add_middleware(EchoRequestId)
    if origins := service.config.allowed_origins:  # outermost, since a browser's preflight carries no key
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    return app


def _add_routes(router: APIRouter, service: Service) -> None:
    names, started = service.config.model_names, int(time.time())

    def resolve(name: str | None) -> str:
        if name and name not in names:
            message = f"The model `{name[:256]}` does not exist. This server has: {', '.join(names)}."
            raise ApiError(404, message, param="model", code="model_not_found")
        return name or names[0]

    def admit(choices: int, respond: Callable[[], Awaitable[Response]]) -> Response:
        operations.require_engine(service)
        return Admitted(service.admission, choices, respond)

    def complete(body: GenerationBody, request_id: str | None, priority: int | None) -> None:
        """Fold the headers and the model's name into `body`."""
        body.model = resolve(body.model)
        body.request_id = request_id or body.request_id
        body.priority = body.priority if priority is None else priority

    def compute(model: str | None, work: Callable[[], Any]) -> Response:
        """Text work without the engine, which takes a place in the queue all the same."""

        async def respond() -> Response:
            return Response(await asyncio.to_thread(lambda: msgspec.json.encode(work())), media_type="application/json")

        resolve(model)
        return admit(1, respond)

    def describe(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "spillgate",
            "root": service.config.model,
            "max_model_len": service.info.max_model_len,
        }

    @router.post("/v1/chat/completions")
    async def chat_completion(body: ChatBody, request_id: RequestId = None, priority: Priority = None) -> Response:
        complete(body, request_id, priority)
        return admit(body.n, lambda: chat_completions.respond(service, body))

    @router.post("/v1/completions")
    async def completion(body: CompletionBody, request_id: RequestId = None, priority: Priority = None) -> Response:
        complete(body, request_id, priority)
        return admit(min(len(body.prompts) * body.n, MAX_CHOICES), lambda: completions.respond(service, body))

    @router.post("/v1/responses")
    async def response(body: responses.ResponsesBody, priority: Priority = None) -> Response:
        complete(translated := await asyncio.to_thread(body.as_chat), None, priority)
        return admit(1, lambda: responses.respond(service, body, translated))

    @router.post("/v1/messages")
    async def message(body: messages.MessagesBody, priority: Priority = None) -> Response:
        complete(translated := await asyncio.to_thread(body.as_chat), None, priority)
        return admit(1, lambda: messages.respond(service, translated))

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(body: messages.MessagesBody) -> Response:
        return compute(body.model, lambda: {"input_tokens": len(tokens.of_chat(service, body.as_chat()))})

    @router.post("/tokenize")
    async def tokenize(body: tokens.TokenizeBody) -> Response:
        return compute(body.model, lambda: tokens.tokenize(service, body))

    @router.post("/detokenize")
    async def detokenize(body: tokens.DetokenizeBody) -> Response:
        return compute(body.model, lambda: tokens.detokenize(service, body))

    @router.post("/v1/watermark/detect")
    async def detect_watermark(body: watermark.DetectBody) -> Response:
        return compute(body.model, lambda: watermark.respond(service, body))

    @router.get("/v1/models")
    async def models() -> Json:
        operations.require_engine(service)
        return {"object": "list", "data": [describe(name) for name in names]}

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return describe(resolve(name))
