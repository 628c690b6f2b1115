"""What the runner needs of the model that it serves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spillgate.engine.devices.arena import Arena
from spillgate.engine.models.cache_layout import PageLayout
from spillgate.engine.models.overlay import Overlay
from spillgate.engine.models.sharding import RankInfo
from spillgate.engine.models.sites import Site, Sites
from spillgate.engine.models.spec import ModelSpec
from spillgate.kernels.adapters import Adapters
from spillgate.kernels.formats import KVFormat
from spillgate.kernels.interface import Kernels
from spillgate.kernels.slots import HEADER_WORDS
from spillgate.kernels.types import (
    Batch,
    HotBuffers,
    Matrix,
    PagedIndex,
    PagedKV,
    PagedState,
    Rows,
    Selection,
)

AuxOutputs = Sequence[tuple[int, Tensor]]  # a layer, and where to copy the residual stream that enters it
Adapt = Callable[[Tensor, Tensor, Tensor], None]  # adds to a product, given that, its input and the live rows


@dataclass(frozen=True)
class TailRows:
    """The rows of a step that go through a model's last layers. Every sequence has at least one."""

    batch: Batch
    rows: Tensor  # which of the step's each is
    places: Tensor  # for each of the step's rows, its own among these, or else a later one's
    seen_from: Tensor  # as in `PagedKV`
    adapters: Tensor  # their `lists`


@dataclass(frozen=True)
class ForwardBatch:
    """All that a forward pass may touch besides its weights. Tensors of indices have an entry for each row."""

    kernels: Kernels
    arena: Arena
    batch: Batch
    slot_table: Tensor
    caches: list[list[PagedKV]]  # by the model's cache group, then by layer within it
    drafts: Tensor  # a token that the host gives the row, or NO_TOKEN
    order: Tensor  # 0, 1, 2, ...
    past_first: Tensor  # the same plus 1, but 0 at a sequence's position 0
    places: Rows  # the step's samples; a block of drafts gives its rows' true positions here
    attend_up_to: Batch | None = None  # how far each row may attend, if not to its own position
    states: Sequence[PagedState] = ()  # by layer, among the recurrent ones
    # Sparse attention has one of each of these for every layer that selects; hot buffers only with a host pool.
    indexes: Sequence[PagedIndex] = ()
    hot: Sequence[HotBuffers] = ()
    selection: Selection | None = None  # the latest such layer's
    is_long: Tensor | None = None  # by sequence: whether it takes LongRoPE's long frequencies
    shifts: Tensor | None = None  # as in `Rotary`
    overlay: Overlay | None = None
    tail: TailRows | None = None
    adapters: Adapters | None = None
    layer_inputs: Tensor | None = None  # [rows, layers, size], for a model with an embedding for each layer

    @property
    def context(self) -> int:
        return self.slot_table.shape[1] - HEADER_WORDS

    def copy(self, out: Tensor, x: Tensor) -> None:
        self.kernels.gather(out, x, self.order[: len(out)], self.batch.rows.live)

    def scratch(self, size: int) -> Tensor:
        return self.arena.take(size, dtype=torch.uint8)

    def scratch_for(self, x: Tensor, weight: Matrix) -> Tensor | None:
        size = self.kernels.product_scratch(len(x), x.shape[1], weight, x.dtype)
        return self.scratch(size) if size else None

    def adapt(self, site: Site, out: Tensor, x: Tensor) -> None:
        """After the product that made `out` from `x`."""
        if self.adapters:
            live = self.batch.rows.live if self.adapters.starts is None else self.adapters.starts[-1:]
            site.add(self.kernels, self.arena, self.adapters, out, x, live)

    def all_reduce(self, update: Tensor, shard: RankInfo) -> None:
        """Each rank's block has given a part of it."""
        if shard.size > 1:
            self.kernels.call(shard.all_reduce, update, self.batch.rows.live)


class Model(ABC):
    spec: ModelSpec
    dtype: torch.dtype
    activation_dtype: torch.dtype
    head: Matrix
    sites: Sites  # these two, if it can take adapters
    head_site: Site
    # A model that is not made of kernels alone has limits to its recordings, and allocates up to so many bytes for each
    # token of a step. On tensors that have no memory it takes only what it needs of the arena, so it can be measured.
    recordable = True
    largest_recording = 2**31
    loose_bytes = 0

    @abstractmethod
    def cache_groups(self, page_size: int, format: KVFormat) -> list[PageLayout]: ...

    @abstractmethod
    def forward(self, step: ForwardBatch, hidden: Tensor, aux: AuxOutputs = ()) -> None:
        """Extend the cache by the step's tokens, and leave their final, normed states in `hidden`."""

    def project(
        self, kernels: Kernels, logits: Tensor, states: Tensor, live: Tensor, adapt: Adapt | None = None
    ) -> None:
        """With several ranks, for this one's run of the vocabulary."""
        kernels.linear(logits, states, self.head, None, live)
        if adapt:
            adapt(logits, states, live)
        if self.spec.logit_cap:
            kernels.soft_cap(logits, self.spec.logit_cap, live)
