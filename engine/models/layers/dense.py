"""Products, norms and the MLP. Every fusion is a kernel call that you can see here."""

import torch
from torch import Tensor

from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.types import Activation, Norm


class Linear:
    def __init__(self, weights: Weights, parts: dict[str, int], inputs: int, bias: bool, least_bits: int = 4) -> None:
        self.matrix, self.inputs = weights.matrix(parts, inputs, least_bits), inputs
        self.bias = weights.bias(parts, inputs) if bias else None
        self._site = weights.sites.new(parts, inputs)

    def __call__(self, step: ForwardBatch, x: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = step.arena.take(len(x), self.matrix.outputs, dtype=x.dtype)
        with step.arena.frame():
            step.kernels.linear(out, x, self.matrix, self.bias, step.batch.rows.live, step.scratch_for(x, self.matrix))
        step.adapt(self._site, out, x)
        return out


def load_norm(spec: ModelSpec, weights: Weights, name: str, size: int | None = None, scale: float = 1.0) -> Norm:
    dtype = torch.float32 if spec.norm_offset else None  # beside the offset, 16 bits would keep little of a weight
    parts = {name: size or spec.hidden_size}
    return Norm(weights.vector(parts, "weight", dtype, lambda gain: (gain + spec.norm_offset) * scale), spec.norm_eps)


def unit_norm(spec: ModelSpec, weights: Weights, size: int) -> Norm:
    return Norm(weights.constant(torch.ones(size, dtype=weights.activation_dtype)), spec.norm_eps)


def up_projections(spec: ModelSpec) -> tuple[str, ...]:
    return ("up_proj",) if spec.squared_relu else ("gate_proj", "up_proj")


def activate(step: ForwardBatch, raised: Tensor, size: int, live: Tensor, activation: Activation | None) -> Tensor:
    """`raised` has the outputs of `up_projections`, each of `size`."""
    if raised.shape[1] == size:
        step.kernels.squared_relu(raised, live)
        return raised
    gated = step.arena.take(len(raised), size, dtype=raised.dtype)
    step.kernels.gated_silu(gated, raised, live, activation)
    return gated


class Mlp:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        name: str,
        size: int | None = None,
        activation: Activation | None = None,
    ) -> None:
        self.size, self.activation = size or spec.intermediate_size, activation
        parts = {f"{name}.{module}": self.size for module in up_projections(spec)}
        self.gate_up = Linear(weights, parts, spec.hidden_size, spec.mlp_bias)
        self.down = Linear(weights, {f"{name}.down_proj": spec.hidden_size}, self.size, spec.mlp_bias)

    def __call__(self, step: ForwardBatch, x: Tensor) -> None:
        self.down(step, activate(step, self.gate_up(step, x), self.size, step.batch.rows.live, self.activation), out=x)
