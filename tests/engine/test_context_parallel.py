"""Decode and prefill context parallelism, and sequence-parallel norms. Each gives one rank's tokens."""

import pytest

from ranks import compare
from tiny import save_tiny_model

pytestmark = pytest.mark.usefixtures("followers")

STRIPED = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, "block_size": 4}
ONE_KV_HEAD = {"num_key_value_heads": 1}
HOT = {"hisparse_config": {"device_buffer_size": 32}}


@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [
        ("deepseek_v3", {}, {}),
        ("glm_moe_dsa", {}, HOT),
        ("gpt_oss", ONE_KV_HEAD, {}),
        ("gpt_oss", ONE_KV_HEAD, {"model_impl": "transformers"}),
        ("qwen3_next", ONE_KV_HEAD, {}),
        ("llama", ONE_KV_HEAD, {"sparse_attention_tokens": 8}),
    ],
)
def test_stripes(start, tmp_path, family, shape, settings):
    save_tiny_model(tmp_path, family, **shape)
    stats, _ = compare(start, tmp_path, STRIPED, **settings)
    assert stats["replayed_steps"] and not stats["eager_steps"]
    assert stats["tiers"]["host"]["hit_tokens"] and stats["speculation"]["accepted_tokens"]
