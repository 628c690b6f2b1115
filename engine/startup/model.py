"""The model that is served, as opposed to its drafter: our decoder, or else transformers' modules."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch

from spillgate.engine.checkpoints.schemes import declared_quantization
from spillgate.engine.config import EngineConfig
from spillgate.engine.devices.base import Device
from spillgate.engine.errors import StartupError
from spillgate.engine.models.decoder import Decoder
from spillgate.engine.models.families import STORED_BY_FALLBACK
from spillgate.engine.models.hf.spec import HFSpec, fallback_label
from spillgate.engine.models.layers.sparse import sparsified
from spillgate.engine.models.model import Model
from spillgate.engine.models.pipeline import StageDecoder
from spillgate.engine.models.sharded_spec import sharded
from spillgate.engine.models.sharding import WHOLE, RankInfo
from spillgate.engine.models.spec import ModelSpec, NotNativeError, load_spec
from spillgate.engine.models.weights import Weights
from spillgate.engine.pooling.causal import PooledDecoder, PooledSpec, PooledStageDecoder, describe_causal
from spillgate.engine.startup.engram import configure_engram
from spillgate.engine.startup.expert_sizing import ExpertSizing
from spillgate.engine.startup.loading import Loaded, load, with_modules
from spillgate.kernels.interface import Kernels

if TYPE_CHECKING:
    from spillgate.engine.models.hf.model import HFModel

logger = logging.getLogger(__name__)

# `hf`'s other modules are imported late: transformers' modelling code takes seconds, which ours need not wait for.


def describe_target(folder: Path, config: EngineConfig, shard: RankInfo = WHOLE) -> ModelSpec:
    spec = configure_engram(_describe_whole(folder, config), config)
    if config.layout.experts > 1 and isinstance(spec, HFSpec):
        fault = f"{spec.architecture} cannot have --enable-expert-parallel on transformers' modules"
        if config.layout.in_lockstep:
            raise StartupError(f"{fault}; use -tp, or -dp alone")
        logger.warning("%s, so each rank holds a slice of every expert", fault)
    if config.layout.in_lockstep and not spec.experts:
        raise StartupError(f"--enable-expert-parallel needs experts, and {spec.architecture} has none; leave it out")
    return spec.cut(shard) if isinstance(spec, HFSpec) else sharded(spec, shard)


def _describe_whole(folder: Path, config: EngineConfig) -> ModelSpec:
    if recipe := config.read_recipe():
        if not recipe.is_causal:
            raise StartupError(f"{config.model} is an encoder, which only `serve`, `plan`, `run-batch` and `LLM` take")
        return sparsified(describe_causal(folder, recipe), config.sparse_attention_tokens)
    if config.model_impl == "transformers":
        return _describe_hf(folder, config, "--model-impl asks for them")
    try:
        spec = load_spec(folder)
    except NotNativeError as error:
        if config.model_impl == "native":
            raise
        lack = f"on Spillgate's own, {str(error).partition(';')[0]}"
        try:
            return _describe_hf(folder, config, lack)
        except StartupError as refusal:
            raise StartupError(f"{refusal}; and {lack}") from refusal
    if config.model_impl == "auto" and config.kv_disk_dir and spec.architecture.startswith(STORED_BY_FALLBACK):
        # Only these could be served on them when the pages' format was set.
        is_sparse = config.sparse_attention_tokens or config.hisparse_config is not None
        if not (
            declared_quantization(folder) or is_sparse or config.layout.engine_size > 1 or config.layout.in_lockstep
        ):
            with suppress(StartupError):
                return _describe_hf(folder, config, "--kv-disk-dir may hold their pages; --model-impl native is faster")
    logger.info("%s runs on Spillgate's own modules", spec.architecture)
    return sparsified(spec, config.sparse_attention_tokens)


def build_target(spec: ModelSpec, weights: Weights) -> Model:
    is_stage = spec.mesh.pipeline.size > 1
    if isinstance(spec, PooledSpec):
        return (PooledStageDecoder if is_stage else PooledDecoder)(spec, weights)
    if not isinstance(spec, HFSpec):
        return (StageDecoder if is_stage else Decoder)(spec, weights)

    from spillgate.engine.models.hf.model import HFModel

    return HFModel(spec, weights)


def load_target(
    spec: ModelSpec,
    folder: Path,
    config: EngineConfig,
    device: Device,
    kernels: Kernels,
    dtype: torch.dtype,
    to_share: bool = False,
    experts: ExpertSizing | None = None,
) -> Loaded[Model]:
    loading = partial(
        load, partial(build_target, spec), folder, config, device, kernels, dtype, to_share=to_share, experts=experts
    )
    if isinstance(spec, PooledSpec):
        return loading(convert=with_modules(config, spec.recipe))
    if not isinstance(spec, HFSpec):
        ours = loading()
        return (
            replace(ours, label=ours.label.replace("safetensors", fallback_label())) if spec.keyed_as_fallback else ours
        )

    from spillgate.engine.models.hf.checkpoint import converted
    from spillgate.engine.startup.hf_check import check_model

    loaded = loading(convert=partial(converted, spec))
    check_model(cast("HFModel", loaded.model), kernels, device, config.page_size)
    return loaded


def _describe_hf(folder: Path, config: EngineConfig, reason: str) -> ModelSpec:
    from spillgate.engine.models.hf.inspection import inspect_model

    spec = inspect_model(folder)
    asked = {
        "--sparse-attention-tokens": config.sparse_attention_tokens,
        "--hisparse-config": config.hisparse_config is not None,
    }
    if feature := next((name for name, wanted in asked.items() if wanted), None):
        raise StartupError(f"{spec.architecture} cannot have {feature} on transformers' modules")
    steps = "" if spec.recordable else ", without recorded steps"
    logger.info("%s runs on transformers' modules%s: %s", spec.architecture, steps, reason)
    return spec
