"""A GGUF's settings as the config.json of the model that it was converted from."""

import math
import re
from collections import Counter
from collections.abc import Callable
from itertools import product
from typing import Any

from spillgate.engine.checkpoints.gguf.header import Header
from spillgate.engine.errors import StartupError

Json = dict[str, Any]

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_SIGMOID = 2  # as an expert_gating_func
_REQUIRED: Any = object()
# Settings that would change the result and that no family here has, each with the value at which it does nothing.
_LACKING = {
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attention.temperature_scale"), 0),
    **dict.fromkeys(("attn_logit_softcapping", "rope.scaling.alpha", "pooling_type"), 0),
    "attention.causal": True,
}


class _Model:
    """What a file says of its model. Keys are given without the architecture's name, which they begin with."""

    def __init__(self, header: Header) -> None:
        self.header, self.architecture = header, str(header.settings.get("general.architecture"))

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        if (value := self.header.settings.get(f"{self.architecture}.{key}", default)) is _REQUIRED:
            raise StartupError(f"it lacks the setting {self.architecture}.{key}")
        return value

    def take(self, **keys: str) -> Json:
        """Config fields that are settings under other names."""
        return {name: self.largest(key) for name, key in keys.items()}

    def largest(self, key: str, default: Any = _REQUIRED) -> Any:
        """Of a setting that may be listed by layer, with 0 for the layers that it does not apply to."""
        return max(value) if isinstance(value := self(key, default), list) else value

    def require(self, key: str, supported: Any, default: Any = _REQUIRED) -> None:
        if (value := self(key, default)) != supported:
            raise StartupError(f"{self.architecture}.{key} = {value} is not supported")

    def has(self, tensor: str) -> bool:
        return any(name.endswith(tensor) for name in self.header.tensors)

    def layers_with(self, tensor: str) -> list[bool]:
        return [f"blk.{layer}.{tensor}" in self.header.tensors for layer in range(self.layers)]

    @property
    def mtp_layers(self) -> int:
        return int(self("nextn_predict_layers", 0))

    @property
    def layers(self) -> int:
        if (count := int(self("block_count")) - self.mtp_layers) not in range(1, len(self.header.tensors)):
            raise StartupError(f"it has too few tensors for {count} layers")
        return count

    @property
    def head_size(self) -> int:
        return int(self("attention.key_length", self("embedding_length") // self.largest("attention.head_count")))

    def windowed(self, period: int) -> list[str]:
        """Each layer's kind. Unless they are listed, the last of each period has full attention."""
        pattern = self("attention.sliding_window_pattern", period) if self("attention.sliding_window", 0) else 1
        if not isinstance(pattern, list):
            pattern = [not pattern or (layer + 1) % pattern for layer in range(self.layers)]
        return [_SLIDING if slides else _FULL for slides in pattern]


def model_config(header: Header) -> Json:
    model = _Model(header)
    if (kind := header.settings.get("general.type", "model")) != "model" or "token_embd.weight" not in header.tensors:
        raise StartupError(f"it holds no whole language model{'' if kind == 'model' else f', only an {kind}'}")
    if model.architecture not in _FAMILIES:
        raise StartupError(f"the architecture {model.architecture} is not supported; these are: {', '.join(_FAMILIES)}")
    if any(key.startswith("prism.hadamard") for key in header.settings):
        raise StartupError("weights with a Hadamard transform folded in are not supported")
    for key, neutral in _LACKING.items():
        model.require(key, neutral, neutral)
    architecture, model_type, describe = _FAMILIES[model.architecture]
    sizes: Counter[str] = Counter()
    for entry in header.tensors.values():
        sizes[entry.type] += entry.nbytes
    usual = {
        "architectures": [architecture],
        "model_type": model_type,
        "dtype": "float16" if sizes.most_common(1)[0][0] == "F16" else "bfloat16",
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "num_hidden_layers": model.layers,
        "intermediate_size": model.largest("feed_forward_length", None) or model.largest("expert_feed_forward_length"),
        "num_key_value_heads": model.largest("attention.head_count_kv", model.largest("attention.head_count")),
        "head_dim": model.head_size,
        "hidden_act": "silu",
        "pad_token_id": 0,  # some families' default lies past a small vocabulary
        **model.take(hidden_size="embedding_length", num_attention_heads="attention.head_count"),
        **model.take(max_position_embeddings="context_length", rms_norm_eps="attention.layer_norm_rms_epsilon"),
    }
    fields = usual | describe(model)
    return fields if "rope_parameters" in fields else fields | {"rope_parameters": _rope(model)}


def _rope(model: _Model, size: int | None = None, rotated: int | None = None) -> Json:
    """Of a head of `size`, so many channels are `rotated`."""
    rope: Json = {"rope_type": "default", "rope_theta": model("rope.freq_base", 1e4)}
    size = size or model.head_size
    if (rotated := rotated or model("rope.dimension_count", size)) != size:
        share = rotated / size
        rope["partial_rotary_factor"] = share if int(share * size) == rotated else math.nextafter(share, 1)
    length, factors = model("context_length"), model.header.factors
    trained = {"original_max_position_embeddings": model("rope.scaling.original_context_length", length)}
    if "rope_freqs.weight" in factors:
        return rope | _llama3_scaling(factors["rope_freqs.weight"][: rotated // 2], rope["rope_theta"])
    if factors:
        lists = {f"{name}_factor": factors[f"rope_factors_{name}.weight"] for name in ("short", "long")}
        gain = {"attention_factor": model("rope.scaling.attn_factor", 1.0)}
        stretch = length / trained["original_max_position_embeddings"]
        return rope | {"rope_type": "longrope", "factor": stretch} | lists | trained | gain
    kind, factor = model("rope.scaling.type", "linear"), model("rope.scaling.factor", model("rope.scale_linear", 1.0))
    if kind == "none" or factor in (0, 1):
        return rope
    if kind == "linear":
        return rope | {"rope_type": "linear", "factor": factor}
    model.require("rope.scaling.type", "yarn")
    model.require("rope.scaling.yarn_ext_factor", 1, 1)
    names = {"attention_factor": "attn_factor"} | {name: name for name in ("beta_fast", "beta_slow", "truncate")}
    stated = {
        name: value for name, key in names.items() if (value := model(f"rope.scaling.yarn_{key}", None)) is not None
    }
    return rope | {"rope_type": "yarn", "factor": factor} | trained | stated


def _llama3_scaling(divisors: list[float], base: float) -> Json:
    """The converter keeps only what it divides each frequency by. These are the settings that give the same."""
    factor, turns = max(divisors), [base ** (-at / len(divisors)) / math.tau for at in range(len(divisors))]
    for high, length in product((4.0, 32.0, 1.0, 2.0, 8.0, 16.0), (2**power for power in range(4, 21))):
        kept = (min(max((length * each - 1) / (high - 1 or 1e-9), 0), 1) for each in turns)
        if all(
            abs((share + (1 - share) / factor) * each - 1) < 1e-4 for share, each in zip(kept, divisors, strict=True)
        ):
            ramp = {"low_freq_factor": 1.0, "high_freq_factor": high, "original_max_position_embeddings": length}
            return {"rope_type": "llama3", "factor": factor} | ramp
    raise StartupError("its rope_freqs are not those of Llama 3's scaling, the only ones that are supported")


def _biases(model: _Model) -> Json:
    return {"attention_bias": model.has("attn_output.bias")}


def _experts(model: _Model, count: str, size: str = "moe_intermediate_size") -> Json:
    inner = model.largest("expert_feed_forward_length", None) or model.largest("feed_forward_length")
    return {count: model("expert_count"), "num_experts_per_tok": model("expert_used_count"), size: inner}


def _named(architecture: str, model_type: str) -> Json:
    return {"architectures": [architecture], "model_type": model_type}


def _llama(model: _Model) -> Json:
    if not model("expert_count", 0):
        return _biases(model) | {"mlp_bias": model.has("ffn_down.bias")}
    return _named("MixtralForCausalLM", "mixtral") | _experts(model, "num_local_experts", "intermediate_size")


def _phi3(model: _Model) -> Json:
    window, length = model("attention.sliding_window", 0), model("context_length")
    return {
        "sliding_window": window if 0 < window < length else None,
        "original_max_position_embeddings": model("rope.scaling.original_context_length", length),
    }


def _qwen_experts(model: _Model) -> Json:
    dense = [layer for layer, has in enumerate(model.layers_with("ffn_gate_inp.weight")) if not has]
    return _biases(model) | _experts(model, "num_experts") | {"norm_topk_prob": True, "mlp_only_layers": dense}


def _qwen_hybrid(model: _Model) -> Json:
    fields = _qwen_experts(model) if model("expert_count", 0) else _biases(model)
    return fields | {
        "layer_types": [_LINEAR if has else _FULL for has in model.layers_with("ssm_a")],
        "linear_value_head_dim": model("ssm.inner_size") // model("ssm.time_step_rank"),
        **model.take(linear_num_key_heads="ssm.group_count", linear_num_value_heads="ssm.time_step_rank"),
        **model.take(linear_key_head_dim="ssm.state_size", linear_conv_kernel_dim="ssm.conv_kernel"),
        "shared_expert_intermediate_size": model.largest("expert_shared_feed_forward_length", 0),
        "partial_rotary_factor": _rope(model).get("partial_rotary_factor", 1.0),
        "mtp_num_hidden_layers": model.mtp_layers,
    }


def _windows(model: _Model, period: int, base: float, rotated: int | None = None) -> Json:
    """Windows that have a RoPE of their own."""
    local = {"rope_type": "default", "rope_theta": model("rope.freq_base_swa", base)}
    return {
        "layer_types": model.windowed(period),
        "sliding_window": model("attention.sliding_window", None),
        "rope_parameters": {_FULL: _rope(model, rotated=rotated), _SLIDING: local},
    }


def _gemma3(model: _Model) -> Json:
    is_27b = model.layers == 62  # the one size whose scale is not that of its heads, which no setting says
    scalar = model("embedding_length") // model("attention.head_count") if is_27b else model.head_size
    capping = model("final_logit_softcapping", None) or None
    return _windows(model, 6, 1e4) | {"query_pre_attn_scalar": scalar, "final_logit_softcapping": capping}


def _gpt_oss(model: _Model) -> Json:
    rope = _rope(model)
    return {
        **_biases(model),
        **_experts(model, "num_local_experts", "intermediate_size"),
        "layer_types": model.windowed(2),
        "sliding_window": model("attention.sliding_window"),
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,  # older files omit it
    }


def _granite(model: _Model) -> Json:
    """llama.cpp names a model for the parts that it has, whichever class it came from."""
    fields = _biases(model) | {
        "attention_multiplier": model("attention.scale", 0) or model.head_size**-0.5,
        "embedding_multiplier": model("embedding_scale", 0) or 1.0,
        "residual_multiplier": model("residual_scale", 0) or 1.0,
        "logits_scaling": model("logit_scale", 0) or 1.0,
    }
    experts = {"num_local_experts": model("expert_count", 0), "num_experts_per_tok": model("expert_used_count", 0)}
    rotates, recurrent = model("rope.scaling.finetuned", True), model.layers_with("ssm_a")
    if rotates and not any(recurrent) and not model.has("ffn_down_shexp.weight"):
        if experts["num_local_experts"]:
            return fields | experts | _named("GraniteMoeForCausalLM", "granitemoe")
        return fields | {"mlp_bias": model.has("ffn_down.bias")}
    if any(recurrent):
        fields |= model.take(mamba_n_heads="ssm.time_step_rank", mamba_n_groups="ssm.group_count")
        fields |= model.take(mamba_d_state="ssm.state_size", mamba_d_conv="ssm.conv_kernel")
        fields["mamba_expand"] = model("ssm.inner_size") // model("embedding_length")
    return {
        **fields,
        **experts,
        **_named("GraniteMoeHybridForCausalLM", "granitemoehybrid"),
        "layer_types": [_LINEAR if has else _FULL for has in recurrent],
        "position_embedding_type": "rope" if rotates else "nope",
        "shared_intermediate_size": model("expert_shared_feed_forward_length", model.largest("feed_forward_length")),
        "mamba_conv_bias": model.has("ssm_conv1d.bias"),
        "mamba_proj_bias": model.has("ssm_out.bias"),
    }


def _deepseek_experts(model: _Model) -> Json:
    # A router with a bias has a sigmoid, which not every file says. DeepSeek-V2's has neither.
    model.require("expert_gating_func", _SIGMOID, _SIGMOID if model.has("exp_probs_b.bias") else "softmax")
    return _experts(model, "n_routed_experts") | {
        "n_shared_experts": model("expert_shared_count", 0),
        "first_k_dense_replace": model("leading_dense_block_count", 0),
        "n_group": model("expert_group_count", 1),
        "topk_group": model("expert_group_used_count", 1),
        "norm_topk_prob": model("expert_weights_norm", False),
        "routed_scaling_factor": model("expert_weights_scale", 1.0),
        "num_nextn_predict_layers": model.mtp_layers,
    }


def _deepseek(model: _Model) -> Json:
    rotated = model("rope.dimension_count")
    rope = _rope(model, rotated)
    if rope["rope_type"] == "yarn" and (gain := round(10 * model("rope.scaling.yarn_log_multiplier", 0), 6)):
        rope |= {"mscale": gain, "mscale_all_dim": gain}
    return {
        **_deepseek_experts(model),
        **model.take(kv_lora_rank="attention.kv_lora_rank", num_key_value_heads="attention.head_count"),
        "q_lora_rank": model("attention.q_lora_rank", None) or None,
        "qk_nope_head_dim": model("attention.key_length_mla", model.head_size) - rotated,
        "v_head_dim": model("attention.value_length_mla", model("attention.value_length")),
        **dict.fromkeys(("qk_rope_head_dim", "head_dim"), rotated),
        "rope_parameters": rope,
    }


def _indexed(model: _Model) -> Json:
    keys = {"index_n_heads": "head_count", "index_head_dim": "key_length", "index_topk": "top_k"}
    fields = _deepseek(model) | {name: model(f"attention.indexer.{key}") for name, key in keys.items()}
    selects = model("attention.indexer.types", model.layers_with("indexer.proj.weight"))
    return fields | ({} if all(selects) else {"indexer_types": ["full" if own else "shared" for own in selects]})


def _glm4_moe(model: _Model) -> Json:
    return _deepseek_experts(model) | {
        "attention_bias": model.has("attn_q.bias") or model.has("attn_qkv.bias"),
        "use_qk_norm": model.has("attn_q_norm.weight"),
        "partial_rotary_factor": _rope(model).get("partial_rotary_factor", 1.0),
    }


def _step(model: _Model) -> Json:
    """Its lists go on for the MTP layers, as in its config.json."""
    fields, count = _windows(model, 4, model("rope.freq_base"), model.head_size // 2), model("block_count")
    heads = dict(zip(fields["layer_types"], model("attention.head_count"), strict=True))
    routers = (re.fullmatch(r"blk\.(\d+)\.ffn_gate_inp\.weight", name) for name in model.header.tensors)
    return fields | {
        **_experts(model, "n_routed_experts"),
        "num_attention_heads": heads.get(_FULL),
        "num_sliding_attention_heads": heads.get(_SLIDING),
        "moe_layers_enum": ",".join(match[1] for match in routers if match),
        "share_expert_dim": model("expert_shared_feed_forward_length"),
        "norm_expert_weight": model("expert_weights_norm", True),
        "moe_router_scaling_factor": model("expert_weights_scale", 1.0),
        "swiglu_limits": model("swiglu_clamp_exp", [0.0] * count),
        "swiglu_limits_shared": model("swiglu_clamp_shexp", [0.0] * count),
        "num_nextn_predict_layers": model.mtp_layers,
    }


# By llama.cpp's name: transformers' architecture and model type, and the fields that set it apart.
_FAMILIES: dict[str, tuple[str, str, Callable[[_Model], Json]]] = {
    **dict.fromkeys(("llama", "mistral3"), ("LlamaForCausalLM", "llama", _llama)),
    "phi3": ("Phi3ForCausalLM", "phi3", _phi3),
    **dict.fromkeys(("qwen2", "qwen2vl"), ("Qwen2ForCausalLM", "qwen2", lambda model: {})),
    **dict.fromkeys(("qwen3", "qwen3vl"), ("Qwen3ForCausalLM", "qwen3", _biases)),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), ("Qwen3MoeForCausalLM", "qwen3_moe", _qwen_experts)),
    "qwen3next": ("Qwen3NextForCausalLM", "qwen3_next", _qwen_hybrid),
    "qwen35": ("Qwen3_5ForCausalLM", "qwen3_5_text", _qwen_hybrid),
    "qwen35moe": ("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", _qwen_hybrid),
    "gemma3": ("Gemma3ForCausalLM", "gemma3_text", _gemma3),
    "gpt-oss": ("GptOssForCausalLM", "gpt_oss", _gpt_oss),
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), ("GraniteForCausalLM", "granite", _granite)),
    "deepseek2": ("DeepseekV3ForCausalLM", "deepseek_v3", _deepseek),
    "deepseek32": ("DeepseekV32ForCausalLM", "deepseek_v32", _indexed),
    "glm-dsa": ("GlmMoeDsaForCausalLM", "glm_moe_dsa", _indexed),
    "glm4moe": ("Glm4MoeForCausalLM", "glm4_moe", _glm4_moe),
    "step35": ("Step3p5ForCausalLM", "step3p5", _step),
}
