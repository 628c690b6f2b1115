"""The rules for each size that the user left open."""

import logging

import torch

from spillgate.engine.config import EngineConfig
from spillgate.engine.devices.base import Device, Tuning
from spillgate.engine.errors import StartupError, format_bytes
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.scheduler.pacing import FixedPacer, TimedPacer
from spillgate.engine.scheduler.scheduler import Pacer, StepLimits

logger = logging.getLogger(__name__)

SHRINK_STEPS = "lower --max-num-seqs, --max-num-batched-tokens or --max-model-len"
GIB = 2**30
MOST_PAGES = 2**18  # a tiny model's pages are so small that their bookkeeping would outweigh them


def choose_dtype(config: EngineConfig, spec: ModelSpec, tuning: Tuning) -> torch.dtype:
    if config.dtype == "auto":
        return torch.float16 if spec.stored_dtype == torch.float16 or not tuning.has_bfloat16 else torch.bfloat16
    dtype: torch.dtype = getattr(torch, config.dtype)
    return dtype


def choose_limits(config: EngineConfig, tuning: Tuning, longest_draft: int) -> StepLimits:
    tokens = config.max_num_batched_tokens or max(tuning.step_tokens, config.max_num_seqs or 0)
    sequences = min(config.max_num_seqs or tuning.sequences, tokens)
    # Each sampled row costs a row of logits. Drafts pay only in small batches, so the largest need no room for them.
    samples = min(tokens, sequences * (1 + longest_draft), max(2 * sequences, 512))
    return StepLimits(sequences, tokens, samples)


def choose_pacer(config: EngineConfig, tuning: Tuning, limits: StepLimits) -> Pacer:
    if config.max_num_batched_tokens and not config.target_itl_ms:
        return FixedPacer(limits.tokens)
    target = config.target_itl_ms and config.target_itl_ms / 1000
    return TimedPacer(target, first_guess=min(limits.tokens, tuning.prefill_beside_streams))


def wanted_context(config: EngineConfig, longest: int, trained: int | None = None) -> int:
    """An embedder may have been trained on less than it has positions for."""
    if (asked := _asked_context(config)) and asked > longest:
        raise StartupError(f"--max-model-len {asked} is more than the model's {longest} tokens, set by its config.json")
    return asked or min(longest, trained or longest)


def host_bytes(config: EngineConfig, tuning: Tuning, available: int, page_bytes: int) -> int:
    """The host pool's size, in whole pages."""
    asked = config.kv_offloading_size
    if asked is None:
        available //= config.engines_here
        staging = min(GIB // 2, available // 8) if config.has_tiers_below_host else 0  # their pages pass through it
        staging = staging if config.kv_transfer_config is None else available // 4  # whole prompts wait for a peer
        ours = min(available, (tuning.host_memory or available) * config.layout.engine_size)
        wanted = max(staging, min(int(ours * tuning.host_tier_share), 64 * GIB))
    elif (wanted := int(asked * GIB)) > available:
        raise StartupError(f"--kv-offloading-size asks for {format_bytes(wanted)}, {_but_only(available)}")
    if wanted < page_bytes and (asked or config.has_tiers_below_host):
        raise StartupError(f"--kv-offloading-size must hold at least one KV page of {format_bytes(page_bytes)}")
    return min(wanted // page_bytes, MOST_PAGES) * page_bytes


def buffered_context(config: EngineConfig, device: Device, context: int, page_bytes: int) -> int:
    """Buffers grow with the context, so they are sized for no more of it than memory could hold."""
    return min(context, max(1, device.available_memory() // page_bytes) * config.page_size) if page_bytes else context


def share_out(
    config: EngineConfig, device: Device, page_bytes: int, host_bytes: int, allowed: int, available: int, set_aside: int
) -> int:
    """The KV pool's pages, once `set_aside` bytes and the host pool have been seen to."""
    if device.torch_device.type == "cpu":  # the host tier comes out of the same memory
        allowed -= allowed * host_bytes // max(available, 1)
        available -= host_bytes
    return count_pages(config, page_bytes, allowed=allowed - set_aside, available=available - set_aside)


def count_pages(config: EngineConfig, page_bytes: int, *, allowed: int, available: int) -> int:
    """The KV pool's size. It takes the bytes `allowed` by the memory share, unless a flag asks for other."""
    if config.num_gpu_blocks_override:
        pages, flag = config.num_gpu_blocks_override, "--num-gpu-blocks-override"
    elif config.kv_cache_memory_bytes:
        pages, flag = config.kv_cache_memory_bytes // page_bytes, "--kv-cache-memory-bytes"
    else:
        pages, flag = min(min(allowed, available) // page_bytes, MOST_PAGES), "--gpu-memory-utilization"
    if pages < 1 or available <= 0:
        raise StartupError(
            f"there is no room for one KV page of {format_bytes(page_bytes)}; raise {flag}, or {SHRINK_STEPS}"
        )
    if pages * page_bytes > available:
        raise StartupError(f"{flag} asks for {format_bytes(pages * page_bytes)} of KV, {_but_only(available)}")
    return pages


def longest_context(config: EngineConfig, wanted: int, pool_tokens: int) -> int:
    if wanted > pool_tokens and _asked_context(config):
        raise StartupError(
            f"--max-model-len {wanted} does not fit in a KV pool of {pool_tokens} tokens; lower it, or enlarge the "
            "pool with --gpu-memory-utilization or --kv-cache-memory-bytes"
        )
    return min(wanted, pool_tokens)


def fit_context(config: EngineConfig, wanted: int, pool_tokens: int) -> int:
    if (longest := longest_context(config, wanted, pool_tokens)) < wanted:
        message = "The context of %s is lowered from %d to %d tokens, which is all that the KV pool holds"
        logger.warning(message, config.model, wanted, longest)
    return longest


def _but_only(available: int) -> str:
    return f"but only {format_bytes(available)} is available"


def _asked_context(config: EngineConfig) -> int | None:
    return None if config.max_model_len == -1 else config.max_model_len
