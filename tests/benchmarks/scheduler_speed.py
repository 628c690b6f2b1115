"""What the scheduler and the KV cache's bookkeeping cost a step, with no model behind them.

Run `make bench NAME=scheduler_speed`. The load is steady: each request that ends is replaced, so steps
include admissions, prompt chunks, page hashing and releases.
"""

import argparse
import random
import statistics
import time
from array import array
from collections import deque
from itertools import count

from spillgate.engine.api import Request, SamplingParams
from spillgate.engine.batch import ScheduledBatch, SeqResult
from spillgate.engine.devices.base import calm_collector
from spillgate.engine.kv.groups.full import Group
from spillgate.engine.kv.manager import KVCacheManager
from spillgate.engine.kv.page_table import SeqPages
from spillgate.engine.kv.pool import PagePool
from spillgate.engine.kv.store import Copies
from spillgate.engine.kv.tiers import Tiers
from spillgate.engine.scheduler.pacing import TimedPacer
from spillgate.engine.scheduler.scheduler import Scheduler, StepLimits
from spillgate.engine.scheduler.sequence import Sequence

_PAGE_SIZE, _PROMPT, _LONGEST_REPLY = 16, 256, 512


def step_seconds(running: int, waiting: int, steps: int) -> list[float]:
    """The time that each of `steps` steps takes to plan and to complete, once `running` sequences run."""
    pool = PagePool(running * (_PROMPT + _LONGEST_REPLY) // _PAGE_SIZE)
    limits = StepLimits(sequences=running, tokens=8 * running, samples=running)
    pacer = TimedPacer(target=None, first_guess=limits.tokens)
    scheduler = Scheduler(KVCacheManager(_PAGE_SIZE, [Group(pool, 1, _PAGE_SIZE)], Tiers([], Copies())), limits, pacer)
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
    calm_collector()  # as the server does
    return [step() for _ in range(steps)]


def _sequence(order: int, rng: random.Random) -> Sequence:
    prompt = array("i", rng.randbytes(4 * _PROMPT))
    sampling = SamplingParams(max_tokens=rng.randint(1, _LONGEST_REPLY))
    request = Request(id=str(order), prompt=prompt.tolist(), sampling=sampling)
    return Sequence(request, 0, order=order, seed=0, seq_pages=SeqPages(prompt, b"", 0), eos_tokens=(0,))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--running", type=int, nargs="+", default=[256, 2560], help="batch sizes to time")
    parser.add_argument("--queue", type=float, default=2000 / 256, help="waiting requests for each running one")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    print("running  waiting  mean ms  median ms  p99 ms  mean µs a sequence")
    for running in options.running:
        waiting = round(running * options.queue)
        times = sorted(1000 * seconds for seconds in step_seconds(running, waiting, options.steps))
        mean, median, p99 = statistics.mean(times), statistics.median(times), times[len(times) * 99 // 100]
        print(f"{running:7} {waiting:8} {mean:8.2f} {median:10.2f} {p99:7.2f} {1000 * mean / running:19.2f}")


if __name__ == "__main__":
    main()
