"""What sets each family apart: a function from its transformers config to the fields of its `ModelSpec`."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from spillgate.engine.checkpoints.naming import Rename, split
from spillgate.engine.models.parts import ExpertsSpec, MtpSpec, RecurrenceSpec, Sparsity, Window, require_one_of
from spillgate.kernels.types import Activation, Indexer, MlaShape, Recurrent, Rotary

Fields = dict[str, Any]

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def rope(config: Any, layer_type: str | None = None) -> Fields:
    settings = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    # The other kinds change their frequencies as a sequence grows, which cached keys cannot follow.
    require_one_of("RoPE type", settings["rope_type"], "default", "linear", "llama3", "yarn")
    if settings["rope_type"] == "default":
        size = int(head_size(config) * settings.get("partial_rotary_factor", 1.0))
        frequencies, scale = 1 / settings["rope_theta"] ** (torch.arange(0, size, 2) / size), 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # a plain config does without transformers

        frequencies, scale = ROPE_INIT_FUNCTIONS[settings["rope_type"]](config, layer_type=layer_type)
    if 2 * len(frequencies) > head_size(config):
        raise ValueError("partial_rotary_factor is more than 1")
    length = config.max_position_embeddings
    if settings["rope_type"] == "yarn" and settings.get("factor"):  # users add YaRN to a config and keep its length
        length = max(length, int(settings["original_max_position_embeddings"] * settings["factor"]))
    return {"rope_frequencies": frequencies, "rope_scale": float(scale), "context_length": length}


def _layers_of(kind: str, kinds: list[str]) -> tuple[int, ...]:
    """Any other layer has to be one of full attention."""
    for each in kinds:
        require_one_of("layer type", each, _FULL, kind)
    return tuple(layer for layer, each in enumerate(kinds) if each == kind)


def _windows(config: Any, layers: Iterable[int], **differences: Any) -> Fields:
    return {"windows": {layer: Window(config.sliding_window, **differences) for layer in layers}}


def _windows_everywhere(config: Any) -> Fields:
    return _windows(config, range(config.num_hidden_layers if config.sliding_window else 0))


def _windows_by_type(config: Any) -> Fields:
    return _windows(config, _layers_of(_SLIDING, config.layer_types))


def _windows_with_own_rope(config: Any, kinds: list[str], heads: int = 0) -> Fields:
    if not (layers := _layers_of(_SLIDING, kinds)):
        return rope(config, _FULL)
    local = rope(config, _SLIDING)
    windows = _windows(config, layers, heads=heads, rotary=Rotary(local["rope_frequencies"], local["rope_scale"]))
    return (rope(config, _FULL) if _FULL in kinds else local) | windows


def _attention_bias(config: Any) -> Fields:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def _with_vision(family: Callable[[Any], Fields], *prefixes: str) -> Callable[[Any], Fields]:
    """The text model within a multimodal checkpoint."""

    def describe(config: Any) -> Fields:
        fields, moved = family(config), [Rename("^model", prefix) for prefix in prefixes]
        return fields | {"renames": [*fields.get("renames", ()), *moved]}

    return describe


def _mistral(config: Any) -> Fields:
    """transformers takes one that lists its kinds of layer for a Ministral."""
    return _windows_by_type(config) if config.model_type == "ministral" else _windows_everywhere(config)


def _phi3(config: Any) -> Fields:
    queries, keys = (heads * head_size(config) for heads in (config.num_attention_heads, config.num_key_value_heads))
    inner = config.intermediate_size
    renames = [
        *split("qkv_proj", {"q_proj": queries, "k_proj": keys, "v_proj": keys}),
        *split("gate_up_proj", {"gate_proj": inner, "up_proj": inner}),
    ]
    return rope(config) | _windows_everywhere(config) | {"renames": renames}


def _gemma3(config: Any) -> Fields:
    require_one_of("activation", config.hidden_activation, "gelu_pytorch_tanh")
    for name in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        require_one_of(name, getattr(config, name) or None, None)
    return {
        **_attention_bias(config),
        **_windows_with_own_rope(config, config.layer_types),
        "qk_norm": True,
        "norm_offset": 1.0,
        "output_norms": True,
        "activations": dict.fromkeys(range(config.num_hidden_layers), Activation.tanh_gelu()),
        "embedding_scale": math.sqrt(config.hidden_size),
        "stated_attention_scale": config.query_pre_attn_scalar**-0.5,
        "overflows_float16": True,
    }


def _experts_everywhere(config: Any, **fields: Any) -> ExpertsSpec:
    return ExpertsSpec(
        count=config.num_local_experts, picks=config.num_experts_per_tok, size=config.intermediate_size, **fields
    )


def _stacked(gate_up: str, down: str, run: int, transposed: bool = False) -> list[Rename]:
    """Two tensors hold all the experts. In the first, runs of the gate's rows take turns with the up projection's."""
    halves = split(gate_up, {"mlp.experts.*.gate_proj": run, "mlp.experts.*.up_proj": run}, transposed)
    return [*halves, Rename("mlp.experts.*.down_proj", down, transposed=transposed)]


def _mixtral(config: Any) -> Fields:
    modules = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    renames = [Rename(*names) for names in modules.items()]
    return _windows_everywhere(config) | {"experts": _experts_everywhere(config), "renames": renames}


def _gpt_oss(config: Any) -> Fields:
    activation = Activation.offset(getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0))
    activations = dict.fromkeys(range(config.num_hidden_layers), activation)
    stacks = _stacked("mlp.experts.gate_up_proj", "mlp.experts.down_proj", run=1, transposed=True)
    return {
        **_attention_bias(config),
        **_windows_by_type(config),
        "sinks": True,
        "experts": _experts_everywhere(config, linear_bias=True, activations=activations),
        "renames": [Rename("mlp.gate", "mlp.router"), *stacks],
    }


def _granite_moe(config: Any) -> Fields:
    stacks = _stacked("mlp.input_linear", "mlp.output_linear", config.intermediate_size)
    return _attention_bias(config) | {
        "experts": _experts_everywhere(config) if config.num_local_experts else None,
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": 1 / config.logits_scaling,
        "stated_attention_scale": config.attention_multiplier,
        "renames": [*stacks, Rename("mlp.gate", "mlp.router.layer"), Rename("mlp", "block_sparse_moe")],
    }


def _granite_hybrid(config: Any) -> Fields:
    require_one_of("time_step_limit", tuple(config.time_step_limit or (0, math.inf)), (0, math.inf))
    heads, shared, fields = config.mamba_n_heads, config.shared_intermediate_size, _granite_moe(config)
    sizes = Recurrent(
        heads, config.mamba_n_groups, config.mamba_d_state, config.mamba_d_head, config.mamba_d_conv, False
    )
    layers = _layers_of(
        _LINEAR, [{"mamba": _LINEAR, "attention": _FULL}.get(each, each) for each in config.layer_types]
    )
    keys, values = sizes.key_heads * sizes.key_size, heads * sizes.value_size
    projected = {"in_proj_z": values, "in_proj_v": values, "in_proj_k": keys, "in_proj_q": keys, "in_proj_a": heads}
    mlp = "mlp.shared_experts" if fields["experts"] else "mlp"
    renames = [
        Rename("linear_attn", "mamba"),
        *split("in_proj", projected),
        *split("conv1d", {"conv_v": values, "conv_k": keys, "conv_q": keys}),
        *split("shared_mlp.input_linear", {f"{mlp}.gate_proj": shared, f"{mlp}.up_proj": shared}),
        Rename(f"{mlp}.down_proj", "shared_mlp.output_linear"),
    ]
    unrotated = {
        "rope_frequencies": torch.empty(0),
        "rope_scale": 1.0,
        "context_length": config.max_position_embeddings,
    }
    return {
        **fields,
        **({} if config.position_embedding_type == "rope" else unrotated),
        "intermediate_size": shared,
        "experts": fields["experts"] and replace(fields["experts"], shared_size=shared),
        "recurrence": RecurrenceSpec(
            layers=layers, sizes=sizes, bias=config.mamba_proj_bias, conv_bias=config.mamba_conv_bias
        ),
        "renames": [*renames, *fields["renames"]],
    }


def _qwen3(config: Any) -> Fields:
    return _attention_bias(config) | {"qk_norm": True}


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


def _qwen_hybrid(config: Any, by_key_head: bool = False) -> Fields:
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
        stacks = _stacked("mlp.experts.gate_up_proj", "mlp.experts.down_proj", experts.size)
        renames += [*stacks, Rename("shared_experts", "shared_expert")]
    after = f"model.layers.{config.num_hidden_layers}"
    mtp = {".enorm": "pre_fc_norm_embedding", ".hnorm": "pre_fc_norm_hidden", ".eh_proj": "fc"}
    mtp |= {".shared_head.norm": "norm", "": "layers.0"}
    return {
        **_qwen3(config),
        **rope(config),
        "norm_offset": 1.0,
        "attention_gates": config.head_dim,
        "recurrence": RecurrenceSpec(layers=_layers_of(_LINEAR, config.layer_types), sizes=sizes),
        "experts": experts,
        "renames": renames,
        "mtp": MtpSpec(
            counted_by=None if by_key_head else "mtp_num_hidden_layers",
            renames=[Rename(after + ours, f"mtp.{theirs}") for ours, theirs in mtp.items()],
            embeds_first=True,
        ),
    }


def _step(config: Any) -> Fields:
    def clamped(limits: list[float] | None) -> dict[int, Activation]:
        return {layer: Activation.clamped(limit) for layer, limit in enumerate(limits or ()) if limit}

    # transformers assumes these, where Step's own code reads them.
    assumed = {"moe_router_activation": "sigmoid", "norm_expert_weight": True, "use_head_wise_attn_gate": True}
    for name, value in assumed.items():
        require_one_of(name, getattr(config, name, value), value)
    kinds = config.layer_types + (config.mtp_layer_types or [])
    mlps = config.mlp_layer_types + (config.mtp_mlp_layer_types or ["dense"])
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
        **_qwen3(config),
        **_windows_with_own_rope(config, kinds, config.num_sliding_attention_heads),
        "mlp_bias": config.mlp_bias,
        "norm_offset": 1.0,
        "attention_gates": 1,
        "stated_attention_scale": config.query_pre_attn_scalar**-0.5,
        "activations": clamped(config.swiglu_limits_shared),
        "experts": experts,
        "renames": [Rename(*each) for each in names.items()],
        "mtp": MtpSpec(renames=head, embeds_first=True, normed_states=False, own_head=True),
    }


def deepseek_experts(config: Any) -> ExpertsSpec:
    """DeepSeek-V3's routing and shared experts. GLM has them too, and may list its dense layers."""
    kinds = getattr(config, "mlp_layer_types", None) or ["dense"] * config.first_k_dense_replace
    return ExpertsSpec(
        count=config.n_routed_experts,
        picks=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        shared_size=config.moe_intermediate_size * (config.n_shared_experts or 0),
        dense_layers=frozenset(layer for layer, kind in enumerate(kinds) if kind == "dense"),
        sigmoid=True,
        biased=True,
        groups=config.n_group or 1,
        open_groups=config.topk_group or 1,
        normalize=bool(config.norm_topk_prob),
        scale=float(config.routed_scaling_factor),
    )


