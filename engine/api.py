"""What goes into the engine and what comes out. Plain dataclasses, so they cross a process boundary as they are."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

from spillgate.engine.errors import RequestError
from spillgate.kernels.limits import MAX_LOGIT_BIASES, MAX_LOGPROBS, MAX_STOP_TOKENS

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

FinishReason = Literal["stop", "length", "error"]

NOTHING_TO_PICK = "no token could be picked: the logits held a NaN, or every token was ruled out"  # an Output's error
MAX_MASKED_TOP_K = 4096  # a sampling mask lists about top_k ids for every token
_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow, and would pick the same token


@dataclass(frozen=True)
class Source:
    """Where a model's files, or only a tokenizer's, come from."""

    name: str  # a Hugging Face id or a folder
    revision: str | None = None
    download_dir: str | None = None
    has_weights: bool = True
    token: str | None = field(default=None, repr=False)  # for the hub; None is the environment's, or the login's
    overrides: dict[str, Any] | None = field(default=None, hash=False)  # of config.json


@dataclass(frozen=True, kw_only=True, slots=True)
class SamplingParams:
    """How to pick tokens and when to stop. The defaults are neutral; a model's own are in `EngineInfo`."""

    max_tokens: int = 16  # 0 scores the prompt and generates nothing
    min_tokens: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 and -1 are off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    allowed_token_ids: tuple[int, ...] | None = None  # no other token is generated, not even one that stops
    bad_words_ids: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the reply never completes
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    seed: int | None = None
    logprobs: int | None = None  # how many alternatives to report beside each generated token
    prompt_logprobs: int | None = None  # the same for the prompt
    return_sampling_mask: bool = False  # report the ids that each generated token was drawn from
    watermarking: bool = True  # if the engine has a watermark

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def has_bans(self) -> bool:
        return self.allowed_token_ids is not None or bool(self.bad_words_ids)

    def check(self) -> None:
        """Raise RequestError if a value is out of range."""
        ranges = {
            "max_tokens": (0, math.inf),
            "min_tokens": (0, self.max_tokens),
            "temperature": (0, 2),
            "top_k": (-1, math.inf),
            "top_p": (0, 1),
            "min_p": (0, 1),
            "presence_penalty": (-2, 2),
            "frequency_penalty": (-2, 2),
            "repetition_penalty": (1e-6, 1e6),
            "seed": (-(2**63), 2**63 - 1),
            "logprobs": (0, MAX_LOGPROBS),
            "prompt_logprobs": (0, MAX_LOGPROBS),
        }
        for param, (low, high) in ranges.items():
            if (value := getattr(self, param)) is not None:
                _check_range(param, value, low, high)
        for bias in self.logit_bias.values():
            _check_range("logit_bias", bias, -100, 100)
        for param, limit in ("logit_bias", MAX_LOGIT_BIASES), ("stop_token_ids", MAX_STOP_TOKENS):
            if len(getattr(self, param)) > limit:
                raise RequestError(param, f"{param} may hold at most {limit} tokens")
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise RequestError("allowed_token_ids", "allowed_token_ids must hold at least one token")
        if not all(self.bad_words_ids):
            raise RequestError("bad_words", "bad_words holds a word with no tokens")
        if self.return_sampling_mask and not (self.is_greedy or 0 < self.top_k <= MAX_MASKED_TOP_K):
            raise RequestError("top_k", f"return_sampling_mask needs a top_k between 1 and {MAX_MASKED_TOP_K}")


