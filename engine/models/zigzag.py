"""Prefill context parallelism, as the layers meet it: each rank runs them on its own rows, and caches everyone's.

So only the kernels that write a cache or a state are wrapped. They get the rows of all ranks, in the step's order.
"""

from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from torch import Tensor

from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.sharding import RankInfo
from spillgate.kernels.types import Batch, Norm, PagedIndex, PagedKV, PagedState, Recurrence, Recurrent, Rotary, Signals

Cache = TypeVar("Cache", PagedKV, PagedIndex, PagedState)


@dataclass(frozen=True)
class Share:
    """How a step's rows are dealt out."""

    group: RankInfo
    most: int  # rows that any rank has
    rows: Tensor  # which of the step's each of this rank's is
    places: Tensor  # for each of the step's: its rank * `most` + its row there


class ZigzagKernels:
    """Stands in for a back end during one step."""

    def __init__(self, ours: ForwardBatch, whole: ForwardBatch, share: Share) -> None:
        self._ours, self._whole, self._share, self._kernels = ours, whole, share, ours.kernels
        self._twins = {_identity(local): twin for local, twin in zip(_caches(ours), _caches(whole), strict=True)}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def collect(self, out: Tensor, *parts: Tensor) -> None:
        """out = the parts side by side, for the rows of all ranks."""
        arena, share, widths = self._ours.arena, self._share, [part.shape[1] for part in parts]
        with arena.frame():
            buffer = arena.take(1 + share.group.size, share.most, sum(widths), dtype=out.dtype)
            for columns, part in zip(buffer[0].split(widths, 1), parts, strict=True):
                self._ours.copy(columns[: len(part)], part)
            self._kernels.call(share.group.all_gather, buffer[1:], buffer[0])
            self._kernels.gather(out, buffer[1:].flatten(0, 1), share.places, self._whole.batch.rows.live)

    def rope_and_cache(
        self,
        qkv: Tensor,
        q_norm: Norm | None,
        k_norm: Norm | None,
        rotary: Rotary | None,
        kv: PagedKV,
        batch: Batch,
        values: Tensor | None = None,
    ) -> None:
        if not kv.read_only:
            with self._ours.arena.frame():
                self._cache_all(qkv[:, kv.query_heads(qkv, values) :], values, k_norm, rotary, self._twin(kv))
        self._kernels.rope_and_cache(qkv, q_norm, k_norm, rotary, kv, batch, values)  # for the queries

    def store_latent(self, compressed: Tensor, norm: Norm, rotary: Rotary, kv: PagedKV, batch: Batch) -> None:
        with self._ours.arena.frame():
            (compressed,) = self._everyone(compressed)
            self._kernels.store_latent(compressed, norm, rotary, self._twin(kv), self._whole.batch)

    def store_index(
        self, keys: Tensor, norm: Norm, bias: Tensor, rotary: Rotary, index: PagedIndex, batch: Batch
    ) -> None:
        with self._ours.arena.frame():
            (keys,) = self._everyone(keys)
            self._kernels.store_index(keys, norm, bias, rotary, self._twin(index), self._whole.batch)

    def store_summaries(self, index: PagedIndex, kv: PagedKV, batch: Batch) -> None:
        self._kernels.store_summaries(self._twin(index), self._twin(kv), self._whole.batch)

    def convolve(
        self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, paged: PagedState, batch: Batch
    ) -> None:
        with self._ours.arena.frame():
            results, (x,) = self._take_like(out), self._everyone(x)
            self._kernels.convolve(results, x, weight, bias, self._twin(paged), self._whole.batch)
            self._keep_ours(out, results)

    def recur(
        self, out: Tensor, signals: Signals, recurrence: Recurrence, paged: PagedState, batch: Batch, scratch: Tensor
    ) -> None:
        """A state passes through every row in turn, so each rank takes it through all."""
        with self._ours.arena.frame():
            results = self._take_like(out)
            signals = Signals(*self._everyone(*(each for each in vars(signals).values() if each is not None)))
            (_, key_heads, key_size), (_, heads, size) = signals.keys.shape, signals.values.shape
            sizes = Recurrent(heads, key_heads, key_size, size, paged.conv.shape[1] + 1, signals.strengths is not None)
            scratch = self._whole.scratch(self._kernels.recurrence_scratch(len(results), sizes))
            self._kernels.recur(results, signals, recurrence, self._twin(paged), self._whole.batch, scratch)
            self._keep_ours(out, results)

    def _cache_all(
        self, heads: Tensor, values: Tensor | None, norm: Norm | None, rotary: Rotary | None, kv: PagedKV
    ) -> None:
        """The kernel wants a query for each key, and gets whatever the memory holds."""
        whole, (_, count, size), kv_heads = self._whole, heads.shape, kv.keys.shape[1]
        parts = [each.flatten(1) for each in (heads, values) if each is not None]
        wide = whole.arena.take(len(whole.order), kv_heads * size + sum(p.shape[1] for p in parts), dtype=heads.dtype)
        self.collect(wide[:, kv_heads * size :], *parts)
        qkv, rest = wide.tensor_split([(kv_heads + count) * size], 1)
        if rotary and rotary.is_long is not None:
            rotary = replace(rotary, is_long=whole.is_long)
        if rotary and rotary.shifts is not None:
            rotary = replace(rotary, shifts=whole.shifts)
        apart = None if values is None else rest.unflatten(1, values.shape[1:])
        self._kernels.rope_and_cache(qkv.unflatten(1, (-1, size)), None, norm, rotary, kv, whole.batch, apart)

    def _everyone(self, *ours: Tensor) -> list[Tensor]:
        """Each with the rows of all ranks. If there are several, they have gaps."""
        widths = [each[0].numel() for each in ours]
        wide = self._whole.arena.take(len(self._whole.order), sum(widths), dtype=ours[0].dtype)
        self.collect(wide, *(each.flatten(1) for each in ours))
        return [part.unflatten(1, each.shape[1:]) for part, each in zip(wide.split(widths, 1), ours, strict=True)]

    def _take_like(self, ours: Tensor) -> Tensor:
        return self._whole.arena.take(len(self._whole.order), *ours.shape[1:], dtype=ours.dtype)

    def _keep_ours(self, out: Tensor, everyone: Tensor) -> None:
        self._kernels.gather(out.flatten(1), everyone.flatten(1), self._share.rows, self._ours.batch.rows.live)

    def _twin(self, cache: Cache) -> Cache:
        """The same memory, with the whole step's tables."""
        return cast(Cache, self._twins[_identity(cache)])


def _caches(step: ForwardBatch) -> list[PagedKV | PagedIndex | PagedState]:
    return [*(kv for group in step.caches for kv in group), *step.indexes, *step.states]


def _identity(cache: PagedKV | PagedIndex | PagedState) -> int:
    return id(cache.state if isinstance(cache, PagedState) else cache.keys)
