"""Reads the commonest configs without transformers, whose config classes take longer to import than torch does.

A config is plain if transformers would take it as it is written. Any other key, value or omission is left to
transformers, to interpret or to refuse.
"""

from collections.abc import Callable
from types import NoneType, SimpleNamespace
from typing import Any

import torch

Test = Callable[[Any], bool]


def _of(*types: type) -> Test:
    return lambda value: type(value) in types


def _is_size(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_base(value: Any) -> bool:
    return type(value) in (int, float) and value > 0


def _is_unscaled_rope(value: Any) -> bool:
    return type(value) is dict and value.keys() == {"rope_type", "rope_theta"} and value["rope_type"] == "default"


_REQUIRED: dict[str, Test] = {
    "model_type": lambda value: value in ("llama", "qwen2", "qwen3"),
    **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"), _is_size),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), _is_size),
    "hidden_act": lambda value: value == "silu",
    "rms_norm_eps": _of(float),
    "tie_word_embeddings": _of(bool),
}
_OPTIONAL: dict[str, Test] = {
    **dict.fromkeys(("attention_bias", "mlp_bias"), _of(bool)),
    **dict.fromkeys(("dtype", "torch_dtype"), lambda value: value in ("bfloat16", "float16", "float32")),
    "head_dim": _is_size,
    "rope_theta": _is_base,
    "rope_parameters": _is_unscaled_rope,
    "rope_scaling": _of(NoneType),
    "use_sliding_window": lambda value: value is False,
    "layer_types": _of(list),
    # The rest decide nothing here.
    **dict.fromkeys(("bos_token_id", "pad_token_id", "sliding_window"), _of(int, NoneType)),
    **dict.fromkeys(("max_window_layers", "pretraining_tp"), _of(int)),
    **dict.fromkeys(("use_cache", "is_llama_config", "rope_interleaved"), _of(bool)),
    **dict.fromkeys(("_name_or_path", "transformers_version"), _of(str)),
    **dict.fromkeys(("quantization_config", "transformers.js_config"), _of(dict)),
    "architectures": lambda value: type(value) is list and all(map(_of(str), value)),
    "eos_token_id": lambda value: all(map(_of(int), value)) if type(value) is list else _of(int, NoneType)(value),
    "attention_dropout": _of(int, float),
    "initializer_range": lambda value: type(value) is float and 0 < value < 1,
}


class PlainConfig(SimpleNamespace):
    def get_text_config(self) -> "PlainConfig":
        return self


def read_plain_config(raw: dict[str, Any]) -> PlainConfig | None:
    """What `AutoConfig` would make of it, as far as `families` looks; or None if it is not plain."""
    tests = _REQUIRED | _OPTIONAL
    if not (_REQUIRED.keys() <= raw.keys() <= tests.keys() and all(tests[name](raw[name]) for name in raw)):
        return None
    rope = raw.get("rope_parameters", {"rope_type": "default", "rope_theta": raw.get("rope_theta")})
    layer_types = ["full_attention"] * raw["num_hidden_layers"]
    head_size, rest = divmod(raw["hidden_size"], raw["num_attention_heads"])
    if (
        not _is_base(rope["rope_theta"])
        or raw.get("layer_types", layer_types) != layer_types
        or (raw["model_type"] == "qwen3" and "head_dim" not in raw)  # its default is not the quotient
        or rest
        or raw.get("head_dim", head_size) % 2
    ):
        return None
    dtype = raw.get("dtype", raw.get("torch_dtype"))
    settled = {"rope_parameters": rope, "layer_types": layer_types, "dtype": dtype and getattr(torch, dtype)}
    return PlainConfig(**{"attention_bias": False, "mlp_bias": False} | raw | settled)
