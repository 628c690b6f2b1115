"""Builds the engine's parts from a config, in the order that memory must be claimed."""

import gc
import time
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spillgate.engine.api import EngineInfo
from spillgate.engine.checkpoints.fingerprint import stamp_samples
from spillgate.engine.checkpoints.generation import load_generation_defaults
from spillgate.engine.devices import machine
from spillgate.engine.devices.arena import Arena
from spillgate.engine.devices.base import OwnMemory, Sleepable, is_out_of_memory
from spillgate.engine.errors import StartupError
from spillgate.engine.images import ImageRules
from spillgate.engine.kv.manager import KVCacheManager
from spillgate.engine.models.cache_layout import PageLayout
from spillgate.engine.models.parts import LongRope
from spillgate.engine.models.sharding import ShardedDim
from spillgate.engine.offload.connector import KVConnector
from spillgate.engine.offload.format import Digests, identity
from spillgate.engine.runner.images import ImageRows
from spillgate.engine.runner.runner import Runner
from spillgate.engine.scheduler.adapters import AdapterQueue
from spillgate.engine.scheduler.scheduler import Scheduler
from spillgate.engine.speculation.speculator import Speculator
from spillgate.engine.startup import sizing
from spillgate.engine.startup.backends import check_products
from spillgate.engine.startup.calibration import calibrated_groups
from spillgate.engine.startup.engram import engram_facts, keep_tables
from spillgate.engine.startup.experts import OffloadedExperts, prepare_experts
from spillgate.engine.startup.hisparse import HiSparse
from spillgate.engine.startup.loading import Loaded
from spillgate.engine.startup.memory import MemoryPlan, bounded_bytes
from spillgate.engine.startup.offload import Pages
from spillgate.engine.startup.ranks import SingleRank
from spillgate.engine.startup.resolve import ResolvedConfig, load_models
from spillgate.engine.vision.finding import NoImages


class Parts(NamedTuple):
    info: EngineInfo
    scheduler: Scheduler
    runner: Runner
    speculator: Speculator | None
    hisparse: HiSparse | None
    sleepables: list[Sleepable]  # the weights, the arena, then the KV memory
    connector: KVConnector | None  # to a store or to peers
    long_rope: LongRope | None
    image_rules: ImageRules | None
    adapters: AdapterQueue | None
    experts: OffloadedExperts | None


def start(rank_setup: SingleRank) -> Parts:
    try:
        with rank_setup.starting():
            return _Startup(rank_setup).run()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise StartupError(
            f"the device ran out of memory at start-up; lower --gpu-memory-utilization, or {sizing.SHRINK_STEPS}"
        ) from error


