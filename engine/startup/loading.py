"""Loads a model, or a drafter, into one block of device memory."""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from spillgate.engine.checkpoints import hub
from spillgate.engine.checkpoints.checkpoint import Checkpoint, RandomCheckpoint, SafetensorsCheckpoint, seeded
from spillgate.engine.checkpoints.fingerprint import (
    _digest,
    checksum,
    stamp_code,
    stamp_contents,
    stamp_inodes,
)
from spillgate.engine.checkpoints.gguf_weights.checkpoint import GgufCheckpoint
from spillgate.engine.checkpoints.schemes import declared_quantization, read_scheme
from spillgate.engine.config import PUBLISHED_SCHEMES, WEIGHT_BITS, EngineConfig
from spillgate.engine.devices import machine
from spillgate.engine.devices.arena import Arena, endless_arena, measure
from spillgate.engine.devices.base import Device, OwnMemory, Sleepable, require_room
from spillgate.engine.errors import StartupError
from spillgate.engine.models.drafters.base import Drafter
from spillgate.engine.models.forms import UnlikeLayersError
from spillgate.engine.models.model import Model
from spillgate.engine.models.weights import Weights
from spillgate.engine.offload.format import Sources
from spillgate.engine.pooling.head import WithModules
from spillgate.engine.pooling.recipe import Recipe
from spillgate.engine.startup.backends import check_published
from spillgate.engine.startup.expert_sizing import ExpertSizing
from spillgate.engine.startup.experts import OffloadedExperts, Origin
from spillgate.engine.startup.weight_cache import Block, Fingerprint, NotHeldError, find
from spillgate.kernels.blocks import BlockFormat
from spillgate.kernels.interface import Kernels
from spillgate.kernels.quantized import RUN, QuantFormat

logger = logging.getLogger(__name__)

M = TypeVar("M", covariant=True)

_QUANTIZER_VERSION = 1  # stored KV pages depend on how weights are rounded, so a change to that raises this


class Outline(Arena):
    """An arena without memory, which notes what is taken from it."""

    def __init__(self) -> None:
        super().__init__(torch.empty(2**60, dtype=torch.uint8, device="meta"))
        self._taken: list[object] = []

    def take(self, *shape: int, dtype: torch.dtype) -> Tensor:
        self._taken.append((shape, dtype))
        return super().take(*shape, dtype=dtype)

    def digest(self) -> str:
        return _digest([repr(self._taken).encode()])


@dataclass(frozen=True)
class Loaded(Generic[M]):
    model: M
    nbytes: int
    sources: Sources
    label: str  # with the sources, all that decides the weights
    quantization: str | None  # in words
    resident: Sleepable
    block: Block | None  # for a daemon to hand out
    experts: OffloadedExperts | None = None  # which are then in none of the above


def fetch_description(config: EngineConfig) -> Path:
    """The small files. All that can be refused from them is refused before the weights are downloaded."""
    return hub.fetch(config.source, hub.DESCRIPTION_FILES)


def open_checkpoint(folder: Path, config: EngineConfig, device: torch.device) -> Checkpoint:
    """Downloads the weights if need be. `folder` already holds the model's JSON files."""
    declared, seed = declared_quantization(folder), config.seed or 0
    scheme, files = read_scheme(declared), [] if config.load_format == "dummy" else hub.fetch_weights(config.source)
    model = hub.read_json(folder / "config.json")
    if declared and declared["quant_method"] == "gguf":
        return GgufCheckpoint(model, files, seeded(seed, device))
    if files:
        return SafetensorsCheckpoint(files, scheme)
    model |= model.get("text_config") or {}
    return RandomCheckpoint(seed, device, scheme, model.get("dtype") or model.get("torch_dtype"))


