"""Paged causal attention for any mix of prefills and decodes, in Triton.

A tile is a few consecutive tokens of one sequence times all the query heads of one KV head, so that keys and values
are read once for the whole group and even a decode runs on tensor cores. A tile whose context is more than its fair
share of the step is cut into parts, which `merge` joins. Every program works that schedule out from the batch's
own tensors, so one recording serves any batch.
"""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillgate.kernels.cuda.encodings import read_rows
from spillgate.kernels.cuda.fields import INF, INTERPRETED
from spillgate.kernels.types import Batch, PagedKV, Softmax

_SHORTEST_PART = tl.constexpr(2)  # in blocks of keys; a shorter one would cost more to merge than it saves
_FEW_ROWS = 32  # a step this small gets the lowest tile, which suits decodes
_MERGED_ROWS = 64  # at once; few rows have parts, so a program for each would mostly idle
LOG2_E = 1.4426950408889634
_LOG2_E = tl.constexpr(LOG2_E)


@dataclass(frozen=True)
class Card:
    """What the tiling depends on."""

    processors: int
    capability: int  # 90 for sm_90
    has_libraries: bool = True  # the products that torch has only on a GPU

    @property
    def has_large_shared_memory(self) -> bool:
        return self.capability // 10 in (9, 10)


@dataclass(frozen=True)
class _Tiling:
    height: int  # a tile's query rows: tokens times heads
    channels: int
    keys: int  # 16-bit ones, in a block
    shares: int  # how many fair shares a KV head's work is cut into
    partial_rows: int


