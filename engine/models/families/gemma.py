"""Gemma."""

import math
from typing import Any

from spillgate.engine.checkpoints.naming import Rename
from spillgate.engine.models.families.common import (
    FULL,
    SLIDING,
    Fields,
    attention_bias,
    layers_of,
    rope,
    rotary_of,
    stacked,
    windows_in,
    windows_with_own_rope,
)
from spillgate.engine.models.parts import ExpertsSpec, NotNativeError, require_one_of
from spillgate.kernels.types import Activation


def gemma3(config: Any) -> Fields:
    require_one_of("activation", config.hidden_activation, "gelu_pytorch_tanh")
    for name in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        require_one_of(name, getattr(config, name) or None, None)
    return {
        **attention_bias(config),
        **windows_with_own_rope(config, config.layer_types),
        "qk_norm": True,
        "norm_offset": 1.0,
        "output_norms": True,
        "activations": dict.fromkeys(range(config.num_hidden_layers), Activation.tanh_gelu()),
        "embedding_scale": math.sqrt(config.hidden_size),
        "stated_attention_scale": config.query_pre_attn_scalar**-0.5,
        "overflows_float16": True,
    }


def gemma4(config: Any) -> Fields:
    require_one_of("activation", config.hidden_activation, "gelu_pytorch_tanh")
    kinds, modes = config.layer_types, config.kv_sharing_modes
    stores = {kind: layer for layer, kind in enumerate(kinds) if modes[layer] == "store"}
    readers = [layer for layer, mode in enumerate(modes) if mode == "reuse"]
    if len(readers) == len(kinds):
        raise NotNativeError("a model that reads another's keys and values is not supported")
    activations = dict.fromkeys(range(len(kinds)), Activation.tanh_gelu())
    fields, renames, experts = rope(config, FULL, also=("proportional",)), [], None
    if sliding := layers_of(SLIDING, kinds):
        local = rope(config, SLIDING, also=("proportional",))
        fields |= windows_in(config, sliding, rotary=rotary_of(local))
    if config.attention_k_eq_v:
        blocks = (f"layers.{layer}.self_attn" for layer, kind in enumerate(kinds) if kind == FULL)
        renames += [Rename(f"{block}.v_proj", f"{block}.k_proj") for block in blocks]
    if getattr(config, "enable_moe_block", False):
        sizes = {"count": config.num_experts, "picks": config.top_k_experts, "size": config.moe_intermediate_size}
        experts = ExpertsSpec(**sizes, activations=activations, gains=True, beside_mlp=True)
        names = {"mlp.experts": "experts", "mlp.gate.per_expert_scale": "router.per_expert_scale"}
        names |= {"mlp.gate": "router.proj", "router_norm.weight": "router.scale"}
        renames += stacked("mlp.experts.gate_up_proj", "mlp.experts.down_proj", experts.size)
        renames += [Rename(*each) for each in names.items()]
    if layer_input_size := getattr(config, "hidden_size_per_layer_input", 0):
        require_one_of("vocab_size_per_layer_input", config.vocab_size_per_layer_input, config.vocab_size)
    return {
        **fields,
        **attention_bias(config),
        **dict.fromkeys(["qk_norm", "value_norm", "output_norms", "layer_scales", "overflows_float16"], True),
        "activations": activations,
        "embedding_scale": math.sqrt(config.hidden_size),
        "stated_attention_scale": 1.0,
        "logit_cap": float(config.final_logit_softcapping or 0),
        "kv_sources": {layer: stores[kinds[layer]] for layer in readers},
        "mlp_sizes": dict.fromkeys(readers if config.use_double_wide_mlp else (), 2 * config.intermediate_size),
        "layer_input_size": layer_input_size or 0,
        "experts": experts,
        "renames": renames,
    }
