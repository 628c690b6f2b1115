"""A sweep's results: two sides, at each context length and number of clients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from spillgate.server.bench.report import Result

TIE = 1.1  # a smaller lead is within the noise of a short run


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
