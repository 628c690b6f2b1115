"""Put one workload on a server, with a progress bar, and keep what its clients saw."""

import dataclasses
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from spillgate.server.cli.bench.client import LoadClient, Trace
from spillgate.server.cli.bench.replay import Script, replay
from spillgate.server.cli.bench.workloads import (
    TASKS,
    Workload,
    open_conversations,
)


@dataclass(frozen=True)
class Run:
    """A part of a workload that is timed on its own."""

    label: str
    load: Workload
    traces: list[Trace]
    seconds: float

    @property
    def succeeded(self) -> list[Trace]:
        return [trace for trace in self.traces if not trace.error]

    @property
    def first_token_seconds(self) -> list[float]:
        return [trace.token_times[0] for trace in self.succeeded]

    @property
    def inter_token_seconds(self) -> list[float]:
        return [gap for trace in self.succeeded for gap in trace.gaps]


async def run_workload(
    client: LoadClient, name: str, load: Workload, rng: random.Random, extra_body: dict[str, Any], note: str = ""
) -> list[Run]:
    """One run; or with several turns, one of the first turns and one of the rest. The bar shows `note`."""
    fields = client.fields | {"ignore_eos": True} | (TASKS[name][1] if name in TASKS else {}) | extra_body
    client = dataclasses.replace(client, chat=client.chat or name in TASKS, fields=fields)
    conversations, runs = open_conversations(name, load.requests, rng), []
    for label, says, turns in _parts(name, load):
        with _progress(note + label, load.requests * turns) as advance:
            began = time.perf_counter()
            traces = await client.run(conversations, load, says, turns, advance)
            runs.append(Run(label, load, traces, time.perf_counter() - began))
    return runs


async def run_scripts(client: LoadClient, label: str, scripts: list[Script], load: Workload, rng: random.Random) -> Run:
    with _progress(label, len(scripts)) as advance:
        began = time.perf_counter()
        traces = await replay(client, scripts, load, rng, advance)
        return Run(label, load, traces, time.perf_counter() - began)


@contextmanager
def _progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    # Drawing is rare, as it takes time from a server on the same machine.
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as bar:
        yield partial(bar.advance, bar.add_task(label, total=total))


def _parts(name: str, load: Workload) -> list[tuple[str, int, int]]:
    """Each one's label, the tokens that a client says in a turn, and the turns."""
    if load.turns == 1:
        return [(name, load.prompt_tokens, 1)]
    return [(f"{name} first", load.prompt_tokens, 1), (f"{name} returning", load.follow_up_tokens, load.turns - 1)]
