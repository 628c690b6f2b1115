"""Send a generation to its client, whole or as server-sent events, and cancel it if the client leaves."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any, ClassVar, Protocol
from uuid import uuid4

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from spillgate.engine.api import DraftStats
from spillgate.server.api.bodies import GenerationBody
from spillgate.server.api.errors import as_api_error
from spillgate.server.api.transfer import describe_hold
from spillgate.server.serving.generation import Delta, Generation, GenerationFailed, Usage

Json = dict[str, Any]

_encode = msgspec.json.Encoder().encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold events back
]


class Admitted(Response):
    """Holds places in the queue from before `respond` is called until its response is sent."""

    def __init__(self, places: AbstractContextManager[None], respond: Callable[[], Awaitable[Response]]) -> None:
        super().__init__()
        self._places, self._respond = places, respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._places:
            await (await self._respond())(scope, receive, send)


class GenerationResponse(Response):
    """Runs `generation` for as long as `write` takes and the client stays."""

    def __init__(self, generation: Generation, write: Callable[[Scope, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._generation, self._write = generation, write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["usage"] = self._generation.usage
        async with self._generation.service.sleep.kept_awake():
            with self._generation:
                watcher = asyncio.create_task(self._cancel_on_disconnect(scope, receive))
                try:
                    await self._generation.accepted()
                    await self._write(scope, send)
                finally:
                    watcher.cancel()

    async def _cancel_on_disconnect(self, scope: Scope, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        scope["has_left"] = self._generation.is_running
        self._generation.cancel()


def whole_response(generation: Generation, build: Callable[[list[Delta]], Json]) -> Response:
    async def write(scope: Scope, send: Send) -> None:
        choices, hold = await generation.collect(), describe_hold(generation, scope)
        content = await asyncio.to_thread(lambda: _encode(build(choices) | hold))  # a long prompt's scores take a while
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(content))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": content, "more_body": True})
        await send({"type": "http.response.body", "body": b""})  # waits for a slow client, who thus keeps counting

    return GenerationResponse(generation, write)


def event_response(generation: Generation, events: AsyncIterator[bytes]) -> Response:
    interval, last_sent = generation.service.config.sse_keep_alive_interval, 0.0

    async def put(send: Send, data: bytes) -> None:
        nonlocal last_sent
        last_sent = time.monotonic()
        await send({"type": "http.response.body", "body": data, "more_body": True})

    async def keep_alive(send: Send) -> None:
        """Proxies cut a connection that is silent, as one is while its request waits its turn."""
        await asyncio.sleep(interval)
        while interval:
            if time.monotonic() >= last_sent + interval:
                await put(send, b": keep-alive\n\n")
            await asyncio.sleep(last_sent + interval - time.monotonic())

    async def write(scope: Scope, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        comments = asyncio.create_task(keep_alive(send))
        try:
            async for data in events:
                if data:
                    await put(send, data)
        finally:
            comments.cancel()
        if generation.failure:
            scope["refusal"] = as_api_error(generation.failure)
        await send({"type": "http.response.body", "body": b""})

    return GenerationResponse(generation, write)


def new_call_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class Format(Protocol):
    """What differs between chat and completions, inside the envelope that they share."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def whole(self, choices: list[Delta]) -> Json: ...

    def chunks(self, delta: Delta) -> Iterator[Json]: ...


def openai_response(generation: Generation, body: GenerationBody, form: Format) -> Response:
    envelope = {
        "id": f"{form.id_prefix}-{body.request_id or uuid4().hex}",
        "object": form.chunk_object if body.stream else form.whole_object,
        "created": int(time.time()),
        "model": body.model,
    }
    if body.stream:
        return event_response(generation, _chunks(generation, body, envelope, form))
    return whole_response(generation, lambda choices: envelope | form.whole(choices) | _usage(generation.usage))


async def _chunks(generation: Generation, body: GenerationBody, envelope: Json, form: Format) -> AsyncIterator[bytes]:
    options = body.stream_options
    always_usage = options.include_usage and options.continuous_usage_stats
    try:
        async for deltas in generation.stream():
            shared = envelope | _usage(generation.usage) if always_usage else envelope
            yield b"".join([_event(shared | chunk) for delta in deltas for chunk in form.chunks(delta)])
        if options.include_usage:
            yield _event(envelope | {"choices": []} | _usage(generation.usage))
    except GenerationFailed as failure:
        yield _event(as_api_error(failure).body())
    yield b"data: [DONE]\n\n"


def _event(data: Json) -> bytes:
    return b"data: %b\n\n" % _encode(data)


def _usage(usage: Usage) -> Json:
    counts = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens, "cached_tokens_by_tier": usage.cached_by_tier},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
    if (drafts := usage.speculation) is None:
        return {"usage": counts}
    return {"usage": counts, "metrics": {"speculative_decoding": _speculation(drafts)}}


def _speculation(stats: DraftStats) -> Json:
    at_least = [stats.drafts, *stats.accepted_per_position, 0]  # how many drafts kept at least that many tokens
    return {
        "mean_acceptance_length": 1 + stats.accepted_tokens / max(stats.drafts, 1),
        "draft_acceptance_rate": stats.accepted_tokens / max(stats.draft_tokens, 1),
        "acceptance_histogram": [these - longer for these, longer in pairwise(at_least)],
        "num_spec_steps": stats.drafts,
        "num_spec_tokens": len(stats.accepted_per_position),
        "num_draft_tokens": stats.draft_tokens,
        "num_verified_draft_tokens": stats.draft_tokens,
        "num_accepted_draft_tokens": stats.accepted_tokens,
    }
