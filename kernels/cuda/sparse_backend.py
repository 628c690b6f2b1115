"""Launches the Triton kernels of latent and sparse attention."""

import torch
from torch import Tensor
from triton import next_power_of_2

from spillgate.kernels.cuda import mla, summaries
from spillgate.kernels.cuda import sparse as selecting
from spillgate.kernels.cuda.attention import LOG2_E, Card
from spillgate.kernels.cuda.gathered import attend_gathered, merge_parts
from spillgate.kernels.interface import Kernels
from spillgate.kernels.types import Batch, HotBuffers, Norm, PagedIndex, PagedKV, Rotary, Selection

_BLOCK = 1024  # of positions, or of a hot buffer's entries
HEIGHT = 16  # heads that a program attends for
_MOST_PARTS = 32  # of a context that is scored or selected from, as each of them reads the sums of all


class TritonSparse(Kernels):
    scored_rows = 128
    stages_host_pages = True
    _card: Card

    def resolve_scratch(self, rows: int, context: int, hot_rows: int) -> int:
        return 4 * min(rows, self._card.processors) * (context + 2 * hot_rows)

    def parts_scratch(self, value_size: int = 0) -> int:
        """A head's result for each part that is attended to, or four tallies for each part that is selected from."""
        return 4 * max(self._programs * HEIGHT * (side(value_size) + 4), max(self._programs, self.scored_rows) * 1024)

    @property
    def _programs(self) -> int:
        """That contexts are split to give. With a few for each processor, a long context keeps enough of them."""
        return 4 * self._card.processors

    def _parts(self, jobs: int) -> int:
        return max(1, self._programs // jobs)

    def store_latent(self, compressed: Tensor, norm: Norm, rotary: Rotary, kv: PagedKV, batch: Batch) -> None:
        rank, size = len(norm.weight), 2 * len(rotary.frequencies)
        mla.store_latent[(len(compressed),)](
            compressed, norm.weight, float(norm.eps), rotary.frequencies, float(rotary.scale),
            kv.keys, kv.values, kv.key_scales, kv.value_scales, kv.keys.stride(0), *tables(kv, batch),
            rank, size, next_power_of_2(rank // 2), next_power_of_2(size // 2), kv.keys.shape[2],
            rotary.interleaved, kv.format.keys.value, kv.format.values.value, kv.stripe.rank, kv.stripe.count,
            num_warps=2,
        )  # fmt: skip

    def attend_latent(
        self,
        latents: Tensor,
        queries: Tensor,
        rotary: Rotary,
        kv: PagedKV,
        selection: Selection | None,
        batch: Batch,
        scale: float,
        scratch: Tensor,
        sums: Tensor | None = None,
    ) -> None:
        self._attend_gathered(latents, queries, rotary, kv, selection, batch, scale, scratch, sums)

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
        self._attend_gathered(out, queries, None, kv, selection, batch, scale, scratch, sums)

    def store_index(
        self, keys: Tensor, norm: Norm, bias: Tensor, rotary: Rotary, index: PagedIndex, batch: Batch
    ) -> None:
        _, _, page_size, size = index.keys.shape
        mla.store_index[(len(keys),)](
            keys, norm.weight, float(norm.eps), bias, rotary.frequencies, float(rotary.scale),
            index.keys, index.keys.stride(0), *tables(index, batch),
            size, next_power_of_2(size), page_size, len(rotary.frequencies), rotary.interleaved,
            num_warps=1,
        )  # fmt: skip

    def score_index(
        self,
        scores: Tensor,
        queries: Tensor,
        weights: Tensor,
        rotary: Rotary,
        index: PagedIndex,
        batch: Batch,
        first: int,
    ) -> None:
        (rows, _, context), (_, heads, size) = scores.shape, queries.shape
        mla.score_index[(rows, min(-(-context // 256), -(-4 * self._card.processors // rows)))](
            scores, context, queries, weights, rotary.frequencies, float(rotary.scale),
            index.keys, index.keys.stride(0), *tables(index, batch), first,
            heads, size, side(heads), side(size), index.keys.shape[2], len(rotary.frequencies), rotary.interleaved,
            KEYS=64,
            num_warps=8,
        )  # fmt: skip

    def store_summaries(self, index: PagedIndex, kv: PagedKV, batch: Batch) -> None:
        _, kv_heads, words, page_size = index.keys.shape
        summaries.store_summaries[(len(batch.sequences), kv_heads)](
            *_summaries(index), index.centers, index.page_starts, index.pages,
            kv.keys, kv.key_scales, kv.keys.stride(0), *tables(kv, batch),
            16 * words, page_size, kv.format.keys.value, kv.stripe.rank, kv.stripe.count,
            num_warps=1,
        )  # fmt: skip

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
        (rows, kv_heads, context), (_, heads, size) = scores.shape, queries.shape
        parts = min(self._parts(rows * kv_heads), _MOST_PARTS)
        for summing in True, False:
            summaries.score_summaries[rows, kv_heads, parts](
                scores, scratch.view(torch.float32), context, queries, queries.stride(0), scale * LOG2_E,
                *_summaries(index), *tables(index, batch),
                first, heads // kv_heads, size, side(heads // kv_heads), index.keys.shape[3], mixed,
                16384 // max(size, 128) * 2 // queries.itemsize, _MOST_PARTS, summing,
                num_warps=8,
            )  # fmt: skip

    def select(
        self, selection: Selection, scores: Tensor, leading: int, recent: int, batch: Batch, first: int, scratch: Tensor
    ) -> None:
        rows, planes, context = scores.shape
        for known in range(5):
            selecting.select[rows, min(self._parts(rows), _MOST_PARTS)](
                selection.positions, scores, scratch.view(torch.int32), context, leading, recent,
                batch.rows.live, batch.rows.positions, first, selection.size, planes, _BLOCK, _MOST_PARTS, known,
                num_warps=8, maxnreg=255,
            )  # fmt: skip

    def resolve(self, selection: Selection, kv: PagedKV, hot: HotBuffers | None, batch: Batch, scratch: Tensor) -> None:
        rows, block = len(batch.sequences), min(_BLOCK, next_power_of_2(selection.size))
        lists = selection.rows, selection.sources, selection.positions, selection.counts
        if selection.counts is not None:
            selecting.keep_stripe[(rows,)](
                selection.positions, selection.counts, batch.rows.live, batch.rows.positions,
                selection.size, block, kv.stripe.rank, kv.stripe.count,
            )  # fmt: skip
        selecting.locate[(rows,)](
            *lists, len(kv.keys), len(selection.window), *tables(kv, batch), batch.row_starts,
            BLOCK=block,
            **_staging(selection, kv, hot, batch),
        )  # fmt: skip
        if hot:
            programs = min(rows, self._card.processors)
            selecting.use_hot_buffers[(programs,)](
                *lists, hot.state, hot.state.stride(0), hot.counts,
                scratch.view(torch.int32), len(scratch) // 4 // programs - 2 * hot.size,
                kv.page_starts, kv.pages,
                batch.rows.live, batch.rows.slots, batch.rows.positions, batch.sequences, batch.row_starts,
                selection.size, hot.size, kv.keys.shape[2], block,
                num_warps=8,
            )  # fmt: skip

    def fetch(self, selection: Selection, kv: PagedKV, hot: HotBuffers, batch: Batch) -> None:
        assert kv.host
        widths = [plane.shape[3] for plane in kv.planes] + [0, 0]
        if kv.values is kv.keys:  # or each row would cross the bus twice
            widths[1] = widths[3] = 0
        selecting.fetch[(4 * self._card.processors,)](
            selection.rows, selection.sources, selection.counts,
            kv.keys, kv.values, kv.key_scales, kv.value_scales, kv.host.keys,
            staging_window(selection, kv), len(selection.window), kv.keys.stride(0),
            *tables(kv, batch), batch.row_starts, **_staging(selection, kv, hot, batch),
            **dict(zip(("KEY", "VALUE", "KEY_SCALES", "VALUE_SCALES"), widths, strict=False)),
            KV_HEADS=kv.keys.shape[1],
            CELL=kv.cell_bytes // kv.keys.itemsize,
            ROWS=min(32, max(1, 4096 // next_power_of_2(widths[1] or widths[0]))),
        )  # fmt: skip

    def _attend_gathered(
        self,
        out: Tensor,
        queries: Tensor,
        rotary: Rotary | None,
        kv: PagedKV,
        selection: Selection | None,
        batch: Batch,
        scale: float,
        scratch: Tensor,
        sums: Tensor | None,
    ) -> None:
        (rows, heads, value_size), (pages, kv_heads, page_size, _) = out.shape, kv.keys.shape
        group, key_size, picks = heads // kv_heads, queries.shape[2], selection.size if selection else 0
        jobs, partials = rows * kv_heads * -(-group // HEIGHT), scratch.view(torch.float32)
        keys = min(64, max(16, 8192 // side(value_size))) if out.itemsize == 2 else 16
        shortest = 2 * keys  # a shorter part would cost more to merge than it saves
        parts = min(self._parts(jobs), -(-picks // shortest)) if picks else self._parts(jobs)
        tiers = (kv.host.keys, staging_window(selection, kv)) if selection and kv.host else (None, None)
        counts, stripe = selection and selection.counts, (kv.stripe.rank, kv.stripe.count)
        attend_gathered[jobs, parts](
            out, sums, partials, queries, queries.stride(0), queries.stride(1),
            rotary and rotary.frequencies, float(rotary.scale if rotary else 1), scale * LOG2_E,
            selection and selection.rows, counts,
            kv.keys, kv.values, kv.key_scales, kv.value_scales, kv.keys.stride(0), pages, *tiers, *tables(kv, batch),
            heads, group, HEIGHT, key_size, value_size, side(key_size), side(value_size),
            picks, page_size, kv.cell_bytes // kv.keys.itemsize, keys, shortest, bool(rotary and rotary.interleaved),
            kv.format.keys.value, kv.format.values.value, self._card.capability >= 89, *stripe,
            num_warps=8 if value_size > 128 else 4,
        )  # fmt: skip
        if parts > 1:
            merge_parts[rows, heads](
                out, sums, partials, parts, batch.rows.live, batch.rows.positions, counts,
                value_size, side(value_size), picks, shortest, max(1, 8192 // side(value_size)), *stripe,
            )  # fmt: skip


def side(size: int) -> int:
    """Of a tile that tensor cores can take."""
    return int(max(16, next_power_of_2(size)))


def tables(cache: PagedKV | PagedIndex, batch: Batch) -> tuple[Tensor, ...]:
    return cache.page_starts, cache.pages, batch.rows.live, batch.rows.positions, batch.sequences


def _summaries(index: PagedIndex) -> tuple[Tensor, int, Tensor, int]:
    assert index.scales is not None
    return index.keys, index.keys.stride(0), index.scales, index.scales.stride(0)


def staging_window(selection: Selection, kv: PagedKV) -> Tensor:
    return selection.window.view(kv.keys.dtype) if len(selection.window) else kv.keys  # an empty one has no address


def _staging(selection: Selection, kv: PagedKV, hot: HotBuffers | None, batch: Batch) -> dict[str, int]:
    return {
        "PICKS": selection.size,
        "HOT_RUN": hot.size // selection.size if hot else 0,
        "PAGE": kv.keys.shape[2],
        "SPAN": kv.page_size,
        "SEQUENCES": next_power_of_2(len(batch.row_starts) - 1),
    }
