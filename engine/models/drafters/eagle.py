"""EAGLE-3 and MTP: one layer that turns a state, and the token that followed it, into the next state."""

from typing import Any, cast

import torch
from torch import Tensor

from spillgate.engine.models.decoder import Decoder, Stack
from spillgate.engine.models.drafters.base import Drafter, SampleStep, Vocabulary, joined, next_embeddings, normed
from spillgate.engine.models.layers.attention import Attention, load_rotary
from spillgate.engine.models.layers.dense import Linear, Mlp, load_norm
from spillgate.engine.models.layers.embedding import load_vocabulary
from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights


class Eagle3(Drafter):
    def __init__(
        self, spec: ModelSpec, weights: Weights, target: Decoder, aux_layers: tuple[int, ...], options: dict[str, Any]
    ) -> None:
        self.spec, self.state_size, self.aux_layers = spec, spec.hidden_size, aux_layers
        width, tapped = spec.hidden_size, target.spec.hidden_size
        self._normed_residual, self._normed_output = options.get("norm_before_residual"), options.get("norm_output")
        self._input_norm = (
            load_norm(spec, weights, "input_norm", len(aux_layers) * tapped) if options.get("norm_before_fc") else None
        )
        self._aux_norms = [
            load_norm(spec, weights, f"fc_norm.{at}", tapped) for at in range(len(aux_layers)) if options.get("fc_norm")
        ]
        self._fc = Linear(weights, {"fc": width}, len(aux_layers) * tapped, bias=False)

        layer = "layers.0" if weights.has("layers.0.hidden_norm.weight") else "midlayer"
        self._token_norm = load_norm(spec, weights, f"{layer}.input_layernorm")
        self._state_norm = load_norm(spec, weights, f"{layer}.hidden_norm")
        self._attention = Attention(
            spec, weights, f"{layer}.self_attn", load_rotary(spec, weights), 0, inputs=2 * width
        )
        self._mlp_norm = load_norm(spec, weights, f"{layer}.post_attention_layernorm")
        self._mlp = Mlp(spec, weights, f"{layer}.mlp")
        self._final_norm = load_norm(spec, weights, "norm")
        size = options.get("draft_vocab_size") or target.spec.vocab_size
        self._vocabulary = Vocabulary(weights, target, spec, size, ("embed_tokens", "lm_head"))

    def ingest(self, step: ForwardBatch, features: list[Tensor], states: Tensor) -> None:
        fused = step.arena.take(*states.shape, dtype=states.dtype)
        with step.arena.frame():
            if self._aux_norms:
                features = [normed(step, *each) for each in zip(features, self._aux_norms, strict=True)]
            wide = joined(step, *features)
            self._fc(step, normed(step, wide, self._input_norm) if self._input_norm else wide, out=fused)
        self.forward(step, fused, states)

    def forward(self, step: ForwardBatch, previous: Tensor, states: Tensor) -> None:
        kernels, live = step.kernels, step.batch.rows.live
        update = normed(step, previous, self._state_norm)
        residual = step.arena.take(*states.shape, dtype=states.dtype) if self._normed_output else states
        step.copy(residual, update if self._normed_residual else previous)
        with step.arena.frame():
            token = normed(step, next_embeddings(step, self._vocabulary.embedding, states), self._token_norm)
            self._attention(step, joined(step, token, update), out=update)
        step.all_reduce(update, self.spec.shard)
        kernels.add_rms_norm(update, residual, update, self._mlp_norm, live)
        self._mlp(step, update)
        step.all_reduce(update, self.spec.shard)
        kernels.add_rms_norm(states if self._normed_output else update, residual, update, self._final_norm, live)

    def logits(self, step: SampleStep, states: Tensor) -> Tensor:
        final = states if self._normed_output else step.normed(states, self._final_norm)
        return self._vocabulary.spread(step, step.product(final, self._vocabulary.head))


class Mtp(Drafter):
    """A layer after the model's last. Alone, it is run again for each further token."""

    def __init__(self, spec: ModelSpec, weights: Weights, target: Decoder, ahead: int = 1) -> None:
        assert spec.mtp
        self.spec, self.state_size, self._mtp, self._ahead = spec, spec.hidden_size, spec.mtp, ahead
        self.aux_layers = () if spec.mtp.normed_states else (target.spec.layers,)
        name = f"model.layers.{spec.first_layer}"
        weights.follow([*spec.mtp.renames, *spec.renames])
        self._token_norm = load_norm(spec, weights, f"{name}.enorm")
        self._state_norm = load_norm(spec, weights, f"{name}.hnorm")
        self._project = Linear(weights, {f"{name}.eh_proj": spec.hidden_size}, 2 * spec.hidden_size, bias=False)
        self._stack = Stack(spec, weights, [name], f"{name}.shared_head.norm")
        self._zeros = weights.constant(torch.zeros(1, spec.hidden_size, dtype=weights.activation_dtype))
        # DeepSeek's checkpoints store the model's own embedding and head again; those copies are left on disk.
        self._embedding, self._head = target.embedding, target.head
        if spec.mtp.own_head:
            head = f"{name}.shared_head.head"
            self._head = load_vocabulary(weights, spec.shard, head, spec.vocab_size, spec.hidden_size)

    def ingest(self, step: ForwardBatch, features: list[Tensor], states: Tensor) -> None:
        self.forward(step, features[0], states)

    def forward(self, step: ForwardBatch, previous: Tensor, states: Tensor) -> None:
        other = step.arena.take(*states.shape, dtype=states.dtype)
        residual, final = (other, states) if self._mtp.normed_states else (states, other)
        self._fuse(step, previous, residual)
        self._stack(step, residual, final)

    def cache(self, step: ForwardBatch, previous: Tensor) -> None:
        """Only as much of `forward` as extends the cache."""
        fused, layer = step.arena.take(*previous.shape, dtype=previous.dtype), self._stack.layers[0]
        self._fuse(step, previous, fused)
        cast(Attention, layer.attention).project_and_cache(step, normed(step, fused, layer.blocks[0].norm))

    def logits(self, step: SampleStep, states: Tensor) -> Tensor:
        return step.product(
            states if self._mtp.normed_states else step.normed(states, self._stack.final_norm), self._head
        )

    def _fuse(self, step: ForwardBatch, previous: Tensor, out: Tensor) -> None:
        with step.arena.frame():
            parts = self._embed(step, out), normed(step, previous, self._state_norm)
            self._project(step, joined(step, *parts), out=out)

    def _embed(self, step: ForwardBatch, like: Tensor) -> Tensor:
        live, tokens = step.batch.rows.live, next_embeddings(step, self._embedding, like, self._ahead)
        if self._mtp.embeds_first:
            return normed(step, tokens, self._token_norm)
        # The row at position 0 gets no embedding: it gathers a row of zeros that stands before the others.
        embedded = step.arena.take(1 + len(like), like.shape[1], dtype=like.dtype)
        step.copy(embedded[:1], self._zeros)
        step.kernels.add_rms_norm(embedded[1:], tokens, None, self._token_norm, live)
        step.kernels.gather(tokens, embedded, step.past_first, live)
        return tokens
