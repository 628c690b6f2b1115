"""Tiny random models, and what transformers makes of them."""

import os
from copy import deepcopy
from functools import partial
from inspect import signature

import torch
import transformers

from spillgate.engine import Request, SamplingParams

ROUTED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 24,
    "first_k_dense_replace": 1,
}
DEEPSEEK = ROUTED | {
    "kv_lora_rank": 32,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 12,
    "v_head_dim": 20,
}
# With few heads, scores tie at zero, and transformers breaks ties as it likes.
INDEXED = DEEPSEEK | {"index_n_heads": 24, "index_head_dim": 24, "index_topk": 8}
# Windows are no multiple of a page, and layers of each kind lie apart.
WINDOWED = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
WINDOWED |= {"sliding_window": 21, "head_dim": 32}
HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
MAMBA = HYBRID | {"mamba_n_heads": 8, "mamba_d_state": 32, "mamba_chunk_size": 16, "shared_intermediate_size": 32}
DELTA = HYBRID | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 32}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
DELTA_MOE = DELTA | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
DELTA_MOE |= {"shared_expert_intermediate_size": 40}
# In the words of the published config.json.
STEP = WINDOWED | {
    "attention_other_setting": {"attention_type": "sliding_attention", "num_attention_heads": 6},
    "rope_theta": [1e3, 5e4, 1e3],
    "partial_rotary_factors": [1.0, 0.5, 1.0],
    "moe_layers_enum": "1,2",
    "moe_num_experts": 6,
    "moe_top_k": 2,
    "moe_intermediate_size": 24,
    "share_expert_dim": 40,
    "moe_router_scaling_factor": 3.0,
    "swiglu_limits": [0.0, 0.0, 1.5],
    "swiglu_limits_shared": [0.0, 2.0, 0.0],
}
GEMMA = WINDOWED | {"query_pre_attn_scalar": 48}
GEMMA4 = {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "sliding_window": 21, "pad_token_id": 0}
GEMMA4 |= {"head_dim": 32, "global_head_dim": 48, "final_logit_softcapping": 3.0, "vocab_size_per_layer_input": 211}
# The large ones' experts and keys that serve as values, and the small ones' layer inputs and shared caches.
GEMMA4_LARGE = GEMMA4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_LARGE |= {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24}
GEMMA4_SMALL = GEMMA4 | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_SMALL |= {"layer_types": ["sliding_attention", *GEMMA4["layer_types"], *GEMMA4["layer_types"][1:]]}
LLAMA4 = {"layer_types": ["chunked_attention", "full_attention", "chunked_attention"], "no_rope_layers": [1, 0, 1]}
LLAMA4 |= {"attention_chunk_size": 21, "floor_scale": 16, "attn_scale": 0.3, "head_dim": 32, "num_local_experts": 4}
LLAMA4 |= {"moe_layers": [1, 2], "intermediate_size_mlp": 128}
LLAMA4_PROJECTOR = "vision_output_dim", "projector_input_dim", "projector_output_dim"
MIMO = WINDOWED | {"head_dim": 48, "v_head_dim": 32, "n_routed_experts": 6, "num_experts_per_tok": 2}
MIMO |= {"moe_intermediate_size": 24}
NEMOTRON = {"hybrid_override_pattern": "ME*-ME", "mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16}
NEMOTRON |= {"n_groups": 2, "chunk_size": 16, "head_dim": 32, "n_routed_experts": 6, "moe_intermediate_size": 24}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 64, "moe_latent_size": 32, "routed_scaling_factor": 2.5}
TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 8}


def family(name, defaults=None, vision=None):
    """With `vision`, the text model of a multimodal one."""

    def config(**given):
        fields = deepcopy((defaults or {}) | given)
        if kinds := fields.get("layer_types"):
            fields["num_hidden_layers"] = len(kinds) - fields.get("num_nextn_predict_layers", 0)
        if vision is None:
            return transformers.AutoConfig.for_model(name, **fields)
        tied = {"tie_word_embeddings": fields["tie_word_embeddings"]} if "tie_word_embeddings" in fields else {}
        return transformers.AutoConfig.for_model(name, text_config=fields, vision_config=dict(vision), **tied)

    return config


def latent(config_class, defaults):
    return lambda **given: config_class(**defaults | given | {"num_key_value_heads": given["num_attention_heads"]})


