"""The one decoder: an embedding, a stack of the layers in the spec's table, and a head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple, cast

import torch
from torch import Tensor

from spillgate.engine.errors import StartupError
from spillgate.engine.models.cache_layout import (
    PageLayout,
    page_layouts,
)
from spillgate.engine.models.compressed_layout import compressed_layouts
from spillgate.engine.models.hyper_stack import HyperStack
from spillgate.engine.models.layers.attention import Attention, load_rotary
from spillgate.engine.models.layers.dense import Mlp, load_norm
from spillgate.engine.models.layers.embedding import embed, load_vocabulary
from spillgate.engine.models.layers.layer_inputs import LayerEmbedding, LayerInputGate
from spillgate.engine.models.layers.mla import LatentAttention
from spillgate.engine.models.layers.moe import Experts, MlpAndExperts
from spillgate.engine.models.layers.recurrent import RecurrentMixer
from spillgate.engine.models.layers.sparse import SummarizedAttention, with_selection
from spillgate.engine.models.model import AuxOutputs, ForwardBatch, Model
from spillgate.engine.models.sequence_parallel import DividedStream, is_worth_dividing
from spillgate.engine.models.sharding import RankInfo
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.formats import KVFormat
from spillgate.kernels.types import Norm, Rotary

_ATTENTIONS = {"attention": Attention, "sparse": SummarizedAttention, "mla": LatentAttention}

Sublayer = Callable[[ForwardBatch, Tensor], None]  # replaces its input with an update to the residual stream
Update = Callable[[ForwardBatch, Tensor, Tensor], None]  # given the stream and its norm, leaves the update in the norm


@dataclass(frozen=True)
class Plain:
    """An update that is one sublayer's."""

    sublayer: Sublayer
    shard: RankInfo
    output_norm: Norm | None

    def __call__(self, step: ForwardBatch, residual: Tensor, hidden: Tensor) -> None:
        self.sublayer(step, hidden)
        step.all_reduce(hidden, self.shard)
        if self.output_norm:
            step.kernels.add_rms_norm(hidden, hidden, None, self.output_norm, step.batch.rows.live)


class Block(NamedTuple):
    norm: Norm  # of its input
    update: Update
    scale: float  # of the update
    stream_scale: Tensor | None = None  # of the stream, once the update is added


class DecoderLayer:
    def __init__(self, spec: ModelSpec, weights: Weights, name: str, rotary: Rotary, index: int) -> None:
        layer = spec.layer_table[index]

        def norm(part: str) -> Norm:
            return load_norm(spec, weights, f"{name}.{part}_layernorm")

        def plain(sublayer: Sublayer, after: str) -> Plain:
            return Plain(sublayer, spec.shard, norm(after) if spec.output_norms else None)

        def dense() -> Mlp:
            return Mlp(
                spec, weights, f"{name}.mlp", spec.mlp_sizes.get(layer.number), spec.activations.get(layer.number)
            )

        self.blocks: list[Block] = []
        self.attention: Sublayer | None = None
        self.mlp: Sublayer | None = None
        if layer.mixer == "recurrent":
            self.attention = RecurrentMixer(spec, weights, f"{name}.linear_attn", index)
        elif layer.mixer:
            self.attention = _ATTENTIONS[layer.mixer](spec, weights, f"{name}.self_attn", rotary, index)
        if self.attention:
            scale = spec.residual_scale * spec.value_scale
            self.blocks.append(Block(norm("input"), plain(self.attention, "post_attention"), scale))
        if layer.mlp:
            update: Update
            experts = spec.experts if layer.mlp == "moe" else None
            routed = experts and Experts(spec, experts, weights, f"{name}.mlp", layer.number)
            if routed and experts and experts.beside_mlp:
                update = MlpAndExperts(spec, weights, name, dense(), routed)
            else:
                self.mlp = routed or dense()
                update = plain(self.mlp, "post_feedforward")
            before = norm("pre_feedforward" if spec.output_norms else "post_attention")
            self.blocks.append(Block(before, update, spec.residual_scale))
        if spec.layer_input_size:  # it reads the stream itself, so any norm will do
            self.blocks.append(Block(self.blocks[0].norm, LayerInputGate(spec, weights, name, index), 1.0))
        if spec.layer_scales:
            factor = weights.vector({name: 1}, "layer_scalar", torch.float32)
            self.blocks.append(self.blocks.pop()._replace(stream_scale=factor))


