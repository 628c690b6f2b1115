"""`spillgate bench sweep`: where, over context length and concurrency, one setting overtakes another."""

import dataclasses
import json
import os
import random
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Literal

import uvloop
from rich.console import Console

from spillgate.engine.config import setting
from spillgate.engine.errors import StartupError
from spillgate.server.cli import flags
from spillgate.server.cli.bench import plots
from spillgate.server.cli.bench.client import LoadClient, connect
from spillgate.server.cli.bench.grid import COMPARISONS, Cell, Comparison, Grid, print_grid
from spillgate.server.cli.bench.report import Objective, print_failures, summarize
from spillgate.server.cli.bench.runs import Run, run_workload
from spillgate.server.cli.bench.workloads import Workload

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


async def _run(client: LoadClient, comparison: Comparison, load: Workload, seed: float, note: str) -> Run:
    """With several turns, only the returning ones count."""
    if comparison.primed:
        await run_workload(
            client, comparison.workload, dataclasses.replace(load, output_tokens=1), random.Random(seed), {}, note
        )
    return (await run_workload(client, comparison.workload, load, random.Random(seed), {}, note))[-1]


_SPILLGATE = sys.executable, "-P", "-c", "from spillgate.server.cli import main; raise SystemExit(main())"


@contextmanager
def serve(name: str, arguments: list[str]) -> Iterator[str]:
    """The URL of a server that is ready."""
    command = [*_SPILLGATE, "serve", *arguments, "--host", "127.0.0.1", "--port", "0"]
    environment = {key: value for key, value in os.environ.items() if key != "VLLM_API_KEY"}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            with Console(stderr=True).status(f"Starting the server for {name}"):
                url = _wait_until_ready(name, process, Path(log.name))
            yield url
        finally:
            process.terminate()


def _wait_until_ready(name: str, process: subprocess.Popen[bytes], log: Path) -> str:
    while process.poll() is None:
        if ready := re.search(r"Ready at (http://\S+)/v1", said := log.read_text(errors="replace")):
            # What is about to be measured, and any warning, such as that of a slow back end.
            print(f"The server for {name}:\n{said}", file=sys.stderr)
            return ready[1]
        time.sleep(0.1)
    lines = log.read_text(errors="replace").strip().splitlines() or [f"its exit code was {process.returncode}"]
    raise StartupError(f"the server for {name} did not start: {lines[-1].removeprefix('spillgate: error: ')}")


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    """Run one server with a feature and one without, and map where each is ahead."""

    comparison: Literal["chunking", "spill", "speculation"] = field(metadata={"help": "chunking, spill or speculation"})
    model: str | None = setting(None, f"the model to serve (default: {_DEFAULT_MODEL}), or with --urls to ask for")
    contexts: tuple[int, ...] = setting((64, 256, 1024), "prompt lengths (default: 64 256 1024)", unit="tokens")
    concurrency: tuple[int, ...] = setting((1, 2, 4), "numbers of clients (default: 1 2 4)")
    rounds: int = setting(1, "runs of each cell on each server, which are pooled")
    serve_args: str = setting("", "more flags for both servers, as one word: --serve-args='--dtype float16'")
    urls: tuple[str, ...] = setting((), "two running servers, with the feature and without, instead of starting ours")
    api_key: str | None = setting(None, "sent as a bearer token")
    timeout: float = setting(600, "seconds after which a request counts as failed")
    plot: str | None = setting(None, "a .png, .svg or .pdf file to draw the map in")
    json: bool = setting(False, "print JSON instead of a table")

    def __post_init__(self) -> None:
        for name in "contexts", "concurrency", "rounds", "timeout":
            given = getattr(self, name)
            if not (least := min(given or (0,)) if isinstance(given, tuple) else given) > 0:
                raise StartupError(f"--{name} must be positive, not {least}")
        if len(self.urls) not in (0, 2):
            raise StartupError(f"--urls takes two servers, not {len(self.urls)}")
        if self.urls and self.serve_args:
            raise StartupError("--serve-args has no effect on the running servers of --urls")


def main(argv: list[str]) -> int:
    config = flags.parse(SweepConfig, argv, command="bench sweep")
    comparison = COMPARISONS[config.comparison]
    canvas = plots.Canvas(config.plot) if config.plot else None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    with ExitStack() as servers:
        urls = config.urls or tuple(
            servers.enter_context(serve(side, arguments))
            for side, arguments in zip(comparison.sides, _server_arguments(config, comparison), strict=True)
        )
        grid = uvloop.run(_sweep(config, comparison, urls))
    results = [result for cell in grid.cells for result in cell.results]
    if config.json:
        print(json.dumps(dataclasses.asdict(grid), indent=2))
    else:
        print_grid(grid)
        print_failures(results)
    if canvas:
        canvas.draw_grid(grid)
    return int(any(result.failures for result in results))


def _server_arguments(config: SweepConfig, comparison: Comparison) -> list[list[str]]:
    try:
        given = shlex.split(config.serve_args)
    except ValueError as error:
        raise StartupError(f"--serve-args cannot be split into words: {error}") from error
    sides = comparison.server_flags(max(config.contexts), max(config.concurrency), given)
    return [[config.model or _DEFAULT_MODEL, *each] for each in sides]


async def _sweep(config: SweepConfig, comparison: Comparison, urls: tuple[str, ...]) -> Grid:
    places = list(product(sorted(set(config.contexts)), sorted(set(config.concurrency))))
    model, cells, order = config.model if config.urls else None, [], [0, 1]
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(connect(url, config.api_key, model, config.timeout)) for url in urls]
        for client in clients:
            await client.warm_up()
        for number, (context, concurrency) in enumerate(places, 1):
            load, runs = comparison.load(context, concurrency), [list[Run](), list[Run]()]
            for _ in range(config.rounds):
                seed = random.random()  # both sides get the same prompts
                order.reverse()  # so that a machine that drifts favours neither
                for side in order:
                    note = f"Cell {number} of {len(places)}, {comparison.sides[side]}: "
                    runs[side].append(await _run(clients[side], comparison, load, seed, note))
            first, second = (
                summarize(_pooled(f"{side}, {context} x {concurrency}", each), Objective())
                for side, each in zip(comparison.sides, runs, strict=True)
            )
            cells.append(Cell(context, concurrency, (first, second)))
    return Grid(comparison.sides, cells)


def _pooled(label: str, runs: list[Run]) -> Run:
    return Run(label, runs[0].load, [trace for run in runs for trace in run.traces], sum(run.seconds for run in runs))
