"""For a decoder that embeds or scores: its head takes the sampler's place."""

from typing import Any

from torch import Tensor

from spillgate.engine.devices.arena import Arena
from spillgate.engine.pooling.causal import PooledDecoder
from spillgate.engine.runner.results import Results
from spillgate.engine.runner.stages import Stages
from spillgate.kernels.interface import Kernels


class PooledStages(Stages):
    """Every rank has the whole of a last state, so this serves for several too."""

    def __init__(self, model: PooledDecoder, *arguments: Any) -> None:
        self._head = model.pooler
        super().__init__(model, *arguments)

    def take_results(self, arena: Arena) -> Results:
        return Results.take(arena, self.capacity, 0, self._head.outputs)

    def sample(self, kernels: Kernels, arena: Arena, rows: int) -> None:
        index, samples = self.inputs.samples(rows)
        states = arena.take(rows, self.hidden.shape[1], dtype=self.hidden.dtype)
        kernels.gather(states, self.hidden, index, samples.live)
        kernels.call(self._pool, states)

    def score_prompt(self, kernels: Kernels, arena: Arena, rows: range) -> None:
        """It has no logits."""

    def _pool(self, states: Tensor) -> None:
        self.results.pooled[: len(states)] = self._head(states)
