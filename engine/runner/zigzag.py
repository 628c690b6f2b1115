"""Prefill context parallelism: a large step's rows are cut into 2N parts, and rank i takes parts i and 2N - 1 - i.

Later rows attend to more, so that order evens out the work. Each rank runs the model on a batch of its own, in which
each piece of a run is a sequence. Every rank ends with all the step's KV and states, as if it had run the whole.
"""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from spillgate.engine.devices.arena import Arena
from spillgate.engine.models.model import Model
from spillgate.engine.models.zigzag import Share, ZigzagKernels
from spillgate.engine.runner.graphs import GraphPool
from spillgate.engine.runner.images import HostOverlay
from spillgate.engine.runner.inputs import Capacity, HostBatch, InputLayout, Inputs
from spillgate.engine.runner.stages import Stages
from spillgate.kernels.interface import Kernels, Replay
from spillgate.kernels.types import Launch

# For each rank. A divided step is not recorded, and waits for the others in every layer.
LEAST_ROWS = {"cpu": 12, "cuda": 256}

Ints = NDArray[np.int32]


def deal(tokens: int, ranks: int) -> list[Ints]:
    """Each rank's rows."""
    parts = np.split(np.arange(tokens, dtype=np.int32), tokens * np.arange(1, 2 * ranks) // (2 * ranks))
    return [np.concatenate([parts[rank], parts[-1 - rank]]) for rank in range(ranks)]


def in_zigzag(kind: type[Stages]) -> type[Stages]:
    return type(f"Zigzag{kind.__name__}", (ZigzagStages, kind), {})


class ZigzagStages(Stages):
    """Mixed into any kind of stages. A small step, and all sampling, every rank runs whole."""

    def __init__(self, model: Model, capacity: Capacity, static: Arena, *arguments: Any) -> None:
        super().__init__(model, capacity, static, *arguments)
        self._group = model.spec.mesh.prefill_context
        # A run that spans both of a rank's parts is two sequences, and at most one does.
        ours = replace(capacity, tokens=self._most(capacity.tokens), sequences=capacity.sequences + 1, samples=0)
        self._own_layout = InputLayout(ours)
        self._own_inputs = Inputs(self._own_layout, static)
        self._own_attention = self._attend_by(self._own_inputs)
        self._rows, self._places = (static.take(each.tokens, dtype=torch.int32) for each in (ours, capacity))

    def prepare(
        self, graphs: GraphPool, kernels: Kernels, batch: HostBatch, buffer: Ints, images: HostOverlay | None
    ) -> tuple[Replay, int | None]:
        least = self._group.size * LEAST_ROWS[self.hidden.device.type]
        if batch.tokens < least or (images and images.blocks):  # a block's rows see later ones
            return super().prepare(graphs, kernels, batch, buffer, images)
        dealt, most = deal(batch.tokens, self._group.size), self._most(batch.tokens)
        places, rows = np.empty(batch.tokens, np.int32), dealt[self._group.rank]
        for rank, theirs in enumerate(dealt):
            places[theirs] = rank * most + np.arange(len(theirs))
        ours, own_buffer = self._encode(batch, buffer, rows)
        # Ranks that exchange rows for their experts need buffers of one length, and only our own layers take padding.
        count = most if self.model.recordable else len(rows)
        images = images and _overlay_of(images, rows, self.hidden.shape[1])
        forward = partial(self.forward_share, kernels, rows=batch.tokens, count=count, images=images)

        def run() -> None:
            for out, values in (self._own_inputs.buffer, own_buffer), (self._rows, rows), (self._places, places):
                out[: len(values)].copy_(torch.from_numpy(values), non_blocking=True)
            self._own_attention.prepare_attention(kernels, ours, count, Launch.EAGER)
            graphs.borrow(forward)

        return run, None

    def forward_share(
        self, kernels: Kernels, arena: Arena, rows: int, count: int | None = None, images: HostOverlay | None = None
    ) -> None:
        """Of a step of `rows`, in buffers for `count`."""
        count = count or self._most(rows)
        whole, ours = self.attention_inputs.step(kernels, arena, rows), self._own_attention.step(kernels, arena, count)
        kernels.put_tokens(self.slot_table, whole.drafts, whole.batch.rows)
        shared = ZigzagKernels(
            ours, whole, Share(self._group, self._most(rows), self._rows[:count], self._places[:rows])
        )
        step = replace(ours, kernels=cast(Kernels, shared), overlay=images.uploaded(self.hidden) if images else None)
        outputs = [self.hidden, *self.features]
        hidden, *features = parts = [arena.take(count, each.shape[1], dtype=each.dtype) for each in outputs]
        with arena.frame():
            self.model.forward(step, hidden, list(zip(self._aux_layers, features, strict=True)))
        if self.samples:  # a pipeline's earlier stages have passed their rows on
            for out, part in zip(outputs, parts, strict=True):
                shared.collect(out[:rows], part)

    def sample(self, kernels: Kernels, arena: Arena, rows: int) -> None:
        """All take the first rank's tokens: it alone has the grammars, and unlike devices may break a tie otherwise."""
        super().sample(kernels, arena, rows)
        if self.samples and not self.results.pools:
            kernels.call(self._group.broadcast, tokens := self.results.tokens[:rows])
            kernels.put_tokens(self.slot_table[:, 1:], tokens, self.inputs.samples(rows)[1])

    def _most(self, tokens: int) -> int:
        """Rows that `deal` gives a rank."""
        return min(tokens, 2 * -(-tokens // (2 * self._group.size)))

    def _encode(self, batch: HostBatch, buffer: Ints, rows: Ints) -> tuple[HostBatch, Ints]:
        """The batch of these rows alone."""
        whole = {name: buffer[part] for name, part in self.layout.fields.items()}
        values = {name: whole[name][rows] for name in ("slots", "positions", "sequences")}
        begins = np.r_[True, (np.diff(rows) != 1) | (np.diff(values["sequences"]) != 0)]
        owners, row_starts = values["sequences"][begins], np.flatnonzero(np.r_[begins, True]).astype(np.int32)
        lengths = values["positions"][row_starts[1:] - 1] + 1
        values |= {"live_tokens": row_starts[-1:], "sequences": begins.cumsum() - 1, "row_starts": row_starts}
        by_kind = {"tokens": rows, "sequences": owners, "samples": rows[:0]}
        values |= {column.name: whole[column.name][by_kind[column.per]] for column in self.layout.columns}
        past_tables = batch.page_starts[-1][-1]  # there lie the adapters' pages, which here come first
        tables = [buffer[self.layout.fields["pages"].start + past_tables : batch.words]]
        if self.capacity.adapter_rank:
            values["adapters"] = np.maximum(whole["adapters"][rows] - past_tables, -1)
        page_starts, counts = list[Ints](), -(-lengths // self.capacity.page_size)
        for group, starts in enumerate(batch.page_starts):
            first = sum(map(len, tables))
            tables += [whole["pages"][starts[at] : starts[at + 1]][:n] for at, n in zip(owners, counts, strict=True)]
            page_starts.append(np.cumsum([first, *map(len, tables[-len(owners) :])], dtype=np.int32))
            values[f"page_starts_{group}"] = page_starts[-1]
        values["pages"], fields = np.concatenate(tables), self._own_layout.fields
        ours = np.zeros(fields["pages"].start + len(values["pages"]), np.int32)
        for name, each in values.items():
            ours[fields[name]][: len(each)] = each
        return HostBatch(len(ours), len(rows), 0, row_starts, lengths, page_starts), ours


def _overlay_of(images: HostOverlay, rows: Ints, width: int) -> HostOverlay | None:
    kept = np.isin(images.rows, rows)
    bits = images.bits.reshape(-1, len(kept), width)[:, kept].flatten()
    return HostOverlay(rows.searchsorted(images.rows[kept]).astype(np.int32), bits, []) if kept.any() else None
