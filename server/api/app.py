"""The routes that clients call, and what stands in front of them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from importlib.metadata import version
from itertools import islice
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, FastAPI, Header, Request
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from spillgate.server.api import (
    adapters,
    admin,
    anthropic,
    chat_completions,
    completions,
    errors,
    page,
    retrieval,
    tokens,
    transfer,
)
from spillgate.server.api.access import Access
from spillgate.server.api.bodies import ChatBody, CompletionBody, GenerationBody
from spillgate.server.api.errors import ApiError
from spillgate.server.api.fields import Int64
from spillgate.server.api.replies import Admitted, Json
from spillgate.server.api.request_log import MAX_ID_LENGTH, RequestLog
from spillgate.server.api.responses.body import ResponsesBody
from spillgate.server.api.responses.reply import respond_with_items
from spillgate.server.api.responses.store import Store
from spillgate.server.api.uploads import SPARE_VALUES, StrictJsonRoute, Uploads
from spillgate.server.serving.admission import MAX_CHOICES
from spillgate.server.serving.models import Models
from spillgate.server.serving.service import Service

RequestId = Annotated[str | None, Header(alias="X-Request-Id", max_length=MAX_ID_LENGTH)]
Priority = Annotated[Int64 | None, Header(alias="X-Vllm-Priority")]


def create_app(*services: Service) -> FastAPI:
    models, service = Models(services), services[0]
    app = FastAPI(title="Spillgate", version=version("spillgate"), docs_url=None, redoc_url=None)
    app.state.max_body_values = max(each.info.max_model_len for each in models) + SPARE_VALUES
    app.state.uploads = Uploads()
    app.router.route_class = StrictJsonRoute
    _add_routes(app.router, models)
    admin.add_routes(app.router, models)
    adapters.add_routes(app.router, models)
    page.add_route(app.router)
    for kind in errors.HANDLED:
        app.add_exception_handler(kind, errors.handle)
    if service.info.transfer_port is not None:
        app.add_middleware(transfer.ReleaseIfRefused, service.engine)
    app.add_middleware(Access, service.config)  # these are plain ASGI, which adds nothing to a token's cost
    app.add_middleware(RequestLog, service, {getattr(route, "path", "") for route in app.routes})
    if origins := service.config.allowed_origins:  # outermost, since a browser's preflight carries no key
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    return app


def _add_routes(router: APIRouter, models: Models) -> None:
    store, started = Store(int(models.first.config.response_store_size * 2**30)), int(time.time())

    def resolve(name: str | None, tasks: Collection[str] = ("generate",)) -> Service:
        if not name:
            return models.default(tasks)
        if name not in (known := models.by_name):
            message = f"The model `{name[:256]}` does not exist. This server has: {', '.join(islice(known, 20))}."
            raise ApiError(404, message, param="model", code="model_not_found")
        return known[name]

    def admit(service: Service, choices: int, priority: int, respond: Callable[[], Awaitable[Response]]) -> Response:
        admin.require_engine(service)
        return Admitted(service.admission.reserve(choices, priority), respond)

    def route(
        body: GenerationBody | retrieval.PoolingBody, http: Request, request_id: str | None, priority: int | None
    ) -> Service:
        """The model that it asks for. Its name, the headers and the caller are folded into `body`."""
        service = resolve(body.model, retrieval.tasks_for(body))
        retrieval.require_task(service, body)
        body.model = body.model or service.names[0]
        body.request_id = request_id or body.request_id or http.scope["request_id"]
        body.priority = body.priority if priority is None else priority
        body.cache_salt = http.scope["caller"].salt(body.cache_salt)
        return service

    def compute(model: str | None, work: Callable[[Service], Any]) -> Response:
        """Text work without the engine, which takes a place in the queue all the same."""
        service = resolve(model)

        async def respond() -> Response:
            reply = await asyncio.to_thread(lambda: msgspec.json.encode(work(service)))
            return Response(reply, media_type="application/json")

        return admit(service, 1, 0, respond)

    def describe(name: str, service: Service) -> Json:
        adapter = service.adapters.get(name)
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "spillgate",
            "root": adapter.path if adapter else service.config.model,
            "parent": service.names[0] if adapter else None,
            "max_model_len": service.info.max_model_len,
            "task": service.info.task,
        }

    @router.post("/v1/chat/completions")
    async def chat_completion(
        body: ChatBody, http: Request, request_id: RequestId = None, priority: Priority = None
    ) -> Response:
        service = route(body, http, request_id, priority)
        return admit(service, body.n, body.priority, lambda: chat_completions.respond(service, body))

    @router.post("/v1/completions")
    async def completion(
        body: CompletionBody, http: Request, request_id: RequestId = None, priority: Priority = None
    ) -> Response:
        service = route(body, http, request_id, priority)
        return admit(
            service,
            min(len(body.prompts) * body.n, MAX_CHOICES),
            body.priority,
            lambda: completions.respond(service, body),
        )

    @router.post("/v1/responses")
    async def response(body: ResponsesBody, http: Request, priority: Priority = None) -> Response:
        translated = await asyncio.to_thread(body.recalled_as_chat, store, caller := http.scope["caller"])
        service = route(translated, http, None, priority)
        return admit(
            service, 1, translated.priority, lambda: respond_with_items(service, body, translated, store, caller)
        )

    @router.post("/v1/responses/input_tokens")
    async def input_tokens(body: ResponsesBody, http: Request) -> Response:
        def count(service: Service) -> Json:
            prompt = tokens.of_chat(service, body.recalled_as_chat(store, http.scope["caller"]))
            return {"object": "response.input_tokens", "input_tokens": len(prompt)}

        return compute(body.model, count)

    @router.get("/v1/responses/{name}")
    async def stored_response(name: str, http: Request, stream: bool = False) -> Response:
        if stream:
            raise ApiError(400, "A stored response cannot be streamed again.", param="stream")
        return Response(store.get(http.scope["caller"], name, "response_id").response, media_type="application/json")

    @router.delete("/v1/responses/{name}")
    async def delete_response(name: str, http: Request) -> Json:
        store.delete(http.scope["caller"], name)
        return {"id": name, "object": "response.deleted", "deleted": True}

    @router.post("/v1/messages")
    async def message(body: anthropic.MessagesBody, http: Request, priority: Priority = None) -> Response:
        service = route(translated := await asyncio.to_thread(body.as_chat), http, None, priority)
        return admit(service, 1, translated.priority, lambda: anthropic.respond(service, translated))

    @router.post("/v1/embeddings")
    async def embeddings(
        body: retrieval.EmbeddingBody, http: Request, request_id: RequestId = None, priority: Priority = None
    ) -> Response:
        service = route(body, http, request_id, priority)
        return admit(service, len(body.inputs), body.priority, lambda: retrieval.embed(service, body))

    @router.post("/rerank")
    @router.post("/v1/rerank")
    @router.post("/v2/rerank")
    async def rerank(
        body: retrieval.RerankBody, http: Request, request_id: RequestId = None, priority: Priority = None
    ) -> Response:
        service = route(body, http, request_id, priority)
        return admit(service, len(body.documents), body.priority, lambda: retrieval.rerank(service, body))

    @router.post("/score")
    @router.post("/v1/score")
    async def score(
        body: retrieval.ScoreBody, http: Request, request_id: RequestId = None, priority: Priority = None
    ) -> Response:
        service = route(body, http, request_id, priority)
        return admit(service, len(body.documents), body.priority, lambda: retrieval.score(service, body))

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(body: anthropic.MessagesBody) -> Response:
        return compute(body.model, lambda service: {"input_tokens": len(tokens.of_chat(service, body.as_chat()))})

    @router.post("/tokenize")
    async def tokenize(body: tokens.TokenizeBody) -> Response:
        return compute(body.model, lambda service: tokens.tokenize(service, body))

    @router.post("/detokenize")
    async def detokenize(body: tokens.DetokenizeBody) -> Response:
        return compute(body.model, lambda service: tokens.detokenize(service, body))

    @router.post("/v1/watermark/detect")
    async def detect_watermark(body: tokens.DetectBody) -> Response:
        return compute(body.model, lambda service: tokens.detect_watermark(service, body))

    @router.get("/v1/models")
    async def list_models(http: Request) -> Json:
        admin.require_engine(models.first)
        cards = [describe(*each) for each in models.by_name.items()]
        return anthropic.list_models(cards) if errors.is_anthropic(http.scope) else {"object": "list", "data": cards}

    @router.get("/v1/models/{name:path}")
    async def model(name: str, http: Request) -> Json:
        card = describe(name or models.first.names[0], resolve(name))
        return anthropic.describe_model(card) if errors.is_anthropic(http.scope) else card
