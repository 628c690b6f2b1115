"""Reduce traces to figures, and show them."""

import math
from collections import Counter
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table

from spillgate.server.cli.bench.client import Trace
from spillgate.server.cli.bench.runs import Run
from spillgate.server.cli.bench.workloads import Workload

PERCENTILES = 50, 90, 99


@dataclass(frozen=True)
class Objective:
    """The latencies within which a request counts towards goodput."""

    first_token_ms: float = 2000
    token_ms: float = 100  # the mean after the first; by tokens, since an event may hold several

    def met_by(self, trace: Trace) -> bool:
        first, last = 1000 * trace.token_times[0], 1000 * trace.token_times[-1]
        return first <= self.first_token_ms and last - first <= self.token_ms * max(0, trace.output_tokens - 1)


@dataclass(frozen=True, kw_only=True)
class Result:
    """Rates and latencies cover the requests that succeeded."""

    workload: str
    load: Workload
    succeeded: int
    failures: dict[str, int]  # by cause
    seconds: float
    requests_per_second: float
    goodput: float  # requests a second that met the objective
    objective: Objective
    output_tokens_per_second: float
    prompt_tokens_per_second: float
    cached_share: float  # of the prompts' tokens
    cached_share_by_tier: dict[str, float]  # from servers that say
    first_token_ms: dict[str, float]
    inter_token_ms: dict[str, float]


def summarize(run: Run, objective: Objective) -> Result:
    good, seconds = run.succeeded, run.seconds
    prompt_tokens = sum(trace.prompt_tokens for trace in good)
    by_tier: Counter[str] = Counter()
    for trace in good:
        by_tier.update(trace.cached_by_tier)
    return Result(
        workload=run.label,
        load=run.load,
        succeeded=len(good),
        failures=dict(Counter(trace.error for trace in run.traces if trace.error)),
        seconds=round(seconds, 3),
        requests_per_second=round(len(good) / seconds, 4),
        goodput=round(sum(map(objective.met_by, good)) / seconds, 4),
        objective=objective,
        output_tokens_per_second=round(sum(trace.output_tokens for trace in good) / seconds, 2),
        prompt_tokens_per_second=round(prompt_tokens / seconds, 2),
        cached_share=round(sum(trace.cached_tokens for trace in good) / max(prompt_tokens, 1), 4),
        cached_share_by_tier={tier: round(tokens / prompt_tokens, 4) for tier, tokens in by_tier.items()},
        first_token_ms=_percentiles(run.first_token_seconds),
        inter_token_ms=_percentiles(run.inter_token_seconds),
    )


def print_table(results: list[Result]) -> None:
    table = Table("", box=None)
    for result in results:
        table.add_column(result.workload, justify="right")
    loads = [result.load for result in results]
    if any(load.request_rate for load in loads):
        table.add_row("arrivals/s", *(_number(load.request_rate, 2) for load in loads))
    else:
        table.add_row("clients", *(str(load.concurrency) for load in loads))
    table.add_row(
        "requests that succeeded", *(f"{r.succeeded}/{r.succeeded + sum(r.failures.values())}" for r in results)
    )
    table.add_row("seconds", *(_number(result.seconds) for result in results))
    table.add_row("requests/s", *(_number(result.requests_per_second, 2) for result in results))
    table.add_row("goodput, requests/s", *(_number(result.goodput, 2) for result in results))
    table.add_row("output tokens/s", *(_number(result.output_tokens_per_second) for result in results))
    table.add_row("prompt tokens/s", *(_number(result.prompt_tokens_per_second) for result in results))
    table.add_row("prompt tokens cached, %", *(_number(100 * result.cached_share) for result in results))
    for tier in dict.fromkeys(tier for result in results for tier in result.cached_share_by_tier):
        table.add_row(f"  from {tier}", *(_number(100 * r.cached_share_by_tier.get(tier, 0)) for r in results))
    for label, field in ("first token", "first_token_ms"), ("between tokens", "inter_token_ms"):
        for p in PERCENTILES:
            table.add_row(f"{label} p{p}, ms", *(_number(getattr(result, field).get(f"p{p}")) for result in results))
    Console(markup=False, highlight=False, emoji=False).print(table)
    print_failures(results)


def print_failures(results: list[Result]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for result in results:
        for cause, count in result.failures.items():
            console.print(f"{result.workload}: {count} failed: {cause}", style="red", soft_wrap=True)


def _percentiles(seconds: list[float]) -> dict[str, float]:
    """By nearest rank, so that each is a time that was really seen."""
    ordered = sorted(seconds)
    return {f"p{p}": round(1000 * ordered[math.ceil(len(ordered) * p / 100) - 1], 2) for p in PERCENTILES if ordered}


def _number(value: float | None, decimals: int = 1) -> str:
    return "-" if value is None else f"{value:,.{decimals}f}"
