import random

import pytest

from simulation import VOCAB, Simulation


def prompt(seed, length):
    return random.Random(seed).choices(range(1, VOCAB), k=length)


def hostile_run(seed):
    rng = random.Random(seed)
    page_size, pages, sequences = rng.choice([1, 2, 4]), rng.randint(4, 24), rng.randint(1, 6)
    tokens = rng.randint(sequences, 20)
    sim = Simulation(pages, page_size, rng.randint(1, 2), sequences, tokens, rng.randint(1, tokens))
    context = pages * page_size
    for _ in range(150):
        action = rng.random()
        if action < 0.15:
            length = rng.randint(1, context)
            shared = rng.randint(0, length)
            text = prompt(rng.randrange(2), shared) + prompt(rng.random(), length - shared)
            for _ in range(rng.choice([1, 1, 3])):
                sim.add(
                    text,
                    max_tokens=rng.randint(0, min(context - length, 24)),
                    priority=rng.choice([0, 0, 0, -1, 1]),
                    salt=rng.random() < 0.2,
                    ignore_eos=rng.random() < 0.6,
                    score=rng.random() < 0.2,
                )
        elif action < 0.2 and sim.sequences:
            sim.abort(rng.choice(sim.scheduler.running or list(sim.sequences.values())))
        elif action < 0.6:
            sim.launch()
        else:
            sim.collect()
    sim.drain()
    return sim.scheduler


def test_hostile_schedules_leak_nothing_share_nothing_wrongly_and_end():
    runs = [hostile_run(seed) for seed in range(300)]
    assert sum(run.preemptions for run in runs) > 300
    assert sum(run.prefix_hit_tokens for run in runs) > 10_000


def test_a_long_prompt_is_chunked_beside_a_stream_that_never_pauses():
    sim = Simulation(tokens=32, beside_streams=8)
    stream = sim.add(prompt(0, 3), max_tokens=40)
    sim.step()
    sim.plans.clear()
    sim.add(prompt(1, 100), max_tokens=1)
    slot = stream.slot
    sim.drain()
    assert [[work.length for work in plan] for plan in sim.plans[:13]] == [[1, 8]] * 12 + [[1, 4]]
    assert all(plan[0].slot == slot for plan in sim.plans)


def test_a_prompt_alone_gets_the_whole_budget():
    sim = Simulation(tokens=32, beside_streams=8)
    sim.add(prompt(1, 70), max_tokens=1)
    sim.drain()
    assert [plan[0].length for plan in sim.plans] == [32, 32, 6]


def test_the_next_step_is_planned_before_this_one_ends():
    sim = Simulation()
    sim.add(prompt(0, 5), max_tokens=2)
    assert sim.launch()
    assert sim.launch()
    sim.drain()
    assert len(sim.plans) == 2  # and none past max_tokens


def test_equal_prompts_that_arrive_together_are_computed_once():
    sim = Simulation()
    for _ in range(4):
        sim.add(prompt(0, 41), max_tokens=1)
    sim.drain()
    assert sum(work.length for plan in sim.plans for work in plan) == 41 + 3


def test_a_sequence_that_waits_for_pages_holds_nobody_up_and_survives_their_provider():
    sim = Simulation(tokens=32)
    provider, follower, other = sim.add(prompt(0, 20)), sim.add(prompt(0, 20)), sim.add(prompt(1, 5))
    sim.launch()
    assert (sim.scheduler.running, sim.scheduler.waiting) == ([provider, other], [follower])
    sim.abort(provider)
    sim.drain()


@pytest.mark.parametrize(("salt", "cached"), [(0, 16), (1, 0)])
def test_only_the_same_salt_hits(salt, cached):
    sim = Simulation()
    sim.add(prompt(0, 20))
    sim.drain()
    again = sim.add(prompt(0, 20), salt=salt)
    sim.drain()
    assert sim.outputs[again.request.id][0].prefill.cached_tokens == cached


def test_eviction_takes_the_oldest_prefix_from_its_tail():
    sim = Simulation(pages=8)
    for seed, length in (0, 12), (1, 12), (2, 12):
        sim.add(prompt(seed, length), max_tokens=1)
        sim.drain()
    again = sim.add(prompt(0, 13), max_tokens=1)
    sim.drain()
    assert sim.outputs[again.request.id][0].prefill.cached_tokens == 8


@pytest.mark.parametrize("scarce", [{"sequences": 2}, {"pages": 14}], ids=["slots", "pages"])
def test_an_urgent_request_pushes_out_the_latest_of_the_less_urgent(scarce):
    sim = Simulation(**scarce)
    first, second = (sim.add(prompt(seed, 18), max_tokens=20) for seed in range(2))
    for _ in range(4):
        sim.step()
    equal, urgent = sim.add(prompt(2, 18)), sim.add(prompt(3, 18), priority=-1)
    sim.step()
    sim.step()
    assert (sim.scheduler.running, sim.scheduler.waiting) == ([urgent, first], [second, equal])
    sim.drain()


def test_a_pool_that_is_too_small_does_not_thrash():
    sim = Simulation(pages=32, tokens=64)
    for seed in range(16):
        sim.add(prompt(seed, 16), max_tokens=48)
    sim.drain()
    computed = sum(work.length for plan in sim.plans for work in plan)
    assert 0 < sim.scheduler.preemptions <= 24
    assert computed < 1.6 * 16 * 63
