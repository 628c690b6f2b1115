"""Decode and prefill context parallelism, and sequence-parallel norms. Each gives one rank's tokens."""

import functools

import numpy as np
import pytest

from lockstep import in_lockstep
from ranks import PRESSED, assert_alike, compare, workload
from spillgate.engine import EngineConfig, Request, SamplingParams, StartupError
from spillgate.engine.models import sequence_parallel
from spillgate.engine.runner import zigzag
from spillgate.engine.startup.capacity import Planner, meta_device
from tiny import random_prompt, run, save_tiny_model

pytestmark = pytest.mark.usefixtures("followers", "unchecked", "always_load")

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
TWO = {"tensor_parallel_size": 2}
STRIPED = TWO | {"decode_context_parallel_size": 2, "block_size": 4}
FOUR_STRIPES = {"tensor_parallel_size": 4, "decode_context_parallel_size": 4, "block_size": 2}
ZIGZAG = {"prefill_context_parallel_size": 2}
HOT = {"hisparse_config": {"device_buffer_size": 16}, "num_gpu_blocks_override": 16}
HOT["speculative_config"] = PRESSED["speculative_config"] | {"num_speculative_tokens": 1}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A family's folder. It has one KV head, which all ranks would hold copies of."""

    @functools.cache
    def tiny(family):
        is_latent = family in ("deepseek_v3", "glm_moe_dsa")
        save_tiny_model(
            folder := tmp_path_factory.mktemp(family), family, **{} if is_latent else {"num_key_value_heads": 1}
        )
        return folder

    return tiny


@pytest.fixture
def small_steps_too(monkeypatch):
    """Even decodes and drafts are divided, and norms are with fewer rows than ranks."""
    monkeypatch.setitem(zigzag.LEAST_ROWS, "cpu", 2)
    monkeypatch.setitem(sequence_parallel.LEAST_SPARED, "cpu", 0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("glm_moe_dsa", HOT),
        ("gpt_oss", {}),  # a sink counts once, and windows stay whole
        ("llama", {"sparse_attention_tokens": 8}),
    ],
)
def test_stripes_with_graphs_spill_and_drafts(start, tiny, family, settings):
    stats, _ = compare(start, tiny(family), STRIPED, **settings)
    assert stats["replayed_steps"] and not stats["eager_steps"]
    assert stats["tiers"]["host"]["hit_tokens"] and stats["speculation"]["accepted_tokens"]
    assert bool(stats["hisparse"]["cache_misses"]) == (settings is HOT)


def test_stripes_of_quantized_keys_share_their_centers(start, tiny):
    compare(start, tiny("llama"), STRIPED, tolerance=0.05, kv_cache_dtype="fp8")


def test_four_stripes_hold_four_times_the_tokens_and_some_may_be_empty(start, tiny):
    prompts, settings = (
        [[5], [6, 7], random_prompt(0, 9)],
        {"kv_cache_memory_bytes": 1 << 20, "enforce_eager": True},
    )
    four, one = (start(tiny("deepseek_v3"), **settings, **layout) for layout in (FOUR_STRIPES | {"block_size": 16}, {}))
    assert four.generate(prompts, GREEDY) == one.generate(prompts, GREEDY)
    assert four.info.num_blocks * four.info.block_size == 4 * one.info.num_blocks * one.info.block_size


@pytest.mark.usefixtures("small_steps_too")
def test_transformers_modules_take_stripes_and_divided_rows(start, tiny):
    prompts, settings = [random_prompt(0, 11)], {"max_num_batched_tokens": 4, "max_num_seqs": 1}
    engine = start(tiny("llama"), model_impl="transformers", **settings, **STRIPED, **ZIGZAG)
    assert engine.generate(prompts, GREEDY) == start(tiny("llama")).generate(prompts, GREEDY)
    assert engine.stats().eager_steps and engine.stats().replayed_steps


