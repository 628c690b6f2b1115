"""EAGLE-3 and MTP: one layer that turns a state, and the token that followed it, into the next state."""

from typing import Any

import torch
from torch import Tensor

from spillgate.engine.models.blocks import Attention, GatedMlp, Linear, Step, load_norm, load_rotary
from spillgate.engine.models.decoder import Decoder, Stack
from spillgate.engine.models.drafters.base import Drafter, SampleStep, Vocabulary, joined, next_embeddings, normed
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights


class Eagle3(Drafter):
    def __init__(
        self, spec: ModelSpec, weights: Weights, target: Decoder, taps: tuple[int, ...], options: dict[str, Any]
    ) -> None:
        self.spec, self.state_size, self.taps = spec, spec.hidden_size, taps
        width, tapped = spec.hidden_size, target.spec.hidden_size
        self._normed_residual, self._normed_output = options.get("norm_before_residual"), options.get("norm_output")
        self._input_norm = (
            load_norm(spec, weights, "input_norm", len(taps) * tapped) if options.get("norm_before_fc") else None
        )
        self._tap_norms = [
            load_norm(spec, weights, f"fc_norm.{at}", tapped) for at in range(len(taps)) if options.get("fc_norm")
        ]
        self._fc = Linear(weights, {"fc": width}, len(taps) * tapped, bias=False)

        layer = "layers.0" if weights.has("layers.0.hidden_norm.weight") else "midlayer"
        self._token_norm = load_norm(spec, weights, f"{layer}.input_layernorm")
        self._state_norm = load_norm(spec, weights, f"{layer}.hidden_norm")
        self._attention = Attention(
            spec, weights, f"{layer}.self_attn", load_rotary(spec, weights), 0, inputs=2 * width
        )
        self._mlp_norm = load_norm(spec, weights, f"{layer}.post_attention_layernorm")
        self._mlp = GatedMlp(spec, weights, f"{layer}.mlp")
        self._final_norm = load_norm(spec, weights, "norm")
        size = options.get("draft_vocab_size") or target.spec.vocab_size
        self._vocabulary = Vocabulary(weights, target, spec, size, ("embed_tokens", "lm_head"))

    def ingest(self, step: Step, features: list[Tensor], states: Tensor) -> None:
        fused = step.arena.take(*states.shape, dtype=states.dtype)
        with step.arena.frame():
            if self._tap_norms:
                features = [normed(step, *each) for each in zip(features, self._tap_norms, strict=True)]
            wide = joined(step, *features)
            self._fc(step, normed(step, wide, self._input_norm) if self._input_norm else wide, out=fused)
        self.forward(step, fused, states)

    def forward(self, step: Step, previous: Tensor, states: Tensor) -> None:
        kernels, live = step.kernels, step.batch.rows.live
        update = normed(step, previous, self._state_norm)
        residual = step.arena.take(*states.shape, dtype=states.dtype) if self._normed_output else states
        step.copy(residual, update if self._normed_residual else previous)
        with step.arena.frame():
            token = normed(step, next_embeddings(step, self._vocabulary.embedding, states), self._token_norm)
            self._attention(step, joined(step, token, update), out=update)
        kernels.add_norm(update, residual, update, self._mlp_norm, live)
        self._mlp(step, update)
        kernels.add_norm(states if self._normed_output else update, residual, update, self._final_norm, live)

    def logits(self, step: SampleStep, states: Tensor) -> Tensor:
        final = states
        if not self._normed_output:
            final = step.arena.take(*states.shape, dtype=states.dtype)
            step.kernels.add_norm(final, states, None, self._final_norm, step.rows.live)
        return self._vocabulary.spread(step, step.product(final, self._vocabulary.head))


class Mtp(Drafter):
    """The layer after the model's last, in DeepSeek's layout. It is run again for each further token."""

    def __init__(self, spec: ModelSpec, weights: Weights, target: Decoder) -> None:
        self.spec, self.state_size = spec, spec.hidden_size
        name = f"model.layers.{target.spec.layers}"
        self._token_norm = load_norm(spec, weights, f"{name}.enorm")
        self._state_norm = load_norm(spec, weights, f"{name}.hnorm")
        self._project = Linear(weights, {f"{name}.eh_proj": spec.hidden_size}, 2 * spec.hidden_size, bias=False)
        self._stack = Stack(spec, weights, [name], f"{name}.shared_head.norm")
        self._zeros = weights.constant(torch.zeros(1, spec.hidden_size, dtype=weights.activation_dtype))
        # Such checkpoints store the model's own embedding and head again; those copies are left on disk.
        self._embedding, self._head = target.embedding, target.head

    def ingest(self, step: Step, features: list[Tensor], states: Tensor) -> None:
        self.forward(step, features[0], states)

    def forward(self, step: Step, previous: Tensor, states: Tensor) -> None:
        kernels, live = step.kernels, step.batch.rows.live
        residual = step.arena.take(*states.shape, dtype=states.dtype)
        with step.arena.frame():
            # The row at position 0 gets no embedding: it gathers a row of zeros that stands before the others.
            embedded = step.arena.take(1 + len(states), states.shape[1], dtype=states.dtype)
            step.copy(embedded[:1], self._zeros)
            kernels.add_norm(embedded[1:], next_embeddings(step, self._embedding, states), None, self._token_norm, live)
            token = step.arena.take(*states.shape, dtype=states.dtype)
            kernels.gather(token, embedded, step.past_first, live)
            self._project(step, joined(step, token, normed(step, previous, self._state_norm)), out=residual)
        self._stack(step, residual, states)

    def logits(self, step: SampleStep, states: Tensor) -> Tensor:
        return step.product(states, self._head)