@dataclass(frozen=True, kw_only=True, slots=True)
class RemoteHold:
    """A prompt's pages, which another server keeps for this one."""

    host: str
    port: int
    name: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Image:
    data: bytes = field(repr=False)  # its file
    start: int  # from here to `stop`, the prompt's placeholder tokens are its own
    stop: int
    columns: int = 0  # of those, if the model lays them out as a grid


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter. It stands for what its folder holds when it is first used."""

    name: str  # only for messages and metrics
    path: str
    version: str = ""  # with another, the folder is read anew


@dataclass(frozen=True, kw_only=True, slots=True)
class Request:
    id: str  # unique among unfinished requests
    prompt: list[int]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    n: int = 1  # how many choices to sample; they share the prompt's pages
    priority: int = 0  # lower runs first
    cache_salt: str | None = None  # only requests with the same salt share cached pages
    hold: str | None = None  # keep the prompt's pages for a peer, under this name; requests may share one
    pull: RemoteHold | None = None
    second_segment: int | None = None  # where the second text of a pair begins, for a model that has token types
    images: tuple[Image, ...] = ()  # in their order in the prompt
    adapter: Adapter | None = None


class Constraint(Protocol):
    """Limits which tokens may come next, as a grammar does. If a method raises, its request fails."""

    def fill_mask(self, bits: "NDArray[np.int32]") -> None:
        """Set bit t % 32 of word t // 32 if token t is allowed now, and clear it if not."""

    def accept(self, token: int) -> bool:
        """Move past `token`, or return False and stay."""

    def rollback(self, tokens: int) -> None: ...

    def copy(self) -> Self: ...


@dataclass(kw_only=True, slots=True)
class DraftStats:
    """Speculation's totals, for one choice or for the engine."""

    drafts: int = 0  # steps that verified at least one drafted token
    draft_tokens: int = 0
    accepted_tokens: int = 0
    accepted_per_position: list[int] = field(default_factory=list)  # as long as the longest draft allowed

    def count(self, drafted: int, accepted: int) -> None:
        self.drafts += 1
        self.draft_tokens += drafted
        self.accepted_tokens += accepted
        for position in range(accepted):
            self.accepted_per_position[position] += 1


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """One token's score, taken before penalties, bias, temperature and filters. May be -inf."""

    logprob: float
    rank: int  # 1 is the likeliest token
    top_ids: list[int]  # likeliest first
    top_logprobs: list[float]


@dataclass(frozen=True, kw_only=True, slots=True)
class Prefill:
    """How a choice's prompt was processed."""

    scheduled_at: float  # time.monotonic() when it left the queue
    cached_tokens: int
    cached_by_tier: dict[str, int] = field(default_factory=dict)  # tiers that supplied nothing may be absent
    logprobs: list[TokenLogprobs] | None = None  # for prompt[1:]; only choice 0 carries them


@dataclass(slots=True)  # one is made for every token; frozen and by keyword, that takes several times as long
class Output:
    """What one step added to one choice of a request."""

    request_id: str
    index: int
    token_ids: list[int]  # a stop token is included
    logprobs: list[TokenLogprobs] | None = None
    sampling_masks: list[list[int]] | None = None  # for each token, the ids that the filters left, in order
    prefill: Prefill | None = None  # on a choice's first output, unless that is an error
    finish_reason: FinishReason | None = None
    error: str | None = None
    by_constraint: bool = False  # whether the error is what the request's own constraint raised
    speculation: DraftStats | None = None  # on a choice's last output, if anything was drafted for it
    pooled: bytes = b""  # a pooling model's vector or score, in float32, before any normalization or sigmoid


@dataclass(kw_only=True, slots=True)
class TierStats:
    """Gauges, then totals. Reads and writes are copies between this tier and the one above it."""

    is_remote: bool = False  # then its size, use and evictions are not ours to know
    up: bool = True
    capacity_bytes: int = 0  # 0 once a tier has turned itself off
    used_bytes: int = 0  # idle cached pages included
    hit_tokens: int = 0
    miss_tokens: int = 0  # wanted, absent from the tiers above, and not supplied by this one
    evictions: int = 0  # pages
    checksum_failures: int = 0  # pages
    reads: int = 0
    read_bytes: int = 0
    read_seconds: float = 0.0
    written_bytes: int = 0
    write_seconds: float = 0.0
    skipped_reads: int = 0  # computing the pages again looked quicker
    late_reads: int = 0  # given up on
    reset: Literal["done", "running", "failed"] = "done"  # the last that was asked for


