import random

import pytest

from lower_tiers import LowerTiers
from simulation import VOCAB, Layers, Simulation
from spillgate.engine.kv.groups.full import Group
from spillgate.engine.kv.groups.hisparse import host_pages_for
from spillgate.engine.kv.groups.recurrent import StateGroup
from spillgate.engine.kv.groups.tail_only import TailOnlyGroup
from spillgate.engine.kv.groups.window import RecomputedWindowGroup, WindowGroup
from spillgate.engine.scheduler.pacing import FixedPacer
from spillgate.engine.startup.memory import most

BOUNDED_MODELS = [
    [Group, WindowGroup],
    [WindowGroup],
    [Group, WindowGroup, WindowGroup, Group],
    [Group, RecomputedWindowGroup],
    [Group, StateGroup],
    [Group, WindowGroup, StateGroup],
]


def prompt(seed, length):
    return random.Random(seed).choices(range(1, VOCAB), k=length)


def hostile_run(seed, tiers=False):
    rng = random.Random(seed)
    page_size, pages, sequences = rng.choice([1, 2, 4]), rng.randint(4, 24), rng.randint(1, 6)
    tokens = rng.randint(sequences, 20)
    faults = {"failures": rng.choice([0, 0.2]), "hangs": rng.choice([0, 0, 0.05])}
    below = LowerTiers(rng.randint(1, 3 * pages), rng.random() < 0.7, seed, **faults) if tiers else None
    sim = Simulation(pages, page_size, rng.randint(1, 2), sequences, tokens, FixedPacer(rng.randint(1, tokens)), below)
    return torment(sim, rng, context=pages * page_size, actions=250 if tiers else 150)


def paging_run(seed, bounded=False):
    rng = random.Random(seed)
    page_size, sequences, hot, window = rng.choice([1, 2, 4]), rng.randint(1, 6), rng.randint(1, 4), rng.randint(2, 3)
    pages, tokens, longest = hot + window + rng.choice([1, 2, 8, 20]), rng.randint(sequences, 20), rng.randint(8, 30)
    disk, faults = rng.random() < 0.5, {"failures": rng.choice([0, 0.2]), "hangs": rng.choice([0, 0.1])}
    below = LowerTiers(host_pages_for(longest, disk) * rng.choice([1, 1, 2, 5]), disk, seed, **faults)
    paging = {"hot_pages": hot, "window": window, "lookahead": rng.randint(2, 10)}
    groups = rng.randint(2, 3)
    if bounded:
        stack = Layers(TailOnlyGroup, rng.randint(1, 7), rng.randint(1, 5), rng.randint(2, 8), rng.randint(1, 4))
        groups = [Layers(Group), stack, Layers(Group), Layers(StateGroup)]
    sim = Simulation(pages, page_size, groups, sequences, tokens, None, below, paging)
    sim.drafting = rng if bounded and seed % 2 else None
    torment(sim, rng, context=longest * page_size, actions=150)
    return sim


def bounded_run(seed, skips=False):
    rng = random.Random(seed)
    page_size, sequences = rng.choice([1, 2, 4]), rng.randint(1, 6)
    tokens, pages = rng.randint(sequences, 20), rng.randint(2, 14)
    kinds = rng.choice(BOUNDED_MODELS)
    windows = [rng.randint(1, 12) if issubclass(kind, WindowGroup) else 0 for kind in kinds]
    groups = [
        Layers(kind, rng.randint(1, 7), size, rng.randint(2, 8)) for kind, size in zip(kinds, windows, strict=True)
    ]
    if skips:
        stack = Layers(TailOnlyGroup, rng.randint(1, 7), rng.randint(1, 5), rng.randint(2, 8), rng.randint(1, 4))
        groups, pages = [Layers(Group), stack, Layers(StateGroup)], pages + 8
    faults = {"failures": rng.choice([0, 0.2]), "hangs": rng.choice([0, 0, 0.05])}
    below = LowerTiers(rng.choice([0, rng.randint(1, 3 * pages)]), rng.random() < 0.6, seed, **faults)
    sim = Simulation(pages, page_size, groups, sequences, tokens, FixedPacer(rng.randint(1, tokens)), below)
    sim.drafting = rng.choice([None, rng, rng])
    longest = most(20, lambda count: sim.division.holds([group.pages_to_prefill(count) for group in sim.cache.groups]))
    torment(sim, rng, context=longest * page_size, actions=100)
    return sim


