"""A GGUF's settings as the config.json of the model that it was converted from."""

import re
from collections import Counter
from collections.abc import Callable

from spillgate.engine.checkpoints.gguf.header import Header
from spillgate.engine.checkpoints.gguf.settings import FULL, LINEAR, SLIDING, Json, Settings, rope_of
from spillgate.engine.errors import StartupError

_EXPERT_SIZE = "expert_feed_forward_length"
_SIGMOID = 2  # as an expert_gating_func
# Settings that would change the result and that no family here has, each with the value at which it does nothing.
_LACKING = {
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attention.temperature_scale"), 0),
    **dict.fromkeys(("attn_logit_softcapping", "rope.scaling.alpha", "pooling_type"), 0),
    "attention.causal": True,
}


def model_config(header: Header) -> Json:
    model = Settings(header)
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
    usual: dict[str, Callable[[], object]] = {  # only read if a family does not state them
        "intermediate_size": lambda: model.uniform("feed_forward_length", 0) or model.uniform(_EXPERT_SIZE),
        "num_attention_heads": lambda: model.uniform("attention.head_count"),
        "num_key_value_heads": lambda: model.uniform("attention.head_count_kv", model("attention.head_count")),
        "rms_norm_eps": lambda: model("attention.layer_norm_rms_epsilon"),
        "rope_parameters": lambda: rope_of(model),
    }
    fields = {
        **_named(architecture, model_type),
        **model.take(hidden_size="embedding_length", max_position_embeddings="context_length"),
        "dtype": "float16" if sizes.most_common(1)[0][0] == "F16" else "bfloat16",
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "num_hidden_layers": model.layers,
        "head_dim": model.head_size,
        "hidden_act": "silu",
        "pad_token_id": 0,  # some families' default lies past a small vocabulary
        **describe(model),
    }
    return fields | {name: read() for name, read in usual.items() if name not in fields}


def _biases(model: Settings) -> Json:
    return {"attention_bias": model.has("attn_output.bias")}


def _experts(model: Settings, count: str, size: str = "moe_intermediate_size") -> Json:
    inner = model.uniform(_EXPERT_SIZE, None) or model.uniform("feed_forward_length")
    return {count: model("expert_count"), "num_experts_per_tok": model.uniform("expert_used_count"), size: inner}


def _named(architecture: str, model_type: str) -> Json:
    return {"architectures": [architecture], "model_type": model_type}


def _llama(model: Settings) -> Json:
    if not model("expert_count", 0):
        return _biases(model) | {"mlp_bias": model.has("ffn_down.bias")}
    return _named("MixtralForCausalLM", "mixtral") | _experts(model, "num_local_experts", "intermediate_size")


def _phi3(model: Settings) -> Json:
    window, length = model("attention.sliding_window", 0), model("context_length")
    return {
        "sliding_window": window if 0 < window < length else None,
        "original_max_position_embeddings": model("rope.scaling.original_context_length", length),
    }


def _qwen_experts(model: Settings) -> Json:
    dense = [layer for layer, has in enumerate(model.layers_with("ffn_gate_inp.weight")) if not has]
    return _biases(model) | _experts(model, "num_experts") | {"norm_topk_prob": True, "mlp_only_layers": dense}


def _qwen_hybrid(model: Settings) -> Json:
    fields = _qwen_experts(model) if model("expert_count", 0) else _biases(model)
    return fields | {
        "layer_types": [LINEAR if has else FULL for has in model.layers_with("ssm_a")],
        "linear_value_head_dim": model("ssm.inner_size") // model("ssm.time_step_rank"),
        **model.take(linear_num_key_heads="ssm.group_count", linear_num_value_heads="ssm.time_step_rank"),
        **model.take(linear_key_head_dim="ssm.state_size", linear_conv_kernel_dim="ssm.conv_kernel"),
        "shared_expert_intermediate_size": model.uniform("expert_shared_feed_forward_length", 0),
        "partial_rotary_factor": rope_of(model).get("partial_rotary_factor", 1.0),
        "mtp_num_hidden_layers": model.mtp_layers,
    }


def _windows(model: Settings, period: int, base: float, rotated: int | None = None) -> Json:
    """Windows that have a RoPE of their own."""
    local = {"rope_type": "default", "rope_theta": model("rope.freq_base_swa", base)}
    return {
        "layer_types": model.windowed(period),
        "sliding_window": model("attention.sliding_window", None),
        "rope_parameters": {FULL: rope_of(model, rotated=rotated), SLIDING: local},
    }


def _gemma3(model: Settings) -> Json:
    is_27b = model.layers == 62  # the one size whose scale is not that of its heads, which no setting says
    scalar = model("embedding_length") // model("attention.head_count") if is_27b else model.head_size
    capping = model("final_logit_softcapping", None) or None
    return _windows(model, 6, 1e4) | {"query_pre_attn_scalar": scalar, "final_logit_softcapping": capping}


