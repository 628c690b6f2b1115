"""Reads a model's config, and refuses what that alone shows to be unfit."""

import re
from pathlib import Path
from typing import Any

import transformers

from spillgate.engine.checkpoints.schemes import declared_quantization

_LOADERS: dict[Any, Any] = {
    transformers.AutoModelForCausalLM: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    transformers.AutoModelForImageTextToText: transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,  # for its text alone
}
_LAYER_TYPES = "full_attention", "sliding_attention"
# These depend on transformers' own cache, in ways that one short pass at start-up would not show.
_REFUSED_SETTINGS = {"attn_temperature_tuning": True, "recurrent_kv_cache_mode": "last_loop"}
_CONTEXT_NAMES = "max_position_embeddings", "max_target_positions", "max_seq_len", "model_max_length"
_UNSTATED_CONTEXT = 2048


class UnfitError(Exception):
    """Says what about the model we cannot honour."""


def read_config(folder: Path, raw: dict[str, Any]) -> tuple[Any, Any]:
    """The config, and the `AutoModel` class that makes its model."""
    if (model_type := raw.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise UnfitError(
            f"transformers {transformers.__version__} does not know the model type {model_type}, "
            "and a model's own code is never run"
        )
    if (declared_quantization(folder) or {}).get("quant_method") == "gguf":
        raise UnfitError("it is a GGUF file, which only our own modules read")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.is_encoder_decoder:
        raise UnfitError("it is an encoder and a decoder")
    loader, text = _choose_loader(config, str(model_type)), config.get_text_config(decoder=True)
    if others := sorted(set(getattr(text, "layer_types", None) or ()).difference(_LAYER_TYPES)):
        raise UnfitError(f"it has layers of type {' and '.join(others)}")
    if getattr(_LOADERS[loader][type(config)], "_is_stateful", False):
        raise UnfitError("it has recurrent layers")
    for setting, refused in _REFUSED_SETTINGS.items():
        if getattr(text, setting, None) == refused:
            raise UnfitError(f"it has {setting} = {refused}")
    return config, loader


def context_length(config: Any) -> int:
    text = config.get_text_config(decoder=True)
    return int(next((n for name in _CONTEXT_NAMES if (n := getattr(text, name, None) or 0) > 0), _UNSTATED_CONTEXT))


def _choose_loader(config: Any, model_type: str) -> Any:
    """transformers goes by the model type, so it would take a classifier or a custom class for the plain model."""
    classes = {loader: table[type(config)].__name__ for loader, table in _LOADERS.items() if type(config) in table}
    if not classes:
        raise UnfitError(f"the model type {model_type} is no causal language model")
    stated = (config.architectures or [f"{model_type}ForCausalLM"])[0]
    for loader, name in classes.items():
        if _letters(stated) in (_letters(name), _letters(f"{model_type}ForCausalLM")):
            return loader
    raise UnfitError(f"the language model of type {model_type} is {' or '.join(dict.fromkeys(classes.values()))}")


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