def torment(sim, rng, context, actions):
    for _ in range(actions):
        action = rng.random()
        if action < 0.15:
            length = rng.randint(1, context)
            shared = rng.randint(0, length)
            text = prompt(rng.randrange(4), shared) + prompt(rng.random(), length - shared)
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
        elif action < 0.205:
            sim.cache.clear()
        elif action < 0.5:
            sim.launch()
        elif action < 0.7:
            sim.below.progress()
        else:
            sim.collect()
    sim.drain()
    return sim.scheduler


def test_hostile_schedules_leak_nothing_share_nothing_wrongly_and_end():
    runs = [hostile_run(seed) for seed in range(300)]
    assert sum(run.preemptions for run in runs) > 300
    assert sum(run.prefix_hit_tokens for run in runs) > 10_000


def test_schedules_are_sound_with_copies_that_end_late_out_of_order_or_never():
    runs = [hostile_run(seed, tiers=True) for seed in range(200)]
    totals = [run.cache.stats() for run in runs]
    assert sum(run.preemptions for run in runs) > 200
    assert sum(each["host"].hit_tokens for each in totals) > 2000
    assert sum(each["disk"].hit_tokens for each in totals if "disk" in each) > 2000
    assert sum(each["disk"].late_reads for each in totals if "disk" in each) > 5


def test_schedules_are_sound_with_contexts_larger_than_the_pool():
    runs = [paging_run(seed) for seed in range(200, 300)]
    works = [work for run in runs for plan in run.plans for work in plan]
    assert sum(min(work.pages[0]) < 0 for work in works) > len(works) / 2
    assert sum(run.scheduler.preemptions for run in runs) > 20
    for tier in "host", "disk":
        assert sum(stats[tier].hit_tokens for run in runs if tier in (stats := run.cache.stats())) > 500


def test_schedules_are_sound_with_rows_on_the_host_beside_windows_and_states():
    runs = [paging_run(seed, bounded=True) for seed in range(10)]
    works = [work for run in runs for plan in run.plans for work in plan]
    assert sum(min(work.pages[0]) < 0 for work in works) > len(works) / 3
    assert sum(run.scheduler.preemptions for run in runs) > 2
    assert sum(run.cache.stats()["host"].hit_tokens for run in runs) > 100


def test_schedules_are_sound_where_prompts_skip_the_last_layers():
    runs = [bounded_run(seed, skips=True) for seed in range(40)]
    assert sum(work.skipped for run in runs for plan in run.plans for work in plan) > 1000
    assert sum(run.scheduler.preemptions for run in runs) > 10
    assert sum(run.scheduler.prefix_hit_tokens for run in runs) > 1000


def test_schedules_are_sound_with_windows_states_and_drafts_in_shared_slabs():
    runs = [bounded_run(seed) for seed in range(130)]
    works = [work for run in runs for plan in run.plans for work in plan]
    assert sum(run.scheduler.preemptions for run in runs) > 50
    assert sum(bool(work.drafts and work.targets) for work in works) > 50
    assert sum(bool(work.recomputed) for work in works) > 200
    for tier in "device", "host", "disk":
        assert sum(stats[tier].hit_tokens for run in runs if tier in (stats := run.cache.stats())) > 200


def test_pages_stay_on_the_device_until_another_sequence_needs_the_room():
    paging = {"hot_pages": 3, "window": 2, "lookahead": 9}
    sim = Simulation(pages=20, groups=2, below=LowerTiers(100), paging=paging)
    sim.add(prompt(0, 60), max_tokens=20)
    for _ in range(10):
        sim.step()
        sim.below.progress()
    assert min(min(work.pages[0]) for plan in sim.plans for work in plan) >= 0
    sim.add(prompt(1, 200), max_tokens=2)
    sim.drain()
    assert any(len(plan) == 2 and all(min(work.pages[0]) < 0 for work in plan) for plan in sim.plans)
    assert sim.scheduler.preemptions == 0


def test_sequences_that_share_a_long_prefix_make_room_together():
    sim = Simulation(60, 4, 2, tokens=32, below=LowerTiers(600), paging={"hot_pages": 4, "window": 2, "lookahead": 17})
    sharers = [sim.add(prompt(0, 200), max_tokens=60) for _ in range(3)]
    for number in range(30):
        if number == 12:
            assert sim.scheduler.running == sharers
            newcomer = sim.add(prompt(1, 60), max_tokens=2)
        sim.step()
        while sim.below.pending:
            sim.below.progress()
    assert newcomer.done and sim.scheduler.running == sharers
    sim.drain()
    assert sim.scheduler.preemptions == 0


