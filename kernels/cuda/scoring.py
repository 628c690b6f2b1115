"""Log-probabilities, in two launches: many programs summarize a block of a row each, then one joins the summaries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillgate.kernels.cuda import fields
from spillgate.kernels.cuda.fields import INF, NO_KEY, as_float, as_word, from_key, to_key
from spillgate.kernels.cuda.sampling import SLICED, blocking, turns
from spillgate.kernels.limits import MAX_LOGPROBS
from spillgate.kernels.types import Rows

_MOST = tl.constexpr(MAX_LOGPROBS)
_TOP = tl.constexpr(triton.next_power_of_2(MAX_LOGPROBS))
# A block's summary: its top keys, their tokens, its highest logit, its mass, and how many beat the scored token.
_PEAK, _MASS, _BETTER, _SUMMARY = (tl.constexpr(2 * _TOP.value + word) for word in range(4))


def score(scores: Tensor, logits: Tensor, slot_table: Tensor, rows: Rows, scratch: Tensor) -> None:
    """Needs far less scratch memory than sampling does."""
    sizes = blocking(logits.shape[1])
    shared = logits, scratch.view(torch.int32), slot_table, slot_table.stride(0), rows.live, rows.slots, rows.positions
    for first, count in turns(len(logits), sizes["BLOCKS"] * _SUMMARY.value, scratch):
        _summarize[(count, sizes["BLOCKS"])](*shared, first, **sizes, num_warps=8)
        _report[(count,)](scores, *shared, first, **sizes)


@triton.jit
def _request(row, slot_table, slot_stride, live, slots, positions):
    """How many alternatives the row wants (-1: no score at all), and the token to score."""
    wanted = -1
    token = 0
    if row < tl.load(live):
        slot = slot_table + tl.load(slots + row).to(tl.int64) * slot_stride
        position = tl.load(positions + row) + 1
        in_prompt = position < tl.load(slot + fields.PROMPT_LENGTH)
        wanted = tl.where(in_prompt, tl.load(slot + fields.PROMPT_LOGPROBS), tl.load(slot + fields.LOGPROBS))
        token = tl.load(slot + fields.TOKENS + position)
    return wanted, token


@triton.jit(do_not_specialize=SLICED)
def _summarize(
    logits, scratch, slot_table, slot_stride, live, slots, positions, first_row,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, ALL_BLOCKS: tl.constexpr,
):  # fmt: skip
    row, block = first_row + tl.program_id(0), tl.program_id(1)
    wanted, token = _request(row, slot_table, slot_stride, live, slots, positions)
    if wanted < 0:
        return
    logits += row.to(tl.int64) * VOCAB
    summary = scratch + (tl.program_id(0) * BLOCKS + block) * _SUMMARY
    ids = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.where(ids < VOCAB, tl.load(logits + ids, ids < VOCAB, 0.0).to(tl.float32), -INF)
    peak = tl.maximum(tl.max(x), -3e38)  # finite even if no logit of the block is
    tl.store(summary + _PEAK, as_word(peak))
    tl.store(summary + _MASS, as_word(tl.sum(tl.exp(x - peak))))
    tl.store(summary + _BETTER, tl.sum((x > tl.load(logits + token).to(tl.float32)).to(tl.int32)))
    keys = tl.where(ids < VOCAB, to_key(x), NO_KEY)
    for place in range(wanted):
        key, at = tl.max(keys, 0, return_indices=True)
        tl.store(summary + place, key)
        tl.store(summary + _TOP + place, block * BLOCK + at)
        keys = tl.where(tl.arange(0, BLOCK) == at, NO_KEY, keys)


@triton.jit(do_not_specialize=[*SLICED, "scores"])
def _report(
    scores, logits, scratch, slot_table, slot_stride, live, slots, positions, first_row,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, ALL_BLOCKS: tl.constexpr,
):  # fmt: skip
    row = first_row + tl.program_id(0)
    wanted, token = _request(row, slot_table, slot_stride, live, slots, positions)
    if wanted < 0:
        return
    summaries = scratch + tl.program_id(0) * BLOCKS * _SUMMARY
    blocks = tl.arange(0, ALL_BLOCKS)
    each, present = summaries + blocks * _SUMMARY, blocks < BLOCKS
    peaks = tl.where(present, as_float(tl.load(each + _PEAK, present, 0)), -INF)
    peak = tl.max(peaks)
    log_total = tl.log(tl.sum(as_float(tl.load(each + _MASS, present, 0)) * tl.exp(peaks - peak)))
    record = scores + row * fields.SCORE_WORDS
    logit = tl.load(logits + row.to(tl.int64) * VOCAB + token).to(tl.float32)
    tl.store(record + fields.SCORE_LOGPROB, as_word(logit - peak - log_total))
    tl.store(record + fields.SCORE_RANK, tl.sum(tl.load(each + _BETTER, present, 0)) + 1)

    # Equal candidates are in the order of their tokens, and a maximum takes the first, as a stable sort would.
    candidates, places = tl.arange(0, ALL_BLOCKS * _TOP), tl.arange(0, _TOP)
    offered = (candidates < BLOCKS * _TOP) & (candidates % _TOP < wanted)
    keys = tl.load(summaries + candidates // _TOP * _SUMMARY + candidates % _TOP, offered, NO_KEY)
    winners = tl.zeros([_TOP], tl.int32)
    for place in range(wanted):
        at = tl.argmax(keys, 0)
        winners = tl.where(places == place, at // _TOP * _SUMMARY + at % _TOP, winners)
        keys = tl.where(candidates == at, NO_KEY, keys)
    found = places < tl.minimum(wanted, VOCAB)
    logprobs = tl.where(found, from_key(tl.load(summaries + winners, found, 0)) - peak - log_total, 0.0)
    tl.store(record + fields.SCORE_TOP_IDS + places, tl.load(summaries + _TOP + winners, found, 0), places < _MOST)
    tl.store(record + fields.SCORE_TOP_LOGPROBS + places, as_word(logprobs), places < _MOST)
