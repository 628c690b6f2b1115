"""The layers between a sequence's pooled states and its vector or score. They are small, and run in float32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from spillgate.engine.checkpoints.checkpoint import Checkpoint
from spillgate.engine.models.weights import Weights
from spillgate.engine.pooling.recipe import Dense, LayerNorm, LogitScore, Recipe
from spillgate.kernels.encoder import ACTIVATIONS

NOT_FINITE = "the result holds a NaN or an infinity; a wider --dtype may help"


class Head:
    def __init__(self, recipe: Recipe, weights: Weights, hidden_size: int, vocab_size: int) -> None:
        def read(module: str, has_bias: bool, *shape: int) -> dict[str, Any]:
            bias = weights.table(f"{module}.bias", shape[:1], torch.float32) if has_bias else None
            return {"weight": weights.table(f"{module}.weight", shape, torch.float32), "bias": bias}

        size = hidden_size * len(recipe.modes)
        self._steps: list[Callable[[Tensor], Tensor]] = []
        for layer in recipe.layers:
            match layer:
                case Dense(module, outputs, has_bias, activation):
                    self._steps.append(partial(functional.linear, **read(module, has_bias, outputs, size)))
                    self._steps.append(ACTIVATIONS[activation])
                    size = outputs
                case LayerNorm(module, has_bias, eps):
                    norm = partial(functional.layer_norm, normalized_shape=(size,), eps=eps)
                    self._steps.append(partial(norm, **read(module, has_bias, size)))
                case LogitScore(module, tokens):
                    rows = weights.table(f"{module}.weight", (vocab_size, size), torch.float32, list(tokens))
                    self._steps.append(partial(_logit_score, rows))
        self.outputs = recipe.size

    def __call__(self, pooled: Tensor) -> Tensor:
        x = pooled.float()
        for step in self._steps:
            x = step(x)
        return x


def _logit_score(rows: Tensor, x: Tensor) -> Tensor:
    logits = x @ rows.T
    return logits[:, :1] - logits[:, 1:].sum(1, keepdim=True)


class WithModules:
    """A model's checkpoint, and under their folders' names those of the modules that follow it."""

    def __init__(self, model: Checkpoint, modules: dict[str, Checkpoint]) -> None:
        self._model, self._modules = model, modules

    def read(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Tensor:
        folder, _, name = name.rpartition("/")
        return (self._modules[folder] if folder else self._model).read(name, shape, expert)

    def report_unread(self, layers: bool = True, head: bool = True) -> None:
        """It is usual to leave a head unread: one that predicts tokens, or BERT's pooler."""

    def __contains__(self, name: str) -> bool:
        folder, _, name = name.rpartition("/")
        return name in (self._modules.get(folder, ()) if folder else self._model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)
