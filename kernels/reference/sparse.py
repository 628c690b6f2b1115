"""Sparse attention: select positions, resolve them to rows in some tier, and attend to those."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from spillgate.kernels.interface import Kernels
from spillgate.kernels.reference.encodings import decode, hadamard, summarize, unsummarize
from spillgate.kernels.reference.layers import weigh
from spillgate.kernels.types import Batch, HotBuffers, PagedIndex, PagedKV, Selection


class ReferenceSelection(Kernels):
    def store_summaries(self, index: PagedIndex, kv: PagedKV, batch: Batch) -> None:
        assert index.scales is not None
        ours, pages, places = striped_places(kv, batch)
        keys = read_rows(kv, pages * kv.keys.shape[2] + places)[0]
        if not kv.format.quantized:  # or they are stored that way
            keys = hadamard(keys if index.centers is None else keys - index.centers)
        pages, places = (each[ours] for each in stored_places(index, batch, kv.page_size))
        index.keys[pages, :, :, places], index.scales[pages, :, places] = summarize(keys)

    def score_summaries(
        self,
        scores: Tensor,
        queries: Tensor,
        mixed: bool,
        index: PagedIndex,
        batch: Batch,
        scale: float,
        first: int,
        scratch: Tensor,
    ) -> None:
        assert index.scales is not None
        for row, length, pages in contexts(index, batch, first, len(scores)):
            keys = unsummarize(index.keys[pages].transpose(2, 3), index.scales[pages]).transpose(0, 1).flatten(1, 2)
            query = (queries[row].float() if mixed else hadamard(queries[row].float())).unflatten(0, (len(keys), -1))
            scores[row - first, :, :length] = (query @ keys[:, :length].mT * scale).softmax(-1).sum(1)

    def select(
        self, selection: Selection, scores: Tensor, leading: int, recent: int, batch: Batch, first: int, scratch: Tensor
    ) -> None:
        for row in range(first, min(first + len(scores), int(batch.rows.live))):
            length = int(batch.rows.positions[row]) + 1
            merits = torch.zeros(length, device=scores.device)
            for plane in scores[row - first, :, :length]:
                merits += plane
            merits[:leading] = merits[max(0, length - recent) :] = math.inf
            best = merits.argsort(descending=True, stable=True)[: selection.size]
            selection.positions[row, : len(best)] = best.sort().values

    def resolve(self, selection: Selection, kv: PagedKV, hot: HotBuffers | None, batch: Batch, scratch: Tensor) -> None:
        page_size = kv.keys.shape[2]
        if selection.counts is not None:
            for row in range(int(batch.rows.live)):
                chosen = selection.positions[row, : int(batch.rows.positions[row]) + 1]
                ours = chosen[chosen % kv.stripe.count == kv.stripe.rank] // kv.stripe.count
                selection.positions[row, : len(ours)], selection.counts[row] = ours, len(ours)
        for sequence in batch.sequences[: int(batch.rows.live)].unique().tolist():
            run = slice(*batch.row_starts[sequence : sequence + 2].tolist())
            table = kv.pages[slice(*kv.page_starts[sequence : sequence + 2].tolist())]
            picked = _picked(selection, batch, run)
            positions = selection.positions[run][picked]
            pages, places = table[positions // page_size], positions % page_size
            rows = torch.where(pages < 0, ~(~pages * page_size + places), pages * page_size + places)
            sources = torch.full_like(rows, -1)
            if hot and picked.numel() <= hot.size:
                held, fetched = _use_hot_buffer(hot, int(batch.rows.slots[run.start]), positions[rows < 0].tolist())
                hot.counts[0] += (rows >= 0).sum()
                entries, away = rows.new_tensor(held), rows < 0
                sources[away] = torch.where(rows.new_tensor(fetched) > 0, ~rows[away], -1)
                hot_pages = table[len(table) + hot.size // -page_size :]
                rows[away] = hot_pages[entries // page_size] * page_size + entries % page_size
            selection.rows[run][picked], selection.sources[run][picked] = rows, sources

    def fetch(self, selection: Selection, kv: PagedKV, hot: HotBuffers, batch: Batch) -> None:
        live, page_size = slice(int(batch.rows.live)), kv.keys.shape[2]
        picked = _picked(selection, batch, live)
        missed = picked & (selection.sources[live] >= 0)
        rows, sources = selection.rows[live][missed], selection.sources[live][missed].cpu()
        assert kv.host
        for plane, on_host in zip(kv.planes, kv.host.planes, strict=True):
            fetched = on_host[sources // page_size, :, sources % page_size]
            plane[rows // page_size, :, rows % page_size] = fetched.to(plane.device)

    def attend_selected(
        self,
        out: Tensor,
        queries: Tensor,
        kv: PagedKV,
        selection: Selection,
        batch: Batch,
        scale: float,
        scratch: Tensor,
        sums: Tensor | None = None,
    ) -> None:
        for row in range(int(batch.rows.live)):
            keys, values = (part.transpose(0, 1) for part in read_context(kv, selection, batch, row))
            query = queries[row].float().unflatten(0, (len(keys), -1))
            out[row] = (weigh(query @ keys.mT * scale, None if sums is None else sums[row]) @ values).flatten(0, 1)


def _picked(selection: Selection, batch: Batch, rows: slice) -> Tensor:
    """Which entries of these rows are used."""
    counts = batch.rows.positions + 1 if selection.counts is None else selection.counts
    return torch.arange(selection.size, device=counts.device) < counts[rows, None]


def _use_hot_buffer(hot: HotBuffers, slot: int, wanted: list[int]) -> tuple[list[int], list[bool]]:
    """The entry that holds each wanted position afterwards, and whether it is to be fetched."""
    numbers = torch.arange(hot.size, device=hot.state.device)
    tags, order = (hot.state[slot, 0] - 1).tolist(), (hot.state[slot, 1] + numbers).tolist()
    entry_of, asked = {position: entry for entry, position in enumerate(tags)}, set(wanted)
    hits = [entry for entry in order if tags[entry] in asked]
    cold = [entry for entry in order if tags[entry] not in asked]
    fetched, misses = [], 0
    for position in wanted:
        fetched.append(position not in entry_of)
        if fetched[-1]:
            entry_of[position], tags[cold[misses]] = cold[misses], position
            misses += 1
    hot.state[slot, 0] = numbers.new_tensor(tags) + 1
    hot.state[slot, 1] = numbers.new_tensor(cold[misses:] + cold[:misses] + hits) - numbers
    hot.counts[1:] += hot.counts.new_tensor([len(wanted) - misses, misses])
    return [entry_of[position] for position in wanted], fetched


def stored_places(cache: PagedKV | PagedIndex, batch: Batch, page_size: int) -> tuple[Tensor, Tensor]:
    """Each live row's page, and its place there."""
    live = slice(int(batch.rows.live))
    positions = batch.rows.positions[live]
    return cache.pages[cache.page_starts[batch.sequences[live]] + positions // page_size], positions % page_size


def striped_places(kv: PagedKV, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Which live rows are in its stripe, their pages, and their places there."""
    pages, places = stored_places(kv, batch, kv.page_size)
    ours = places % kv.stripe.count == kv.stripe.rank
    return ours, pages[ours], places[ours] // kv.stripe.count


def contexts(index: PagedIndex, batch: Batch, first: int, count: int) -> Iterator[tuple[int, int, Tensor]]:
    """For the live rows among `count` from `first`: the row, the length of its context, and its pages."""
    for row in range(first, min(first + count, int(batch.rows.live))):
        sequence = int(batch.sequences[row])
        pages = index.pages[slice(*index.page_starts[sequence : sequence + 2].tolist())]
        yield row, int(batch.rows.positions[row]) + 1, pages


def read_context(kv: PagedKV, selection: Selection | None, batch: Batch, row: int) -> list[Tensor]:
    """The keys and values that a row attends to: [tokens, kv heads, size]."""
    length, page_size = kv.stripe.held(int(batch.rows.positions[row]) + 1), kv.keys.shape[2]
    if selection:
        return read_rows(kv, selection.rows[row, : length if selection.counts is None else int(selection.counts[row])])
    positions = torch.arange(length, device=kv.keys.device)
    pages = kv.pages[kv.page_starts[batch.sequences[row]] + positions // page_size]
    return read_rows(kv, pages * page_size + positions % page_size)


def read_rows(kv: PagedKV, rows: Tensor) -> list[Tensor]:
    page_size, here, away = kv.keys.shape[2], rows.clamp(min=0), ~rows[rows < 0].cpu()
    planes = [plane[here // page_size, :, here % page_size] for plane in kv.planes]
    for plane, on_host in zip(planes, kv.host.planes if kv.host else (), strict=False):
        plane[rows < 0] = on_host[away // page_size, :, away % page_size].to(plane.device)
    keys, values, key_scales, value_scales = [*planes, None, None][:4]
    assert keys is not None and values is not None
    return [decode(kv.format.keys, keys, key_scales), decode(kv.format.values, values, value_scales)]
