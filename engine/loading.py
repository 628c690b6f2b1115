"""Loads a model, or a drafter, into one block of device memory."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch

from spillgate.engine import hub, sizing
from spillgate.engine.arena import Arena, measure
from spillgate.engine.config import EngineConfig
from spillgate.engine.devices.base import Device
from spillgate.engine.errors import StartupError
from spillgate.engine.kv.identity import Sources
from spillgate.engine.models.checkpoint import open_checkpoint
from spillgate.engine.models.weights import Weights
from spillgate.kernels.interface import Kernels

M = TypeVar("M")


@dataclass(frozen=True)
class Loaded(Generic[M]):
    model: M
    nbytes: int
    sources: Sources
    label: str


def fetch_description(config: EngineConfig) -> Path:
    """The small files. All that can be refused from them is refused before the weights are downloaded."""
    patterns = ["config.json", "generation_config.json", "*.safetensors.index.json", "mask_embedding.pt"]
    return hub.fetch(config.model, patterns, config)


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
    needed = measure(lambda blob: build(Weights(blob, kernels, dtype, checkpoint, fill=False)))
    if needed > (available := device.available_memory()):
        raise StartupError(f"the weights need {sizing.size(needed)}, but only {sizing.size(available)} is available")
    model = build(Weights(Arena(device.allocate(needed)), kernels, dtype, checkpoint))
    checkpoint.report_unread()
    return Loaded(model, needed, sources, checkpoint.label)
