"""Start-up's memory sum, done from config.json alone on tensors that have no memory."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from operator import mul
from pathlib import Path
from typing import TypeVar

import torch

from spillgate.engine import sizing
from spillgate.engine.arena import endless_arena
from spillgate.engine.backends import load_backend, model_shapes
from spillgate.engine.budget import Blueprint, Budget, bounded_bytes, most
from spillgate.engine.config import WEIGHT_BITS, EngineConfig
from spillgate.engine.devices.imagined import ImaginedDevice, ImaginedGpu
from spillgate.engine.errors import StartupError
from spillgate.engine.kv.division import Division
from spillgate.engine.kv.group import Group
from spillgate.engine.kv.page_files import size_on_disk
from spillgate.engine.models.checkpoint import open_checkpoint
from spillgate.engine.models.drafters.base import Drafter
from spillgate.engine.models.shares import Shard
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.engine.target import build_target
from spillgate.kernels.formats import PLAIN, QUANTIZED
from spillgate.kernels.interface import Kernels, UnavailableError
from spillgate.kernels.reference import ReferenceKernels

logger = logging.getLogger(__name__)

M = TypeVar("M")


@dataclass(frozen=True)
class Room:
    tokens: int
    contexts: int


@dataclass(frozen=True, kw_only=True)
class FormatPlan:
    kv_cache_dtype: str
    refusal: str | None = None  # why an engine would not start with it; what was not reached is left empty
    bytes_per_token: float | None = None
    bytes_per_context: int = 0  # of windows and recurrent states, which do not grow with it
    max_model_len: int | None = None
    memory: dict[str, int] = field(default_factory=dict)  # the device's bytes, by EngineInfo's names
    tiers: dict[str, Room] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class CapacityPlan:
    architecture: str
    device: str
    device_memory: int
    backend: str
    dtype: str
    max_num_seqs: int
    max_num_batched_tokens: int
    context: int
    weights: int  # a drafter's included
    formats: list[FormatPlan]


class Planner:
    """Takes start-up's steps in its order, but checks no kernel and reads no weight."""

    def __init__(self, config: EngineConfig, device: ImaginedDevice, host_memory: int) -> None:
        self._config, self._device, self._host_memory = config, device, host_memory
        self._blueprint = blueprint = Blueprint(config, device, Shard(0, config.tensor_parallel_size))
        self._spec, self._dtype = blueprint.spec, blueprint.dtype
        self._kernels = self._kernels_for(self._spec)
        self._memory: dict[str, int] = {}
        build = partial(build_target, self._spec)
        self._model = self._lay_out("weights", build, blueprint.folder, self._kernels, config.quantization)
        self._drafting = self._lay_out_drafter()

    def plan(self, context: int | None) -> CapacityPlan:
        longest, limits = self._blueprint.context, self._blueprint.limits
        if (context := context or longest) > longest:
            raise StartupError(f"--context {context} is more than the longest that would be served, {longest}")
        return CapacityPlan(
            architecture=self._spec.architecture,
            device=self._device.name,
            device_memory=self._device.memory,
            backend=self._kernels.name,
            dtype=str(self._dtype).removeprefix("torch."),
            max_num_seqs=limits.sequences,
            max_num_batched_tokens=limits.tokens,
            context=context,
            weights=sum(self._memory.values()),
            formats=[self._plan_format(name, context) for name in (PLAIN.name, *QUANTIZED)],
        )

    def _plan_format(self, name: str, context: int) -> FormatPlan:
        config, device, memory = self._config, self._device, dict(self._memory)
        plan = FormatPlan(kv_cache_dtype=name, memory=memory)
        try:
            budget = self._budget(name)
            plan = replace(plan, bytes_per_token=budget.growing_bytes / config.block_size)
            beside = budget.memory | ({"reserve": device.tuning.reserve} if device.tuning.reserve else {})
            memory |= beside
            allowed = device.allowed_memory(config.gpu_memory_utilization)
            division = budget.divide_device(
                budget.count_pages(allowed, device.available_memory(), sum(beside.values()))
            )
            memory["kv_cache"] = division.nbytes
            groups = budget.groups(division)
            longest = sizing.longest_context(config, self._blueprint.context, budget.longest_context(division, groups))
        except StartupError as error:
            return replace(plan, refusal=str(error))
        tiers = self._count_contexts(division, budget, groups, context)
        if context > longest:  # it cannot run, so it never reaches the lower tiers
            tiers = {tier: replace(room, contexts=0) for tier, room in tiers.items()}
        return replace(plan, bytes_per_context=bounded_bytes(groups, context), max_model_len=longest, tiers=tiers)

    def _budget(self, format_name: str) -> Budget:
        device, page_size = self._device, self._config.block_size
        format = model_shapes(self._spec, self._dtype, page_size, format_name).kv_format
        if self._drafting:
            model_shapes(self._drafting[0].spec, self._dtype, page_size, format_name)  # it may refuse the format too
        if (available := device.available_memory()) < 0:
            raise StartupError(f"the weights alone need {sizing.size(sum(self._memory.values()))}")
        host_memory = available if device.torch_device.type == "cpu" else self._host_memory
        layouts = self._model.cache_groups(page_size, format)
        return Budget(self._blueprint, self._model, self._kernels, self._drafting, layouts, format, host_memory)

    def _count_contexts(self, device: Division, budget: Budget, groups: list[Group], context: int) -> dict[str, Room]:
        pages, page_size = groups[0].pages_for(context), self._config.block_size
        prefilling = [group.pages_to_prefill(pages) for group in groups]  # one context does, while the others decode
        decoding = [group.pages_to_decode(pages) for group in groups]
        kept = [count if group.needs(pages) else 0 for group, count in zip(groups, decoding, strict=True)]
        if hisparse := self._blueprint.hisparse:
            prefilling[0] = decoding[0] = hisparse.pages_to_decode(context)

        def room(division: Division, first: list[int], others: list[int]) -> Room:
            pairs = list(zip(first, others, strict=True))
            count = most(division.nbytes, lambda n: division.holds([one + (n - 1) * each for one, each in pairs]))
            return Room(count * context if division.slabs else division.pools[-1].size * page_size, count)

        host = budget.divide_host()
        tiers = {"device": room(device, prefilling, decoding)} | ({"host": room(host, kept, kept)} if host else {})
        disk_bytes = int((self._config.kv_disk_size or 0) * sizing.GIB)
        sizes = [size_on_disk(each) for each in budget.host_page_bytes]
        count = disk_bytes // sum(map(mul, kept, sizes))
        if tokens := count * context if device.slabs else disk_bytes // sum(sizes) * page_size:
            tiers["disk"] = Room(tokens, count)
        return tiers

    def _lay_out(
        self, part: str, build: Callable[[Weights], M], folder: Path, kernels: Kernels, quantization: str | None
    ) -> M:
        checkpoint = open_checkpoint(folder, replace(self._config, load_format="dummy"), torch.device("meta"))
        blob, bits = endless_arena(), WEIGHT_BITS.get(quantization or "")
        model = build(Weights(blob, kernels, self._dtype, checkpoint, fill=False, bits=bits))
        self._memory[part] = len(self._device.allocate(blob.peak))
        return model

    def _lay_out_drafter(self) -> tuple[Drafter, Kernels] | None:
        setup = self._blueprint.speculation
        if not (recipe := setup.recipe):
            return None
        kernels = self._kernels_for(recipe.spec)
        build = partial(setup.build_drafter, self._model)
        return self._lay_out("drafter", build, setup.folder, kernels, setup.config.quantization), kernels

    def _kernels_for(self, spec: ModelSpec) -> Kernels:
        """A back end decides how weights are packed, and how much scratch memory a step needs."""
        device, shapes = self._device, model_shapes(spec, self._dtype, self._config.block_size)
        if self._config.attention_backend == "reference":
            return ReferenceKernels()
        try:
            if not isinstance(device, ImaginedGpu):
                return load_backend("cpu", device, shapes)
            from spillgate.kernels.cuda.attention import Card
            from spillgate.kernels.cuda.triton_backend import TritonKernels  # FlashInfer's back end has its sizes

            return TritonKernels(shapes.kv_heads, Card(device.processors, device.capability))
        except (ModuleNotFoundError, UnavailableError) as error:
            logger.warning("The kernels' scratch memory is left out, as they cannot be loaded here: %s", error)
            return ReferenceKernels()
