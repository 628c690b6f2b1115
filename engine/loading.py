"""Loads a model, or a drafter, into one block of device memory."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import torch

from spillgate.engine import hub, sizing
from spillgate.engine.arena import Arena, measure
from spillgate.engine.config import PUBLISHED_SCHEMES, WEIGHT_BITS, EngineConfig
from spillgate.engine.devices.base import Device
from spillgate.engine.errors import StartupError
from spillgate.engine.kv.identity import Sources
from spillgate.engine.models.checkpoint import open_checkpoint
from spillgate.engine.models.weights import UnlikeLayersError, Weights
from spillgate.engine.residents import OwnMemory, Resident
from spillgate.kernels.interface import Kernels
from spillgate.kernels.quantized import RUN, Form

logger = logging.getLogger(__name__)

M = TypeVar("M")

_QUANTIZER_VERSION = 1  # stored KV pages depend on how weights are rounded, so a change to that raises this


@dataclass(frozen=True)
class Loaded(Generic[M]):
    model: M
    nbytes: int
    sources: Sources
    label: str  # with the sources, all that decides the weights
    quantization: str | None  # in words
    resident: Resident


def fetch_description(config: EngineConfig) -> Path:
    """The small files. All that can be refused from them is refused before the weights are downloaded."""
    patterns = ["config.json", "generation_config.json", "*.safetensors.index.json", "mask_embedding.pt"]
    return hub.fetch(config.model, patterns, config)


def expects_quantized(folder: Path, config: EngineConfig) -> bool:
    """Whether the target will have quantized weights. Refuses the name of a scheme that its checkpoint lacks."""
    raw = hub.read_json(folder / "config.json")
    scheme = raw.get("quantization_config") or raw.get("compression_config")
    method = str(scheme.get("quant_method")).lower() if scheme else None
    if (asked := config.quantization) in PUBLISHED_SCHEMES and method not in PUBLISHED_SCHEMES[asked]:
        remedy = f"is quantized with {method}; leave the flag out" if scheme else "is not quantized; use int8 or int4"
        raise StartupError(f"--quantization {asked} is for checkpoints published that way, and this one {remedy}")
    return bool(scheme) or asked in WEIGHT_BITS


def load(
    build: Callable[[Weights], M],
    folder: Path,
    config: EngineConfig,
    device: Device,
    kernels: Kernels,
    dtype: torch.dtype,
) -> Loaded[M]:
    checkpoint = open_checkpoint(folder, config, device.torch_device)
    sources = Sources([folder / "config.json", *checkpoint.files])
    bits = WEIGHT_BITS.get(config.quantization or "")

    def lay_out(alike: bool) -> tuple[M, Weights, OwnMemory]:
        make = partial(Weights, kernels=kernels, dtype=dtype, checkpoint=checkpoint, bits=bits, alike=alike)
        needed, available = measure(lambda blob: build(make(blob, fill=False))), device.available_memory()
        if needed > available:
            raise StartupError(
                f"the weights need {sizing.size(needed)}, but only {sizing.size(available)} is available"
            )
        blob = device.allocate(needed)

        def refill() -> None:
            build(make(Arena(blob), checkpoint=open_checkpoint(folder, config, device.torch_device)))

        weights = make(Arena(blob))
        return build(weights), weights, OwnMemory(device, blob, refill)

    laid_out = None
    with suppress(UnlikeLayersError):
        laid_out = lay_out(alike=True)
    model, weights, resident = laid_out or lay_out(alike=False)
    checkpoint.report_unread()
    forms = sorted((form.bits, form.group, count) for form, count in weights.forms.items() if form)
    if bits and weights.too_narrow:
        logger.warning(
            "%s and %d more matrices stay unquantized, as their width is no multiple of %d",
            *(weights.too_narrow[0], len(weights.too_narrow) - 1, RUN),
        )
    label = f"{checkpoint.label}, quantized (v{_QUANTIZER_VERSION}) as {forms}" if forms else checkpoint.label
    quantization = _describe(weights.forms, dtype) if forms else None
    return Loaded(model, len(resident.memory), sources, label, quantization, resident)


def _describe(forms: Counter[Form | None], dtype: torch.dtype) -> str:
    """Such as "87% int4, 13% int8"."""
    kinds: Counter[str] = Counter()
    for form, count in forms.items():
        kinds[f"int{form.bits}" if form else str(dtype).removeprefix("torch.")] += count
    shares = {kind: count / kinds.total() for kind, count in kinds.most_common()}
    return ", ".join(f"{share:.0%} {kind}" for kind, share in shares.items() if share > 0.005).removeprefix("100% ")
