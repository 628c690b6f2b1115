"""BERT, RoBERTa and ModernBERT. A step is some whole prompts, end to end, so nothing is padded and nothing cached."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from spillgate.engine.api import Request
from spillgate.engine.devices.arena import Arena
from spillgate.engine.models.weights import Weights
from spillgate.engine.pooling.encoder_spec import EncoderSpec
from spillgate.engine.pooling.head import Head
from spillgate.engine.pooling.recipe import Recipe
from spillgate.kernels.encoder import EncoderKernels, attention_blocks
from spillgate.kernels.interface import Kernels


@dataclass(frozen=True)
class Step:
    kernels: Kernels
    own: EncoderKernels
    arena: Arena
    live: Tensor
    blocks: Tensor
    turns: dict[float, tuple[Tensor, Tensor]] = field(default_factory=dict)  # RoPE's cosines and sines, by its base


class Linear:
    def __init__(self, weights: Weights, parts: dict[str, int], inputs: int, bias: bool) -> None:
        self.matrix, self.inputs = weights.matrix(parts, inputs), inputs
        self.bias = weights.bias(parts, inputs) if bias else None

    def __call__(self, step: Step, x: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = step.arena.take(len(x), self.matrix.outputs, dtype=x.dtype)
        with step.arena.frame():
            size = step.kernels.product_scratch(len(x), self.inputs, self.matrix, x.dtype)
            scratch = step.arena.take(size, dtype=torch.uint8) if size else None
            step.kernels.linear(out, x, self.matrix, self.bias, step.live, scratch)
        return out


class AddNorm:
    def __init__(self, spec: EncoderSpec, weights: Weights, name: str) -> None:
        self._weight, self._eps = weights.vector({name: spec.hidden_size}, "weight"), spec.norm_eps
        self._bias = weights.vector({name: spec.hidden_size}, "bias") if spec.norm_bias else None

    def __call__(self, step: Step, out: Tensor, residual: Tensor, update: Tensor | None) -> None:
        step.own.add_layer_norm(out, residual, update, self._weight, self._bias, self._eps)


class Layer:
    def __init__(self, spec: EncoderSpec, weights: Weights, index: int) -> None:
        name, size, inner = f"layers.{index}", spec.hidden_size, spec.intermediate_size
        self._spec, self._reach = spec, spec.reaches[index]
        self._rope_base = spec.rope_bases[index] if spec.rope_bases else None
        parts = {f"{name}.attn.{part}": size for part in ("query", "key", "value")}
        self.linears = self._qkv, self._output, self._up, self._down = (
            Linear(weights, parts, size, spec.attention_bias),
            Linear(weights, {f"{name}.attn.Wo": size}, size, spec.attention_bias),
            Linear(weights, {f"{name}.mlp.Wi": 2 * inner if spec.rope_bases else inner}, size, spec.mlp_bias),
            Linear(weights, {f"{name}.mlp.Wo": size}, inner, spec.mlp_bias),
        )
        norms = f"{name}.attn_norm", f"{name}.mlp_norm"
        if spec.rope_bases:  # a norm before a block is one after the block before it
            norms = norms[1], f"layers.{index + 1}.attn_norm" if index + 1 < len(spec.reaches) else "final_norm"
        self._after_attention, self._after_mlp = (AddNorm(spec, weights, norm) for norm in norms)

    def __call__(self, step: Step, hidden: Tensor, residual: Tensor, update: Tensor) -> None:
        """`hidden` holds the normed states. BERT's residual stream is that same tensor."""
        spec, rows = self._spec, len(hidden)
        with step.arena.frame():
            qkv = self._qkv(step, hidden).view(rows, 3, spec.heads, -1)
            if self._rope_base:
                _rotate(qkv[:, :2], *step.turns[self._rope_base])
            attended = step.arena.take(*qkv[:, 0].shape, dtype=hidden.dtype)
            step.own.attend_both_ways(attended, qkv, step.blocks, self._reach)
            self._after_attention(step, hidden, residual, self._output(step, attended.view(rows, -1), update))
        with step.arena.frame():
            inner, *factors = self._up(step, hidden).split(spec.intermediate_size, 1)
            inner = step.own.activate(inner, factors[0] if factors else None, spec.activation)
            self._after_mlp(step, hidden, residual, self._down(step, inner, update))


