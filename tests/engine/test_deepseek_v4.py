"""DeepSeek-V4 and V4.1: their oracles, their cache groups, tail-only prefill and the published formats."""

import random
from functools import partial

import pytest
import torch
import transformers

from deepseek_v4 import FLASH, PlainV41, publish, save_v4, save_v41, scheme, write_v41_config
from lockstep import in_lockstep
from ranks import PRESSED, assert_alike, workload
from spillgate.engine import EngineConfig, Request, SamplingParams, StartupError
from spillgate.engine.models.forms import FormChooser
from spillgate.engine.runner.runner import Runner
from spillgate.engine.scheduler.scheduler import Scheduler
from spillgate.engine.scheduler.sequence import Sequence
from spillgate.engine.speculation.proposer import NgramProposer, Offer
from spillgate.engine.startup.capacity import Planner, meta_device
from tiny import logprobs_of, prompt_scores, random_prompt, run, tokens_in

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
pytestmark = pytest.mark.usefixtures("unchecked", "always_load")


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("v4")), save_v4(folder)


@pytest.fixture(scope="module")
def v41(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("v41")), save_v41(folder)


@pytest.fixture
def steps(monkeypatch):
    """Every step that ends: each sequence's part, with its result."""
    found, collect = [], Runner.collect

    def spy(runner):
        step = collect(runner)
        found.append(list(zip(step.scheduled, step.seq_results, strict=True)))
        return step

    monkeypatch.setattr(Runner, "collect", spy)
    return found


def replies(engine, prompts, sampling=GREEDY):
    """Each one's tokens, and their logprobs."""
    outputs = run(engine, *(Request(id=str(at), prompt=each, sampling=sampling) for at, each in enumerate(prompts)))
    ordered = [outputs[str(at), 0] for at in range(len(prompts))]
    return [(tokens_in(each), [score.logprob for output in each for score in output.logprobs]) for each in ordered]


def errors(oracle, prompt, reply):
    tokens, logprobs = reply
    return (oracle(prompt + tokens[:-1])[len(prompt) - 1 :].amax(1) - torch.tensor(logprobs)).abs()


