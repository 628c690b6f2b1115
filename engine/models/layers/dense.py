"""The layers of a plain transformer. Every fusion is a kernel call that you can see here."""

import torch
from torch import Tensor

from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.types import Activation, Norm, PagedKV, Rotary, Softmax


class Linear:
    def __init__(self, weights: Weights, parts: dict[str, int], inputs: int, bias: bool, least_bits: int = 4) -> None:
        self.matrix, self.inputs = weights.matrix(parts, inputs, least_bits), inputs
        self.bias = weights.bias(parts, inputs) if bias else None

    def __call__(self, step: ForwardBatch, x: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = step.arena.take(len(x), self.matrix.outputs, dtype=x.dtype)
        with step.arena.frame():
            step.kernels.linear(out, x, self.matrix, self.bias, step.batch.rows.live, step.scratch_for(x, self.matrix))
        return out


def load_norm(spec: ModelSpec, weights: Weights, name: str, size: int | None = None, scale: float = 1.0) -> Norm:
    dtype = torch.float32 if spec.norm_offset else None  # beside the offset, 16 bits would keep little of a weight
    parts = {name: size or spec.hidden_size}
    return Norm(weights.vector(parts, "weight", dtype, lambda gain: (gain + spec.norm_offset) * scale), spec.norm_eps)


def load_rotary(spec: ModelSpec, weights: Weights) -> Rotary:
    return Rotary(weights.constant(spec.rope_frequencies), spec.rope_scale)


class Attention:
    def __init__(
        self, spec: ModelSpec, weights: Weights, name: str, rotary: Rotary, layer: int, inputs: int | None = None
    ) -> None:
        """`rotary` is that of full attention."""
        number = spec.first_layer + layer
        self.group, group = next((at, each) for at, each in enumerate(spec.attention_groups) if number in each.layers)
        self.layer, self.heads = group.layers.index(number), group.heads
        self.head_size, self.scale = spec.head_size, group.scale
        if (window := spec.windows.get(number)) and window.rotary:
            rotary = Rotary(weights.constant(window.rotary.frequencies), window.rotary.scale)
        self.rotary = rotary if len(rotary.frequencies) else None
        q, kv = self.heads * spec.head_size, spec.kv_heads * spec.head_size
        parts = {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self.qkv = Linear(weights, parts, inputs or spec.hidden_size, spec.qkv_bias)
        self.q_norm = load_norm(spec, weights, f"{name}.q_norm", spec.head_size) if spec.qk_norm else None
        self.k_norm = load_norm(spec, weights, f"{name}.k_norm", spec.head_size) if spec.qk_norm else None
        self.softmax = Softmax(weights.vector({name: self.heads}, "sinks", torch.float32)) if spec.sinks else None
        self.gates = None
        if spec.attention_gates:
            by_channel = spec.attention_gates == spec.head_size  # those are published as part of the queries' module
            gates, bias = {f"{name}.g_proj": self.heads * spec.attention_gates}, by_channel and spec.qkv_bias
            self.gates = Linear(weights, gates, spec.hidden_size, bias, least_bits=4 if by_channel else 16)
        self.output = Linear(weights, {f"{name}.o_proj": spec.hidden_size}, q, spec.output_bias)

    def project_and_cache(self, step: ForwardBatch, x: Tensor) -> Tensor:
        """Put the rows' keys and values in the cache, and return their queries."""
        qkv = self.qkv(step, x).view(len(x), -1, self.head_size)
        kv = step.caches[self.group][self.layer]
        step.kernels.rope_and_cache(qkv, self.q_norm, self.k_norm, self.rotary, kv, step.batch)
        return qkv[:, : self.heads]

    def __call__(self, step: ForwardBatch, x: Tensor, out: Tensor | None = None) -> None:
        queries, kv = self.project_and_cache(step, x), step.caches[self.group][self.layer]
        attended = step.arena.take(*queries.shape, dtype=x.dtype)
        self.attend(step, attended, queries, kv)
        if self.gates:
            step.kernels.gate(attended.view(len(x), -1), self.gates(step, x), step.batch.rows.live)
        self.output(step, attended.view(len(x), -1), out=x if out is None else out)

    def attend(self, step: ForwardBatch, out: Tensor, queries: Tensor, kv: PagedKV) -> None:
        scratch = step.scratch(step.kernels.attention_scratch(len(out), self.heads, self.head_size, kv.keys.shape[1]))
        step.kernels.attend(out, queries, kv, step.attend_up_to or step.batch, self.scale, scratch, self.softmax)


class GatedMlp:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        name: str,
        size: int | None = None,
        activation: Activation | None = None,
    ) -> None:
        self.size, self.activation = size or spec.intermediate_size, activation
        parts = {f"{name}.gate_proj": self.size, f"{name}.up_proj": self.size}
        self.gate_up = Linear(weights, parts, spec.hidden_size, spec.mlp_bias)
        self.down = Linear(weights, {f"{name}.down_proj": spec.hidden_size}, self.size, spec.mlp_bias)

    def __call__(self, step: ForwardBatch, x: Tensor) -> None:
        gated = step.arena.take(len(x), self.size, dtype=x.dtype)
        step.kernels.gated_silu(gated, self.gate_up(step, x), step.batch.rows.live, self.activation)
        self.down(step, gated, out=x)
