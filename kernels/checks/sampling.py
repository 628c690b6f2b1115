"""A check for each kernel between logits and tokens. Each returns the outputs that are defined."""

import numpy as np
import torch
from torch import Tensor

from spillgate.kernels.checks.rig import Rig
from spillgate.kernels.slots import NO_TOKEN, SCORE, SCORE_WORDS
from spillgate.kernels.types import Rows


def check_put_tokens(rig: Rig) -> list[Tensor]:
    slot_table = rig.slot_table([{}] * len(rig.shapes.runs), 5)
    tokens = rig.ints([NO_TOKEN if row % 3 == 1 else 5 + row for row in range(rig.size)])
    rig.kernels.put_tokens(slot_table, tokens, rig.batch(rig.shapes.runs).rows)
    return [slot_table]


def check_spread(rig: Rig) -> list[Tensor]:
    few, many = rig.shapes.outputs, 2 * rig.shapes.outputs + 1
    x, extra, added, placed = (rig.buffer(size) for size in (few, few, few, many))
    rig.kernels.spread(added, x, extra, None, rig.live)
    rig.kernels.spread(placed, x, None, rig.ints([t * 7 % few if t % 3 else -1 for t in range(many)]), rig.live)
    return [added[: rig.count], placed[: rig.count].cpu().nan_to_num(torch.nan, neginf=-9)]


def check_apply_token_mask(rig: Rig) -> list[Tensor]:
    logits, words = rig.buffer(rig.shapes.outputs), -(-rig.shapes.outputs // 32)
    masks = rig.ints(np.random.default_rng(1).integers(-(2**31), 2**31, (rig.size, words)))
    rig.kernels.apply_token_mask(logits, masks, rig.ints([row % 3 for row in range(rig.size)]), rig.live)
    return [logits[: rig.count].cpu().nan_to_num(torch.nan, neginf=-9)]


def _sampler_inputs(rig: Rig) -> tuple[Tensor, Tensor, Rows, Tensor]:
    """A row for each of several settings, then one row of padding."""
    vocab = rig.shapes.vocab_size
    biases = {"bias_count": 2, "bias_tokens": [3, vocab - 1], "bias_values": [90.0, 60.0]}
    marked = {"temperature": 4, "mark_width": 5, "mark_history": 99, "mark_keys": [1, 2**32 - 2, 2**31 + 3, 4]}
    headers: list[dict[str, object]] = [
        {"temperature": 0, "logprobs": 0, "reports_kept": 1},
        {"temperature": 1.5, "logprobs": 5},
        {"temperature": 2, "top_k": 7, "logprobs": 20},
        {"temperature": 2, "top_p": 0.3, "prompt_length": rig.context + 1, "prompt_logprobs": 2},
        {"temperature": 2, "min_p": 0.2, "top_k": 50, "top_p": 0.9, "reports_kept": 1},
        {**biases, "ban_count": 1, "ban_tokens": [3], "ban_before": rig.context + 1},
        {
            "temperature": 0,
            "repetition_penalty": 1.5,
            "frequency_penalty": -2,
            "presence_penalty": 1,
            "prompt_length": 1,
        },
        marked,
        {**marked, "mark_share": 1, "top_k": 30, "reports_kept": 1},
    ]
    slot_table, count = rig.slot_table(headers, min(vocab, 40)), len(headers)
    rows = Rows(rig.ints([count]), rig.ints([*range(count), 0]), rig.ints([rig.context - 1] * count + [0]))
    scratch = rig.scratch(rig.kernels.sampling_scratch(count + 1, vocab))
    return rig.floats(count + 1, vocab, scale=3), slot_table, rows, scratch


def check_sample(rig: Rig) -> list[Tensor]:
    logits, slot_table, rows, scratch = _sampler_inputs(rig)
    tokens = rig.ints([0] * len(logits))
    kept = rig.ints(np.full((len(logits), -(-rig.shapes.vocab_size // 32)), 0x55555555))
    rig.kernels.sample(tokens, kept, logits, slot_table, rows, scratch)
    return [tokens[:-1], kept, slot_table, logits]


def check_score(rig: Rig) -> list[Tensor]:
    logits, slot_table, rows, scratch = _sampler_inputs(rig)
    scores = rig.ints(np.zeros((len(logits), SCORE_WORDS)))
    rig.kernels.score(scores, logits, slot_table, rows, scratch)
    records, outputs = scores.cpu().numpy().view(SCORE)[:, 0], []
    for row, wanted in enumerate([0, 5, 20, 2]):
        record = records[row]
        outputs += [
            [record["logprob"], *record["top_logprobs"][:wanted]],
            [record["rank"], *record["top_ids"][:wanted]],
        ]
    return [torch.from_numpy(np.array(output)) for output in outputs]
