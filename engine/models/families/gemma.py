"""Gemma."""

import math
from typing import Any

from spillgate.engine.models.families.common import (
    Fields,
    attention_bias,
    windows_with_own_rope,
)
from spillgate.engine.models.parts import require_one_of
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
