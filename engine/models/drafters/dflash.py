"""DFlash and DSpark: a few layers that fill in a block of masks at once, attending to the target's own states."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from spillgate.engine.models.decoder import Decoder, Stack
from spillgate.engine.models.drafters.base import Drafter, SampleStep, Vocabulary, joined, normed
from spillgate.engine.models.hyper_stack import HyperStack
from spillgate.engine.models.layers.attention import Attention
from spillgate.engine.models.layers.compressed import CompressedAttention
from spillgate.engine.models.layers.dense import Linear, load_norm
from spillgate.engine.models.layers.embedding import embed, project
from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights


class BlockDrafter(Drafter):
    """Its state for a row is that row's logits, so that the head is read once for the whole block."""

    def __init__(
        self, spec: ModelSpec, weights: Weights, target: Decoder, aux_layers: tuple[int, ...], options: dict[str, Any]
    ) -> None:
        self.spec, self.aux_layers = spec, aux_layers
        self.state_size = options.get("draft_vocab_size") or target.spec.vocab_size
        self.mask_token: int = options["mask_token_id"]
        self.causal = bool(options.get("causal") or options.get("is_causal"))
        self.samples_anchor = bool(options["sample_from_anchor"])  # then each row predicts the token after its own
        self._load_layers(weights, target)
        self._fc = Linear(weights, {"fc": spec.hidden_size}, len(aux_layers) * target.spec.hidden_size, bias=False)
        self._context_norm = load_norm(spec, weights, "hidden_norm")
        # DSpark corrects each row's logits by the token that was drafted just before it.
        self._markov = None
        if rank := options.get("markov_rank"):
            self._markov = (
                weights.vocabulary("markov_head.markov_w1", target.spec.vocab_size, rank),
                weights.vocabulary("markov_head.markov_w2", self.state_size, rank),
            )
            self._rank = rank

    def _load_layers(self, weights: Weights, target: Decoder) -> None:
        names = [f"layers.{layer}" for layer in range(self.spec.layers)]
        self._stack: Stack | HyperStack = Stack(self.spec, weights, names, "norm")
        self._vocabulary = Vocabulary(weights, target, self.spec, self.state_size, ("embed_tokens", "lm_head"))

    def ingest(self, step: ForwardBatch, features: list[Tensor], states: Tensor) -> None:
        context = normed(step, self._fc(step, joined(step, *features)), self._context_norm)
        for layer in self._stack.layers:
            if isinstance(layer.attention, Attention | CompressedAttention):
                with step.arena.frame():
                    layer.attention.project_and_cache(step, context)

    def forward(self, step: ForwardBatch, previous: Tensor, states: Tensor) -> None:
        step = replace(step, batch=replace(step.batch, rows=step.places), attend_up_to=step.batch)
        kernels, rows = step.kernels, step.batch.rows
        residual, hidden = (step.arena.take(len(states), self.spec.hidden_size, dtype=states.dtype) for _ in range(2))
        kernels.put_tokens(step.slot_table, step.drafts, rows)
        embed(kernels, step.arena, residual, self._vocabulary.embedding, step.slot_table, rows)
        self._stack(step, residual, hidden)
        project(kernels, step.arena, states, hidden, self._vocabulary.head, rows.live)

    def logits(self, step: SampleStep, states: Tensor) -> Tensor:
        correction = None
        if self._markov:
            previous = step.arena.take(len(states), self._rank, dtype=states.dtype)
            step.kernels.embed(previous, self._markov[0], step.slot_table, step.rows)
            correction = step.product(previous, self._markov[1])
        return self._vocabulary.spread(step, states, correction)
