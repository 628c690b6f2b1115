"""The device work of a step, as kernel launches on buffers that never move."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spillgate.engine.devices.arena import Arena
from spillgate.engine.models.cache_layout import PageLayout, group_of
from spillgate.engine.models.model import Adapt, Model
from spillgate.engine.models.parts import Role
from spillgate.engine.runner.attention_inputs import AttentionInputs
from spillgate.engine.runner.engram import EngramLookups
from spillgate.engine.runner.graphs import GraphPool
from spillgate.engine.runner.images import HostOverlay
from spillgate.engine.runner.inputs import Capacity, HostBatch, InputLayout, Inputs
from spillgate.engine.runner.results import Results
from spillgate.kernels.adapters import Adapters
from spillgate.kernels.interface import Kernels, Replay
from spillgate.kernels.slots import HEADER_WORDS
from spillgate.kernels.types import HotBuffers

MIN_SCORED_ROWS = 64  # the arena holds at least this many rows of logits, as each chunk reads the whole head


class HotBufferState:
    """What the kernels keep on the device of which rows are in the hot buffers."""

    def __init__(self, capacity: Capacity, selections: int, static: Arena) -> None:
        self.state = static.take(capacity.sequences, selections, 2, capacity.hot_rows, dtype=torch.int32)
        self.counts = static.take(selections, 4, dtype=torch.int32)  # one spare, to align them
        self.buffers = [HotBuffers(self.state[:, at], self.counts[at, :3]) for at in range(selections)]


class HiSparseCounters:
    """For each selection: the rows that were resident, hits and misses, as of the last step that was collected."""

    def __init__(self, state: HotBufferState, staging: Tensor) -> None:
        self.totals = np.zeros(state.counts.shape, np.int64)
        self._counts, self._mirror = state.counts, staging.view(torch.int32).view(state.counts.shape).zero_()

    def download(self) -> None:
        self._mirror.copy_(self._counts, non_blocking=True)

    def update(self) -> None:
        """The device's counts wrap around, but not within a step. So a later step's download does no harm."""
        self.totals += (self._mirror.numpy() - self.totals) % 2**32


class Stages:
    """`forward` and `sample` are recorded apart: each has its own row count, and the host may act between them."""

    samples = True

    def __init__(
        self,
        model: Model,
        capacity: Capacity,
        static: Arena,
        groups: list[PageLayout],
        pools: list[Tensor],
        aux_layers: tuple[int, ...],
        host_pool: Tensor | None = None,
        aux_size: int = 0,
    ) -> None:
        self.model, self.capacity, self.groups, self._aux_layers = model, capacity, groups, aux_layers
        self.layout = InputLayout(capacity)
        self.inputs = Inputs(self.layout, static)
        self.results = self.take_results(static)
        self.hidden, *self.features = (
            static.take(capacity.tokens, size or model.spec.hidden_size, dtype=model.activation_dtype)
            for size in [0] + [aux_size] * len(aux_layers)
        )
        # One token more than the context: a request for no tokens still samples one.
        self.slot_table = static.take(capacity.sequences, HEADER_WORDS + capacity.context + 1, dtype=torch.int32)
        self._pools = dict(enumerate(zip(groups, pools, strict=True)))
        self.attention_inputs = self._attend_by(self.inputs)
        self.engram = EngramLookups(model, self.layout, self.slot_table, static) if model.spec.engram else None
        self.hot = None
        if host_pool is not None:
            self.hot = HotBufferState(capacity, len(model.spec.selections), static)
            paged = group_of(groups, Role.ATTENTION)
            self.attention_inputs.reach_host(paged, groups[paged], host_pool, self.hot.buffers)

    def take_results(self, arena: Arena) -> Results:
        return Results.take(arena, self.capacity, self.model.spec.vocab_size)

    def prepare(
        self,
        graphs: GraphPool,
        kernels: Kernels,
        batch: HostBatch,
        buffer: NDArray[np.int32],
        images: HostOverlay | None,
    ) -> tuple[Replay, int | None]:
        """What runs `forward` once the batch's `buffer` is uploaded, and the size of its recording if it has one."""
        most = self.capacity.tokens if self.model.recordable else batch.tokens  # only such a model can take padding
        stage = partial(self.forward, images=images) if images else self.forward  # the first has no recording
        return self.attention_inputs.prepare(graphs, kernels, stage, batch, most)

    def forward(self, kernels: Kernels, arena: Arena, rows: int, images: HostOverlay | None = None) -> None:
        step = self.attention_inputs.step(kernels, arena, rows)
        if images:
            step = replace(step, overlay=images.uploaded(self.hidden))
        if self.engram:
            step = replace(step, layer_inputs=self.engram.values[:rows])
        kernels.put_tokens(self.slot_table, step.drafts, step.batch.rows)
        aux_layers = [(layer, features[:rows]) for layer, features in zip(self._aux_layers, self.features, strict=True)]
        self.model.forward(step, self.hidden[:rows], aux_layers)

    def sample(self, kernels: Kernels, arena: Arena, rows: int) -> None:
        index, samples = self.inputs.samples(rows)
        states = arena.take(rows, self.hidden.shape[1], dtype=self.hidden.dtype)
        kernels.gather(states, self.hidden, index, samples.live)
        logits, scratch = self._logits(kernels, arena, states, samples.live, None)
        masks = self.results.masks[:rows]
        kernels.apply_token_mask(logits, masks, self.inputs["sample_masked"][:rows], samples.live)
        kernels.sample(self.results.tokens[:rows], masks, logits, self.slot_table, samples, scratch)
        kernels.score(self.results.scores[:rows], logits, self.slot_table, samples, scratch)

    def take_masks(self, masks: Tensor) -> None:
        self.results.masks[: len(masks)].copy_(masks, non_blocking=True)

    def gather_masks(self, rows: int) -> None:
        """Bring what the sampler kept into `results`, if it is anywhere else."""

    def score_prompt(self, kernels: Kernels, arena: Arena, rows: range) -> None:
        """Score rows of the last forward pass, as many at a time as the arena has room for the logits of."""
        tokens = self.inputs.batch(rows.stop).rows
        vocab_size, chunk = self.model.spec.vocab_size, len(rows)
        while chunk > 1 and not arena.fits(
            chunk * vocab_size * self.hidden.itemsize, kernels.sampling_scratch(chunk, vocab_size)
        ):
            chunk = -(-chunk // 2)
        for start in rows[::chunk]:
            part = slice(start, min(start + chunk, rows.stop))
            with arena.frame():
                logits, scratch = self._logits(kernels, arena, self.hidden[part], tokens.live, part)
                kernels.score(self.results.prompt_scores[part], logits, self.slot_table, tokens[part], scratch)

    def _attend_by(self, inputs: Inputs) -> AttentionInputs:
        attention_inputs = AttentionInputs(self.model.spec, inputs, self.slot_table, self._pools)
        if self.capacity.recomputes:
            attention_inputs.allow_recomputing(rebuilds_windows=True)
        if rank := self.capacity.adapter_rank:
            layout, pool = self._pools[group_of(self.groups, Role.ATTENTION)]
            pool = pool.view(-1, layout.nbytes)
            attention_inputs.adapters = Adapters.over(pool, self.model.dtype, inputs.pages, inputs["adapters"], rank)
        return attention_inputs

    def _logits(
        self, kernels: Kernels, arena: Arena, states: Tensor, live: Tensor, part: slice | None
    ) -> tuple[Tensor, Tensor]:
        """The states' logits, and the scratch memory to sample or score them with."""
        logits = arena.take(len(states), self.model.spec.vocab_size, dtype=states.dtype)
        self.model.project(kernels, logits, states, live, self._adapt_head(kernels, arena, part))
        return logits, arena.take(kernels.sampling_scratch(*logits.shape), dtype=torch.uint8)

    def _adapt_head(self, kernels: Kernels, arena: Arena, part: slice | None) -> Adapt | None:
        """For a part of the step's rows, or else for its samples."""
        if not (adapters := self.attention_inputs.adapters):
            return None
        lists = adapters.lists[part] if part else self.inputs["sample_adapters"]
        return partial(self.model.head_site.add, kernels, arena, replace(adapters, lists=lists))
