"""Mamba-2 and the gated delta net: mixers that carry a state of fixed size instead of a row for each token.

They are one block, as Mamba's C, B and x play the parts of queries, keys and values.
"""

import torch
from torch import Tensor

from spillgate.engine.models.layers.dense import Linear
from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.types import Norm, Recurrence, Signals


class RecurrentMixer:
    def __init__(self, spec: ModelSpec, weights: Weights, name: str, layer: int) -> None:
        assert spec.recurrence
        self.sizes = sizes = spec.recurrence.sizes
        self.layer, bias = spec.recurrence.layers.index(layer), spec.recurrence.bias
        keys, values = sizes.key_heads * sizes.key_size, sizes.heads * sizes.value_size
        self.widths = {"q": keys, "k": keys, "v": values}

        def parts(kind: str, widths: dict[str, int]) -> dict[str, int]:
            return {f"{name}.{kind}_{part}": width for part, width in widths.items()}

        def by_head(kind: str) -> Tensor:
            return weights.vector({name: sizes.heads}, kind, torch.float32)

        self.project = Linear(weights, parts("in_proj", self.widths | {"z": values}), spec.hidden_size, bias)
        # Few numbers that decide how fast a state fades. Their errors would add up, so they are not quantized.
        steps = parts("in_proj", dict.fromkeys("ab" if sizes.delta else "a", sizes.heads))
        self.steps = Linear(weights, steps, spec.hidden_size, bias, least_bits=16)
        convolved = parts("conv", self.widths)
        self.taps = weights.taps(convolved, sizes.taps)
        self.conv_bias = weights.vector(convolved, "bias", torch.float32) if spec.recurrence.conv_bias else None
        rates = weights.vector({name: sizes.heads}, "A_log", torch.float32, lambda logs: -logs.exp())
        self.recurrence = Recurrence(rates, by_head("dt_bias"), None if sizes.delta else by_head("D"))
        gain = weights.vector({f"{name}.norm": sizes.value_size if sizes.delta else values}, "weight")
        self.norm = Norm(gain, spec.norm_eps)
        self.output = Linear(weights, {f"{name}.out_proj": spec.hidden_size}, values, bias)

    def __call__(self, step: ForwardBatch, x: Tensor) -> None:
        kernels, sizes, paged, rows = step.kernels, self.sizes, step.states[self.layer], len(x)
        signals, gates = self.project(step, x).tensor_split([sizes.channels], dim=1)
        mixed = step.arena.take(rows, sizes.heads, sizes.value_size, dtype=x.dtype)
        with step.arena.frame():
            steps = self.steps(step, x).split(sizes.heads, dim=1)
            convolved = step.arena.take(*signals.shape, dtype=x.dtype)
            kernels.convolve(convolved, signals, self.taps, self.conv_bias, paged, step.batch)
            q, k, v = convolved.split(list(self.widths.values()), dim=1)
            q, k, v = q.view(rows, sizes.key_heads, -1), k.view(rows, sizes.key_heads, -1), v.view(mixed.shape)
            scratch = step.arena.take(kernels.recurrence_scratch(rows, sizes), dtype=torch.uint8)
            kernels.recur(mixed, Signals(q, k, v, *steps), self.recurrence, paged, step.batch, scratch)
        groups = mixed if sizes.delta else mixed.view(rows, sizes.key_heads, -1)
        kernels.gated_norm(groups, gates, self.norm, not sizes.delta, step.batch.rows.live)
        self.output(step, mixed.view(rows, -1), out=x)
