"""How much of a one-stream step a CPU server spends outside its kernels.

Run `make bench NAME=step_overhead ARGS="MODEL [FLAGS OF serve]"`. The server is a real one, whose engine notes when
each native call begins and ends: two for a step of a native model. Prompts are left out.
"""

import argparse
import mmap
import os
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import uvloop

from spillgate.kernels.cpu import backend
from spillgate.server.cli.bench.client import connect
from spillgate.server.cli.bench.sweep import serve
from spillgate.server.cli.bench.workloads import TASKS, WORKLOADS, open_conversations

_LOG_BYTES, _LONGEST_REPLY = 1 << 22, 96
_HOOK = """import sys
if "spillgate.server.ipc.worker" in sys.orig_argv:
    import step_overhead
    step_overhead.log_kernels({log!r})
"""


def log_kernels(path: str) -> None:
    """In the engine's process. The log is shared memory, as writing to a file would let go of the GIL."""
    with Path(path).open("r+b") as file:
        log = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
    run, places = backend._Program.__call__, iter(range(0, len(log), 2))

    def timed(program: backend._Program) -> None:
        began = time.perf_counter()
        run(program)
        ended, at = time.perf_counter(), next(places)
        log[at], log[at + 1] = began, ended

    backend._Program.__call__ = timed


async def report(url: str, log: Path, workloads: list[str]) -> None:
    print("workload  steps  tokens  tokens/s  step ms  outside ms  outside %")
    async with connect(url, None, None, 600) as client:
        await client.warm_up()
        for name in workloads:
            load, spans, tokens = WORKLOADS[name], [], 0
            fields = client.fields | {"ignore_eos": True, "seed": 0} | (TASKS[name][1] if name in TASKS else {})
            sender = replace(client, chat=name in TASKS, fields=fields)
            for conversation in open_conversations(name, load.requests, random.Random(0)):
                conversation.say(load.prompt_tokens)
                sent_at = time.perf_counter()
                trace = await sender.send(conversation.texts, min(load.output_tokens, _LONGEST_REPLY))
                spans.append((sent_at + trace.token_times[0], sent_at + trace.token_times[-1]))
                tokens += trace.output_tokens - 1
            calls = np.fromfile(log).reshape(-1, 2)
            replies = [calls[(calls[:, 0] > first) & (calls[:, 1] < last)] for first, last in spans]
            seconds = sum(each[-1, 1] - each[0, 0] for each in replies)
            outside, steps = seconds - sum(np.diff(each).sum() for each in replies), sum(map(len, replies)) / 2
            rate = tokens / np.diff(spans).sum()
            print(
                f"{name:8} {steps:6.0f} {tokens:7} {rate:9.1f} {1000 * seconds / steps:8.2f}"
                f" {1000 * outside / steps:11.3f} {100 * outside / seconds:10.2f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=["single", "chat", "story", "edit"])
    options, arguments = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "calls")
        log.write_bytes(bytes(_LOG_BYTES))
        Path(folder, "sitecustomize.py").write_text(_HOOK.format(log=str(log)))
        os.environ["PYTHONPATH"] = os.pathsep.join([folder, str(Path(__file__).parent)])
        with serve("the benchmark", arguments) as url:
            uvloop.run(report(url, log, options.workloads))


if __name__ == "__main__":
    main()
