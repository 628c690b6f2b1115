"""The engine as a library, on a tiny model."""

import math
import threading
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from counting import Counting
from spillgate.engine import Request, RequestError, SamplingParams, StartupError
from spillgate.engine.api import NOTHING_TO_PICK
from spillgate.engine.runner.stages import Stages
from spillgate.kernels.cpu.backend import CpuKernels
from tiny import VOCAB, greedy_tokens, logprobs_of, random_prompt, run, tokens_in

GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
SAMPLED = SamplingParams(
    seed=-5,
    top_k=50,
    top_p=0.9,
    repetition_penalty=1.2,
    frequency_penalty=0.5,
    max_tokens=30,
    ignore_eos=True,
    logprobs=2,
)
PROMPTS = [random_prompt(seed, length) for seed, length in enumerate([40, 3, 17, 64, 1, 29])]


def scored_replies(engine, prompts):
    requests = [Request(id=str(n), prompt=prompt, sampling=SAMPLED) for n, prompt in enumerate(prompts)]
    outputs = run(engine, *requests)
    return [[(each.token_ids, each.logprobs) for each in outputs[request.id, 0]] for request in requests]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"enforce_eager": True}, {"max_num_batched_tokens": 5}, {"num_gpu_blocks_override": 26, "block_size": 4}],
    ids=["replayed", "eager", "chunked", "preempted"],
)
def test_an_answer_is_the_same_to_the_bit_however_it_is_scheduled(start, dtype, settings):
    alone = start(dtype=dtype, enforce_eager=True, max_num_batched_tokens=128)
    engine = start(dtype=dtype, **settings)
    assert scored_replies(engine, PROMPTS) == [scored_replies(alone, [prompt])[0] for prompt in PROMPTS]
    stats = engine.stats()
    assert (stats.replayed_steps == 0) == (stats.eager_steps > 0) == ("enforce_eager" in settings)
    assert (stats.preemptions > 0) == ("block_size" in settings)
    assert (stats.running, stats.waiting, stats.kv_usage) == (0, 0, 0)


def test_threads_wait_for_each_other_nine_times_a_layer(start, llama, monkeypatch):
    """Two norms, four products, RoPE, attention and the activation."""
    programs, make = [], CpuKernels.program
    monkeypatch.setattr(CpuKernels, "program", lambda *args: programs.append(make(*args)) or programs[-1])
    start().generate(PROMPTS[:1], GREEDY)
    layers = max(program.barriers for program in programs) / 9
    assert layers == pytest.approx(llama[1].config.num_hidden_layers, abs=0.5)


def test_the_reference_back_end_samples_the_same_tokens(start):
    assert start(attention_backend="reference").generate(PROMPTS, SAMPLED) == start().generate(PROMPTS, SAMPLED)


def test_logprobs_are_those_of_transformers_before_any_adjustment(start, llama):
    prompt = random_prompt(9, 70)
    engine = start()
    engine.generate([prompt])  # a cached prompt must be scored all the same
    sampling = replace(SAMPLED, temperature=0.5, logit_bias={7: 3}, max_tokens=5, prompt_logprobs=3)
    outputs = run(engine, Request(id="", prompt=prompt, sampling=sampling))["", 0]
    tokens, scores = prompt + tokens_in(outputs), outputs[0].prefill.logprobs + [each.logprobs[0] for each in outputs]
    assert [len(score.top_ids) for score in scores] == [3] * 69 + [2] * 5
    for score, token, row in zip(scores, tokens[1:], logprobs_of(llama[1], tokens[:-1]), strict=True):
        top = row.topk(len(score.top_ids))
        assert (score.rank, score.top_ids) == ((row >= row[token]).sum(), top.indices.tolist())
        assert [score.logprob, *score.top_logprobs] == pytest.approx(
            [float(row[token]), *top.values.tolist()], abs=1e-4
        )


