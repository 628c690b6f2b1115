"""The one decoder: an embedding, a stack of blocks that the spec chooses, and a head."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from spillgate.engine.errors import StartupError
from spillgate.engine.kv.layout import CellLayout, IndexLayout, PageLayout, StateLayout, SummaryLayout
from spillgate.engine.models.blocks import Attention, GatedMlp, Step, load_norm, load_rotary
from spillgate.engine.models.experts import Experts, load_feed_forward
from spillgate.engine.models.latent import LatentAttention
from spillgate.engine.models.model import Model, Taps
from spillgate.engine.models.recurrent import RecurrentMixer
from spillgate.engine.models.sparse import SummarizedAttention, with_selection
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.vocabulary import embed, load_vocabulary
from spillgate.engine.models.weights import Weights
from spillgate.kernels.formats import KVFormat
from spillgate.kernels.interface import Norm

Mixer = Attention | LatentAttention | RecurrentMixer


class Stack:
    """A residual stream, and blocks that each read its norm and replace that with an update to add."""

    def __init__(self, spec: ModelSpec, weights: Weights, layers: list[str], final_norm: str) -> None:
        rotary, self._sparsity, self._shard = load_rotary(spec, weights), spec.sparsity, spec.shard
        attention = LatentAttention if spec.latent else SummarizedAttention if spec.sparsity else Attention
        self.blocks: list[tuple[Norm, Mixer | GatedMlp | Experts]] = []
        self._output_norms: list[Norm] = []  # of each block's update, in a model that has them
        for layer, name in enumerate(layers):
            mixer: Mixer
            if spec.recurrence and layer in spec.recurrence.layers:
                mixer = RecurrentMixer(spec, weights, f"{name}.linear_attn", layer)
            else:
                mixer = attention(spec, weights, f"{name}.self_attn", rotary, layer)
            second = "pre_feedforward" if spec.output_norms else "post_attention"
            self.blocks.append((load_norm(spec, weights, f"{name}.input_layernorm"), mixer))
            mlp = load_feed_forward(spec, weights, name)
            self.blocks.append((load_norm(spec, weights, f"{name}.{second}_layernorm"), mlp))
            for block in ("attention", "feedforward") if spec.output_norms else ():
                self._output_norms.append(load_norm(spec, weights, f"{name}.post_{block}_layernorm"))
        # The head is linear, so the scale of its logits can go into the norm before it.
        self.final_norm = load_norm(spec, weights, final_norm, scale=spec.logit_scale)
        self._embedding_scale, self._residual_scale = spec.embedding_scale, spec.residual_scale

    def __call__(self, step: Step, residual: Tensor, hidden: Tensor, taps: Taps = ()) -> None:
        """Leave the final, normed states in `hidden`."""
        step = with_selection(step, self._sparsity)
        for index, (norm, block) in enumerate([*self.blocks, (self.final_norm, None)]):
            # The first norm has no update to add, but scales the embedding by adding more of it.
            update, scale = (hidden, self._residual_scale) if index else (residual, self._embedding_scale - 1)
            scaled = replace(norm, update_scale=scale)
            step.kernels.add_norm(hidden, residual, update if scale else None, scaled, step.batch.rows.live)
            for layer, out in taps:
                if index == 2 * layer:
                    step.copy(out, residual)
            if block:
                with step.arena.frame():
                    block(step, hidden)
                step.add_up(hidden, self._shard)
                if self._output_norms:
                    step.kernels.add_norm(hidden, hidden, None, self._output_norms[index], step.batch.rows.live)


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

    def forward(self, step: Step, hidden: Tensor, taps: Taps = ()) -> None:
        """Extend the cache by the step's tokens, and leave their final, normed states in `hidden`."""
        residual = step.arena.take(*hidden.shape, dtype=hidden.dtype)
        embed(step.kernels, step.arena, residual, self.embedding, step.slot_table, step.batch.rows)
        self.stack(step, residual, hidden, taps)


def page_layouts(spec: ModelSpec, page_size: int, dtype: torch.dtype, format: KVFormat) -> list[PageLayout]:
    """The group of the rows that are attended to; then, for sparse attention, that of what selects them.

    Windows and recurrent layers have groups of their own, in that order.
    """
    sparsity, latent = spec.sparsity, spec.latent
    sizes = spec.layers, 1 if latent else spec.kv_heads, page_size, spec.head_size, dtype
    if latent:
        rows = CellLayout(*sizes, format, value_size=latent.rank)
        if not (sparsity and sparsity.indexer):
            return [rows]
        return [rows, IndexLayout(len(spec.selections), 1, page_size, sparsity.indexer.size, dtype)]
    if sparsity:
        facts = ("selected", sparsity.selected), ("leading", sparsity.leading), ("recent", sparsity.recent)
        rows = CellLayout(*sizes, format, value_size=spec.head_size, selection=facts)
        return [rows, SummaryLayout(*sizes)]
    groups = [PageLayout(len(each.layers), *sizes[1:], format, window=each.window) for each in spec.attention_groups]
    if spec.recurrence:
        layers, state = len(spec.recurrence.layers), spec.recurrence.sizes
        conv = state.taps - 1, state.channels
        groups.append(
            StateLayout(
                layers, state.heads, page_size, state.key_size, torch.float32, conv=conv, state_size=state.value_size
            )
        )
    return groups
