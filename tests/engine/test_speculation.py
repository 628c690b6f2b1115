"""Speculation changes the speed and nothing else."""

import json
import random
import shutil
from array import array
from collections import Counter
from copy import deepcopy
from dataclasses import replace

import pytest

from counting import Counting
from heads import HEADS_BY_NAME, METHODS, VOCAB
from spillgate.engine import Request, SamplingParams, StartupError
from spillgate.engine.runner import results
from spillgate.engine.scheduler.sequence import Sequence
from spillgate.engine.speculation.estimates import Acceptance, Bias, Load, StepTime, choose_lengths
from spillgate.engine.speculation.proposer import NgramIndex
from tiny import greedy_tokens, logprobs_of, run, save_tiny_model, tokens_in

GREEDY = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
PAGE = 2**-17  # GiB: at least one page of 4 tokens


def prompt(seed, length=8):
    return random.Random(seed).choices(range(VOCAB), k=length)


@pytest.mark.parametrize(("config", "drafts"), [(None, True), ({"method": "none"}, False)])
def test_a_cpu_drafts_from_ngrams_unless_told_not_to(start, config, drafts):
    engine = start(speculative_config=config)
    assert engine.generate([[7] * 20], replace(GREEDY, logit_bias={7: 100})) == [[7] * 16]
    assert (engine.stats().speculation.accepted_tokens > 0) == drafts


def test_a_drafter_is_quantized_apart_from_its_target(start, tmp_path):
    model = save_tiny_model(tmp_path, hidden_size=64, intermediate_size=128)
    config = {"model": str(tmp_path), "num_speculative_tokens": 3, "quantization": "int8"}
    engine = start(tmp_path, speculative_config=config)
    assert engine.generate([prompt(0)], GREEDY) == [greedy_tokens(model, prompt(0), GREEDY.max_tokens)]
    assert engine.stats().speculation.accepted_tokens > 6
    assert engine.info.memory["drafter"] < engine.info.memory["weights"] / 2


@pytest.mark.parametrize("method", METHODS)
def test_greedy_output_is_the_targets_through_preemption_and_spill(start, drafters, method):
    small = {"block_size": 4, "num_gpu_blocks_override": 24, "kv_offloading_size": 400 * PAGE}
    engine = start(**drafters.settings(method), **small)
    prompts = [prompt(seed, length) for seed, length in enumerate([8, 1, 40, 9, 12, 5])]
    right = [greedy_tokens(drafters.target, each, 30) for each in prompts]
    for _ in range(2):
        assert engine.generate(prompts, replace(GREEDY, max_tokens=30)) == right
    stats = engine.stats()
    assert stats.preemptions > 0
    assert stats.tiers["host"].hit_tokens > 0
    assert 0.15 < stats.speculation.accepted_tokens / stats.speculation.draft_tokens < 1
    assert stats.eager_steps == 0


@pytest.mark.parametrize("eager", [False, True], ids=["replayed", "eager"])
@pytest.mark.parametrize("name", HEADS_BY_NAME)
def test_a_trained_head_drafts_what_its_dense_forward_does(start, drafters, monkeypatch, caplog, name, eager):
    proposed, propose = [], Sequence.propose
    monkeypatch.setattr(
        Sequence, "propose", lambda self, *args: (proposed.append((list(self.tokens), args[0])), propose(self, *args))
    )
    engine = start(**drafters.settings(name), enforce_eager=eager, block_size=4)
    prompts = [prompt(seed) for seed in range(5)] + [prompt(5, 45)]
    engine.generate(prompts, GREEDY)
    engine.generate([prompts[-1]], GREEDY)  # on pages from the cache
    assert len(proposed) > 20
    for tokens, drafts in proposed:
        assert drafts == drafters.head(name).draft(tokens, len(drafts))
    stats = engine.stats().speculation
    assert stats.accepted_per_position[0] / stats.drafts > 8 / VOCAB  # far above chance
    assert not caplog.text


def drafting_for_itself(drafters):
    """Every draft is then right."""
    settings = drafters.settings("draft_model")
    settings["speculative_config"]["model"] = str(settings["model"])
    return settings


