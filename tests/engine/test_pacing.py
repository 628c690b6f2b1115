import random
import statistics
import sys
from dataclasses import dataclass
from itertools import count

import pytest

import scheduler_speed
from simulation import Simulation
from spillgate.engine.config import EngineConfig
from spillgate.engine.devices.base import Tuning
from spillgate.engine.errors import StartupError
from spillgate.engine.scheduler.pacing import FixedPacer, TimedPacer
from spillgate.engine.scheduler.scheduler import DecodeLoad
from spillgate.engine.startup import sizing


@dataclass
class Machine:
    """Unlike the pacer's own sum, its products are bound by the slower of reading the weights and computing."""

    weights: float
    row: float
    key: float
    pair: float
    first_guess: int
    slowdown: float = 1

    def seconds(self, streams, chunks):
        products = max(self.weights, self.row * (streams.rows + sum(map(len, chunks))))
        return self.slowdown * (products + self.key * streams.context + self.pair * sum(map(sum, chunks)))


def laptop():
    return Machine(weights=0.027, row=0.005, key=2e-6, pair=1.2e-6, first_guess=48)


def gpu():
    return Machine(weights=0.007, row=2.5e-5, key=5e-8, pair=1e-9, first_guess=512)


def serve(pacer, machine, streams, prompt, seed=0):
    """Compute `prompt` beside `streams`. Returns each step's tokens and its time without noise."""
    rng, steps, late = random.Random(seed), [], 0
    while prompt:
        chunk = prompt[: pacer.budget(streams, [prompt])]
        seconds, prompt = machine.seconds(streams, [chunk]), prompt[len(chunk) :]
        # A step that is collected late makes the next one look short.
        was_late, late = late, 3 * seconds * (rng.random() < 0.04)
        pacer.observe(streams, [chunk], max(0, seconds * rng.lognormvariate(0, 0.08) + late - was_late))
        steps.append((len(chunk), seconds))
    return steps


