"""The sampler, in two launches and with no sort.

`_survey` spreads a row over many programs. Each adjusts a block of logits and notes its best token, which is all
that a greedy or unfiltered row needs. For a filtered row it also leaves the logits, and the highest of every group
of 32, so that `_pick`, one program a row, reads only the groups that reach a cut: for top-k, about k of them.

Top-p's cut is never found. The noise is fixed, so the pick is the best noisy token of those kept. If the best one
lies outside the nucleus, then the nucleus is wholly above it, and the best of the tokens above is tried next. The
first try succeeds with probability p or more. Only a row that reports what it kept bisects for the cut.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillgate.kernels.cuda import fields
from spillgate.kernels.cuda.fields import INF, NO_KEY, as_float, as_word, from_key, to_key
from spillgate.kernels.cuda.noise import SOURCE_WORDS, find_source, gumbel, load_source, store_source
from spillgate.kernels.types import Rows

_GROUP = tl.constexpr(32)  # tokens: one cache line of keys, and one word of a mask
_SWEEP = tl.constexpr(64)  # groups that `_pick` reads at once
_NOTES = tl.constexpr(4)  # words for each block: its highest logit, its mass, its best noisy score, and whose that is
_ROWS_AT_ONCE = 64  # enough to fill a GPU; more would only take scratch memory from the KV cache
# Slices of these begin anywhere, and each alignment would be compiled apart.
SLICED = ["first_row", "slots", "positions"]


def blocking(vocab_size: int) -> dict[str, int]:
    block = min(4096, max(256, triton.next_power_of_2(vocab_size)))
    blocks = triton.cdiv(vocab_size, block)
    return {"VOCAB": vocab_size, "BLOCK": block, "BLOCKS": blocks, "ALL_BLOCKS": triton.next_power_of_2(blocks)}


def scratch_bytes(rows: int, vocab_size: int) -> int:
    return 4 * min(rows, _ROWS_AT_ONCE) * _row_words(vocab_size)


def turns(rows: int, words: int, scratch: Tensor) -> Iterator[tuple[int, int]]:
    """The first row and row count of each launch, for rows that need `words` of scratch each."""
    at_once = len(scratch) // (4 * words)
    return ((first, min(at_once, rows - first)) for first in range(0, rows, at_once))


def _row_words(vocab_size: int) -> int:
    sizes = blocking(vocab_size)
    return int(
        sizes["BLOCKS"] * (sizes["BLOCK"] + 2 * sizes["BLOCK"] // _GROUP.value + _NOTES.value) + SOURCE_WORDS.value
    )


def sample(
    tokens: Tensor, kept: Tensor | None, logits: Tensor, slot_table: Tensor, rows: Rows, scratch: Tensor
) -> None:
    sizes = blocking(logits.shape[1])
    shared = scratch.view(torch.int32), slot_table, slot_table.stride(0), rows.live, rows.slots, rows.positions
    for first, count in turns(len(logits), _row_words(logits.shape[1]), scratch):
        _survey[(count, sizes["BLOCKS"])](logits, *shared, first, **sizes, num_warps=8)
        # Left alone, the assembler spills registers to fit more programs on a processor than there ever are.
        _pick[(count,)](tokens, kept, *shared, first, **sizes, num_warps=8, maxnreg=255)


@triton.jit
def _row_scratch(scratch, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    """Every token's key, each group's highest key, a list of groups, the noise's source, and the blocks' notes."""
    GROUPS: tl.constexpr = BLOCKS * BLOCK // _GROUP
    keys = scratch + tl.program_id(0) * (BLOCKS * BLOCK + 2 * GROUPS + SOURCE_WORDS + BLOCKS * _NOTES)
    group_keys = keys + BLOCKS * BLOCK
    return keys, group_keys, group_keys + GROUPS, group_keys + 2 * GROUPS, group_keys + 2 * GROUPS + SOURCE_WORDS


@triton.jit
def _settings(slot, VOCAB: tl.constexpr):
    temperature, top_k = as_float(tl.load(slot + fields.TEMPERATURE)), tl.load(slot + fields.TOP_K)
    top_p, min_p = as_float(tl.load(slot + fields.TOP_P)), as_float(tl.load(slot + fields.MIN_P))
    top_k = tl.where(top_k < VOCAB, top_k, 0)
    has_cut = (top_k > 0) | (min_p > 0) | (tl.load(slot + fields.REPORTS_KEPT) != 0)
    return temperature, top_k, top_p, min_p, has_cut


@triton.jit(do_not_specialize=SLICED)
def _survey(
    logits, scratch, slot_table, slot_stride, live, slots, positions, first_row,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, ALL_BLOCKS: tl.constexpr,
):  # fmt: skip
    row, block = first_row + tl.program_id(0), tl.program_id(1)
    if row >= tl.load(live):
        return
    slot = slot_table + tl.load(slots + row).to(tl.int64) * slot_stride
    length = tl.load(positions + row) + 1
    temperature, _top_k, top_p, _min_p, has_cut = _settings(slot, VOCAB)
    keys, group_keys, _shortlist, source_words, notes = _row_scratch(scratch, BLOCK, BLOCKS)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row.to(tl.int64) * VOCAB + ids, ids < VOCAB, 0.0).to(tl.float32)
    x = _bias_and_ban(x, ids, keys, slot, length, BLOCK)
    x = _penalize(x, ids, keys, slot, length, BLOCK)
    x = tl.where(ids < VOCAB, tl.where(x == x, x, INF), -INF)  # a maximum would skip a NaN

    peak, best = tl.max(x, 0, return_indices=True)
    mass = 0.0
    score = 0.0
    if temperature > 0:
        if has_cut | (top_p < 1):
            key = to_key(x)
            tl.store(keys + ids, key)
            groups = block * (BLOCK // _GROUP) + tl.arange(0, BLOCK // _GROUP)
            tl.store(group_keys + groups, tl.max(tl.reshape(key, BLOCK // _GROUP, _GROUP), 1))
        if (block == 0) | ~has_cut:
            source = find_source(slot, length)
            if block == 0:
                store_source(source_words, source)
            if ~has_cut & (tl.abs(peak) < INF):
                scaled = (x - peak) / temperature
                mass = tl.sum(tl.exp(scaled))
                score, best = tl.max(scaled + gumbel(source, ids), 0, return_indices=True)
    notes += block * _NOTES
    tl.store(notes, as_word(peak))
    tl.store(notes + 1, as_word(mass))
    tl.store(notes + 2, as_word(score))
    tl.store(notes + 3, block * BLOCK + best)


# Registers cannot be indexed by token, so these two scatter through the block's own part of the scratch memory.
@triton.jit
def _bias_and_ban(x, ids, words, slot, length, BLOCK: tl.constexpr):
    biases = tl.load(slot + fields.BIAS_COUNT)
    bans = tl.where(length < tl.load(slot + fields.BAN_BEFORE), tl.load(slot + fields.BAN_COUNT), 0)
    if biases + bans > 0:
        tl.store(words + ids, 0)
        tl.debug_barrier()
        for start in range(0, biases, 256):
            at, token, ours = _listed(slot + fields.BIAS_TOKENS, start, biases, BLOCK, 256)
            tl.store(words + token, tl.load(slot + fields.BIAS_VALUES + at, ours), ours)
        tl.debug_barrier()
        for start in range(0, bans, 256):
            _, token, ours = _listed(slot + fields.BAN_TOKENS, start, bans, BLOCK, 256)
            tl.store(words + token, as_word(tl.full([256], -INF, tl.float32)), ours)
        tl.debug_barrier()
        bias = as_float(tl.load(words + ids, volatile=True))
        tl.debug_barrier()
        x = tl.where(bias == -INF, bias, x + bias)
    return x


@triton.jit
def _penalize(x, ids, words, slot, length, BLOCK: tl.constexpr):
    repetition = as_float(tl.load(slot + fields.REPETITION_PENALTY))
    frequency = as_float(tl.load(slot + fields.FREQUENCY_PENALTY))
    presence = as_float(tl.load(slot + fields.PRESENCE_PENALTY))
    if (repetition != 1) | (frequency != 0) | (presence != 0):
        prompt_length = tl.load(slot + fields.PROMPT_LENGTH)
        tl.store(words + ids, 0)
        tl.debug_barrier()
        # Bit 0 says that the prompt has the token, and the bits above it count the token in the reply.
        for start in range(tl.where(repetition != 1, 0, prompt_length), length, 1024):
            at, token, ours = _listed(slot + fields.TOKENS, start, length, BLOCK, 1024)
            tl.atomic_or(words + token, 1, ours & (at < prompt_length), sem="relaxed")
            tl.atomic_add(words + token, 2, ours & (at >= prompt_length), sem="relaxed")
        tl.debug_barrier()
        seen = tl.load(words + ids, volatile=True)
        tl.debug_barrier()
        x = tl.where(seen > 0, tl.where(x > 0, tl.div_rn(x, repetition), x * repetition), x)
        x -= tl.where(seen > 1, (seen >> 1).to(tl.float32) * frequency + presence, 0.0)
    return x


@triton.jit
def _listed(tokens, start, count, BLOCK: tl.constexpr, SIZE: tl.constexpr):
    """A stretch of a list of tokens, and which of those are in this program's block."""
    at = start + tl.arange(0, SIZE)
    token = tl.load(tokens + at, at < count, 0)
    return at, token, (at < count) & (token // BLOCK == tl.program_id(1))


@triton.jit(do_not_specialize=SLICED)
def _pick(
    tokens, kept, scratch, slot_table, slot_stride, live, slots, positions, first_row,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, ALL_BLOCKS: tl.constexpr,
):  # fmt: skip
    row = first_row + tl.program_id(0)
    if row >= tl.load(live):
        return
    slot = slot_table + tl.load(slots + row).to(tl.int64) * slot_stride
    length = tl.load(positions + row) + 1
    temperature, top_k, top_p, min_p, has_cut = _settings(slot, VOCAB)
    keys, group_keys, shortlist, source_words, notes = _row_scratch(scratch, BLOCK, BLOCKS)
    blocks = tl.arange(0, ALL_BLOCKS)
    noted = blocks < BLOCKS
    peaks = tl.where(noted, as_float(tl.load(notes + blocks * _NOTES, noted, 0)), -INF)
    peak, best_block = tl.max(peaks, 0, return_indices=True)
    valid = tl.abs(peak) < INF
    total = 0.0
    if valid & (temperature > 0):
        offsets = (peaks - peak) / temperature
        total = tl.sum(as_float(tl.load(notes + blocks * _NOTES + 1, noted, 0)) * tl.exp(offsets))
        best_block = tl.argmax(as_float(tl.load(notes + blocks * _NOTES + 2, noted, 0)) + offsets, 0)
    token = tl.load(notes + best_block * _NOTES + 3)

    WORDS: tl.constexpr = (VOCAB + _GROUP - 1) // _GROUP
    reports = tl.load(slot + fields.REPORTS_KEPT) != 0
    if kept is not None:  # noqa: SIM102 (decided when compiling)
        if reports:
            _report_one(kept + row * WORDS, token, valid & (temperature == 0), WORDS)

    if valid & (temperature > 0) & (has_cut | (top_p < 1)):
        source = load_source(source_words)
        groups = tl.arange(0, ALL_BLOCKS * BLOCK // _GROUP)
        highest = tl.load(group_keys + groups, groups < BLOCKS * BLOCK // _GROUP, NO_KEY)
        if has_cut:
            cut = to_key(tl.where(min_p > 0, peak + temperature * tl.log(tl.maximum(min_p, 1e-37)), -INF))
            if top_k > 0:
                cut = tl.maximum(cut, _below_kth(highest, top_k))
        else:
            cut = tl.load(keys + token)
        reaches = highest >= cut
        tl.store(shortlist + tl.cumsum(reaches.to(tl.int32), 0) - 1, groups, reaches)
        listed = (keys, shortlist, tl.sum(reaches.to(tl.int32)))
        tl.debug_barrier()

        if has_cut:
            if top_k > 0:
                cut = _find_cut(listed, top_k, cut, to_key(peak), None, None)
            token = _draw(listed, cut, peak, temperature, source)
            if top_p < 1:
                total = _mass(listed, cut, peak, temperature)
        outside = top_p < 1
        while outside:
            higher = tl.load(keys + token) + 1
            above = _mass(listed, higher, peak, temperature)
            outside = (above > 0) & (above >= top_p * total)
            if outside:
                token = _draw(listed, higher, peak, temperature, source)

        if kept is not None:  # noqa: SIM102
            if reports:
                if top_p < 1:
                    cut = _find_cut(listed, top_p * total, cut, tl.load(keys + token), peak, temperature)
                _report_listed(kept + row * WORDS, listed, cut)

    tl.store(tokens + row, tl.where(valid, token, fields.NO_TOKEN))
    tl.store(slot + fields.TOKENS + length, tl.where(valid, token, 0))


@triton.jit
def _below_kth(keys, k):
    """The kth highest key, rounded down to 16 bits. If k groups reach a key, at least k tokens do."""
    bound = tl.full([], -(2**15), tl.int32)
    for bit in range(16):
        higher = bound + (2**15 >> bit)
        bound = tl.where(tl.sum((keys >> 16 >= higher).to(tl.int32)) >= k, higher, bound)
    return bound << 16


@triton.jit
def _read(listed, start):
    """The tokens and keys of the shortlist's next groups."""
    keys, shortlist, count = listed
    at = start + tl.arange(0, _SWEEP)[:, None]
    ids = tl.load(shortlist + at, at < count, 0) * _GROUP + tl.arange(0, _GROUP)[None, :]
    return ids, tl.load(keys + ids, at < count, NO_KEY)


@triton.jit
def _find_cut(listed, goal, low, high, peak, temperature):
    """The highest cut from `low` to `high` that leaves `goal` tokens or, given a temperature, that much mass.

    The bounds jump to keys that occur, so few rounds are needed.
    """
    while low < high:
        middle = (low | high) - ((low ^ high) >> 1)  # the mean, rounded up, with no overflow
        reached = tl.full([_SWEEP, _GROUP], 0, tl.float32)
        over, under = tl.full([_SWEEP, _GROUP], high, tl.int32), tl.full([_SWEEP, _GROUP], low, tl.int32)
        for start in range(0, listed[2], _SWEEP):
            _, key = _read(listed, start)
            weight = 1.0 if temperature is None else tl.exp((from_key(key) - peak) / temperature)
            reached += tl.where(key >= middle, weight, 0.0)
            over = tl.where(key >= middle, tl.minimum(over, key), over)
            under = tl.where(key < middle, tl.maximum(under, key), under)
        if tl.sum(reached) >= goal:
            low = tl.min(over)
        else:
            high = tl.max(under)
    return low


@triton.jit
def _mass(listed, cut, peak, temperature):
    mass = tl.zeros([_SWEEP, _GROUP], tl.float32)
    for start in range(0, listed[2], _SWEEP):
        _, key = _read(listed, start)
        mass += tl.exp((tl.where(key >= cut, from_key(key), -INF) - peak) / temperature)
    return tl.sum(mass)


@triton.jit
def _draw(listed, cut, peak, temperature, source):
    """The best noisy token of those that reach `cut`."""
    best = tl.full([_SWEEP, _GROUP], -INF, tl.float32)
    owner = tl.zeros([_SWEEP, _GROUP], tl.int32)
    for start in range(0, listed[2], _SWEEP):
        ids, key = _read(listed, start)
        score = (tl.where(key >= cut, from_key(key), -INF) - peak) / temperature + gumbel(source, ids)
        owner = tl.where(score > best, ids, owner)
        best = tl.maximum(best, score)
    return tl.min(tl.where(best == tl.max(best), owner, 2**31 - 1))


@triton.jit
def _report_one(bits, token, is_kept, WORDS: tl.constexpr):
    """Clear every bit but `token`'s."""
    own_word = tl.where(is_kept, token // _GROUP, -1)
    for start in range(0, WORDS, 1024):
        words = start + tl.arange(0, 1024)
        tl.store(bits + words, (words == own_word).to(tl.int32) << (token % _GROUP), words < WORDS)


@triton.jit
def _report_listed(bits, listed, cut):
    for start in range(0, listed[2], _SWEEP):
        ids, key = _read(listed, start)
        is_kept = (key >= cut) & (from_key(key) > -INF)
        word = tl.sum(is_kept.to(tl.int32) << (ids % _GROUP), 1)
        tl.store(bits + tl.min(ids, 1) // _GROUP, word, word != 0)
