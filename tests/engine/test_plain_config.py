"""A config that is read without transformers must mean what it means to transformers."""

import json

import pytest
import torch
import transformers

from spillgate.engine import StartupError
from spillgate.engine.models import plain_config, spec
from spillgate.engine.models.plain_config import read_plain_config

SIZES = {"vocab_size": 64, "hidden_size": 96, "intermediate_size": 80, "max_position_embeddings": 512}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
COMMON = SIZES | {"hidden_act": "silu", "rms_norm_eps": 1e-5, "tie_word_embeddings": True, "torch_dtype": "bfloat16"}
COMMON |= {"attention_dropout": 0.0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.02, "use_cache": True}
QWEN = {"rope_theta": 1e6, "sliding_window": 32, "max_window_layers": 1, "use_sliding_window": False}
# As SmolLM2, Qwen2.5 and Qwen3 spell them.
PUBLISHED = {
    "llama": {"rope_theta": 100000, "rope_scaling": None, "rope_interleaved": False, "is_llama_config": True}
    | {"attention_bias": False, "mlp_bias": False, "pretraining_tp": 1, "transformers.js_config": {}},
    "qwen2": QWEN,
    "qwen3": QWEN | {"attention_bias": False, "head_dim": 32, "rope_scaling": None, "sliding_window": None},
}
ROPE = {"rope_type": "default", "rope_theta": 500.0}
VALUES = [None, True, False, -1, 0, 1, 3, 5, 32, 0.5, 2.0, "", "gelu", "float16", "qwen3", [], [1], ["a"], {}]
VALUES += [["full_attention"] * 2, ["full_attention"], ["full_attention", "sliding_attention"]]
VALUES += [ROPE, ROPE | {"rope_theta": None}, ROPE | {"partial_rotary_factor": 0.5}]
VALUES += [{"rope_type": "linear", "factor": 2.0}]
KEYS = [*plain_config._REQUIRED, *plain_config._OPTIONAL, "partial_rotary_factor", "is_causal", "per_layer_config"]


def published(family):
    return COMMON | {"architectures": [f"{family.capitalize()}ForCausalLM"], "model_type": family} | PUBLISHED[family]


def saved(family):
    config = transformers.AutoConfig.for_model(family, **SIZES, architectures=published(family)["architectures"])
    return json.loads(config.to_json_string())


def meaning(folder):
    try:
        fields = vars(spec.load_spec(folder))
    except StartupError as error:
        return str(error)
    return {name: each.tolist() if isinstance(each, torch.Tensor) else each for name, each in fields.items()}


@pytest.mark.parametrize("spelling", [published, saved])
@pytest.mark.parametrize("family", PUBLISHED)
def test_no_change_to_a_key_parts_it_from_transformers(tmp_path, monkeypatch, family, spelling):
    usual = spelling(family)
    assert read_plain_config(usual)
    changed = [usual | {key: value} for key in KEYS for value in VALUES]
    shortened = [{key: value for key, value in usual.items() if key != gone} for gone in usual]
    for raw in filter(read_plain_config, [usual, *changed, *shortened]):
        (tmp_path / "config.json").write_text(json.dumps(raw))
        ours = meaning(tmp_path)
        with monkeypatch.context() as patches:
            patches.setattr(spec, "read_plain_config", lambda _: None)
            assert ours == meaning(tmp_path), raw
