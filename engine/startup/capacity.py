"""Start-up's memory sum, done from config.json alone on tensors that have no memory."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from operator import mul
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from spillgate.engine.config import EngineConfig
from spillgate.engine.devices import machine
from spillgate.engine.devices.base import Device
from spillgate.engine.devices.cpu import CpuDevice
from spillgate.engine.devices.cuda import LARGE_CARD, CudaDevice, tune_for
from spillgate.engine.errors import StartupError, format_bytes
from spillgate.engine.kv.groups.full import AnyGroup
from spillgate.engine.models.drafters.base import Drafter
from spillgate.engine.models.expert_cache import ExpertCache
from spillgate.engine.models.model import Model
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.engine.offload.experts import FromHost
from spillgate.engine.offload.format import size_on_disk
from spillgate.engine.pooling.recipe import Recipe
from spillgate.engine.startup import sizing
from spillgate.engine.startup.backends import load_backend, model_shapes
from spillgate.engine.startup.encoder import ResolvedEncoder
from spillgate.engine.startup.expert_sizing import ExpertPlan
from spillgate.engine.startup.loading import lay_out
from spillgate.engine.startup.memory import Division, MemoryPlan, bounded_bytes, most
from spillgate.engine.startup.model import build_target
from spillgate.engine.startup.resolve import ResolvedConfig
from spillgate.engine.startup.traffic import CountingMesh
from spillgate.kernels.formats import PLAIN, QUANTIZED
from spillgate.kernels.interface import Kernels, UnavailableError
from spillgate.kernels.reference import ReferenceKernels
from spillgate.kernels.shapes import Shapes

logger = logging.getLogger(__name__)

M = TypeVar("M")


class MetaDevice(Device):
    """It has a size and a real one's defaults, and its memory is only counted."""

    memory: int
    _taken, _tenants = 0, 1

    def allocate(self, size: int) -> Tensor:
        self._taken += size * self._tenants
        return torch.empty(size, dtype=torch.uint8, device="meta")

    def available_memory(self) -> int:
        return self.memory - self._taken

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        taken = self._taken
        self.allocate(size)
        yield
        self._taken = taken


class MetaCpu(MetaDevice, CpuDevice):
    def __init__(self, memory: int, ranks: int = 1) -> None:
        super().__init__(ranks)
        self.name, self.memory = "CPU", memory


