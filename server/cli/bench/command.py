"""The command line of `spillgate bench`."""

import dataclasses
import json
import random
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

import uvloop

from spillgate.engine.config import setting
from spillgate.engine.errors import StartupError, suggestion
from spillgate.server.cli import flags
from spillgate.server.cli.bench import plots
from spillgate.server.cli.bench.client import connect
from spillgate.server.cli.bench.report import Objective, print_table, summarize
from spillgate.server.cli.bench.runs import Run, run_workload
from spillgate.server.cli.bench.workloads import TASKS, WORKLOADS, Workload

_OVERRIDES = "concurrency", "request_rate", "requests", "prompt_tokens", "output_tokens", "turns", "follow_up_tokens"


@dataclass(frozen=True, kw_only=True)
class BenchConfig:
    """Put a load on an OpenAI-compatible server, and report its throughput and latency.

    See also `bench sweep`, `bench quality` and `bench sparse`.
    """

    workload: tuple[str, ...] = setting(
        tuple(name for name in WORKLOADS if name not in TASKS),
        f"any of {', '.join(WORKLOADS)} (default: the first four)",
    )
    url: str = setting("http://127.0.0.1:8000", "the server, with or without /v1")
    model: str | None = setting(None, "the model to ask for (default: the first that the server lists)")
    api_key: str | None = setting(None, "sent as a bearer token")
    endpoint: Literal["completions", "chat"] = setting("completions", "the route to call")
    concurrency: int | None = setting(None, "clients at once, instead of the workload's")
    request_rate: float | None = setting(None, "Poisson arrivals a second, instead of clients that wait for replies")
    requests: int | None = setting(None, "requests (with several turns, conversations), instead of the workload's")
    prompt_tokens: int | None = setting(None, "a prompt's length, instead of the workload's", unit="tokens")
    output_tokens: int | None = setting(None, "a reply's length, instead of the workload's", unit="tokens")
    turns: int | None = setting(None, "turns in a conversation, instead of the workload's")
    follow_up_tokens: int | None = setting(None, "what a later turn adds, instead of the workload's", unit="tokens")
    extra_body: dict[str, Any] | None = setting(None, 'more request fields, such as {"temperature": 0}')
    seed: int | None = setting(None, "repeat the same prompts, which a prefix cache may then hold")
    timeout: float = setting(600, "seconds after which a request counts as failed")
    slo_first_token_ms: float = setting(Objective.first_token_ms, "goodput's limit on the time to the first token")
    slo_token_ms: float = setting(Objective.token_ms, "goodput's limit on a request's mean time for each later token")
    plot: str | None = setting(None, "a .png, .svg or .pdf file to draw throughput and latencies in")
    json: bool = setting(False, "print JSON instead of a table")

    def __post_init__(self) -> None:
        for name in self.workload:
            if name not in WORKLOADS:
                hint = suggestion(name, WORKLOADS) or f"; there are {', '.join(WORKLOADS)}"
                raise StartupError(f"unknown workload {name}{hint}")
        for name in *_OVERRIDES, "timeout", "slo_first_token_ms", "slo_token_ms":
            if (value := getattr(self, name)) is not None and not value > 0:
                raise StartupError(f"--{name.replace('_', '-')} must be positive, not {value}")
        if self.request_rate and self.concurrency:
            raise StartupError("--request-rate and --concurrency exclude each other: arrivals wait for no reply")

    def load(self, name: str) -> Workload:
        overrides = {field: value for field in _OVERRIDES if (value := getattr(self, field))}
        load = dataclasses.replace(WORKLOADS[name], **overrides)
        return dataclasses.replace(load, requests=self.requests or max(load.requests, load.concurrency))


def main(argv: list[str]) -> int:
    if argv[:1] in (["quality"], ["sparse"], ["sweep"]):  # imported only now, as two need torch
        return int(import_module(f"spillgate.server.cli.bench.{argv[0]}").main(argv[1:]))
    config = flags.parse(BenchConfig, argv, command="bench")
    canvas = plots.Canvas(config.plot) if config.plot else None
    runs = uvloop.run(_measure(config))
    results = [summarize(run, Objective(config.slo_first_token_ms, config.slo_token_ms)) for run in runs]
    if config.json:
        print(json.dumps([dataclasses.asdict(result) for result in results], indent=2))
    else:
        print_table(results)
    if canvas:
        canvas.draw_runs(runs)
    return int(any(result.failures for result in results))


async def _measure(config: BenchConfig) -> list[Run]:
    rng, runs, extra_body = random.Random(config.seed), [], config.extra_body or {}
    async with connect(config.url, config.api_key, config.model, config.timeout) as client:
        client = dataclasses.replace(client, chat=config.endpoint == "chat")
        await dataclasses.replace(client, fields=client.fields | {"ignore_eos": True} | extra_body).warm_up()
        for name in config.workload:
            runs += await run_workload(client, name, config.load(name), rng, extra_body)
    return runs