class _Startup:
    def __init__(self, rank_setup: SingleRank) -> None:
        self.rank_setup = rank_setup
        self.config, self.device = config, device = rank_setup.config, rank_setup.device
        self.offload = rank_setup.open_offload()
        self.capture_seconds = 0.0

        self.resolved = resolved = ResolvedConfig(config, device, rank_setup.shard)
        self.defaults = load_generation_defaults(
            resolved.folder,
            config.tokenizer_source,
            resolved.spec.vocab_size,
            config.override_generation_config or {},
            neutral=config.generation_config == "vllm",
        )
        shapes, self._engram = resolved.shapes(), engram_facts(resolved.spec)
        self.kernels, self.failed, target, loaded = load_models(resolved)
        self.target = target
        self.find_faults = prepare_experts(
            target.experts, target.model, resolved.limits.sequences, device, rank_setup.resources
        )
        # Two fine-tunes have one config.json. Samples tell them apart, with no need to read the others' shards.
        models: dict[str, Loaded[Any]] = {"model": target}
        models |= {"drafter": loaded[0]} if loaded else {}
        hashes = {
            f"the hash of the {name}'s weights": stamp_samples(each.sources.paths)[:12] for name, each in models.items()
        }
        self._weights_hash = hashes["the hash of the model's weights"]
        rank_setup.agree({"the back end": self.kernels.name.partition("-")[0]} | resolved.describe() | hashes)
        self.sleepables, self.memory = [target.resident], {"weights": target.nbytes}
        layouts = target.model.cache_groups(config.page_size, shapes.kv_format)
        layouts = calibrated_groups(target.model, self.kernels, device, layouts)
        self._adopt_stored_centers(layouts)
        self.shapers: list[list[Loaded[Any]]] = [[target] for _ in layouts]  # the models behind each group's bytes
        self.drafter, drafting = None, None
        if loaded:
            drafter, draft_kernels = loaded
            self.drafter, drafting = drafter.model, (drafter.model, draft_kernels)
            self.memory["drafter"] = drafter.nbytes
            self.sleepables.append(drafter.resident)
            self.shapers.append([target, drafter] if drafter.model.follows_target else [drafter])

        if resolved.tower and not rank_setup.mesh.engine.rank:  # the others are sent its output
            try:
                resolved.tower.load(device.torch_device)
                self.memory["vision_tower"] = resolved.tower.nbytes
                self.sleepables.append(resolved.tower)
            except NoImages as reason:
                resolved.drop_tower(reason)

        self.host_memory = host_memory = machine.available_memory()
        self.budget = MemoryPlan(resolved, target.model, self.kernels, drafting, layouts, shapes.kv_format, host_memory)
        self.memory |= self.budget.memory
        for kernels, calls in self.budget.largest.calls.items():
            check_products(kernels, device, calls)
            self.failed += tuple(name for name in kernels.fast_paths.failed if name not in self.failed)
        self.offload.open_tiers(self._identify_groups)

    def run(self) -> Parts:
        config, resolved, budget, hisparse = self.config, self.resolved, self.budget, self.resolved.hisparse
        if experts := self.target.experts:
            slots = resolved.expert_sizing.count_slots(experts.cache, sum(self.memory.values()))
            self.memory["experts"] = experts.open_slots(slots)
            self.sleepables.append(experts)
        self.on_host: list[Pages] = []
        if host := budget.divide_host():
            self.on_host = list(zip(host.pools, host.views(self.offload.copier.allocate(host.nbytes)), strict=True))
        division, memory = self.rank_setup.place_kv(budget, self._count_pages())
        groups = budget.groups(division)
        context = sizing.fit_context(config, resolved.context, budget.longest_context(division, groups))
        self.memory["kv_cache"] = division.nbytes
        on_cpu = memory.is_cpu * (len(memory) + self.memory.get("experts", 0))
        keep_tables(self.target.model, self.host_memory - (host.nbytes if host else 0) - on_cpu)
        runner = self._build_runner(division.views(memory))
        self._record(runner)
        runner.find_faults = self.find_faults
        runner.images = ImageRows(resolved.tower, self.device) if resolved.tower else None
        if self.device.tuning.reserve:
            runner.warm_up()
        on_device = list(zip(division.pools, division.views(memory), strict=True))
        tiers = self.offload.build(on_device, self.on_host, budget.pieces)
        if hisparse and runner.hisparse_counters:
            groups[budget.main] = hisparse.build(
                tiers.links[budget.main], budget.layouts[budget.main], runner.hisparse_counters
            )
        spec, limits = resolved.spec, resolved.limits
        info = EngineInfo(
            task=resolved.recipe.task if resolved.recipe else "generate",
            architecture=spec.architecture,
            model_impl="native" if spec.native else "transformers",
            device=self.device.name,
            backend=self.kernels.name,
            failed_backends=self.failed,
            dtype=str(resolved.dtype).removeprefix("torch."),
            quantization=self.target.quantization,
            kv_cache_dtype=budget.layouts[budget.main].format.name,
            weights=self._weights_hash,
            vocab_size=spec.vocab_size,
            max_model_len=context,
            max_num_seqs=limits.sequences,
            max_num_batched_tokens=limits.tokens,
            block_size=config.page_size,
            num_blocks=division.pools[budget.main].size,
            bytes_per_context=bounded_bytes(groups, context),
            memory=self.memory,
            graphs=len(runner.graphs),
            capture_seconds=self.capture_seconds,
            eos_token_ids=self.defaults.eos_token_ids,
            sampling_defaults=self.defaults.sampling,
            suppressed_token_ids=self.defaults.suppressed_token_ids,
            stop_strings=self.defaults.stop_strings,
            max_tokens_limit=self.defaults.max_tokens_limit,
            speculation=resolved.speculation.describe(),
            selected_tokens=spec.selected,
            hot_rows=hisparse.hot_rows if hisparse else None,
            experts=experts.describe() if experts else None,
            no_images=resolved.no_images,
        )
        pacer = sizing.choose_pacer(config, self.device.tuning, limits)
        cache = config.page_size, groups, tiers, division.slabs
        if lora := resolved.adapters:
            pool = on_device[budget.main][1]
            fitter = lora.fit(self.target.model, resolved.folder, pool.shape[1], bool(resolved.tower))
            loader = self.rank_setup.build_adapter_loader(fitter, pool)
            scheduler = Scheduler(lora.build_cache(loader, budget.main, budget.pieces, *cache), limits, pacer)
            adapters = AdapterQueue(scheduler, loader.identify, lora.default)
            info = replace(info, takes_adapters=True, adapters=lora.named)
        else:
            scheduler, adapters = Scheduler(KVCacheManager(*cache), limits, pacer), None
        speculator = resolved.speculation.build(scheduler, self.drafter, runner.drafter, self.memory)
        scratch = [OwnMemory(self.device, each) for each in (runner.graphs.memory, memory)]
        sleepables = self.rank_setup.begin(runner, [*self.sleepables, *scratch])
        connector = self.offload.connector
        info = replace(info, transfer_port=connector.transfer.port if connector.transfer else None)
        self.device.settle()
        connected = connector if connector.shared or connector.transfer else None
        rules = resolved.tower.processor.rules if resolved.tower else None
        return Parts(
            info,
            scheduler,
            runner,
            speculator,
            hisparse,
            sleepables,
            connected,
            spec.long_rope,
            rules,
            adapters,
            experts,
        )

    def _adopt_stored_centers(self, layouts: list[PageLayout]) -> None:
        """Any centers give right results, and pages are named by them, so all who share pages take the same."""
        if not (centers := [layout.key_centers for layout in layouts if layout.key_centers is not None]):
            return
        facts = {
            "samples": stamp_samples(self.target.sources.paths),  # the whole files' hashes come too late
            "weights": self.target.label,
            "groups": [layout.describe() | {"key_centers": None} for layout in layouts],
            "ranks": self.rank_setup.mesh.engine.size,
        }
        if (tensor := self.rank_setup.shard.size) < self.rank_setup.mesh.engine.size:  # so other ranks have each head
            facts["tensor"] = tensor, self.rank_setup.mesh.pipeline.size
        by_rank = self.rank_setup.gather(b"".join(each.cpu().numpy().tobytes() for each in centers).hex())
        settled = self.offload.settle_centers(identity(facts).hex(), bytes.fromhex("".join(by_rank)))
        floats = torch.frombuffer(bytearray.fromhex(self.rank_setup.gather(settled.hex())[0]), dtype=torch.float32)
        ours = floats.split([len(each) // 8 for each in by_rank])[self.rank_setup.mesh.engine.rank]
        for each, values in zip(centers, ours.split([each.numel() for each in centers]), strict=True):
            each.copy_(values.view(each.shape))

    def _identify_groups(self, known: Digests) -> list[bytes]:
        layouts, identities, ranks = self.budget.layouts, [], self.rank_setup.shard.size
        # What approximates attention shapes every group's later pages.
        common: dict[str, object] = (
            {"rows": layouts[self.budget.main].describe()} if self.resolved.spec.sparsity else {}
        )
        common |= self._engram
        common |= {"bounded_replay": True} if self.config.swa_bounded_replay else {}
        for index, (layout, models) in enumerate(zip(layouts, self.shapers, strict=True)):
            digests = [digest for model in models for digest in model.sources.digests(known)]
            label = "; ".join(model.label for model in models if model is models[0] or model.quantization)
            facts = {"files": digests, "weights": label, "group": index} | layout.describe() | common
            facts |= {"stages": layout.layers.starts} if isinstance(layout.layers, ShardedDim) else {}
            # A latent page is the same for any count of ranks.
            identities.append(identity(facts | ({"ranks": ranks} if isinstance(layout.heads, ShardedDim) else {})))
        return identities

    def _count_pages(self) -> int:
        device, share, budget = self.device, self.config.gpu_memory_utilization, self.budget
        if reserve := device.tuning.reserve:
            # Graphs hold the pool's address, so what they and the libraries take is measured on a one-page runner.
            before = device.available_memory()
            trial = self._build_runner([device.allocate(layout.nbytes) for layout in budget.layouts])
            trial.warm_up()
            warm = device.available_memory()
            self._record(trial)
            allowed, available = device.allowed_memory(share), device.available_memory()
            self.memory["libraries"] = max(0, before - warm - self.memory["buffers"] - self.memory["arena"])
            self.memory |= {"graphs": max(0, warm - available), "reserve": reserve}
            del trial
            gc.collect()
            device.available_memory()  # hands the trial's memory back
            return budget.count_pages(allowed, available, reserve + budget.loose_bytes)
        return budget.count_pages(device.allowed_memory(share), device.available_memory(), sum(budget.memory.values()))

    def _build_runner(self, pools: list[Tensor]) -> Runner:
        static = Arena(self.device.allocate(self.memory["buffers"]))
        main = self.budget.main
        pieces, page_bytes = self.budget.pieces[main], self.budget.layouts[main].nbytes
        host_pool = self.on_host[main][1].view(-1)[pieces.ours * page_bytes :] if self.resolved.hisparse else None
        stages = self.budget.workspace.build(static, [pool.view(-1) for pool in pools], host_pool)
        return self.rank_setup.build_runner(self.kernels, *stages, self.device.allocate(self.memory["arena"]), pieces)

    def _record(self, runner: Runner) -> None:
        if self.target.model.recordable and not self.config.enforce_eager:
            began = time.perf_counter()
            self.rank_setup.capture_graphs(runner)
            self.capture_seconds += time.perf_counter() - began
