"""DeepSeek, and the families that route their experts as it does."""

import math
from dataclasses import replace
from typing import Any

from spillgate.engine.checkpoints.naming import Rename
from spillgate.engine.models.families.common import (
    FULL,
    SLIDING,
    Fields,
    attention_bias,
    require_assumed,
    rope,
    windows_with_own_rope,
)
from spillgate.engine.models.parts import (
    ExpertsSpec,
    MtpSpec,
    NotNativeError,
    Sparsity,
)
from spillgate.kernels.types import Indexer, MlaShape


def deepseek_experts(config: Any) -> ExpertsSpec:
    """DeepSeek-V3's routing and shared experts. GLM has them too, and may list its dense layers."""
    kinds = getattr(config, "mlp_layer_types", None) or ["dense"] * getattr(config, "first_k_dense_replace", 0)
    return ExpertsSpec(
        count=config.n_routed_experts,
        picks=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        shared_size=config.moe_intermediate_size * (getattr(config, "n_shared_experts", 0) or 0),
        dense_layers=frozenset(layer for layer, kind in enumerate(kinds) if kind == "dense"),
        sigmoid=True,
        biased=True,
        groups=config.n_group or 1,
        open_groups=config.topk_group or 1,
        normalize=bool(config.norm_topk_prob),
        scale=float(config.routed_scaling_factor),
    )


def deepseek(config: Any) -> Fields:
    settings, sizes = config.rope_parameters, (config.kv_lora_rank, config.qk_nope_head_dim, config.v_head_dim)
    # With YaRN, all of a logit is scaled up, and not only its rotated part.
    stretch = math.log(max(1, settings.get("factor") or 1)) if settings["rope_type"] != "default" else 0
    gain = 1 + 0.1 * stretch * (settings.get("mscale_all_dim") or 0)
    return attention_bias(config) | {
        "experts": deepseek_experts(config),
        "latent": MlaShape(config.num_attention_heads, *sizes, interleaved=getattr(config, "rope_interleave", True)),
        "query_rank": config.q_lora_rank,
        "stated_attention_scale": gain**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim),
    }


def resaved_kimi(config: Any) -> Fields:
    """transformers saves Kimi K2.5 under other names than it was published with."""
    return deepseek(config) | {"renames": [Rename("layers", "blocks")]}


def indexed(config: Any, interleaved: bool) -> Fields:
    kinds = getattr(config, "indexer_types", None) or ["full"]
    if kinds[0] != "full" or not config.q_lora_rank:
        raise ValueError("the first layer needs an indexer of its own, and an indexer needs q_lora_rank")
    sparsity = Sparsity(
        selected=config.index_topk,
        indexer=Indexer(config.index_n_heads, config.index_head_dim, interleaved),
        sharing_layers=frozenset(layer for layer, kind in enumerate(kinds) if kind == "shared"),
    )
    return deepseek(config) | {"sparsity": sparsity}


def glm4_moe(config: Any) -> Fields:
    attention = {"qkv_bias": config.attention_bias, "qk_norm": config.use_qk_norm}
    return rope(config) | attention | {"experts": deepseek_experts(config)}


def mimo_v2(config: Any) -> Fields:
    kv_heads, local = config.num_key_value_heads, config.rope_parameters.get(SLIDING) or {}
    assumed = {"swa_num_key_value_heads": 2 * kv_heads, "swa_num_attention_heads": config.num_attention_heads}
    assumed |= {"swa_head_dim": config.head_dim, "swa_v_head_dim": config.v_head_dim}
    assumed |= {"add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": False, "n_shared_experts": None}
    assumed |= {"layernorm_epsilon": config.rms_norm_eps, "swa_rope_theta": local.get("rope_theta")}
    assumed["rope_theta"] = config.rope_parameters[FULL]["rope_theta"]
    assumed["hybrid_layer_pattern"] = [int(kind == SLIDING) for kind in config.layer_types]
    assumed["moe_layer_freq"] = [int(kind != "dense") for kind in config.mlp_layer_types]
    require_assumed(config, assumed)
    if config.v_head_dim > config.head_dim:
        raise NotNativeError("values that are longer than keys are not supported")
    for settings in filter(None, config.rope_parameters.values()):
        settings.setdefault("partial_rotary_factor", 0.334 if settings["rope_type"] == "default" else 1.0)
    # Its config does not speak of its three MTP layers, which are dense and have windows.
    first, depth = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", None) or 3
    names = {"shared_head.norm": "final_layernorm", "post_attention_layernorm": "pre_mlp_layernorm"}
    names |= {f"model.layers.{first + at}": f"model.mtp.layers.{at}" for at in range(depth)}
    renames, experts = [Rename(*each) for each in names.items()], deepseek_experts(config)
    mtp = MtpSpec(counted_by=None, renames=renames, embeds_first=True, layers=depth, chained=False)
    kinds = config.layer_types + [SLIDING] * depth * (SLIDING in config.layer_types)
    return windows_with_own_rope(config, kinds, kv_heads=2 * kv_heads, sinks=True) | {
        "qkv_bias": config.attention_bias,
        "value_size": config.v_head_dim,
        "value_scale": 1.0 if config.attention_value_scale is None else float(config.attention_value_scale),
        "experts": replace(experts, dense_layers=experts.dense_layers.union(range(first, first + depth))),
        "renames": [Rename("sinks", "attention_sink_bias")],
        "mtp": mtp if SLIDING in kinds else None,
    }
