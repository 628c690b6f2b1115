"""Llama, and the families that keep close to it or to Mixtral."""

from typing import Any

from spillgate.engine.checkpoints.naming import Rename, split
from spillgate.engine.models.families.common import (
    Fields,
    attention_bias,
    experts_everywhere,
    head_size,
    rope,
    stacked,
    windows_by_type,
    windows_everywhere,
)
from spillgate.kernels.types import Activation


def llama(config: Any) -> Fields:
    return attention_bias(config) | {"mlp_bias": config.mlp_bias}


def mistral(config: Any) -> Fields:
    """transformers takes one that lists its kinds of layer for a Ministral."""
    return windows_by_type(config) if config.model_type == "ministral" else windows_everywhere(config)


def phi3(config: Any) -> Fields:
    queries, keys = (heads * head_size(config) for heads in (config.num_attention_heads, config.num_key_value_heads))
    inner = config.intermediate_size
    renames = [
        *split("qkv_proj", {"q_proj": queries, "k_proj": keys, "v_proj": keys}),
        *split("gate_up_proj", {"gate_proj": inner, "up_proj": inner}),
    ]
    return rope(config) | windows_everywhere(config) | {"renames": renames}


def mixtral(config: Any) -> Fields:
    modules = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    renames = [Rename(*names) for names in modules.items()]
    return windows_everywhere(config) | {"experts": experts_everywhere(config), "renames": renames}


def gpt_oss(config: Any) -> Fields:
    activation = Activation.offset(getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0))
    activations = dict.fromkeys(range(config.num_hidden_layers), activation)
    stacks = stacked("mlp.experts.gate_up_proj", "mlp.experts.down_proj", run=1, transposed=True)
    return {
        **attention_bias(config),
        **windows_by_type(config),
        "sinks": True,
        "experts": experts_everywhere(config, linear_bias=True, activations=activations),
        "renames": [Rename("mlp.gate", "mlp.router"), *stacks],
    }
