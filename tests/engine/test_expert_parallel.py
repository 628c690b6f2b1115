"""Whole experts on each rank, with tensor-parallel attention or with engines in lockstep."""

from functools import partial

import pytest

from layouts import as_mxfp4, write
from lockstep import in_lockstep, save_with_mtp
from ranks import PRESSED, assert_alike, compare, workload
from spillgate.engine import Engine, EngineConfig, SamplingParams
from spillgate.engine.errors import StartupError
from spillgate.engine.models.layers import divided
from spillgate.engine.startup.capacity import Planner, meta_device

pytestmark = pytest.mark.usefixtures("unchecked", "followers", "always_load")

GREEDY = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
short = partial(workload, tokens=5)


def one_token(engine):
    return engine.generate([[5]], GREEDY)


@pytest.fixture(scope="module")
def latent(tmp_path_factory):
    """Eight experts and a shared one. A token picks within one half, so the other's ranks get no row of it."""
    save_with_mtp(folder := tmp_path_factory.mktemp("latent"), moe_intermediate_size=32)
    return folder


def test_engines_give_one_ranks_logits_to_the_bit_whoever_is_idle_or_asleep(start, latent, monkeypatch):
    monkeypatch.setattr(divided, "GATHERED_ROWS", 3 * 12)  # so a full step takes three turns
    alone = start(latent, **PRESSED)
    expected, tokens = short(alone), one_token(alone)
    with in_lockstep(latent, 3) as engines:  # which do not divide the experts evenly
        first, second, _ = engines.run(short, one_token, None)
        assert_alike(first, expected, tolerance=0)
        assert second == tokens
        assert first["stats"]["replayed_steps"] and not first["stats"]["eager_steps"]
        engines.run(*[Engine.sleep] * 3)
        engines.run(*[Engine.wake_up] * 3)
        assert engines.run(None, None, one_token)[2] == tokens


def test_engines_of_several_ranks_sum_as_gpus_do(start, latent, gloo_as_nccl):
    alone = start(latent, **PRESSED)
    with in_lockstep(latent, tensor_parallel_size=2, enforce_eager=True) as engines:
        ours, tokens = engines.run(short, one_token)
    assert_alike(ours, short(alone))
    assert tokens == one_token(alone)


def test_a_drafters_experts_keep_step_too_and_may_be_quantized(start, latent):
    settings = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}, "num_gpu_blocks_override": 64}
    settings["quantization"] = "int4"
    expected = short(start(latent, **PRESSED | settings))
    with in_lockstep(latent, **settings) as engines:
        ours, _ = engines.run(short, one_token)
    assert_alike(ours, expected, tolerance=0)
    assert ours["stats"]["speculation"] == expected["stats"]["speculation"]
    assert ours["stats"]["speculation"]["accepted_tokens"]


def test_tensor_parallel_ranks_hold_published_codes_and_count_biases_once(start, tmp_path):
    config, tensors, _ = as_mxfp4(tmp_path / "floats")
    layout = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    compare(start, write(tmp_path / "mxfp4", config, tensors), layout, tolerance=0.05, num_gpu_blocks_override=64)


def test_a_rank_holds_a_quarter_of_the_experts(latent):
    def weights(**layout):
        config = EngineConfig(model=str(latent), dtype="float32", speculative_config={"method": "none"}, **layout)
        return Planner(config, meta_device("cpu", 2**34), 0).plan(None, "auto").weights

    experts = 8 * 3 * 64 * 32 * 4
    saved = weights() - weights(data_parallel_size=4, enable_expert_parallel=True)
    assert saved == pytest.approx(experts * 3 / 4, abs=1024)  # a few constants come with the exchange


def test_what_cannot_work_is_refused(start, llama):
    with pytest.raises(StartupError, match="needs experts, and LlamaForCausalLM has none"), in_lockstep(llama[0]):
        pass
    with pytest.raises(StartupError, match="transformers' modules"), in_lockstep(llama[0], model_impl="transformers"):
        pass
    with pytest.raises(StartupError, match="an Engine is one of several"):
        start(data_parallel_size=2)