@pytest.mark.usefixtures("small_steps_too")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_next", {}),
        ("gpt_oss", {"swa_bounded_replay": True}),
        ("llama", {"sparse_attention_tokens": 8, "kv_cache_dtype": "k8v4"}),
    ],
)
def test_zigzag_gives_one_ranks_scores_to_the_bit(start, tiny, family, settings):
    stats, _ = compare(start, tiny(family), ZIGZAG, tolerance=0, **settings)
    assert stats["eager_steps"] and stats["replayed_steps"] and stats["prefix_hit_tokens"]


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_ranks_get_equal_rows_and_equal_attention(ranks):
    dealt = zigzag.deal(96 * ranks, ranks)
    assert len({(len(rows), rows.sum()) for rows in dealt}) == 1
    for tokens in range(2 * ranks, 6 * ranks):
        dealt = zigzag.deal(tokens, ranks)
        assert all(map(len, dealt)) and sorted(np.concatenate(dealt)) == list(range(tokens))


def test_divided_norms_change_no_bit(start, tiny, monkeypatch):
    def results():
        with start(tiny("gemma3"), tensor_parallel_size=3, **PRESSED) as engine:
            return workload(engine, tokens=4), engine.info.memory["arena"]

    plain, arena = results()
    monkeypatch.setitem(sequence_parallel.LEAST_SPARED, "cpu", 0)
    divided, larger = results()
    assert_alike(divided, plain, tolerance=0)
    assert larger > arena


@pytest.mark.usefixtures("small_steps_too")
@pytest.mark.parametrize(
    ("method", "layout"),
    [
        ("eagle3", ZIGZAG | TWO),
        ("dspark", {"tensor_parallel_size": 4, "decode_context_parallel_size": 2, "block_size": 4}),
    ],
)
def test_drafters_draft_as_well(start, drafters, method, layout):
    ours, one = compare(start, layout=layout, **drafters.settings(method), num_gpu_blocks_override=64)
    assert ours["speculation"]["accepted_tokens"] == one["speculation"]["accepted_tokens"] > 0


@pytest.mark.usefixtures("small_steps_too", "gloo_as_nccl")
def test_all_three_by_the_gpus_collectives(start, tiny, monkeypatch):
    monkeypatch.setattr("spillgate.engine.models.stripes._ROWS", 12)  # so that a step is attended to in parts
    compare(start, tiny("glm_moe_dsa"), STRIPED | ZIGZAG)


@pytest.mark.usefixtures("small_steps_too")
def test_engines_that_share_experts_may_stripe_while_one_is_idle(start, tiny):
    with in_lockstep(tiny("deepseek_v3"), **STRIPED, enforce_eager=True) as engines:
        tokens, _ = engines.run(lambda engine: engine.generate([random_prompt(0, 21)], GREEDY), None)
    assert tokens == start(tiny("deepseek_v3")).generate([random_prompt(0, 21)], GREEDY)


def test_a_decoder_embeds_divided_rows(start, tmp_path):
    pytest.importorskip("embedders").save("qwen3", tmp_path)
    request = Request(id="", prompt=list(range(3, 33)), sampling=SamplingParams(max_tokens=0))
    two, one = (start(tmp_path, **layout) for layout in (ZIGZAG, {}))
    assert run(two, request)["", 0][-1].pooled == run(one, request)["", 0][-1].pooled != b""
    assert two.stats().eager_steps


def test_stored_pages_suit_only_layouts_that_have_the_same_bytes(start, tiny, tmp_path):
    disk = {"kv_disk_dir": str(tmp_path), "kv_disk_size": 0.01, "kv_offloading_size": 0.01, "enforce_eager": True}

    def hits(layout):
        with start(tiny("deepseek_v3"), **disk, **layout) as engine:
            return engine.generate([random_prompt(0, 41)], GREEDY), engine.stats().prefix_hit_tokens

    tokens, _ = hits(STRIPED)
    assert hits(STRIPED | ZIGZAG) == (tokens, 40)
    assert hits(FOUR_STRIPES) == hits({"block_size": 8}) == (tokens, 0)  # their pages have as many tokens and bytes


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ({}, STRIPED, "has 2: --tensor-parallel-size must be a multiple of 4"),
        ({}, {"tensor_parallel_size": 6, "decode_context_parallel_size": 3}, "must be a power of two"),
        ({"sliding_window": 8}, STRIPED, "all of .* has windows"),
        ({}, ZIGZAG | HOT, "--prefill-context-parallel-size cannot be used with --hisparse-config"),
    ],
)
def test_refusals(tmp_path, shape, settings, message):
    save_tiny_model(tmp_path, "mistral", **{"sliding_window": None} | shape)
    with pytest.raises(StartupError, match=message):
        Planner(EngineConfig(model=str(tmp_path), **settings), meta_device("cpu", 2**32), 0)
