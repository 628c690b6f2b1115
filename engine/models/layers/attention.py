"""Attention over keys and values, as kernel calls."""

from dataclasses import replace

import torch
from torch import Tensor

from spillgate.engine.models.layers.dense import Linear, load_norm, unit_norm
from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.sharding import RankInfo, ShardedDim
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.types import Norm, PagedKV, Rotary, Softmax


def load_rotary(spec: ModelSpec, weights: Weights) -> Rotary:
    """That of layers which have none of their own."""
    ramp, span = spec.query_ramp
    long = weights.constant(spec.long_rope.frequencies) if spec.long_rope else None
    axes = weights.constant(torch.tensor(spec.rope_axes, dtype=torch.int32)) if spec.rope_axes else None
    return Rotary(weights.constant(spec.rope_frequencies), spec.rope_scale, False, ramp, span, long, axes=axes)


class Attention:
    def __init__(
        self, spec: ModelSpec, weights: Weights, name: str, rotary: Rotary, layer: int, inputs: int | None = None
    ) -> None:
        number = spec.first_layer + layer
        source, window = spec.kv_sources.get(number, number), spec.windows.get(number)
        self.group, group = next((at, each) for at, each in enumerate(spec.attention_groups) if source in each.layers)
        self.layer, self.scale, self.is_reader = group.layers.index(source), group.scale, source != number
        kind = spec.attention_kinds[self.group]
        self.heads, self.kv_heads, self.head_size = kind.heads, kind.kv_heads, kind.head_size
        self.value_size = kind.value_size or kind.head_size
        if window and window.rotary:
            rotary = replace(window.rotary, frequencies=weights.constant(window.rotary.frequencies))
        self.rotary = rotary if len(rotary.frequencies) or rotary.ramp else None

        widths = {"q": self.heads * self.head_size}
        if not self.is_reader:
            widths |= {"k": self.kv_heads * self.head_size, "v": self.kv_heads * self.value_size}
        parts = {f"{name}.{part}_proj": width for part, width in widths.items()}
        self.qkv, self.widths = Linear(weights, parts, inputs or spec.hidden_size, spec.qkv_bias), list(widths.values())
        self.q_norm = self.k_norm = self.v_norm = self.wide_norms = None
        if spec.qk_norm_spans_heads:
            self.wide_norms = WideNorms(spec, weights, {f"{name}.{part}_norm": widths[part] for part in "qk"})
        elif spec.qk_norm:
            self.q_norm = load_norm(spec, weights, f"{name}.q_norm", self.head_size)
            self.k_norm = None if self.is_reader else load_norm(spec, weights, f"{name}.k_norm", self.head_size)
        elif window and window.unit_norms:
            self.q_norm = self.k_norm = unit_norm(spec, weights, self.head_size)
        if spec.value_norm and not self.is_reader:
            self.v_norm = unit_norm(spec, weights, self.value_size)
        self.softmax = Softmax(weights.vector({name: self.heads}, "sinks", torch.float32)) if kind.sinks else None
        self.gates = None
        if spec.attention_gates:
            by_channel = spec.attention_gates == spec.head_size  # those are published as part of the queries' module
            gates, bias = {f"{name}.g_proj": self.heads * spec.attention_gates}, by_channel and spec.qkv_bias
            self.gates = Linear(weights, gates, spec.hidden_size, bias, least_bits=4 if by_channel else 16)
        attended = self.heads * self.value_size
        self.output = Linear(weights, {f"{name}.o_proj": spec.hidden_size}, attended, spec.output_bias)

    def project_and_cache(self, step: ForwardBatch, x: Tensor) -> Tensor:
        """Put the rows' keys and values in the cache, and return their queries."""
        qkv, kv, rotary, apart = self.qkv(step, x), step.caches[self.group][self.layer], self.rotary, None
        if self.wide_norms:
            self.wide_norms(step, qkv.split(self.widths, 1)[:2])
        if self.v_norm:
            step.kernels.gated_norm(self._values(qkv), None, self.v_norm, False, step.batch.rows.live)
        if self.value_size != self.head_size:
            qkv, apart = qkv[:, : -self.widths[-1]], self._values(qkv)
        if rotary and rotary.long_frequencies is not None:
            rotary = replace(rotary, is_long=step.is_long)
        if rotary and rotary.axes is not None:
            rotary = replace(rotary, shifts=step.shifts)
        heads, kv = qkv.view(len(x), -1, self.head_size), replace(kv, read_only=True) if self.is_reader else kv
        step.kernels.rope_and_cache(heads, self.q_norm, self.k_norm, rotary, kv, step.batch, apart)
        return heads[:, : self.heads]

    def __call__(self, step: ForwardBatch, x: Tensor, out: Tensor | None = None) -> None:
        queries, kv = self.project_and_cache(step, x), step.caches[self.group][self.layer]
        attended = step.arena.take(len(x), self.heads, self.value_size, dtype=x.dtype)
        self.attend(step, attended, queries, kv)
        if step.overlay and step.overlay.blocks:
            step.kernels.call(step.overlay.attend, attended, queries, kv, self.scale)
        if self.gates:
            step.kernels.gate(attended.view(len(x), -1), self.gates(step, x), step.batch.rows.live)
        self.output(step, attended.view(len(x), -1), out=x if out is None else out)

    def attend(self, step: ForwardBatch, out: Tensor, queries: Tensor, kv: PagedKV) -> None:
        scratch = step.scratch(step.kernels.attention_scratch(len(out), self.heads, self.head_size, kv.keys.shape[1]))
        step.kernels.attend(out, queries, kv, step.attend_up_to or step.batch, self.scale, scratch, self.softmax)

    def _values(self, qkv: Tensor) -> Tensor:
        return qkv[:, -self.widths[-1] :].view(len(qkv), self.kv_heads, self.value_size)


class WideNorms:
    """Each is over all of a token's heads, so ranks have to add up their squares."""

    def __init__(self, spec: ModelSpec, weights: Weights, widths: dict[str, int]) -> None:
        self._norms = [load_norm(spec, weights, name, width) for name, width in widths.items()]
        self._shard, self._shares = spec.shard, [each for each in widths.values() if isinstance(each, ShardedDim)]

    def __call__(self, step: ForwardBatch, parts: tuple[Tensor, ...]) -> None:
        if self._shares:
            sums = step.arena.take(len(parts[0]), len(parts), dtype=torch.float32)
            step.kernels.call(_norm_shares, parts, self._norms, self._shares, sums, self._shard, step.batch.rows.live)
            return
        for part, norm in zip(parts, self._norms, strict=True):
            step.kernels.gated_norm(part.unsqueeze(1), None, norm, False, step.batch.rows.live)


def _norm_shares(
    parts: tuple[Tensor, ...], norms: list[Norm], shares: list[ShardedDim], sums: Tensor, shard: RankInfo, live: Tensor
) -> None:
    for part, share, squares in zip(parts, shares, sums.T, strict=True):
        squares.copy_(torch.linalg.vector_norm(part[:, share.overlap(shard.rank) :], dim=1, dtype=sums.dtype).square_())
    shard.all_reduce(sums, live)
    for part, norm, share, squares in zip(parts, norms, shares, sums.T, strict=True):
        part.mul_((squares[:, None] / share.whole + norm.eps).rsqrt_()).mul_(norm.weight)