def lay_out(
    build: Callable[[Weights], M],
    folder: Path,
    config: EngineConfig,
    kernels: Kernels,
    dtype: torch.dtype,
    offloads_experts: bool = False,
) -> tuple[M, int]:
    """A model without memory, and the bytes that its weights would take, from the small files alone."""
    checkpoint = open_checkpoint(folder, replace(config, load_format="dummy"), torch.device("meta"))
    blob, (bits, fp8) = endless_arena(), _rounding(folder, config)
    weights = Weights(
        blob, kernels, dtype, checkpoint, fill=False, bits=bits, fp8=fp8, offloads_experts=offloads_experts
    )
    return build(weights), blob.peak


def _rounding(folder: Path, config: EngineConfig) -> tuple[int | None, bool]:
    """The bits that weights are rounded to as they load, and whether as FP8. That name may also be the checkpoint's."""
    if config.quantization == "fp8" and not declared_quantization(folder):
        return 8, True
    return WEIGHT_BITS.get(config.quantization or ""), False


def with_modules(config: EngineConfig, recipe: Recipe) -> Callable[[Checkpoint], Checkpoint]:
    """Adds the weights that a pooling model keeps in folders of their own. They are small, and are fetched at once."""
    if config.load_format == "dummy":
        return lambda stored: stored
    names = {path: f"{path}/model.safetensors" for path in recipe.folders}
    folder = hub.fetch(config.source, list(names.values()))
    modules: dict[str, Checkpoint] = {path: SafetensorsCheckpoint([folder / name]) for path, name in names.items()}
    return lambda stored: cast(Checkpoint, WithModules(stored, modules))


def expects_quantized(folder: Path, config: EngineConfig) -> bool:
    """Whether the target will have quantized weights. Refuses the name of a scheme that its checkpoint lacks."""
    read_scheme(scheme := declared_quantization(folder))  # it refuses what could not be decoded
    method = str(scheme.get("quant_method")).lower() if scheme else None
    if _rounding(folder, config)[0]:
        return True
    if (asked := config.quantization) in PUBLISHED_SCHEMES and method not in PUBLISHED_SCHEMES[asked]:
        remedy = f"is quantized with {method}; leave the flag out" if scheme else "is not quantized; use int8 or int4"
        raise StartupError(f"--quantization {asked} is for checkpoints published that way, and this one {remedy}")
    return bool(scheme)


def load(
    build: Callable[[Weights], M],
    folder: Path,
    config: EngineConfig,
    device: Device,
    kernels: Kernels,
    dtype: torch.dtype,
    *,
    to_share: bool = False,
    convert: Callable[[Checkpoint], Checkpoint] = lambda stored: stored,
    experts: ExpertSizing | None = None,
) -> Loaded[M]:
    """With `to_share`, into memory that a daemon can hand to other processes."""
    began = time.perf_counter()
    if config.load_format != "dummy" and hub.lacks_weights(config.source):  # refuse what `spillgate plan` does
        size = lay_out(build, folder, config, kernels, dtype)[1]
        if experts and experts.is_needed(size):
            size = lay_out(build, folder, config, kernels, dtype, offloads_experts=True)[1]
        require_room(device, size)
    new_loader = partial(_Loader, build, folder, config, device, kernels, dtype, to_share, convert)
    loader = new_loader(experts if config.cpu_offload_gb else None)
    mapped = loader.map()  # what a daemon holds takes no more room
    if not mapped and experts and not config.cpu_offload_gb and experts.is_needed(loader.nbytes):
        loader = new_loader(experts)
        mapped = loader.map()
    checkpoint, bits = loader.checkpoint, loader.bits
    sources = Sources([folder / "config.json", *checkpoint.files])
    if mapped:
        logger.info("Mapped the preloaded weights of %s in %.2f s", config.model, time.perf_counter() - began)
    model, weights, resident, block = mapped or loader.read()
    check_published(kernels, device, dtype, weights.forms, in_slots=bool(loader.experts))
    forms = sorted((form.bits, form.group, count) for form, count in weights.keyed_forms.items())
    if bits and (narrow := weights.chooser.too_narrow):
        logger.warning(
            "%s and %d more matrices stay unquantized, as their width is no multiple of %d",
            *(narrow[0], len(narrow) - 1, RUN),
        )
    label = f"{checkpoint.label}, quantized (v{_QUANTIZER_VERSION}) as {forms}" if forms else checkpoint.label
    label += ", rounded to FP8" * weights.chooser.rounds_to_fp8
    label += ", drawn expert by expert" * bool(loader.experts and not checkpoint.files)
    quantization = _describe(weights.forms, dtype) if forms else None
    return Loaded(
        model,
        len(resident.memory),
        sources,
        label,
        quantization,
        SameWeights(resident, config.model),
        block,
        loader.experts,
    )


