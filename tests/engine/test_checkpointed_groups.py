"""Windows and recurrent states: what a sequence holds, and where a prefix can be resumed."""

import random
from contextlib import nullcontext

import pytest
import torch

from lower_tiers import LowerTiers
from questions import converse, only_at_request_ends
from replays import exact_and_replayed, window_mask
from simulation import VOCAB, Layers, Simulation
from spillgate.engine import Request, SamplingParams, StartupError
from spillgate.engine.kv.groups.full import Group
from spillgate.engine.kv.groups.recurrent import StateGroup
from spillgate.engine.kv.groups.window import RecomputedWindowGroup, WindowGroup
from tiny import random_prompt, run, save_tiny_model, tokens_in

WINDOWED = [Layers(Group), Layers(WindowGroup, page_bytes=5, window=10, ahead=8)]
RECURRENT = [Layers(Group), Layers(StateGroup, page_bytes=12)]
both = pytest.mark.parametrize("groups", [WINDOWED, RECURRENT], ids=["window", "state"])


def prompt(seed, length):
    return random.Random(seed).choices(range(1, VOCAB), k=length)


def ask(sim, tokens, max_tokens=1):
    """The tokens that each tier supplied, and the reply."""
    sequence = sim.add(tokens, max_tokens)
    while not sequence.done or sim.below.pending:
        sim.step()
        sim.below.progress()
    supplied = sim.outputs[sequence.request.id][0].prefill.cached_by_tier
    return {tier: count for tier, count in supplied.items() if count}, sim.tokens_of(sequence)


@pytest.mark.parametrize(("groups", "prefilling", "decoding"), [(WINDOWED, 12, 5), (RECURRENT, 5, 3)])
def test_their_memory_does_not_grow_with_the_context(groups, prefilling, decoding):
    sim = Simulation(pages=20, groups=groups)
    sequence, held = sim.add(prompt(0, 200), max_tokens=40), {False: 0, True: 0}
    while not sequence.done:
        while sim.launch():
            stage = len(sequence.tokens) > 200
            held[stage] = max(held[stage], len(sim.pools[1]._holders))
        sim.collect()
    sim.drain()
    assert 0 < held[False] <= prefilling and 0 < held[True] <= decoding


@both
def test_the_second_question_leaves_a_checkpoint_and_the_third_hits_it(groups):
    sim = Simulation(groups=groups)
    assert [ask(sim, prompt(0, 80) + [seed] * 20)[0] for seed in (1, 2, 3)] == [{}, {}, {"device": 80}]


def test_a_branch_gets_a_snapshot_with_no_full_attention_to_show_it():
    sim = Simulation(groups=WINDOWED[1:])
    assert [ask(sim, prompt(0, 80) + [seed] * 20)[0] for seed in (1, 2, 3)] == [{}, {}, {"device": 80}]


@both
def test_questions_that_arrive_together_compute_their_prefix_once(groups):
    sim = Simulation(groups=groups, tokens=128)
    for seed in range(1, 5):
        sim.add(prompt(0, 80) + [seed] * 20, max_tokens=1)
    sim.drain()
    assert sum(work.length for plan in sim.plans for work in plan) == 80 + 4 * 20


@both
def test_the_last_full_pages_of_a_prompt_and_of_its_reply_are_hit(groups):
    sim = Simulation(groups=groups)
    _, reply = ask(sim, prompt(0, 50), max_tokens=30)
    assert ask(sim, prompt(0, 50) + reply + [1, 2])[0] == {"device": 76}
    assert ask(sim, prompt(0, 50))[0] == {"device": 48}


def test_branch_points_raise_the_hit_rate_by_more_than_a_third():
    def hit_rate(policy):
        sim = Simulation(pages=400, page_size=16, groups=WINDOWED, tokens=256)
        with policy:
            converse(lambda tokens: ask(sim, tokens, 4)[1], prefixes=2, prefix_tokens=400, questions=6, vocabulary=6)
        return sim.scheduler.prefix_hit_tokens / sim.scheduler.prefix_query_tokens

    assert hit_rate(nullcontext()) > 4 / 3 * hit_rate(only_at_request_ends()) > 0.5


@both
@pytest.mark.parametrize(("host_pages", "tier"), [(200, "host"), (8, "disk")])
def test_a_checkpoint_comes_back_from_a_lower_tier(groups, host_pages, tier):
    sim = Simulation(pages=12, groups=groups, below=LowerTiers(host_pages, disk=True))
    for seed in range(12):
        ask(sim, prompt(seed, 41))
    assert ask(sim, prompt(0, 41))[0] == {tier: 40}
    sim.drain()


@both
def test_a_hit_whose_checkpoint_is_damaged_is_computed_again(groups):
    sim = Simulation(pages=12, groups=groups, below=LowerTiers(200))
    ask(sim, prompt(0, 41))
    sim.cache.forget_device()
    sim.below.failures, sim.below.rng.randint = 1, lambda _, count: count - (count < 10)  # only the short run
    assert ask(sim, prompt(0, 41))[0] == {}
    sim.drain()


