"""Granite: dense, with experts, and with Mamba-2 layers."""

from dataclasses import replace
from typing import Any

from spillgate.engine.checkpoints.naming import Rename, split
from spillgate.engine.models.families.common import (
    FULL,
    LINEAR,
    Fields,
    attention_bias,
    experts_everywhere,
    layers_of,
    mamba_parts,
    stacked,
    unrotated,
)
from spillgate.engine.models.parts import RecurrenceSpec
from spillgate.kernels.types import Recurrent


def _scaled(config: Any) -> Fields:
    return attention_bias(config) | {
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": 1 / config.logits_scaling,
        "stated_attention_scale": config.attention_multiplier,
    }


def granite(config: Any) -> Fields:
    return _scaled(config) | {"mlp_bias": config.mlp_bias}


def granite_moe(config: Any) -> Fields:
    stacks = stacked("mlp.input_linear", "mlp.output_linear", config.intermediate_size)
    return _scaled(config) | {
        "experts": experts_everywhere(config) if config.num_local_experts else None,
        "renames": [*stacks, Rename("mlp.gate", "mlp.router.layer"), Rename("mlp", "block_sparse_moe")],
    }


def granite_hybrid(config: Any) -> Fields:
    heads, shared, fields = config.mamba_n_heads, config.shared_intermediate_size, granite_moe(config)
    sizes = Recurrent(
        heads, config.mamba_n_groups, config.mamba_d_state, config.mamba_d_head, config.mamba_d_conv, False
    )
    layers = layers_of(LINEAR, [{"mamba": LINEAR, "attention": FULL}.get(each, each) for each in config.layer_types])
    mlp = "mlp.shared_experts" if fields["experts"] else "mlp"
    renames = [
        Rename("linear_attn", "mamba"),
        *mamba_parts(config, sizes),
        *split("shared_mlp.input_linear", {f"{mlp}.gate_proj": shared, f"{mlp}.up_proj": shared}),
        Rename(f"{mlp}.down_proj", "shared_mlp.output_linear"),
    ]
    return {
        **fields,
        **({} if config.position_embedding_type == "rope" else unrotated(config)),
        "intermediate_size": shared,
        "experts": fields["experts"] and replace(fields["experts"], shared_size=shared),
        "recurrence": RecurrenceSpec(
            layers=layers, sizes=sizes, bias=config.mamba_proj_bias, conv_bias=config.mamba_conv_bias
        ),
        "renames": [*renames, *fields["renames"]],
    }
