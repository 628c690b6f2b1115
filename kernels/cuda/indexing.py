"""The compressor and the indexer of compressed attention, in Triton."""

import triton
import triton.language as tl

from spillgate.kernels.cuda.attention import dot
from spillgate.kernels.cuda.compressed import locate_entries, turn_tail
from spillgate.kernels.cuda.encodings import PLAIN, microscale, read_rows
from spillgate.kernels.cuda.fields import INF

_LOWEST = tl.constexpr(-3.4028234663852886e38)
_SCANNED = tl.constexpr(64)  # rows that are searched for a target at once


@triton.jit
def finish_entries(
    out, projected, stride, bias, states, state_stride, sources, live, positions, sequences, row_starts,
    SIZE: tl.constexpr, RATIO: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each entry is summed on its own. It runs before `keep_pools`, which may overwrite a source."""
    row, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if row < tl.load(live):
        position, entry = tl.load(positions + row), tl.zeros([BLOCK], tl.float32)
        if (position + 1) % RATIO == 0:
            sequence = tl.load(sequences + row)
            begin = tl.load(positions + tl.load(row_starts + sequence))
            slot, source = position // RATIO - begin // RATIO, tl.load(sources + sequence).to(tl.int64)
            pool = _load_pool(states + source * state_stride, slot, (source >= 0) & (slot < SLOTS), channels, SIZE)
            tokens = projected + (row - position) * stride, stride, bias, begin, position
            _, total, weighted = _add_tokens(pool, tokens, position // RATIO, channels, SIZE, RATIO, SLOTS, ROWS)
            entry = weighted / total
        tl.store(out + row * SIZE + channels, entry, channels < SIZE)


@triton.jit
def keep_pools(
    targets, projected, stride, bias, states, state_stride, sources, live, positions, sequences, row_starts,
    SIZE: tl.constexpr, RATIO: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A sequence's first row writes all its targets, once it has read the source."""
    first, channels = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sequence = tl.load(sequences + first, first < tl.load(live), 0)
    if (first < tl.load(live)) & (first == tl.load(row_starts + sequence)):
        begin, end = tl.load(positions + first), tl.load(row_starts + sequence + 1)
        source = tl.load(sources + sequence).to(tl.int64)
        own = _load_pool(states + source * state_stride, 0, source >= 0, channels, SIZE)
        following = _load_pool(states + source * state_stride, 1, (source >= 0) & (SLOTS > 1), channels, SIZE)
        tl.debug_barrier()
        for start in range(first, end, _SCANNED):
            rows = start + tl.arange(0, _SCANNED)
            left = tl.where(tl.load(targets + rows, rows < end, -1) >= 0, rows, end)
            row = tl.min(left)
            while row < end:
                position, state = begin + row - first, states + tl.load(targets + row).to(tl.int64) * state_stride
                tokens = projected + (row - position).to(tl.int64) * stride, stride, bias, begin, position
                for slot in tl.static_range(SLOTS):
                    entry = (position + 1) // RATIO + slot
                    later = entry - begin // RATIO
                    pool = (
                        tl.where(later == 0, own[0], tl.where(later == 1, following[0], _LOWEST)),
                        tl.where(later == 0, own[1], tl.where(later == 1, following[1], 0.0)),
                        tl.where(later == 0, own[2], tl.where(later == 1, following[2], 0.0)),
                    )
                    pool = _add_tokens(pool, tokens, entry, channels, SIZE, RATIO, SLOTS, ROWS)
                    for part in tl.static_range(3):
                        tl.store(state + (3 * slot + part) * SIZE + channels, pool[part], channels < SIZE)
                row = tl.min(tl.where(left > row, left, end))


@triton.jit
def _load_pool(state, slot, exists, channels, SIZE: tl.constexpr):
    at, real = state + slot * 3 * SIZE + channels, exists & (channels < SIZE)
    return tl.load(at, real, _LOWEST), tl.load(at + SIZE, real, 0.0), tl.load(at + 2 * SIZE, real, 0.0)


@triton.jit
def _add_tokens(
    pool, tokens, entry, channels, SIZE: tl.constexpr, RATIO: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr
):
    """Those of the entry's that are from position `begin` to `last`. `projected` is where position 0 would be."""
    peak, total, weighted = pool
    projected, stride, bias, begin, last = tokens
    for start in range(tl.maximum(begin, (entry + 1 - SLOTS) * RATIO), last + 1, ROWS):
        at = start + tl.arange(0, ROWS)[:, None]
        columns = (at // RATIO - entry + SLOTS - 1) * SIZE + channels[None, :]
        real, given = (at <= last) & (channels < SIZE)[None, :], projected + at.to(tl.int64) * stride + columns
        gates = tl.load(given + SLOTS * SIZE, real, 0.0).to(tl.float32)
        if bias is not None:
            gates += tl.load(bias + at % RATIO * SLOTS * SIZE + columns, real, 0.0)
        gates = tl.where(at <= last, gates, -INF)
        top = tl.maximum(peak, tl.max(gates, 0))
        weights, decay = tl.exp(gates - top[None, :]), tl.exp(peak - top)
        weighted = weighted * decay + tl.sum(weights * tl.load(given, real, 0.0).to(tl.float32), 0)
        peak, total = top, total * decay + tl.sum(weights, 0)
    return peak, total, weighted


@triton.jit
def _count_choices(seen, AMONG: tl.constexpr, SPAN: tl.constexpr):
    """With more blocks than AMONG, the last that is kept is the newest."""
    return tl.where(seen > AMONG * SPAN, AMONG * SPAN - (-seen & (SPAN - 1)), seen) if AMONG else seen


@triton.jit
def _name_choices(choices, present, among, row, AMONG: tl.constexpr, SPAN: tl.constexpr):
    return tl.load(among + row * AMONG + choices // SPAN, present, 0) * SPAN + choices % SPAN if AMONG else choices


@triton.jit(do_not_specialize=["first", "context"])
def score_entries(
    scores, context, queries, query_stride, weights, weight_stride, frequencies, rotary_scale, first,
    codes, scales, page_stride, page_starts, pages, live, positions, sequences,
    RATIO: tl.constexpr, PAGE: tl.constexpr, ENCODING: tl.constexpr, among, AMONG: tl.constexpr, SPAN: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, HEIGHT: tl.constexpr, BLOCK: tl.constexpr, PAIRS: tl.constexpr,
    KEYS: tl.constexpr, HAS_E4M3: tl.constexpr,
):  # fmt: skip
    """The programs along the second axis take turns at a row's blocks of keys. Rounded values fit 16 bits exactly."""
    PLACES: tl.constexpr = (PAGE + RATIO - 1) // RATIO
    row = first + tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row, row < tl.load(live), -1)
    count = _count_choices((position + 1) // RATIO, AMONG, SPAN)
    if tl.program_id(1) * KEYS < count:
        heads, channels = tl.arange(0, HEIGHT), tl.arange(0, BLOCK)[None, :]
        real = (heads < HEADS)[:, None] & (channels < SIZE)
        tile = tl.load(queries + row * query_stride + heads[:, None] * SIZE + channels, real, 0.0).to(tl.float32)
        tile = turn_tail(tile, position, frequencies, rotary_scale, SIZE, PAIRS)
        if ENCODING != PLAIN:
            blocks = tl.reshape(tile, [HEIGHT * BLOCK // 32, 32])
            sizes, _, _ = microscale(blocks, ENCODING)
            tile = tl.reshape(tl.where(blocks < 0, -sizes, sizes), [HEIGHT, BLOCK])
        tile = tile.to(queries.dtype.element_ty)
        gains = tl.load(weights + row * weight_stride + heads, heads < HEADS, 0.0).to(tl.float32)
        table = pages + tl.load(page_starts + tl.load(sequences + row))
        for start in range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS):
            at = start + tl.arange(0, KEYS)
            present = at < count
            number = locate_entries(table, _name_choices(at, present, among, row, AMONG, SPAN), present, RATIO, PAGE)
            page_at = (number // PLACES).to(tl.int64) * page_stride
            keys = read_rows(
                codes, scales, page_at, number % PLACES, present, tile.dtype, ENCODING, SIZE, BLOCK, HAS_E4M3
            )
            products = tl.maximum(dot(keys.to(tile.dtype), tl.trans(tile), None), 0.0)
            tl.store(scores + (row - first) * context + at, tl.sum(products * gains[None, :], 1), present)


@triton.jit(do_not_specialize=["first", "context", "most"])
def find_peaks(
    peaks, most, lasts, scores, context, first, live, positions,
    RATIO: tl.constexpr, SPAN: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Each block's best score, and in `lasts` the number of the row's last block."""
    row = first + tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        seen = (tl.load(positions + row) + 1) // RATIO
        tl.store(lasts + row, tl.cdiv(seen, SPAN) - 1, tl.program_id(1) == 0)
        for start in range(tl.program_id(1) * BLOCKS, tl.cdiv(seen, SPAN), tl.num_programs(1) * BLOCKS):
            blocks = start + tl.arange(0, BLOCKS)
            at = blocks[:, None] * SPAN + tl.arange(0, SPAN)[None, :]
            best = tl.max(tl.load(scores + (row - first) * context + at, at < seen, -INF), 1)
            tl.store(peaks + (row - first) * most + blocks, best, blocks * SPAN < seen)


@triton.jit(do_not_specialize=["first"])
def count_choices(lasts, first, live, positions, RATIO: tl.constexpr, AMONG: tl.constexpr, SPAN: tl.constexpr):
    row = first + tl.program_id(0)
    if row < tl.load(live):
        tl.store(lasts + row, _count_choices((tl.load(positions + row) + 1) // RATIO, AMONG, SPAN) - 1)


@triton.jit(do_not_specialize=["first"])
def name_picks(
    picked, lasts, first, live, positions,
    RATIO: tl.constexpr, among, AMONG: tl.constexpr, SPAN: tl.constexpr, PICKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """From places among the candidates to entries' numbers."""
    row, at = first + tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if row < tl.load(live):
        seen = (tl.load(positions + row) + 1) // RATIO
        present = at < tl.minimum(seen, PICKS)
        entries = _name_choices(tl.load(picked + row * PICKS + at, present, 0), present, among, row, AMONG, SPAN)
        tl.debug_barrier()
        tl.store(picked + row * PICKS + at, entries, present)
        tl.store(lasts + row, seen - 1)