@both
def test_a_preempted_sequence_resumes_from_its_last_full_page(groups):
    sim = Simulation(pages=8, groups=groups, tokens=64, below=LowerTiers(400))
    for seed in range(8):
        sim.add(prompt(seed, 16), max_tokens=64)
    sim.drain()
    again = sum(work.length for plan in sim.plans for work in plan) - 8 * 79
    assert 0 <= again < 4 * sim.scheduler.preemptions


@both
def test_memory_passes_between_the_groups(groups):
    sim = Simulation(pages=24, groups=groups, tokens=64)
    share = sim.division.nbytes // 2 // groups[0].page_bytes
    ask(sim, prompt(0, 4 * share))  # full attention takes half, though its pages are by far the smaller
    short = [sim.add(prompt(seed, 9), max_tokens=20) for seed in range(1, 5)]
    sim.step()
    assert sim.scheduler.running == short
    sim.drain()


@pytest.mark.parametrize(("pages", "host_pages"), [(30, 0), (6, 36)], ids=["device", "host"])
def test_chats_that_drop_their_replies_keep_only_their_histories(pages, host_pages):
    """A slab holds 30 pages of tokens. A chat's history needs 2 slabs, and with all its replies 6."""
    groups = [Layers(Group), Layers(StateGroup, page_bytes=30)]
    sim = Simulation(pages, page_size=1, groups=groups, tokens=64, below=LowerTiers(host_pages))
    for turn in range(12):
        for chat in range(4):
            sim.scheduler.prefix_hit_tokens = 0
            ask(sim, [chat + 1] * 5 * (turn + 1), max_tokens=10)
            assert sim.scheduler.prefix_hit_tokens >= 5 * turn - 1


def test_replay_keeps_no_window_in_any_tier():
    sim = Simulation(groups=[Layers(Group), Layers(RecomputedWindowGroup, 5, window=10)], below=LowerTiers(200))
    ask(sim, prompt(0, 80) + [1] * 20)
    assert ask(sim, prompt(0, 80) + [2] * 20)[0] == {"device": 80 - 12}
    assert not sim.pools[1].keys_by_age() and not sim.below.host_memory[1]


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return folder, save_tiny_model(folder, "gemma3", layer_types=["sliding_attention", "full_attention"] * 3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_replay_is_the_approximation_that_it_claims_to_be(start, gemma, device):
    (folder, model), prefix = gemma, random_prompt(0, 80)
    engine = start(folder, swa_bounded_replay=True, block_size=8, max_num_batched_tokens=16, device=device)
    assert not engine.info.failed_backends
    sampling = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
    engine.generate([[*prefix, 3]], sampling)
    for question in [4, 5], [6]:  # the first must leave the shared pages as they were
        outputs = run(engine, Request(id="", prompt=prefix + question, sampling=sampling))["", 0]
        assert outputs[0].prefill.cached_tokens == 56
        reply = tokens_in(outputs)
        tokens = torch.tensor([prefix + question + reply[:-1]])

        def forward(replay_start, tokens=tokens, reply=reply):
            windows = {"sliding_attention": (21, replay_start), "full_attention": (999, 0)}
            masks = {kind: window_mask(tokens.shape[1], *window)[None, None] for kind, window in windows.items()}
            return model(tokens, attention_mask=masks).logits[0, -6:].log_softmax(-1)[range(6), reply]

        full = [layer.self_attn for layer in model.model.layers[1::2]]
        exact, replayed = exact_and_replayed(forward, full, range(56, 80))
        ours = torch.tensor([score.logprob for output in outputs for score in output.logprobs])
        assert (ours - replayed).abs().max() < 1e-3 < 0.1 < (ours - exact).abs().max()


def test_replayed_and_exact_runs_share_no_stored_page(start, gemma, tmp_path):
    def cached(**settings):
        with start(gemma[0], kv_disk_dir=str(tmp_path), kv_disk_size=0.1, kv_offloading_size=0.01, **settings) as it:
            request = Request(id="", prompt=random_prompt(0, 81), sampling=SamplingParams(max_tokens=1))
            return run(it, request)["", 0][0].prefill.cached_by_tier.get("disk", 0)

    assert [cached(swa_bounded_replay=True), cached(), cached()] == [0, 0, 80]


@pytest.mark.parametrize(
    ("family", "fault"), [("llama", "no sliding window"), ("mistral", "no full attention"), ("qwen3_5", "recurrent")]
)
def test_replay_is_refused_where_it_cannot_work(start, tmp_path, family, fault):
    save_tiny_model(tmp_path, family, max_position_embeddings=8192)
    with pytest.raises(StartupError, match=f"--swa-bounded-replay .* has {fault}"):
        start(tmp_path, swa_bounded_replay=True)
