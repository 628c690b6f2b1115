"""Fits an adapter's tensors to a model's sites, and cuts this rank's share out of them."""

import hashlib
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import starmap
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray

from spillgate.engine.checkpoints.checkpoint import Checkpoint
from spillgate.engine.checkpoints.naming import EXPERT, Place, Rename, Renamed
from spillgate.engine.checkpoints.peft import Description, Files, Module, Stored
from spillgate.engine.errors import AdapterError
from spillgate.engine.models.families.common import stacked
from spillgate.engine.models.model import Model
from spillgate.engine.models.sharding import ShardedDim, whole_size
from spillgate.engine.models.sites import Site
from spillgate.kernels.adapters import Layout, Pair, converted

_LAYOUT_VERSION = 1  # of an adapter's pages, which lower tiers keep
_TOWER = re.compile(r"(model\.)?(visual|vision_\w+|multi_modal_projector|embed_vision|audio_tower|embed_audio)\.")
_SAVED_TABLE = re.compile(r".*\b(embed_tokens|lm_head)(\.base_layer)?\.weight")
_LAYER = re.compile(r"(?<=\blayers\.)\d+")
_COMPARED_ROWS = 1024
# PEFT names modules as transformers has them in memory, which is not always as a checkpoint does.
_IN_MEMORY = {
    "router.layer": "router",
    "^model": "model.language_model",
    "^backbone": "model",
    # DeepSeek-V4's:
    "indexer.compressor": "indexer",
    "attn.indexer": "attn.compressor.indexer",
    "weights_proj": "scorer.weights_proj",
    "attn": "self_attn",
    "wq_a": "q_a_proj",
    "wq_b": "q_b_proj",
    "wkv": "kv_proj",
    "wgate": "gate_proj",
    "wo_b": "o_b_proj",
}

Array = NDArray[Any]


class _Match(NamedTuple):
    site: Site
    entry: int
    outputs: int
    place: Place
    module: Module


class Plan(NamedTuple):
    description: Description
    matches: list[_Match]
    tables: dict[str, Stored]  # PEFT saves the base's embeddings beside their adapter, by our names for them
    pages: int