FAMILIES = {
    "llama": transformers.LlamaConfig,
    "mistral": transformers.MistralConfig,
    "qwen2": transformers.Qwen2Config,
    "qwen3": transformers.Qwen3Config,
    "qwen3_moe": partial(transformers.Qwen3MoeConfig, num_experts=20, num_experts_per_tok=3, moe_intermediate_size=24),
    "mixtral": transformers.MixtralConfig,
    "granitemoe": transformers.GraniteMoeConfig,
    "deepseek_v3": latent(transformers.DeepseekV3Config, DEEPSEEK),
    "deepseek_v32": latent(transformers.DeepseekV32Config, INDEXED),
    "glm_moe_dsa": latent(transformers.GlmMoeDsaConfig, INDEXED),
    "granite": transformers.GraniteConfig,
    "glm4_moe": family("glm4_moe", ROUTED | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True}),
    "glm4_moe_lite": latent(transformers.Glm4MoeLiteConfig, DEEPSEEK),
    "kimi_k25": family("kimi_k25", DEEPSEEK | {"model_type": "deepseek_v3"}, TOWER | {"num_attention_heads": 2}),
    "qwen3_vl": family("qwen3_vl", {"head_dim": 32}, QWEN_TOWER),
    "qwen3_vl_moe": family("qwen3_vl_moe", {"num_experts": 6, "moe_intermediate_size": 24}, QWEN_TOWER),
    "phi3": family("phi3", {"pad_token_id": 0}),
    "gemma3": family("gemma3_text", GEMMA),
    "gemma3_vl": family("gemma3", GEMMA, {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1}),
    "gemma4": family("gemma4_text", GEMMA4_LARGE),
    "gemma4_small": family("gemma4_text", GEMMA4_SMALL),
    "gemma4_vl": family("gemma4", GEMMA4_LARGE, TOWER | {"position_embedding_size": 8}),
    "gemma4_unified": family("gemma4_unified_text", GEMMA4),
    "llama4": family("llama4_text", LLAMA4),
    "llama4_vl": family("llama4", LLAMA4, TOWER | dict.fromkeys(LLAMA4_PROJECTOR, 8) | {"num_attention_heads": 2}),
    "minimax_m2": family("minimax_m2", {"head_dim": 32, "rotary_dim": 16, "num_local_experts": 12}),
    "mimo_v2": family("mimo_v2_flash", MIMO),
    "nemotron_h": family("nemotron_h", NEMOTRON),
    "gpt_oss": family("gpt_oss", WINDOWED | {"num_local_experts": 6, "num_experts_per_tok": 2, "swiglu_limit": 1.5}),
    "step": family("step3p7", STEP, {"width": 8, "layers": 1, "heads": 2, "image_size": 56}),
    "granite_hybrid": family("granitemoehybrid", MAMBA | {"num_local_experts": 4, "attention_multiplier": 0.2}),
    "qwen3_next": family("qwen3_next", DELTA_MOE),
    "qwen3_5": family("qwen3_5_text", DELTA),
    "qwen3_5_moe": family("qwen3_5_moe_text", DELTA_MOE),
    "qwen3_5_vl": family("qwen3_5", DELTA, QWEN_TOWER),
}
VOCAB = 211
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Means and deviations: states that fade slowly enough to matter far on, and sinks that get a fair share.
SPREADS = {
    "A_log": (-3.0, 1.0),
    "sinks": (2.0, 1.0),
    "D": (1.0, 0.5),
    "scale": (8.0, 2.0),
    "per_expert_scale": (1.0, 0.3),
}


def save_tiny_model(folder, family="llama", shard_size="1GB", **overrides):
    torch.manual_seed(0)
    config = FAMILIES[family](**SHAPE | overrides)
    multimodal = config.get_text_config() is not config
    kind = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    model = kind.from_config(config).eval()
    # Fresh norms are all ones and fresh biases all zeros, which would hide a kernel that ignored them.
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(*SPREADS.get(name.rpartition(".")[2], (float("norm" in name), 0.15)))
            if family.startswith("gemma4") and "k_norm" in name:  # its attention has no other scale
                parameter /= 5
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias") and not family.startswith(("deepseek", "glm_moe")):
                buffer.normal_(std=0.15)
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.3, 1.2)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model


def random_prompt(seed, length):
    return torch.randint(3, VOCAB, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def logprobs_of(model, tokens):
    """Row i scores the token after tokens[i]."""
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)


def greedy_tokens(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logprobs_of(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def run(engine, *requests):
    """Each choice's outputs, by (request id, index)."""
    outputs = {}
    for request in requests:
        engine.add(request)
    while engine.busy:
        for output in engine.step():
            outputs.setdefault((output.request_id, output.index), []).append(output)
    return outputs


def ask(engine, prompt, **fields):
    """The greedy reply, and how many tokens each tier supplied."""
    outputs = run(engine, Request(id="", prompt=prompt, sampling=GREEDY, **fields))["", 0]
    return tokens_in(outputs), {tier: count for tier, count in outputs[0].prefill.cached_by_tier.items() if count}


def tokens_in(outputs):
    return [token for output in outputs for token in output.token_ids]


def prompt_scores(engine, prompt):
    request = Request(id="", prompt=prompt, sampling=SamplingParams(max_tokens=0, prompt_logprobs=0))
    return torch.tensor([score.logprob for score in run(engine, request)["", 0][0].prefill.logprobs])


class _Fp8Cache(transformers.DynamicCache):
    def update(self, keys, values, *arguments, **options):
        return super().update(*(each.to(torch.float8_e4m3fn).float() for each in (keys, values)), *arguments, **options)


@torch.no_grad()
def rounding_error(model, prompt, bits=None):
    """The yardstick for a tiny model, which can be touchy: its median error with FP8 KV and plainly rounded weights."""
    rounded = deepcopy(model)
    for weight in rounded.parameters():
        if bits and weight.ndim > 1 and weight.shape[-1] % 32 == 0:
            groups = weight.unflatten(-1, (-1, 32))
            scales = groups.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
            groups.div_(scales).round_().mul_(scales)
    name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"  # in older releases
    logits = rounded(input_ids=torch.tensor([prompt]), **{name: _Fp8Cache(config=model.config)}).logits[0]
    return (logits.log_softmax(-1) - logprobs_of(model, prompt))[range(len(prompt) - 1), prompt[1:]].abs().median()


def prompt_errors(engine, model, prompt):
    return (prompt_scores(engine, prompt) - logprobs_of(model, prompt)[range(len(prompt) - 1), prompt[1:]]).abs()


def drop_from_cache(paths):
    """So that the next read of these files is from the disk."""
    for path in paths if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