def _gemma4(model: Settings) -> Json:
    kinds, divisors = model.windowed(6), model.header.factors["rope_freqs.weight"]
    heads, widths = model.by_kind("attention.head_count_kv", kinds), model("feed_forward_length")
    widths = widths if isinstance(widths, list) else [widths]
    # The channels that are not rotated have their frequencies divided by a vast number.
    full = {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1) / len(divisors)}
    local = {"rope_type": "default", "rope_theta": model("rope.freq_base_swa", 1e4)}
    pairs = zip(model.layers_with("attn_k.weight"), model.layers_with("attn_v.weight"), strict=True)
    fields = {
        **model.take(sliding_window="attention.sliding_window", head_dim="attention.key_length_swa"),
        "layer_types": kinds,
        "rope_parameters": {FULL: full | {"rope_theta": model("rope.freq_base")}, SLIDING: local},
        "global_head_dim": model.head_size,
        "num_key_value_heads": heads.get(SLIDING, heads[FULL]),
        "num_global_key_value_heads": heads[FULL],
        "attention_k_eq_v": any(keys and not values for keys, values in pairs),
        "num_kv_shared_layers": model("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": model("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": model.header.tensors["token_embd.weight"].shape[0],
        "final_logit_softcapping": model("final_logit_softcapping", None) or None,
    }
    if not model("expert_count", 0):
        return fields
    experts = model.take(num_experts="expert_count", top_k_experts="expert_used_count")
    return fields | experts | {"enable_moe_block": True, "moe_intermediate_size": model.uniform(_EXPERT_SIZE)}


def _llama4(model: Settings) -> Json:
    """Its chunks and its queries' temperature are not stated, and are transformers' defaults."""
    model.require("attention.sliding_window", None, None)
    return _experts(model, "num_local_experts", "intermediate_size") | {
        "intermediate_size_mlp": model("feed_forward_length"),
        "moe_layers": [layer for layer, has in enumerate(model.layers_with("ffn_gate_inp.weight")) if has],
        "use_qk_norm": model("expert_count") != 128,  # Maverick alone has none
    }


def _gpt_oss(model: Settings) -> Json:
    rope = rope_of(model)
    return {
        **_biases(model),
        **_experts(model, "num_local_experts", "intermediate_size"),
        "layer_types": model.windowed(2),
        "sliding_window": model("attention.sliding_window"),
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,  # older files omit it
    }


def _granite(model: Settings) -> Json:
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
        "layer_types": [LINEAR if has else FULL for has in recurrent],
        "position_embedding_type": "rope" if rotates else "nope",
        "shared_intermediate_size": model("expert_shared_feed_forward_length", model.uniform("feed_forward_length")),
        "mamba_conv_bias": model.has("ssm_conv1d.bias"),
        "mamba_proj_bias": model.has("ssm_out.bias"),
    }


def _deepseek_experts(model: Settings) -> Json:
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


def _deepseek(model: Settings) -> Json:
    rotated = model("rope.dimension_count")
    rope = rope_of(model, rotated)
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


def _indexed(model: Settings) -> Json:
    keys = {"index_n_heads": "head_count", "index_head_dim": "key_length", "index_topk": "top_k"}
    fields = _deepseek(model) | {name: model(f"attention.indexer.{key}") for name, key in keys.items()}
    selects = model("attention.indexer.types", model.layers_with("indexer.proj.weight"))
    return fields | ({} if all(selects) else {"indexer_types": ["full" if own else "shared" for own in selects]})


def _glm4_moe(model: Settings) -> Json:
    return _deepseek_experts(model) | {
        "attention_bias": model.has("attn_q.bias") or model.has("attn_qkv.bias"),
        "use_qk_norm": model.has("attn_q_norm.weight"),
        "partial_rotary_factor": rope_of(model).get("partial_rotary_factor", 1.0),
    }


def _mimo2(model: Settings) -> Json:
    rope, kinds = rope_of(model), model.windowed(6)[: model.layers]
    local = {"rope_type": "default", "rope_theta": model("rope.freq_base_swa", 1e4)}
    local["partial_rotary_factor"] = rope.setdefault("partial_rotary_factor", 1.0)
    heads = model.by_kind("attention.head_count_kv", kinds)
    return _deepseek_experts(model) | {
        **model.take(sliding_window="attention.sliding_window", v_head_dim="attention.value_length"),
        "layer_types": kinds,
        "mlp_layer_types": ["sparse" if has else "dense" for has in model.layers_with("ffn_gate_inp.weight")],
        "rope_parameters": {FULL: rope, SLIDING: local},
        "num_key_value_heads": heads[FULL],
        "swa_num_key_value_heads": heads.get(SLIDING, 2 * heads[FULL]),
        "attention_value_scale": model("attention.value_scale", None),
        "norm_topk_prob": True,
        "n_shared_experts": None,
    }


def _nemotron_h(model: Settings) -> Json:
    marks = {LINEAR: "ssm_a", FULL: "attn_output.weight", "moe": "ffn_gate_inp.weight", "mlp": "ffn_down.weight"}
    layers = zip(*map(model.layers_with, marks.values()), strict=True)
    eps = model("attention.layer_norm_rms_epsilon", None) or model("attention.layer_norm_epsilon")
    fields = {
        "layers_block_type": [list(marks)[found.index(True)] for found in layers],
        **model.take(mamba_num_heads="ssm.time_step_rank", n_groups="ssm.group_count"),
        **model.take(ssm_state_size="ssm.state_size", conv_kernel="ssm.conv_kernel"),
        "mamba_head_dim": model("ssm.inner_size") // model("ssm.time_step_rank"),
        **dict.fromkeys(("layer_norm_epsilon", "rms_norm_eps"), eps),
        "use_conv_bias": model.has("ssm_conv1d.bias"),
        "use_bias": model.has("ssm_out.bias"),
        "mlp_bias": model.has("ffn_down.bias"),
    }
    if "moe" not in fields["layers_block_type"]:
        return fields
    shared = model.take(moe_shared_expert_intermediate_size="expert_shared_feed_forward_length")
    return fields | _deepseek_experts(model) | shared | {"moe_latent_size": model("moe_latent_size", None)}


def _step(model: Settings) -> Json:
    """Its lists go on for the MTP layers, as in its config.json."""
    fields, count = _windows(model, 4, model("rope.freq_base"), model.head_size // 2), model("block_count")
    heads = model.by_kind("attention.head_count", fields["layer_types"])
    routers = (re.fullmatch(r"blk\.(\d+)\.ffn_gate_inp\.weight", name) for name in model.header.tensors)
    return fields | {
        **_experts(model, "n_routed_experts"),
        "num_attention_heads": heads.get(FULL),
        "num_sliding_attention_heads": heads.get(SLIDING),
        "moe_layers_enum": ",".join(match[1] for match in routers if match),
        "share_expert_dim": model("expert_shared_feed_forward_length"),
        "norm_expert_weight": model("expert_weights_norm", True),
        "moe_router_scaling_factor": model("expert_weights_scale", 1.0),
        "swiglu_limits": model("swiglu_clamp_exp", [0.0] * count),
        "swiglu_limits_shared": model("swiglu_clamp_shexp", [0.0] * count),
        "num_nextn_predict_layers": model.mtp_layers,
    }


# By llama.cpp's name: transformers' architecture and model type, and the fields that set it apart.
_FAMILIES: dict[str, tuple[str, str, Callable[[Settings], Json]]] = {
    **dict.fromkeys(("llama", "mistral3"), ("LlamaForCausalLM", "llama", _llama)),
    "phi3": ("Phi3ForCausalLM", "phi3", _phi3),
    **dict.fromkeys(("qwen2", "qwen2vl"), ("Qwen2ForCausalLM", "qwen2", lambda model: {})),
    **dict.fromkeys(("qwen3", "qwen3vl"), ("Qwen3ForCausalLM", "qwen3", _biases)),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), ("Qwen3MoeForCausalLM", "qwen3_moe", _qwen_experts)),
    "qwen3next": ("Qwen3NextForCausalLM", "qwen3_next", _qwen_hybrid),
    "qwen35": ("Qwen3_5ForCausalLM", "qwen3_5_text", _qwen_hybrid),
    "qwen35moe": ("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", _qwen_hybrid),
    "gemma3": ("Gemma3ForCausalLM", "gemma3_text", _gemma3),
    "gemma4": ("Gemma4ForCausalLM", "gemma4_text", _gemma4),
    "llama4": ("Llama4ForCausalLM", "llama4_text", _llama4),
    "minimax-m2": (
        "MiniMaxM2ForCausalLM",
        "minimax_m2",
        lambda m: _experts(m, "num_local_experts", "intermediate_size"),
    ),
    "mimo2": ("MiMoV2FlashForCausalLM", "mimo_v2_flash", _mimo2),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), ("NemotronHForCausalLM", "nemotron_h", _nemotron_h)),
    "gpt-oss": ("GptOssForCausalLM", "gpt_oss", _gpt_oss),
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), ("GraniteForCausalLM", "granite", _granite)),
    "deepseek2": ("DeepseekV3ForCausalLM", "deepseek_v3", _deepseek),
    "deepseek32": ("DeepseekV32ForCausalLM", "deepseek_v32", _indexed),
    "glm-dsa": ("GlmMoeDsaForCausalLM", "glm_moe_dsa", _indexed),
    "glm4moe": ("Glm4MoeForCausalLM", "glm4_moe", _glm4_moe),
    "step35": ("Step3p5ForCausalLM", "step3p5", _step),
}