def holds(steps, target):
    times = [seconds for _, seconds in steps]
    return statistics.median(times) == pytest.approx(target, rel=0.1) and max(times) < 1.6 * target


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("make", "target", "length"), [(laptop, 0.4, 8000), (gpu, 0.04, 120_000)])
def test_steps_hold_the_target_from_a_prompts_first_chunk_to_its_last(make, target, length, seed):
    machine, streams = make(), DecodeLoad(8, 4000)
    pacer = TimedPacer(target, machine.first_guess)
    serve(pacer, machine, streams, range(length // 4), seed)
    steps = serve(pacer, machine, streams, range(length), seed)[:-1]
    assert holds(steps, target)
    assert steps[0][0] > 2 * steps[-1][0]


def test_the_cost_of_a_late_chunk_is_remembered_through_hours_of_streams_alone():
    machine, streams = gpu(), DecodeLoad(8, 4000)
    pacer = TimedPacer(0.04, machine.first_guess)
    serve(pacer, machine, streams, range(120_000))
    for _ in range(5000):
        pacer.observe(streams, [], machine.seconds(streams, []))
    assert holds(serve(pacer, machine, streams, range(100_000, 110_000))[:-1], 0.04)


@pytest.mark.parametrize("slowdown", [0.4, 2.5])
def test_the_budget_follows_a_machine_whose_speed_changes(slowdown):
    machine, streams = laptop(), DecodeLoad(4, 1000)
    pacer = TimedPacer(0.4, machine.first_guess)
    serve(pacer, machine, streams, range(4000))
    machine.slowdown = slowdown
    assert holds(serve(pacer, machine, streams, range(6000))[16:-1], 0.4)


def test_short_prompts_share_a_step_and_what_they_leave_admits_more():
    machine, streams = gpu(), DecodeLoad(8, 4000)
    pacer = TimedPacer(0.04, machine.first_guess)
    serve(pacer, machine, streams, range(120_000))
    fresh, late = pacer.budget(streams, []), range(100_000, 100_100)
    assert pacer.budget(streams, [range(100)] * 3) == pytest.approx(fresh, rel=0.05)
    assert len(late) < pacer.budget(streams, [late]) < 0.9 * fresh


def test_prompts_advance_under_a_target_that_the_streams_alone_miss():
    steps = serve(TimedPacer(0.001, 48), laptop(), DecodeLoad(32, 9000), range(600))
    assert [tokens for tokens, _ in steps] == [48] + [12] * 46


@pytest.mark.parametrize(("make", "length", "expected"), [(gpu, 200_000, 0.1), (laptop, 6000, 4 * 0.088)])
def test_the_default_is_reading_speed_unless_streams_are_slow_by_themselves(make, length, expected):
    machine, streams = make(), DecodeLoad(16, 4000)
    pacer = TimedPacer(None, machine.first_guess)
    for _ in range(20):
        pacer.observe(streams, [], machine.seconds(streams, []))
    steps = serve(pacer, machine, streams, range(length))
    assert statistics.median(seconds for _, seconds in steps) == pytest.approx(expected, rel=0.25)


def test_the_scheduler_tells_its_pacer_what_each_step_holds():
    asked, heard = [], []

    class Spy:
        def budget(self, streams, prompts):
            asked.append((streams, prompts))
            return 8

        def observe(self, streams, chunks, seconds):
            heard.append((streams, chunks))

    sim = Simulation(tokens=32, pacer=Spy())
    sim.add([1, 2, 3], max_tokens=5)
    sim.launch()
    sim.add([2] * 12, max_tokens=1)
    sim.drain()
    assert asked[-2:] == [((1, 3), [range(12)]), ((1, 4), [range(8, 12)])]
    assert heard[:4] == [((0, 0), [range(3)]), ((1, 3), [range(8)]), ((1, 4), [range(8, 12)]), ((1, 5), [])]


def test_the_pacer_hears_of_no_stream_that_was_preempted_and_of_every_one_that_was_let_in():
    heard = []

    class Spy(FixedPacer):
        def observe(self, streams, chunks, seconds):
            heard.append(streams)

    sim = Simulation(pages=12, pacer=Spy(16))
    for priority in 1, 1, 1, 0, 0:  # equal prompts, so the later ones lack only one token
        sim.add([1, 2, 3, 4, 5], max_tokens=20, priority=priority)
        sim.step()
    sim.drain()
    assert sim.scheduler.preemptions
    streams = [[work for work in plan if work.length == work.samples == 1] for plan in sim.plans]
    assert heard == [(len(each), sum(work.start for work in each)) for each in streams]


def test_a_token_budget_is_fixed_unless_a_target_is_given_too():
    def pacer(**flags):
        config = EngineConfig(model="any", **flags)
        tuning = Tuning(backends=(), sequences=8, step_tokens=384, prefill_beside_streams=48)
        return sizing.choose_pacer(config, tuning, sizing.choose_limits(config, tuning, 0))

    assert pacer(max_num_batched_tokens=100) == FixedPacer(100)
    assert isinstance(pacer(), TimedPacer)
    steps = serve(pacer(max_num_batched_tokens=1000, target_itl_ms=600), laptop(), DecodeLoad(1, 10), range(4000))
    assert holds(steps[4:-1], 0.6)
    with pytest.raises(StartupError, match="--target-itl-ms must be positive"):
        pacer(target_itl_ms=0)


@pytest.mark.parametrize("model", scheduler_speed.MODELS)
def test_scheduling_takes_no_more_lines_a_sequence_for_ten_times_the_batch_or_the_queue(model):
    def lines_a_sequence(running, waiting):
        lines, before = count(), sys.gettrace()

        def trace(*_):
            next(lines)
            return trace

        step = scheduler_speed.steady_load(model, running, waiting)
        sys.settrace(trace)
        try:
            for _ in range(32):
                step()
        finally:
            sys.settrace(before)
        return next(lines) / running

    usual = lines_a_sequence(64, 500)
    assert lines_a_sequence(640, 5000) == pytest.approx(usual, rel=0.05)  # the windows differ in their arrivals
    assert lines_a_sequence(64, 5000) == pytest.approx(usual, rel=0.05)
