"""Start-up for an encoder. It has weights and an arena, and no KV."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from spillgate.engine.api import EngineInfo
from spillgate.engine.config import EngineConfig
from spillgate.engine.devices.base import Device, OwnMemory, Sleepable, is_out_of_memory
from spillgate.engine.errors import StartupError, format_bytes
from spillgate.engine.pooling.encoder import Encoder
from spillgate.engine.pooling.encoder_spec import describe_encoder
from spillgate.engine.pooling.recipe import Recipe
from spillgate.engine.startup.adapters import wants_adapters
from spillgate.engine.startup.backends import choose_backend, summarize
from spillgate.engine.startup.loading import expects_quantized, fetch_description, load, with_modules
from spillgate.engine.startup.sizing import SHRINK_STEPS, wanted_context
from spillgate.kernels.checks import compare
from spillgate.kernels.checks.encoder import run_encoder_kernels
from spillgate.kernels.encoder import EncoderKernels
from spillgate.kernels.interface import Kernels
from spillgate.kernels.shapes import Shapes

logger = logging.getLogger(__name__)

# Settings of the KV cache and of decoding that promise something. Those that only tune it are passed over.
_CUT_A_MODEL = "tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size"
_NEED_KV = "kv_disk_dir", "kv_store_url", "kv_transfer_config", "hisparse_config", "sparse_attention_tokens"
_GPU_STEP_TOKENS = 16384
_CPU_STEP_VALUES = 2048 * 768  # tokens times width. Longer steps gain little, and an urgent request waits for one


class ResolvedEncoder:
    """All that is settled, or refused, before any weights are downloaded."""

    def __init__(self, config: EngineConfig, recipe: Recipe, device: Device) -> None:
        self.folder: Path = fetch_description(config)
        self.spec = spec = describe_encoder(self.folder, config.model)
        asked = {name: getattr(config, name) for name in _NEED_KV}
        asked |= {name: getattr(config, name) > 1 for name in _CUT_A_MODEL}
        asked["enable_expert_parallel"] = config.layout.in_lockstep
        if wants_adapters(config):
            raise StartupError(
                f"LoRA is for decoders, and {spec.architecture} is an encoder; merge the adapter into it"
            )
        if flag := next((name for name, value in asked.items() if value), None):
            raise StartupError(f"--{flag.replace('_', '-')} is for decoders, and {spec.architecture} is an encoder")
        self.context = wanted_context(config, spec.context_length, recipe.max_length)
        on_cpu = device.torch_device.type == "cpu"
        tokens = min(_CPU_STEP_VALUES // spec.hidden_size, 4096) if on_cpu else _GPU_STEP_TOKENS
        self.step_tokens = config.max_num_batched_tokens or tokens
        self.sequences = config.max_num_seqs or device.tuning.sequences
        # These weights are small, and a step reads them once for many rows: a CPU would gain little by rounding them.
        self.dtype: torch.dtype = spec.stored_dtype if config.dtype == "auto" else getattr(torch, config.dtype)
        if config.dtype == "auto" and not on_cpu and not (self.dtype == torch.bfloat16 and device.tuning.has_bfloat16):
            self.dtype = torch.float16
        self.build = partial(Encoder, spec, recipe)
        self.shapes = Shapes(
            dtype=self.dtype,
            inputs=spec.hidden_size,
            outputs=min(spec.intermediate_size, 1024),
            heads=spec.heads,
            kv_heads=spec.heads,
            head_size=spec.head_size,
            vocab_size=spec.vocab_size,
            page_size=config.block_size,
            weight_bits=(16, 8, 4) if expects_quantized(self.folder, config) else (16,),
            experts=0,
        )

    def arena_bytes(self, model: Encoder, kernels: Kernels) -> int:
        """A prompt is never cut, so one that is longer than a step is a step of its own."""
        return model.arena_bytes(kernels, max(self.step_tokens, self.context))


class EncoderParts(NamedTuple):
    info: EngineInfo
    forward: Callable[..., Tensor]  # takes an arena and requests
    arena: Tensor
    sleepables: list[Sleepable]


def start_encoder(config: EngineConfig, recipe: Recipe, device: Device) -> EncoderParts:
    resolved = ResolvedEncoder(config, recipe, device)
    spec, convert = resolved.spec, with_modules(config, recipe)
    if config.attention_backend == "auto" and device.torch_device.type == "cuda":
        config = replace(config, attention_backend="triton")  # FlashInfer adds only attention over pages
    kernels, failed = choose_backend(config, device, resolved.shapes, only_products=True)
    own = encoder_kernels(kernels)
    try:
        sizes = spec.heads, spec.head_size, kernels.activation_dtype(resolved.dtype), device.torch_device
        compare("encoder", run_encoder_kernels(own, *sizes), run_encoder_kernels(EncoderKernels(), *sizes))
    except Exception as error:  # a JIT compiler or a driver can raise anything
        cause = f"the {kernels.name} back end failed its check ({type(error).__name__}: {summarize(error)})"
        raise StartupError(f"{cause}; --attention-backend reference needs none of its kernels") from error
    try:
        loaded = load(resolved.build, resolved.folder, config, device, kernels, resolved.dtype, convert=convert)
        if (size := resolved.arena_bytes(loaded.model, kernels)) > device.available_memory():
            raise StartupError(f"there is no room for a step's {format_bytes(size)}; {SHRINK_STEPS}")
        arena = device.allocate(size)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise StartupError("the device ran out of memory at start-up") from error
    info = EngineInfo(
        task=recipe.task,
        architecture=spec.architecture,
        device=device.name,
        backend=kernels.name,
        failed_backends=failed,
        dtype=str(resolved.dtype).removeprefix("torch."),
        quantization=loaded.quantization,
        vocab_size=spec.vocab_size,
        max_model_len=resolved.context,
        max_num_seqs=resolved.sequences,
        max_num_batched_tokens=resolved.step_tokens,
        block_size=config.block_size,
        num_blocks=0,
        memory={"weights": loaded.nbytes, "arena": size},
        graphs=0,
        capture_seconds=0,
        eos_token_ids=(),
        sampling_defaults={},
    )
    return EncoderParts(info, partial(loaded.model, kernels, own), arena, [loaded.resident, OwnMemory(device, arena)])


def encoder_kernels(kernels: Kernels) -> EncoderKernels:
    """Those that go with a back end."""
    if kernels.name == "reference":
        return EncoderKernels()
    if kernels.name.startswith("cpu"):
        from spillgate.kernels.cpu.encoder import CpuEncoderKernels

        return CpuEncoderKernels(kernels)  # type: ignore[arg-type]
    from spillgate.kernels.cuda.encoder import TritonEncoderKernels

    return TritonEncoderKernels()
