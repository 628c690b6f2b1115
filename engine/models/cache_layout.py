"""What the bytes of a page mean."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from spillgate.engine.models.parts import CacheSpec, LayerSpec, Role
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.stripes import stripe_of
from spillgate.kernels.formats import PLAIN, Cell, KVFormat
from spillgate.kernels.types import PagedIndex, PagedKV, PagedState, Stripe

_ENCODER_VERSION = 1  # stands for the planes' order, the Hadamard transform and the choice of scales


@dataclass(frozen=True)
class PageLayout:
    """One cache group's page: all its layers' keys and values for a run of tokens, in one piece of memory."""

    layers: int
    heads: int
    page_size: int
    head_size: int
    dtype: torch.dtype
    format: KVFormat = PLAIN
    key_centers: Tensor | None = field(default=None, compare=False)  # float32 [layers, heads, head size]
    window: int = 0  # if set, a token sees only so many positions, its own among them
    role: Role = Role.ATTENTION
    chunked: bool = False  # a window that begins anew needs no page that a sliding one does not
    stripe: Stripe = Stripe()  # the page's tokens that this rank holds

    @property
    def rows(self) -> int:
        return self.page_size // self.stripe.count

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layers, 2, self.heads, self.rows, self.head_size

    @property
    def grows(self) -> bool:
        """Whether a sequence needs ever more of these pages."""
        return not self.window

    @property
    def nbytes(self) -> int:
        if self.format.quantized:
            return self.format.page_bytes((self.layers, self.heads, self.rows), self.head_size)
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        """Of one token in one layer."""
        return self.nbytes // (self.layers * self.rows)

    def describe(self) -> dict[str, object]:
        """For the names of stored pages: if the bytes come to mean something else, this must change."""
        facts: dict[str, object] = {"dtype": str(self.dtype).removeprefix("torch."), "shape": self.shape}
        if self.window:
            facts["window"] = self.window
        if self.stripe.count > 1:
            facts["stripes"] = self.stripe.count
        if self.format.quantized:
            facts |= {"format": self.format.name, "encoder": _ENCODER_VERSION}
        if self.key_centers is not None:
            facts["key_centers"] = hashlib.sha256(self.key_centers.cpu().numpy().tobytes()).hexdigest()
        return facts

    def layer_views(self, pool: Tensor, page_starts: Tensor, pages: Tensor) -> Sequence[PagedKV | PagedIndex]:
        """Each layer's cache within `pool`, the bytes of any number of pages."""
        layers, paged = (
            range(self.layers),
            partial(PagedKV, window=self.window, chunked=self.chunked, stripe=self.stripe),
        )
        if not self.format.quantized:
            both = pool.view(self.dtype).view(-1, *self.shape)
            return [paged(both[:, layer, 0], both[:, layer, 1], page_starts, pages) for layer in layers]
        planes = self.format.planes(pool, (self.layers, self.heads, self.rows), self.head_size)
        keys, values, key_scales, value_scales = planes
        centers = [None] * self.layers if self.key_centers is None else self.key_centers
        return [
            paged(
                keys[:, n],
                values[:, n],
                page_starts,
                pages,
                self.format,
                key_scales[:, n],
                value_scales[:, n],
                centers[n],
            )
            for n in layers
        ]


@dataclass(frozen=True, kw_only=True)
class CellLayout(PageLayout):
    """For latent and sparse attention, which read single rows, and for values that are shorter than keys.

    Each layer is one piece of the page.
    """

    value_size: int  # a latent cache's values are its latents, and its keys only the rotated part
    selection: tuple[tuple[str, object], ...] = ()  # of approximate attention, which shapes later layers' rows
    index: PageLayout | None = None  # a drafter has only one group, so there the index shares the page

    @property
    def cell(self) -> Cell:
        return Cell(self.heads, self.rows, self.head_size, self.value_size, self.dtype, self.format)

    @property
    def nbytes(self) -> int:
        return self.layers * self.cell.nbytes + (self.index.nbytes if self.index else 0)

    def describe(self) -> dict[str, object]:
        facts = super().describe() | {"layout": "cells", "value_size": self.value_size, **dict(self.selection)}
        return facts | ({"index": self.index.describe()} if self.index else {})

    def layer_views(self, pool: Tensor, page_starts: Tensor, pages: Tensor) -> Sequence[PagedKV | PagedIndex]:
        *cells, rest = pool.view(-1, self.nbytes).tensor_split(
            [self.cell.nbytes * (n + 1) for n in range(self.layers)], 1
        )
        centers = [None] * self.layers if self.key_centers is None else self.key_centers
        paged = partial(replace, window=self.window, stripe=self.stripe)
        views = [
            paged(PagedKV.of_cells(self.cell, cell, page_starts, pages), key_centers=center)
            for cell, center in zip(cells, centers, strict=True)
        ]
        return [*views, *(self.index.layer_views(rest, page_starts, pages) if self.index else ())]