class Stack:
    """One kernel adds each block's update to the residual stream, and norms the sum for the next block."""

    def __init__(self, spec: ModelSpec, weights: Weights, layers: list[str], final_norm: str, first: int = 0) -> None:
        """A pipeline's stage may begin at a `first` layer other than the model's."""
        rotary, self._sparsity = load_rotary(spec, weights), spec.sparsity
        self.layers = [DecoderLayer(spec, weights, name, rotary, index) for index, name in enumerate(layers, first)]
        # The head is linear, so the scale of its logits can go into the norm before it.
        self.final_norm = load_norm(spec, weights, final_norm, scale=spec.logit_scale)
        self._blocks = blocks = [block for layer in self.layers for block in layer.blocks]
        self._starts = [-1] * first + list(accumulate((len(layer.blocks) for layer in self.layers), initial=0))
        # Other updates read the residual stream, so no rank can do without some of its rows.
        self._shard, self._are_plain = spec.shard, all(isinstance(block.update, Plain) for block in blocks)
        # There is no update before the first block, but the embedding is scaled by adding more of it.
        self._first_norm = replace(blocks[0].norm, update_scale=0 if first else spec.embedding_scale - 1)
        self._next_norms = [
            replace(norm, update_scale=block.scale, stream_scale=block.stream_scale)
            for block, norm in zip(blocks, [*(block.norm for block in blocks[1:]), self.final_norm], strict=True)
        ]

    def __call__(self, step: ForwardBatch, residual: Tensor, hidden: Tensor, aux: AuxOutputs = ()) -> None:
        """Leave the final, normed states in `hidden`."""
        step = with_selection(step, self._sparsity)

        def add_and_norm(update: Tensor, norm: Norm, next_block: int) -> None:
            if step.overlay and next_block and next_block in self._starts[1 : len(step.overlay.values)]:
                step.kernels.call(step.overlay.add, residual, self._starts.index(next_block))
            step.kernels.add_rms_norm(
                hidden, residual, update if norm.update_scale else None, norm, step.batch.rows.live
            )
            for out in (out for layer, out in aux if self._starts[layer] == next_block):
                step.copy(out, residual)

        add_and_norm(residual, self._first_norm, 0)
        if self._are_plain and not step.overlay and is_worth_dividing(self._shard, hidden):
            self._run_divided(step, residual, hidden, aux)
            return
        for at, (block, norm) in enumerate(zip(self._blocks, self._next_norms, strict=True)):
            with step.arena.frame():
                block.update(step, residual, hidden)
            add_and_norm(hidden, norm, at + 1)

    def _run_divided(self, step: ForwardBatch, residual: Tensor, hidden: Tensor, aux: AuxOutputs) -> None:
        stream = DividedStream(step, self._shard, residual, hidden)
        for at, (block, norm) in enumerate(zip(self._blocks, self._next_norms, strict=True), 1):
            update = cast(Plain, block.update)
            with step.arena.frame():
                update.sublayer(step, stream.hidden)
            stream.add_and_norm(update.output_norm, norm)
            for out in (out for layer, out in aux if self._starts[layer] == at):
                stream.copy_residual(out)
        step.copy(hidden, stream.hidden)
        stream.copy_residual(residual)


def layouts_of(spec: ModelSpec, page_size: int, dtype: torch.dtype, format: KVFormat) -> list[PageLayout]:
    return (compressed_layouts if spec.compression else page_layouts)(spec, page_size, dtype, format)


class Decoder(Model):
    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self.spec, self.dtype, self.activation_dtype = spec, weights.dtype, weights.activation_dtype
        if spec.overflows_float16 and self.activation_dtype == torch.float16:
            raise StartupError(f"{spec.architecture}'s activations overflow float16; use --dtype bfloat16 or float32")
        weights.follow(spec.renames)
        self.sites, width = weights.sites, spec.hidden_size
        self._embedding_site = self.sites.new({"model.embed_tokens": width}, spec.vocab_size, kind="embedding")
        self.head_site = self.sites.new({"lm_head": spec.shard.cut(spec.vocab_size)}, width)
        self._load(weights)

    def _load(self, weights: Weights) -> None:
        spec = self.spec
        table = partial(load_vocabulary, weights, spec.shard, size=spec.vocab_size, width=spec.hidden_size)
        names = [f"model.layers.{layer}" for layer in range(spec.layers)]
        self.stack = (HyperStack if spec.streams else Stack)(spec, weights, names, "model.norm")
        self.embedding = table("model.embed_tokens")
        self.head = self.embedding if spec.tied_embeddings else table("lm_head")
        self._layer_embedding = LayerEmbedding(spec, weights) if spec.layer_input_size else None

    def cache_groups(self, page_size: int, format: KVFormat) -> list[PageLayout]:
        return layouts_of(self.spec, page_size, self.dtype, format)

    def forward(self, step: ForwardBatch, hidden: Tensor, aux: AuxOutputs = ()) -> None:
        """Extend the cache by the step's tokens, and leave their final, normed states in `hidden`."""
        residual = step.arena.take(*hidden.shape, dtype=hidden.dtype)
        self._embed(step, residual)
        self.stack(self._layer_embedding(step, residual) if self._layer_embedding else step, residual, hidden, aux)

    def _embed(self, step: ForwardBatch, out: Tensor) -> None:
        embed(step.kernels, step.arena, out, self.embedding, step.slot_table, step.batch.rows)
        if step.adapters:
            step.kernels.adapt_embedding(
                out, step.adapters, self._embedding_site.entry, step.slot_table, step.batch.rows
            )
        if step.overlay:
            step.kernels.call(step.overlay.embed, out, self.spec.embedding_scale)
