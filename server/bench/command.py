"""The command line of `spillgate bench`."""

import dataclasses
import json
import random
import time
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, Literal

import httpx
import uvloop
from rich.console import Console

from spillgate.engine.config import setting
from spillgate.engine.errors import StartupError
from spillgate.server import flags
from spillgate.server.bench.client import LoadClient, connection_options, describe_refusal
from spillgate.server.bench.report import Result, print_table, summarize
from spillgate.server.bench.workloads import TASKS, WORKLOADS, Conversation, Workload
from spillgate.server.settings import suggestion

_OVERRIDES = "concurrency", "requests", "prompt_tokens", "output_tokens", "turns", "follow_up_tokens"


@dataclass(frozen=True, kw_only=True)
class BenchConfig:
    """Put a load on an OpenAI-compatible server, and report its throughput and latency. See also `bench quality`."""

    workload: tuple[str, ...] = setting(
        tuple(name for name in WORKLOADS if name not in TASKS),
        f"any of {', '.join(WORKLOADS)} (default: the first four)",
    )
    url: str = setting("http://127.0.0.1:8000", "the server, with or without /v1")
    model: str | None = setting(None, "the model to ask for (default: the first that the server lists)")
    api_key: str | None = setting(None, "sent as a bearer token")
    endpoint: Literal["completions", "chat"] = setting("completions", "the route to call")
    concurrency: int | None = setting(None, "clients at once, instead of the workload's")
    requests: int | None = setting(None, "requests (with several turns, conversations), instead of the workload's")
    prompt_tokens: int | None = setting(None, "a prompt's length, instead of the workload's", unit="tokens")
    output_tokens: int | None = setting(None, "a reply's length, instead of the workload's", unit="tokens")
    turns: int | None = setting(None, "turns in a conversation, instead of the workload's")
    follow_up_tokens: int | None = setting(None, "what a later turn adds, instead of the workload's", unit="tokens")
    extra_body: dict[str, Any] | None = setting(None, 'more request fields, such as {"temperature": 0}')
    seed: int | None = setting(None, "repeat the same prompts, which a prefix cache may then hold")
    timeout: float = setting(600, "seconds after which a request counts as failed")
    json: bool = setting(False, "print JSON instead of a table")

    def __post_init__(self) -> None:
        for name in self.workload:
            if name not in WORKLOADS:
                hint = suggestion(name, WORKLOADS) or f"; there are {', '.join(WORKLOADS)}"
                raise StartupError(f"unknown workload {name}{hint}")
        for name in *_OVERRIDES, "timeout":
            if (value := getattr(self, name)) is not None and not value > 0:
                raise StartupError(f"--{name.replace('_', '-')} must be positive, not {value}")

    def load(self, name: str) -> Workload:
        overrides = {field: value for field in _OVERRIDES if (value := getattr(self, field))}
        load = dataclasses.replace(WORKLOADS[name], **overrides)
        return dataclasses.replace(load, requests=self.requests or max(load.requests, load.concurrency))


def main(argv: list[str]) -> int:
    if argv[:1] == ["quality"]:
        from spillgate.server.bench import quality  # it imports torch

        return quality.main(argv[1:])
    config = flags.parse(BenchConfig, argv, command="bench")
    results = uvloop.run(_measure(config))
    if config.json:
        print(json.dumps([dataclasses.asdict(result) for result in results], indent=2))
    else:
        print_table(results)
    return int(any(result.failures for result in results))


async def _measure(config: BenchConfig) -> list[Result]:
    rng, results = random.Random(config.seed), []
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    options = connection_options(config.url, config.api_key)
    async with httpx.AsyncClient(**options, timeout=config.timeout, limits=limits) as http:
        fields = {"model": config.model or await _first_model(http), "ignore_eos": True, **(config.extra_body or {})}
        client = LoadClient(http=http, chat=config.endpoint == "chat", fields=fields, timeout=config.timeout)
        if error := (await client.send(["Hello"], 4)).error:
            raise StartupError(f"the warm-up request to {http.base_url} failed: {error}")
        for name in config.workload:
            load = config.load(name)
            prompts, own_fields = TASKS.get(name, ((None,), {}))
            conversations = [
                Conversation(random.Random(rng.random()), task=task) for task in islice(cycle(prompts), load.requests)
            ]
            caller = dataclasses.replace(
                client, chat=client.chat or name in TASKS, fields=fields | own_fields | (config.extra_body or {})
            )
            for label, says, turns in _phases(name, load):
                with Console(stderr=True).status(f"Running {label}", refresh_per_second=2):
                    started = time.perf_counter()
                    traces = await caller.run(conversations, load, says, turns)
                    results.append(summarize(label, load, traces, time.perf_counter() - started))
    return results


def _phases(name: str, load: Workload) -> list[tuple[str, int, int]]:
    """Each part that is timed on its own: its label, the tokens that a client says in a turn, and the turns."""
    if load.turns == 1:
        return [(name, load.prompt_tokens, 1)]
    return [(f"{name} first", load.prompt_tokens, 1), (f"{name} returning", load.follow_up_tokens, load.turns - 1)]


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