@pytest.mark.parametrize("caching", [True, False])
def test_choices_differ_and_share_their_prompt(start, caching):
    engine = start(enable_prefix_caching=caching)
    request = Request(id="", prompt=random_prompt(0, 65), sampling=replace(SAMPLED, max_tokens=8), n=4)
    first = run(engine, request)
    assert len({tuple(tokens_in(outputs)) for outputs in first.values()}) == 4
    assert engine.stats().step_tokens == 64 + 4 * 8
    again = run(engine, request)
    assert {key: tokens_in(each) for key, each in again.items()} == {
        key: tokens_in(each) for key, each in first.items()
    }
    assert again["", 0][0].prefill.cached_tokens == (64 if caching else 0)


@pytest.mark.parametrize(
    ("settings", "length", "reason"),
    [
        ({}, 1, "stop"),
        ({"ignore_eos": True}, 6, "length"),
        ({"min_tokens": 3}, 4, "stop"),
        ({"ignore_eos": True, "stop_token_ids": (2,)}, 1, "stop"),
        ({"max_tokens": 0}, 0, "length"),
    ],
    ids=str,
)
def test_how_a_choice_ends(start, settings, length, reason):
    sampling = SamplingParams(**{"logit_bias": {2: 100}, "max_tokens": 6} | settings)
    outputs = run(start(), Request(id="", prompt=[5], sampling=sampling))["", 0]
    assert (len(tokens_in(outputs)), outputs[-1].finish_reason) == (length, reason)


def test_waiting_choices_hold_one_copy_of_their_prompt(start):
    engine = start()
    engine.add(Request(id="", prompt=random_prompt(0, 65), n=100))
    engine.step()
    leases = [sequence.seq_pages for sequence in engine.scheduler.waiting]
    assert len(leases) == 99
    assert len({(id(seq_pages.tokens), id(seq_pages.keys(16))) for seq_pages in leases}) == 1


def test_an_abort_frees_its_pages_within_a_step_and_disturbs_nobody(start, llama):
    engine = start()
    engine.add(Request(id="gone", prompt=PROMPTS[0], sampling=GREEDY, n=2))
    for _ in range(4):
        engine.step()
    engine.abort("gone")
    engine.abort("unknown")
    assert engine.step() == []
    assert (engine.busy, engine.stats().kv_usage) == (False, 0)
    assert engine.generate([PROMPTS[0]], GREEDY) == [greedy_tokens(llama[1], PROMPTS[0], 20)]


@pytest.mark.parametrize(
    ("param", "changes"),
    [
        ("prompt", {"prompt": []}),
        ("prompt", {"prompt": [VOCAB]}),
        ("prompt", {"prompt": [5] * 600}),
        ("max_tokens", {"prompt": [5] * 500}),
        ("n", {"n": 0}),
        ("temperature", {"sampling": SamplingParams(temperature=float("nan"))}),
        ("logit_bias", {"sampling": SamplingParams(logit_bias={-1: 1})}),
        ("stop_token_ids", {"sampling": SamplingParams(stop_token_ids=(VOCAB,))}),
        ("min_tokens", {"sampling": SamplingParams(min_tokens=17)}),
    ],
)
def test_a_bad_request_names_its_field(start, param, changes):
    engine = start(enforce_eager=True)
    with pytest.raises(RequestError) as refusal:
        engine.add(Request(**{"id": "", "prompt": [5]} | changes))
    assert (refusal.value.param, engine.busy) == (param, False)


def test_nan_logits_fail_one_request(start, llama, tmp_path):
    model = type(llama[1]).from_pretrained(llama[0])
    with torch.no_grad():
        model.model.embed_tokens.weight[0] = torch.nan
    model.save_pretrained(tmp_path)
    engine, sampling = start(tmp_path), replace(GREEDY, logit_bias={0: -100}, logprobs=2)
    outputs = run(engine, *(Request(id=str(n), prompt=[n] * 20, sampling=sampling) for n in (0, 5)))
    assert [output.finish_reason for output in outputs["0", 0]] == ["error"]
    assert [tokens_in(outputs["5", 0])] == start().generate([[5] * 20], sampling)


