"""Qwen, and MiMo-7B, which is a Qwen2."""

from collections.abc import Callable
from typing import Any

from spillgate.engine.checkpoints.naming import Rename, split
from spillgate.engine.models.families.common import (
    LINEAR,
    Fields,
    attention_bias,
    layers_of,
    rope,
    stacked,
    windows_by_type,
    windows_everywhere,
)
from spillgate.engine.models.parts import ExpertsSpec, MtpSpec, NotNativeError, RecurrenceSpec
from spillgate.kernels.types import Recurrent


def qwen2(config: Any) -> Fields:
    return windows_by_type(config) | {"qkv_bias": True}


def mimo(config: Any) -> Fields:
    """Its MTP layer reads its two inputs in the other order, and is not used."""
    return qwen2(config) | {"mtp": None}


def qwen3(config: Any) -> Fields:
    return attention_bias(config) | {"qk_norm": True}


def _qwen_experts(config: Any, **fields: Any) -> ExpertsSpec:
    step = getattr(config, "decoder_sparse_step", 1)
    dense = {layer for layer in range(config.num_hidden_layers) if (layer + 1) % step}
    return ExpertsSpec(
        count=config.num_experts,
        picks=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        dense_layers=frozenset(dense.union(getattr(config, "mlp_only_layers", ()))),
        normalize=bool(getattr(config, "norm_topk_prob", True)),
        **fields,
    )


def qwen3_moe(config: Any) -> Fields:
    return qwen3(config) | windows_everywhere(config) | {"experts": _qwen_experts(config)}


def with_axes(family: Callable[[Any], Fields], *usual: int) -> Callable[[Any], Fields]:
    """RoPE's frequencies take turns between time, an image's rows and its columns, for as many as each has."""

    def describe(config: Any) -> Fields:
        counts, pairs = config.rope_parameters.get("mrope_section", usual), len(rope(config)["rope_frequencies"])
        return family(config) | {"rope_axes": tuple(n % 3 if n // 3 < counts[n % 3] else 0 for n in range(pairs))}

    return describe


def qwen3_vl_moe(config: Any) -> Fields:
    size = config.moe_intermediate_size
    if config.hidden_size in (size, 2 * size):  # its stacks are published either way round, and only their shape tells
        raise NotNativeError("square stacks of experts are not supported")
    stacks = stacked("mlp.experts.gate_up_proj", "mlp.experts.down_proj", size, transposed=True)
    return qwen3(config) | {"experts": _qwen_experts(config), "renames": stacks}


def qwen_hybrid(config: Any, by_key_head: bool = False) -> Fields:
    """Qwen3.5; and Qwen3-Next, which orders a delta net's projections by key head and states no MTP layer."""
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    key_size, value_size = config.linear_key_head_dim, config.linear_value_head_dim
    sizes = Recurrent(heads, key_heads, key_size, value_size, config.linear_conv_kernel_dim, delta=True)
    keys, values, sharing = key_heads * key_size, heads * value_size, heads // key_heads
    renames = [
        *split("q_proj", {"q_proj": config.head_dim, "g_proj": config.head_dim}),
        *split("conv1d", {"conv_q": keys, "conv_k": keys, "conv_v": values}),
    ]
    if by_key_head:
        shared = sharing * value_size
        runs = {"in_proj_q": key_size, "in_proj_k": key_size, "in_proj_v": shared, "in_proj_z": shared}
        renames += split("in_proj_qkvz", runs) + split("in_proj_ba", {"in_proj_b": sharing, "in_proj_a": sharing})
    else:
        renames += split("in_proj_qkv", {"in_proj_q": keys, "in_proj_k": keys, "in_proj_v": values})
    experts = None
    if getattr(config, "num_experts", 0):
        experts = _qwen_experts(config, shared_size=config.shared_expert_intermediate_size, shared_gate=True)
        stacks = stacked("mlp.experts.gate_up_proj", "mlp.experts.down_proj", experts.size)
        renames += [*stacks, Rename("shared_experts", "shared_expert")]
    after = f"model.layers.{config.num_hidden_layers}"
    mtp = {".enorm": "pre_fc_norm_embedding", ".hnorm": "pre_fc_norm_hidden", ".eh_proj": "fc"}
    mtp |= {".shared_head.norm": "norm", "": "layers.0"}
    return {
        **qwen3(config),
        **rope(config),
        "norm_offset": 1.0,
        "attention_gates": config.head_dim,
        "recurrence": RecurrenceSpec(layers=layers_of(LINEAR, config.layer_types), sizes=sizes),
        "experts": experts,
        "renames": renames,
        "mtp": MtpSpec(
            counted_by=None if by_key_head else "mtp_num_hidden_layers",
            renames=[Rename(after + ours, f"mtp.{theirs}") for ours, theirs in mtp.items()],
            embeds_first=True,
        ),
    }
