"""Where a GGUF has each tensor that a model asks for, and how to undo what llama.cpp's converter did to it."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spillgate.engine.checkpoints.gguf.header import Entry
from spillgate.engine.errors import StartupError

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_OUTER |= {"per_layer_token_embd": "model.embed_tokens_per_layer"}
_OUTER |= {"per_layer_model_proj": "model.per_layer_model_projection"}
_OUTER |= {"per_layer_proj_norm": "model.per_layer_projection_norm"}
_IN_LAYERS = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"attn_{part}_a_norm": f"self_attn.{part}_a_layernorm" for part in ("q", "kv")},
    "attn_qkv": "self_attn.qkv_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_gate": "self_attn.g_proj",
    "attn_output": "self_attn.o_proj",
    "attn_sinks.weight": "self_attn.sinks",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
    **dict.fromkeys(("ffn_norm", "post_attention_norm"), "post_attention_layernorm"),
    **{f"post_ffw_norm{number}": f"post_feedforward_layernorm{number}" for number in ("", "_1", "_2")},
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "layer_output_norm": "final_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.*.{part}_proj" for part in ("gate", "up", "down", "gate_up")},
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_latent_down": "mlp.fc1_latent_proj",
    "ffn_latent_up": "mlp.fc2_latent_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"nextn.{part}": part for part in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"nextn.shared_head_{part}": f"shared_head.{part}" for part in ("norm", "head")},
}
_IN_RECURRENT_LAYERS = {
    **{f"ssm_{part}": f"linear_attn.{part}_proj" for part in ("in", "out")},
    **{f"ssm_{part}": f"linear_attn.{part}" for part in ("conv1d", "norm")},
    "ssm_a": "linear_attn.A_log",
    "ssm_d": "linear_attn.D",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.qkv_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_beta_alpha": "linear_attn.b_a",
}
_LAYER = re.compile(r"blk\.(\d+)\.(.*)")

# By llama.cpp's names of architectures.
_OWN_NAMES = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "qwen3next": {"ssm_in": "linear_attn.in_proj_qkvz"},
    "gemma4": {"ffn_gate_inp.scale": "router_norm.weight", "ffn_down_exps.scale": "mlp.gate.per_expert_scale"},
}
_PAIRS_NEIGHBOURS = {"llama", "mistral3", "granite", "granitemoe", "granitehybrid"}  # RoPE's halves are interleaved
_ADDS_ONE = {"gemma3", "qwen3next", "qwen35", "qwen35moe", "step35"}  # to its norms' weights
_TILES_HEADS = {"qwen35", "qwen35moe"}  # a key head's value heads are not neighbours, but a key head count apart


class View(NamedTuple):
    tensor: str
    rows: Tensor | slice = slice(None)  # of the stored ones, in our order
    columns: Tensor | None = None  # a row is so many equal runs, and these are ours in our order
    convert: Callable[[Tensor], Tensor] | None = None


def views_of(config: dict[str, Any], architecture: str, tensors: dict[str, Entry]) -> dict[str, View]:
    """By the names that layers ask for, with * for an expert. A tensor that has no place is refused."""
    views = {}
    for tensor in tensors:
        for name, view in _cut(_name(tensor, architecture, tensors), View(tensor), config, tensors[tensor]):
            views[name] = _restored(name, view, config, architecture, tensors[tensor])
    return views


def _name(tensor: str, architecture: str, tensors: dict[str, Entry]) -> str:
    prefix, table, rest = "", _OUTER, tensor
    if layer := _LAYER.fullmatch(tensor):
        prefix, table, rest = f"model.layers.{layer[1]}.", dict(_IN_LAYERS), layer[2]
        if f"blk.{layer[1]}.ssm_a" in tensors:
            table |= _IN_RECURRENT_LAYERS
        elif f"blk.{layer[1]}.attn_output.weight" not in tensors:
            table["attn_norm"] = "post_attention_layernorm"
        if f"blk.{layer[1]}.post_ffw_norm.weight" in tensors:
            table["ffn_norm"] = "pre_feedforward_layernorm"
        table |= _OWN_NAMES.get(architecture, {})
    module, _, kind = rest.rpartition(".")
    if rest not in table and not (module in table and kind in ("weight", "bias")):
        raise StartupError(f"a GGUF of {architecture} with the tensor {tensor} is not supported")
    return prefix + (table.get(rest) or f"{table[module]}.{kind}")


def _cut(name: str, view: View, config: dict[str, Any], entry: Entry) -> Iterator[tuple[str, View]]:
    """A tensor that holds several modules is known by its own name and by each of theirs."""
    yield name, view
    *path, module, kind = name.split(".")
    rows = entry.shape[".*." in name]
    keys = config["num_key_value_heads"] * config["head_dim"]
    delta_keys = config.get("linear_num_key_heads", 0) * config.get("linear_key_head_dim", 0)
    qk = {"in_proj_q": delta_keys, "in_proj_k": delta_keys}
    parts = {
        "qkv_proj": {"q_proj": rows - 2 * keys, "k_proj": keys, "v_proj": keys},
        "gate_up_proj": dict.fromkeys(("gate_proj", "up_proj"), rows // 2),
        "in_proj_qkv": qk | {"in_proj_v": rows - 2 * delta_keys},
        "qkv_z": qk | dict.fromkeys(("in_proj_v", "in_proj_z"), rows // 2 - delta_keys),
        "b_a": dict.fromkeys(("in_proj_b", "in_proj_a"), rows // 2),
    }
    start = 0
    for part, size in parts.get(module, {}).items():
        yield ".".join([*path, part, kind]), view._replace(rows=slice(start, start := start + size))


def _restored(name: str, view: View, config: dict[str, Any], architecture: str, entry: Entry) -> View:
    def rows() -> Tensor:
        return torch.arange(entry.shape[0])[view.rows]

    module = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    if module == "A_log":
        view = view._replace(convert=lambda rates: rates.neg().log())
    if architecture in _ADDS_ONE and name.endswith("norm.weight") and ".linear_attn." not in name:
        view = view._replace(convert=lambda gains: gains - 1)
    if architecture in _PAIRS_NEIGHBOURS and module in ("q_proj", "k_proj"):
        return view._replace(rows=rows().view(-1, config["head_dim"] // 2, 2).mT.flatten())
    if architecture not in _TILES_HEADS or ".linear_attn." not in name:
        return view
    heads = torch.arange(config["linear_num_value_heads"]).view(-1, config["linear_num_key_heads"]).T.flatten()
    if module == "out_proj":
        return view._replace(columns=heads)
    if module in ("in_proj_v", "in_proj_z", "in_proj_a", "in_proj_b", "A_log", "dt_bias"):
        return view._replace(rows=rows().view(len(heads), -1)[heads].flatten())
    if module in ("conv1d", "in_proj_qkv"):
        keys, values = rows().tensor_split([-len(heads) * config["linear_value_head_dim"]])
        return view._replace(rows=torch.cat([keys, values.view(len(heads), -1)[heads].flatten()]))
    return view
