"""What the encoder needs to know about a model, read from its config.json."""

from dataclasses import dataclass
from pathlib import Path

import torch

from spillgate.engine.checkpoints.hub import read_json
from spillgate.engine.checkpoints.naming import Rename, split
from spillgate.engine.pooling.recipe import Json, blaming, refuse_unless
from spillgate.kernels.encoder import ACTIVATIONS

# The encoder asks for tensors by ModernBERT's names, as its layers have the fewest.
_BERT_NAMES = {
    "tok_embeddings": "word_embeddings",
    "embeddings.norm": "embeddings.LayerNorm",
    "^layers": "encoder.layer",
    **{f"attn.{part}": f"attention.self.{part}" for part in ("query", "key", "value")},
    "attn.Wo": "attention.output.dense",
    "attn_norm": "attention.output.LayerNorm",
    "mlp.Wi": "intermediate.dense",
    "mlp.Wo": "output.dense",
    "mlp_norm": "output.LayerNorm",
    "LayerNorm.weight": "LayerNorm.gamma",
    "LayerNorm.bias": "LayerNorm.beta",
}


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    context_length: int
    stored_dtype: torch.dtype
    activation: str
    norm_eps: float
    renames: list[Rename]
    reaches: list[int]  # for each layer, how far a token sees to either side
    # ModernBERT has RoPE of these bases, by layer, with norms before its blocks and a gated MLP. The others have none.
    rope_bases: list[float] | None = None
    token_types: int = 0
    padding_position: int | None = None  # RoBERTa's count on from this one, which its padding token has for an id
    attention_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.heads

    @property
    def first_position(self) -> int:
        return 0 if self.padding_position is None else self.padding_position + 1


def describe_encoder(folder: Path, model: str) -> EncoderSpec:
    config = read_json(folder / "config.json")
    with blaming(model):
        refuse_unless(not config.get("is_decoder"), "an encoder with is_decoder")
        stored = config.get("dtype") or config.get("torch_dtype")
        spec = EncoderSpec(
            architecture=str((config.get("architectures") or [config["model_type"]])[0]),
            **{name: _size(config, name) for name in ("vocab_size", "hidden_size", "intermediate_size")},  # type: ignore[arg-type]
            heads=_size(config, "num_attention_heads"),
            stored_dtype=getattr(torch, stored) if stored in ("bfloat16", "float16") else torch.float32,
            **(_modernbert if config["model_type"] == "modernbert" else _bert)(config),
        )
    refuse_unless(spec.activation in ACTIVATIONS, f"the activation {spec.activation}")
    refuse_unless(spec.hidden_size % spec.heads == 0, "a hidden_size that num_attention_heads does not divide")
    return spec


def _bert(config: Json) -> Json:
    positions = config.get("position_embedding_type", "absolute")
    refuse_unless(positions == "absolute", f"the position_embedding_type {positions}")
    is_bert, longest = config["model_type"] == "bert", _size(config, "max_position_embeddings")
    padding = None if is_bert else int(config.get("pad_token_id", 1))
    return {
        "context_length": longest if padding is None else longest - padding - 1,
        "activation": str(config.get("hidden_act", "gelu")),
        "norm_eps": float(config.get("layer_norm_eps", 1e-12)),
        "renames": [*map(Rename, _BERT_NAMES, _BERT_NAMES.values()), Rename("^", "bert." if is_bert else "roberta.")],
        "reaches": [longest] * _size(config, "num_hidden_layers"),
        "token_types": int(config.get("type_vocab_size", 2)),
        "padding_position": padding,
    }


def _modernbert(config: Json) -> Json:
    longest, every = _size(config, "max_position_embeddings"), config.get("global_attn_every_n_layers", 3)
    layers = range(_size(config, "num_hidden_layers"))
    kinds = config.get("layer_types") or ["sliding_attention" if at % every else "full_attention" for at in layers]
    reaches = {"full_attention": longest, "sliding_attention": int(config.get("local_attention", 128)) // 2}
    bases = {"full_attention": config.get("global_rope_theta", 160_000)}
    bases["sliding_attention"] = config.get("local_rope_theta", 10_000) or bases["full_attention"]
    refuse_unless(not config.get("rope_scaling"), "rope_scaling in an encoder")
    for kind, rope in (config.get("rope_parameters") or {}).items():
        refuse_unless(rope.get("rope_type", "default") == "default", f"the rope_type {rope.get('rope_type')}")
        bases[kind] = rope.get("rope_theta") or bases[kind]
    fused = dict.fromkeys(("query", "key", "value"), _size(config, "hidden_size"))
    return {
        "context_length": longest,
        "activation": str(config.get("hidden_activation", "gelu")),
        "norm_eps": float(config.get("norm_eps", 1e-5)),
        "renames": [*split("Wqkv", fused), Rename("^", "model.")],
        "reaches": [reaches[kind] for kind in kinds],
        "rope_bases": [float(bases[kind]) for kind in kinds],
        **{name: bool(config.get(name)) for name in ("attention_bias", "mlp_bias", "norm_bias")},
    }


def _size(config: Json, name: str) -> int:
    refuse_unless(type(config[name]) is int and config[name] > 0, f"a {name} of {config[name]!r}")
    return int(config[name])
