"""Builds the engine's parts from a config, in the order that memory must be claimed."""

import gc
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from spillgate.engine import sizing
from spillgate.engine.api import EngineInfo
from spillgate.engine.arena import Arena
from spillgate.engine.backends import choose_backend, model_shapes
from spillgate.engine.calibration import calibrated_groups
from spillgate.engine.config import EngineConfig
from spillgate.engine.devices.base import Device, is_out_of_memory
from spillgate.engine.errors import StartupError
from spillgate.engine.hisparse import HiSparse
from spillgate.engine.kv.cache import KVCache
from spillgate.engine.kv.group import Group
from spillgate.engine.kv.identity import Digests, identity
from spillgate.engine.kv.offload import Offload
from spillgate.engine.kv.pool import PagePool
from spillgate.engine.loading import Loaded, expects_quantized, fetch_description
from spillgate.engine.models.generation import load_generation_defaults
from spillgate.engine.remote.lobby import Lobby
from spillgate.engine.residents import OwnMemory, Resident
from spillgate.engine.runner.inputs import Capacity
from spillgate.engine.runner.runner import Runner
from spillgate.engine.runner.workspace import Workspace
from spillgate.engine.scheduler import Scheduler
from spillgate.engine.speculation.setup import SpeculationSetup
from spillgate.engine.speculation.speculator import Speculator
from spillgate.engine.target import describe_target, load_target


class Parts(NamedTuple):
    info: EngineInfo
    scheduler: Scheduler
    runner: Runner
    speculator: Speculator | None
    hisparse: HiSparse | None
    residents: list[Resident]  # the weights, then the KV pools
    lobby: Lobby


def start(config: EngineConfig, device: Device, resources: ExitStack) -> Parts:
    try:
        return _Startup(config, device, resources).run()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise StartupError(
            f"the device ran out of memory at start-up; lower --gpu-memory-utilization, or {sizing.SHRINK_STEPS}"
        ) from error


