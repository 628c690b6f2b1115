"""What the runner needs of a drafting model, and the parts that several have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from spillgate.engine.devices.arena import Arena
from spillgate.engine.errors import StartupError
from spillgate.engine.models.cache_layout import CellLayout, PageLayout
from spillgate.engine.models.decoder import Decoder, layouts_of
from spillgate.engine.models.layers.embedding import VocabParallelMatrix, embed, load_vocabulary, project
from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.parts import Role
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.interface import Kernels
from spillgate.kernels.types import Matrix, Norm, Rows


@dataclass(frozen=True)
class SampleStep:
    """All that turning states into logits may touch."""

    kernels: Kernels
    arena: Arena
    rows: Rows  # the tokens that the drafts will follow
    slot_table: Tensor

    def product(self, x: Tensor, matrix: Matrix) -> Tensor:
        size = matrix.tokens.whole if isinstance(matrix, VocabParallelMatrix) else matrix.outputs
        out = self.arena.take(len(x), size, dtype=x.dtype)
        project(self.kernels, self.arena, out, x, matrix, self.rows.live)
        return out

    def normed(self, x: Tensor, norm: Norm) -> Tensor:
        out = self.arena.take(*x.shape, dtype=x.dtype)
        self.kernels.add_rms_norm(out, x, None, norm, self.rows.live)
        return out


class Drafter(ABC):
    """It leaves a state for each row that it runs on, and a draft is sampled from a state's logits."""

    spec: ModelSpec
    state_size: int
    aux_layers: tuple[int, ...] = ()  # the target's layers whose input it reads; one past the last is its output
    aux_size = 0  # of each of those, if it is not the target's width
    follows_target = True  # whether `ingest` runs on every step of the target
    keeps_window_only = False  # or all its pages, even if it has a window, as its stored pages always have been

    def by_place(self) -> "Sequence[Drafter]":
        """Who drafts each of a draft's first tokens. The last drafts the others too."""
        return [self]

    def cache_group(self, like: PageLayout) -> PageLayout:
        """Its keys are not centered: their rounding can cost a draft, but never changes a reply."""
        rows, *index = layouts_of(self.spec, like.page_size, like.dtype, like.format)
        rows = replace(rows, role=Role.DRAFT)
        return replace(rows, index=index[0]) if isinstance(rows, CellLayout) and index else rows

    def ingest(self, step: ForwardBatch, features: list[Tensor], states: Tensor) -> None:  # noqa: B027
        """Extend the cache by a step that the target has sampled. `features` has each tap, or else its output."""

    @abstractmethod
    def forward(self, step: ForwardBatch, previous: Tensor, states: Tensor) -> None:
        """One pass of drafting. Row i of `previous` is the state that the last pass sampled its i-th draft from."""

    @abstractmethod
    def logits(self, step: SampleStep, states: Tensor) -> Tensor:
        """Over the target's vocabulary."""


class DraftModel(Drafter):
    """An ordinary, smaller model."""

    follows_target = False

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self.spec, self.state_size = spec, spec.hidden_size
        self._decoder = Decoder(spec, weights)

    def forward(self, step: ForwardBatch, previous: Tensor, states: Tensor) -> None:
        self._decoder.forward(step, states)

    def logits(self, step: SampleStep, states: Tensor) -> Tensor:
        return step.product(states, self._decoder.head)


class Vocabulary:
    """A head's embedding and output matrices: its own where it ships them, else the target's."""

    def __init__(
        self, weights: Weights, target: Decoder, spec: ModelSpec, size: int, names: tuple[str, str] | None
    ) -> None:
        full, width, (embedding, head) = target.spec.vocab_size, spec.hidden_size, names or ("", "")
        owns = [bool(name) and weights.has(f"{name}.weight") for name in (embedding, head)]
        owns[1] |= size != full
        if not all(owns) and width != target.spec.hidden_size:
            raise StartupError(
                f"the drafter is {width} wide and the model {target.spec.hidden_size}, so they cannot share"
            )
        self.embedding = load_vocabulary(weights, spec.shard, embedding, full, width) if owns[0] else target.embedding
        self.head = load_vocabulary(weights, spec.shard, head, size, width) if owns[1] else target.head
        self._columns = weights.derived("d2t", size, full, partial(_columns, full)) if size != full else None

    def spread(self, step: SampleStep, logits: Tensor, extra: Tensor | None = None) -> Tensor:
        """The head's logits, plus `extra`, at the target's token ids. Only there do they meet the target's noise."""
        if self._columns is None and extra is None:
            return logits
        width = logits.shape[1] if self._columns is None else len(self._columns)
        out = step.arena.take(len(logits), width, dtype=logits.dtype)
        step.kernels.spread(out, logits, extra, self._columns, step.rows.live)
        return out


def _columns(vocab_size: int, offsets: Tensor) -> Tensor:
    own = torch.arange(len(offsets))
    targets = own + offsets.cpu()
    if not 0 <= targets.min() <= targets.max() < vocab_size:
        raise StartupError("the drafter's d2t points outside the model's vocabulary")
    return torch.full((vocab_size,), -1).index_put((targets,), own)


def normed(step: ForwardBatch, x: Tensor, norm: Norm) -> Tensor:
    out = step.arena.take(*x.shape, dtype=x.dtype)
    step.kernels.add_rms_norm(out, x, None, norm, step.batch.rows.live)
    return out


def next_embeddings(step: ForwardBatch, table: Matrix, like: Tensor, ahead: int = 1) -> Tensor:
    """Each row's embedding of the token that is so far `ahead` of its own."""
    out = step.arena.take(*like.shape, dtype=like.dtype)
    embed(step.kernels, step.arena, out, table, step.slot_table[:, ahead:], step.batch.rows)
    return out


def joined(step: ForwardBatch, *parts: Tensor) -> Tensor:
    """Side by side."""
    out = step.arena.take(len(parts[0]), len(parts), parts[0].shape[1], dtype=parts[0].dtype)
    for at, part in enumerate(parts):
        step.copy(out[:, at], part)
    return out.flatten(1)
