"""DeepSeek, and the families that route their experts as it does."""

import math
from typing import Any

from spillgate.engine.models.families.common import (
    Fields,
    attention_bias,
    rope,
)
from spillgate.engine.models.parts import ExpertsSpec, Sparsity
from spillgate.kernels.types import Indexer, MlaShape


def deepseek_experts(config: Any) -> ExpertsSpec:
    """DeepSeek-V3's routing and shared experts. GLM has them too, and may list its dense layers."""
    kinds = getattr(config, "mlp_layer_types", None) or ["dense"] * config.first_k_dense_replace
    return ExpertsSpec(
        count=config.n_routed_experts,
        picks=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        shared_size=config.moe_intermediate_size * (config.n_shared_experts or 0),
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