def _deepseek(config: Any) -> Fields:
    settings, sizes = config.rope_parameters, (config.kv_lora_rank, config.qk_nope_head_dim, config.v_head_dim)
    # With YaRN, all of a logit is scaled up, and not only its rotated part.
    stretch = math.log(max(1, settings.get("factor") or 1)) if settings["rope_type"] != "default" else 0
    gain = 1 + 0.1 * stretch * (settings.get("mscale_all_dim") or 0)
    return _attention_bias(config) | {
        "experts": deepseek_experts(config),
        "latent": MlaShape(config.num_attention_heads, *sizes, interleaved=getattr(config, "rope_interleave", True)),
        "query_rank": config.q_lora_rank,
        "stated_attention_scale": gain**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim),
    }


def _indexed(config: Any, interleaved: bool) -> Fields:
    kinds = getattr(config, "indexer_types", None) or ["full"]
    if kinds[0] != "full" or not config.q_lora_rank:
        raise ValueError("the first layer needs an indexer of its own, and an indexer needs q_lora_rank")
    sparsity = Sparsity(
        selected=config.index_topk,
        indexer=Indexer(config.index_n_heads, config.index_head_dim, interleaved),
        sharing_layers=frozenset(layer for layer, kind in enumerate(kinds) if kind == "shared"),
    )
    return _deepseek(config) | {"sparsity": sparsity}