@pytest.mark.parametrize(("name", "ratio", "page_size"), [("v4", 16, 4), ("v41", 2, 2)])
def test_hits_chunks_preemption_and_drafts_anywhere_in_a_group(
    start, request, steps, monkeypatch, name, ratio, page_size
):
    folder, oracle = request.getfixturevalue(name)
    rng, known, preempted, grow, chunk = random.Random(0), [], set(), Scheduler._grow, Sequence.chunk

    def rejected():
        parts = (part for step in steps for part in step)
        return {(seq.start + len(result.tokens)) % ratio for seq, result in parts if len(result.tokens) < seq.samples}

    def offer(proposer, sequence, most):
        """What the sequence said before, with one token changed: if it can, at a new place."""
        tokens = list(sequence.tokens)
        rest = next((text[len(tokens) :][:most] for text in known if text[: len(tokens)] == tokens), [])
        fresh = [at for at in range(3) if (len(tokens) + at) % ratio not in rejected()]
        wrong = fresh[0] if fresh else rng.randrange(3)
        return Offer([1] * len(rest), [token ^ (at == wrong) for at, token in enumerate(rest)])

    def preempt_or_grow(scheduler, needs):
        """When a full pool preempts depends on the copies' timing, so this does it once at each place too."""
        for seq in scheduler.running:
            if seq.is_decoding and len(seq.tokens) % ratio not in preempted:
                if not scheduler._in_flight:
                    preempted.add(len(seq.tokens) % ratio)
                    scheduler.requeue(seq)
                return False
        return grow(scheduler, needs)

    monkeypatch.setattr(Sequence, "chunk", lambda seq, budget, room: chunk(seq, min(budget, rng.randint(1, 9)), room))
    monkeypatch.setattr(Scheduler, "_grow", preempt_or_grow)
    monkeypatch.setattr(NgramProposer, "offer", offer)
    settings = {"block_size": page_size, "max_num_batched_tokens": 23, "kv_offloading_size": 0.01}
    settings["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 3}
    engine = start(folder, **settings, num_gpu_blocks_override=88 // page_size)
    prompts = [random_prompt(0, 9) + random_prompt(seed, 20 + seed) for seed in range(1, 17)]
    first = replies(engine, prompts)
    known += [prompt + tokens for prompt, (tokens, _) in zip(prompts, first, strict=True)]
    further = [[*text, 5] for text in known]
    for prompt, reply in zip(prompts + further, first + replies(engine, further), strict=True):
        assert errors(oracle, prompt, reply).max() < 1e-4
    engine.reset_prefix_cache()
    assert replies(engine, prompts) == first

    parts = [part for step in steps for part in step]
    chunk_ends = {seq.start + seq.length for seq, _ in parts if not seq.samples}
    hits = {seq.start for seq, _ in parts if seq.new and seq.start}
    resumed = {len(seq.new.tokens) for seq, _ in parts if seq.new and len(seq.new.tokens) > seq.new.prompt_length}
    found = [sorted({each % ratio for each in places}) for places in (chunk_ends, rejected(), resumed, hits)]
    assert found == [list(range(0, ratio, stride)) for stride in (1, 1, 1, page_size)]
    assert max(map(len, steps)) > 2


def test_v41_rounds_its_rows_as_it_was_trained_to(start, v41):
    """The median of several prompts: a value at the edge of a rounding may fall either way, and moves all after it."""
    (folder, exact), prompts = v41, [random_prompt(seed, 20) for seed in range(5)]
    engine, rounding = start(folder, kv_cache_dtype="nvfp4"), PlainV41(exact.config, exact.tensors, rounds=True)
    ours = torch.cat([prompt_scores(engine, prompt) for prompt in prompts])
    near, far = (
        (ours - torch.cat([oracle(prompt)[range(19), prompt[1:]] for prompt in prompts])).abs().median()
        for oracle in (rounding, exact)
    )
    assert near < 1e-4 and far > 1e-2


def test_a_prompts_tail_gives_the_bits_that_all_its_rows_do(start, v41, steps):
    document = random_prompt(0, 101)
    prompts, found = [document + random_prompt(seed, 60) for seed in (1, 2, 3)], []
    for settings in {"kv_sharing_fast_prefill": False}, {"enforce_eager": True}, {}:
        engine = start(v41[0], dtype="bfloat16", block_size=4, **settings)
        assert engine.info.kv_cache_dtype == "nvfp4"
        steps.clear()
        found.append([replies(engine, [prompt]) for prompt in prompts])  # the second leaves a snapshot at the branch
    assert found[0] == found[1] == found[2]
    parts = [seq for step in steps for seq, _ in step]
    assert [seq.start for seq in parts if seq.new] == [0, 0, 100]
    # The window is 6, and three layers may be skipped. Earlier chunks of 32 send one row each.
    assert [seq.length - seq.skipped for seq in parts[:6]] == [1, 1, 1, 1, 2 * 5 + 8, 1]


@pytest.mark.parametrize(("name", "format", "pages"), [("v4", "mxfp8", 20), ("v41", "nvfp4", 14)])
def test_entries_on_the_host_and_pages_from_a_disk_change_no_bit(start, request, tmp_path, name, format, pages):
    folder, prompts = request.getfixturevalue(name)[0], [random_prompt(seed, 120 + seed) for seed in range(3)]
    settings = {"kv_cache_dtype": format, "block_size": 4, "max_model_len": 160}
    expected = replies(start(folder, **settings), prompts)
    settings |= {"kv_offloading_size": 0.01, "kv_disk_dir": str(tmp_path), "kv_disk_size": 0.01}
    settings |= {"hisparse_config": {}, "num_gpu_blocks_override": pages}
    for tier in "device", "disk":
        with start(folder, **settings) as engine:
            assert replies(engine, prompts) == expected
            stats = engine.stats()
        assert stats.hisparse.cache_hits and stats.hisparse.cache_misses
        assert stats.tiers[tier].hit_tokens == 120 * 3 * (tier == "disk") - 4 * (tier == "disk")


@pytest.mark.parametrize(("name", "ranks"), [("v4", 3), ("v41", 2)])  # of two groups of heads
def test_ranks_divide_the_heads_and_engines_the_experts(start, request, followers, name, ranks):
    folder, short = request.getfixturevalue(name)[0], partial(workload, tokens=4)
    expected = short(start(folder, **PRESSED))
    with start(folder, **PRESSED, tensor_parallel_size=ranks) as engine:
        assert_alike(short(engine), expected)
    with in_lockstep(folder) as engines:
        ours, _ = engines.run(short, lambda engine: replies(engine, [random_prompt(0, 90)]))
    assert_alike(ours, expected, tolerance=0)


WIDE = {"hidden_size": 128, "q_lora_rank": 128, "head_dim": 128, "o_lora_rank": 128, "moe_intermediate_size": 128}


@pytest.mark.parametrize(("name", "block"), [("v4", 128), ("v41", 32)])
def test_the_published_names_and_formats_load(start, v41, tmp_path, caplog, monkeypatch, name, block):
    if name == "v4":
        save_v4(tmp_path, **WIDE, num_hidden_layers=3)
        publish(tmp_path, tmp_path, block)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)  # it dequantizes
        oracle = partial(logprobs_of, model)
    else:
        oracle = PlainV41(v41[1].config, publish(v41[0], tmp_path, block))
    prompt = random_prompt(0, 16)
    expected, engine = oracle(prompt)[range(15), prompt[1:]], start(tmp_path, enforce_eager=True)
    assert "mxfp4" in engine.info.quantization and "has no place" not in caplog.text
    assert (prompt_scores(engine, prompt) - expected).abs().median() < 0.05  # a CPU keeps FP8 as int8
    monkeypatch.setattr(FormChooser, "_stored_bits", lambda *_: 16)
    exact = start(tmp_path, attention_backend="reference", enforce_eager=True)
    assert (prompt_scores(exact, prompt) - expected).abs().max() < 1e-4


def test_v41_flash_keeps_890_bytes_a_token(tmp_path):
    write_v41_config(tmp_path, scheme(32), **FLASH | {"n_routed_experts": 8})
    config = EngineConfig(model=str(tmp_path), max_num_seqs=2, max_num_batched_tokens=16)
    (plan,) = Planner(config, meta_device("cpu", 2**40), 0).plan(None, "auto").formats
    assert (plan.bytes_per_token, plan.max_model_len) == (890, 2**20)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"kv_cache_dtype": "k8v4"}, "keys are its values"),
        ({"block_size": 1}, "--block-size must be at least 2"),
        ({"swa_bounded_replay": True}, "has compressed attention"),
        ({"sparse_attention_tokens": 8}, "selects its own tokens"),
        ({"hf_overrides": {"text_config": {"kv_source_layer_ids": [1]}}}, "layer 4 must follow one of kv_source"),
        ({"hf_overrides": {"text_config": {"index_topk": 0}}}, "index_topk must be positive"),
        ({"hf_overrides": {"text_config": {"hc_mult": 9}}, "model_impl": "native"}, "hc_mult above 8"),
        ({"hf_overrides": {"text_config": {"scoring_func": "sigmoid"}}, "model_impl": "native"}, "scoring_func"),
    ],
)
def test_what_cannot_work_is_refused(start, v41, settings, reason):
    with pytest.raises(StartupError, match=reason):
        start(v41[0], **settings)
