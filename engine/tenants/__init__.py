"""Several models on one device, within one budget of bytes."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import cast

from torch import Tensor

from spillgate.engine.checkpoints.hub import expand_home
from spillgate.engine.config import EngineConfig
from spillgate.engine.devices import machine, open_device
from spillgate.engine.devices.base import OwnMemory, Sleepable
from spillgate.engine.encoder_engine import EncoderEngine
from spillgate.engine.engine import Engine
from spillgate.engine.errors import StartupError, format_bytes
from spillgate.engine.offload.format import cache_folder
from spillgate.engine.startup import sizing
from spillgate.engine.startup.experts import OffloadedExperts
from spillgate.engine.startup.loading import SameWeights
from spillgate.engine.startup.memory import Division, MemoryPlan, SlabDivision, most
from spillgate.engine.startup.ranks import SingleRank
from spillgate.engine.tenants.budget import Budget
from spillgate.engine.tenants.parts import KVMemory, ParkedWeights, SpareSlots, Whole
from spillgate.engine.tenants.tenant import Tenant

logger = logging.getLogger(__name__)

AnyEngine = Engine | EncoderEngine | Tenant

_CPU_SHARE = 0.8  # of the memory available
_HOST_TIER_SHARE = 1 / 8  # of a CPU's budget, where warm KV waits
_KEPT = "buffers", "graphs", "libraries"  # recorded steps need these to stay as they are


@contextmanager
def open_engines(configs: Sequence[EngineConfig], budget: int | None = None) -> Iterator[Sequence[AnyEngine]]:
    """One model with no `budget` has the device to itself. Raises StartupError."""
    if len(configs) == 1 and not budget:
        recipe = configs[0].read_recipe()
        with EncoderEngine(configs[0], recipe) if recipe and not recipe.is_causal else Engine(configs[0]) as engine:
            yield [engine]
    else:
        with ExitStack() as resources:
            yield _House(configs, budget, resources).open()


class _Seat(SingleRank):
    """Start-up, with a KV pool that takes its memory only as it is used."""

    kv: KVMemory | None = None
    room = 0

    def place_kv(self, plan: MemoryPlan, pages: int) -> tuple[Division, Tensor]:
        if not (self.config.kv_cache_memory_bytes or self.config.num_gpu_blocks_override):
            pages = max(1, min(self.room // sum(plan.page_bytes), sizing.MOST_PAGES))
        self.kv = KVMemory(SlabDivision(plan.page_bytes, pages, bool(self.config.num_gpu_blocks_override)), self.device)
        return self.kv.division, self.kv.memory


class _House:
    def __init__(self, configs: Sequence[EngineConfig], asked: int | None, resources: ExitStack) -> None:
        for config in configs:
            if config.layout.size > 1 or config.hisparse_config is not None:
                what = "--hisparse-config" if config.layout.size == 1 else "more than one rank"
                raise StartupError(f"--models and --memory-budget cannot be combined with {what}")
        self._configs, self._resources = configs, resources
        self._device = device = resources.enter_context(closing(open_device(configs[0].device)))
        self._on_cpu = device.torch_device.type == "cpu"
        if asked and asked > (available := device.available_memory()):
            raise StartupError(f"--memory-budget is {format_bytes(asked)}, but {format_bytes(available)} is available")
        share = configs[0].gpu_memory_utilization or (_CPU_SHARE if self._on_cpu else None)
        self._budget = Budget(asked or device.allowed_memory(share))
        self._readers = resources.enter_context(ThreadPoolExecutor(4, "spillgate-weights"))
        self._mover = ThreadPoolExecutor(1, "spillgate-models")

    def open(self) -> list[Tenant]:
        recipes = [config.read_recipe() for config in self._configs]
        encoders = [recipe if recipe and not recipe.is_causal else None for recipe in recipes]
        decoders = [config for config, recipe in zip(self._configs, encoders, strict=True) if not recipe]
        host_tier, tenants = self._host_bytes() // max(1, len(decoders)), []
        self._unclaimed = self._budget.capacity - self._on_cpu * host_tier * len(decoders)
        for config, recipe in zip(self._configs, encoders, strict=True):
            with _naming(config):
                if recipe:
                    own = replace(config, kv_disk_dir=None, kv_disk_size=None, kv_store_url=None)
                    tenants.append(self._house(lambda seat: EncoderEngine(seat.config, recipe, seat.device), own))  # noqa: B023
                else:
                    own = _with_tiers(config, host_tier, decoders)
                    tenants.append(self._house(lambda seat: Engine(seat.config, seat), own))
        self._resources.callback(self._mover.shutdown)  # before the engines close
        for config, tenant in zip(self._configs, tenants, strict=True):
            with _naming(config):
                self._fit(config, tenant)
        self._device.settle()
        budget = format_bytes(self._budget.capacity)
        logger.info("The models share %s. The size given for a KV pool is the most that it can grow to.", budget)
        return tenants

    def _host_bytes(self) -> int:
        """For the host tiers of all."""
        config = self._configs[0]
        if self._on_cpu and config.kv_offloading_size is None:
            return int(self._budget.capacity * _HOST_TIER_SHARE)
        return sizing.host_bytes(config, self._device.tuning, machine.available_memory(), page_bytes=1)

    def _house(self, start: Callable[[_Seat], Engine | EncoderEngine], config: EngineConfig) -> Tenant:
        budget, device = self._budget, self._device.sibling()
        seat = _Seat(config, device, self._resources.enter_context(ExitStack()))
        seat.room, device.budget = budget.capacity, self._unclaimed
        # On a GPU, start-up needs room for its trial steps too.
        device.make_room = lambda weights: self._make_room(weights + (not self._on_cpu) * (budget.capacity // 8))
        engine = start(seat)
        self._resources.callback(engine.close)
        device.make_room = None

        memory, host = engine.info.memory, engine.stats().tiers.get("host")
        budget.set_aside += (kept := sum(memory.get(name, 0) for name in _KEPT))
        self._unclaimed -= kept
        budget.set_aside += host.capacity_bytes if host and self._on_cpu else 0
        parked, rest = [], list[Sleepable]()
        for each in engine.sleepables:
            if isinstance(each, SameWeights) and each.is_own:
                parked.append(ParkedWeights(each, device, _parking_folder(self._configs[0]), self._readers))
                self._resources.callback(parked[-1].close)
            elif not (seat.kv and isinstance(each, OwnMemory) and each.memory is seat.kv.memory):
                rest.append(each)
        scratch = sum(memory.values()) - memory.get("kv_cache", 0) - kept - sum(each.nbytes for each in parked)
        slots = next((SpareSlots(each, device.granule) for each in rest if isinstance(each, OffloadedExperts)), None)
        scratch -= slots.most if slots else 0
        tenant = Tenant(engine, [Whole(rest, scratch), *parked], seat.kv, budget, self._mover)
        tenant.slots = slots
        self._resources.callback(tenant.leave)
        self._make_room(tenant.held)
        budget.holders.append(tenant)
        return tenant

    def _make_room(self, nbytes: int) -> None:
        for giver in self._budget.reclaim(nbytes, None):
            cast(Tenant, giver).settle()

    def _fit(self, config: EngineConfig, tenant: Tenant) -> None:
        """Each must be able to run its longest request, once the others have given all that they can."""
        budget, kv, info = self._budget, tenant.kv, tenant.info
        own = sum(part.nbytes for part in tenant.parts) + (tenant.slots.most if tenant.slots else 0)
        room, pages = budget.capacity - budget.set_aside - own, 1
        if kv:
            kv.limit(room)
            groups = cast(Engine, tenant.engine).scheduler.cache.groups
            wanted = -(-info.max_model_len // info.block_size)
            pages = most(wanted, lambda count: kv.slabs_to_admit(groups, count * info.block_size) <= kv.slabs.most)
        if room < 0 or not pages:
            raise StartupError(
                f"it needs {format_bytes(own)} and some KV, and the models keep {format_bytes(budget.set_aside)} of "
                f"buffers and host tiers, but the budget is {format_bytes(budget.capacity)}; raise --memory-budget, "
                "or quantize it"
            )
        if kv:
            tenant.info = replace(
                info,
                max_model_len=sizing.fit_context(config, info.max_model_len, pages * info.block_size),
                num_blocks=info.num_blocks * kv.slabs.most * kv.slabs.size // kv.division.nbytes,
                memory=info.memory | {"kv_cache": kv.slabs.most * kv.slabs.size},
            )


def _with_tiers(config: EngineConfig, host_bytes: int, models: list[EngineConfig]) -> EngineConfig:
    """Its even share of the tiers below. The first keeps the folder in which it would be alone."""
    if config.kv_disk_dir and config.kv_disk_size:
        before = [each.model for each in takewhile(lambda each: each is not config, models)]
        name = f"model-{hashlib.sha256(os.fsencode(config.model)).hexdigest()[:16]}-{before.count(config.model)}"
        folder = str(Path(config.kv_disk_dir, name)) if before else config.kv_disk_dir
        config = replace(config, kv_disk_dir=folder, kv_disk_size=config.kv_disk_size / len(models))
    return replace(config, kv_offloading_size=host_bytes / sizing.GIB * config.enable_prefix_caching)


def _parking_folder(config: EngineConfig) -> Path:
    """Not the temporary folder, which may be memory."""
    return expand_home(config.kv_disk_dir) if config.kv_disk_dir else cache_folder()


@contextmanager
def _naming(config: EngineConfig) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{config.model}: {error}") from error