class Encoder:
    def __init__(self, spec: EncoderSpec, recipe: Recipe, weights: Weights) -> None:
        self.spec, self._modes, self._dtype = spec, recipe.modes, weights.activation_dtype
        weights.follow(spec.renames)
        sizes = {"tok": spec.vocab_size}
        if not spec.rope_bases:
            sizes |= {"position": spec.first_position + spec.context_length, "token_type": spec.token_types}
        self._tables = [
            weights.table(f"embeddings.{name}_embeddings.weight", (size, spec.hidden_size), weights.dtype)
            for name, size in sizes.items()
        ]
        self._first_norm = AddNorm(spec, weights, "embeddings.norm")
        self._layers = [Layer(spec, weights, index) for index in range(len(spec.reaches))]
        self.head = Head(recipe, weights, spec.hidden_size, spec.vocab_size)

    def arena_bytes(self, kernels: Kernels, rows: int) -> int:
        linears = [linear for layer in self._layers for linear in layer.linears]
        scratch = max(kernels.product_scratch(rows, each.inputs, each.matrix, self._dtype) for each in linears)
        widest = max(4 * self.spec.hidden_size, *(each.matrix.outputs for each in linears))
        return rows * (3 * self.spec.hidden_size + widest) * self._dtype.itemsize + scratch + 4096  # for alignment

    def __call__(self, kernels: Kernels, own: EncoderKernels, arena: Arena, requests: Sequence[Request]) -> Tensor:
        """A row of float32 for each request."""
        spec, device = self.spec, self._tables[0].device
        starts = list(accumulate((len(request.prompt) for request in requests), initial=0))
        live, blocks = torch.tensor(starts[-1:], dtype=torch.int32), attention_blocks(starts)
        step = Step(kernels, own, arena, live.to(device), blocks.to(device))
        ids, bounds = self._ids(requests, starts).to(device), torch.tensor(starts, device=device)
        hidden, residual, update = (arena.take(starts[-1], spec.hidden_size, dtype=self._dtype) for _ in range(3))

        hidden.zero_()
        for table, column in zip(self._tables, ids, strict=False):
            hidden += functional.embedding(column, table)
        self._first_norm(step, hidden, hidden, None)
        residual = residual.copy_(hidden) if spec.rope_bases else hidden
        for base in set(spec.rope_bases or ()):
            frequencies = 1 / base ** (torch.arange(0, spec.head_size, 2, device=device) / spec.head_size)
            angles = ids[1, :, None, None, None] * frequencies
            step.turns[base] = angles.cos().to(self._dtype), angles.sin().to(self._dtype)
        for layer in self._layers:
            layer(step, hidden, residual, update)
        return self.head(torch.cat([_pool(mode, hidden, bounds) for mode in self._modes], 1))

    def _ids(self, requests: Sequence[Request], starts: list[int]) -> Tensor:
        """[3, rows]: each row's token, position and token type."""
        tokens, positions, types = ids = np.zeros((3, starts[-1]), np.int64)
        tokens[:] = np.fromiter(chain.from_iterable(request.prompt for request in requests), np.int64, len(tokens))
        padding = self.spec.padding_position
        for request, start, end in zip(requests, starts, starts[1:], strict=False):
            counts = tokens[start:end] != (-1 if padding is None else padding)
            positions[start:end] = counts.cumsum() * counts + self.spec.first_position - 1
            if request.second_segment is not None and self.spec.token_types > 1:
                types[start:end][request.second_segment :] = 1
        return torch.from_numpy(ids)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> None:
    first, second = heads.chunk(2, -1)
    crossed = first * sin
    first.mul_(cos).addcmul_(second, sin, value=-1)
    torch.addcmul(crossed, second, cos, out=second)


def _pool(mode: str, states: Tensor, bounds: Tensor) -> Tensor:
    starts, lengths, rows = bounds[:-1], bounds.diff(), torch.arange(len(states), device=states.device)
    if mode in ("cls", "lasttoken"):
        return states[starts if mode == "cls" else bounds[1:] - 1].float()
    if mode in ("mean", "max"):
        return functional.embedding_bag(rows, states.float(), starts, mode=mode)
    if mode == "mean_sqrt_len_tokens":
        return _pool("mean", states, bounds) * lengths[:, None].sqrt()
    weights = rows + 1.0 - starts.repeat_interleave(lengths, output_size=len(rows))
    sums = functional.embedding_bag(rows, states.float(), starts, mode="sum", per_sample_weights=weights)
    return sums / (lengths * (lengths + 1) / 2)[:, None]
