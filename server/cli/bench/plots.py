"""Draw results with matplotlib, which is an extra."""

import math
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from spillgate.engine.errors import StartupError
from spillgate.server.cli.bench.grid import MEASURES, TIE, Grid, Measure, winner
from spillgate.server.cli.bench.runs import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = ".png", ".svg", ".pdf"
_FULL_COLOUR = 3  # doublings of a lead


class Canvas:
    """Made before the load starts, so that a mistake costs no measurement."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        if self._path.suffix.lower() not in _SUFFIXES:
            raise StartupError(f"--plot must end in one of {', '.join(_SUFFIXES)}, not {path}")
        if not self._path.parent.is_dir():
            raise StartupError(f"--plot: there is no folder {self._path.parent}")
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise StartupError("--plot needs matplotlib: install it, or Spillgate's extra `plot`") from error
        self._figure = Figure(figsize=(12, 3.9), layout="constrained")

    def draw_runs(self, runs: list[Run]) -> None:
        """Throughput, and the whole distribution of each latency."""
        throughput, first, between = self._figure.subplots(1, 3)
        for at, run in enumerate(runs):
            rate = sum(trace.output_tokens for trace in run.succeeded) / run.seconds
            throughput.bar_label(throughput.barh(-at, rate, color=f"C{at}"), fmt="{:,.1f}", padding=3)
            for axes, seconds in (first, run.first_token_seconds), (between, run.inter_token_seconds):
                if seconds:
                    axes.ecdf([1000 * each for each in seconds], color=f"C{at}")
        throughput.set_yticks([-at for at in range(len(runs))], [run.label for run in runs])
        throughput.set_xlabel("output tokens/s")
        throughput.margins(x=0.2)
        for axes, label in (first, "first token, ms"), (between, "between tokens, ms"):
            axes.set(xlabel=label, ylabel="share that took no longer", xscale="log" if axes.lines else "linear")
            axes.grid(alpha=0.3, which="both")
        self._save()

    def draw_grid(self, grid: Grid) -> None:
        first, second = grid.sides
        self._figure.suptitle(f"Blue: {first} is better. Red: {second} is. Grey: within {TIE - 1:.0%}.")
        for axes, measure in zip(self._figure.subplots(1, len(MEASURES)), MEASURES, strict=True):
            _draw_map(axes, grid, measure)
        self._save()

    def _save(self) -> None:
        try:
            self._figure.savefig(self._path, dpi=90)
        except OSError as error:
            raise StartupError(f"--plot: cannot write {self._path}: {error.strerror}") from error


def _draw_map(axes: "Axes", grid: Grid, measure: Measure) -> None:
    """A tile for each cell, and a line wherever the winner changes."""
    from matplotlib import colormaps

    contexts = sorted({cell.context for cell in grid.cells})
    clients = sorted({cell.concurrency for cell in grid.cells})
    winners = {}
    for cell in grid.cells:
        x, y, lead = contexts.index(cell.context), clients.index(cell.concurrency), cell.lead(measure)
        winners[x, y] = side = winner(lead)
        depth = 0.1 + 0.2 * min(1, abs(math.log2(lead or 1)) / _FULL_COLOUR)
        colour = "0.93" if side is None else colormaps["RdBu"](0.5 + depth * (1 - 2 * side))
        axes.bar(x, 1, width=1, bottom=y - 0.5, color=colour, edgecolor="white")
        axes.text(x, y, f"{lead:.2f}\N{MULTIPLICATION SIGN}" if lead else "-", ha="center", va="bottom", size=13)
        axes.text(x, y - 0.06, cell.describe(measure), ha="center", va="top", size=9)
    for (x, y), (right, up) in product(winners, [(1, 0), (0, 1)]):
        if winners.get((x + right, y + up), winners[x, y]) != winners[x, y]:
            axes.plot([x + 0.5 - up, x + 0.5], [y + 0.5 - right, y + 0.5], color="black")
    axes.set_xticks(range(len(contexts)), [f"{context:,}" for context in contexts])
    axes.set_yticks(range(len(clients)), map(str, clients))
    axes.set(xlim=(-0.5, len(contexts) - 0.5), ylim=(-0.5, len(clients) - 0.5))
    axes.set(title=measure.name, xlabel="context, tokens", ylabel="clients")
    axes.spines[:].set_visible(False)