class AdapterFitter:
    def __init__(
        self, model: Model, page_bytes: int, max_rank: int, takes_images: bool, open_base: Callable[[], Checkpoint]
    ) -> None:
        self._model, self._page_bytes, self._max_rank = model, page_bytes, max_rank
        self._takes_images, self._open_base = takes_images, open_base
        spec, stacks = model.spec, []
        if spec.experts and spec.squared_relu:
            stacks = [Rename(f"mlp.experts.*.{part}", f"mlp.experts.{part}") for part in ("up_proj", "down_proj")]
        elif spec.experts and not any("gate_up_proj" in each.theirs and "*" in each.ours for each in spec.renames):
            stacks = stacked("mlp.experts.gate_up_proj", "mlp.experts.down_proj", whole_size(spec.experts.size))
        self._renames = [*stacks, *spec.renames, *starmap(Rename, _IN_MEMORY.items())]
        layout = _LAYOUT_VERSION, page_bytes, model.dtype, model.sites, spec.mesh.engine.size
        self.stamp = hashlib.sha256(repr(layout).encode()).digest()
        layers = {int(number) for site in model.sites for name in site.parts for number in _LAYER.findall(name)}
        experts = next((site.experts for site in model.sites if site.experts), None)
        # The numbers of those that other ranks hold.
        self._elsewhere = {_LAYER: set(range(spec.layers)) - layers}
        self._elsewhere[EXPERT] = set(range(spec.experts.count)) - set(experts) if spec.experts and experts else set()
        self.plan = lru_cache(16)(self._plan)

    def pack(self, files: Files) -> torch.Tensor:
        """Its pages, less the bytes after their last tiles."""
        plan = self.plan(files.description)
        return self._lay_out(plan, files.data).pack(self._page_bytes)

    def check_tables(self, files: Files) -> None:
        for name, stored in self.plan(files.description).tables.items():
            base = Renamed(self._open_base())
            base.renames = self._model.spec.renames
            name = "model.embed_tokens" if self._model.spec.tied_embeddings else name
            if not base.stored_bits(name) and _differ(
                stored.read(files.data), base.read(f"{name}.weight", stored.shape)
            ):
                raise AdapterError(f"it has its own weights for {name}; merge it into the model, and serve that")

    def _plan(self, description: Description) -> Plan:
        modules, others = description.contents()
        if not self._takes_images:  # then its vision tower never runs
            modules = {name: module for name, module in modules.items() if not _TOWER.match(name)}
        if not modules:
            raise AdapterError("it adapts no module of this model")
        for pattern, numbers in self._elsewhere.items():
            modules = {
                name: each for name, each in modules.items() if numbers.isdisjoint(map(int, pattern.findall(name)))
            }
        names = Renamed(cast(Checkpoint, {f"{name}.weight" for name in modules}))
        names.renames, matches, unused = self._renames, list[_Match](), set(modules)
        for site in sorted(self._model.sites, key=lambda site: bool(site.experts)):
            if site.experts and not (unused or (matches and matches[-1].site.experts)):
                break  # there may be 70,000 of them to look for
            for entry, name, outputs in site.modules():
                place = names.find(f"{name}.weight")
                if (module := modules.get(place.module)) and module.is_embedding == (site.kind == "embedding"):
                    matches.append(_Match(site, entry, outputs, place, module))
                    unused.discard(place.module)
        if unused:
            name, architecture = min(unused), self._model.spec.architecture
            if _TOWER.match(name):
                raise AdapterError(f"it adapts {name}, of the vision tower; for text alone, use --language-model-only")
            if ".experts." in name and self._model.spec.mesh.exchange.size > 1:
                raise AdapterError(
                    "it adapts routed experts, which --enable-expert-parallel sends the rows of other ranks"
                )
            raise AdapterError(f"it adapts {name}, and this {architecture} has no such module that can be adapted")
        plan = Plan(description, matches, dict(map(self._table, others.items())), 0)
        return plan._replace(pages=self._lay_out(plan, None).count_pages(self._page_bytes))

    def _table(self, tensor: tuple[str, Stored]) -> tuple[str, Stored]:
        (name, stored), spec = tensor, self._model.spec
        if not (match := _SAVED_TABLE.fullmatch(name)):
            raise AdapterError(f"it holds {name}, which is no part of plain LoRA")
        if stored.shape != (spec.vocab_size, spec.hidden_size):
            raise AdapterError(f"its {name} is {list(stored.shape)}, and another vocabulary is not supported")
        return "lm_head" if match[1] == "lm_head" else "model.embed_tokens", stored

    def _lay_out(self, plan: Plan, data: NDArray[np.uint8] | None) -> Layout:
        pairs = [pair for match in plan.matches for pair in self._pairs(plan.description, match, data)]
        return Layout(pairs, self._model.sites.entries, self._model.dtype)

    def _pairs(self, description: Description, match: _Match, data: NDArray[np.uint8] | None) -> Iterator[Pair]:
        site, entry, outputs, place, module = match
        a, b = module.a.read(data), module.b.read(data)
        wanted = place.stored_shape((whole_size(outputs), whole_size(site.inputs)))
        if place.expert is not None:
            a, b = self._of_expert(description, a, b, place, wanted)
        rank = len(a)
        if (len(b), a.shape[1]) != wanted or not 0 < rank == b.shape[1]:
            shapes = f"{list(module.a.shape)} and {list(module.b.shape)}"
            raise AdapterError(f"its {place.module} is {shapes}, which does not fit this model's {list(wanted)}")
        if rank > self._max_rank:
            raise AdapterError(f"its {place.module} has a rank of {rank}; raise --max-lora-rank from {self._max_rank}")
        rows, scale = place.rows(len(b)), description.scale(module, rank)
        a, b = _columns(a, site.inputs), b[rows if isinstance(rows, slice) else rows.numpy()][_share(outputs)].T
        if site.kind not in ("keys", "values"):
            yield Pair(entry, a, b, scale)
            return
        for head, own in enumerate(np.split(b, site.heads, 1)):  # the keys' matrix is applied to queries, transposed
            keys, values = own[:, : site.key_size], own[:, site.key_size :]
            yield Pair(entry + head, keys, a, scale) if site.kind == "keys" else Pair(entry + head, a, values, scale)

    def _of_expert(
        self, description: Description, a: Array, b: Array, place: Place, wanted: tuple[int, ...]
    ) -> tuple[Array, Array]:
        """Before PEFT 0.19.1, A could be over a stack's outputs. Only for a square one do the shapes not tell."""
        assert self._model.spec.experts and place.expert is not None
        count, version = self._model.spec.experts.count, description.config["peft_version"]
        rank = 0 if len(a) % count else len(a) // count
        a, b = a[place.expert * rank :][:rank], b[:, place.expert :: count]
        is_crossed = (a.shape[1], len(b)) == wanted
        if wanted[0] == wanted[1]:
            is_crossed = version == [0, 19, 0] if place.cut.transposed else version < [0, 19, 1]
        return (b.T, a.T) if is_crossed else (a, b)


def _share(size: int) -> slice:
    return slice(size.start, size.start + size) if isinstance(size, ShardedDim) else slice(None)


def _columns(a: Array, inputs: int) -> Array:
    """With zeros where a share overlaps the one before it."""
    a = a[:, _share(inputs)]
    if isinstance(inputs, ShardedDim) and (overlap := inputs.overlap(inputs.rank)):
        a = a.copy()
        a[:, :overlap] = 0
    return a


def _differ(saved: Array, base: torch.Tensor) -> bool:
    """By more than a rounding to 16 bits."""
    ours, wide = (base.view(torch.uint16) if base.dtype == torch.bfloat16 else base).numpy(), np.dtype(np.float32)
    runs = (slice(first, first + _COMPARED_ROWS) for first in range(0, len(saved), _COMPARED_ROWS))
    return not all(np.allclose(converted(saved[run], wide), converted(ours[run], wide), 0.01, 1e-6) for run in runs)