def test_a_draft_model_catches_up_in_pieces_and_its_pages_are_cached(start, drafters):
    engine = start(**drafting_for_itself(drafters))
    request = Request(id="", prompt=prompt(0, 100), sampling=replace(GREEDY, temperature=1, seed=1, max_tokens=20))
    first, again = ([len(output.token_ids) for output in run(engine, request)["", 0]] for _ in range(2))
    assert first == [1, 1, 1, 1, 4, 4, 4, 4]  # 32 rows a step
    assert again == [1, 4, 4, 4, 4, 3]


def test_a_drafters_missing_pages_do_not_shorten_a_hit(start, drafters, tmp_path):
    disk = {"kv_disk_dir": str(tmp_path), "kv_disk_size": 0.01}
    with start(**drafters.settings("none"), **disk) as plain:
        right = plain.generate([prompt(0, 70)], GREEDY)
    engine = start(**drafting_for_itself(drafters), **disk)
    assert engine.generate([prompt(0, 70)], GREEDY) == right
    assert engine.stats().prefix_hit_tokens == 64
    assert engine.stats().speculation.accepted_tokens == engine.stats().speculation.draft_tokens > 4


@pytest.mark.parametrize("limit", range(1, 7))
def test_an_accepted_run_does_not_overshoot(start, drafters, limit):
    sampling = replace(GREEDY, max_tokens=limit, logit_bias={5: 100}, logprobs=0)
    outputs = run(start(**drafters.settings("ngram")), Request(id="", prompt=[5] * 9, sampling=sampling))["", 0]
    assert [len(output.logprobs) for output in outputs] == [1, *filter(None, [min(limit - 1, 4), max(limit - 5, 0)])]
    assert tokens_in(outputs) == [5] * limit


def test_drafts_leave_a_sampled_row_for_a_request_that_arrives_with_them(start, drafters):
    limits = {"max_num_seqs": 256, "max_num_batched_tokens": 1024, "num_gpu_blocks_override": 1024}
    engine, sampling = start(**drafting_for_itself(drafters), **limits), replace(GREEDY, logit_bias={5: 100})
    engine.add(Request(id="streams", prompt=[5] * 4, sampling=sampling, n=128))
    engine.step()
    outputs = run(engine, Request(id="late", prompt=[5] * 4, sampling=sampling))
    assert tokens_in(outputs["late", 0]) == [5] * 16
    assert engine.stats().speculation.drafts > 128


def test_time_spent_idle_after_an_abort_is_not_taken_for_drafting(start, drafters):
    engine = start(**drafting_for_itself(drafters))
    first_guess = engine._speculator._drafting_time.share
    engine.add(Request(id="", prompt=prompt(0), sampling=GREEDY))
    engine.step()
    engine.abort("")
    engine.generate([prompt(1)], replace(GREEDY, max_tokens=1))
    assert engine._speculator._drafting_time.share == first_guess
    engine.generate([prompt(1)], GREEDY)
    assert engine._speculator._drafting_time.share != first_guess


def launches(engine, monkeypatch):
    """For each step from now on, how many were in flight at its launch, and whether it had drafts."""
    runner, seen = engine._runner, []
    launch = runner.launch

    def note(batch):
        seen.append((runner.steps_in_flight, any(seq.drafts for seq in batch)))
        launch(batch)

    monkeypatch.setattr(runner, "launch", note)
    return seen


def test_steps_overlap_except_around_drafts(start, monkeypatch):
    engine = start(speculative_config={"method": "ngram", "num_speculative_tokens": 3})
    seen = launches(engine, monkeypatch)
    # It says 21, 22 and so on, of which the prompt has a part.
    sampling = replace(GREEDY, max_tokens=30)
    engine.add(Request(id="", prompt=[*range(26, 36), 0], sampling=sampling), Counting(20, vocab_size=64, choices=1))
    assert tokens_in(run(engine)["", 0]) == list(range(21, 51))
    first, last = (pick(at for at, (_, drafts) in enumerate(seen) if drafts) for pick in (min, max))
    assert seen[2:first] == [(1, False)] * (first - 2) != []
    assert seen[first : last + 1] == [(0, True)] * 2
    assert seen[-4:] == [(1, False)] * 4