def test_running_out_of_memory_fails_that_step_and_not_the_engine(start, llama, monkeypatch):
    engine = start()

    def fail(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Stages, "score_prompt", fail)
    outputs = run(engine, Request(id="", prompt=PROMPTS[0], sampling=replace(GREEDY, prompt_logprobs=0)))["", 0]
    assert [output.error for output in outputs] == ["the device ran out of memory"]
    assert engine.generate([PROMPTS[0]], GREEDY) == [greedy_tokens(llama[1], PROMPTS[0], 20)]


def test_a_context_that_does_not_fit_is_lowered_unless_it_was_asked_for(start, caplog):
    engine = start(kv_cache_memory_bytes=4 * 16 * 512)
    assert (engine.info.num_blocks, engine.info.max_model_len) == (4, 64)
    assert "lowered from 512 to 64" in caplog.text
    assert len(engine.generate([PROMPTS[0]], replace(GREEDY, max_tokens=24))[0]) == 24
    with pytest.raises(StartupError, match="--max-model-len 65 does not fit in a KV pool of 64"):
        start(num_gpu_blocks_override=4, max_model_len=65)


def test_a_step_too_large_for_memory_names_its_flag(start):
    with pytest.raises(StartupError, match="--max-num-batched-tokens"):
        start(max_num_batched_tokens=10**11)


@pytest.mark.parametrize("size", [100, 2**50])
def test_an_impossible_pool_names_its_flag(start, size):
    with pytest.raises(StartupError, match="--kv-cache-memory-bytes"):
        start(kv_cache_memory_bytes=size)