class _Placed(NamedTuple, Generic[M]):
    model: M
    weights: Weights
    resident: "OwnMemory | _Mapping"
    block: Block | None


class _Loader(Generic[M]):
    def __init__(
        self,
        build: Callable[[Weights], M],
        folder: Path,
        config: EngineConfig,
        device: Device,
        kernels: Kernels,
        dtype: torch.dtype,
        to_share: bool,
        convert: Callable[[Checkpoint], Checkpoint],
        offloading: ExpertSizing | None,
    ) -> None:
        self.experts: OffloadedExperts | None = None
        self._offloading = offloading
        self._build, self._config, self._device, self._to_share = build, config, device, to_share
        self._open: Callable[[], Checkpoint] = lambda: convert(open_checkpoint(folder, config, device.torch_device))
        self.checkpoint, (self.bits, fp8) = self._open(), _rounding(folder, config)
        self._weights = partial(
            Weights,
            kernels=kernels,
            dtype=dtype,
            checkpoint=self.checkpoint,
            bits=self.bits,
            fp8=fp8,
            offloads_experts=bool(offloading),
        )
        self._description = folder / "config.json"
        self._files, self._outline = self._stamp(), Outline()
        model = build(self._weights(self._outline, fill=False))
        self.nbytes = self._outline.peak
        self._facts = {
            "checkpoint": self._files,
            "--dtype": str(dtype),
            "--quantization": str(self.bits),
            "device": device.identity,
            "back end": kernels.name,
            "kind of model": type(model).__name__,
            "shard": str(model.spec.mesh) if isinstance(model, Model | Drafter) else "",
            "layout": self._outline.digest(),
        }

    def map(self) -> _Placed[M] | None:
        """Take the block that a daemon holds, if one does."""
        if self._config.load_format != "ipc_cache":
            return None
        try:
            block = self._find()
        except NotHeldError as error:
            if not self._to_share:
                logger.warning("Loading %s from disk, as %s", self._config.model, error)
            return None
        with ExitStack() as ours:
            ours.callback(os.close, block.descriptor)
            blob = self._device.map_shared(block.descriptor, block.size)
            weights = self._weights(Arena(blob), fill=False, alike=block.alike)
            model = self._build(weights)
            self._store_experts(weights)
            mapping = _Mapping(self._device, blob, partial(self._refill, blob, block.alike), self._find)
            if not self._to_share:
                return _Placed(model, weights, mapping, None)
            ours.pop_all()  # a second daemon holds the first one's copy, and can take over from it
            return _Placed(model, weights, mapping, block)

    def read(self) -> _Placed[M]:
        placed = None
        with suppress(UnlikeLayersError):
            placed = self._fill(self.nbytes, alike=True)
        placed = placed or self._fill(
            measure(lambda blob: self._build(self._weights(blob, fill=False, alike=False))), alike=False
        )
        is_whole = self._config.pipeline_parallel_size == 1
        is_tied = isinstance(placed.model, Model) and placed.model.spec.tied_embeddings
        self.checkpoint.report_unread(is_whole, is_whole or is_tied)
        return placed

    def _fill(self, size: int, alike: bool) -> _Placed[M]:
        device, block = self._device, None
        require_room(device, size)
        with ExitStack() as unfinished:
            if self._to_share:
                blob, descriptor = device.allocate_shared(size)
                unfinished.callback(os.close, descriptor)
                block = Block(self._fingerprint, size, alike, descriptor)
            else:
                blob = device.allocate(size)
            weights = self._weights(Arena(blob), alike=alike)
            model = self._build(weights)
            self._store_experts(weights)
            self._require_same_files()
            if block:
                device.seal(block.descriptor)
            unfinished.pop_all()
        return _Placed(model, weights, OwnMemory(device, blob, partial(self._refill, blob, alike)), block)

    def _store_experts(self, weights: Weights) -> None:
        if self._offloading and (cache := weights.expert_cache) and cache.layers:
            files = self.checkpoint.files
            sources = Sources([self._description, *files]) if files else None
            origin = Origin(sources, {"shard": self._facts["shard"]}, self._require_same_files)
            experts = OffloadedExperts(cache, self._config, self._device, origin)
            experts.store(self._offloading.count_on_host(cache, machine.available_memory()), keep=not self._to_share)
            self.experts = experts

    def _refill(self, blob: Tensor, alike: bool) -> None:
        self._build(self._weights(Arena(blob), checkpoint=self._open(), alike=alike))

    def _stamp(self) -> str:
        return stamp_contents(self._description, self.checkpoint.files) + stamp_inodes(self.checkpoint.files)

    def _require_same_files(self) -> None:
        """Or the weights would be a mix of two models'."""
        with suppress(FileNotFoundError):
            if self._stamp() == self._files:
                return
        raise StartupError(f"the files of {self._config.model} changed after loading began; restart to use them")

    def _find(self) -> Block:
        return find(self._fingerprint, self._config.weight_cache_socket_dir)

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return self._facts | {"version": stamp_code()}


