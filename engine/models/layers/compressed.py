"""Compressed attention: one softmax over a window of the layer's own rows, some entries and a sink."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from spillgate.engine.models.compression import CompressionSpec
from spillgate.engine.models.layers.dense import Linear, load_norm
from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.parts import CacheSpec, Role
from spillgate.engine.models.sharding import ShardedDim, whole_size
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.compressed import Attending, Candidates, Compressor, PagedRows, Picks
from spillgate.kernels.types import Matrix, Rotary, Selection


class Chosen(NamedTuple):
    """What the latest indexers chose. It outlives their layers."""

    picks: Picks
    candidates: Candidates | None

    @classmethod
    def take(cls, step: ForwardBatch, compression: CompressionSpec) -> "Chosen":
        def ints(*shape: int) -> Tensor:
            return step.arena.take(len(step.batch.sequences), *shape, dtype=torch.int32)

        size, blocks = compression.selected, compression.candidates
        selection = Selection(ints(size), ints(size), ints(size), step.arena.take(0, 0, dtype=torch.uint8))
        return cls(Picks(selection, ints()), Candidates(ints(blocks.count), blocks.size) if blocks else None)


@dataclass(frozen=True)
class Place:
    """Where a layer's rows are among a step's caches."""

    group: int
    layer: int
    ratio: int
    windows: int  # their group, whose pages have a row for each token

    @classmethod
    def find(cls, spec: ModelSpec, cache: CacheSpec, number: int, ratio: int) -> "Place":
        groups, numbers = list(spec.cache_groups), [layer.number for layer in spec.cache_groups[cache]]
        return cls(groups.index(cache), numbers.index(number), ratio, [bool(g.window) for g in groups].index(True))

    def rows(self, step: ForwardBatch) -> PagedRows:
        return PagedRows(step.caches[self.group][self.layer], self.ratio, step.caches[self.windows][0].keys.shape[2])


class CompressorBlock:
    def __init__(self, spec: ModelSpec, weights: Weights, name: str, number: int, *, of_keys: bool = False) -> None:
        assert spec.compression
        compression = spec.compression
        self._size, ratio = compression.index_size if of_keys else spec.head_size, compression.ratios[number]
        overlaps = compression.overlaps and number in compression.indexers
        width, modules = self._size * (1 + overlaps), ("wkv", "wgate") if ratio > 1 else ("wkv",)
        self._project = Linear(weights, {f"{name}.{each}": width for each in modules}, spec.hidden_size, bias=False)
        bias = weights.table(f"{name}.ape", (ratio, width), torch.float32) if compression.overlaps else None
        self._how, self._norm = Compressor(ratio, bias, overlaps), load_norm(spec, weights, f"{name}.norm", self._size)
        self._state = sum(layer < number for layer, _, _ in compression.states(spec.head_size)) + of_keys

    def __call__(self, step: ForwardBatch, x: Tensor) -> Tensor:
        """The entry that each row finishes, if it does; not yet rotated."""
        entries = step.arena.take(len(x), self._size, dtype=x.dtype)
        if self._how.ratio == 1:
            self._project(step, x, out=entries)
        else:
            with step.arena.frame():
                projected = step.arena.take(len(x), self._project.matrix.outputs, dtype=torch.float32)
                self._project(step, x, out=projected)
                step.kernels.compress(entries, projected, self._how, step.states[self._state], step.batch)
        step.kernels.add_rms_norm(entries, entries, None, self._norm, step.batch.rows.live)
        return entries


class EntryIndexer:
    """Selects for its layer, and for those that share. Its scores' constant factors are left out: only order counts."""

    def __init__(self, spec: ModelSpec, weights: Weights, name: str, rotary: Rotary, number: int) -> None:
        compression = spec.compression
        assert compression and spec.query_rank
        source = compression.source_of(number)
        self._heads, size, self._rotary = compression.index_heads, compression.index_size, rotary
        self._keys = Place.find(spec, CacheSpec(Role.INDEX), source, compression.ratios[number])
        self._query = Linear(weights, {f"{name}.wq_b": self._heads * size}, spec.query_rank, bias=False)
        self._gains = Linear(weights, {f"{name}.weights_proj": self._heads}, spec.hidden_size, False, least_bits=16)
        first = compression.candidates.layer if compression.candidates else spec.layers
        self._keeps_candidates, self._takes_candidates = number == first, number > first
        self._keys_from: CompressorBlock | Linear | None = None
        self._norm = None
        if compression.overlaps:
            self._keys_from = CompressorBlock(spec, weights, f"{name}.compressor", number, of_keys=True)
        elif source == number:
            self._keys_from = Linear(weights, {f"{name}.wk": size}, spec.head_size, bias=False)
            self._norm = load_norm(spec, weights, f"{name}.k_norm", size)

    def store_keys(self, step: ForwardBatch, x: Tensor, entries: Tensor) -> None:
        assert self._keys_from
        keys = self._keys_from(step, entries if self._norm else x)
        step.kernels.store_rows(keys, self._norm, self._rotary, self._keys.rows(step), step.batch)

    def __call__(self, step: ForwardBatch, x: Tensor, narrow: Tensor, chosen: Chosen) -> None:
        kernels, batch, keys, rows = step.kernels, step.batch, self._keys.rows(step), len(x)
        queries, gains = self._query(step, narrow).view(rows, self._heads, -1), self._gains(step, x)
        kept = chosen.candidates if self._keeps_candidates else None
        among = chosen.candidates if self._takes_candidates else None
        # A few rows at a time, as each has a score for its whole context.
        scores = step.arena.take(min(rows, kernels.scored_rows), -(-step.context // keys.ratio), dtype=torch.float32)
        scratch = step.scratch(kernels.picking_scratch(len(scores), -(-scores.shape[1] // kept.size) if kept else 0))
        for first in range(0, rows, len(scores)):
            part = scores[: rows - first]
            kernels.score_entries(part, queries, gains, self._rotary, keys, among, batch, first)
            kernels.pick_entries(chosen.picks, kept, part, keys.ratio, among, batch, first, scratch)


class CompressedAttention:
    def __init__(self, spec: ModelSpec, weights: Weights, name: str, number: int) -> None:
        compression, rank = spec.compression, spec.query_rank
        assert compression and rank
        self._heads, self._size, self._groups = spec.heads, spec.head_size, compression.groups
        width, source = spec.hidden_size, compression.source_of(number) if number in compression.ratios else None
        rotary = Rotary(weights.constant(spec.rope_frequencies if source is None else compression.frequencies), 1.0)
        self._narrow = Linear(weights, {f"{name}.wq_a": rank}, width, bias=False)
        self._narrow_norm = load_norm(spec, weights, f"{name}.q_norm", rank)
        self._query = Linear(weights, {f"{name}.wq_b": spec.heads * spec.head_size}, rank, bias=False)
        self._row = Linear(weights, {f"{name}.wkv": spec.head_size}, width, bias=False)
        self._row_norm = load_norm(spec, weights, f"{name}.norm", spec.head_size)
        sinks = weights.vector({name: spec.heads}, "attn_sink", torch.float32)
        query_eps = spec.norm_eps if compression.norms_queries else None
        self._how = Attending(rotary, spec.attention_scale, sinks, compression.window, query_eps)
        block = compression.output_rank, spec.heads // self._groups * spec.head_size
        self._lower = _load_diagonal(weights, f"{name}.wo_a", self._groups, *block)
        self._output = Linear(weights, {f"{name}.wo_b": width}, self._groups * compression.output_rank, bias=False)

        self._window = Place.find(spec, CacheSpec(Role.ATTENTION, compression.window, spec.heads), number, 1)
        self._entries, self._is_selective = None, source in compression.indexers
        if source is not None:
            cache = CacheSpec(Role.ATTENTION, 0, spec.heads) if self._is_selective else CacheSpec(Role.INDEX)
            self._entries = Place.find(spec, cache, source, compression.ratios[number])
        self._compressor = CompressorBlock(spec, weights, f"{name}.compressor", number) if source == number else None
        selects = number in compression.indexers
        self._indexer = EntryIndexer(spec, weights, f"{name}.indexer", rotary, number) if selects else None

    def project_and_cache(self, step: ForwardBatch, x: Tensor) -> None:
        """Put the rows in the window."""
        with step.arena.frame():
            window = self._window.rows(step)
            step.kernels.store_rows(self._row(step, x), self._row_norm, self._how.rotary, window, step.batch)

    def make_entries(self, step: ForwardBatch, x: Tensor) -> None:
        """If it is a source. This comes before `__call__`, and is for every row even where that is not."""
        if self._compressor and self._entries:
            with step.arena.frame():
                entries = self._compressor(step, x)
                step.kernels.store_rows(entries, None, self._how.rotary, self._entries.rows(step), step.batch)
                if self._indexer:
                    self._indexer.store_keys(step, x, entries)

    def __call__(self, step: ForwardBatch, x: Tensor, chosen: Chosen) -> None:
        kernels, live, rows = step.kernels, step.batch.rows.live, len(x)
        self.project_and_cache(step, x)
        narrow, entries = self._narrow(step, x), self._entries.rows(step) if self._entries else None
        kernels.add_rms_norm(narrow, narrow, None, self._narrow_norm, live)
        if self._indexer:
            with step.arena.frame():
                self._indexer(step, x, narrow, chosen)
            with step.arena.frame():
                self._resolve(step, chosen.picks)

        out = queries = self._query(step, narrow).view(rows, self._heads, self._size)
        scales = None
        if self._lower.fp8:  # the kernel rounds its result for the product that follows
            out = step.arena.take(*queries.shape, dtype=torch.uint8)
            scales = step.arena.take(rows, self._heads, self._size // 32, dtype=torch.uint8)
        how = replace(self._how, up_to=step.attend_up_to.rows.positions) if step.attend_up_to else self._how
        selection = chosen.picks.selection if self._is_selective else None
        with step.arena.frame():
            window, scratch = self._window.rows(step), step.scratch(kernels.parts_scratch(self._size))
            kernels.attend_compressed(out, scales, queries, how, window, entries, selection, step.batch, scratch)
        lowered, grouped = (
            step.arena.take(rows, self._groups, self._lower.outputs, dtype=x.dtype),
            (rows, self._groups, -1),
        )
        kernels.linear_heads(
            lowered, out.view(grouped), self._lower, live, None if scales is None else scales.view(grouped)
        )
        self._output(step, lowered.view(rows, -1), out=x)

    def _resolve(self, step: ForwardBatch, picks: Picks) -> None:
        """All selections among one source's entries share a hot buffer."""
        assert self._entries
        kernels, batch, kv = step.kernels, picks.batch(step.batch), self._entries.rows(step).kv
        hot = step.hot[self._entries.layer] if step.hot else None
        scratch = step.scratch(kernels.resolve_scratch(len(picks.lasts), step.context, hot.size) if hot else 0)
        kernels.resolve(picks.selection, kv, hot, batch, scratch)
        if hot:
            kernels.fetch(picks.selection, kv, hot, batch)


def _load_diagonal(weights: Weights, module: str, blocks: int, outputs: int, inputs: int) -> Matrix:
    """A stack of a block-diagonal matrix's blocks, which are stored one below another."""
    first, whole = blocks.start if isinstance(blocks, ShardedDim) else 0, whole_size(blocks) * outputs
    runs = (ShardedDim(outputs, whole, [(first + block) * outputs], 0) for block in range(blocks))
    return weights.stack([{module: run} for run in runs], inputs)
