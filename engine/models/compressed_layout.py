"""The pages of compressed attention: windows, entries, what indexes those, and unfinished groups."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from spillgate.engine.errors import StartupError
from spillgate.engine.models.cache_layout import PageLayout, StateLayout
from spillgate.engine.models.parts import CacheSpec, Role
from spillgate.engine.models.spec import ModelSpec
from spillgate.kernels.compressed import RowCell
from spillgate.kernels.formats import PLAIN, QUANTIZED, Encoding, KVFormat
from spillgate.kernels.shapes import CompressedShape
from spillgate.kernels.types import PagedKV, PagedState

# Of windows, entries and index keys, by the format's name.
_ENCODINGS = {
    PLAIN.name: (Encoding.PLAIN,) * 3,
    **dict.fromkeys(("fp8", "mxfp8"), (Encoding.MXFP8,) * 3),
    "nvfp4": (Encoding.MXFP8, Encoding.NVFP4, Encoding.MXFP4),
}


@dataclass(frozen=True, kw_only=True)
class RowsLayout(PageLayout):
    """One cell after another, for each layer that has one. A row is both key and value."""

    cells: tuple[RowCell, ...]

    @property
    def nbytes(self) -> int:
        return sum(cell.nbytes for cell in self.cells)

    @property
    def row_bytes(self) -> int:
        return self.nbytes // sum(cell.places for cell in self.cells)

    def describe(self) -> dict[str, object]:
        cells = [(cell.size, cell.ratio, cell.encoding.name) for cell in self.cells]
        return super().describe() | {"layout": "rows", "cells": cells}

    def layer_views(self, pool: Tensor, page_starts: Tensor, pages: Tensor) -> list[PagedKV]:
        parts = pool.view(-1, self.nbytes).split([cell.nbytes for cell in self.cells], 1)
        return [
            cell.view(part, page_starts, pages, window=self.window).kv
            for cell, part in zip(self.cells, parts, strict=True)
        ]


@dataclass(frozen=True, kw_only=True)
class OpenGroupsLayout(StateLayout):
    """A page has each compressor's softmax so far: by channel, the greatest gate, a sum and a weighted sum."""

    shapes: tuple[tuple[int, int, int], ...]

    @property
    def nbytes(self) -> int:
        return -(-4 * sum(map(math.prod, self.shapes)) // 64) * 64

    def describe(self) -> dict[str, object]:
        return super().describe() | {"layout": "open groups", "shapes": self.shapes, "format": self.format.name}

    def state_views(self, pool: Tensor, sources: Tensor, targets: Tensor) -> list[PagedState]:
        *parts, _ = (
            pool.view(-1, self.nbytes).view(torch.float32).tensor_split([*accumulate(map(math.prod, self.shapes))], 1)
        )
        states = [part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True)]
        return [PagedState(state, state, sources, targets) for state in states]


def _resolve(spec: ModelSpec, dtype: torch.dtype, format: KVFormat) -> KVFormat:
    """What --kv-cache-dtype comes to. Left open, it is what the model was trained with, but float32 rounds nothing."""
    assert spec.compression
    if format is PLAIN and spec.compression.trained_rounded and dtype != torch.float32:
        format = QUANTIZED["nvfp4"]
    if format.name not in _ENCODINGS:
        raise StartupError(f"--kv-cache-dtype {format.name} does not apply: {spec.architecture}'s keys are its values")
    if format.quantized and (spec.head_size % 32 or spec.compression.index_size % 32):
        raise StartupError(
            f"{format.name} rows need a head_dim and an index_head_dim that are multiples of 32; use --dtype float32"
        )
    return format


def compressed_shape(spec: ModelSpec, dtype: torch.dtype, format: KVFormat) -> CompressedShape | None:
    """What a back end is checked for."""
    if not (spec.compression and spec.streams):
        return None
    compression, candidates = spec.compression, spec.compression.candidates
    selected = {compression.ratios[layer] for layer in compression.indexers}
    dense = {compression.ratios[layer] for layer in compression.sources if layer not in compression.indexers}
    return CompressedShape(
        heads=spec.heads,
        size=spec.head_size,
        rotated=2 * len(spec.rope_frequencies),
        window=compression.window,
        ratios=tuple(sorted(selected)),
        dense_ratios=tuple(sorted(dense)),
        overlaps=compression.overlaps,
        index_heads=compression.index_heads,
        index_size=compression.index_size,
        picks=compression.selected,
        candidates=candidates.count if candidates else 0,
        block_size=candidates.size if candidates else 1,
        encodings=_ENCODINGS[_resolve(spec, dtype, format).name],
        streams=spec.streams.count,
    )


def compressed_layouts(spec: ModelSpec, page_size: int, dtype: torch.dtype, format: KVFormat) -> list[PageLayout]:
    compression, format = spec.compression, _resolve(spec, dtype, format)
    of_windows, of_entries, of_keys = _ENCODINGS[format.name]
    assert compression

    def cell(cache: CacheSpec, layer: int) -> RowCell:
        if cache.window:
            return RowCell(spec.head_size, 1, page_size, dtype, of_windows)
        entries = RowCell(spec.head_size, compression.ratios[layer], page_size, dtype, of_entries)
        if layer not in compression.indexers:
            return entries
        if entries.ratio > page_size:
            raise StartupError(f"--block-size must be at least {entries.ratio} for {spec.architecture}")
        return replace(entries, size=compression.index_size, encoding=of_keys) if cache.role is Role.INDEX else entries

    layouts: list[PageLayout] = []
    for cache, layers in spec.cache_groups.items():
        sizes = len(layers), 1, page_size, spec.head_size, dtype, format
        if cache.role is Role.STATE:
            shapes = tuple((count, 3, size) for _, count, size in compression.states(spec.head_size))
            layouts.append(OpenGroupsLayout(*sizes, role=cache.role, conv=(0, 0), state_size=0, shapes=shapes))
        else:
            cells = tuple(cell(cache, layer.number) for layer in layers)
            layouts.append(RowsLayout(*sizes, window=cache.window, role=cache.role, cells=cells))
    return layouts
