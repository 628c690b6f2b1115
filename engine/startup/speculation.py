"""--speculative-config: the drafter that it names, then the Speculator."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import torch

from spillgate.engine.config import WEIGHT_BITS, EngineConfig
from spillgate.engine.devices.base import Device
from spillgate.engine.errors import StartupError
from spillgate.engine.models.decoder import Decoder
from spillgate.engine.models.drafters.base import Drafter
from spillgate.engine.models.drafters.dflash import BlockDrafter
from spillgate.engine.models.drafters.loading import DrafterRecipe, read_drafter
from spillgate.engine.models.drafters.multi_layer import MultiLayerMtp
from spillgate.engine.models.families import STORED_BY_ONE_MTP_LAYER
from spillgate.engine.models.model import Model
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.engine.runner.drafting import DraftRunner
from spillgate.engine.scheduler.scheduler import Scheduler
from spillgate.engine.speculation.models import BlockProposer, DraftModelProposer, FeatureProposer, MultiLayerProposer
from spillgate.engine.speculation.proposer import NgramProposer, Proposer
from spillgate.engine.speculation.speculator import Speculator
from spillgate.engine.startup.backends import check_backend_on, model_shapes
from spillgate.engine.startup.loading import Loaded, expects_quantized, fetch_description, load
from spillgate.engine.startup.speculative_config import IDLE_KEYS, parse_speculative_config
from spillgate.kernels.interface import Kernels

logger = logging.getLogger(__name__)

_NGRAM_LENGTH = 15
# First guesses at drafting's share of a step's time.
_HOST_SHARE = 0.02  # for not scheduling it ahead
_SMALL_IS_SLOWER = 1.5  # a drafter's time for each byte of its weights, against the target's


class SpeculationSetup:
    def __init__(self, config: EngineConfig, device: Device, folder: Path, target: ModelSpec) -> None:
        """Refuses a drafter that does not fit, before any weights are downloaded."""
        self._device = device
        usual = (
            device.tuning.speculation if config.hisparse_config is None else "none"
        )  # drafts need a larger hot buffer
        self._settings = settings = parse_speculative_config(config.speculative_config or {"method": usual})
        if idle := sorted(IDLE_KEYS.intersection(config.speculative_config or ())):
            logger.warning("--speculative-config: these keys mean nothing here, and are ignored: %s", ", ".join(idle))
        self.recipe: DrafterRecipe | None = None
        self.longest = 0 if settings.method == "none" else settings.num_speculative_tokens or _NGRAM_LENGTH
        if settings.method not in ("none", "ngram"):
            if settings.method == "dspark" and not (settings.model or target.streams):  # DeepSeek's have their own
                raise StartupError("--speculative-config: the method dspark needs a model")
            self.config = config
            if settings.model:
                overrides = config.hf_overrides if settings.model == config.model else None
                self.config = replace(config, model=settings.model, revision=settings.revision, hf_overrides=overrides)
            self.folder = fetch_description(self.config) if settings.model else folder
            # The name of the target's published scheme says nothing about the drafter.
            inherited = config.quantization if config.quantization in WEIGHT_BITS else None
            self.config = replace(self.config, quantization=settings.quantization or inherited)
            self._quantized = expects_quantized(self.folder, self.config)
            layers = settings.mtp_layers or settings.num_speculative_tokens
            was_stored_by_one = settings.method == "mtp" and target.architecture.startswith(STORED_BY_ONE_MTP_LAYER)
            if config.kv_disk_dir and was_stored_by_one and not settings.mtp_layers:
                logger.info('Only the first MTP layer drafts, so that stored pages stay hits; "mtp_layers" takes more')
                layers = 1
            self.recipe = recipe = read_drafter(self.folder, settings.method, target, layers)
            self.longest = settings.num_speculative_tokens or recipe.usual_length
            if self.longest > (recipe.longest or self.longest):
                raise StartupError(
                    f"num_speculative_tokens is {self.longest}, but the drafter's block holds {recipe.longest}"
                )

    def describe(self) -> str | None:
        method = self.recipe.method if self.recipe else self._settings.method
        length = f"adaptive, up to {self.longest}" if self._settings.adaptive else self.longest
        return f"{method}, {length} tokens" if self.longest else None

    def load_drafter(
        self, target: Model, kernels: Kernels, dtype: torch.dtype, to_share: bool
    ) -> tuple[Loaded[Drafter], Kernels] | None:
        if not (recipe := self.recipe):
            return None
        # The target's back end, as the two share packed weights, made and checked for the drafter's own shapes.
        shapes = model_shapes(recipe.spec, dtype, self.config.block_size, self.config.kv_cache_dtype)
        shapes = replace(shapes, weight_bits=(16, 8, 4)) if self._quantized else shapes
        if recipe.method == "mtp" and recipe.spec.layers > 1:
            shapes = replace(shapes, attentions=tuple(replace(kind, bounded=True) for kind in shapes.attentions))
        kernels = check_backend_on(kernels, self._device, shapes)
        return load(
            partial(self.build_drafter, target),
            self.folder,
            self.config,
            self._device,
            kernels,
            dtype,
            to_share=to_share,
        ), kernels

    def build_drafter(self, target: Model, weights: Weights) -> Drafter:
        assert self.recipe
        if target.spec.mesh.pipeline.rank:  # an earlier stage needs only to know its pages and what it reads
            weights.constant(torch.zeros(1))  # a block of memory cannot be empty
            weights = weights.elsewhere()
        return self.recipe.build(weights, cast(Decoder, target))  # only heads read it, and they need our decoder

    def build(
        self, scheduler: Scheduler, drafter: Drafter | None, runner: DraftRunner | None, memory: dict[str, int]
    ) -> Speculator | None:
        if not self.longest:
            return None
        proposer: Proposer
        if not (drafter and runner):
            proposer = NgramProposer(self.longest, self._settings.match_lengths)
        elif isinstance(drafter, BlockDrafter):
            proposer = BlockProposer(self.longest, runner, scheduler.cache, drafter)
        elif isinstance(drafter, MultiLayerMtp):
            proposer = MultiLayerProposer(self.longest, runner, scheduler.cache)
        else:
            proposer = (FeatureProposer if drafter.follows_target else DraftModelProposer)(
                self.longest, runner, scheduler.cache
            )
        share = _HOST_SHARE + _SMALL_IS_SLOWER * memory.get("drafter", 0) / memory["weights"]
        return Speculator(proposer, scheduler, adaptive=self._settings.adaptive, drafter_share=share)