FAMILIES: dict[str, Callable[[Any], Fields]] = {
    "LlamaForCausalLM": lambda config: _attention_bias(config) | {"mlp_bias": config.mlp_bias},
    "MistralForCausalLM": _mistral,
    "MixtralForCausalLM": _mixtral,
    "Phi3ForCausalLM": _phi3,
    "Qwen2ForCausalLM": lambda config: _windows_by_type(config) | {"qkv_bias": True},
    "Qwen3ForCausalLM": lambda config: _qwen3(config) | _windows_by_type(config),
    "Qwen3MoeForCausalLM": lambda config: (
        _qwen3(config) | _windows_everywhere(config) | {"experts": _qwen_experts(config)}
    ),
    "Qwen3NextForCausalLM": lambda config: _qwen_hybrid(config, by_key_head=True),
    "Qwen3_5ForCausalLM": _with_vision(_qwen_hybrid, "model.language_model"),
    "Qwen3_5ForConditionalGeneration": _with_vision(_qwen_hybrid, "model.language_model"),
    "Qwen3_5MoeForCausalLM": _with_vision(_qwen_hybrid, "model.language_model"),
    "Qwen3_5MoeForConditionalGeneration": _with_vision(_qwen_hybrid, "model.language_model"),
    "Gemma3ForCausalLM": _gemma3,
    "Gemma3ForConditionalGeneration": _with_vision(_gemma3, "language_model.model", "model.language_model"),
    "GptOssForCausalLM": _gpt_oss,
    "GraniteMoeForCausalLM": _granite_moe,
    "GraniteMoeHybridForCausalLM": _granite_hybrid,
    "Step3p5ForCausalLM": _step,
    "Step3p7ForConditionalGeneration": _with_vision(_step, "model.language_model"),
    "DeepseekV3ForCausalLM": _deepseek,
    "DeepseekV32ForCausalLM": lambda config: _indexed(config, interleaved=False),
    "GlmMoeDsaForCausalLM": lambda config: _indexed(config, interleaved=True),
}
