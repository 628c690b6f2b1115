"""What a sweep compares, and the grid of its results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from spillgate.server.cli.bench.report import Result
from spillgate.server.cli.bench.workloads import Workload

_NO_DRAFTS = "--speculative-config", '{"method": "none"}'
_PAGE_TOKENS = 16

TIE = 1.1  # a smaller lead is within the noise of a short run


@dataclass(frozen=True, kw_only=True)
class Comparison:
    sides: tuple[str, str]  # with the feature, and without
    workload: str
    load: Callable[[int, int], Workload]  # of a context length and a number of clients
    flags: tuple[str, ...]  # for both servers
    without: Callable[[int], tuple[str, ...]]  # the flags that take the feature away, given the pool's tokens
    holds_all: bool = True  # whether the pool holds every client's context, or only one of the longest
    primed: bool = False  # whether prompts are cached first, so that only decoding is timed

    def server_flags(self, context: int, clients: int, given: list[str]) -> list[list[str]]:
        """For a grid that reaches that far. Pools are no larger than it needs, so that both servers fit at once."""
        load = self.load(context, clients)
        longest = (context + load.turns * (2 * load.output_tokens + load.follow_up_tokens)) * 9 // 8
        if self.primed:  # a task's own text comes on top, and real text's length in tokens is only guessed
            longest = 2 * longest + 256
        tokens = longest * (clients if self.holds_all else 1)
        pool = "--block-size", str(_PAGE_TOKENS), "--num-gpu-blocks-override", str(-(-tokens // _PAGE_TOKENS))
        both = [*pool, *self.flags, *given]  # of a repeated flag, the last counts
        return [both, [*both, *self.without(tokens)]]


COMPARISONS = {
    "chunking": Comparison(
        sides=("chunked prefill", "whole prefill"),
        workload="batch",
        load=lambda context, clients: Workload(
            concurrency=clients, requests=2 * clients, prompt_tokens=context, output_tokens=32, output_spread=0.5
        ),
        flags=_NO_DRAFTS,
        without=lambda tokens: ("--max-num-batched-tokens", str(tokens)),
    ),
    "spill": Comparison(
        sides=("spill", "recompute"),
        workload="multi-turn",
        load=lambda context, clients: Workload(
            concurrency=clients, requests=2 * clients, prompt_tokens=context, output_tokens=16, turns=2
        ),
        flags=(*_NO_DRAFTS, "--kv-offloading-size", "2"),
        without=lambda _: ("--kv-offloading-size", "0"),
        holds_all=False,
    ),
    "speculation": Comparison(
        sides=("speculation", "plain decoding"),
        workload="edit",
        load=lambda context, clients: Workload(
            concurrency=clients, requests=max(3, clients), prompt_tokens=context, output_tokens=64
        ),
        flags=("--speculative-config", '{"method": "ngram"}'),
        without=lambda _: _NO_DRAFTS,
        primed=True,
    ),
}


class Measure(NamedTuple):
    name: str
    read: Callable[[Result], float | None]
    more_is_better: bool


MEASURES = (
    Measure("output tokens/s", lambda result: result.output_tokens_per_second, True),
    Measure("first token p50, ms", lambda result: result.first_token_ms.get("p50"), False),
    Measure("between tokens p99, ms", lambda result: result.inter_token_ms.get("p99"), False),
)


@dataclass(frozen=True)
class Cell:
    context: int
    concurrency: int
    results: tuple[Result, Result]

    def lead(self, measure: Measure) -> float | None:
        """How many times better the first side is. Failures void it, as the sides then did different work."""
        first, second = map(measure.read, self.results)
        if not (first and second) or any(result.failures for result in self.results):
            return None
        return first / second if measure.more_is_better else second / first

    def describe(self, measure: Measure) -> str:
        return " vs ".join(f"{value:,.0f}" if value else "-" for value in map(measure.read, self.results))


@dataclass(frozen=True)
class Grid:
    sides: tuple[str, str]
    cells: list[Cell]


def winner(lead: float | None) -> int | None:
    """The side that is ahead by more than the noise."""
    return None if lead is None or 1 / TIE < lead < TIE else int(lead < 1)


def print_grid(grid: Grid) -> None:
    first, second = grid.sides
    table = Table(box=None, caption=f"{first} vs {second}; above 1x, {first} is better")
    for column in "context", "clients", *(measure.name for measure in MEASURES):
        table.add_column(column, justify="right")
    for cell in grid.cells:
        table.add_row(f"{cell.context:,}", str(cell.concurrency), *(_entry(cell, measure) for measure in MEASURES))
    Console(highlight=False).print(table)


def _entry(cell: Cell, measure: Measure) -> str:
    lead = cell.lead(measure)
    style = {0: "green", 1: "red", None: "dim"}[winner(lead)]
    return f"{cell.describe(measure)} [{style}]{f'{lead:6.2f}x' if lead else '-':>7}[/]"