def test_a_step_with_drafts_is_launched_before_the_last_ones_outputs_are_returned(start, drafters, monkeypatch):
    engine = start(**drafters.settings("ngram"))
    seen = launches(engine, monkeypatch)
    engine.add(Request(id="", prompt=[5] * 9, sampling=replace(GREEDY, logit_bias={5: 100})))
    assert tokens_in(engine.step()) == [5]
    assert seen == [(0, False), (0, True)]


def test_a_draft_model_that_cannot_pay_is_not_even_tried(start, drafters, monkeypatch):
    settings = drafting_for_itself(drafters)
    settings["speculative_config"]["num_speculative_tokens"] = None
    engine = start(**settings)
    collect = engine._runner.collect
    monkeypatch.setattr(engine._runner, "collect", lambda: (step := collect())._replace(seconds=machine(step.tokens)))
    engine.generate([prompt(seed) for seed in range(4)], GREEDY)
    assert engine.stats().speculation.drafts == 0


def chi_square_of_first_two_tokens(engine, target):
    text = [*range(VOCAB), 7]
    sampling = SamplingParams(temperature=2, top_k=3, max_tokens=3, ignore_eos=True, seed=0, logprobs=1)
    outputs = run(engine, Request(id="", prompt=text, sampling=sampling, n=400))
    seen = Counter(tuple(tokens_in(each)[:2]) for each in outputs.values())

    def top(tokens):
        best = logprobs_of(target, tokens)[-1].topk(3)
        return zip(best.indices.tolist(), (best.values / 2).softmax(-1).tolist(), strict=True)

    expected = {(a, b): 400 * p * q for a, p in top(text) for b, q in top([*text, a])}
    return sum((seen[pair] - count) ** 2 / count for pair, count in expected.items())


@pytest.mark.parametrize("method", METHODS)
def test_sampled_output_has_the_targets_distribution(start, drafters, method, monkeypatch):
    engine = start(**drafters.settings(method))
    assert chi_square_of_first_two_tokens(engine, drafters.target) < 26.1  # p = 0.001 at 8 degrees of freedom
    assert engine.stats().speculation.drafts > 200

    decode = results.Results.decode

    def lean_to_the_likeliest(self, plan):
        """The planted bias: a third of the verifications end on the likeliest token."""
        outcomes = decode(self, plan)
        for at in range(0, len(plan), 3):
            if plan[at].drafts:
                outcomes[at].tokens = outcomes[at].logprobs[0].top_ids
        return outcomes

    monkeypatch.setattr(results.Results, "decode", lean_to_the_likeliest)
    assert chi_square_of_first_two_tokens(engine, drafters.target) > 26.1


def test_a_head_for_another_model_is_reported_once(start, drafters, caplog, tmp_path):
    head = deepcopy(drafters.head("dflash"))
    head.tensors["norm.weight"].data.zero_()  # it always drafts token 0
    head.save(tmp_path)
    engine = start(drafters.folder / "target", speculative_config={"model": str(tmp_path), "num_speculative_tokens": 2})
    engine.generate([prompt(seed) for seed in range(8)], replace(GREEDY, max_tokens=30))
    assert caplog.text.count("Was the drafter trained for this model?") == 1


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("draft_model", {"vocab_size": 25}, "vocab_size is 25, but the model's is 24"),
        ("eagle3", {"target_hidden_size": 128}, "states of width 128"),
        ("eagle3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 5]}}, "has 4 layers"),
        ("dspark", {"target_layer_ids": [0, 4]}, "has 4 layers"),
        ("dspark", {"target_layer_ids": [0, 1, 2]}, "fc.weight has shape"),
        ("dspark", {"mask_token_id": 24}, "mask_token_id"),
        ("dflash", {"block_size": 3}, "block holds 2"),
        ("dflash", {"is_neox_style": False}, "is_neox_style"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(start, drafters, tmp_path, name, changes, message):
    settings = drafters.settings(name)
    folder = shutil.copytree(drafters.folder / name, tmp_path / name)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    settings["speculative_config"]["model"] = str(folder)
    with pytest.raises(StartupError, match=message):
        start(**settings)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "medusa"}, "method must be one of"),
        ({"method": "eagle3"}, "needs a model"),
        ({"method": "mtp"}, "needs a checkpoint with MTP layers"),
        ({"method": "ngram", "num_speculative_token": 3}, "did you mean num_speculative_tokens"),
        ({"method": "ngram", "num_speculative_tokens": "three"}, "must be a whole number"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "from 1 to 32"),
        ({"model": "any", "quantization": "int3"}, "quantization must be int8, int4 or none"),
        ({"method": "ngram", "rejection_sample_method": "synthetic"}, "rejection_sample_method"),
    ],
)
def test_a_bad_config_is_refused(start, config, message):
    with pytest.raises(StartupError, match=message):
        start(speculative_config=config)


