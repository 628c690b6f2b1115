"""The kernels of LoRA adapters."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from spillgate.kernels.adapters import COLUMNS, ENTRY_WORDS, RANKS, TILE, Adapters
from spillgate.kernels.interface import Kernels
from spillgate.kernels.slots import HEADER_WORDS
from spillgate.kernels.types import Rows


class ReferenceAdapters(Kernels):
    def adapt(
        self, out: Tensor, x: Tensor, adapters: Adapters, entry: int, widths: Sequence[int], live: Tensor, _: Tensor
    ) -> None:
        for (listed, expert), rows in _rows_by_adapter(adapters, min(int(live), len(x))).items():
            for head in range(x.shape[1]):
                for part, columns in enumerate(out[:, head].split(list(widths), 1)):
                    own = entry + (expert + head) * len(widths) + part
                    a, b = _read(adapters, listed, own, x.shape[2], columns.shape[1])
                    columns[rows] = (columns[rows] + x[rows, head].float() @ a.T @ b).to(out.dtype)

    def adapt_embedding(self, out: Tensor, adapters: Adapters, entry: int, slot_table: Tensor, rows: Rows) -> None:
        for (listed, _), own in _rows_by_adapter(adapters, min(int(rows.live), len(out))).items():
            tokens = slot_table[rows.slots[own], HEADER_WORDS + rows.positions[own]]
            a, b = _read(adapters, listed, entry, None, out.shape[1])
            if len(a):
                out[own] = (out[own] + a.T[tokens] @ b).to(out.dtype)


def _rows_by_adapter(adapters: Adapters, count: int) -> dict[tuple[int, int], list[int]]:
    """By the start of its list of pages, and the expert."""
    lists = adapters.lists[:count] if adapters.tokens is None else adapters.lists[adapters.tokens[:count]]
    starts, rows = [] if adapters.starts is None else adapters.starts[1:].tolist(), defaultdict(list)
    for row, listed in enumerate(lists.tolist()):
        expert = sum(start <= row for start in starts)
        if listed >= 0 and (adapters.wave is None or adapters.wave[expert] >= 0):
            rows[listed, expert].append(row)
    return rows


def _read(adapters: Adapters, listed: int, entry: int, inputs: int | None, outputs: int) -> tuple[Tensor, Tensor]:
    """A, and the scaled transpose of B. An embedding's A is as wide as the tiles before its B."""

    def run(memory: Tensor, first: int, count: int) -> Tensor:
        at = torch.arange(first, first + count, device=memory.device)
        return memory[adapters.pages[listed + at // memory.shape[1]], at % memory.shape[1]]

    words = run(adapters.words, entry * ENTRY_WORDS, ENTRY_WORDS)
    (first_a, first_b, groups), scale = words[:3].tolist(), words.view(torch.float32)[3]
    inputs = inputs or (first_b - first_a) // max(groups, 1) * COLUMNS
    across, down = -(-inputs // COLUMNS), -(-outputs // COLUMNS)
    a = run(adapters.tiles, first_a * TILE, groups * across * TILE).view(groups, across, RANKS, COLUMNS)
    b = run(adapters.tiles, first_b * TILE, groups * down * TILE).view(down, groups * RANKS, COLUMNS)
    a, b = a.transpose(1, 2).reshape(groups * RANKS, across * COLUMNS), b.transpose(0, 1).flatten(1)
    return a[:, :inputs].float(), b[:, :outputs].float() * scale
