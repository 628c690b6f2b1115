"""Offloaded experts: puts them in their lowest tier, opens their slots, and keeps their figures."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, version

import numpy as np
import torch
from torch import Tensor

from spillgate.engine.api import ExpertStats
from spillgate.engine.checkpoints.hub import expand_home
from spillgate.engine.config import EngineConfig
from spillgate.engine.devices import host_memory
from spillgate.engine.devices.arena import Arena
from spillgate.engine.devices.base import Device, require_room
from spillgate.engine.errors import StartupError, format_bytes
from spillgate.engine.models.expert_cache import ExpertCache
from spillgate.engine.models.model import Model
from spillgate.engine.offload.expert_files import ExpertFiles
from spillgate.engine.offload.experts import FromDisk, FromHost, HostTier, Reader
from spillgate.engine.offload.format import Digests, Sources, cache_folder, identity

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 10


@dataclass(frozen=True)
class Origin:
    """The checkpoint, as the last tier."""

    sources: Sources | None  # random weights have none, and cannot be made twice
    facts: dict[str, object]  # what else decides the experts' bytes
    require_same_files: Callable[[], None]


class OffloadedExperts:
    """A model's experts in every tier, for as long as its engine lives."""

    def __init__(self, cache: ExpertCache, config: EngineConfig, device: Device, origin: Origin) -> None:
        self.cache, self._config, self._device, self._origin = cache, config, device, origin
        self._experts = [(layer, index) for layer in cache.layers for index in range(len(layer))]
        self._resources, self._sourcing = ExitStack(), ExitStack()
        self._host: Tensor | None = None
        self._files: ExpertFiles | None = None
        self._below: Reader | HostTier | None = None
        self.held = self.when_awake = 0  # bytes of slots

    @property
    def is_on_disk(self) -> bool:
        return self._files is not None

    @property
    def waits_for_host(self) -> bool:
        """Whether a GPU must in every layer, which no graph can."""
        return self.is_on_disk and self._host is not None

    def store(self, on_host: int, keep: bool = True) -> None:
        """One expert at a time, into the lowest tier. Without `keep`, only what outlives this process is done."""
        with self._resources as unfinished:
            if on_host and keep:
                self._host = host_memory.map_memory(on_host * self.cache.slot_bytes).view(on_host, -1)
                on_host *= unfinished.enter_context(self._device.pinned(self._host.view(-1)))
            if on_host < self.cache.experts:
                self._write_files(unfinished)
            elif self._host is not None:
                host = self._host
                self._pack_each(list(range(on_host)), lambda at, record: host[at].copy_(record), "host memory")
            self._resources = unfinished.pop_all()

    def open_slots(self, count: int) -> int:
        """Any earlier ones go, so no recording may use them yet. Returns the bytes that they take."""
        cache, device = self.cache, self._device
        self._sourcing.close()
        if self.held:
            device.vacate(cache.slots.memory.view(-1))
        require_room(device, nbytes := count * cache.slot_bytes)
        self._books = device.allocate(cache.outline(count))
        cache.lay_out(Arena(self._books), device.allocate(nbytes).zero_())  # a CPU counts only what was written
        cache.slots.usable.fill_(count)
        self.held = self.when_awake = nbytes
        self._seen = [device.allocate_staging(each.nbytes).view(each.dtype).zero_() for each in self._watched]
        self._stats, self._totals = ExpertStats(experts=cache.experts, slot_bytes=cache.slot_bytes), np.zeros(4, int)
        cache.source = self._open_source()
        return nbytes + len(self._books)

    def describe(self) -> str:
        slots, total = len(self.cache.slots.owners), self.cache.experts
        below = [f"{len(self._host):,} in host memory"] if self._host is not None else []
        below += [f"all in {self._files.folder.parent}"] if self._files else []
        return ", ".join([f"{slots:,} of {total:,} on the device", *below])

    def after_forward(self) -> dict[int, str]:
        """On the device's stream. Returns why some sequences' rows are wrong, by their slots."""
        for seen, books in zip(self._seen, self._watched, strict=True):
            seen.copy_(books, non_blocking=True)
        if not isinstance(source := self.cache.source, FromDisk):
            return {}
        faults, source.faults = source.faults, {}
        return faults

    def stats(self) -> ExpertStats:
        counts, owners = (each.numpy() for each in self._seen)
        self._totals += (counts - self._totals) % 2**32
        hits, guessed, misses, guesses = self._totals.tolist()
        on_host = len(self._below.rows) if isinstance(self._below, HostTier) else self.cache.experts * (not self._files)
        return replace(
            self._stats, on_device=int(np.count_nonzero(owners)), on_host=on_host,
            slots=self.held // self.cache.slot_bytes, hits=hits, guessed=guessed, misses=misses, loads=misses + guesses,
        )  # fmt: skip

    def resize(self, nbytes: int) -> None:
        """Keep memory behind only so many bytes of slots. No step may be in flight while they shrink."""
        slots, count = self.cache.slots, nbytes // self.cache.slot_bytes
        if nbytes > self.held:
            self._device.reoccupy(slots.memory.view(-1)[self.held : nbytes])
        elif nbytes < self.held:
            slots.owners[self._below.abandon() if self._below else []] = 0
            slots.owners[count:] = 0
            slots.guessed.zero_()
            slots.places.mul_(slots.owners[slots.places - 1] > 0)
            self._seen[1].copy_(slots.owners)
            self._device.vacate(slots.memory.view(-1)[nbytes : self.held])
        self.held = nbytes
        slots.usable.fill_(count)

    def release(self) -> None:
        self.resize(0)

    def restore(self) -> None:
        require_room(self._device, self.when_awake - self.held)
        self.resize(self.when_awake)

    def close(self) -> None:
        self._sourcing.close()
        self._resources.close()

    @property
    def _watched(self) -> tuple[Tensor, Tensor]:
        return self.cache.slots.counts, self.cache.slots.owners

    def _open_source(self) -> FromHost | FromDisk:
        slots, host = self.cache.slots, self._host
        if not self._files:
            assert host is not None
            return FromHost(slots, host)
        reader = Reader(self._files, slots.memory if host is None else host, self._repack, self._stats)
        self._sourcing.enter_context(closing(reader))
        self._below = reader if host is None else HostTier(slots, reader, host)
        return FromDisk(slots, self.cache.table, self._below, self._stats)

    def _write_files(self, resources: ExitStack) -> None:
        layers, sources = self.cache.layers, self._origin.sources
        parent = expand_home(self._config.expert_disk_dir) if self._config.expert_disk_dir else cache_folder()
        # Each layer's first expert, packed anew, stands for every setting and line of code that shapes the others.
        samples = [sha256(self._pack(layer.first).cpu().numpy().data).hexdigest() for layer in layers]
        digests = sources.digests(Digests(parent)) if sources else os.urandom(16).hex()
        forms = [(layer.name, str(layer.held), list(map(str, layer.stacks))) for layer in layers]
        facts = self._origin.facts | {"files": digests, "samples": samples, "forms": forms, "release": _release()}
        names = [f"{layer.name}.experts.{layer.held[index]}" for layer, index in self._experts]
        self._files = files = ExpertFiles(parent, identity(facts), names, [layer.nbytes for layer, _ in self._experts])
        resources.callback(files.close, delete=not sources)
        try:
            missing = files.missing()
            files.make_room(sum(files.sizes[expert] for expert in missing))

            def write(expert: int, record: Tensor) -> None:
                self._origin.require_same_files()
                files.write(expert, record.cpu().numpy().data)

            self._pack_each(missing, write, str(files.folder))
        except OSError as error:
            raise StartupError(f"--expert-disk-dir: cannot write to {files.folder}: {error.strerror}") from error

    def _pack_each(self, experts: list[int], put: Callable[[int, Tensor], object], where: str) -> None:
        told_at = time.monotonic()
        if experts:
            nbytes = format_bytes(len(experts) * self.cache.slot_bytes)
            logger.info("Packing %d experts (%s) into %s", len(experts), nbytes, where)
        for done, expert in enumerate(experts):
            put(expert, self._pack(expert))
            if time.monotonic() > told_at + _PROGRESS_SECONDS:
                logger.info("Packed %d of %d experts", done + 1, len(experts))
                told_at = time.monotonic()

    def _pack(self, expert: int) -> Tensor:
        """On the device, which rounds weights as it would for a resident model."""
        layer, index = self._experts[expert]
        record = torch.empty(self.cache.slot_bytes, dtype=torch.uint8, device=self._device.torch_device)
        layer.pack(index, record)
        return record

    def _repack(self, expert: int) -> Tensor:
        if not self._origin.sources:
            raise StartupError("random weights cannot be made again")
        self._origin.require_same_files()
        return self._pack(expert).cpu()