def test_the_ngram_index_finds_what_a_rescan_would():
    rng, tokens = random.Random(0), array("i")
    index = NgramIndex(tokens, 2, 5)
    for _ in range(120):
        tokens.extend(rng.choices(range(3), k=rng.randint(1, 2)))
        size = len(tokens)
        found = [(n, end) for n in range(2, 6) for end in range(n, size) if tokens[end - n : end] == tokens[size - n :]]
        assert index.match() == max(found, default=(0, 0))[::-1]


def machine(rows):
    """Reading the weights takes as long as computing six rows."""
    return max(6, rows)


@pytest.mark.parametrize(
    ("chances", "pass_cost", "lengths"),
    [
        ([[0.95] * 10], 0, [5]),
        ([[0.6] * 10], 1, [2]),
        ([[0.2] * 10], 2, [0]),
        ([[0.9] * 4, [0.15] * 4], 0, [4, 0]),
        ([[0.9] * 4] * 16, 0, [0] * 16),  # with the multipliers full, a draft only takes a sure token's place
    ],
)
def test_draft_lengths_follow_acceptance_and_cost(chances, pass_cost, lengths):
    def cost(tokens, pairs, sequences, longest):
        return machine(len(chances) + tokens) + pass_cost * longest

    assert choose_lengths(chances, [0] * len(chances), len(chances), 64, cost) == lengths


@pytest.mark.parametrize(("context", "length"), [(100, 5), (10_000, 2)])
def test_drafts_are_shorter_where_each_row_attends_to_more(context, length):
    def cost(tokens, pairs, sequences, longest):
        return machine(1 + tokens) + (context + pairs) / 3000

    assert choose_lengths([[0.7] * 10], [context], 1, 64, cost) == [length]


def decoding(sequences, rows, context):
    return Load(sequences * rows, sequences * rows, sequences * context, sequences * rows * context)


def test_step_times_keep_their_shape_through_noise_and_drift():
    times, rng = StepTime(), random.Random(0)
    for step in range(600):
        rows = rng.choice([1, 4, 6, 16]) if step < 300 else 1
        noise = rng.uniform(0.95, 1.05) * (5 if step % 50 == 49 else 1)
        times.observe(decoding(1, rows, 100), machine(rows) * (1 + step / 600) * noise)
    assert [times.estimate(decoding(1, rows, 100)) for rows in (1, 6, 12)] == pytest.approx([12, 12, 24], rel=0.25)


def test_step_times_tell_contexts_apart_and_carry_over_to_a_longer_one():
    def seconds(load):
        return 0.005 * machine(load.rows) + 1e-6 * load.keys + 2e-6 * load.pairs

    times, rng = StepTime(), random.Random(0)
    for _ in range(200):
        load = decoding(rng.choice([1, 4, 16]), rng.choice([1, 2, 4]), rng.choice([100, 2000]))
        times.observe(load, seconds(load) * rng.uniform(0.95, 1.05))
    for load in [decoding(16, rows, context) for rows in (1, 3) for context in (100, 2000, 8000)]:
        assert times.estimate(load) == pytest.approx(seconds(load), rel=0.12)


def test_acceptance_is_learned_for_each_sequence_and_forgotten_when_unused():
    acceptance, easy, hard = Acceptance(lambda kind: 0.7), Bias(), Bias()
    for step in range(300):
        acceptance.observe(0, easy, step % 2 == 0)
        acceptance.observe(0, hard, step % 20 == 0)
    assert [acceptance.chance(0, bias) for bias in (easy, hard)] == pytest.approx([0.5, 0.05], abs=0.08)
    for _ in range(2000):
        acceptance.fade()
    assert acceptance.chance(0, Bias()) == pytest.approx(0.7, abs=0.01)
