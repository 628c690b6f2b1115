"""The text models of published config.json files, in their own spellings, which are older than transformers' today.

Fields that shape nothing are left out. Each function takes a number of layers, so that a test can afford the model.
"""

FULL, SLIDING = "full_attention", "sliding_attention"


def _repeated(pattern, layers):
    return (pattern * layers)[:layers]


def _sizes(architecture, model_type, layers, vocabulary, width, heads, kv_heads, context):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "torch_dtype": "bfloat16",
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
    }


def gemma_3_1b(layers=26):
    return _sizes("Gemma3ForCausalLM", "gemma3_text", layers, 262144, 1152, 4, 1, 32768) | {
        "intermediate_size": 6912,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1000000,
        "rope_local_base_freq": 10000,
        "rope_scaling": None,
        "sliding_window": 512,
        "sliding_window_pattern": 6,
    }


def gemma_3_27b(layers=62):
    """It leaves much to transformers' defaults."""
    text = {"model_type": "gemma3_text", "hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": layers}
    text |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168}
    text |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024}
    return {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": text}


def gpt_oss_20b(layers=24):
    yarn = {"beta_fast": 32.0, "beta_slow": 1.0, "factor": 32.0, "original_max_position_embeddings": 4096}
    return _sizes("GptOssForCausalLM", "gpt_oss", layers, 201088, 2880, 64, 8, 131072) | {
        "torch_dtype": None,
        "attention_bias": True,
        "head_dim": 64,
        "intermediate_size": 2880,
        "layer_types": _repeated([SLIDING, FULL], layers),
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "rope_scaling": yarn | {"rope_type": "yarn", "truncate": False},
        "rope_theta": 150000,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
        "quantization_config": {"quant_method": "mxfp4"},
    }


def step_3_5_flash(layers=45):
    """Its lists go on for three MTP layers."""
    scaling = {"rope_type": "llama3", "factor": 2.0, "original_max_position_embeddings": 131072}
    config = _sizes("Step3p5ForCausalLM", "step3p5", layers, 128896, 4096, 64, 8, 262144)
    config["num_attention_groups"] = config.pop("num_key_value_heads")
    return config | {
        "auto_map": {"AutoConfig": "configuration_step3p5.Step3p5Config"},
        "intermediate_size": 11264,
        "head_dim": 128,
        "sliding_window": 512,
        "attention_other_setting": {"attention_type": SLIDING, "num_attention_heads": 96, "num_attention_groups": 8},
        "use_head_wise_attn_gate": True,
        "layer_types": _repeated([FULL, SLIDING, SLIDING, SLIDING], layers + 3),
        "rope_theta": _repeated([5e6, 1e4, 1e4, 1e4], layers + 3),
        "partial_rotary_factors": _repeated([0.5, 1.0, 1.0, 1.0], layers + 3),
        "rope_scaling": scaling | {"low_freq_factor": 1.0, "high_freq_factor": 32.0},
        "yarn_only_types": [FULL],
        "use_rope_layers": [],
        "moe_layers_enum": ",".join(map(str, range(3, layers))),
        "moe_num_experts": 288,
        "moe_top_k": 8,
        "moe_intermediate_size": 1280,
        "share_expert_dim": 1280,
        "norm_expert_weight": True,
        "moe_router_activation": "sigmoid",
        "moe_router_scaling_factor": 3.0,
        "swiglu_limits": [0.0] * (layers - 2) + [7.0, 7.0, 0.0, 0.0, 0.0],
        "swiglu_limits_shared": [0.0] * (layers - 1) + [16.0, 0.0, 0.0, 0.0],
        "num_nextn_predict_layers": 3,
    }


def _granite(layers, width, context, attending, **fields):
    return _sizes("GraniteMoeHybridForCausalLM", "granitemoehybrid", layers, 100352, width, 12, 4, context) | {
        "layer_types": ["attention" if layer in attending else "mamba" for layer in range(layers)],
        "position_embedding_type": "nope",
        "embedding_multiplier": 12,
        "mamba_n_heads": 48,
        "mamba_d_head": width // 24,
        "mamba_d_state": 128,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        **fields,
    }


def granite_4_h_350m(layers=32):
    scales = {"attention_multiplier": 0.015625, "logits_scaling": 3, "residual_multiplier": 0.246}
    mlp = {"intermediate_size": 2048, "shared_intermediate_size": 2048, "num_local_experts": 0}
    return _granite(layers, 768, 32768, (10, 13, 17, 27), **scales, **mlp, num_experts_per_tok=0)


def granite_4_h_tiny(layers=40):
    scales = {"attention_multiplier": 0.0078125, "logits_scaling": 6, "residual_multiplier": 0.22}
    mlp = {"intermediate_size": 512, "shared_intermediate_size": 1024, "num_local_experts": 64}
    return _granite(layers, 1536, 131072, (5, 15, 25, 35), **scales, **mlp, num_experts_per_tok=6)


def _delta_net(heads):
    sizes = {"linear_num_key_heads": 16, "linear_num_value_heads": heads, "linear_conv_kernel_dim": 4}
    return sizes | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}


def qwen3_next_80b(layers=48):
    return _sizes("Qwen3NextForCausalLM", "qwen3_next", layers, 151936, 2048, 16, 2, 262144) | {
        **_delta_net(32),
        "full_attention_interval": 4,
        "intermediate_size": 5120,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "partial_rotary_factor": 0.25,
        "rope_scaling": None,
        "rope_theta": 10000000,
    }


def qwen3_5_0_8b(layers=24):
    rope = {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}
    text = _sizes("Qwen3_5ForConditionalGeneration", "qwen3_5_text", layers, 248320, 1024, 8, 2, 262144) | {
        **_delta_net(16),
        "intermediate_size": 3584,
        "layer_types": _repeated(["linear_attention"] * 3 + [FULL], layers),
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
        "mtp_num_hidden_layers": 1,
    }
    whole = {"architectures": text.pop("architectures"), "model_type": "qwen3_5", "tie_word_embeddings": True}
    return whole | {"text_config": text}


# The bytes of all their tensors, from each model.safetensors.index.json.
SIZES = [(gpt_oss_20b, 13_761_264_768), (granite_4_h_tiny, 13_878_074_496)]
