"""The device work of a step, as kernel launches on buffers that never move."""

import torch
from torch import Tensor

from spillgate.engine.arena import Arena
from spillgate.engine.kv.layout import PageLayout
from spillgate.engine.models.model import Model
from spillgate.engine.runner.binding import Binding
from spillgate.engine.runner.hot import HotBooks
from spillgate.engine.runner.inputs import Capacity, InputLayout, Inputs
from spillgate.engine.runner.results import Results
from spillgate.kernels.interface import Kernels
from spillgate.kernels.slots import HEADER_WORDS

MIN_SCORED_ROWS = 64  # the arena holds at least this many rows of logits, as each chunk reads the whole head


class Stages:
    """`forward` and `sample` are recorded apart: each has its own row count, and the host may act between them."""

    def __init__(
        self,
        model: Model,
        capacity: Capacity,
        static: Arena,
        groups: list[PageLayout],
        pools: list[Tensor],
        taps: tuple[int, ...],
        host_pool: Tensor | None = None,
    ) -> None:
        self.model, self.capacity, self.groups, self._taps = model, capacity, groups, taps
        self.layout = InputLayout(capacity)
        self.inputs = Inputs(self.layout, static)
        self.results = Results.take(static, capacity, model.spec.vocab_size)
        self.hidden, *self.features = (
            static.take(capacity.tokens, model.spec.hidden_size, dtype=model.activation_dtype)
            for _ in range(1 + len(taps))
        )
        # One token more than the context: a request for no tokens still samples one.
        self.slot_table = static.take(capacity.sequences, HEADER_WORDS + capacity.context + 1, dtype=torch.int32)
        self.binding = Binding(
            model.spec, self.inputs, self.slot_table, dict(enumerate(zip(groups, pools, strict=True)))
        )
        if capacity.replays:
            self.binding.allow_replays(rebuilds_windows=True)
        self.hot = None
        if host_pool is not None:
            self.hot = HotBooks(capacity, len(model.spec.selections), static)
            self.binding.reach_host(groups[0], host_pool, self.hot.buffers)

    def forward(self, kernels: Kernels, arena: Arena, rows: int) -> None:
        step = self.binding.step(kernels, arena, rows)
        kernels.put_tokens(self.slot_table, step.drafts, step.batch.rows)
        taps = [(layer, features[:rows]) for layer, features in zip(self._taps, self.features, strict=True)]
        self.model.forward(step, self.hidden[:rows], taps)

    def sample(self, kernels: Kernels, arena: Arena, rows: int) -> None:
        index, samples = self.inputs.samples(rows)
        states = arena.take(rows, self.hidden.shape[1], dtype=self.hidden.dtype)
        kernels.gather(states, self.hidden, index, samples.live)
        logits, scratch = self._logits(kernels, arena, states, samples.live)
        masks = self.results.masks[:rows]
        kernels.restrict(logits, masks, self.inputs["sample_masked"][:rows], samples.live)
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
                logits, scratch = self._logits(kernels, arena, self.hidden[part], tokens.live)
                kernels.score(self.results.prompt_scores[part], logits, self.slot_table, tokens[part], scratch)

    def _logits(self, kernels: Kernels, arena: Arena, states: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        """The states' logits, and the scratch memory to sample or score them with."""
        logits = arena.take(len(states), self.model.spec.vocab_size, dtype=states.dtype)
        self.model.project(kernels, logits, states, live)
        return logits, arena.take(kernels.sampling_scratch(*logits.shape), dtype=torch.uint8)
