"""The model that is served, as opposed to its drafter."""

from functools import partial
from pathlib import Path

import torch

from spillgate.engine.config import EngineConfig
from spillgate.engine.devices.base import Device
from spillgate.engine.loading import Loaded, load
from spillgate.engine.models.decoder import Decoder
from spillgate.engine.models.sparse import sparsified
from spillgate.engine.models.spec import ModelSpec, load_spec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.interface import Kernels


def describe_target(folder: Path, config: EngineConfig) -> ModelSpec:
    return sparsified(load_spec(folder), config.sparse_attention_tokens)


def build_target(spec: ModelSpec, weights: Weights) -> Decoder:
    return Decoder(spec, weights)


def load_target(
    spec: ModelSpec, folder: Path, config: EngineConfig, device: Device, kernels: Kernels, dtype: torch.dtype
) -> Loaded[Decoder]:
    return load(partial(build_target, spec), folder, config, device, kernels, dtype)