class _Startup:
    def __init__(self, config: EngineConfig, device: Device, resources: ExitStack) -> None:
        self.config, self.device = config, device
        self.offload = Offload(config, device, resources)
        self.memory: dict[str, int] = {}
        self.capture_seconds = 0.0

        folder = fetch_description(config)
        self.spec = spec = describe_target(folder, config)
        self.defaults = load_generation_defaults(folder, config, spec.vocab_size)
        self.speculation = SpeculationSetup(config, device, folder, spec)
        self.context = sizing.wanted_context(config, spec)
        self.limits = limits = sizing.choose_limits(config, device.tuning, self.speculation.longest)
        self.hisparse = None
        if config.hisparse_config is not None:
            self.hisparse = HiSparse(config, spec, self.speculation.longest, limits.tokens)
        self.dtype = dtype = sizing.choose_dtype(config, spec, device.tuning)
        shapes = model_shapes(spec, dtype, config.block_size, config.kv_cache_dtype)
        shapes = replace(shapes, weight_bits=(16, 8, 4)) if expects_quantized(folder, config) else shapes
        self.kernels, self.failed = choose_backend(config, device, shapes)

        target = load_target(spec, folder, config, device, self.kernels, dtype)
        self.residents = [target.resident]
        self.memory["weights"], self.quantization = target.nbytes, target.quantization
        groups = target.model.cache_groups(config.block_size, shapes.kv_format)
        self.groups = calibrated_groups(target.model, self.kernels, device, groups)
        self.shapers: list[list[Loaded[Any]]] = [[target] for _ in self.groups]  # the models behind each group's bytes
        self.drafter, drafting = None, None
        if loaded := self.speculation.load_drafter(target.model, self.kernels, dtype):
            drafter, draft_kernels = loaded
            self.drafter, drafting = drafter.model, (drafter.model, draft_kernels)
            self.memory["drafter"] = drafter.nbytes
            self.residents.append(drafter.resident)
            self.groups.append(drafter.model.cache_group(self.groups[0]))
            self.shapers.append([target, drafter] if drafter.model.follows_target else [drafter])

        self.page_bytes = sum(group.nbytes for group in self.groups)
        self.host_bytes = self.offload.host_bytes(self.page_bytes)
        if self.hisparse:
            self.hisparse.check_host(self.context, self.page_bytes, self.host_bytes)
        self.offload.open_tiers(self._identify_groups)
        bound = sizing.buffered_context(config, device, self.context, self.page_bytes)
        capacity = Capacity(limits.tokens, limits.sequences, limits.samples, bound, config.block_size, len(self.groups))
        if self.hisparse:
            capacity = replace(capacity, context=self.context, hot_rows=self.hisparse.hot_rows)
        self.workspace = Workspace(target.model, self.kernels, drafting, self.groups, capacity)
        self.memory["buffers"], self.memory["arena"] = self.workspace.measure()

    def run(self) -> Parts:
        config = self.config
        count, block = self.host_bytes // self.page_bytes, self.offload.allocate(self.host_bytes)
        self.host_pools = [] if block is None else block.split([count * group.nbytes for group in self.groups])
        pages = [self._count_pages()] * len(self.groups)
        if self.hisparse:
            pages = self.hisparse.split(pages[0], self.groups, self.context, self.host_bytes)
        context = sizing.fit_context(config, self.context, pages[-1] * config.block_size)
        memories = self._allocate_pools(pages)
        self.memory["kv_cache"] = sum(map(len, memories))
        runner = self._build_runner(memories)
        self._record(runner)
        if self.device.tuning.reserve:
            runner.rehearse()
        groups = [Group(PagePool(count), group.nbytes) for count, group in zip(pages, self.groups, strict=True)]
        groups[-1].lags = bool(self.drafter and not self.drafter.follows_target)
        on_device = [(each.pool, held.view(each.pool.size, -1)) for each, held in zip(groups, memories, strict=True)]
        tiers = self.offload.build(on_device, [(PagePool(count), each.view(count, -1)) for each in self.host_pools])
        if self.hisparse and runner.tally:
            groups[0] = self.hisparse.build(tiers.links[0], self.groups[0], runner.tally)
        info = EngineInfo(
            architecture=self.spec.architecture,
            device=self.device.name,
            backend=self.kernels.name,
            failed_backends=self.failed,
            dtype=str(self.dtype).removeprefix("torch."),
            quantization=self.quantization,
            kv_cache_dtype=self.groups[0].format.name,
            vocab_size=self.spec.vocab_size,
            max_model_len=context,
            max_num_seqs=self.limits.sequences,
            max_num_batched_tokens=self.limits.tokens,
            block_size=config.block_size,
            num_blocks=pages[0],
            memory=self.memory,
            graphs=len(runner.graphs),
            capture_seconds=self.capture_seconds,
            eos_token_ids=self.defaults.eos_token_ids,
            sampling_defaults=self.defaults.sampling,
            speculation=self.speculation.describe(),
            selected_tokens=self.spec.sparsity.selected if self.spec.sparsity else None,
            hot_rows=self.hisparse.hot_rows if self.hisparse else None,
        )
        pacer = sizing.choose_pacer(config, self.device.tuning, self.limits)
        scheduler = Scheduler(KVCache(config.block_size, groups, tiers), self.limits, pacer)
        speculator = self.speculation.build(scheduler, self.drafter, runner.drafter)
        residents = [*self.residents, *(OwnMemory(self.device, memory) for memory in memories)]
        return Parts(info, scheduler, runner, speculator, self.hisparse, residents, self.offload.lobby)

    def _identify_groups(self, known: Digests) -> list[bytes]:
        identities = []
        for index, (group, models) in enumerate(zip(self.groups, self.shapers, strict=True)):
            digests = [digest for model in models for digest in model.sources.digests(known)]
            label = "; ".join(model.label for model in models if model is models[0] or model.quantization)
            facts = {"files": digests, "weights": label, "group": index, **group.describe()}
            identities.append(identity(facts | ({"rows": self.groups[0].describe()} if self.spec.sparsity else {})))
        return identities

    def _count_pages(self) -> int:
        device, share = self.device, self.config.gpu_memory_utilization
        if reserve := device.tuning.reserve:
            # Graphs hold the pool's address, so what they and the libraries take is measured on a one-page runner.
            before = device.available_memory()
            trial = self._build_runner(self._allocate_pools([1] * len(self.groups)))
            trial.rehearse()
            warm = device.available_memory()
            self._record(trial)
            allowed, available = device.allowed_memory(share), device.available_memory()
            self.memory["libraries"] = max(0, before - warm - self.memory["buffers"] - self.memory["arena"])
            self.memory |= {"graphs": max(0, warm - available), "reserve": reserve}
            del trial
            gc.collect()
            device.available_memory()  # hands the trial's memory back
            set_aside = reserve
        else:
            allowed, available = device.allowed_memory(share), device.available_memory()
            set_aside = self.memory["buffers"] + self.memory["arena"]
        return sizing.share_out(self.config, device, self.page_bytes, self.host_bytes, allowed, available, set_aside)

    def _allocate_pools(self, pages: list[int]) -> list[Tensor]:
        return [self.device.allocate(count * group.nbytes) for count, group in zip(pages, self.groups, strict=True)]

    def _build_runner(self, pools: list[Tensor]) -> Runner:
        static = Arena(self.device.allocate(self.memory["buffers"]))
        stages = self.workspace.build(static, pools, self.host_pools[0] if self.hisparse else None)
        return Runner(self.device, self.kernels, *stages, self.device.allocate(self.memory["arena"]))

    def _record(self, runner: Runner) -> None:
        if not self.config.enforce_eager:
            began = time.perf_counter()
            runner.record()
            self.capture_seconds += time.perf_counter() - began
