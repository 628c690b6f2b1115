"""Compressed attention, with each of its steps on its own."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from spillgate.kernels.compressed import Attending, Candidates, Compressor, PagedRows, Picks
from spillgate.kernels.formats import Encoding
from spillgate.kernels.interface import Kernels
from spillgate.kernels.reference.encodings import decode, encode
from spillgate.kernels.reference.layers import normalize, rotate
from spillgate.kernels.reference.sparse import read_rows
from spillgate.kernels.reference.streams import unit
from spillgate.kernels.types import Batch, Norm, PagedState, Rotary, Selection

_LOWEST = torch.finfo(torch.float32).min


class ReferenceCompressed(Kernels):
    def store_rows(self, x: Tensor, norm: Norm | None, rotary: Rotary | None, cache: PagedRows, batch: Batch) -> None:
        live, kv, ratio = slice(int(batch.rows.live)), cache.kv, cache.ratio
        positions, sequences = batch.rows.positions[live], batch.sequences[live]
        stored = (positions + 1) % ratio == 0
        if kv.stored_from is not None:
            stored &= positions >= kv.stored_from[sequences]
        entries, places = positions[stored] // ratio, kv.keys.shape[2]
        rows = turn(normalize(x[live][stored, None], norm), entries * ratio, rotary)
        numbers = locate(cache, sequences[stored], entries)
        at = numbers // places, slice(None), numbers % places
        if kv.key_scales is None:
            kv.keys[at] = rows.to(kv.keys.dtype)
        elif len(rows):
            kv.keys[at], kv.key_scales[at] = encode(kv.format.keys, rows, search=False)

    def compress(self, out: Tensor, projected: Tensor, compressor: Compressor, paged: PagedState, batch: Batch) -> None:
        empty = torch.zeros_like(paged.state[0])
        empty[:, 0] = _LOWEST
        state = empty
        for row in range(int(batch.rows.live)):
            sequence, place = int(batch.sequences[row]), int(batch.rows.positions[row]) % compressor.ratio
            if row == batch.row_starts[sequence]:
                state = empty if (source := int(paged.sources[sequence])) < 0 else paged.state[source]
            values, gates = projected[row].float().chunk(2)
            gates = gates if compressor.bias is None else gates + compressor.bias[place]
            values, gates = (each.view(len(state), -1).flip(0) for each in (values, gates))
            peak, total, weighted = state.unbind(1)
            top = peak.maximum(gates)
            decay, weight = (peak - top).exp(), (gates - top).exp()
            state = torch.stack([top, total * decay + weight, weighted * decay + weight * values], 1)
            out[row] = 0
            if place == compressor.ratio - 1:
                out[row], state = state[0, 2] / state[0, 1], torch.cat([state[1:], empty[:1]])
            if (target := int(paged.targets[row])) >= 0:
                paged.state[target] = state

    def score_entries(
        self,
        scores: Tensor,
        queries: Tensor,
        weights: Tensor,
        rotary: Rotary,
        index: PagedRows,
        among: Candidates | None,
        batch: Batch,
        first: int,
    ) -> None:
        for row in range(first, min(first + len(scores), int(batch.rows.live))):
            query = turn(queries[row, None], batch.rows.positions[row, None], rotary)[0]
            if index.kv.format.quantized:
                query = decode(index.kv.format.keys, *encode(index.kv.format.keys, query, search=False))
            keys = _read(index, locate(index, batch.sequences[row], _choices(batch, row, index.ratio, among)))
            scores[row - first, : len(keys)] = ((keys @ query.T).relu() * weights[row]).sum(1)

    def pick_entries(
        self,
        picks: Picks,
        kept: Candidates | None,
        scores: Tensor,
        ratio: int,
        among: Candidates | None,
        batch: Batch,
        first: int,
        scratch: Tensor,
    ) -> None:
        for row in range(first, min(first + len(scores), int(batch.rows.live))):
            choices = _choices(batch, row, ratio, among)
            merits = scores[row - first, : len(choices)]
            best = choices[_best(merits, picks.selection.size)]
            picks.selection.positions[row, : len(best)] = best
            picks.lasts[row] = (batch.rows.positions[row] + 1) // ratio - 1
            if kept and len(merits):
                peaks = functional.pad(merits, (0, -len(merits) % kept.size)).view(-1, kept.size).amax(1)
                peaks[-1] = math.inf
                best = _best(peaks, kept.blocks.shape[1])
                kept.blocks[row, : len(best)] = best

    def attend_compressed(
        self,
        out: Tensor,
        out_scales: Tensor | None,
        queries: Tensor,
        how: Attending,
        window: PagedRows,
        entries: PagedRows | None,
        selection: Selection | None,
        batch: Batch,
        scratch: Tensor,
    ) -> None:
        live = slice(int(batch.rows.live))
        positions, heads = batch.rows.positions[live], queries[live]
        heads = turn(heads if how.query_eps is None else unit(heads, how.query_eps), positions, how.rotary)
        for row, last in enumerate((positions if how.up_to is None else how.up_to[live]).tolist()):
            sequence, seen_from = batch.sequences[row], window.kv.seen_from
            oldest = max(last + 1 - how.window, 0 if seen_from is None else int(seen_from[sequence]))
            seen = _read(window, locate(window, sequence, torch.arange(min(oldest, last + 1), last + 1).to(positions)))
            if entries:
                all_seen = _choices(batch, row, entries.ratio, None)
                numbers = selection.rows[row, : len(all_seen)] if selection else locate(entries, sequence, all_seen)
                seen = torch.cat([seen, _read(entries, numbers)])
            logits = torch.cat([heads[row] @ seen.T * how.scale, how.sinks[:, None]], 1)
            heads[row] = logits.softmax(1)[:, :-1] @ seen
        heads = turn(heads, -positions, how.rotary)
        if out_scales is None:
            out[live] = heads
        else:
            out[live], out_scales[live] = encode(Encoding.MXFP8, heads)


def turn(heads: Tensor, positions: Tensor, rotary: Rotary | None) -> Tensor:
    """RoPE on the last channels."""
    if rotary is None:
        return heads.float()
    kept, turned = heads.float().tensor_split([-2 * len(rotary.frequencies)], -1)
    return torch.cat([kept, rotate(turned, positions, replace(rotary, interleaved=True))], -1)


def locate(cache: PagedRows, sequences: Tensor, entries: Tensor) -> Tensor:
    """Their rows, numbered as a selection's are."""
    kv, places = cache.kv, cache.kv.keys.shape[2]
    pages = kv.pages[kv.page_starts[sequences] + ((entries + 1) * cache.ratio - 1) // cache.page_size]
    return torch.where(pages < 0, ~(~pages * places + entries % places), pages * places + entries % places)


def _read(cache: PagedRows, numbers: Tensor) -> Tensor:
    return read_rows(cache.kv, numbers)[0][:, 0]


def _choices(batch: Batch, row: int, ratio: int, among: Candidates | None) -> Tensor:
    """The entries that a row sees."""
    count, device = (int(batch.rows.positions[row]) + 1) // ratio, batch.sequences.device
    if not among:
        return torch.arange(count, device=device)
    firsts = among.blocks[row, : -(-count // among.size), None] * among.size
    entries = (firsts + torch.arange(among.size, device=device)).flatten()
    return entries[entries < count]


def _best(merits: Tensor, count: int) -> Tensor:
    return merits.argsort(descending=True, stable=True)[:count].sort().values
