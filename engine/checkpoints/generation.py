"""A model's own generation settings, read as transformers reads them, and its end-of-sequence tokens."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from spillgate.engine.api import SamplingParams, Source
from spillgate.engine.checkpoints import hub
from spillgate.engine.errors import RequestError, StartupError, suggestion
from spillgate.kernels.limits import MAX_LOGIT_BIASES, MAX_STOP_TOKENS

_SAME_NAMES = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
_FIELDS = {name: name for name in _SAME_NAMES} | {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
# Settings that change what transformers generates and that we lack, each with the value at which it does nothing.
_LACKING: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "min_length"), 0),
    **dict.fromkeys(("begin_suppress_tokens", "sequence_bias", "force_words_ids"), []),  # noqa: RUF024 (never changed)
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "top_h")),
    **dict.fromkeys(("dola_layers", "watermarking_config")),
    "token_healing": False,
}
_LISTS = "suppress_tokens", "bad_words_ids", "stop_strings"


@dataclass(frozen=True)
class GenerationDefaults:
    eos_token_ids: tuple[int, ...]
    sampling: dict[str, int | float]
    suppressed_token_ids: tuple[int, ...]
    stop_strings: tuple[str, ...]
    max_tokens_limit: int | None


def load_generation_defaults(
    folder: Path, tokenizer: Source, vocab_size: int, overrides: dict[str, Any], *, neutral: bool = False
) -> GenerationDefaults:
    """If `neutral`, only the end-of-sequence tokens are the model's own."""
    model = hub.read_json(folder / "config.json")
    known = [*_FIELDS, *_LISTS, *_LACKING, "do_sample", "eos_token_id"]
    if unknown := next((key for key in overrides if key not in known), None):
        raise StartupError(f"--override-generation-config has the unknown key {unknown!r}{suggestion(unknown, known)}")
    has_file = (path := folder / "generation_config.json").exists()
    stored = hub.read_json(path) if has_file else _from_model_config(model)
    given = ({} if neutral else stored) | overrides
    given = {name: value for name, value in given.items() if value is not None}
    # Left unsaid, it is false to transformers. But an API's clients expect sampling.
    if given.get("do_sample") is False and ("do_sample" in overrides or "temperature" not in overrides):
        given["temperature"] = 0
    try:
        sampling, suppressed = _sampling(given), _suppressed(given)
        stops = _listed(given, "stop_strings", str)
    except RequestError as error:
        where = f"{path if has_file else folder / 'config.json'} or --override-generation-config"
        raise StartupError(f"{where} is wrong: {error}; --generation-config vllm passes the file over") from error
    return GenerationDefaults(
        tuple(token for token in _eos(tokenizer, overrides, stored, model) if 0 <= token < vocab_size),
        sampling,
        tuple(token for token in suppressed if 0 <= token < vocab_size),
        tuple(stops),
        overrides.get("max_new_tokens"),
    )


def _from_model_config(model: dict[str, Any]) -> dict[str, Any]:
    """Older models keep their settings there. Older writers also spelled out the defaults, which say nothing."""
    spelled_out = {"do_sample": False, "top_k": 50}
    return {key: value for key, value in model.items() if key not in spelled_out or value != spelled_out[key]}


def _sampling(given: dict[str, Any]) -> dict[str, int | float]:
    for name, neutral in _LACKING.items():
        if given.get(name, neutral) != neutral:
            raise RequestError(name, f"{name} is not supported")
    for name in given.keys() & {*_FIELDS, "do_sample"}:
        kinds = (bool,) if name == "do_sample" else (int,) if name.endswith(("_k", "_tokens")) else (int, float)
        if type(given[name]) not in kinds or (name, given[name]) == ("max_new_tokens", 0):
            raise RequestError(name, f"{name} cannot be {given[name]!r}")
    sampling = {field: given[name] for name, field in _FIELDS.items() if name in given}
    replace(SamplingParams(max_tokens=2**62), **sampling).check()
    return sampling


def _suppressed(given: dict[str, Any]) -> list[int]:
    words = _listed(given, "bad_words_ids", list)
    if any(len(word) != 1 or not isinstance(word[0], int) for word in words):
        raise RequestError("bad_words_ids", "bad_words_ids is supported only for words of one token")
    tokens = sorted({*_listed(given, "suppress_tokens", int), *(token for (token,) in words)})
    if len(tokens) > MAX_LOGIT_BIASES:
        raise RequestError("suppress_tokens", f"at most {MAX_LOGIT_BIASES} tokens can be suppressed")
    return tokens


def _listed(given: dict[str, Any], name: str, kind: type) -> list[Any]:
    items = value if isinstance(value := given.get(name, []), list) else [value]
    if not all(isinstance(item, kind) for item in items):
        raise RequestError(name, f"{name} cannot be {value!r}")
    return items


def _eos(tokenizer: Source, overrides: dict[str, Any], stored: dict[str, Any], model: dict[str, Any]) -> list[int]:
    sources = overrides, stored, model, model.get("text_config") or {}
    eos: Any = next((source["eos_token_id"] for source in sources if source.get("eos_token_id") is not None), [])
    eos = eos if isinstance(eos, list) else [eos]
    if "eos_token_id" not in overrides:
        eos = eos + [token for token in _tokenizers_eos(tokenizer) if token not in eos]
    if len(eos) > MAX_STOP_TOKENS or not all(isinstance(token, int) for token in eos):
        raise StartupError(f"eos_token_id must be a token id, or a list of at most {MAX_STOP_TOKENS}, not {eos}")
    return list(eos)


def _tokenizers_eos(tokenizer: Source) -> list[int]:
    """Many fine-tunes of base models name the token that ends a turn only there."""
    folder = hub.fetch(tokenizer, hub.TOKENIZER_SETTINGS)
    settings = hub.read_tokenizer_settings(folder)
    eos, added = settings.get("eos_token"), settings.get("added_tokens_decoder") or {}
    text = eos.get("content") if isinstance(eos, dict) else eos
    if (found := [int(token) for token, each in added.items() if each.get("content") == text]) or not text:
        return found
    path = hub.fetch(tokenizer, ["tokenizer.json"]) / "tokenizer.json"  # large, so read last
    tokens = hub.read_json(path).get("added_tokens", []) if path.exists() else []
    return [each["id"] for each in tokens if each["content"] == text]
