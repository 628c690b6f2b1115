"""The one decoder: an embedding, a stack of the layers in the spec's table, and a head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from spillgate.engine.errors import StartupError
from spillgate.engine.models.cache_layout import (
    PageLayout,
    page_layouts,
)
from spillgate.engine.models.layers.dense import Attention, GatedMlp, load_norm, load_rotary
from spillgate.engine.models.layers.embedding import embed, load_vocabulary
from spillgate.engine.models.layers.mla import LatentAttention
from spillgate.engine.models.layers.moe import Experts
from spillgate.engine.models.layers.recurrent import RecurrentMixer
from spillgate.engine.models.layers.sparse import SummarizedAttention, with_selection
from spillgate.engine.models.model import AuxOutputs, ForwardBatch, Model
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.formats import KVFormat
from spillgate.kernels.types import Norm, Rotary

_ATTENTIONS = {"attention": Attention, "sparse": SummarizedAttention, "mla": LatentAttention}

Sublayer = Callable[[ForwardBatch, Tensor], None]  # replaces its input with an update to the residual stream


@dataclass(frozen=True)
class AddNorm:
    """Adds the last block's update, which is in `hidden`, to the residual stream, and leaves that one's norm there."""

    norm: Norm
    is_first: bool = False  # there is no update yet, but the embedding is scaled by adding more of it

    def __call__(self, step: ForwardBatch, residual: Tensor, hidden: Tensor) -> None:
        update = (residual if self.is_first else hidden) if self.norm.update_scale else None
        step.kernels.add_rms_norm(hidden, residual, update, self.norm, step.batch.rows.live)


class DecoderLayer:
    def __init__(self, spec: ModelSpec, weights: Weights, name: str, rotary: Rotary, index: int) -> None:
        layer, self._shard = spec.layer_table[index], spec.shard

        def add_norm(part: str, is_first: bool = False) -> AddNorm:
            scale = spec.embedding_scale - 1 if is_first else spec.residual_scale
            return AddNorm(replace(load_norm(spec, weights, f"{name}.{part}_layernorm"), update_scale=scale), is_first)

        self.attention: Sublayer
        if layer.mixer == "recurrent":
            self.attention = RecurrentMixer(spec, weights, f"{name}.linear_attn", index)
        else:
            self.attention = _ATTENTIONS[layer.mixer](spec, weights, f"{name}.self_attn", rotary, index)
        self.attention_norm = add_norm("input", is_first=index == 0)
        self.mlp: Sublayer
        if layer.mlp == "moe" and spec.experts:
            self.mlp = Experts(spec, spec.experts, weights, f"{name}.mlp", layer.number)
        else:
            self.mlp = GatedMlp(spec, weights, f"{name}.mlp", activation=spec.activations.get(layer.number))
        self.mlp_norm = add_norm("pre_feedforward" if spec.output_norms else "post_attention")
        self._after_attention, self._after_mlp = (
            load_norm(spec, weights, f"{name}.post_{block}_layernorm") if spec.output_norms else None
            for block in ("attention", "feedforward")
        )

    def __call__(self, step: ForwardBatch, residual: Tensor, hidden: Tensor, copies: list[Tensor]) -> None:
        """`copies` get the residual stream that enters the layer, for a drafter."""
        self.attention_norm(step, residual, hidden)
        for out in copies:
            step.copy(out, residual)
        self._run(step, self.attention, self._after_attention, hidden)
        self.mlp_norm(step, residual, hidden)
        self._run(step, self.mlp, self._after_mlp, hidden)

    def _run(self, step: ForwardBatch, block: Sublayer, output_norm: Norm | None, hidden: Tensor) -> None:
        with step.arena.frame():
            block(step, hidden)
        step.all_reduce(hidden, self._shard)
        if output_norm:
            step.kernels.add_rms_norm(hidden, hidden, None, output_norm, step.batch.rows.live)


class Stack:
    def __init__(self, spec: ModelSpec, weights: Weights, layers: list[str], final_norm: str) -> None:
        rotary, self._sparsity = load_rotary(spec, weights), spec.sparsity
        self.layers = [DecoderLayer(spec, weights, name, rotary, index) for index, name in enumerate(layers)]
        # The head is linear, so the scale of its logits can go into the norm before it.
        norm = load_norm(spec, weights, final_norm, scale=spec.logit_scale)
        self.final_norm = AddNorm(replace(norm, update_scale=spec.residual_scale))

    def __call__(self, step: ForwardBatch, residual: Tensor, hidden: Tensor, aux: AuxOutputs = ()) -> None:
        """Leave the final, normed states in `hidden`."""
        step = with_selection(step, self._sparsity)
        for index, layer in enumerate(self.layers):
            layer(step, residual, hidden, [out for at, out in aux if at == index])
        self.final_norm(step, residual, hidden)
        for out in (out for at, out in aux if at == len(self.layers)):
            step.copy(out, residual)


class Decoder(Model):
    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self.spec, self.dtype, self.activation_dtype = spec, weights.dtype, weights.activation_dtype
        if spec.overflows_float16 and self.activation_dtype == torch.float16:
            raise StartupError(f"{spec.architecture}'s activations overflow float16; use --dtype bfloat16 or float32")
        weights.follow(spec.renames)
        table = partial(load_vocabulary, weights, spec.shard, size=spec.vocab_size, width=spec.hidden_size)
        self.stack = Stack(spec, weights, [f"model.layers.{layer}" for layer in range(spec.layers)], "model.norm")
        self.embedding = table("model.embed_tokens")
        self.head = self.embedding if spec.tied_embeddings else table("lm_head")

    def cache_groups(self, page_size: int, format: KVFormat) -> list[PageLayout]:
        return page_layouts(self.spec, page_size, self.dtype, format)

    def forward(self, step: ForwardBatch, hidden: Tensor, aux: AuxOutputs = ()) -> None:
        """Extend the cache by the step's tokens, and leave their final, normed states in `hidden`."""
        residual = step.arena.take(*hidden.shape, dtype=hidden.dtype)
        embed(step.kernels, step.arena, residual, self.embedding, step.slot_table, step.batch.rows)
        self.stack(step, residual, hidden, aux)
