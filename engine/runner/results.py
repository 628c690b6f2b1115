"""What a step leaves for the host."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, takewhile
from operator import eq
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spillgate.engine.api import NOTHING_TO_PICK, TokenLogprobs
from spillgate.engine.batch import ScheduledBatch, SeqResult
from spillgate.engine.devices.arena import Arena
from spillgate.engine.pooling.head import NOT_FINITE
from spillgate.engine.runner.inputs import Capacity
from spillgate.kernels.slots import NO_TOKEN, SCORE, SCORE_WORDS


@dataclass(frozen=True)
class Results:
    tokens: Tensor  # these three have a row for each sampled row
    scores: Tensor
    masks: Tensor  # a bit a token: what a grammar allows on the way in, and what the sampler kept on the way out
    prompt_scores: Tensor  # and this one for each row of the batch
    pooled: Tensor  # for each sampled row again; it has no columns unless the model pools

    @classmethod
    def take(cls, arena: Arena, capacity: Capacity, vocab_size: int, pooled_size: int = 0) -> Self:
        return cls(
            arena.take(capacity.samples, dtype=torch.int32),
            arena.take(capacity.samples, SCORE_WORDS, dtype=torch.int32),
            arena.take(capacity.samples, -(-vocab_size // 32), dtype=torch.int32),
            arena.take(capacity.tokens, SCORE_WORDS, dtype=torch.int32),
            arena.take(capacity.samples, pooled_size, dtype=torch.float32),
        )

    @cached_property
    def pools(self) -> bool:
        return bool(self.pooled.shape[1])

    @cached_property
    def _token_view(self) -> memoryview:
        return self.tokens.numpy().data

    def copy_to(self, host: "Results", scheduled: ScheduledBatch) -> None:
        """Start downloading what `scheduled` asked for besides tokens."""
        if self.pools:
            host.pooled.copy_(self.pooled, non_blocking=True)
        if any(seq.logprobs is not None for seq in scheduled):
            host.scores.copy_(self.scores, non_blocking=True)
        if any(seq.reports_masks for seq in scheduled):
            starts = list(accumulate((seq.samples for seq in scheduled), initial=0))
            asking = [index for index, seq in enumerate(scheduled) if seq.reports_masks]
            rows = slice(starts[asking[0]], starts[asking[-1] + 1])
            host.masks[rows].copy_(self.masks[rows], non_blocking=True)
        if any(seq.scored for seq in scheduled):
            host.prompt_scores.copy_(self.prompt_scores, non_blocking=True)

    def decode(self, scheduled: ScheduledBatch) -> list[SeqResult]:
        if self.pools:
            rows = iter(self.pooled.numpy())
            return [_read_pooled(next(rows)) if seq.samples else SeqResult([], [], []) for seq in scheduled]
        all_tokens = self._token_view
        seq_results = []
        sample = row = 0
        for seq in scheduled:
            tokens = all_tokens[sample : sample + seq.samples].tolist()
            if seq.drafts:  # verification: a row counts only if the draft that it followed is what the target sampled
                del tokens[1 + sum(takewhile(bool, map(eq, tokens, seq.drafts))) :]
            logprobs = _read_scores(self.scores, sample, len(tokens), seq.logprobs)
            first_scored = row + seq.scored.start - seq.start
            prompt_logprobs = _read_scores(self.prompt_scores, first_scored, len(seq.scored), seq.prompt_logprobs)
            error = NOTHING_TO_PICK if NO_TOKEN in tokens else None
            masks = _read_masks(self.masks, sample, len(tokens)) if seq.reports_masks else None
            seq_results.append(SeqResult(tokens, logprobs, prompt_logprobs, error, masks))
            sample += seq.samples
            row += seq.length
        return seq_results


def _read_pooled(row: NDArray[np.float32]) -> SeqResult:
    """Its token only ends the sequence, which keeps none."""
    return SeqResult([0], [], [], None if np.isfinite(row).all() else NOT_FINITE, pooled=row.tobytes())


def _read_masks(masks: Tensor, first: int, count: int) -> list[list[int]]:
    ids = []
    for row in masks.numpy()[first : first + count]:
        words = np.flatnonzero(row != 0)  # few are, so only those are unpacked
        bits = np.flatnonzero(np.unpackbits(row[words].view(np.uint8), bitorder="little"))
        ids.append((words[bits // 32] * 32 + bits % 32).tolist())
    return ids


def _read_scores(scores: Tensor, first: int, count: int, alternatives: int | None) -> list[TokenLogprobs]:
    if alternatives is None:
        return []
    records = scores.numpy()[first : first + count].view(SCORE)[:, 0]
    columns = (
        records["logprob"],
        records["rank"],
        *(records[top][:, :alternatives] for top in ("top_ids", "top_logprobs")),
    )
    return list(map(TokenLogprobs, *(column.tolist() for column in columns)))
