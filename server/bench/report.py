"""Reduce traces to figures, and show them."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from rich.console import Console
from rich.table import Table

from spillgate.server.bench.client import Trace
from spillgate.server.bench.workloads import Workload

PERCENTILES = 50, 90, 99


@dataclass(frozen=True, kw_only=True)
class Result:
    """Rates and latencies cover the requests that succeeded."""

    workload: str
    load: Workload
    succeeded: int
    failures: dict[str, int]  # by cause
    seconds: float
    output_tokens_per_second: float
    prompt_tokens_per_second: float
    cached_share: float  # of the prompts' tokens
    cached_share_by_tier: dict[str, float]  # from servers that say
    first_token_ms: dict[str, float]
    inter_token_ms: dict[str, float]


def summarize(name: str, load: Workload, traces: list[Trace], seconds: float) -> Result:
    good = [trace for trace in traces if not trace.error]
    prompt_tokens = sum(trace.prompt_tokens for trace in good)
    by_tier: Counter[str] = Counter()
    for trace in good:
        by_tier.update(trace.cached_by_tier)
    return Result(
        workload=name,
        load=load,
        succeeded=len(good),
        failures=dict(Counter(trace.error for trace in traces if trace.error)),
        seconds=round(seconds, 3),
        output_tokens_per_second=round(sum(trace.output_tokens for trace in good) / seconds, 2),
        prompt_tokens_per_second=round(prompt_tokens / seconds, 2),
        cached_share=round(sum(trace.cached_tokens for trace in good) / max(prompt_tokens, 1), 4),
        cached_share_by_tier={tier: round(tokens / prompt_tokens, 4) for tier, tokens in by_tier.items()},
        first_token_ms=_percentiles([trace.token_times[0] for trace in good]),
        inter_token_ms=_percentiles([b - a for trace in good for a, b in pairwise(trace.token_times)]),
    )


def print_table(results: list[Result]) -> None:
    table = Table("", box=None)
    for result in results:
        table.add_column(result.workload, justify="right")
    table.add_row("clients", *(str(result.load.concurrency) for result in results))
    table.add_row(
        "requests that succeeded", *(f"{r.succeeded}/{r.succeeded + sum(r.failures.values())}" for r in results)
    )
    table.add_row("seconds", *(_number(result.seconds) for result in results))
    table.add_row("output tokens/s", *(_number(result.output_tokens_per_second) for result in results))
    table.add_row("prompt tokens/s", *(_number(result.prompt_tokens_per_second) for result in results))
    table.add_row("prompt tokens cached, %", *(_number(100 * result.cached_share) for result in results))
    for tier in dict.fromkeys(tier for result in results for tier in result.cached_share_by_tier):
        table.add_row(f"  from {tier}", *(_number(100 * r.cached_share_by_tier.get(tier, 0)) for r in results))
    for label, field in ("first token", "first_token_ms"), ("between tokens", "inter_token_ms"):
        for p in PERCENTILES:
            table.add_row(f"{label} p{p}, ms", *(_number(getattr(result, field).get(f"p{p}")) for result in results))
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table)
    for result in results:
        for cause, count in result.failures.items():
            console.print(f"{result.workload}: {count} failed: {cause}", style="red", soft_wrap=True)


def _percentiles(seconds: list[float]) -> dict[str, float]:
    """By nearest rank, so that each is a time that was really seen."""
    ordered = sorted(seconds)
    return {f"p{p}": round(1000 * ordered[math.ceil(len(ordered) * p / 100) - 1], 2) for p in PERCENTILES if ordered}


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f}"
