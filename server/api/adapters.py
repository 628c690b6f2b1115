"""Adapters as models that a request can name, and vLLM's routes that load and unload them."""

import asyncio
import time
from typing import Annotated
from uuid import uuid4

from fastapi import APIRouter
from pydantic import Field
from starlette.requests import Request as HttpRequest
from starlette.responses import PlainTextResponse, Response

from spillgate.engine.api import Adapter, Request, SamplingParams
from spillgate.engine.checkpoints import hub
from spillgate.engine.config import ADAPTER_NAME
from spillgate.engine.errors import StartupError
from spillgate.server.api import admin
from spillgate.server.api.errors import ApiError
from spillgate.server.api.fields import Body
from spillgate.server.serving.generation import EngineGone, Generation, GenerationFailed, TextRules
from spillgate.server.serving.models import Models
from spillgate.server.serving.service import Service

Name = Annotated[str, Field(pattern=f"^{ADAPTER_NAME}$")]


class UnloadBody(Body):
    lora_name: Name


class LoadBody(UnloadBody):
    lora_path: Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
    load_inplace: bool = False
    base_model_name: str | None = None  # with several models that take adapters


def adapter_for(service: Service, name: str | None) -> Adapter | None:
    """It may have been unloaded since the request was routed."""
    if not name or name in service.config.model_names:
        return None
    if not (adapter := service.adapters.get(name)):
        raise _unknown(name, "model")
    return adapter


def add_routes(router: APIRouter, models: Models) -> None:
    def require_updating(http: HttpRequest) -> None:
        admin.require_operator(models, http)
        if not models.first.config.updates_adapters:
            raise ApiError(403, "Start this server with --allow-runtime-lora-updating to load and unload adapters.")

    def base_for(body: LoadBody) -> Service:
        name, owner = body.lora_name, models.by_name.get(body.lora_name)
        if owner and name not in owner.adapters:
            raise ApiError(400, f"`{name}` is the name of a model.", param="lora_name")
        if owner and not body.load_inplace:
            raise ApiError(
                400, f"The adapter `{name}` is already loaded; set load_inplace to replace it.", param="lora_name"
            )
        bases = [each for each in ([owner] if owner else models) if each.info.takes_adapters]
        bases = [each for each in bases if body.base_model_name in (None, *each.config.model_names)]
        if len(bases) > 1:
            raise ApiError(400, "Several models take adapters; name one as base_model_name.", param="base_model_name")
        if not bases:
            raise ApiError(400, "No such model was started with --enable-lora.", param="base_model_name")
        return bases[0]

    @router.post("/v1/load_lora_adapter", tags=["operator"])
    async def load(body: LoadBody, http: HttpRequest) -> Response:
        require_updating(http)
        service, name = base_for(body), body.lora_name
        try:
            folder = await asyncio.to_thread(hub.fetch_adapter, body.lora_path, service.config.source)
        except StartupError as error:
            raise ApiError(404, f"The adapter {name} cannot be used: {error}.", param="lora_path") from error
        await _try_out(service, adapter := Adapter(name, str(folder), uuid4().hex))
        base_for(body)  # another call may have taken the name meanwhile
        service.adapters[name] = adapter
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    @router.post("/v1/unload_lora_adapter", tags=["operator"])
    async def unload(body: UnloadBody, http: HttpRequest) -> Response:
        """Requests that have it go on. Its pages age out like any others."""
        require_updating(http)
        if not any(service.adapters.pop(body.lora_name, None) for service in models):
            raise _unknown(body.lora_name, "lora_name")
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


async def _try_out(service: Service, adapter: Adapter) -> None:
    """One token takes it all the way, and leaves it on the device."""
    sampling = SamplingParams(max_tokens=int(service.info.task == "generate"))
    request = Request(id=uuid4().hex, prompt=[0], sampling=sampling, adapter=adapter)
    try:
        async with service.sleep.kept_awake():
            with service.admission.reserve(1, 0), Generation(service, [request], TextRules(), time.monotonic()) as run:
                await run.collect()
    except EngineGone:
        raise
    except GenerationFailed as error:
        raise ApiError(400, str(error), param="lora_path") from error


def _unknown(name: str, param: str) -> ApiError:
    return ApiError(404, f"The adapter `{name[:256]}` is not loaded.", param=param, code="model_not_found")
