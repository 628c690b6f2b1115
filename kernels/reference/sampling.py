"""The kernels between logits and tokens."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spillgate.kernels.interface import Kernels
from spillgate.kernels.philox import as_uniform, keyed_bits
from spillgate.kernels.slots import HEADER, HEADER_WORDS, NO_TOKEN, SCORE
from spillgate.kernels.types import Rows


class ReferenceSampling(Kernels):
    def put_tokens(self, slot_table: Tensor, tokens: Tensor, rows: Rows) -> None:
        given = (tokens[: int(rows.live)] != NO_TOKEN).nonzero()[:, 0]
        slot_table[rows.slots[given], HEADER_WORDS + rows.positions[given]] = tokens[given]

    def spread(self, out: Tensor, x: Tensor, extra: Tensor | None, columns: Tensor | None, live: Tensor) -> None:
        rows = slice(int(live))
        total = x[rows].float() if extra is None else x[rows].float() + extra[rows]
        out[rows] = total if columns is None else total[:, columns].masked_fill(columns < 0, -math.inf)

    def apply_token_mask(self, logits: Tensor, masks: Tensor, masked: Tensor, live: Tensor) -> None:
        rows, tokens = slice(int(live)), torch.arange(logits.shape[1], device=logits.device)
        allowed = (masks[rows, tokens // 32] >> (tokens % 32)) & 1
        logits[rows].masked_fill_((allowed == 0) & (masked[rows, None] != 0), -math.inf)

    def sample(
        self, tokens: Tensor, kept: Tensor | None, logits: Tensor, slot_table: Tensor, rows: Rows, scratch: Tensor
    ) -> None:
        for row, slot, position, header in _each_row(slot_table, rows):
            history = slot_table[slot, HEADER_WORDS:][: position + 1].cpu().long()
            scaled = _filter(_adjust(logits[row].float().cpu().clone(), history, header), header)
            left = scaled > -math.inf
            token = int((scaled + _noise(history, header, len(scaled))).argmax()) if left.any() else NO_TOKEN
            if kept is not None and header["reports_kept"]:
                bits = np.packbits(np.pad(left.numpy(), (0, -len(left) % 32)), bitorder="little")
                kept[row] = torch.from_numpy(bits.view(np.int32))
            tokens[row] = token
            slot_table[slot, HEADER_WORDS + position + 1] = max(token, 0)

    def score(self, scores: Tensor, logits: Tensor, slot_table: Tensor, rows: Rows, scratch: Tensor) -> None:
        for row, slot, position, header in _each_row(slot_table, rows):
            wanted = header["prompt_logprobs" if position + 1 < header["prompt_length"] else "logprobs"]
            if wanted < 0:
                continue
            raw = logits[row].float().cpu()
            token = int(slot_table[slot, HEADER_WORDS + position + 1])
            logprobs = raw.log_softmax(-1)
            top = raw.argsort(descending=True, stable=True)[:wanted]
            record = np.zeros(1, SCORE)
            record["logprob"], record["rank"] = float(logprobs[token]), int((raw > raw[token]).sum()) + 1
            record["top_ids"][0, : len(top)], record["top_logprobs"][0, : len(top)] = top, logprobs[top]
            scores[row] = torch.from_numpy(record.view(np.int32))


def gumbel_noise(seed_low: int, seed_high: int, position: int, count: int) -> Tensor:
    """The noise of tokens 0 to count - 1 for the token at `position`."""
    first, second = _position_seeds(seed_low, seed_high, position)
    bits = _mix(_mix(torch.arange(count) ^ first) ^ second)
    # Winners have tiny draws, where float32 is finest, so the tail keeps all 32 bits.
    uniform = ((bits.float() + 0.5) * 2**-32).clamp(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))


def _noise(history: Tensor, header: Any, count: int) -> Tensor:
    seeding = int(header["seed_low"]), int(header["seed_high"]), len(history)
    if not _is_marked(history, header):
        return gumbel_noise(*seeding, count)
    coin = (_position_seeds(*seeding)[1] >> 8) / 2**24
    key = int(header["mark_keys"].copy().view(np.uint64)[int(coin < header["mark_share"])])
    bits = keyed_bits(key, history[-header["mark_width"] :].numpy(), np.arange(count))
    return -torch.log(-torch.log(torch.from_numpy(as_uniform(bits))))


def _is_marked(history: Tensor, header: Any) -> bool:
    """A repeated context is not: it would repeat its noise too, and the text would loop."""
    width = int(header["mark_width"])
    start = len(history) - width
    if not width or start < header["prompt_length"]:
        return False
    earlier = history.unfold(0, width, 1)[max(header["mark_search_from"], start - header["mark_history"]) : start]
    return not (earlier == history[start:]).all(1).any()


def _position_seeds(seed_low: int, seed_high: int, position: int) -> tuple[int, int]:
    first = _mix(seed_low ^ _mix(position))
    return first, _mix(seed_high ^ _mix(first ^ 0x9E3779B9))


def _mix(x: Any) -> Any:
    """A bijection on 32 bits in which every input bit moves every output bit (the lowbias32 constants)."""
    x = ((x ^ (x >> 16)) * 0x7FEB352D) & 0xFFFFFFFF
    x = ((x ^ (x >> 15)) * 0x846CA68B) & 0xFFFFFFFF
    return x ^ (x >> 16)


def _each_row(slot_table: Tensor, rows: Rows) -> Iterator[tuple[int, int, int, Any]]:
    live = slice(int(rows.live))
    for row, (slot, position) in enumerate(zip(rows.slots[live].tolist(), rows.positions[live].tolist(), strict=True)):
        yield row, slot, position, slot_table[slot, :HEADER_WORDS].cpu().numpy().view(HEADER)[0]


def _adjust(logits: Tensor, history: Tensor, header: Any) -> Tensor:
    biases = slice(header["bias_count"])
    logits[header["bias_tokens"][biases].tolist()] += torch.tensor(header["bias_values"][biases])
    if len(history) < header["ban_before"]:
        logits[header["ban_tokens"][: header["ban_count"]].tolist()] = -math.inf
    repetition, seen = float(header["repetition_penalty"]), logits[history]
    logits[history] = torch.where(seen > 0, seen / repetition, seen * repetition)
    counts = history[header["prompt_length"] :].bincount(minlength=len(logits))
    return logits - (counts * float(header["frequency_penalty"]) + (counts > 0) * float(header["presence_penalty"]))


def _filter(logits: Tensor, header: Any) -> Tensor:
    """The tempered logits, with -inf for every token that may not be picked."""
    if not logits.max().isfinite():
        return torch.full_like(logits, -math.inf)
    if header["temperature"] == 0:
        return torch.where(torch.arange(len(logits)) == logits.argmax(), 0, -math.inf)
    scaled = (logits - logits.max()) / float(header["temperature"])
    keep = scaled.exp() >= float(header["min_p"])
    ranked, order = logits.sort(descending=True)
    if 0 < header["top_k"] < len(logits):
        keep &= logits >= ranked[header["top_k"] - 1]
    if header["top_p"] < 1:
        mass = (scaled.exp() * keep)[order].double().cumsum(0)
        keep &= logits >= ranked[torch.searchsorted(mass, mass[-1] * float(header["top_p"]))]
    return scaled.masked_fill(~keep, -math.inf)