def prepare_experts(
    experts: OffloadedExperts | None, model: Model, sequences: int, device: Device, resources: ExitStack
) -> Callable[[], dict[int, str]]:
    """On every rank, once the model is loaded. It can then run. Returns the runner's `find_faults`."""
    mesh = model.spec.mesh
    if experts:
        resources.callback(experts.close)
        experts.open_slots(experts.cache.fewest_slots)
    if not model.spec.experts:
        return dict
    if not mesh.world.least(not (experts and experts.waits_for_host)):
        logger.warning(
            "Steps are not recorded, as host memory does not hold all experts and the GPU waits for the disk"
        )
        model.recordable = False
    ours = experts.after_forward if experts else dict[int, str]
    axes = [axis for axis in (mesh.tensor, mesh.prefill_context) if axis.size > 1]
    if (
        mesh.world.least(not (experts and experts.is_on_disk))
        or not axes
        or mesh.exchange.size * mesh.pipeline.size > 1
    ):
        return ours
    marks = device.allocate(4 * sequences).view(torch.float32)

    def everyones() -> dict[int, str]:
        faults = ours()
        marks.zero_()[list(faults)] = 1
        for axis in axes:
            axis.all_reduce(marks)
        elsewhere = "the file of an expert on another rank is damaged or missing, and cannot be made again"
        return dict.fromkeys(marks.nonzero().flatten().tolist(), elsewhere) | faults

    return everyones


def _release() -> str:
    try:
        return version("spillgate")
    except PackageNotFoundError:  # a clone that was never installed
        return ""
