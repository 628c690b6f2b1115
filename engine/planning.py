"""Start-up's memory sum, done from config.json alone on tensors that have no memory."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from spillgate.engine import sizing
from spillgate.engine.arena import endless_arena
from spillgate.engine.backends import load_backend, model_shapes
from spillgate.engine.config import WEIGHT_BITS, EngineConfig
from spillgate.engine.devices.imagined import ImaginedDevice, ImaginedGpu
from spillgate.engine.errors import StartupError
from spillgate.engine.hisparse import HiSparse
from spillgate.engine.kv.layout import PageLayout
from spillgate.engine.kv.page_files import size_on_disk
from spillgate.engine.loading import expects_quantized, fetch_description
from spillgate.engine.models.checkpoint import open_checkpoint
from spillgate.engine.models.decoder import Decoder
from spillgate.engine.models.drafters.base import Drafter
from spillgate.engine.models.drafters.loading import read_drafter
from spillgate.engine.models.sparse import sparsified
from spillgate.engine.models.spec import ModelSpec, load_spec
from spillgate.engine.models.weights import Weights
from spillgate.engine.runner.inputs import Capacity
from spillgate.engine.runner.workspace import Workspace
from spillgate.engine.speculation.config import parse_speculative_config
from spillgate.engine.speculation.setup import SpeculationSetup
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
        folder = fetch_description(config)
        self._spec = spec = sparsified(load_spec(folder), config.sparse_attention_tokens)
        longest_draft = SpeculationSetup(config, device, folder, spec).longest
        self._context = sizing.wanted_context(config, spec)
        self._limits = sizing.choose_limits(config, device.tuning, longest_draft)
        self._hisparse = None
        if config.hisparse_config is not None:
            self._hisparse = HiSparse(config, spec, longest_draft, self._limits.tokens)
        self._dtype = sizing.choose_dtype(config, spec, device.tuning)
        expects_quantized(folder, config)  # refuses a scheme that the checkpoint lacks
        self._kernels = self._kernels_for(spec)
        self._memory: dict[str, int] = {}
        self._model = self._lay_out("weights", partial(Decoder, spec), folder, self._kernels, config.quantization)
        self._drafting = self._lay_out_drafter(folder)

    def plan(self, context: int | None) -> CapacityPlan:
        if (context := context or self._context) > self._context:
            raise StartupError(f"--context {context} is more than the longest that would be served, {self._context}")
        return CapacityPlan(
            architecture=self._spec.architecture,
            device=self._device.name,
            device_memory=self._device.memory,
            backend=self._kernels.name,
            dtype=str(self._dtype).removeprefix("torch."),
            max_num_seqs=self._limits.sequences,
            max_num_batched_tokens=self._limits.tokens,
            context=context,
            weights=sum(self._memory.values()),
            formats=[self._plan_format(name, context) for name in (PLAIN.name, *QUANTIZED)],
        )

    def _plan_format(self, name: str, context: int) -> FormatPlan:
        plan, memory, page_size = FormatPlan(kv_cache_dtype=name), dict(self._memory), self._config.block_size
        try:
            groups = self._cache_groups(name)
            page_bytes = sum(group.nbytes for group in groups)
            plan = replace(plan, bytes_per_token=page_bytes / page_size, memory=memory)
            pages, host_bytes = self._size_pools(groups, memory)
            longest = sizing.longest_context(self._config, self._context, pages[-1] * page_size)
        except StartupError as error:
            return replace(plan, refusal=str(error))

        disk_bytes = int((self._config.kv_disk_size or 0) * sizing.GIB)
        on_disk = disk_bytes // sum(size_on_disk(group.nbytes) for group in groups)
        counts = {"device": pages[-1], "host": host_bytes // page_bytes, "disk": on_disk}
        # A context that is too long to run never reaches the lower tiers.
        tiers = {
            tier: Room(count * page_size, count // -(-context // page_size) if context <= longest else 0)
            for tier, count in counts.items()
            if count
        }
        if self._hisparse:
            device, decoding = tiers["device"], pages[0] // self._hisparse.pages_to_decode(context)
            tiers["device"] = replace(device, contexts=min(device.contexts, decoding))
        return replace(plan, max_model_len=longest, tiers=tiers)

    def _cache_groups(self, format: str) -> list[PageLayout]:
        page_size = self._config.block_size
        groups = self._model.cache_groups(page_size, model_shapes(self._spec, self._dtype, page_size, format).kv_format)
        if self._drafting:
            model_shapes(self._drafting[0].spec, self._dtype, page_size, format)  # it may refuse the format too
            groups.append(self._drafting[0].cache_group(groups[0]))
        return groups

    def _size_pools(self, groups: list[PageLayout], memory: dict[str, int]) -> tuple[list[int], int]:
        """Each group's pages on the device, and the host pool's bytes. Adds what it takes to `memory`."""
        config, device, limits, hisparse = self._config, self._device, self._limits, self._hisparse
        if (available := device.available_memory()) < 0:
            raise StartupError(f"the weights alone need {sizing.size(sum(memory.values()))}")
        page_bytes = sum(group.nbytes for group in groups)
        host_memory = available if device.torch_device.type == "cpu" else self._host_memory
        host_bytes = sizing.host_bytes(config, device.tuning, host_memory, page_bytes)
        bound = sizing.buffered_context(config, device, self._context, page_bytes)
        capacity = Capacity(limits.tokens, limits.sequences, limits.samples, bound, config.block_size, len(groups))
        if hisparse:
            hisparse.check_host(self._context, page_bytes, host_bytes)
            capacity = replace(capacity, context=self._context, hot_rows=hisparse.hot_rows)
        buffers, arena = Workspace(self._model, self._kernels, self._drafting, groups, capacity).measure()
        reserve = device.tuning.reserve
        memory |= {"buffers": buffers, "arena": arena} | ({"reserve": reserve} if reserve else {})

        allowed = device.allowed_memory(config.gpu_memory_utilization)
        count = sizing.share_out(config, device, page_bytes, host_bytes, allowed, available, buffers + arena + reserve)
        pages = hisparse.split(count, groups, self._context, host_bytes) if hisparse else [count] * len(groups)
        memory["kv_cache"] = sum(count * group.nbytes for count, group in zip(pages, groups, strict=True))
        return pages, host_bytes

    def _lay_out(
        self, part: str, build: Callable[[Weights], M], folder: Path, kernels: Kernels, quantization: str | None
    ) -> M:
        checkpoint = open_checkpoint(folder, replace(self._config, load_format="dummy"), torch.device("meta"))
        blob, bits = endless_arena(), WEIGHT_BITS.get(quantization or "")
        model = build(Weights(blob, kernels, self._dtype, checkpoint, fill=False, bits=bits))
        self._memory[part] = len(self._device.allocate(blob.peak))
        return model

    def _lay_out_drafter(self, folder: Path) -> tuple[Drafter, Kernels] | None:
        settings = parse_speculative_config(self._config.speculative_config or {"method": "none"})
        if settings.method in ("none", "ngram"):
            return None
        if settings.model:
            folder = fetch_description(replace(self._config, model=settings.model, revision=settings.revision))
        recipe = read_drafter(folder, settings.method, self._spec)
        kernels = self._kernels_for(recipe.spec)
        quantization = settings.quantization or self._config.quantization
        drafter = self._lay_out(
            "drafter", lambda weights: recipe.build(weights, self._model), folder, kernels, quantization
        )
        return drafter, kernels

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
