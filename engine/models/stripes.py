"""Decode context parallelism: ranks that would hold copies of a KV head hold one stripe of its positions each.

Each attends to its stripe for the query heads of all. An all-to-all then brings a rank the results for its own heads,
which it merges by their log-sum-exp. Layers see none of this: their kernels are wrapped.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from spillgate.engine.devices.arena import Arena, round_up
from spillgate.engine.models.sharding import Mesh, RankInfo, ShardedDim
from spillgate.kernels.interface import Kernels
from spillgate.kernels.types import Batch, PagedIndex, PagedKV, Rotary, Rows, Selection, Softmax, Stripe

_ROWS = 512  # at a time, as the queries of all heads would be the largest thing in a long step's arena

# Given queries, a selection and a batch, it fills in the results and their log-sum-exp.
_Attend = Callable[[list[Tensor], Selection | None, Batch, Tensor], Tensor]


def stripe_of(mesh: Mesh, kv_heads: int, window: int) -> Stripe:
    """What this rank holds of a cache. A window is small, and stays whole."""
    group = mesh.decode_context
    firsts = kv_heads.starts if isinstance(kv_heads, ShardedDim) else []
    is_copied = all(first == firsts[rank - rank % group.size] for rank, first in enumerate(firsts))
    return Stripe(group.rank, group.size) if is_copied and not window else Stripe()


def striped(kernels: Kernels, arena: Arena, group: RankInfo) -> Kernels:
    return kernels if group.size == 1 else cast(Kernels, StripedKernels(kernels, arena, group))


def unstriped(kernels: Kernels) -> Kernels:
    return kernels._kernels if isinstance(kernels, StripedKernels) else kernels


class StripedKernels:
    """Stands in for a back end during one step."""

    def __init__(self, kernels: Kernels, arena: Arena, group: RankInfo) -> None:
        self._kernels, self._arena, self._group = kernels, arena, group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def attend(
        self,
        out: Tensor,
        queries: Tensor,
        kv: PagedKV,
        batch: Batch,
        scale: float,
        scratch: Tensor,
        softmax: Softmax | None = None,
    ) -> None:
        if kv.stripe.count == 1:
            return self._kernels.attend(out, queries, kv, batch, scale, scratch, softmax)

        def attend(given: list[Tensor], _: object, batch: Batch, sums: Tensor) -> Tensor:
            results = self._arena.take(*sums.shape, out.shape[2], dtype=out.dtype)
            size = self._kernels.attention_scratch(len(sums), sums.shape[1], queries.shape[2], kv.keys.shape[1])
            scratch, no_sinks = self._arena.take(size, dtype=torch.uint8), softmax and replace(softmax, sinks=None)
            self._kernels.attend(results, given[0], kv, batch, scale, scratch, no_sinks, sums)
            return results

        return self._attend(out, [queries], None, batch, attend, softmax.sinks if softmax else None)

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
    ) -> None:
        def attend(given: list[Tensor], selection: Selection | None, batch: Batch, sums: Tensor) -> Tensor:
            self._kernels.attend_latent(given[0], given[1], rotary, kv, selection, batch, scale, scratch, sums)
            return given[0]

        self._attend(latents, [latents, queries], selection, batch, attend)

    def attend_selected(
        self,
        out: Tensor,
        queries: Tensor,
        kv: PagedKV,
        selection: Selection,
        batch: Batch,
        scale: float,
        scratch: Tensor,
    ) -> None:
        def attend(given: list[Tensor], selection: Selection | None, batch: Batch, sums: Tensor) -> Tensor:
            assert selection
            results = self._arena.take(*sums.shape, out.shape[2], dtype=out.dtype)
            self._kernels.attend_selected(results, given[0], kv, selection, batch, scale, scratch, sums)
            return results

        self._attend(out, [queries], selection, batch, attend)

    def store_summaries(self, index: PagedIndex, kv: PagedKV, batch: Batch) -> None:
        """Every rank selects from all of them, and only one has the key to make each from."""
        self._kernels.store_summaries(index, kv, batch)
        self._kernels.call(_share_summaries, index, batch, self._group)

    def score_summaries(
        self, scores: Tensor, queries: Tensor, mixed: bool, index: PagedIndex, batch: Batch, *rest: Any
    ) -> None:
        """By the heads of all, so that all select alike."""
        _, first, _ = rest
        if not first:  # they last until the selection's frame ends
            (self._scored_by,) = self._gather([queries], batch.rows.live)
        self._kernels.score_summaries(scores, self._scored_by, mixed, index, batch, *rest)

    def _attend(
        self,
        out: Tensor,
        queries: list[Tensor],
        selection: Selection | None,
        batch: Batch,
        attend: _Attend,
        sinks: Tensor | None = None,
    ) -> None:
        """A sink joins only in the merge, so that it counts once."""
        take, ranks, (_, heads, size) = self._arena.take, self._group.size, out.shape
        width = round_up(heads * size * out.itemsize, 16) // 4  # of a row's results, in float32s; its sums follow
        for rows, part in self._parts(batch):
            count, live = len(part.sequences), part.rows.live
            given = self._gather([each[rows] for each in queries], live)
            sums = take(count, ranks * heads, dtype=torch.float32)
            results = attend(given, selection and _rows_of(selection, rows), part, sums)
            sent, received = take(2, ranks, count, width + round_up(4 * heads, 16) // 4, dtype=torch.float32)
            outgoing, incoming = (
                (each.view(out.dtype)[..., : heads * size].unflatten(2, (heads, size)), each[..., width:][..., :heads])
                for each in (sent, received)
            )
            self._kernels.call(_trade, received, sent, outgoing, (results, sums), live, self._group)
            self._kernels.merge_attention(out[rows], *incoming, sinks, live)

    def _gather(self, queries: list[Tensor], live: Tensor) -> list[Tensor]:
        """Each with the heads of all ranks."""
        take, ranks = partial(self._arena.take, dtype=queries[0].dtype), self._group.size
        (rows, heads, _), sizes = queries[0].shape, [each.shape[2] for each in queries]
        given = [take(rows, ranks * heads, size) for size in sizes]
        with self._arena.frame():
            buffer = take(1 + ranks, rows, heads, sum(sizes))
            self._kernels.call(_gather, given, buffer[1:], buffer[0], queries, live, self._group)
        return given

    def _parts(self, batch: Batch) -> Iterator[tuple[slice, Batch]]:
        """Each in a frame of its own."""
        for first in range(0, len(batch.sequences), _ROWS):
            with self._arena.frame():
                rows, part = slice(first, first + _ROWS), batch
                if len(batch.sequences) > _ROWS:
                    live, starts = (self._arena.take(n, dtype=torch.int32) for n in (1, len(batch.row_starts)))
                    tokens = Rows(live, batch.rows.slots[rows], batch.rows.positions[rows])
                    self._kernels.call(_count_from, part := Batch(tokens, batch.sequences[rows], starts), batch, first)
                yield rows, part


def _rows_of(selection: Selection, rows: slice) -> Selection:
    assert selection.counts is not None
    lists = selection.positions[rows], selection.rows[rows], selection.sources[rows]
    return Selection(*lists, selection.window, selection.counts[rows])


def _count_from(part: Batch, batch: Batch, first: int) -> None:
    for ours, whole in (part.rows.live, batch.rows.live), (part.row_starts, batch.row_starts):
        torch.sub(whole, first, out=ours).clamp_(0, len(part.sequences))


def _gather(
    given: list[Tensor], everyone: Tensor, ours: Tensor, queries: list[Tensor], live: Tensor, group: RankInfo
) -> None:
    if rows := group.rows(ours, live):
        torch.cat([each[:rows] for each in queries], 2, out=ours[:rows])
        group.all_gather(everyone[:, :rows], ours[:rows])
        for out, part in zip(given, everyone[:, :rows].split([each.shape[2] for each in given], 3), strict=True):
            out[:rows].unflatten(1, (group.size, -1)).copy_(part.transpose(0, 1))


def _trade(
    received: Tensor, sent: Tensor, parts: tuple[Tensor, ...], ours: tuple[Tensor, ...], live: Tensor, group: RankInfo
) -> None:
    """`parts` are where `ours` go within `sent`."""
    if rows := group.rows(ours[0], live):
        for part, each in zip(parts, ours, strict=True):
            part[:, :rows].copy_(each[:rows].unflatten(1, (group.size, -1)).transpose(0, 1))
        group.all_to_all(received[:, :rows], sent[:, :rows])


def _share_summaries(index: PagedIndex, batch: Batch, group: RankInfo) -> None:
    assert index.scales is not None
    live, page_size = batch.rows.live, index.keys.shape[3]
    order = torch.arange(group.rows(batch.sequences, live), device=live.device)
    rows = order * (order < live)  # padding repeats the first
    positions = batch.rows.positions[rows]
    pages = index.pages[index.page_starts[batch.sequences[rows]] + positions // page_size]
    for plane in index.keys.movedim(3, 1), index.scales.movedim(2, 1):
        ours = plane[pages, positions % page_size].contiguous()
        group.all_gather(everyone := ours.new_empty(group.size, *ours.shape), ours)
        plane[pages, positions % page_size] = everyone[positions % group.size, order]
