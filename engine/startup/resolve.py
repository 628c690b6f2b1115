"""Settles what the user left open and refuses what cannot work, before any weights are fetched. Then loads them."""

import hashlib
import logging
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch

from spillgate.engine.config import EngineConfig
from spillgate.engine.devices.base import Device
from spillgate.engine.errors import StartupError
from spillgate.engine.models.drafters.base import Drafter
from spillgate.engine.models.drafters.loading import DrafterRecipe
from spillgate.engine.models.model import Model
from spillgate.engine.models.pipeline import stage_layers
from spillgate.engine.models.sharding import WHOLE, RankInfo
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.pooling.causal import PooledSpec
from spillgate.engine.startup.adapters import AdapterSetup, wants_adapters
from spillgate.engine.startup.backends import choose_backend, model_shapes
from spillgate.engine.startup.context import check_context_parallel
from spillgate.engine.startup.expert_sizing import ExpertSizing
from spillgate.engine.startup.hisparse import HiSparse
from spillgate.engine.startup.loading import Loaded, expects_quantized, fetch_description
from spillgate.engine.startup.model import describe_target, load_target
from spillgate.engine.startup.sizing import (
    choose_dtype,
    choose_limits,
    wanted_context,
)
from spillgate.engine.startup.speculation import SpeculationSetup
from spillgate.engine.vision.finding import NoImages, find_processor
from spillgate.kernels.interface import Kernels
from spillgate.kernels.shapes import Shapes

if TYPE_CHECKING:
    from spillgate.engine.vision.tower import Tower

logger = logging.getLogger(__name__)


class ResolvedConfig:
    """All that is settled, or refused, before any weights are downloaded."""

    def __init__(self, config: EngineConfig, device: Device, shard: RankInfo = WHOLE) -> None:
        self.config, self.device, self.shard, self.mesh = config, device, shard, shard.mesh
        self.folder = folder = fetch_description(config)
        self.spec = spec = describe_target(folder, config, shard)
        check_context_parallel(config, spec)
        self.recipe = spec.recipe if isinstance(spec, PooledSpec) else None
        self.speculation = SpeculationSetup(config, device, folder, spec)
        if self.mesh.pipeline.size > 1:
            self.spec = spec = _staged(spec, config, self.speculation.recipe)
        self.adapters = AdapterSetup(config, spec) if wants_adapters(config) else None
        self.context = wanted_context(config, spec.context_length, self.recipe.max_length if self.recipe else None)
        self.limits = choose_limits(config, device.tuning, self.speculation.longest)
        self.hisparse = None
        if config.hisparse_config is not None:
            self.hisparse = HiSparse(config, spec, self.speculation.longest, self.limits.tokens)
        self.dtype = choose_dtype(config, spec, device.tuning)
        self.expert_sizing = ExpertSizing(config, device, spec)
        self.no_images: str | None = None
        self.quantized = expects_quantized(folder, config)
        if config.swa_bounded_replay and (fault := _unfit_for_replay(spec)):
            raise StartupError(
                f"--swa-bounded-replay needs full attention and sliding windows, and {spec.architecture} has {fault}"
            )

    @cached_property
    def tower(self) -> "Tower | None":
        """Without one, the model is still served for text."""
        try:
            find_processor(self.config, self.folder)
            if self.recipe:
                raise NoImages("only text is embedded or ranked")
            if not self.spec.native or self.spec.sparsity or self.spec.compression:
                raise NoImages("that needs Spillgate's own modules, and dense attention")
            from spillgate.engine.vision.tower import Tower

            tower = Tower(self.config, torch.float32 if self.device.torch_device.type == "cpu" else self.dtype)
            if (block := tower.processor.rules.longest_block) > self.limits.tokens:
                raise NoImages(f"an image's {block} tokens are more than --max-num-batched-tokens")
            if block and self.mesh.decode_context.size > 1:
                raise NoImages("its images' tokens see each other, which --decode-context-parallel-size cannot serve")
        except NoImages as reason:
            self.drop_tower(reason)
            return None
        return tower

    def drop_tower(self, reason: NoImages) -> None:
        self.tower, self.no_images = None, str(reason)
        if reason.is_surprising:
            logger.warning("This model is served for text alone: %s", reason)

    def shapes(self) -> Shapes:
        """Those that a back end is chosen and checked for."""
        config, spec = self.config, self.spec
        shapes = model_shapes(spec, self.dtype, config.block_size, config.kv_cache_dtype)
        shapes = replace(shapes, adapters=bool(self.adapters))
        if config.swa_bounded_replay:
            shapes = replace(shapes, attentions=tuple(replace(kind, bounded=True) for kind in spec.attention_kinds))
        return replace(shapes, weight_bits=(16, 8, 4)) if self.quantized else shapes

    def describe(self) -> dict[str, object]:
        """What ranks must have in common besides their settings, or they would take different steps."""
        description = hashlib.sha256((self.folder / "config.json").read_bytes()).hexdigest()[:12]
        return {"the hash of config.json": description, "the dtype": self.dtype, "the largest step": self.limits}


def _staged(spec: ModelSpec, config: EngineConfig, drafter: DrafterRecipe | None) -> ModelSpec:
    stage_layers(spec)  # it refuses a model that cannot be cut
    if config.hisparse_config is not None:  # its loads count on all earlier steps having been launched
        raise StartupError("--hisparse-config cannot be combined with --pipeline-parallel-size; leave one out")
    if config.layout.in_lockstep and drafter and drafter.spec.experts:  # only the last stages would meet for its passes
        raise StartupError("--pipeline-parallel-size cannot have both -dp and -ep with a drafter that has experts")
    return replace(spec, lends_embedding=drafter is not None and drafter.method != "draft_model")


def _unfit_for_replay(spec: ModelSpec) -> str | None:
    if spec.recurrence or spec.compression:
        return "recurrent layers" if spec.recurrence else "compressed attention"
    if not spec.window:
        return "no sliding window"
    return "no full attention" if all(group.window for group in spec.attention_groups) else None


class Models(NamedTuple):
    kernels: Kernels
    failed_backends: tuple[str, ...]
    target: Loaded[Model]
    drafter: tuple[Loaded[Drafter], Kernels] | None


def load_models(resolved: ResolvedConfig, *, to_share: bool = False) -> Models:
    """The one way from settings to weights on the device, for serving, preloading and benchmarks."""
    config, device, dtype = resolved.config, resolved.device, resolved.dtype
    kernels, failed = choose_backend(config, device, resolved.shapes())
    target = load_target(
        resolved.spec, resolved.folder, config, device, kernels, dtype, to_share, resolved.expert_sizing
    )
    return Models(kernels, failed, target, resolved.speculation.load_drafter(target.model, kernels, dtype, to_share))
