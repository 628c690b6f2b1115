"""--speculative-config, checked."""

import logging
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any

from spillgate.engine.config import PUBLISHED_SCHEMES, WEIGHT_BITS
from spillgate.engine.errors import StartupError

logger = logging.getLogger(__name__)

MAX_DRAFT_LENGTH = 32
_METHODS = "none", "ngram", "draft_model", "eagle3", "mtp", "dflash", "dspark"
# vLLM's keys that decide only how it reaches the same output.
_IGNORED = "draft_sample_method", "draft_tensor_parallel_size", "max_model_len", "attention_backend"


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: str | None = None  # None is inferred from the drafter's config.json
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None  # None follows --quantization
    num_speculative_tokens: int | None = None
    enable_adaptive_verification: bool = False
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None

    @property
    def adaptive(self) -> bool:
        return self.enable_adaptive_verification or self.num_speculative_tokens is None

    @property
    def match_lengths(self) -> tuple[int, int]:
        low, high = self.prompt_lookup_min, self.prompt_lookup_max
        return low or high or 2, high or low or 16


def parse_speculative_config(given: dict[str, Any]) -> SpeculativeConfig:
    given = {key: value for key, value in given.items() if value is not None}
    for key in given.keys() & _IGNORED:
        logger.warning("--speculative-config: %s is ignored, as it has no meaning here", key)
        del given[key]
    kinds = {field.name: field.type for field in fields(SpeculativeConfig)}
    for key, value in given.items():
        if key not in kinds:
            nearest = get_close_matches(key, kinds, 1)
            raise _refusal(f"{key} is not supported" + (f"; did you mean {nearest[0]}?" if nearest else ""))
        kind: Any = kinds[key]
        if not isinstance(value, kind) or (kind is not bool and isinstance(value, bool)):
            raise _refusal(f"{key} cannot be {value!r}")
        if type(value) is int and not 1 <= value <= MAX_DRAFT_LENGTH:
            raise _refusal(f"{key} must be between 1 and {MAX_DRAFT_LENGTH}, not {value}")
    if given.get("model") == "ngram":  # vLLM's older spelling
        given["method"] = given.pop("model")
    if given.get("method", "").endswith("_mtp"):  # and its names for each family's
        given["method"] = "mtp"

    config = SpeculativeConfig(**given)
    if config.method not in _METHODS and not (config.method is None and config.model):
        raise _refusal(f"method must be one of {', '.join(_METHODS)}, not {config.method}")
    if config.method not in (None, "none", "ngram", "mtp") and not config.model:
        raise _refusal(f"the method {config.method} needs a model")
    if config.quantization not in (None, "none", *WEIGHT_BITS, *PUBLISHED_SCHEMES):
        raise _refusal(f"quantization must be {', '.join(WEIGHT_BITS)} or none, not {config.quantization}")
    if config.match_lengths[0] > config.match_lengths[1]:
        raise _refusal("prompt_lookup_min is above prompt_lookup_max")
    return config


def _refusal(cause: str) -> StartupError:
    return StartupError(f"--speculative-config: {cause}")
