"""Launches the Triton kernels of compressed attention."""

from dataclasses import replace

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from spillgate.kernels.compressed import Attending, Candidates, Compressor, PagedRows, Picks
from spillgate.kernels.cuda import compressed, indexing
from spillgate.kernels.cuda.attention import LOG2_E
from spillgate.kernels.cuda.sparse_backend import HEIGHT, TritonSparse, side, staging_window, tables
from spillgate.kernels.types import Batch, Norm, PagedState, Rotary, Selection

_CHANNELS = 128  # that a program compresses


class TritonCompressed(TritonSparse):
    def picking_scratch(self, rows: int, blocks: int) -> int:
        return self.parts_scratch() + 4 * rows * blocks

    def store_rows(self, x: Tensor, norm: Norm | None, rotary: Rotary | None, cache: PagedRows, batch: Batch) -> None:
        compressed.store_rows[(len(x),)](
            x, x.stride(0), norm and norm.weight, float(norm.eps if norm else 0), *_turning(rotary),
            cache.kv.stored_from, *_cache(cache, batch),
            x.shape[1], next_power_of_2(x.shape[1]), len(rotary.frequencies) if rotary else 0,
            num_warps=2,
        )  # fmt: skip

    def compress(self, out: Tensor, projected: Tensor, compressor: Compressor, paged: PagedState, batch: Batch) -> None:
        (rows, size), slots = out.shape, 1 + compressor.overlaps
        for kernel, own in (indexing.finish_entries, out), (indexing.keep_pools, paged.targets):
            kernel[rows, cdiv(size, _CHANNELS)](
                own, projected, projected.stride(0), compressor.bias, paged.state, paged.state.stride(0), paged.sources,
                batch.rows.live, batch.rows.positions, batch.sequences, batch.row_starts,
                size, compressor.ratio, slots, min(16, slots * compressor.ratio), _CHANNELS,
            )  # fmt: skip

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
        (rows, context), (_, heads, size) = scores.shape, queries.shape
        indexing.score_entries[rows, min(cdiv(context, 256), self._parts(rows))](
            scores, context, queries, queries.stride(0), weights, weights.stride(0), *_turning(rotary), first,
            *_cache(index, batch), *_blocks(among),
            heads, size, side(heads), side(size), len(rotary.frequencies), 64, self._card.capability >= 89,
            num_warps=8,
        )  # fmt: skip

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
        """`select` does the picking. It takes the lists' lengths from `lasts`, which is filled in anew for each."""
        (rows, context), selection, lists = scores.shape, picks.selection, picks.batch(batch)
        where = first, batch.rows.live, batch.rows.positions, ratio
        if kept:
            most = cdiv(context, kept.size)
            peaks = scratch[self.parts_scratch() :][: 4 * rows * most].view(torch.float32).view(rows, 1, most)
            indexing.find_peaks[rows, min(cdiv(most, 256), self._parts(rows))](
                peaks, most, picks.lasts, scores, context, *where, kept.size, 256
            )
            self.select(replace(selection, positions=kept.blocks), peaks, 0, 1, lists, first, scratch)
        indexing.count_choices[(rows,)](picks.lasts, *where, *_blocks(among)[1:], num_warps=1)
        self.select(selection, scores[:, None], 0, 0, lists, first, scratch)
        if among:
            indexing.name_picks[(rows,)](
                selection.positions, picks.lasts, *where, *_blocks(among),
                selection.size, next_power_of_2(selection.size),
            )  # fmt: skip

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
        (rows, heads, size), partials = queries.shape, scratch.view(torch.float32)
        jobs, picks, kv = rows * cdiv(heads, HEIGHT), selection.size if selection else 0, (entries or window).kv
        keys = min(64, max(16, 8192 // side(size))) if queries.itemsize == 2 else 16
        shortest, parts = 2 * keys, self._parts(jobs)  # a shorter part would cost more to join than it saves
        if selection or not entries:
            parts = min(parts, cdiv(how.window + picks, shortest))
        tiers = (kv.host.keys, staging_window(selection, kv) if selection else kv.keys) if kv.host else (None, None)
        sizes = heads, size, side(size), len(how.rotary.frequencies), how.window, entries.ratio if entries else 0
        compressed.attend_compressed[jobs, parts](
            out, out_scales, partials, queries, queries.stride(0), how.query_eps, *_turning(how.rotary),
            how.scale * LOG2_E, how.sinks,
            *_cache(window, batch)[:5], window.kv.seen_from, how.up_to, *tables(window.kv, batch)[2:],
            *_cache(entries or window, batch)[:5], selection and selection.rows, len(kv.keys), *tiers,
            window.kv.format.keys.value, window.page_size, kv.format.keys.value, (entries or window).page_size,
            kv.cell_bytes // kv.keys.itemsize, HEIGHT, keys, self._card.capability >= 89, *sizes, picks, shortest,
            num_warps=8 if size > 128 else 4,
        )  # fmt: skip
        if parts > 1:
            compressed.join_parts[rows, heads](
                out, out_scales, partials, parts, *_turning(how.rotary), batch.rows.live, batch.rows.positions,
                max(1, 8192 // side(size)), *sizes, picks, shortest,
            )  # fmt: skip


def _turning(rotary: Rotary | None) -> tuple[Tensor | None, float]:
    return (rotary.frequencies, float(rotary.scale)) if rotary else (None, 1.0)


def _cache(cache: PagedRows, batch: Batch) -> tuple[object, ...]:
    kv, layout = cache.kv, (cache.ratio, cache.page_size, cache.kv.format.keys.value)
    return kv.keys, kv.key_scales, kv.keys.stride(0), *tables(kv, batch), *layout


def _blocks(candidates: Candidates | None) -> tuple[Tensor | None, int, int]:
    return (candidates.blocks, candidates.blocks.shape[1], candidates.size) if candidates else (None, 0, 1)
