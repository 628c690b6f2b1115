"""MTP with a layer for each place in a draft.

Layer i pairs the state of position p with token p + i + 1. Cached at p, that row would depend on tokens that its page's
key does not cover. So it is computed and cached at the position of its token instead, which RoPE does not notice, and
each page also *carries* the states that the rows of the next position start from. Any hit is then exact.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import torch
from torch import Tensor

from spillgate.engine.models.cache_layout import CellLayout, IndexLayout, PageLayout
from spillgate.engine.models.decoder import Decoder
from spillgate.engine.models.drafters.base import Drafter, SampleStep
from spillgate.engine.models.drafters.eagle import Mtp
from spillgate.engine.models.drafters.streams import StreamsMtp
from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.types import Batch, PagedIndex, PagedKV


@dataclass(frozen=True, kw_only=True)
class CarryingLayout(PageLayout):
    """The layers' rows, then the states that they carry."""

    kv: PageLayout
    carried: IndexLayout

    @property
    def nbytes(self) -> int:
        return self.kv.nbytes + self.carried.nbytes

    def describe(self) -> dict[str, object]:
        return self.kv.describe() | {"carried": self.carried.describe()}

    def layer_views(self, pool: Tensor, page_starts: Tensor, pages: Tensor) -> Sequence[PagedKV | PagedIndex]:
        rows, carried = pool.view(-1, self.nbytes).tensor_split([self.kv.nbytes], 1)
        return [
            *self.kv.layer_views(rows, page_starts, pages),
            *self.carried.layer_views(carried, page_starts, pages),
        ]


class MultiLayerMtp(Drafter):
    """It drafts as its layer number `depth`. The last one also takes the places that have none."""

    keeps_window_only = True

    def __init__(self, spec: ModelSpec, weights: Weights, target: Decoder) -> None:
        assert spec.mtp
        self.spec, self._chained, self._depth = spec, spec.mtp.chained, 0
        kind = StreamsMtp if spec.streams else Mtp
        self._layers: list[Mtp | StreamsMtp] = [
            kind(replace(spec, layers=1, first_layer=spec.first_layer + depth), weights, target, ahead=0)
            for depth in range(spec.layers)
        ]
        first = self._layers[0]
        self.state_size, self.aux_layers, self.aux_size = first.state_size, first.aux_layers, first.aux_size

    def by_place(self) -> Sequence[Drafter]:
        drafters = [copy(self) for _ in self._layers]
        for depth, drafter in enumerate(drafters):
            drafter._depth = depth
        return drafters

    def cache_group(self, like: PageLayout) -> PageLayout:
        rows = super().cache_group(like)
        shared = {each.name: getattr(rows, each.name) for each in fields(PageLayout)}
        if type(rows) is PageLayout:  # it cannot share a page, and FlashInfer would read it without `seen_from`
            rows = CellLayout(**shared, value_size=rows.head_size)
        carried = IndexLayout(rows.layers, 1, rows.page_size, self.state_size, rows.dtype)
        return CarryingLayout(**shared, kv=rows, carried=carried)

    def ingest(self, step: ForwardBatch, features: list[Tensor], states: Tensor) -> None:
        places, last = _Places.of(step, len(self._layers)), len(self._layers) - 1
        for depth, layer in enumerate(self._layers):
            step.kernels.call(_store, step.indexes[depth], states if depth else features[0], places)
            with step.arena.frame():
                own, previous = self._begin(step, depth, places, states)
                if self._chained and depth < last:
                    layer.forward(own, previous, states)
                else:  # nothing reads its output
                    layer.cache(own, previous)
                    if depth < last:
                        step.copy(states, previous)

    def forward(self, step: ForwardBatch, previous: Tensor, states: Tensor) -> None:
        places, depth, last = _Places.of(step, len(self._layers)), self._depth, len(self._layers) - 1
        own, previous = self._begin(step, depth, places, states)
        self._layers[depth].forward(own, previous, states)
        passed = states if self._chained or depth == last else previous
        step.kernels.call(_store, step.indexes[min(depth + 1, last)], passed, places)

    def logits(self, step: SampleStep, states: Tensor) -> Tensor:
        return self._layers[self._depth].logits(step, states)

    def _begin(self, step: ForwardBatch, depth: int, places: "_Places", like: Tensor) -> tuple[ForwardBatch, Tensor]:
        """The step as one layer sees it, and the states that it starts from."""
        previous = step.arena.take(*like.shape, dtype=like.dtype)
        step.kernels.call(_load, previous, step.indexes[depth], places, depth)
        return replace(step, caches=[[replace(step.caches[0][depth], seen_from=places.firsts[depth])]]), previous


class _Places(NamedTuple):
    """Where a step's rows are in the pages. Padding repeats the last live row, so that storing it changes nothing."""

    rows: Tensor
    ages: Tensor  # how many positions the cache has before the row's
    pages: Tensor  # [2, rows]: of the row's position, and of the one before
    offsets: Tensor
    firsts: Tensor  # [layers, sequences]: the first position that has a row, for want of a state before that

    @classmethod
    def of(cls, step: ForwardBatch, layers: int) -> "_Places":
        rows, sequences = len(step.order), len(step.batch.row_starts) - 1
        shapes = (rows,), (rows,), (2, rows), (2, rows), (layers, sequences)
        places = cls(*(step.arena.take(*shape, dtype=torch.int32) for shape in shapes))
        step.kernels.call(_locate, places, step.batch, step.order, step.indexes[0], step.caches[0][0].seen_from)
        return places


def _locate(places: _Places, batch: Batch, order: Tensor, carried: PagedIndex, rebuilt_from: Tensor | None) -> None:
    rows = torch.minimum(order, batch.rows.live - 1, out=places.rows)
    sequences, positions, page_size = batch.sequences[rows], batch.rows.positions[rows], carried.keys.shape[2]
    places.ages.copy_(positions if rebuilt_from is None else positions - rebuilt_from[sequences])
    both = torch.stack([positions, positions - places.ages.clamp(max=1)])
    places.pages.copy_(carried.pages[carried.page_starts[sequences] + both // page_size])
    places.offsets.copy_(both % page_size)
    for depth, firsts in enumerate(places.firsts):
        firsts.fill_(depth + 1)
    if rebuilt_from is not None:
        places.firsts.add_(rebuilt_from)


def _store(carried: PagedIndex, states: Tensor, places: _Places) -> None:
    carried.keys[places.pages[0], 0, places.offsets[0]] = states[places.rows].to(carried.keys.dtype)


def _load(out: Tensor, carried: PagedIndex, places: _Places, depth: int) -> None:
    out.copy_(carried.keys[places.pages[1], 0, places.offsets[1]])
    out.masked_fill_(places.ages[:, None] <= depth, 0)  # nobody sees such a row, but its KV must be finite
