"""Step."""

from typing import Any

from spillgate.engine.checkpoints.naming import Rename
from spillgate.engine.models.families.common import Fields, require_assumed, windows_with_own_rope
from spillgate.engine.models.families.qwen import qwen3
from spillgate.engine.models.parts import ExpertsSpec, MtpSpec
from spillgate.kernels.types import Activation


def step(config: Any) -> Fields:
    def clamped(limits: list[float] | None) -> dict[int, Activation]:
        return {layer: Activation.clamped(limit) for layer, limit in enumerate(limits or ()) if limit}

    assumed = {"moe_router_activation": "sigmoid", "norm_expert_weight": True, "use_head_wise_attn_gate": True}
    require_assumed(config, assumed)
    depth = config.num_nextn_predict_layers or 1
    kinds = config.layer_types + (config.mtp_layer_types or [])
    mlps = config.mlp_layer_types + (config.mtp_mlp_layer_types or ["dense"] * depth)
    experts = ExpertsSpec(
        count=config.n_routed_experts,
        picks=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        shared_size=config.share_expert_dim,
        activations=clamped(config.swiglu_limits),
        dense_layers=frozenset(layer for layer, kind in enumerate(mlps) if kind == "dense"),
        sigmoid=True,
        biased=True,
        scale=float(config.moe_router_scaling_factor),
    )
    names = {f"mlp.experts.*.{module}": f"moe.{module}" for module in ("gate_proj", "up_proj", "down_proj")}
    names |= {"mlp.experts": "moe.experts", "mlp.shared_experts": "share_expert"}
    names |= {"mlp.gate.e_score_correction_bias": "moe.router_bias", "mlp.gate": "moe.gate"}
    head = [Rename("shared_head.head", "shared_head.output"), Rename("shared_head", "transformer.shared_head")]
    return {
        **qwen3(config),
        **windows_with_own_rope(config, kinds, heads=config.num_sliding_attention_heads),
        "mlp_bias": config.mlp_bias,
        "norm_offset": 1.0,
        "attention_gates": 1,
        "stated_attention_scale": config.query_pre_attn_scalar**-0.5,
        "activations": clamped(config.swiglu_limits_shared),
        "experts": experts,
        "renames": [Rename(*each) for each in names.items()],
        "mtp": MtpSpec(renames=head, embeds_first=True, normed_states=False, own_head=True, layers=depth),
    }
