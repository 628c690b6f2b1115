"""Sparse attention's steps: select, resolve, fetch and attend. And the form of it that any model can take."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from spillgate.engine.errors import StartupError
from spillgate.engine.models.layers.attention import Attention
from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.parts import Sparsity
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.types import PagedKV, Rotary, Selection

_RECENT_SHARE = 1 / 4  # an eighth is no more accurate, and misses the hot buffer more often


def sparsified(spec: ModelSpec, tokens: int | None) -> ModelSpec:
    """For --sparse-attention-tokens."""
    if not tokens:
        return spec
    if spec.latent or spec.compression:
        selects = spec.sparsity or spec.compression
        own = "selects its own tokens" if selects else "has latent attention, whose keys cannot be summarized"
        raise StartupError(f"--sparse-attention-tokens does not apply: {spec.architecture} {own}")
    if spec.window or spec.recurrence or spec.sinks:
        layers = "recurrent layers" if spec.recurrence else "sliding windows" if spec.window else "attention sinks"
        raise StartupError(f"--sparse-attention-tokens does not apply: {spec.architecture} has {layers}")
    if spec.long_rope or spec.value_size:
        what = "LongRoPE" if spec.long_rope else "values of another size than its keys"
        raise StartupError(f"--sparse-attention-tokens does not apply: {spec.architecture} has {what}")
    if spec.head_size < 16 or spec.head_size.bit_count() > 1:
        raise StartupError(
            f"--sparse-attention-tokens needs a head size of 16, 32, 64 and so on, and {spec.architecture}'s is "
            f"{spec.head_size}"
        )
    recent = math.ceil(tokens * _RECENT_SHARE)
    return replace(spec, sparsity=Sparsity(selected=tokens, leading=min(16, tokens // 4), recent=recent))


def with_selection(step: ForwardBatch, sparsity: Sparsity | None) -> ForwardBatch:
    """The selection outlives a block, as later layers may share it."""
    if not sparsity:
        return step
    kv, rows = step.caches[0][0], len(step.batch.sequences)
    lists = [step.arena.take(rows, sparsity.selected, dtype=torch.int32) for _ in range(3)]
    staged = -(-step.context // kv.page_size) if kv.host and step.kernels.stages_host_pages else 0
    window = step.arena.take(staged, kv.cell_bytes, dtype=torch.uint8)
    counts = step.arena.take(rows, dtype=torch.int32) if kv.stripe.count > 1 else None
    return replace(step, selection=Selection(lists[0], lists[1], lists[2], window, counts))


def select(
    step: ForwardBatch, sparsity: Sparsity, number: int, planes: int, score: Callable[[Tensor, int], None]
) -> None:
    """Make the model's `number`-th selection, and resolve it. `score` fills in the scores of rows from a first."""
    kernels, selection, rows = step.kernels, step.selection, len(step.batch.sequences)
    assert selection
    with step.arena.frame():  # a few rows at a time, as each has a score for its whole context
        scores = step.arena.take(min(rows, kernels.scored_rows), planes, step.context, dtype=torch.float32)
        scratch = step.scratch(kernels.parts_scratch())
        for first in range(0, rows, len(scores)):
            score(part := scores[: rows - first], first)
            kernels.select(selection, part, sparsity.leading, sparsity.recent, step.batch, first, scratch)
    with step.arena.frame():
        hot = step.hot[number] if step.hot else None
        scratch = step.scratch(kernels.resolve_scratch(rows, step.context, hot.size) if hot else 0)
        kernels.resolve(selection, step.caches[0][0], hot, step.batch, scratch)


def fetch(step: ForwardBatch, kv: PagedKV) -> None:
    if step.selection and step.hot:
        step.kernels.fetch(step.selection, kv, step.hot[0], step.batch)


class SummarizedAttention(Attention):
    """Attends to the tokens that 2-bit keys say will get most of the layer's attention."""

    def __init__(self, spec: ModelSpec, weights: Weights, name: str, rotary: Rotary, layer: int) -> None:
        super().__init__(spec, weights, name, rotary, layer)
        assert spec.sparsity
        self._sparsity = spec.sparsity

    def attend(self, step: ForwardBatch, out: Tensor, queries: Tensor, kv: PagedKV) -> None:
        kernels, batch, index = step.kernels, step.batch, step.indexes[self.layer]
        scratch = step.scratch(kernels.parts_scratch(self.head_size))

        def score(scores: Tensor, first: int) -> None:
            kernels.score_summaries(scores, queries, kv.format.quantized, index, batch, self.scale, first, scratch)

        kernels.store_summaries(index, kv, batch)
        select(step, self._sparsity, self.layer, kv.keys.shape[1], score)
        fetch(step, kv)
        assert step.selection
        kernels.attend_selected(out, queries, kv, step.selection, batch, self.scale, scratch)
