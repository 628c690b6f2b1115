"""The small Gemma 4s' per-layer embeddings, which each layer lets in through a gate. Every rank holds them whole."""

from dataclasses import replace

import torch
from torch import Tensor

from spillgate.engine.models.layers.dense import Linear, activate, load_norm
from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.types import Norm


class LayerEmbedding:
    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self._shape, width = (spec.layers, spec.layer_input_size), spec.layers * spec.layer_input_size
        self._table = weights.vocabulary("model.embed_tokens_per_layer", spec.vocab_size, width)
        # The makers scale the embedding up before this product, and its result down by as much.
        self._project = Linear(weights, {"model.per_layer_model_projection": width}, spec.hidden_size, bias=False)
        self._norm = load_norm(spec, weights, "model.per_layer_projection_norm", spec.layer_input_size)
        ones, half = (weights.constant(each) for each in (torch.ones(width), torch.tensor([0.5**0.5])))
        self._sum = Norm(ones, spec.norm_eps, spec.layer_input_size**0.5, half)

    def __call__(self, step: ForwardBatch, embedded: Tensor) -> ForwardBatch:
        """`embedded` is not scaled yet."""
        kernels, rows, mixed = step.kernels, step.batch.rows, self._project(step, embedded)
        by_layer = mixed.view(len(mixed), *self._shape)
        kernels.gated_norm(by_layer, None, self._norm, False, rows.live)
        with step.arena.frame():
            own = step.arena.take(*mixed.shape, dtype=mixed.dtype)
            kernels.embed(own, self._table, step.slot_table, rows)
            kernels.add_rms_norm(own, mixed, own, self._sum, rows.live)  # for its sum alone
        return replace(step, layer_inputs=by_layer)


class LayerInputGate:
    def __init__(self, spec: ModelSpec, weights: Weights, name: str, layer: int) -> None:
        self._layer, self._size, self._activation = layer, spec.layer_input_size, spec.activations[layer]
        self._gate = Linear(
            weights, {f"{name}.per_layer_input_gate": spec.layer_input_size}, spec.hidden_size, bias=False
        )
        self._output = Linear(
            weights, {f"{name}.per_layer_projection": spec.hidden_size}, spec.layer_input_size, bias=False
        )
        self._norm = load_norm(spec, weights, f"{name}.post_per_layer_input_norm")

    def __call__(self, step: ForwardBatch, residual: Tensor, hidden: Tensor) -> None:
        assert step.layer_inputs is not None
        both, live = step.arena.take(len(hidden), 2 * self._size, dtype=hidden.dtype), step.batch.rows.live
        step.copy(both[:, : self._size], self._gate(step, residual))
        step.copy(both[:, self._size :], step.layer_inputs[:, self._layer])
        self._output(step, activate(step, both, self._size, live, self._activation), out=hidden)
        step.kernels.add_rms_norm(hidden, hidden, None, self._norm, live)
