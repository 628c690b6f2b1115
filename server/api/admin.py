"""The routes that operators, probes and routers call."""

import asyncio
import time
from importlib.metadata import version
from typing import Annotated, Literal
from uuid import uuid4

from fastapi import APIRouter, Query
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from spillgate.engine.api import Request, SamplingParams
from spillgate.server.api.errors import ApiError
from spillgate.server.api.replies import Json
from spillgate.server.serving.generation import Generation, GenerationFailed, TextRules
from spillgate.server.serving.metrics import render
from spillgate.server.serving.models import Models
from spillgate.server.serving.service import Service
from spillgate.server.serving.sleep import StillInUse

_MOST_URGENT = -(2**63)


def require_engine(service: Service) -> None:
    if reason := service.engine.unavailable:
        raise ApiError(503, reason)


def require_operator(models: Models, http: HttpRequest) -> None:
    if not http.scope["caller"].is_operator:
        has_key = models.first.config.accepted_admin_key
        remedy = "Send the server's admin key." if has_key else "Start it with an --admin-key."
        raise ApiError(403, f"This route is for the server's operator. {remedy}")
    require_engine(models.first)


def add_routes(router: APIRouter, models: Models) -> None:
    """Each is for all the models at once."""
    config = models.first.config

    def require_sleep_mode(http: HttpRequest) -> None:
        require_operator(models, http)
        if not config.enable_sleep_mode:
            raise ApiError(403, "This server was started with --no-enable-sleep-mode.")

    @router.get("/health")
    async def health() -> Response:
        for service in models:
            require_engine(service)
            if service.sleep.wake_error:
                raise ApiError(503, service.sleep.wake_error)
            if (seconds := service.engine.silent_seconds) > service.config.stall_timeout:
                raise ApiError(503, f"The engine has not finished a step for {seconds:.0f} s.")
        return Response()

    @router.get("/ready")
    async def ready() -> Response:
        if models.first.admission.is_leaving:
            raise ApiError(503, "The server is shutting down.")
        return await health()

    @router.get("/health_generate")
    async def health_generate() -> Response:
        await health()
        for service in models:  # a probe brings no model back
            if not service.sleep.has_begun and service.engine.stats.residency.is_whole:
                await _probe(service)
        return Response()

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(
            render(each for service in models for each in service.engine_metrics), media_type=CONTENT_TYPE_LATEST
        )

    @router.get("/version")
    async def server_version() -> Json:
        return {"version": version("spillgate")}

    @router.get("/load")
    @router.get("/get_load")
    async def load() -> Json:
        return dict.fromkeys(("server_load", "load"), models.choices)

    @router.post("/reset_prefix_cache")
    @router.post("/flush_cache")
    async def reset_prefix_cache(http: HttpRequest) -> Response:
        require_operator(models, http)
        by_model = await asyncio.gather(*(service.engine.reset_prefix_cache() for service in models))
        if left := dict.fromkeys(tier for tiers in by_model for tier in tiers):
            raise ApiError(503, f"These tiers may still hold pages: {', '.join(left)}. Ask again until that ends.")
        return Response()

    @router.post("/sleep")
    async def sleep(
        http: HttpRequest, level: Annotated[int, Query(ge=1, le=2)] = 1, mode: Literal["wait", "abort"] = "wait"
    ) -> Response:
        """vLLM's two levels are one here: the weights always come back from their files, or from a daemon."""
        require_sleep_mode(http)
        for service in models if mode == "abort" else ():
            service.engine.fail_requests("The server was put to sleep.")
        try:
            await asyncio.gather(*(service.sleep.begin() for service in models))
        except StillInUse as error:
            raise ApiError(409, str(error)) from error
        require_engine(models.first)
        return Response()

    @router.post("/wake_up")
    async def wake_up(http: HttpRequest) -> Response:
        require_sleep_mode(http)
        for service in models:
            async with service.sleep.kept_awake():
                require_engine(service)
        return Response()

    @router.get("/is_sleeping")
    async def is_sleeping() -> Json:
        return {"is_sleeping": all(service.engine.stats.is_sleeping for service in models)}


async def _probe(service: Service) -> None:
    sampling = SamplingParams(max_tokens=int(service.info.task == "generate"))
    request = Request(id=uuid4().hex, prompt=[0], sampling=sampling, priority=_MOST_URGENT)
    try:
        async with service.sleep.kept_awake(is_probe=True):
            probe = Generation(service, [request], TextRules(), time.monotonic())
            with service.admission.reserve(1, _MOST_URGENT), probe:
                await asyncio.wait_for(probe.collect(), service.config.stall_timeout)
    except (GenerationFailed, TimeoutError) as error:
        raise ApiError(503, str(error) or "The engine gave no token in time.") from error