@dataclass(frozen=True, kw_only=True, slots=True)
class HiSparseStats:
    """Where decoding found the rows that it selected. A row counts once for all the layers that share its selection."""

    resident_hits: int = 0
    cache_hits: int = 0  # in a hot buffer
    cache_misses: int = 0
    host_to_device_bytes: int = 0
    host_usage: float = 0.0  # 0 to 1; idle cached pages count as free
    pending_page_transfers: int = 0


@dataclass(kw_only=True, slots=True)
class ExpertStats:
    """Of offloaded experts: gauges, then totals. A use is one expert's in one step, however many rows it takes."""

    experts: int = 0
    slots: int = 0
    slot_bytes: int = 0
    on_device: int = 0
    on_host: int = 0
    hits: int = 0  # uses that needed no load
    guessed: int = 0  # uses whose load began a layer ahead
    misses: int = 0
    loads: int = 0  # into slots, wrong guesses included
    reads: int = 0  # from the disk, like all that follow
    read_bytes: int = 0
    load_seconds: float = 0.0  # from asking for a miss until it has been checked, summed over misses
    wait_seconds: float = 0.0  # of steps
    damaged: int = 0


@dataclass(kw_only=True, slots=True)
class TransferStats:
    """Split prefill and decode: two gauges, then totals."""

    holds: int = 0  # kept here for peers
    pulls: int = 0  # kept by peers for this engine, until they have been told to let go
    expired_holds: int = 0
    failed_pulls: int = 0
    failed_notices: int = 0  # renewals and releases that did not reach their peer


@dataclass(kw_only=True, slots=True)
class ResidencyStats:
    """Of a model that shares the device with others: gauges, then totals."""

    is_whole: bool = True  # whether it could step without loading anything
    budget_bytes: int = 0  # that all share
    held_bytes: int = 0
    kv_bytes: int = 0  # of those
    hits: int = 0  # requests that found it whole
    misses: int = 0
    evictions: int = 0
    loads: int = 0
    loaded_bytes: int = 0
    load_seconds: float = 0.0


@dataclass(kw_only=True, slots=True)
class AdapterStats:
    """Gauges, then totals."""

    running: list[str] = field(default_factory=list)  # the names of those that sequences hold
    waiting: list[str] = field(default_factory=list)  # and of those that requests only wait for
    resident: int = 0  # on the device, idle ones included
    resident_bytes: int = 0
    lookups: int = 0  # requests
    hits: int = 0  # those whose adapter was on the device when they came
    loads: dict[str, int] = field(default_factory=dict)  # by the tier that they came from, or "file"
    load_seconds: dict[str, float] = field(default_factory=dict)
    failures: int = 0


@dataclass(frozen=True, kw_only=True, slots=True)
class EngineStats:
    """Gauges, then totals since start-up."""

    running: int = 0
    waiting: int = 0
    is_sleeping: bool = False
    is_up: bool = True  # these two are set by the server, which replaces a data-parallel engine that dies
    restarts: int = 0
    kv_usage: float = 0.0  # 0 to 1; idle cached pages count as free
    prefix_query_tokens: int = 0
    prefix_hit_tokens: int = 0
    preemptions: int = 0
    resets: int = 0  # of the prefix cache, begun
    replayed_steps: int = 0
    eager_steps: int = 0
    step_tokens: int = 0
    step_sizes: dict[int, int] = field(default_factory=dict)  # steps, by their tokens rounded up to a power of two
    padding_tokens: int = 0
    peak_borrowed_bytes: int = 0
    tiers: dict[str, TierStats] = field(default_factory=dict)  # "device", then "host", "peer", "disk" and "store"
    speculation: DraftStats = field(default_factory=DraftStats)
    hisparse: HiSparseStats = field(default_factory=HiSparseStats)
    experts: ExpertStats = field(default_factory=ExpertStats)
    transfer: TransferStats = field(default_factory=TransferStats)
    adapters: AdapterStats = field(default_factory=AdapterStats)
    residency: ResidencyStats = field(default_factory=ResidencyStats)


