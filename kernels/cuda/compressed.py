"""Compressed attention in Triton.

One launch rotates the queries, gathers window rows and entries from their tiers, decodes them, attends, rotates the
results back and quantizes them. With few tokens each one's rows are cut into parts, and `join_parts` finishes.
"""

import triton
import triton.language as tl

from spillgate.kernels.cuda.attention import dot
from spillgate.kernels.cuda.encodings import MXFP8, microscale, read_rows, write_vector
from spillgate.kernels.cuda.fields import INF
from spillgate.kernels.cuda.sparse import distance, part_size

_LOWEST = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def turn_tail(x, position, frequencies, scale, SIZE: tl.constexpr, PAIRS: tl.constexpr):
    """RoPE on the neighbouring pairs that end at channel SIZE of float32 [heads, channels]."""
    pair = tl.arange(0, x.shape[1] // 2)[None, :] - (SIZE // 2 - PAIRS)
    turned = (pair >= 0) & (pair < PAIRS)
    angles = position.to(tl.float32) * tl.load(frequencies + pair, turned, 0.0)
    cosines, sines = tl.where(turned, tl.cos(angles) * scale, 1.0), tl.sin(angles) * scale
    first, second = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
    return tl.interleave(first * cosines - second * sines, second * cosines + first * sines)


@triton.jit
def locate_entries(table, entries, present, RATIO: tl.constexpr, PAGE: tl.constexpr):
    """Their rows, numbered as a selection's are."""
    PLACES: tl.constexpr = (PAGE + RATIO - 1) // RATIO
    page = tl.load(table + ((entries + 1) * RATIO - 1) // PAGE, present, 0)
    return tl.where(page < 0, ~(~page * PLACES + entries % PLACES), page * PLACES + entries % PLACES)


@triton.jit
def store_rows(
    x, x_stride, gain, eps, frequencies, rotary_scale, stored_from,
    codes, scales, page_stride, page_starts, pages, live, positions, sequences,
    RATIO: tl.constexpr, PAGE: tl.constexpr, ENCODING: tl.constexpr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    PLACES: tl.constexpr = (PAGE + RATIO - 1) // RATIO
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        position, sequence = tl.load(positions + row), tl.load(sequences + row)
        wanted = (position + 1) % RATIO == 0
        if stored_from is not None:
            wanted &= position >= tl.load(stored_from + sequence)
        if wanted:
            channels = tl.arange(0, BLOCK)[None, :]
            own = tl.load(x + row * x_stride + channels, channels < SIZE, 0.0).to(tl.float32)
            if gain is not None:
                own *= tl.rsqrt(tl.sum(own * own) / SIZE + eps)
                own *= tl.load(gain + channels, channels < SIZE, 0.0).to(tl.float32)
            if frequencies is not None:
                own = turn_tail(own, position + 1 - RATIO, frequencies, rotary_scale, SIZE, PAIRS)
            page = tl.load(pages + tl.load(page_starts + sequence) + position // PAGE).to(tl.int64)
            place = position // RATIO % PLACES
            write_vector(codes, scales, page * page_stride, place, tl.reshape(own, [BLOCK]), ENCODING, SIZE, False)


@triton.jit(do_not_specialize=["pool_pages"])
def attend_compressed(
    out, out_scales, partials, queries, query_stride, query_eps, frequencies, rotary_scale, scale, sinks,
    codes, scales, page_stride, page_starts, pages, seen_from, up_to, live, positions, sequences,
    entry_codes, entry_scales, entry_stride, entry_starts, entry_pages, picked, pool_pages, host_codes, staged,
    ENCODING: tl.constexpr, PAGE: tl.constexpr, ENTRY_ENCODING: tl.constexpr, ENTRY_PAGE: tl.constexpr,
    CELL: tl.constexpr, HEIGHT: tl.constexpr, KEYS: tl.constexpr, HAS_E4M3: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, PAIRS: tl.constexpr,
    WINDOW: tl.constexpr, RATIO: tl.constexpr, PICKS: tl.constexpr, SHORTEST: tl.constexpr,
):  # fmt: skip
    """A row's WINDOW places, of which the first may be empty, and then its entries are one list to cut into parts."""
    TILES: tl.constexpr = (HEADS + HEIGHT - 1) // HEIGHT
    row, part, parts = tl.program_id(0).to(tl.int64) // TILES, tl.program_id(1), tl.num_programs(1)
    count = _count(row, live, positions, WINDOW, RATIO, PICKS)
    size = part_size(count, parts, SHORTEST)
    if part * size < count:
        heads, channels = tl.program_id(0) % TILES * HEIGHT + tl.arange(0, HEIGHT), tl.arange(0, BLOCK)[None, :]
        position, sequence = tl.load(positions + row), tl.load(sequences + row)
        real = (heads < HEADS)[:, None] & (channels < SIZE)
        tile = tl.load(queries + row * query_stride + heads[:, None] * SIZE + channels, real, 0.0).to(tl.float32)
        if query_eps is not None:
            tile *= tl.rsqrt(tl.sum(tile * tile, 1, keep_dims=True) / SIZE + query_eps)
        tile = turn_tail(tile, position, frequencies, rotary_scale, SIZE, PAIRS).to(queries.dtype.element_ty)

        peak = tl.maximum(tl.load(sinks + heads, (heads < HEADS) & (part == 0), -INF) * _LOG2_E, _LOWEST)
        sums = peak, tl.full([HEIGHT], 1.0, tl.float32), tl.zeros([HEIGHT, BLOCK], tl.float32)
        begin, end = part * size, tl.minimum((part + 1) * size, count)

        oldest = (position if up_to is None else tl.load(up_to + row)) + 1 - WINDOW
        hidden = (0 if seen_from is None else tl.load(seen_from + sequence)) - oldest
        table = pages + tl.load(page_starts + sequence)
        for start in range(tl.maximum(begin, hidden), tl.minimum(end, WINDOW), KEYS):
            at = start + tl.arange(0, KEYS)
            present = at < tl.minimum(end, WINDOW)
            page_at = tl.load(table + (oldest + at) // PAGE, present, 0).to(tl.int64) * page_stride
            rows = read_rows(
                codes, scales, page_at, (oldest + at) % PAGE, present, tile.dtype, ENCODING, SIZE, BLOCK, HAS_E4M3
            )
            sums = _add_rows(sums, tile, rows.to(tile.dtype), present, scale)

        if RATIO:
            PLACES: tl.constexpr = (ENTRY_PAGE + RATIO - 1) // RATIO
            table = entry_pages + tl.load(entry_starts + sequence)
            for start in range(tl.maximum(begin - WINDOW, 0), end - WINDOW, KEYS):
                at = start + tl.arange(0, KEYS)
                present = at < end - WINDOW
                if picked is None:
                    number = locate_entries(table, at, present, RATIO, ENTRY_PAGE)
                else:
                    number = tl.load(picked + row * PICKS + at, present, 0)
                within = tl.where(number < 0, ~number, number)
                page = (within // PLACES).to(tl.int64)
                page_at = page * entry_stride
                if host_codes is not None:
                    in_stage = (page - pool_pages) * CELL + distance(staged, entry_codes)
                    page_at = tl.where(page < pool_pages, page_at, in_stage)
                    page_at = tl.where(number < 0, page * entry_stride + distance(host_codes, entry_codes), page_at)
                rows = read_rows(
                    entry_codes, entry_scales, page_at, within % PLACES, present, tile.dtype, ENTRY_ENCODING, SIZE,
                    BLOCK, HAS_E4M3,
                )  # fmt: skip
                sums = _add_rows(sums, tile, rows.to(tile.dtype), present, scale)

        peak, total, weighted = sums
        weighted /= total[:, None]
        if count <= size:
            _finish(out, out_scales, weighted, row, heads, position, frequencies, rotary_scale, HEADS, SIZE, PAIRS)
        else:
            partial = partials + ((row * HEADS + heads) * parts + part) * (BLOCK + 4)
            tl.store(partial[:, None] + channels, weighted, real)
            tl.store(partial + BLOCK, peak + tl.log2(total), heads < HEADS)


@triton.jit(do_not_specialize=["parts"])
def join_parts(
    out, out_scales, partials, parts, frequencies, rotary_scale, live, positions, AT_ONCE: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, PAIRS: tl.constexpr,
    WINDOW: tl.constexpr, RATIO: tl.constexpr, PICKS: tl.constexpr, SHORTEST: tl.constexpr,
):  # fmt: skip
    """A part is a head's result, then its log-sum-exp."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    count = _count(row, live, positions, WINDOW, RATIO, PICKS)
    used = tl.cdiv(count, part_size(count, parts, SHORTEST))
    if used > 1:
        channels = tl.arange(0, BLOCK)[None, :]
        peak, total, weighted = -1e30, 0.0, tl.zeros([1, BLOCK], tl.float32)
        for first in range(0, used, AT_ONCE):
            part = first + tl.arange(0, AT_ONCE)[:, None]
            partial = partials + ((row * HEADS + head) * parts + part) * (BLOCK + 4)
            logs = tl.load(partial + BLOCK, part < used, -INF)
            results = tl.load(partial + channels, (part < used) & (channels < SIZE), 0.0)
            top = tl.maximum(peak, tl.max(logs))
            weights, decay = tl.exp2(logs - top), tl.exp2(peak - top)
            total = total * decay + tl.sum(weights)
            weighted = weighted * decay + tl.sum(weights * results, 0, keep_dims=True)
            peak = top
        heads, position = head + tl.arange(0, 1), tl.load(positions + row)
        _finish(out, out_scales, weighted / total, row, heads, position, frequencies, rotary_scale, HEADS, SIZE, PAIRS)


@triton.jit
def _count(row, live, positions, WINDOW: tl.constexpr, RATIO: tl.constexpr, PICKS: tl.constexpr):
    """Of a row's places. Padding has none."""
    is_live, count = row < tl.load(live), WINDOW
    if RATIO:
        entries = (tl.load(positions + row, is_live, 0) + 1) // RATIO
        count += tl.minimum(entries, PICKS) if PICKS else entries
    return tl.where(is_live, count, 0)


@triton.jit
def _add_rows(sums, tile, rows, present, scale):
    peak, total, weighted = sums
    logits = tl.where(present[None, :], dot(tile, tl.trans(rows), None) * scale, -INF)
    top = tl.maximum(peak, tl.max(logits, 1))
    weights, decay = tl.exp2(logits - top[:, None]), tl.exp2(peak - top)
    return top, total * decay + tl.sum(weights, 1), dot(weights.to(rows.dtype), rows, weighted * decay[:, None])


@triton.jit
def _finish(
    out, out_scales, results, row, heads, position, frequencies, rotary_scale,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    HEIGHT: tl.constexpr = results.shape[0]
    BLOCK: tl.constexpr = results.shape[1]
    results = turn_tail(results, -position, frequencies, rotary_scale, SIZE, PAIRS)
    at, real, channels = (row * HEADS + heads)[:, None], (heads < HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    if out_scales is None:
        tl.store(out + at * SIZE + channels, results, real & (channels < SIZE))
    else:
        _, codes, exponents = microscale(tl.reshape(results, [HEIGHT * BLOCK // 32, 32]), MXFP8)
        blocks = tl.arange(0, BLOCK // 32)[None, :]
        tl.store(out + at * SIZE + channels, tl.reshape(codes, [HEIGHT, BLOCK]), real & (channels < SIZE))
        exponents = tl.reshape(exponents, [HEIGHT, BLOCK // 32])
        tl.store(out_scales + at * (SIZE // 32) + blocks, exponents, real & (blocks < SIZE // 32))
