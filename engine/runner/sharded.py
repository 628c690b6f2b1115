"""Sampling, sharded by batch: row i belongs to rank i % N, so each rank holds 1/N of the logits.

Each rank computes its run of the vocabulary for every row. An all-to-all trades those for the whole vocabulary of
its own rows, which it samples and scores. The results are small, and every rank gets them all.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from spillgate.engine.devices.arena import Arena
from spillgate.engine.models.layers.embedding import VocabParallelMatrix
from spillgate.engine.runner.stages import MIN_SCORED_ROWS, Stages
from spillgate.kernels.interface import Kernels
from spillgate.kernels.slots import SCORE_WORDS
from spillgate.kernels.types import Rows

_TRADED_ROWS = 16  # that a rank receives at a time


class ShardedStages(Stages):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert isinstance(self.model.head, VocabParallelMatrix)
        self._head, self._shard = self.model.head, self.model.spec.shard
        self._ours = slice(self._shard.rank, None, self._shard.size)

    def sample(self, kernels: Kernels, arena: Arena, rows: int) -> None:
        index, samples = self.inputs.samples(rows)
        states = arena.take(rows, self.hidden.shape[1], dtype=self.hidden.dtype)
        kernels.gather(states, self.hidden, index, samples.live)
        logits, ours, scratch = self._own_logits(kernels, arena, states, samples, None)
        ints, masks = partial(arena.take, len(logits), dtype=torch.int32), self.results.masks[: len(logits)]
        tokens, scores, masked = ints(), ints(SCORE_WORDS), ints()
        kernels.call(self._pick_ours, (masked, self.inputs["sample_masked"][:rows]))
        kernels.apply_token_mask(logits, masks, masked, ours.live)
        kernels.sample(tokens, masks, logits, self.slot_table, ours, scratch)
        kernels.score(scores, logits, self.slot_table, ours, scratch)
        everyone = arena.take(rows, 1 + SCORE_WORDS, dtype=torch.int32)
        results = (self.results.tokens[:rows, None], tokens[:, None]), (self.results.scores[:rows], scores)
        kernels.call(self._gather, everyone, samples.live, *results)
        kernels.put_tokens(self.slot_table[:, 1:], self.results.tokens[:rows], samples)

    def take_masks(self, masks: Tensor) -> None:
        """Only rank 0 has the grammars. Each rank keeps the masks of its own rows, in the buffer's first."""
        super().take_masks(masks)
        self._shard.broadcast(masks := self.results.masks[: len(masks)])
        self._pick_ours((masks, masks.clone()))

    def gather_masks(self, rows: int) -> None:
        masks = self.results.masks[:rows]
        ours = masks[: len(masks[self._ours])].clone()
        masks.zero_()[self._ours] = ours
        self._shard.all_reduce(masks)

    def score_prompt(self, kernels: Kernels, arena: Arena, rows: range) -> None:
        tokens = self.inputs.batch(rows.stop).rows
        for start in rows[::MIN_SCORED_ROWS]:  # unlike cards have unlike arenas, and all must take the same steps
            part = slice(start, min(start + MIN_SCORED_ROWS, rows.stop))
            with arena.frame():
                logits, ours, scratch = self._own_logits(kernels, arena, self.hidden[part], tokens[part], part)
                scores = arena.take(len(logits), SCORE_WORDS, dtype=torch.int32)
                kernels.score(scores, logits, self.slot_table, ours, scratch)
                everyone = arena.take(part.stop - start, SCORE_WORDS, dtype=torch.int32)
                kernels.call(self._gather, everyone, tokens.live, (self.results.prompt_scores[part], scores))

    def _own_logits(
        self, kernels: Kernels, arena: Arena, states: Tensor, rows: Rows, part: slice | None
    ) -> tuple[Tensor, Rows, Tensor]:
        """The logits of this rank's rows, what those rows stand for, and scratch memory to sample them with."""
        size, width, vocab_size = self._shard.size, self._head.outputs, self.model.spec.vocab_size
        each, take = -(-len(states) // size), partial(arena.take, dtype=states.dtype)
        ours = Rows(*(arena.take(count, dtype=torch.int32) for count in (1, each, each)))
        kernels.call(self._pick_rows, ours, rows)
        computed = take(each * size, width)
        logits = computed.view(-1)[: each * vocab_size].view(each, vocab_size)
        self.model.project(kernels, computed[: len(states)], states, rows.live, self._adapt_head(kernels, arena, part))
        with arena.frame():
            sent, received = (take(min(each, _TRADED_ROWS) * size * width) for _ in range(2))
            kernels.call(self._trade, logits, computed, sent, received, rows.live)
        return logits, ours, arena.take(kernels.sampling_scratch(*logits.shape), dtype=torch.uint8)

    def _trade(self, logits: Tensor, computed: Tensor, sent: Tensor, received: Tensor, live: Tensor) -> None:
        """In place: N rows of one run go out, and one row of all runs, which is no larger, comes in."""
        size = self._shard.size
        rounds = computed.view(len(logits), size, -1)[: -(-self._shard.rows(computed, live) // size)]
        for first in range(0, len(rounds), _TRADED_ROWS):
            by_rank = rounds[first : first + _TRADED_ROWS].transpose(0, 1)
            out, back = (buffer[: by_rank.numel()].view(by_rank.shape) for buffer in (sent, received))
            self._shard.all_to_all(back, out.copy_(by_rank))
            self._head.join(logits[first : first + by_rank.shape[1]], back)

    def _pick_rows(self, ours: Rows, rows: Rows) -> None:
        self._pick_ours((ours.slots, rows.slots), (ours.positions, rows.positions))
        torch.clamp(rows.live, max=len(rows.slots), out=ours.live)
        ours.live.add_(self._shard.size - 1 - self._shard.rank).floor_divide_(self._shard.size)

    def _pick_ours(self, *pairs: tuple[Tensor, Tensor]) -> None:
        for ours, everyone in pairs:
            ours[: len(everyone[self._ours])] = everyone[self._ours]

    def _gather(self, everyone: Tensor, live: Tensor, *pairs: tuple[Tensor, Tensor]) -> None:
        """Fill each pair's first from every rank's second. A sum does that, as all but a row's owner give zeros."""
        columns = everyone.zero_().split([out.shape[1] for out, _ in pairs], 1)
        for (_, ours), part in zip(pairs, columns, strict=True):
            part[self._ours] = ours[: len(part[self._ours])]
        self._shard.all_reduce(everyone, live)
        for (out, _), part in zip(pairs, columns, strict=True):
            out.copy_(part)
