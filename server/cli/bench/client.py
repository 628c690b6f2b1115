"""Send streamed requests and note when each token arrives."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import accumulate, cycle, islice, pairwise
from typing import Any

import httpx

from spillgate.engine.errors import StartupError
from spillgate.server.cli.bench.workloads import Conversation, Workload


@dataclass
class Trace:
    """One request as its client saw it."""

    token_times: list[float] = field(default_factory=list)  # seconds after it was sent, one for each chunk
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None
    text: str = ""
    cached_tokens: int = 0
    cached_by_tier: dict[str, int] = field(default_factory=dict)

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.token_times)]


@dataclass(frozen=True, kw_only=True)
class LoadClient:
    http: httpx.AsyncClient
    chat: bool
    fields: dict[str, Any]  # sent with every request
    timeout: float

    async def run(
        self,
        conversations: list[Conversation],
        load: Workload,
        says: int,
        turns: int,
        on_reply: Callable[[], None] = lambda: None,
    ) -> list[Trace]:
        """Take `turns` turns of each. The one that has been silent longest goes next: the worst order for a cache."""
        silent, traces = asyncio.Queue[tuple[Conversation, int]](), []
        for conversation in conversations:
            silent.put_nowait((conversation, turns))

        async def take_turn() -> None:
            conversation, remaining = await silent.get()
            conversation.say(says)
            traces.append(trace := await self.send(conversation.texts, load.draw_output_tokens(conversation.rng)))
            conversation.texts.append(trace.text)
            if remaining > 1:
                silent.put_nowait((conversation, remaining - 1))
            on_reply()

        async def client() -> None:
            while not silent.empty():
                await take_turn()

        async def arrival(after: float) -> None:
            await asyncio.sleep(after)
            await take_turn()

        if rate := load.request_rate:
            gaps = (each.rng.expovariate(rate) for each in conversations * turns)
            await asyncio.gather(*map(arrival, accumulate(islice(gaps, 1, None), initial=0.0)))
        else:
            await asyncio.gather(*(client() for _ in range(load.concurrency)))
        return traces

    async def warm_up(self) -> None:
        if error := (await self.send(["Hello"], 4)).error:
            raise StartupError(f"the warm-up request to {self.http.base_url} failed: {error}")

    async def send(self, texts: list[str], output_tokens: int) -> Trace:
        messages = [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), texts)]
        body = {"messages": messages} if self.chat else {"prompt": "".join(texts)}
        return await self.post(body, max_tokens=output_tokens)

    async def post(self, body: dict[str, Any], **fixed: Any) -> Trace:
        """The client's own fields beat those of `body`, and `fixed` ones beat both."""
        fixed |= {"stream": True, "stream_options": {"include_usage": True}}
        trace = Trace()
        try:
            async with asyncio.timeout(self.timeout):
                trace.error = await self._stream(body | self.fields | fixed, trace)
        except TimeoutError:
            trace.error = f"not finished after {self.timeout:g} s"
        except httpx.HTTPError as error:
            trace.error = f"{type(error).__name__}: {error}"
        except (ValueError, LookupError, TypeError, AttributeError):
            trace.error = "an event is not in OpenAI's format"
        return trace

    async def _stream(self, body: dict[str, Any], trace: Trace) -> str | None:
        """Fill in `trace`, and return what went wrong, if anything did."""
        sent_at, finished = time.perf_counter(), False
        route = "chat/completions" if "messages" in body else "completions"
        headers = {"Content-Type": "application/json"}  # httpx's own encoding fails on half of a surrogate pair
        async with self.http.stream("POST", route, content=json.dumps(body), headers=headers) as reply:
            if reply.status_code != 200:
                await reply.aread()
                return describe_refusal(reply)
            async for line in reply.aiter_lines():
                if not line.startswith("data:") or (data := line[5:].strip()) == "[DONE]":
                    continue
                chunk = json.loads(data)
                if chunk.get("error"):
                    return f"error in the stream: {_message(chunk)}"
                for choice in chunk.get("choices") or []:
                    finished = finished or bool(choice.get("finish_reason"))
                    trace.text += choice.get("text") or (choice.get("delta") or {}).get("content") or ""
                    if _holds_token(choice) or (finished and not trace.token_times):
                        trace.token_times.append(time.perf_counter() - sent_at)
                if usage := chunk.get("usage"):
                    trace.prompt_tokens, trace.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
                    details = usage.get("prompt_tokens_details") or {}
                    trace.cached_tokens = details.get("cached_tokens") or 0
                    trace.cached_by_tier = details.get("cached_tokens_by_tier") or {}
        if not finished:
            return "the stream ended without a finish_reason"
        return None if trace.prompt_tokens else "the stream reported no usage"


@asynccontextmanager
async def connect(url: str, api_key: str | None, model: str | None, timeout: float) -> AsyncIterator[LoadClient]:
    """A client for the completions route."""
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    async with httpx.AsyncClient(**connection_options(url, api_key), timeout=timeout, limits=limits) as http:
        yield LoadClient(http=http, chat=False, fields={"model": model or await _first_model(http)}, timeout=timeout)


def connection_options(url: str, api_key: str | None) -> dict[str, Any]:
    """For an httpx client."""
    try:
        base = httpx.URL((url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1") + "/v1")
    except httpx.InvalidURL as error:
        raise StartupError(f"--url {url} is not valid: {error}") from error
    headers = {"Authorization": f"Bearer {api_key}".encode()} if api_key else None
    return {"base_url": base, "headers": headers, "trust_env": False}  # a proxy would be measured too


def describe_refusal(reply: httpx.Response) -> str:
    try:
        return f"HTTP {reply.status_code}: {_message(reply.json())}"
    except (ValueError, LookupError, TypeError):
        return f"HTTP {reply.status_code}: {reply.reason_phrase}"


async def _first_model(http: httpx.AsyncClient) -> str:
    try:
        reply = await http.get("models")
        if reply.status_code != 200:
            raise StartupError(f"{reply.url} answered {describe_refusal(reply)}")
        return str(reply.json()["data"][0]["id"])
    except httpx.HTTPError as error:
        raise StartupError(f"cannot reach {http.base_url}: {str(error) or type(error).__name__}") from error
    except (ValueError, LookupError, TypeError) as error:
        raise StartupError(f"{http.base_url}models lists no model; name one with --model") from error


def _message(body: dict[str, Any]) -> str:
    return str(body["error"]["message"] if isinstance(body["error"], dict) else body["error"])


def _holds_token(choice: dict[str, Any]) -> bool:
    """Servers open and close streams with empty chunks. An empty one in between is part of a character."""
    delta = choice.get("delta") or {}
    if choice.get("text") or any(delta.get(key) for key in ("content", "reasoning", "reasoning_content")):
        return True
    return not delta.get("role") and not choice.get("finish_reason")
