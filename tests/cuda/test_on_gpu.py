"""The engine on a real GPU."""

from dataclasses import replace

import pytest
import torch

from backends import open_backend
from heads import METHODS
from on_gpu import TOLERANCES, started
from spillgate.engine import Request, SamplingParams
from spillgate.engine.startup.backends import run_check
from spillgate.kernels.checks import CHECKS
from spillgate.kernels.shapes import Shapes
from tiny import FAMILIES, greedy_tokens, logprobs_of, random_prompt, save_tiny_model

pytestmark = pytest.mark.gpu

SETUPS = [("triton", dtype) for dtype in TOLERANCES] + [("flashinfer", "float16"), ("flashinfer", "bfloat16")]
PROMPTS = [random_prompt(seed, length) for seed, length in enumerate([1, 400, 16, 17, 90, 33, 250, 5, 64, 3])]
SAMPLING = SamplingParams(max_tokens=24, top_k=30, top_p=0.9, seed=1, ignore_eos=True, logprobs=0, prompt_logprobs=0)
QWEN3_4B = Shapes(
    dtype=torch.bfloat16,
    inputs=2560,
    outputs=9728,
    heads=32,
    kv_heads=8,
    head_size=128,
    vocab_size=151936,
    page_size=16,
)


def assert_scores_match(engine, model):
    """Follows the engine's own tokens, so that a near tie cannot send the two apart."""
    tokens, scores = [list(prompt) for prompt in PROMPTS], [[] for _ in PROMPTS]
    for number, prompt in enumerate(PROMPTS):
        engine.add(Request(id=str(number), prompt=prompt, sampling=SAMPLING))
    while engine.busy:
        for output in engine.step():
            assert not output.error
            tokens[int(output.request_id)] += output.token_ids
            scores[int(output.request_id)] += ((output.prefill and output.prefill.logprobs) or []) + output.logprobs
    for sequence, got in zip(tokens, scores, strict=True):
        wanted = logprobs_of(model, sequence)[range(len(sequence) - 1), sequence[1:]].tolist()
        assert [score.logprob for score in got] == pytest.approx(wanted, abs=TOLERANCES[engine.info.dtype])


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize("backend", ["triton-cuda", "flashinfer-cuda"])
def test_kernels_at_a_real_size(backend, name):
    shapes = replace(QWEN3_4B, runs=((9000, 1), (700, 150), (0, 70), *((50 * at, 1) for at in range(20))))
    run_check(name, *open_backend(backend, shapes), shapes)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(tmp_path, family):
    model = save_tiny_model(tmp_path, family)
    with started(tmp_path, "triton", "float32") as engine:
        assert_scores_match(engine, model)


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
@pytest.mark.parametrize(("backend", "dtype"), SETUPS)
def test_each_back_end_matches_transformers(qwen, backend, dtype, eager):
    with started(qwen[0], backend, dtype, enforce_eager=eager) as engine:
        assert_scores_match(engine, qwen[1])
        assert bool(engine.stats().replayed_steps) != eager


def test_graphs_give_the_tokens_of_eager_steps(qwen):
    replies = []
    for eager in False, True:
        with started(qwen[0], "triton", "float32", enforce_eager=eager) as engine:
            replies.append(engine.generate(PROMPTS, SAMPLING))
    assert replies[0] == replies[1]


@pytest.mark.parametrize("method", METHODS)
def test_speculation_through_the_tiers_gives_the_targets_tokens(drafters, tmp_path, method):
    settings = drafters.settings(method)
    tiers = {"kv_offloading_size": 0.01, "kv_disk_dir": str(tmp_path), "kv_disk_size": 0.01}
    prompts = drafters.texts[:8].tolist()
    right = [greedy_tokens(drafters.target, prompt, 20) for prompt in prompts]
    with started(settings.pop("model"), "triton", "float32", num_gpu_blocks_override=8, **settings, **tiers) as engine:
        for _ in range(2):
            assert engine.generate(prompts, SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)) == right
        assert engine.stats().speculation.accepted_tokens and engine.stats().tiers["host"].hit_tokens


@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_serving_neither_compiles_nor_waits_for_the_stream(qwen, backend, monkeypatch):
    compiled = []
    with started(qwen[0], backend, "float16", max_num_batched_tokens=1024) as engine:
        monkeypatch.setattr("triton.knobs.runtime.jit_cache_hook", lambda **event: compiled.append(event["repr"]))
        torch.cuda.set_sync_debug_mode("error")
        try:
            engine.generate(PROMPTS, SAMPLING)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert engine.stats().eager_steps and engine.stats().replayed_steps
    assert compiled == []


@pytest.mark.parametrize("eager", [False, True])
def test_a_pool_smaller_than_the_contexts_still_matches_transformers(tmp_path, eager):
    model = save_tiny_model(tmp_path, "glm_moe_dsa", num_hidden_layers=3, indexer_types=["full", "shared", "full"])
    settings = {"hisparse_config": {}, "kv_offloading_size": 0.1, "num_gpu_blocks_override": 16}
    with started(tmp_path, "triton", "float32", enforce_eager=eager, **settings) as engine:
        assert_scores_match(engine, model)
        assert engine.stats().hisparse.cache_misses