def test_a_long_prompt_is_chunked_beside_a_stream_that_never_pauses():
    sim = Simulation(tokens=32, pacer=FixedPacer(8))
    stream = sim.add(prompt(0, 3), max_tokens=40)
    sim.step()
    sim.plans.clear()
    sim.add(prompt(1, 100), max_tokens=1)
    slot = stream.slot
    sim.drain()
    assert [[work.length for work in plan] for plan in sim.plans[:13]] == [[1, 8]] * 12 + [[1, 4]]
    assert all(plan[0].slot == slot for plan in sim.plans)


def test_a_prompt_alone_gets_the_whole_budget():
    sim = Simulation(tokens=32, pacer=FixedPacer(8))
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


def test_nobody_is_pushed_out_for_a_request_that_would_not_fit_anyway():
    sim = Simulation(pages=32, tokens=128)
    sim.add(prompt(0, 76), max_tokens=10)
    sim.add(prompt(1, 4), max_tokens=8, priority=5)
    sim.step()
    sim.add(prompt(2, 76))
    sim.drain()
    assert sim.scheduler.preemptions == 0


def test_a_pool_that_is_too_small_does_not_thrash():
    sim = Simulation(pages=32, tokens=64)
    for seed in range(16):
        sim.add(prompt(seed, 16), max_tokens=48)
    sim.drain()
    computed = sum(work.length for plan in sim.plans for work in plan)
    assert 0 < sim.scheduler.preemptions <= 24
    assert computed < 1.6 * 16 * 63


def evicted(sim, seed=0):
    """Run a prompt of 33 tokens, then push it out of a pool of 12 pages."""
    for each in seed, 100 + seed, 200 + seed:
        sim.add(prompt(each, 33), max_tokens=1)
        sim.drain()
    return prompt(seed, 33)


def supplied(sim, sequence):
    return sim.outputs[sequence.request.id][0].prefill.cached_by_tier


@pytest.mark.parametrize(
    ("host_pages", "tiers"), [(32, {"host": 32}), (20, {"host": 16, "disk": 16}), (8, {"disk": 32})]
)
def test_a_prompt_comes_back_from_wherever_it_is(host_pages, tiers):
    sim = Simulation(pages=12, below=LowerTiers(host_pages, disk=True))
    again = sim.add(evicted(sim), max_tokens=1)
    sim.drain()
    assert supplied(sim, again) == {"device": 0} | tiers


def test_a_request_that_waits_for_a_copy_holds_nobody_up():
    sim = Simulation(pages=12, below=LowerTiers(32))
    waiting, other = sim.add(evicted(sim), max_tokens=1), sim.add(prompt(7, 3), max_tokens=3)
    for _ in range(5):
        sim.step()
    assert (waiting.done, other.done) == (False, True)
    sim.drain()


def test_a_preempted_request_resumes_from_its_spilled_pages():
    def computed(below):
        sim = Simulation(pages=32, tokens=64, below=below)
        for seed in range(8):
            sim.add(prompt(seed, 16), max_tokens=48)
        sim.drain()
        return sum(work.length for plan in sim.plans for work in plan) - 8 * 63, sim.scheduler.preemptions

    again, preemptions = computed(LowerTiers(200))
    assert 0 <= again < 4 * preemptions < computed(None)[0]  # only a partial page is computed twice


def test_a_slow_disk_is_passed_over_and_tried_again_later():
    sim = Simulation(pages=12, below=LowerTiers(8, disk=True, disk_seconds=0.05))
    sim.cache.tiers.compute_pace.observe(seconds=1, units=100)  # 0.04 s a page
    hits = []
    for seed in range(5):
        again = sim.add(evicted(sim, seed), max_tokens=1)
        sim.drain()
        hits.append(supplied(sim, again).get("disk", 0))
    assert hits[:3] == [32, 0, 0]
    assert 32 in hits[3:]


def test_a_queue_that_waits_for_one_prefix_is_not_walked_at_every_step(monkeypatch):
    sim = Simulation(tokens=32)
    for seed in range(200):
        sim.add(prompt(0, 20) + prompt(seed, 3), max_tokens=1)
    tries, admit = [], sim.cache.admit
    monkeypatch.setattr(sim.cache, "admit", lambda *args, **kwargs: tries.append(1) or admit(*args, **kwargs))
    sim.launch()
    assert len(tries) == 1 + sim.limits.sequences
    sim.drain()