@cache
def _tiling(few_rows: bool, heads: int, kv_heads: int, head_size: int, card: Card) -> _Tiling:
    tallest = 64 if head_size <= 128 else 32 if head_size <= 256 else 16
    height = max(16 if few_rows else tallest, triton.next_power_of_2(heads // kv_heads))
    channels = max(16, triton.next_power_of_2(head_size))
    # A block must fit in 99 KiB of shared memory. Before Hopper and on consumer cards it also passes through
    # registers, which a tall tile has mostly taken.
    block_values = 8192 if few_rows or card.has_large_shared_memory else 4096
    keys = min(64, max(16, block_values // channels))
    shares = max(1, 2 * card.processors // kv_heads)
    # Only a context longer than a share is cut, so rounding its parts up at most doubles their number.
    return _Tiling(height, channels, keys, shares, 2 * shares * kv_heads * height)


def scratch_bytes(rows: int, heads: int, kv_heads: int, head_size: int, card: Card) -> int:
    """Each part's output and log-sum-exp, then where each row's parts are."""
    tiling = _tiling(rows <= _FEW_ROWS, heads, kv_heads, head_size, card)
    return 4 * (tiling.partial_rows * (tiling.channels + 1) + 2 * rows)


def attend(
    out: Tensor,
    queries: Tensor,
    kv: PagedKV,
    batch: Batch,
    scale: float,
    scratch: Tensor,
    card: Card,
    softmax: Softmax,
    whole_sums: Tensor | None,
) -> None:
    (rows, heads, head_size), value_size = queries.shape, out.shape[2]
    _, kv_heads, page_size, _ = kv.keys.shape
    group, capacity = heads // kv_heads, len(batch.row_starts) - 1
    tiling = _tiling(rows <= _FEW_ROWS, heads, kv_heads, head_size, card)
    partials, sums, row_parts = scratch.view(torch.float32).tensor_split(
        [tiling.partial_rows * tiling.channels, tiling.partial_rows * (tiling.channels + 1)]
    )
    row_parts = row_parts.view(torch.int32)
    shape = {"KV_HEADS": kv_heads, "GROUP": group, "HEIGHT": tiling.height}
    shape |= {"VALUE": value_size, "VALUE_CHANNELS": max(16, triton.next_power_of_2(value_size))}
    sequences = min(rows, capacity)
    most_tiles = sequences + (rows - sequences) // (tiling.height // group)
    _attend[((most_tiles + tiling.shares) * kv_heads,)](
        out, whole_sums, partials, sums, row_parts, queries, queries.stride(0), scale * LOG2_E,
        kv.keys, kv.values, kv.key_scales, kv.value_scales, kv.keys.stride(0), kv.page_starts, kv.pages,
        batch.rows.live, batch.rows.positions, batch.sequences, batch.row_starts, capacity,
        kv.window or None, kv.seen_from, softmax.sinks, softmax.cap * LOG2_E or None,
        **shape,
        HEAD=head_size,
        CHANNELS=tiling.channels,
        CHUNKED=kv.chunked,
        PAGE=page_size,
        STRIPE=kv.stripe.rank,
        STRIPES=kv.stripe.count,
        SHARES=tiling.shares,
        SEQUENCES=max(256, triton.next_power_of_2(capacity)),
        KEYS=tiling.keys if out.itemsize == 2 else 16,
        KEY_ENCODING=kv.format.keys.value,
        VALUE_ENCODING=kv.format.values.value,
        HAS_E4M3=card.capability >= 89,
        # The page look-up takes half the stages. Decodes need the deeper prefetch, if it fits.
        num_stages=5 if tiling.height == 16 and head_size <= 256 else 3,
        num_warps=4 if head_size <= 256 else 8,
        maxnreg=255,  # or the assembler may spill a few registers, to fit one more block
    )  # fmt: skip
    members = triton.next_power_of_2(group)
    _merge[(min(rows, _MERGED_ROWS), kv_heads)](
        out, whole_sums, partials, sums, row_parts, batch.rows.live,
        **shape,
        MEMBERS=members,
        PARTS=max(1, min(16, 8192 // (members * tiling.channels))),
    )  # fmt: skip


@triton.jit(do_not_specialize=["capacity", "window"])
def _attend(
    out, whole_sums, partials, sums, row_parts, queries, query_stride, scale,
    keys, values, key_scales, value_scales, page_stride, page_starts, pages,
    live, positions, sequences, row_starts, capacity, window, seen_from, sinks, cap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD: tl.constexpr, HEIGHT: tl.constexpr, CHANNELS: tl.constexpr,
    PAGE: tl.constexpr, SHARES: tl.constexpr, SEQUENCES: tl.constexpr, KEYS: tl.constexpr,
    KEY_ENCODING: tl.constexpr, VALUE_ENCODING: tl.constexpr, HAS_E4M3: tl.constexpr,
    VALUE: tl.constexpr, VALUE_CHANNELS: tl.constexpr, CHUNKED: tl.constexpr,
    STRIPE: tl.constexpr, STRIPES: tl.constexpr,
):  # fmt: skip
    TOKENS: tl.constexpr = HEIGHT // GROUP
    kv_head, live_rows = tl.program_id(0) % KV_HEADS, tl.load(live)
    # The grid allows for a sequence on every row. With fewer, most programs can tell at a glance that they are spare.
    if tl.program_id(0) // KV_HEADS > tl.load(sequences + live_rows - 1) + live_rows // TOKENS + SHARES:
        return
    sequence, item, first_partial, share = _schedule(
        tl.program_id(0) // KV_HEADS, live, sequences, row_starts, page_starts, capacity, window,
        TOKENS, PAGE, SHARES, SEQUENCES, KEYS,
    )  # fmt: skip
    if sequence < 0:
        return
    run_start, run_end = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    first_page = tl.load(page_starts + sequence)
    context = (tl.load(page_starts + sequence + 1) - first_page) * PAGE
    blocks = _blocks(context, run_end - run_start, window, TOKENS, KEYS)
    parts = tl.cdiv(blocks, share)
    part = item % parts
    # A run's last tile sees the most keys, so it starts first.
    first_row = run_start + (tl.cdiv(run_end - run_start, TOKENS) - 1 - item // parts) * TOKENS
    tokens = tl.minimum(TOKENS, run_end - first_row)
    first_position = tl.load(positions + first_row)
    span = tl.cdiv(blocks, parts) * KEYS
    oldest = 0 if seen_from is None else tl.load(seen_from + sequence)
    if window is not None:
        oldest = tl.maximum(oldest, _oldest(first_position, window, CHUNKED))
    end = tl.minimum(oldest + (part + 1) * span, held(first_position + tokens, STRIPE, STRIPES))

    lanes, channels = tl.arange(0, HEIGHT), tl.arange(0, CHANNELS)
    token, head = lanes // GROUP, kv_head * GROUP + lanes % GROUP
    row = (first_row + token).to(tl.int64)
    real = (token < tokens)[:, None] & (channels < HEAD)[None, :]
    tile = tl.load(queries + (row * query_stride + head * HEAD)[:, None] + channels[None, :], real, 0.0)

    peak = tl.full([HEIGHT], -1e30, tl.float32)  # finite, as a part may lie wholly in a row's future
    total = tl.zeros([HEIGHT], tl.float32)
    weighted = tl.zeros([HEIGHT, VALUE_CHANNELS], tl.float32)
    if sinks is not None:
        peak = tl.maximum(peak, tl.load(sinks + head, (token < tokens) & (part == 0), -INF) * _LOG2_E)
        total += (part == 0).to(tl.float32)
    for start in range(oldest + part * span, end, KEYS):
        at = start + tl.arange(0, KEYS)
        page = tl.load(pages + first_page + at // PAGE, at < end, 0)
        page_at, entry, present = page.to(tl.int64) * page_stride, kv_head * PAGE + at % PAGE, at < end
        block = read_rows(keys, key_scales, page_at, entry, present, tile.dtype, KEY_ENCODING, HEAD, CHANNELS, HAS_E4M3)
        scores = dot(tile, tl.trans(block), None) * scale
        if cap is not None:
            scores = (2 * tl.sigmoid(scores * (2 / cap)) - 1) * cap
        if window is not None:
            scores = tl.where(at[None, :] >= _oldest(first_position + token, window, CHUNKED)[:, None], scores, -INF)
        scores = tl.where(at[None, :] * STRIPES + STRIPE <= (first_position + token)[:, None], scores, -INF)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        block = read_rows(
            values, value_scales, page_at, entry, present, tile.dtype, VALUE_ENCODING, VALUE, VALUE_CHANNELS, HAS_E4M3
        )
        weighted = dot(weights.to(block.dtype), block, weighted * decay[:, None])
        peak = new_peak

    total = tl.maximum(total, 1e-30)
    result = weighted / total[:, None]
    channels = tl.arange(0, VALUE_CHANNELS)
    real = (token < tokens)[:, None] & (channels < VALUE)[None, :]
    if parts == 1:
        tl.store(out + ((row * (KV_HEADS * GROUP) + head) * VALUE)[:, None] + channels[None, :], result, real)
        if whole_sums is not None:
            tl.store(whole_sums + row * (KV_HEADS * GROUP) + head, log_sum(peak, total), token < tokens)
    else:
        partial = ((first_partial + item) * KV_HEADS + kv_head) * HEIGHT + lanes
        tl.store(partials + partial[:, None] * VALUE_CHANNELS + channels[None, :], result, real)
        tl.store(sums + partial, peak + tl.log2(total), token < tokens)
    if (part == 0) & (kv_head == 0):
        leads = (token < tokens) & (lanes % GROUP == 0)
        tl.store(row_parts + 2 * row, parts, leads)
        tl.store(row_parts + 2 * row + 1, (first_partial + item) * KV_HEADS * HEIGHT + lanes, leads)


@triton.jit
def held(length, STRIPE: tl.constexpr, STRIPES: tl.constexpr):
    return length if STRIPES == 1 else (length + (STRIPES - 1 - STRIPE)) // STRIPES


@triton.jit
def log_sum(peak, total):
    """The kernels' own are in base 2."""
    return (peak + tl.log2(tl.maximum(total, 1e-30))) / _LOG2_E


@triton.jit
def _oldest(position, window, CHUNKED: tl.constexpr):
    return position - position % window if CHUNKED else position + 1 - window


@triton.jit
def _schedule(
    job, live, sequences, row_starts, page_starts, capacity, window,
    TOKENS: tl.constexpr, PAGE: tl.constexpr, SHARES: tl.constexpr, SEQUENCES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Jobs are numbered by sequence, then tile, then part.

    Returns this job's sequence (-1 past the last job), its number within that sequence, the number of the sequence's
    first partial result, and the most blocks of keys that a part may have.
    """
    each = tl.arange(0, SEQUENCES)
    held = each < capacity
    run_rows = tl.load(row_starts + each + 1, held, 0) - tl.load(row_starts + each, held, 0)
    run_pages = tl.load(page_starts + each + 1, held, 0) - tl.load(page_starts + each, held, 0)
    running = each <= tl.load(sequences + tl.load(live) - 1)
    tiles = tl.where(running, tl.cdiv(run_rows, TOKENS), 0)
    blocks = tl.where(running, _blocks(run_pages * PAGE, run_rows, window, TOKENS, KEYS), 0)
    share = tl.maximum(tl.cdiv(tl.sum(tiles * blocks), SHARES), _SHORTEST_PART)
    jobs = tiles * tl.cdiv(blocks, share)
    before = tl.cumsum(jobs, 0) <= job
    sequence = tl.sum(before.to(tl.int32))
    item = job - tl.sum(tl.where(before, jobs, 0))
    first_partial = tl.sum(tl.where(before & (blocks > share), jobs, 0))
    return tl.where(sequence < SEQUENCES, sequence, -1), item, first_partial, share


@triton.jit
def _blocks(context, run_rows, window, TOKENS: tl.constexpr, KEYS: tl.constexpr):
    """The most blocks of keys that one of a run's tiles sees."""
    if window is not None:
        context = tl.minimum(context, window - 1 + tl.minimum(run_rows, TOKENS))
    return tl.cdiv(context, KEYS)


@triton.jit
def dot(a, b, accumulator):
    if INTERPRETED:  # the interpreter would multiply bfloat16's bit patterns as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, accumulator, input_precision="ieee")


@triton.jit
def _merge(
    out, whole_sums, partials, sums, row_parts, live,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, VALUE: tl.constexpr, HEIGHT: tl.constexpr,
    VALUE_CHANNELS: tl.constexpr, MEMBERS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    kv_head = tl.program_id(1)
    members, channels = tl.arange(0, MEMBERS)[None, :, None], tl.arange(0, VALUE_CHANNELS)[None, None, :]
    real = (members < GROUP) & (channels < VALUE)
    for row in range(tl.program_id(0), tl.load(live), tl.num_programs(0)):
        parts, first = tl.load(row_parts + 2 * row), tl.load(row_parts + 2 * row + 1)
        if parts > 1:
            peak = tl.full([1, MEMBERS, 1], -1e30, tl.float32)
            total = tl.zeros([1, MEMBERS, 1], tl.float32)
            weighted = tl.zeros([1, MEMBERS, VALUE_CHANNELS], tl.float32)
            for start in range(0, parts, PARTS):
                part = start + tl.arange(0, PARTS)[:, None, None]
                partial = first + (part * KV_HEADS + kv_head) * HEIGHT + members
                present = (part < parts) & (members < GROUP)
                logs = tl.load(sums + partial, present, -INF)
                results = tl.load(partials + partial * VALUE_CHANNELS + channels, present & real, 0.0)
                new_peak = tl.maximum(peak, tl.max(logs, 0, keep_dims=True))
                weights, decay = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
                total = total * decay + tl.sum(weights, 0, keep_dims=True)
                weighted = weighted * decay + tl.sum(weights * results, 0, keep_dims=True)
                peak = new_peak
            heads = (row * KV_HEADS + kv_head) * GROUP + members
            tl.store(out + heads.to(tl.int64) * VALUE + channels, weighted / tl.maximum(total, 1e-30), real)
            if whole_sums is not None:
                tl.store(whole_sums + heads, log_sum(peak, total), members < GROUP)


@triton.jit
def merge_stripes(
    out, parts, part_stride, row_stride, sums, sum_stride, sum_row_stride, sinks, live,
    STRIPES: tl.constexpr, VALUE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row < tl.load(live):
        stripes, channels = tl.arange(0, STRIPES).to(tl.int64), tl.arange(0, BLOCK)
        logs = tl.load(sums + stripes * sum_stride + row * sum_row_stride + head)
        sink = -INF if sinks is None else tl.load(sinks + head)
        peak = tl.maximum(tl.max(logs), sink)
        weights = tl.exp(logs - peak)
        at = parts + stripes[:, None] * part_stride + row * row_stride + head * VALUE + channels[None, :]
        weighted = tl.sum(weights[:, None] * tl.load(at, channels[None, :] < VALUE, 0.0).to(tl.float32), 0)
        merged = weighted / (tl.sum(weights) + tl.exp(sink - peak))
        tl.store(out + (row * tl.num_programs(1) + head) * VALUE + channels, merged, channels < VALUE)
