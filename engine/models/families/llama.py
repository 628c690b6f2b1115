"""Llama, and the families that keep close to it or to Mixtral."""

from dataclasses import replace
from functools import partial
from typing import Any

from spillgate.engine.checkpoints.naming import Rename, split
from spillgate.engine.models.families.common import (
    Fields,
    attention_bias,
    experts_everywhere,
    head_size,
    layers_of,
    require_assumed,
    rope,
    rotary_of,
    stacked,
    unrotated,
    windows_by_type,
    windows_everywhere,
)
from spillgate.engine.models.parts import LongRope, NotNativeError, Window, require_one_of
from spillgate.kernels.types import Activation

_MIXTRAL_NAMES = [
    Rename(*names)
    for names in {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}.items()
]


def llama(config: Any) -> Fields:
    return attention_bias(config) | {"mlp_bias": config.mlp_bias}


def mistral(config: Any) -> Fields:
    """transformers takes one that lists its kinds of layer for a Ministral."""
    return windows_by_type(config) if config.model_type == "ministral" else windows_everywhere(config)


def _long_rope(config: Any) -> Fields:
    fields, settings = rope(config, also=("longrope",)), config.rope_parameters
    if settings["rope_type"] != "longrope":
        return fields
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    after = settings["original_max_position_embeddings"]
    return fields | {"long_rope": LongRope(after, ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=after + 1)[0])}


def llama4(config: Any) -> Fields:
    """Layers with RoPE attend within chunks, and the others to everything."""
    require_one_of("num_experts_per_tok", config.num_experts_per_tok, 1)
    layers, chunked = config.num_hidden_layers, layers_of("chunked_attention", config.layer_types)
    rotary = replace(rotary_of(rope(config)), interleaved=True)
    if chunked != tuple(layer for layer in range(layers) if config.no_rope_layers[layer]):
        raise NotNativeError("RoPE in layers without chunked attention is not supported")
    if config.use_qk_norm:  # it comes after RoPE, and undoes a scale
        rotary = replace(rotary, scale=1.0)
    experts = None
    if config.moe_layers:
        dense = frozenset(range(layers)).difference(config.moe_layers)
        routing = {"sigmoid": True, "normalize": False, "weighs_inputs": True}
        experts = experts_everywhere(config, shared_size=config.intermediate_size, dense_layers=dense, **routing)
    stacks = stacked("mlp.experts.gate_up_proj", "mlp.experts.down_proj", config.intermediate_size, transposed=True)
    names = {"mlp.gate": "mlp.router", "shared_experts": "shared_expert", "mlp": "feed_forward"}
    window = partial(Window, config.attention_chunk_size, chunked=True, rotary=rotary, unit_norms=config.use_qk_norm)
    return {
        **attention_bias(config),
        **unrotated(config),
        "intermediate_size": config.intermediate_size_mlp,
        "windows": {layer: window() for layer in chunked},
        "query_ramp": (float(config.attn_scale) if config.attn_temperature_tuning else 0.0, config.floor_scale),
        "experts": experts,
        "renames": [*stacks, *(Rename(*each) for each in names.items())],
    }


def phi3(config: Any) -> Fields:
    queries, keys = (heads * head_size(config) for heads in (config.num_attention_heads, config.num_key_value_heads))
    inner = config.intermediate_size
    renames = [
        *split("qkv_proj", {"q_proj": queries, "k_proj": keys, "v_proj": keys}),
        *split("gate_up_proj", {"gate_proj": inner, "up_proj": inner}),
    ]
    return _long_rope(config) | windows_everywhere(config) | {"renames": renames}


def mixtral(config: Any) -> Fields:
    return windows_everywhere(config) | {"experts": experts_everywhere(config), "renames": _MIXTRAL_NAMES}


def minimax_m2(config: Any) -> Fields:
    assumed = {"use_qk_norm": True, "qk_norm_type": "per_layer", "scoring_func": "sigmoid", "use_routing_bias": True}
    require_assumed(config, assumed | {"shared_intermediate_size": 0, "sliding_window": None})
    return rope(config) | {
        "qk_norm_spans_heads": True,
        "experts": experts_everywhere(config, sigmoid=True, biased=True),
        "renames": [Rename("gate.e_score_correction_bias", "e_score_correction_bias"), *_MIXTRAL_NAMES],
        "mtp": None,
    }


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
