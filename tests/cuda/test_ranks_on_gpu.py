"""Two ranks over NCCL on one GPU. NCCL allows that only if it takes them for two machines, and then uses sockets."""

import pytest

from on_gpu import started
from ranks import PRESSED, assert_alike, on_two_machines, workload
from tiny import save_tiny_model

pytestmark = pytest.mark.gpu

CASES = ["eager", "dense", "experts", "whole_experts", "sparse_latent", "eagle3", "stripes", "zigzag"]
LAYOUTS = {
    "stripes": {"decode_context_parallel_size": 2, "block_size": 4},
    "zigzag": {"tensor_parallel_size": 1, "prefill_context_parallel_size": 2},
}


@pytest.fixture(scope="module")
def on_two(tmp_path_factory, drafters):
    folder = tmp_path_factory.mktemp("ranks")
    save_tiny_model(folder / "dense", num_attention_heads=6, num_key_value_heads=3, hidden_size=96)
    save_tiny_model(folder / "experts", "qwen3_moe")
    save_tiny_model(folder / "sparse_latent", "glm_moe_dsa")
    cases = {name: {"model": folder / name} for name in CASES}
    cases["eager"] = {"model": folder / "dense", "enforce_eager": True}
    cases["whole_experts"] = {"model": folder / "experts", "enable_expert_parallel": True}
    cases["sparse_latent"] |= {"hisparse_config": {"device_buffer_size": 32}}
    cases["stripes"], cases["zigzag"] = {"model": folder / "sparse_latent"}, {"model": folder / "dense"}
    cases["eagle3"] = drafters.settings("eagle3")
    cases = {name: PRESSED | case for name, case in cases.items()}

    alone = {}
    for name, case in cases.items():  # first, so that the ranks find most kernels compiled
        settings = dict(case)
        with started(settings.pop("model"), "triton", **settings) as engine:
            alone[name] = workload(engine)
    on_gpu = {"device": "cuda", "attention_backend": "triton"}
    cases = {name: case | on_gpu | LAYOUTS.get(name, {}) for name, case in cases.items()}
    apart = {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "WARN"}
    return alone, *on_two_machines(folder, cases, 270, lambda machine: apart | {"NCCL_HOSTID": f"machine{machine}"})


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_give_the_tokens_of_one(on_two, name):
    alone, together, log = on_two
    assert name in together, log[-5000:]
    assert_alike(together[name], alone[name], tolerance=1e-3)
    stats = together[name]["stats"]
    assert bool(stats["replayed_steps"]) == (name != "eager")
    assert stats["speculation"]["accepted_tokens"] and stats["tiers"]["host"]["hit_tokens"]


def test_both_ranks_sleep_wake_and_end_well(on_two):
    assert on_two[2].count("Ended well") == 2, on_two[2][-5000:]