class SameWeights:
    """Wakes only to the weights that it slept with, which name the cached pages. No file's size or time proves that."""

    def __init__(self, resident: "OwnMemory | _Mapping", model: str) -> None:
        self.memory, self._resident, self._model = resident.memory, resident, model
        self._checksum: str | None = None

    @property
    def is_own(self) -> bool:
        return isinstance(self._resident, OwnMemory)

    def remember(self) -> None:
        """Before any of them leave."""
        self._checksum = self._checksum or checksum(self.memory)

    def release(self) -> None:
        self.remember()
        self._resident.release()

    def restore(self) -> None:
        self._resident.restore()
        if checksum(self.memory) != self._checksum:
            raise StartupError(f"the files of {self._model} now hold other weights; restart to use them")


@dataclass(frozen=True)
class _Mapping:
    """A daemon's block. Asleep, an engine has no hold on it, so it is freed if the daemon ends meanwhile."""

    device: Device
    memory: Tensor
    refill: Callable[[], None]
    find: Callable[[], Block]

    def release(self) -> None:
        self.device.vacate(self.memory)

    def restore(self) -> None:
        try:
            block = self.find()
        except NotHeldError as error:
            logger.warning("Loading the weights from disk, as %s", error)
            OwnMemory(self.device, self.memory, self.refill).restore()
            return
        try:
            self.device.remap_shared(self.memory, block.descriptor)
        finally:
            os.close(block.descriptor)


def _describe(forms: Counter[QuantFormat | BlockFormat | None], dtype: torch.dtype) -> str:
    """Such as "87% int4, 13% int8"."""
    kinds: Counter[str] = Counter()
    for form, count in forms.items():
        kinds[form.name if form else str(dtype).removeprefix("torch.")] += count
    shares = {kind: count / kinds.total() for kind, count in kinds.most_common()}
    return ", ".join(f"{share:.0%} {kind}" for kind, share in shares.items() if share > 0.005).removeprefix("100% ")