@dataclass(frozen=True, kw_only=True, slots=True)
class EngineInfo:
    """What the engine settled on at start-up."""

    task: Literal["generate", "embed", "score"] = "generate"
    architecture: str
    model_impl: str = "native"
    device: str
    backend: str
    failed_backends: tuple[str, ...]  # those, and their fast paths, that were passed over as their check failed
    dtype: str
    quantization: str | None = None  # of the weights, in words
    kv_cache_dtype: str = "auto"
    weights: str = ""  # a hash of samples, which tells fine-tunes apart
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    num_blocks: int
    bytes_per_context: int = 0  # of windows and recurrent states, which come out of the same pool
    memory: dict[str, int]  # bytes, by what they hold
    graphs: int
    capture_seconds: float
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, int | float]  # the model's values for SamplingParams fields
    suppressed_token_ids: tuple[int, ...] = ()  # these two are the model's as well
    stop_strings: tuple[str, ...] = ()
    max_tokens_limit: int | None = None  # the operator's, on any reply
    speculation: str | None = None  # the method and draft length, in words
    selected_tokens: int | None = None  # that a token attends to, if attention is sparse
    hot_rows: int | None = None  # of a hot buffer, if running sequences may leave the device
    experts: str | None = None  # where they are, in words, if they are offloaded
    transfer_port: int | None = None  # where peers fetch pages, if they may
    no_images: str | None = "it reads only text"  # why not, unless it takes them
    takes_adapters: bool = False
    adapters: dict[str, Adapter] = field(default_factory=dict)  # by the names that requests know them by

    def check_takes_images(self, param: str = "images") -> None:
        if self.no_images:
            raise RequestError(param, f"This model takes no images: {self.no_images}.")

    def check(self, request: Request) -> None:
        """Raise RequestError unless the engine can run `request`."""
        sampling, length = request.sampling, len(request.prompt)
        if not length:
            raise RequestError("prompt", "prompt must hold at least one token")
        if self.task != "generate" and (sampling.max_tokens or request.n > 1 or sampling.prompt_logprobs is not None):
            raise RequestError("max_tokens", "this model only pools, so it takes max_tokens=0 and no logprobs or n")
        if length + max(sampling.max_tokens, 0) > self.max_model_len:
            raise RequestError(
                "prompt" if length >= self.max_model_len else "max_tokens",
                f"This model's maximum context length is {self.max_model_len} tokens, but the request needs "
                f"{length + sampling.max_tokens}: {length} in the prompt and {sampling.max_tokens} for the reply.",
            )
        _check_range("n", request.n, 1, math.inf)
        if (request.hold or request.pull) and self.transfer_port is None:
            raise RequestError("kv_transfer_params", "kv_transfer_params needs a server with --kv-transfer-config")
        if request.images:
            self.check_takes_images()
        if request.adapter and not self.takes_adapters:
            raise RequestError("model", "an adapter needs an engine with --enable-lora")
        sampling.check()
        self._check_ids("prompt", (min(request.prompt), max(request.prompt)))
        self._check_ids("logit_bias", sampling.logit_bias)
        self._check_ids("stop_token_ids", sampling.stop_token_ids)
        self._check_ids("allowed_token_ids", sampling.allowed_token_ids or ())
        self._check_ids("bad_words", (token for word in sampling.bad_words_ids for token in word))

    def _check_ids(self, param: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise RequestError(param, f"{param} holds token id {token}, outside 0 to {self.vocab_size - 1}")


def _check_range(param: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # also true of NaN
        allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise RequestError(param, f"{param} must be {allowed}, not {value}")
