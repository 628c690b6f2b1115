"""vLLM's `kv_transfer_params`, by which a router has one server prefill a request and another decode it."""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spillgate.engine.errors import RequestError
from spillgate.server.api.bodies import TransferParams
from spillgate.server.ipc.pool import AnyClient
from spillgate.server.serving.generation import Generation


def describe_hold(generation: Generation, scope: Scope) -> dict[str, Any]:
    """What a prefill's reply gains. The peer is to come by the address that the router came by, if that will do."""
    if not (hold := generation.requests[0].hold):
        return {}
    config, port = generation.service.config, generation.service.info.transfer_port
    is_own_address = config.transfer_host not in (config.host, "0.0.0.0", "::")
    host = config.transfer_host if is_own_address else scope["server"][0]
    if members := generation.service.members:
        member = members[generation.homes[0]]
        host, port = member.transfer_host or host, member.info.transfer_port
    params = {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_host": host,
        "remote_port": port,
        "remote_request_id": hold,
    }
    return {"kv_transfer_params": params}


class ReleaseIfRefused:
    """A peer holds pages for a request that may never reach the engine. Whatever refuses it, the peer is told."""

    def __init__(self, app: ASGIApp, engine: AnyClient) -> None:
        self._app, self._engine = app, engine

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_accepted = False

        async def watch(message: Message) -> None:
            nonlocal is_accepted
            is_accepted |= message.get("status") == 200
            await send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            if not is_accepted and (given := scope.get("kv_transfer_params")):  # left there as the body was parsed
                with suppress(ValidationError, RequestError):
                    if hold := TransferParams.model_validate(given).pull:
                        self._engine.release_hold(hold)
