"""A model's own sampling defaults and end-of-sequence tokens."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spillgate.engine.api import SamplingParams
from spillgate.engine.config import EngineConfig
from spillgate.engine.errors import RequestError, StartupError
from spillgate.engine.hub import read_json
from spillgate.kernels.limits import MAX_STOP_TOKENS

_SAME_NAMES = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
_FIELDS = {name: name for name in _SAME_NAMES} | {"max_new_tokens": "max_tokens"}


@dataclass(frozen=True)
class GenerationDefaults:
    eos_token_ids: tuple[int, ...]
    sampling: dict[str, int | float]


def load_generation_defaults(folder: Path, config: EngineConfig, vocab_size: int) -> GenerationDefaults:
    path = folder / "generation_config.json"
    stored, overrides = read_json(path) if path.exists() else {}, config.override_generation_config or {}
    settings = (stored if config.generation_config == "auto" else {}) | overrides
    sampling = {field: settings[name] for name, field in _FIELDS.items() if settings.get(name) is not None}
    try:
        for field, value in sampling.items():
            kind = int if field in ("top_k", "max_tokens") else int | float
            if not isinstance(value, kind):
                raise RequestError(field, f"{field} cannot be {value!r}")
        SamplingParams(**sampling).check()
    except RequestError as error:
        raise StartupError(f"{path} or --override-generation-config is wrong: {error}") from error

    model = read_json(folder / "config.json")
    sources = overrides, stored, model, model.get("text_config") or {}
    eos: Any = next((source["eos_token_id"] for source in sources if source.get("eos_token_id") is not None), [])
    eos = eos if isinstance(eos, list) else [eos]
    if "eos_token_id" not in overrides:
        eos = eos + [token for token in _tokenizers_eos(folder) if token not in eos]
    if len(eos) > MAX_STOP_TOKENS or not all(isinstance(token, int) for token in eos):
        raise StartupError(f"eos_token_id must be a token id, or a list of at most {MAX_STOP_TOKENS}, not {eos}")
    return GenerationDefaults(tuple(token for token in eos if 0 <= token < vocab_size), sampling)


def _tokenizers_eos(folder: Path) -> list[int]:
    """Some chat models, such as the smaller Qwen3.5, name the token that ends a turn only there."""
    path = folder / "tokenizer_config.json"
    settings = read_json(path) if path.exists() else {}
    eos, added = settings.get("eos_token"), settings.get("added_tokens_decoder") or {}
    text = eos.get("content") if isinstance(eos, dict) else eos
    return [int(token) for token, each in added.items() if text and each.get("content") == text]
