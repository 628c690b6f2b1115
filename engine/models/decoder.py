"""The one decoder. Every fusion is a kernel call that you can see here."""

from dataclasses import dataclass

import torch
from torch import Tensor

from spillgate.engine.arena import Arena
from spillgate.engine.kv.layout import PageLayout
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.interface import Batch, Kernels, Norm, PagedKV, Rotary


@dataclass(frozen=True)
class Step:
    """All that a forward pass may touch besides its weights."""

    kernels: Kernels
    arena: Arena
    batch: Batch
    slot_table: Tensor
    caches: list[list[PagedKV]]  # by cache group, then by layer within it


class Linear:
    def __init__(self, weights: Weights, parts: dict[str, int], inputs: int, bias: bool) -> None:
        self.matrix = weights.matrix(parts, inputs)
        self.bias = weights.vector(parts, "bias") if bias else None

    def __call__(self, step: Step, x: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = step.arena.take(len(x), self.matrix.outputs, dtype=x.dtype)
        step.kernels.linear(out, x, self.matrix, self.bias, step.batch.rows.live)
        return out


def _norm(spec: ModelSpec, weights: Weights, name: str, size: int) -> Norm:
    return Norm(weights.vector({name: size}, "weight"), spec.norm_eps)


class Attention:
    def __init__(self, spec: ModelSpec, weights: Weights, name: str, rotary: Rotary, layer: int) -> None:
        self.heads, self.head_size, self.scale, self.rotary = spec.heads, spec.head_size, spec.attention_scale, rotary
        self.group, self.layer = 0, layer
        q, kv = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        parts = {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self.qkv = Linear(weights, parts, spec.hidden_size, spec.qkv_bias)
        self.q_norm = _norm(spec, weights, f"{name}.q_norm", spec.head_size) if spec.qk_norm else None
        self.k_norm = _norm(spec, weights, f"{name}.k_norm", spec.head_size) if spec.qk_norm else None
        self.output = Linear(weights, {f"{name}.o_proj": spec.hidden_size}, q, spec.output_bias)

    def __call__(self, step: Step, x: Tensor) -> None:
        kv = step.caches[self.group][self.layer]
        qkv = self.qkv(step, x).view(len(x), -1, self.head_size)
        step.kernels.rotate_and_store(qkv, self.q_norm, self.k_norm, self.rotary, kv, step.batch)
        attended = step.arena.take(len(x), self.heads, self.head_size, dtype=x.dtype)
        scratch = step.arena.take(step.kernels.attention_scratch(*attended.shape), dtype=torch.uint8)
        step.kernels.attend(attended, qkv[:, : self.heads], kv, step.batch, self.scale, scratch)
        self.output(step, attended.view(len(x), -1), out=x)


class GatedMlp:
    def __init__(self, spec: ModelSpec, weights: Weights, name: str) -> None:
        self.size = spec.intermediate_size
        parts = {f"{name}.gate_proj": self.size, f"{name}.up_proj": self.size}
        self.gate_up = Linear(weights, parts, spec.hidden_size, spec.mlp_bias)
        self.down = Linear(weights, {f"{name}.down_proj": spec.hidden_size}, self.size, spec.mlp_bias)

    def __call__(self, step: Step, x: Tensor) -> None:
        gated = step.arena.take(len(x), self.size, dtype=x.dtype)
        step.kernels.gated_silu(gated, self.gate_up(step, x), step.batch.rows.live)
        self.down(step, gated, out=x)


class Decoder:
    """A residual stream, and blocks that each read its norm and replace that with an update to add."""

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self.spec, self.dtype, self.activation_dtype = spec, weights.dtype, weights.activation_dtype
        width = spec.hidden_size
        rotary = Rotary(weights.constant(spec.rope_frequencies), spec.rope_scale)
        self.blocks: list[tuple[Norm, Attention | GatedMlp]] = []
        for layer in range(spec.layers):
            name = f"model.layers.{layer}"
            self.blocks += [
                (
                    _norm(spec, weights, f"{name}.input_layernorm", width),
                    Attention(spec, weights, f"{name}.self_attn", rotary, layer),
                ),
                (
                    _norm(spec, weights, f"{name}.post_attention_layernorm", width),
                    GatedMlp(spec, weights, f"{name}.mlp"),
                ),
            ]
        self.final_norm = _norm(spec, weights, "model.norm", width)
        self.embedding = weights.matrix({"model.embed_tokens": spec.vocab_size}, width)
        self.head = self.embedding if spec.tied_embeddings else weights.matrix({"lm_head": spec.vocab_size}, width)

    def cache_groups(self, page_size: int) -> list[PageLayout]:
        return [PageLayout(self.spec.layers, self.spec.kv_heads, page_size, self.spec.head_size, self.dtype)]

    def forward(self, step: Step, hidden: Tensor) -> None:
        """Extend the cache by the step's tokens, and leave their final, normed states in `hidden`."""
        kernels, rows = step.kernels, step.batch.rows
        residual = step.arena.take(*hidden.shape, dtype=hidden.dtype)
        kernels.embed(residual, self.embedding, step.slot_table, rows)
        update = None
        for norm, block in self.blocks:
            kernels.add_norm(hidden, residual, update, norm, rows.live)
            with step.arena.frame():
                block(step, hidden)
            update = hidden
        kernels.add_norm(hidden, residual, update, self.final_norm, rows.live)