def test_a_back_end_that_fails_its_check_is_passed_over_loudly(start, llama, monkeypatch, caplog):
    monkeypatch.setattr(CpuKernels, "gated_silu", lambda self, out, *_: out.zero_())
    engine = start()
    assert (engine.info.backend, engine.info.failed_backends) == ("reference", ("cpu",))
    assert [record.levelname for record in caplog.records if "gated_silu" in record.message] == ["ERROR"]
    assert engine.generate([PROMPTS[1]], GREEDY) == [greedy_tokens(llama[1], PROMPTS[1], 20)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_says_what_to_pass(start):
    with pytest.raises(StartupError, match="--gpus"):
        start(device="cuda")


def test_a_constraint_holds_at_every_step_and_spares_its_neighbours(start):
    engine = start(num_gpu_blocks_override=26, block_size=4)
    engine.add(
        Request(id="held", prompt=PROMPTS[0], sampling=replace(SAMPLED, logprobs=3), n=2),
        Counting(20, vocab_size=VOCAB),
    )
    outputs = run(engine, Request(id="free", prompt=PROMPTS[2], sampling=SAMPLED))
    for index in range(2):
        tokens = tokens_in(outputs["held", index])
        assert len(tokens) == 30
        assert {after - before for before, after in pairwise([20, *tokens])} == {1, 2}
    score = outputs["held", 0][0].logprobs[0]
    assert (set(score.top_ids), score.top_logprobs[2]) == ({21, 22, 0}, -math.inf)
    assert [tokens_in(outputs["free", 0])] == start().generate([PROMPTS[2]], SAMPLED)


@pytest.mark.parametrize("drafts", [{"method": "none"}, {"method": "ngram", "num_speculative_tokens": 3}])
def test_bans_hold_beside_drafts_and_a_constraint(start, drafts):
    engine, words = start(speculative_config=drafts), ((31,), (32, 32), (33, 34, 33), (34, 34, 34, 34))
    sampling = replace(SAMPLED, allowed_token_ids=(31, 32, 33, 34), bad_words_ids=words, return_sampling_mask=True)
    sampling = replace(sampling, temperature=2, top_k=8, top_p=1, min_p=0)
    engine.add(Request(id="both", prompt=[5], sampling=sampling), Counting(30, vocab_size=VOCAB, choices=3))
    outputs = run(engine, Request(id="bans", prompt=[33, 34, 33, 32, 32] * 3, sampling=sampling, n=2))
    for index in range(2):
        tokens = tokens_in(outputs["bans", index])
        masks = [mask for output in outputs["bans", index] for mask in output.sampling_masks]
        assert len(masks) == 30
        for place, mask in enumerate(masks):  # the prompt's end does not count
            said = {token: (*tokens[:place], token) for token in (31, 32, 33, 34)}
            assert mask == [token for token in said if not any(said[token][-len(word) :] == word for word in words)]
    assert tokens_in(outputs["both", 0]) in ([32, 33, 34], [32, 34], [33, 34])
    assert outputs["both", 0][-1].error == NOTHING_TO_PICK


@pytest.mark.parametrize("broken", ["fill_mask", "accept"])
def test_a_constraint_that_raises_fails_its_own_request(start, broken):
    engine = start()
    engine.add(Request(id="held", prompt=[5]), type("Broken", (Counting,), {broken: None})(20, vocab_size=VOCAB))
    outputs = run(engine, Request(id="free", prompt=[5], sampling=GREEDY))
    assert [outputs[name, 0][-1].finish_reason for name in ("held", "free")] == ["error", "length"]


class Stuck(Counting):
    """Its mask after `at` tokens waits until the gate opens."""

    def fill_mask(self, bits):
        if len(self.history) - 1 == self.at:
            self.waits.set()
            assert self.gate.wait(60)
        super().fill_mask(bits)


@pytest.mark.parametrize("at", [0, 5])
@pytest.mark.parametrize("drafts", [{"method": "none"}, {"method": "ngram", "num_speculative_tokens": 2}])
def test_a_slow_mask_delays_only_its_own_request_and_changes_no_token(start, at, drafts):
    engine, gate, waits = start(block_size=4, speculative_config=drafts), threading.Event(), threading.Event()
    stuck = type("Stuck", (Stuck,), {"at": at, "gate": gate, "waits": waits})
    sampling = replace(SAMPLED, prompt_logprobs=0)

    def add(first_kind):
        for name, kind in ("before", Counting), ("slow", first_kind), ("after", Counting):
            engine.add(Request(id=name, prompt=[20, 21, 22, 20], sampling=sampling, n=2), kind(20, vocab_size=VOCAB))

    add(Counting)
    right = {choice: tokens_in(outputs) for choice, outputs in run(engine).items()}
    add(stuck)
    outputs = []
    while sum(output.finish_reason is not None for output in outputs) < 4:
        outputs += engine.step()
    assert waits.is_set() and {output.request_id for output in outputs if output.finish_reason} == {"before", "after"}
    gate.set()
    outputs += [output for each in run(engine).values() for output in each]
    for choice, tokens in right.items():
        own = [output for output in outputs if (output.request_id, output.index) == choice]
        assert tokens_in(own) == tokens and [bool(output.prefill) for output in own].count(True) == 1
        assert len(own[0].prefill.logprobs or ()) == (0 if choice[1] else 3)
    assert engine.stats().kv_usage == 0


def test_a_lone_choice_rejoins_the_steps_once_its_masks_are_quick(start):
    engine, gate = start(), threading.Event()
    stuck = type("Stuck", (Stuck,), {"at": 2, "gate": gate, "waits": threading.Event()})
    engine.add(Request(id="slow", prompt=[5], sampling=replace(SAMPLED, max_tokens=100)), stuck(20, vocab_size=VOCAB))
    while not engine._slow_grammars.sequences:
        engine.step()
    gate.set()
    while engine._slow_grammars.sequences:
        engine.step()
    assert tokens_in(run(engine)["slow", 0])


def test_a_request_may_be_aborted_while_its_mask_is_made(start):
    engine, gate = start(), threading.Event()
    stuck = type("Stuck", (Stuck,), {"at": 2, "gate": gate, "waits": threading.Event()})
    engine.add(Request(id="slow", prompt=[5], sampling=SAMPLED), stuck(20, vocab_size=VOCAB))
    for _ in range(10):
        engine.step()
    engine.abort("slow")
    assert run(engine) == {} and engine.stats().kv_usage == 0
    gate.set()


def test_unseeded_requests_differ_between_starts_unless_the_engine_has_a_seed(start):
    unseeded = replace(SAMPLED, seed=None)
    replies = [start(seed=seed).generate([[5]], unseeded) for seed in (None, None, 0, 0)]
    assert replies[0] != replies[1] and replies[2] == replies[3]
