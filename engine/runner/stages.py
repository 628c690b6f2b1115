"""The device work of a step, as kernel launches on buffers that never move."""

from functools import partial

import torch
from torch import Tensor

from spillgate.engine.arena import Arena, endless_arena
from spillgate.engine.models.decoder import Decoder, Step
from spillgate.engine.runner.inputs import Capacity, HostBatch, InputLayout, Inputs
from spillgate.engine.runner.results import Results
from spillgate.kernels.interface import AttentionPlan, Kernels, PagedKV
from spillgate.kernels.slots import HEADER_WORDS
from spillgate.kernels.tracing import trace

MIN_SCORED_ROWS = 64  # the arena holds at least this many rows of logits, as each chunk reads the whole head


class Stages:
    """`forward` and `sample` are recorded apart: each has its own row count, and the host may act between them."""

    def __init__(self, model: Decoder, capacity: Capacity, static: Arena, pools: list[Tensor]) -> None:
        self.model, self.capacity = model, capacity
        self.layout = InputLayout(capacity)
        self.inputs = Inputs(self.layout, static.take(self.layout.words, dtype=torch.int32))
        self.results = Results.take(static, capacity)
        self.masks = static.take(capacity.sequences, -(-model.spec.vocab_size // 32), dtype=torch.int32)
        self.hidden = static.take(capacity.tokens, model.spec.hidden_size, dtype=model.activation_dtype)
        # One token more than the context: a request for no tokens still samples one.
        self.slot_table = static.take(capacity.sequences, HEADER_WORDS + capacity.context + 1, dtype=torch.int32)
        self.caches = [
            [PagedKV(*views, self.inputs.page_starts(group), self.inputs.pages) for views in layout.layer_views(pool)]
            for group, (layout, pool) in enumerate(zip(model.cache_groups(capacity.page_size), pools, strict=True))
        ]

    def forward(self, kernels: Kernels, arena: Arena, rows: int) -> None:
        step = Step(kernels, arena, self.inputs.batch(rows), self.slot_table, self.caches)
        self.model.forward(step, self.hidden[:rows])

    def sample(self, kernels: Kernels, arena: Arena, rows: int) -> None:
        index, samples = self.inputs.samples(rows)
        states = arena.take(rows, self.hidden.shape[1], dtype=self.hidden.dtype)
        kernels.gather(states, self.hidden, index, samples.live)
        logits, scratch = self._logits(kernels, arena, states, samples.live)
        kernels.restrict(logits, self.masks[:rows], self.inputs.masked[:rows], samples.live)
        kernels.sample(self.results.tokens[:rows], logits, self.slot_table, samples, scratch)
        kernels.score(self.results.scores[:rows], logits, self.slot_table, samples, scratch)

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

    def prepare_attention(self, kernels: Kernels, batch: HostBatch, rows: int, recorded: bool) -> None:
        spec = self.model.spec
        for layers, page_starts in zip(self.caches, batch.page_starts, strict=True):
            kernels.prepare_attention(
                AttentionPlan(
                    rows,
                    recorded,
                    spec.heads,
                    spec.attention_scale,
                    layers[0],
                    batch.row_starts,
                    page_starts,
                    batch.lengths,
                )
            )

    def _logits(self, kernels: Kernels, arena: Arena, states: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        """The states' logits, and the scratch memory to sample or score them with."""
        logits = arena.take(len(states), self.model.spec.vocab_size, dtype=states.dtype)
        kernels.linear(logits, states, self.model.head, None, live)
        return logits, arena.take(kernels.sampling_scratch(*logits.shape), dtype=torch.uint8)


def measure_stages(model: Decoder, capacity: Capacity, kernels: Kernels) -> tuple[int, int]:
    """The bytes of static buffers and of arena that the largest step needs, found by tracing it without memory."""
    pools = [endless_arena().take(group.nbytes, dtype=torch.uint8) for group in model.cache_groups(capacity.page_size)]
    static = endless_arena()
    stages = Stages(model, capacity, static, pools)
    largest = [
        lambda kernels, arena: stages.forward(kernels, arena, capacity.tokens),
        lambda kernels, arena: stages.sample(kernels, arena, capacity.sequences),
        lambda kernels, arena: stages.score_prompt(kernels, arena, range(min(MIN_SCORED_ROWS, capacity.tokens))),
    ]
    arena = endless_arena()
    for stage in largest:
        with arena.frame():
            trace(kernels, partial(stage, arena=arena))
    return static.peak, arena.peak
