"""Seeded caches that are read row by row, with some of their pages on the host."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from spillgate.kernels.checks.rig import Rig
from spillgate.kernels.formats import Cell
from spillgate.kernels.reference.encodings import encode
from spillgate.kernels.types import Batch, HotBuffers, PagedKV, Selection


def cache(rig: Rig, hot_rows: int = 0, value_size: int = 0) -> PagedKV:
    """The second of two layers. With hot buffers, two in three of the pages before each run are on the host."""
    shapes, size = rig.shapes, rig.shapes.page_size
    heads, value_size = (1, shapes.latent.rank) if shapes.latent else (shapes.kv_heads, value_size or shapes.head_size)
    cell = Cell(heads, size, shapes.head_size, value_size, shapes.dtype, shapes.kv_format)
    page_starts, pages = tables(rig, -(-hot_rows // size))

    def pool(on_host: bool) -> PagedKV:
        kv = PagedKV.of_cells(cell, memory(rig, len(pages), cell.nbytes, on_host), page_starts, pages)
        for at, (how, width) in enumerate([(cell.format.keys, cell.key_size), (cell.format.values, value_size)]):
            rows = rig.floats(len(pages), heads, size, width, dtype=shapes.dtype)
            parts = encode(how, rows) if cell.format.quantized else [rows]
            for plane, part in zip(kv.planes[at::2], parts, strict=True):
                plane.copy_(part)
        return kv

    return replace(pool(on_host=False), host=pool(on_host=True) if hot_rows else None)


def tables(rig: Rig, hot_pages: int) -> tuple[Tensor, Tensor]:
    """Where each sequence's pages begin, and the pages."""
    runs, size = rig.shapes.runs, rig.shapes.page_size
    starts = list(accumulate((-(-sum(run) // size) + hot_pages for run in runs), initial=0))
    pages = rig.random.permutation(starts[-1])
    for start, (first, _) in zip(starts, runs if hot_pages else (), strict=False):
        for page in range(start, start + first // size):
            pages[page] = ~pages[page] if page % 3 else pages[page]
    return rig.ints([*starts, 0]), rig.ints(pages)


def memory(rig: Rig, pages: int, cell_bytes: int, on_host: bool) -> Tensor:
    place = torch.device("cpu") if on_host else rig.device
    both = torch.zeros(pages, 2, cell_bytes, dtype=torch.uint8, device=place)
    return (both.pin_memory() if place != rig.device else both)[:, 1]


def selection(rig: Rig, kv: PagedKV | None = None, window: int = 0) -> Selection:
    """Of random positions, of which neighbouring rows have many in common."""
    size, merits = rig.shapes.selected, rig.random.random(rig.context)
    positions = np.zeros((rig.size, size))
    lengths = [start + at + 1 for start, rows in rig.shapes.runs for at in range(rows)]
    for row, length in enumerate(lengths):
        best = (merits[:length] + rig.random.random(length) / 4).argsort()[:size]
        positions[row, : len(best)] = np.sort(best)
    staging = rig.scratch(window * kv.cell_bytes).view(window, kv.cell_bytes) if kv else rig.scratch(0)[:, None]
    return Selection(rig.ints(positions), rig.ints(positions * 0), rig.ints(positions * 0), staging)


def hot_buffers(rig: Rig, size: int) -> HotBuffers:
    return HotBuffers(rig.ints(np.zeros((len(rig.shapes.runs), 3, 2, size)))[:, 1], rig.ints([0] * 8)[4:7])


def resolve(rig: Rig, picked: Selection, kv: PagedKV, hot: HotBuffers | None, batch: Batch) -> None:
    scratch = rig.scratch(rig.kernels.resolve_scratch(rig.size, rig.context, hot.size if hot else 0))
    rig.kernels.resolve(picked, kv, hot, batch, scratch)
    if hot:
        rig.kernels.fetch(picked, kv, hot, batch)


def visible(rig: Rig, lists: Tensor, batch: Batch, first: int = 0) -> Tensor:
    """The entries of live rows that stand for a position up to the row's own. The last axis counts positions."""
    positions = batch.rows.positions[first : rig.count][: len(lists)]
    inside = torch.arange(lists.shape[-1], device=rig.device) <= positions[:, None]
    return lists[: len(positions)].movedim(-1, 1)[inside]
