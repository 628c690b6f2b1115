"""Nemotron-H and Nemotron 3. A layer is one block: Mamba-2, attention, an MLP or experts."""

from dataclasses import replace
from typing import Any

from spillgate.engine.checkpoints.naming import Rename
from spillgate.engine.models.families.common import FULL, LINEAR, Fields, mamba_parts, require_assumed, unrotated
from spillgate.engine.models.families.deepseek import deepseek_experts
from spillgate.engine.models.parts import RecurrenceSpec, require_one_of
from spillgate.kernels.types import Recurrent


def nemotron_h(config: Any) -> Fields:
    require_one_of("activation", config.mlp_hidden_act, "relu2")
    require_one_of("mamba_hidden_act", config.mamba_hidden_act, "silu", "swish")
    require_assumed(config, {"attention_head_dim": config.head_dim, "n_shared_experts": 1})
    kinds = config.layer_types

    def layers(*wanted: str) -> frozenset[int]:
        return frozenset(layer for layer, kind in enumerate(kinds) if kind in wanted)

    experts = None
    if layers("moe"):
        require_one_of("mlp_bias", config.mlp_bias, False)
        experts = replace(
            deepseek_experts(config),
            shared_size=config.moe_shared_expert_intermediate_size,
            dense_layers=layers("mlp"),
            latent_size=config.moe_latent_size or 0,
        )
    heads = config.mamba_num_heads, config.n_groups
    sizes = Recurrent(*heads, config.ssm_state_size, config.mamba_head_dim, config.conv_kernel, delta=False)
    names = dict.fromkeys(["linear_attn", "self_attn", "mlp"], "mixer")
    names |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], "norm")
    names |= {"model.norm": "model.norm_f", "embed_tokens": "embeddings", "^model": "backbone"}
    return {
        **unrotated(config),
        "norm_eps": config.layer_norm_epsilon,
        "activations": {},
        "squared_relu": True,
        "mlp_bias": config.mlp_bias,
        "without_mixer": layers("mlp", "moe"),
        "without_mlp": layers(LINEAR, FULL),
        "recurrence": RecurrenceSpec(
            layers=tuple(sorted(layers(LINEAR))), sizes=sizes, bias=config.use_bias, conv_bias=config.use_conv_bias
        ),
        "experts": experts,
        "renames": [*mamba_parts(config, sizes), *(Rename(*each) for each in names.items())],
        "mtp": None,
    }
