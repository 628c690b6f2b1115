"""What the scheduler and the KV cache's bookkeeping cost a step, with no model behind them.

Run `make bench NAME=scheduler_speed`. The load is steady: each request that ends is replaced, so steps
include admissions, prompt chunks, page hashing and releases. The sizes take turns, so a noisy machine slows all alike.
"""

import argparse
import random
import statistics
import time
from array import array
from collections import deque
from collections.abc import Callable
from itertools import count

from spillgate.engine.api import Request, SamplingParams
from spillgate.engine.batch import ScheduledBatch, SeqResult
from spillgate.engine.devices.base import calm_collector
from spillgate.engine.kv.groups.full import Group
from spillgate.engine.kv.groups.recurrent import StateGroup
from spillgate.engine.kv.groups.window import WindowGroup
from spillgate.engine.kv.manager import KVCacheManager
from spillgate.engine.kv.page_table import SeqPages
from spillgate.engine.kv.pool import PagePool
from spillgate.engine.kv.slabs import Slabs, choose_slab_bytes
from spillgate.engine.kv.store import Copies
from spillgate.engine.kv.tiers import Tiers
from spillgate.engine.scheduler.pacing import TimedPacer
from spillgate.engine.scheduler.scheduler import Scheduler, StepLimits
from spillgate.engine.scheduler.sequence import Sequence

MODELS = "dense", "windowed", "recurrent"
_PAGE_SIZE, _PROMPT, _LONGEST_REPLY, _WINDOW = 16, 256, 512, 128
_TURN = 32  # steps; one more comes first, which finds the caches full of another size's data
_WEIGHT_BYTES = 16 << 20


def steady_load(model: str, running: int, waiting: int) -> Callable[[], float]:
    """Once `running` sequences run, returns what takes a step, and gives the seconds to plan and to complete it."""
    limits = StepLimits(sequences=running, tokens=8 * running, samples=running)
    pacer = TimedPacer(target=None, first_guess=limits.tokens)
    scheduler = Scheduler(_cache(model, running), limits, pacer)
    rng, orders = random.Random(0), count()
    in_flight: deque[ScheduledBatch] = deque()

    def step() -> float:
        while len(scheduler.running) + len(scheduler.waiting) < running + waiting:
            scheduler.add(_sequence(next(orders), rng))
        outcomes = [SeqResult([1] * work.samples, [], []) for work in in_flight[0]] if in_flight else []
        began = time.thread_time()
        in_flight.append(scheduler.schedule())
        if outcomes:
            in_flight.popleft()
            scheduler.update(outcomes)
            scheduler.observe(seconds=0.01)
        return time.thread_time() - began

    while len(scheduler.running) < running:
        step()
    return step


def _cache(model: str, running: int) -> KVCacheManager:
    """It holds every running sequence at its longest. Like real ones, all models have some full attention."""
    pages, tiers = running * (_PROMPT + _LONGEST_REPLY) // _PAGE_SIZE, Tiers([], Copies())
    if model == "dense":
        return KVCacheManager(_PAGE_SIZE, [Group(PagePool(pages), 1, _PAGE_SIZE)], tiers)
    page_bytes, held = ([1, 5], _PROMPT // _PAGE_SIZE) if model == "windowed" else ([1, 64], 5)
    nbytes = pages + running * held * page_bytes[1]
    size = choose_slab_bytes(nbytes, page_bytes)
    slabs = Slabs(nbytes // size, size, page_bytes)
    full, bounded = ((pool, each, _PAGE_SIZE) for pool, each in zip(slabs.pools, page_bytes, strict=True))
    other = WindowGroup(*bounded, _WINDOW, ahead=_PROMPT // _PAGE_SIZE) if model == "windowed" else StateGroup(*bounded)
    return KVCacheManager(_PAGE_SIZE, [Group(*full), other], tiers, slabs)


def _sequence(order: int, rng: random.Random) -> Sequence:
    prompt = array("i", rng.randbytes(4 * _PROMPT))
    sampling = SamplingParams(max_tokens=rng.randint(1, _LONGEST_REPLY))
    request = Request(id=str(order), prompt=prompt.tolist(), sampling=sampling)
    return Sequence(request, 0, order=order, seed=0, seq_pages=SeqPages(prompt, b"", 0), eos_tokens=(0,))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--running", type=int, nargs="+", default=[256, 2560], help="batch sizes to time")
    parser.add_argument("--queue", type=float, default=2000 / 256, help="waiting requests for each running one")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--turns", type=int, default=10, help=f"of {_TURN} steps, for each size")
    parser.add_argument("--cold", action="store_true", help="empty the core's caches between steps, as CPU kernels do")
    options = parser.parse_args()
    weights = bytearray(b"\2" * (_WEIGHT_BYTES if options.cold else 0))
    print("model      running  waiting  mean ms  median ms  p99 ms  mean µs a sequence  times the first")
    for model in options.models:
        sizes = [(running, round(running * options.queue)) for running in options.running]
        loads, timings = [steady_load(model, *size) for size in sizes], [list[float]() for _ in sizes]
        calm_collector()  # as the server does
        for _ in range(options.turns):
            for step, times in zip(loads, timings, strict=True):
                step()
                for _ in range(_TURN):
                    weights.find(1)
                    times.append(1000 * step())
        for (running, waiting), times in zip(sizes, timings, strict=True):
            mean, median, p99 = statistics.mean(times), statistics.median(times), sorted(times)[len(times) * 99 // 100]
            print(
                f"{model:10} {running:7} {waiting:8} {mean:8.2f} {median:10.2f} {p99:7.2f}"
                f" {1000 * mean / running:19.2f} {mean / statistics.mean(timings[0]):16.1f}"
            )


if __name__ == "__main__":
    main()