@dataclass(frozen=True, kw_only=True)
class IndexLayout(PageLayout):
    """An indexer's keys, in the model's own type whatever the format of the rows that they select."""

    @property
    def nbytes(self) -> int:
        return _padded(self.layers * self.page_size * self.head_size * self.dtype.itemsize)

    def describe(self) -> dict[str, object]:
        return super().describe() | {"layout": "index"}

    def layer_views(self, pool: Tensor, page_starts: Tensor, pages: Tensor) -> Sequence[PagedKV | PagedIndex]:
        keys = _plane(pool.view(-1, self.nbytes), self.dtype, self.layers, 1, self.page_size, self.head_size)
        return [PagedIndex(layer, page_starts, pages) for layer in keys.unbind(1)]


@dataclass(frozen=True, kw_only=True)
class SummaryLayout(PageLayout):
    """Keys in two bits a channel: every layer's words, then every layer's scales."""

    @property
    def nbytes(self) -> int:
        return _padded(self.layers * self.heads * self.page_size * (self.head_size // 4 + 2))

    def describe(self) -> dict[str, object]:
        return super().describe() | {"layout": "summaries"}

    def layer_views(self, pool: Tensor, page_starts: Tensor, pages: Tensor) -> Sequence[PagedKV | PagedIndex]:
        memory, heads = pool.view(-1, self.nbytes), (self.layers, self.heads)
        words = _plane(memory, torch.int32, *heads, self.head_size // 16, self.page_size)
        scales = _plane(memory[:, 4 * math.prod(words.shape[1:]) :], torch.bfloat16, *heads, self.page_size)
        centers = [None] * self.layers if self.key_centers is None else self.key_centers
        return [PagedIndex(words[:, n], page_starts, pages, scales[:, n], centers[n]) for n in range(self.layers)]


@dataclass(frozen=True, kw_only=True)
class StateLayout(PageLayout):
    """A page is one whole state of the recurrent layers: every layer's state, then every layer's latest inputs."""

    conv: tuple[int, int]  # the shape of those inputs
    state_size: int  # a head's state is [head size, state size]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layers, self.heads, self.head_size, self.state_size

    @property
    def grows(self) -> bool:
        return False

    @property
    def nbytes(self) -> int:
        return _padded(4 * math.prod(self.shape) + self.layers * math.prod(self.conv) * self.dtype.itemsize, 64)

    def describe(self) -> dict[str, object]:
        return super().describe() | {"layout": "state", "conv": self.conv, "page_size": self.page_size}

    def state_views(self, pool: Tensor, sources: Tensor, targets: Tensor) -> list[PagedState]:
        memory = pool.view(-1, self.nbytes)
        states = _plane(memory, torch.float32, *self.shape)
        inputs = _plane(memory[:, 4 * math.prod(self.shape) :], self.dtype, self.layers, *self.conv)
        return [PagedState(inputs[:, n], states[:, n], sources, targets) for n in range(self.layers)]


def _plane(pages: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    return pages[:, : math.prod(shape) * dtype.itemsize].view(dtype).view(len(pages), *shape)


def _padded(size: int, multiple: int = 16) -> int:
    return -(-size // multiple) * multiple


def page_layouts(spec: ModelSpec, page_size: int, dtype: torch.dtype, format: KVFormat) -> list[PageLayout]:
    """One for each of the cache groups that the spec's layers declare."""

    def layout(cache: CacheSpec, layers: list[LayerSpec]) -> PageLayout:
        sparsity, count = spec.sparsity, len(layers)
        sizes = count, 1 if spec.latent else spec.kv_heads, page_size, spec.head_size, dtype
        if cache.role is Role.STATE and spec.recurrence:
            state = spec.recurrence.sizes
            sizes, conv = (
                (count, state.heads, page_size, state.key_size, torch.float32),
                (state.taps - 1, state.channels),
            )
            return StateLayout(*sizes, conv=conv, state_size=state.value_size)
        if cache.role is Role.INDEX and sparsity:
            indexer = sparsity.indexer
            return IndexLayout(count, 1, page_size, indexer.size, dtype) if indexer else SummaryLayout(*sizes)
        if layers[0].mixer == "mla" and spec.latent:
            return CellLayout(*sizes, format, value_size=spec.latent.rank)
        if layers[0].mixer == "sparse" and sparsity:
            facts = ("selected", sparsity.selected), ("leading", sparsity.leading), ("recent", sparsity.recent)
            return CellLayout(*sizes, format, value_size=spec.head_size, selection=facts)
        kind = next(kind for kind in spec.attention_kinds if (kind.window, kind.heads) == (cache.window, cache.heads))
        sizes = count, kind.kv_heads, page_size, kind.head_size, dtype
        rows = partial(CellLayout, value_size=kind.value_size) if kind.value_size else PageLayout
        return rows(*sizes, format, window=cache.window, chunked=kind.chunked)

    return [placed(spec, layout(cache, layers), cache.role) for cache, layers in spec.cache_groups.items()]


def placed(spec: ModelSpec, layout: PageLayout, role: Role) -> PageLayout:
    stripe = stripe_of(spec.mesh, layout.heads, layout.window) if role is Role.ATTENTION else Stripe()
    return replace(layout, role=role, stripe=stripe)


def group_of(layouts: Sequence[PageLayout], role: Role) -> int:
    """The number of the first group that has this role. Of attention's, that is full attention, if any."""
    return next(number for number, layout in enumerate(layouts) if layout.role is role)