class MetaGpu(MetaDevice, CudaDevice):
    torch_device = torch.device("cuda")

    def __init__(self, memory: int, processors: int, capability: int) -> None:
        self.name, self.processors, self.capability = f"GPU (sm_{capability})", processors, capability
        self.memory = self._total = self._free_at_start = memory
        self.tuning = tune_for(memory, capability // 10)


def meta_device(kind: str, memory: int | None, ranks: int = 1) -> MetaDevice:
    """Given `memory`, "auto" is a GPU. Without, the device is this machine's. Ranks share a CPU."""
    if kind == "cpu" or (kind == "auto" and memory is None and not torch.cuda.is_available()):
        return MetaCpu(memory or machine.available_memory(), ranks)
    if memory:
        return MetaGpu(memory, 132, 90) if memory >= LARGE_CARD else MetaGpu(memory, 128, 89)  # H100, RTX 4090
    if not torch.cuda.is_available():
        raise StartupError("there is no GPU here to take a size from; give --device-memory")
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    return MetaGpu(card.total_memory, card.multi_processor_count, 10 * card.major + card.minor)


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
    experts: ExpertPlan | None = None  # if they are offloaded
    stages: list[dict[str, int]] = field(default_factory=list)  # a pipeline's `memory` for each, from rank 0's on
    sent_bytes: int | None = None  # by the busiest rank, when all engines together decode `max_num_seqs` tokens


@dataclass(frozen=True, kw_only=True)
class CapacityPlan:
    architecture: str
    model_impl: str  # "native" or "transformers"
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

    def __init__(self, config: EngineConfig, device: MetaDevice, host_memory: int, rank: int = 0) -> None:
        self._mesh = CountingMesh(config.layout, rank)
        self._config, self._device, self._host_memory = config, device, host_memory
        self._resolved = resolved = ResolvedConfig(config, device, self._mesh.tensor)
        self._spec, self._dtype = resolved.spec, resolved.dtype
        self._kernels = self._kernels_for(self._spec)
        self._memory: dict[str, int] = {}
        self._experts: ExpertCache | None = None
        self._model = self._lay_out_target()
        self._drafting = self._lay_out_drafter()
        self._tower = (
            {"vision_tower": len(device.allocate(resolved.tower.nbytes))} if resolved.tower and not rank else {}
        )

    def plan(self, context: int | None, *formats: str) -> CapacityPlan:
        """For the named KV formats, or else for all."""
        longest, limits = self._resolved.context, self._resolved.limits
        if (context := context or longest) > longest:
            raise StartupError(f"--context {context} is more than the longest that would be served, {longest}")
        return CapacityPlan(
            architecture=self._spec.architecture,
            model_impl="native" if self._spec.native else "transformers",
            device=self._device.name,
            device_memory=self._device.memory,
            backend=self._kernels.name,
            dtype=str(self._dtype).removeprefix("torch."),
            max_num_seqs=limits.sequences,
            max_num_batched_tokens=limits.tokens,
            context=context,
            weights=sum(self._memory.values()),
            formats=[self._plan_format(name, context) for name in formats or (PLAIN.name, *QUANTIZED)],
        )

    def _plan_format(self, name: str, context: int) -> FormatPlan:
        config, device, memory = self._config, self._device, self._memory | self._tower
        plan = FormatPlan(kv_cache_dtype=name, memory=memory)
        try:
            budget = self._budget(name)
            plan = replace(plan, bytes_per_token=budget.growing_bytes / config.page_size)
            beside = budget.memory | ({"reserve": device.tuning.reserve} if device.tuning.reserve else {})
            if cache := self._experts:
                experts = self._resolved.expert_sizing
                slots = experts.count_slots(cache, sum((memory | budget.memory).values()))
                memory["experts"] = slots * cache.slot_bytes + cache.outline(slots)
                plan = replace(plan, experts=experts.plan(cache, slots, self._host_memory))
            memory |= beside
            with device.holding(memory.get("experts", 0)):
                allowed, available = device.allowed_memory(config.gpu_memory_utilization), device.available_memory()
            division = budget.divide_device(budget.count_pages(allowed, available, sum(beside.values())))
            memory["kv_cache"] = division.nbytes
            groups = budget.groups(division)
            longest = sizing.longest_context(config, self._resolved.context, budget.longest_context(division, groups))
        except StartupError as error:
            return replace(plan, refusal=str(error))
        tiers = self._count_contexts(division, budget, groups, context)
        if context > longest:  # it cannot run, so it never reaches the lower tiers
            tiers = {tier: replace(room, contexts=0) for tier, room in tiers.items()}
        if self._spec.native:  # transformers' modules do not run without memory
            sequences = -(-self._resolved.limits.sequences // config.data_parallel_size)
            plan = replace(plan, sent_bytes=self._mesh.count(budget.workspace, sequences))
        return replace(plan, bytes_per_context=bounded_bytes(groups, context), max_model_len=longest, tiers=tiers)

    def _budget(self, format_name: str) -> MemoryPlan:
        device, page_size = self._device, self._config.page_size
        format = model_shapes(self._spec, self._dtype, page_size, format_name).kv_format
        if self._drafting:
            model_shapes(self._drafting[0].spec, self._dtype, page_size, format_name)  # it may refuse the format too
        if (available := device.available_memory()) < 0:
            raise StartupError(f"the weights alone need {format_bytes(sum(self._memory.values()))}")
        host_memory = available if device.torch_device.type == "cpu" else self._host_memory
        if cache := self._experts:
            host_memory -= self._resolved.expert_sizing.count_on_host(cache, host_memory) * cache.slot_bytes
        layouts = self._model.cache_groups(page_size, format)
        return MemoryPlan(self._resolved, self._model, self._kernels, self._drafting, layouts, format, host_memory)

    def _count_contexts(
        self, device: Division, budget: MemoryPlan, groups: list[AnyGroup], context: int
    ) -> dict[str, Room]:
        pages, page_size = groups[budget.main].pages_for(context), self._config.page_size
        prefilling = [group.pages_to_prefill(pages) for group in groups]  # one context does, while the others decode
        decoding = [group.pages_to_decode(pages) for group in groups]
        kept = [count if group.needs(pages) else 0 for group, count in zip(groups, decoding, strict=True)]
        if hisparse := self._resolved.hisparse:
            prefilling[budget.main] = decoding[budget.main] = hisparse.pages_to_decode(context)

        def room(division: Division, first: list[int], others: list[int]) -> Room:
            pairs = list(zip(first, others, strict=True))
            count = most(division.nbytes, lambda n: division.holds([one + (n - 1) * each for one, each in pairs]))
            return Room(
                count * context if division.slabs else max(pool.size for pool in division.pools) * page_size, count
            )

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
        model, size = lay_out(build, folder, replace(self._config, quantization=quantization), kernels, self._dtype)
        self._memory[part] = len(self._device.allocate(size))
        return model

    def _lay_out_target(self) -> Model:
        def build(weights: Weights) -> Model:
            self._experts = weights.expert_cache
            return build_target(self._spec, weights)

        arguments = build, self._resolved.folder, self._config, self._kernels, self._dtype
        model, size = lay_out(*arguments)
        if self._resolved.expert_sizing.is_needed(size):
            model, size = lay_out(*arguments, offloads_experts=True)
        if cache := self._experts:
            cache.outline(cache.experts)
            cache.source = FromHost(cache.slots, cache.slots.memory)
        self._memory["weights"] = len(self._device.allocate(size))
        return model

    def _lay_out_drafter(self) -> tuple[Drafter, Kernels] | None:
        setup = self._resolved.speculation
        if not (recipe := setup.recipe):
            return None
        kernels = self._kernels_for(recipe.spec)
        build = partial(setup.build_drafter, self._model)
        return self._lay_out("drafter", build, setup.folder, kernels, setup.config.quantization), kernels

    def _kernels_for(self, spec: ModelSpec) -> Kernels:
        return _kernels_for(self._config, self._device, model_shapes(spec, self._dtype, self._config.block_size))


def plan_encoder(config: EngineConfig, recipe: Recipe, device: MetaDevice) -> CapacityPlan:
    """It keeps no KV, so its one format is "none"."""
    resolved = ResolvedEncoder(config, recipe, device)
    kernels = _kernels_for(config, device, resolved.shapes)
    model, weights = lay_out(resolved.build, resolved.folder, config, kernels, resolved.dtype)
    memory = {"weights": weights, "arena": resolved.arena_bytes(model, kernels)}
    refusal = f"it needs {format_bytes(sum(memory.values()))}" if sum(memory.values()) > device.memory else None
    return CapacityPlan(
        architecture=resolved.spec.architecture,
        model_impl="native",
        device=device.name,
        device_memory=device.memory,
        backend=kernels.name,
        dtype=str(resolved.dtype).removeprefix("torch."),
        max_num_seqs=resolved.sequences,
        max_num_batched_tokens=resolved.step_tokens,
        context=resolved.context,
        weights=weights,
        formats=[FormatPlan(kv_cache_dtype="none", refusal=refusal, max_model_len=resolved.context, memory=memory)],
    )


def _kernels_for(config: EngineConfig, device: MetaDevice, shapes: Shapes) -> Kernels:
    """A back end decides how weights are packed, and how much scratch memory a step needs."""
    if config.attention_backend == "reference":
        return ReferenceKernels()
    try:
        if not isinstance(device, MetaGpu):
            return load_backend("cpu", device, shapes)
        from spillgate.kernels.cuda.attention import Card
        from spillgate.kernels.cuda.triton_backend import TritonKernels  # FlashInfer's back end has its sizes

        return TritonKernels(shapes.kv_heads, Card(device.processors, device.capability))
    except (ModuleNotFoundError, UnavailableError) as error:
        logger.warning("The kernels' scratch memory is left out, as they cannot be loaded here: %s", error)
        return ReferenceKernels()
