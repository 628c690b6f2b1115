"""The engine's settings. Each field is also a command-line flag and a config-file key, with this help text."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from spillgate.engine.api import Source
from spillgate.engine.errors import StartupError
from spillgate.engine.parallel_layout import ParallelLayout

if TYPE_CHECKING:
    from spillgate.engine.pooling.recipe import Recipe

T = TypeVar("T")

WEIGHT_BITS = {"int8": 8, "int4": 4}
# vLLM's names for published schemes, and the `quant_method` of their checkpoints.
PUBLISHED_SCHEMES = {
    **dict.fromkeys(["awq", "awq_marlin", "auto_awq"], ("awq",)),
    **dict.fromkeys(["gptq", "gptq_marlin", "auto_gptq"], ("gptq",)),
    "moe_wna16": ("awq", "gptq"),
    "gpt_oss_mxfp4": ("mxfp4",),
    **dict.fromkeys(["modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"], ("modelopt",)),
    **{name: (name,) for name in ("fp8", "fbgemm_fp8", "mxfp4", "mxfp8", "compressed-tensors", "modelopt", "gguf")},
}

_IMAGES_PER_PROMPT = 100
ADAPTER_NAME = r"[^\x00-\x1f,]{1,256}"  # a metric lists them between commas
# These name a machine's own folders or hold secrets, so machines compare only whether they are set.
_LOCAL = (
    "model",
    "tokenizer",
    "download_dir",
    "weight_cache_socket_dir",
    "kv_disk_dir",
    "kv_store_url",
    "expert_disk_dir",
)
_LOCAL_JSON = "kv_transfer_config", "watermark_config"


def setting(
    default: T,
    description: str,
    *,
    unit: Literal["tokens", "bytes"] | None = None,
    secret: bool = False,
    section: str | None = None,
) -> T:
    """A config field. With a unit, its flag also takes forms such as 8k or 4GiB. A secret is never shown.

    A section of --help begins at the field that names it.
    """
    return field(default=default, repr=not secret, metadata={"help": description, "unit": unit, "section": section})


def _read_module(given: str) -> tuple[str, str]:
    """vLLM takes either form."""
    with suppress(ValueError, KeyError, TypeError):
        name, path = itemgetter("name", "path")(json.loads(given)) if given.startswith("{") else given.split("=", 1)
        if re.fullmatch(ADAPTER_NAME, name) and re.fullmatch(r"[^\x00]+", path):
            return name, path
    raise StartupError(f'--lora-modules takes NAME=PATH, or JSON with a "name" and a "path", not {given}')


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """A setting left at None is derived from the model and the machine."""

    model: str = field(metadata={"help": "a Hugging Face model id, a folder, a GGUF file, or id:Q4_K_M"})
    revision: str | None = setting(None, "the model's branch, tag or commit", section="Model")
    tokenizer: str | None = setting(None, "a Hugging Face id or a folder to take the tokenizer from")
    tokenizer_revision: str | None = setting(None, "the tokenizer's, if it is not the model's")
    hf_token: str | None = setting(None, "for private and gated models (default: $HF_TOKEN)", secret=True)
    hf_overrides: dict[str, Any] | None = setting(None, "JSON laid over config.json")
    download_dir: str | None = setting(None, "where downloads go (default: the Hugging Face cache)")
    trust_remote_code: bool = setting(False, "let the model's own code define its tokenizer")
    load_format: Literal["auto", "safetensors", "gguf", "ipc_cache", "dummy"] = setting(
        "auto", "ipc_cache maps the weights that `spillgate preload` holds; dummy uses random weights"
    )
    weight_cache_socket_dir: str | None = setting(
        None, "where `spillgate preload` listens (default: a folder of this user's in the temporary one)"
    )
    model_impl: Literal["auto", "native", "transformers"] = setting(
        "auto", "whose layers run the model; auto takes ours if they cover it, and else those of transformers"
    )
    runner: Literal["auto", "generate", "pooling"] = setting(
        "auto", "whether the model generates, or embeds and reranks; auto reads that from its folder"
    )
    pooler_config: dict[str, Any] | None = setting(
        None, 'JSON laid over an embedder\'s own recipe: "pooling_type", "use_activation" and "dimensions"'
    )
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = setting(
        "auto", "the type of weights and KV; auto keeps both in 16 bits"
    )
    quantization: str | None = setting(
        None, "int8, fp8 or int4 quantizes the weights at load; a checkpoint that was published so needs no flag"
    )
    cpu_offload_gb: float | None = setting(
        None,
        "GiB of each rank's experts to keep off the device, in host memory or on disk (default: what does not fit)",
    )
    expert_disk_dir: str | None = setting(
        None, "a folder for experts that do not fit in memory; later starts reuse it (default: ~/.cache/spillgate)"
    )
    generation_config: Literal["auto", "vllm"] = setting(
        "auto", "auto takes sampling defaults from generation_config.json; vllm uses neutral ones"
    )
    override_generation_config: dict[str, Any] | None = setting(None, "JSON laid over generation_config.json")
    seed: int | None = setting(None, "seeds dummy weights, and requests that bring no seed (default: a random one)")

    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", "where the model runs; auto takes a GPU if there is one", section="Execution"
    )
    attention_backend: Literal["auto", "flashinfer", "triton", "reference"] = setting(
        "auto", "the kernels; auto takes the fastest that pass their start-up check, and reference is slow"
    )
    enforce_eager: bool = setting(False, "launch kernels one by one instead of replaying recorded steps")

    max_model_len: int | None = setting(
        None, "the longest prompt plus reply (default, auto or -1: the model's, lowered to what fits)", unit="tokens"
    )
    max_num_seqs: int | None = setting(None, "how many choices run at once")
    max_num_batched_tokens: int | None = setting(None, "the token budget of one step", unit="tokens")
    target_itl_ms: float | None = setting(
        None, "the time between tokens that prompts may stretch a step to (default: 100, more if streams are slow)"
    )

    tensor_parallel_size: int = setting(
        1, "the ranks to cut each layer between; with GPUs, one on each", section="Parallelism"
    )
    pipeline_parallel_size: int = setting(1, "the stages to cut the layers into, each with its own ranks")
    data_parallel_size: int = setting(1, "the engines behind the port, each with its own ranks, requests and KV")
    # These two are no flags. A server sets them for each of its data-parallel engines.
    engine_number: int | None = None
    meeting_folder: str | None = None  # of engines that share experts, unless torchrun started them
    enable_expert_parallel: bool = setting(False, "give each rank whole experts, instead of a slice of every one")
    decode_context_parallel_size: int = setting(1, "how many of the tensor-parallel ranks divide a request's KV")
    prefill_context_parallel_size: int = setting(1, "the groups of tensor-parallel ranks that divide a prompt's rows")

    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3", "mxfp8", "k8v4", "nvfp4"] = setting(
        "auto",
        "how KV is stored: as --dtype, in 8 bits, with 8-bit keys and 4-bit values, or in 4 bits",
        section="KV cache",
    )
    block_size: int = setting(16, "tokens in a KV page: a power of two")
    enable_prefix_caching: bool = setting(True, "reuse the KV of prompts that begin alike")
    swa_bounded_replay: bool = setting(
        False, "keep no sliding-window KV for idle prefixes, and rebuild it from the last window; approximate"
    )
    kv_sharing_fast_prefill: bool = setting(
        True, "run only a prompt's tail through DeepSeek-V4.1's second half, which changes no logit"
    )
    gpu_memory_utilization: float | None = setting(
        None,
        "the share of the GPU's memory to use, besides CUDA's own context (default: 0.92); on a CPU, the share of "
        "the memory left after loading that KV may fill (default: 0.5)",
    )
    kv_cache_memory_bytes: int | None = setting(None, "the KV pool's size, instead of a share of memory", unit="bytes")
    num_gpu_blocks_override: int | None = setting(None, "the KV pool's size in pages, on any device")
    kv_offloading_size: float | None = setting(
        None,
        "GiB of host memory for KV pages that leave the device; 0 is off (default: off on a CPU; with a GPU, a "
        "third of its share of the host's memory, up to 64)",
    )
    kv_disk_dir: str | None = setting(None, "a folder for KV pages that leave the host; they survive a restart")
    kv_disk_size: float | None = setting(None, "GiB that the pages in --kv-disk-dir may fill")
    kv_store_url: str | None = setting(
        None, "valkey://, redis:// or mooncake://HOST:PORT: a store of KV pages that replicas share", secret=True
    )
    kv_transfer_config: dict[str, Any] | None = setting(
        None, 'JSON, to split prefill and decode: a "secret_file", the "kv_port" to serve on and "peers" to pull from'
    )

    sparse_attention_tokens: int | None = setting(
        None, "attend to only this many tokens of a longer context; approximate", unit="tokens"
    )
    hisparse_config: dict[str, Any] | None = setting(
        None, 'JSON: with sparse attention, keep only "device_buffer_size" rows of a running request on the device'
    )

    engram_config: dict[str, Any] | None = setting(
        None, 'JSON: with "cpu_offload", keep all of Engram\'s tables in host memory, not only the rows in use'
    )

    speculative_config: dict[str, Any] | None = setting(
        None,
        'JSON: a "method" (ngram, draft_model, eagle3, mtp, dflash, dspark or none), its "model", and a fixed '
        '"num_speculative_tokens" (default: adaptive)',
        section="Sampling",
    )
    watermark_config: dict[str, Any] | None = setting(
        None, 'JSON: a "key_file" or a "key" to watermark sampled text with, and options', secret=True
    )

    enable_lora: bool = setting(False, "let requests have LoRA adapters; --lora-modules implies it", section="Adapters")
    lora_modules: tuple[str, ...] = setting((), "NAME=PATH for each adapter: a folder or a Hugging Face id")
    max_loras: int | None = setting(None, "the most adapters on the device (default: all that fit in the KV pool)")
    max_lora_rank: int = setting(512, "the highest rank that is accepted; each adapter takes room for its own")

    language_model_only: bool = setting(False, "take no images, and load no vision tower", section="Images")
    limit_mm_per_prompt: dict[str, Any] | None = setting(
        None, f'JSON: how many of "image" a request may hold (default: {_IMAGES_PER_PROMPT})'
    )
    mm_processor_kwargs: dict[str, Any] | None = setting(None, "JSON options for the model's image processor")

    def __post_init__(self) -> None:
        sizes = "max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes", "num_gpu_blocks_override"
        for name in *sizes, "sparse_attention_tokens", "max_loras":
            self._require(name, getattr(self, name) is None or getattr(self, name) > 0, "positive")
        length, share = self.max_model_len, self.gpu_memory_utilization
        self._require("max_model_len", length is None or length == -1 or length > 0, "positive, or -1")
        self._require("gpu_memory_utilization", share is None or 0 < share <= 1, "above 0 and at most 1")
        self._require("block_size", self.block_size > 0 and self.block_size.bit_count() == 1, "a power of two")
        self._require("target_itl_ms", self.target_itl_ms is None or 0 < self.target_itl_ms < 2**30, "positive")
        host, disk = self.kv_offloading_size, self.kv_disk_size
        self._require("kv_offloading_size", host is None or 0 <= host < 2**30, "0 or more, in GiB")
        self._require("cpu_offload_gb", 0 <= (self.cpu_offload_gb or 0) < 2**30, "0 or more, in GiB")
        self._require("kv_disk_size", disk is None or 0 < disk < 2**30, "positive, in GiB")
        if bool(self.kv_disk_dir) != bool(disk):
            raise StartupError("--kv-disk-dir and --kv-disk-size need each other")
        if self.has_tiers_below_host and (host == 0 or not self.enable_prefix_caching):
            flag = "--kv-disk-dir" if disk else "--kv-store-url" if self.kv_store_url else "--kv-transfer-config"
            raise StartupError(f"{flag} needs prefix caching, and a --kv-offloading-size above 0")
        self._require("max_lora_rank", 0 < self.max_lora_rank <= 4096, "between 1 and 4096")
        if len(self.adapter_paths) < len(self.lora_modules):
            raise StartupError("--lora-modules gives one name to two adapters")
        self.layout.check()
        images = self.images_per_prompt
        self._require("limit_mm_per_prompt", type(images) is int and images >= 0, 'like {"image": 4}')
        known = self.quantization in (None, "none", "None", *WEIGHT_BITS, *PUBLISHED_SCHEMES)
        self._require("quantization", known, "int8, fp8, int4, or vLLM's name for the scheme that the checkpoint has")
        if self.hf_token is not None and not re.fullmatch(r"[!-~]*", self.hf_token.strip()):  # a client would quote it
            raise StartupError("--hf-token must be one word of ASCII")

    @property
    def source(self) -> Source:
        from spillgate.engine.checkpoints.hub import base_of

        return base_of(self.named_source)

    @property
    def named_source(self) -> Source:
        """It may be an adapter, and then `source` is that one's base."""
        token = (self.hf_token or "").strip() or None
        return Source(self.model, self.revision, self.download_dir, token=token, overrides=self.hf_overrides)

    @property
    def tokenizer_source(self) -> Source:
        from spillgate.engine.checkpoints.hub import base_of

        name, own = self.tokenizer or self.model, replace(self.named_source, overrides=None)
        if name == self.model and self.tokenizer_revision in (None, self.revision):
            return base_of(own, ["tokenizer.json", "tokenizer.model"])
        return replace(own, name=name, revision=self.tokenizer_revision, has_weights=False)

    def read_recipe(self) -> "Recipe | None":
        """How the model pools, unless it generates."""
        from spillgate.engine.pooling.recipe import read_recipe  # which imports the hub's library

        recipe = read_recipe(self.source, self.runner, self.pooler_config)
        if self.pooler_config and not recipe:
            raise StartupError(f"--pooler-config needs --runner pooling, as {self.model} generates")
        if recipe and (self.speculative_config or {"method": "none"}).get("method") != "none":
            raise StartupError(f"--speculative-config is for generation, and {self.model} pools")
        if recipe and self.model_impl == "transformers":
            raise StartupError(f"--model-impl transformers is for generation, and {self.model} pools")
        return recipe

    @property
    def adapter_paths(self) -> dict[str, str]:
        """By name."""
        return dict(map(_read_module, self.lora_modules))

    @property
    def images_per_prompt(self) -> int:
        limit: Any = (self.limit_mm_per_prompt or {}).get("image", _IMAGES_PER_PROMPT)
        limit = limit.get("count", _IMAGES_PER_PROMPT) if isinstance(limit, dict) else limit  # vLLM's longer form
        return 0 if self.language_model_only else limit

    @property
    def has_tiers_below_host(self) -> bool:
        """Their pages pass through the host pool."""
        return bool(self.kv_disk_dir or self.kv_store_url) or self.kv_transfer_config is not None

    @property
    def page_size(self) -> int:
        """In tokens. Ranks that divide a context hold `block_size` of them each."""
        return self.block_size * self.decode_context_parallel_size

    @property
    def layout(self) -> ParallelLayout:
        return ParallelLayout(
            data=self.data_parallel_size,
            pipeline=self.pipeline_parallel_size,
            prefill_context=self.prefill_context_parallel_size,
            tensor=self.tensor_parallel_size,
            decode_context=self.decode_context_parallel_size,
            expert_parallel=self.enable_expert_parallel,
        )

    @property
    def torchrun_rank(self) -> int | None:
        """This process's, if torchrun started the engine's ranks."""
        started = self.layout.size > 1 and "TORCHELASTIC_RUN_ID" in os.environ
        return int(os.environ["RANK"]) if started else None

    @property
    def local_engines(self) -> range:
        """The data-parallel engines that this process leads, or starts the leaders of."""
        if self.torchrun_rank is None:
            return range(self.data_parallel_size)
        return range(first := self.torchrun_rank // self.layout.engine_size, first + 1)

    @property
    def engines_here(self) -> int:
        """The data-parallel engines that share this machine."""
        ranks = self.layout.size if self.torchrun_rank is None else int(os.environ["LOCAL_WORLD_SIZE"])
        return -(-ranks // self.layout.engine_size)

    def for_engine(self, number: int) -> Self:
        """What a machine has only once is divided between its engines."""
        from spillgate.engine.offload.peer.config import DEFAULT_PORT

        neighbours, disk, transfer = self.engines_here, self.kv_disk_dir, self.kv_transfer_config
        if transfer is not None and type(port := transfer.get("kv_port", DEFAULT_PORT)) is int and port:
            transfer = transfer | {"kv_port": port + number}
        return replace(
            self,
            engine_number=number,
            kv_offloading_size=self.kv_offloading_size and self.kv_offloading_size / neighbours,
            kv_disk_size=self.kv_disk_size and self.kv_disk_size / neighbours,
            kv_disk_dir=str(Path(disk, f"engine-{number}")) if disk and number else disk,  # the first keeps older pages
            kv_transfer_config=transfer,
        )

    def shared_settings(self) -> dict[str, object]:
        """What all machines must have in common, by flag."""
        settings = {each.name: getattr(self, each.name) for each in fields(EngineConfig) if each.metadata}
        settings |= {name: settings[name] is not None and "set" for name in (*_LOCAL, *_LOCAL_JSON)}
        del settings["hf_token"]  # only a machine that lacks the files needs it
        plain = json.loads(json.dumps(settings, default=str))  # as they arrive from another process
        return {f"--{name.replace('_', '-')}": value for name, value in plain.items()}

    def _require(self, name: str, holds: bool, what: str) -> None:
        if not holds:
            raise StartupError(f"--{name.replace('_', '-')} must be {what}, not {getattr(self, name)}")
