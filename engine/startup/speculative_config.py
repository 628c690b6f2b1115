"""--speculative-config, checked. It needs no torch, so a command line's other faults can be told with its own."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from spillgate.engine.config import PUBLISHED_SCHEMES, WEIGHT_BITS
from spillgate.engine.errors import StartupError
from spillgate.engine.json_flags import Range, read_json_flag

MAX_DRAFT_LENGTH = 32
_Length = Annotated[int, Range(1, MAX_DRAFT_LENGTH)]
# vLLM's keys that decide only how it reaches the same output.
IDLE_KEYS = frozenset(
    """attention_backend disable_by_batch_size disable_logprobs disable_padded_drafter_batch
    draft_decode_context_parallel_size draft_enable_eplb draft_lm_head_quantization draft_load_config
    draft_sample_method draft_temperature_scale draft_tensor_parallel_size dspark_draft_topk enforce_eager
    index_share_for_mtp_iteration kv_cache_dtype max_model_len moe_backend num_speculative_tokens_per_batch_size
    prefill_context_kv_only suffix_decoding_corpus_tokens suffix_decoding_max_cached_requests
    suffix_decoding_max_spec_factor suffix_decoding_max_tree_depth suffix_decoding_min_token_prob
    use_local_argmax_reduction xpress_topc""".split()  # noqa: SIM905
)


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    # None is inferred from the drafter's config.json.
    method: Literal["none", "ngram", "draft_model", "eagle3", "mtp", "dflash", "dspark"] | None = None
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None  # None follows --quantization
    num_speculative_tokens: _Length | None = None
    mtp_layers: _Length | None = None
    enable_adaptive_verification: bool = False
    prompt_lookup_min: _Length | None = None
    prompt_lookup_max: _Length | None = None
    rejection_sample_method: Literal["standard", "block"] = "standard"  # vLLM's exact ones; ours is exact too

    @property
    def adaptive(self) -> bool:
        return self.enable_adaptive_verification or self.num_speculative_tokens is None

    @property
    def match_lengths(self) -> tuple[int, int]:
        low, high = self.prompt_lookup_min, self.prompt_lookup_max
        return low or high or 2, high or low or 16


def parse_speculative_config(given: dict[str, Any]) -> SpeculativeConfig:
    given = {key: value for key, value in given.items() if value is not None and key not in IDLE_KEYS}
    if given.get("model") in ("ngram", "[ngram]", "mtp"):  # vLLM's older spellings
        given["method"] = given.pop("model").strip("[]")
    if given.get("method") in ("ngram_gpu", "suffix"):  # other ways to draft from text that has been seen
        given["method"] = "ngram"
    if str(given.get("method")).endswith("_mtp"):  # and its names for each family's
        given["method"] = "mtp"

    config = read_json_flag("--speculative-config", SpeculativeConfig, given)
    if not (config.method or config.model):
        raise _refusal("name a method or a model")
    if config.method not in (None, "none", "ngram", "mtp", "dspark") and not config.model:
        raise _refusal(f"the method {config.method} needs a model")
    if config.quantization not in (None, "none", *WEIGHT_BITS, *PUBLISHED_SCHEMES):
        raise _refusal(f"quantization must be {', '.join(WEIGHT_BITS)} or none, not {config.quantization}")
    if config.match_lengths[0] > config.match_lengths[1]:
        raise _refusal("prompt_lookup_min is above prompt_lookup_max")
    return config


def _refusal(cause: str) -> StartupError:
    return StartupError(f"--speculative-config: {cause}")
