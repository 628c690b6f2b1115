"""The command line of `spillgate bench`."""

import dataclasses
import json
import random
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import uvloop

from spillgate.engine.config import setting
from spillgate.engine.errors import StartupError, suggestion
from spillgate.server.cli import flags
from spillgate.server.cli.bench import plots
from spillgate.server.cli.bench.client import connect
from spillgate.server.cli.bench.replay import Script, read_scripts
from spillgate.server.cli.bench.report import Objective, print_table, summarize
from spillgate.server.cli.bench.runs import Run, run_scripts, run_workload
from spillgate.server.cli.bench.workloads import TASKS, WORKLOADS, Workload

_OVERRIDES = "concurrency", "request_rate", "requests", "prompt_tokens", "output_tokens", "turns", "follow_up_tokens"


@dataclass(frozen=True, kw_only=True)
class BenchConfig:
    """Put a load on an OpenAI-compatible server, and report its throughput and latency.

      spillgate bench single batch --url http://127.0.0.1:8000
      spillgate bench sharegpt.json --requests 200 --concurrency 32

    See also `bench sweep`, `bench quality` and `bench sparse`.
    """

    workload: tuple[str, ...] = setting(
        tuple(name for name in WORKLOADS if name not in TASKS),
        f"any of {', '.join(WORKLOADS)} (default: the first four), or a JSONL or ShareGPT file to replay",
    )
    url: str = setting("http://127.0.0.1:8000", "the server, with or without /v1")
    model: str | None = setting(None, "the model to ask for (default: the first that the server lists)")
    api_key: str | None = setting(None, "sent as a bearer token", secret=True)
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
            if name.replace("-", "").isalnum() and name not in WORKLOADS and not Path(name).exists():
                hint = suggestion(name, WORKLOADS) or f"; give a file, or one of {', '.join(WORKLOADS)}"
                raise StartupError(f"unknown workload {name}{hint}")
        for name in *_OVERRIDES, "timeout", "slo_first_token_ms", "slo_token_ms":
            if (value := getattr(self, name)) is not None and not value > 0:
                raise StartupError(f"--{name.replace('_', '-')} must be positive, not {value}")
        if (self.prompt_tokens or self.follow_up_tokens) and self.files:
            flag = "--prompt-tokens" if self.prompt_tokens else "--follow-up-tokens"
            raise StartupError(f"{flag} does not apply to a file, whose prompts are sent as they are")
        if self.request_rate and self.concurrency:
            raise StartupError("--request-rate and --concurrency exclude each other: arrivals wait for no reply")

    @property
    def files(self) -> list[str]:
        return [name for name in self.workload if name not in WORKLOADS]

    def load(self, name: str) -> Workload:
        load = self._overridden(WORKLOADS[name])
        return dataclasses.replace(load, requests=self.requests or max(load.requests, load.concurrency))

    def load_of(self, scripts: list[Script]) -> Workload:
        """Lengths of 0 are the file's own."""
        turns = max(len(script.replies) for script in scripts) or 1
        whole = Workload(concurrency=16, requests=0, prompt_tokens=0, output_tokens=0, turns=turns, follow_up_tokens=0)
        return dataclasses.replace(self._overridden(whole), requests=len(scripts))

    def _overridden(self, load: Workload) -> Workload:
        return dataclasses.replace(load, **{field: value for field in _OVERRIDES if (value := getattr(self, field))})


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
    chat = config.endpoint == "chat"
    files = {name: read_scripts(Path(name), config.requests, chat=chat) for name in config.files}
    async with connect(config.url, config.api_key, config.model, config.timeout) as client:
        client = dataclasses.replace(client, chat=chat)
        await dataclasses.replace(client, fields=client.fields | {"ignore_eos": True} | extra_body).warm_up()
        for name in config.workload:
            if scripts := files.get(name):
                replaying = dataclasses.replace(client, fields=client.fields | extra_body)
                runs.append(await run_scripts(replaying, Path(name).name, scripts, config.load_of(scripts), rng))
            else:
                runs += await run_workload(client, name, config.load(name), rng, extra_body)
    return runs
