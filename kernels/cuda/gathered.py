"""Attention for one token at a time, over rows that may lie anywhere: a selection's, or a latent cache's.

One launch rotates a latent query, gathers the rows from their tiers, decodes them and attends. When there are
few tokens, each one's rows are cut into parts, which `merge_parts` joins.
"""

import triton
import triton.language as tl

from spillgate.kernels.cuda.attention import dot, held, log_sum
from spillgate.kernels.cuda.encodings import read_rows
from spillgate.kernels.cuda.fields import INF
from spillgate.kernels.cuda.mla import load_turned
from spillgate.kernels.cuda.sparse import distance, part_size


@triton.jit(do_not_specialize=["pool_pages"])
def attend_gathered(
    out, sums, partials, queries, query_stride, head_stride, frequencies, rotary_scale, scale, rows, counts,
    keys, values, key_scales, value_scales, page_stride, pool_pages, host_keys, window,
    page_starts, pages, live, positions, sequences,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEIGHT: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, PICKS: tl.constexpr, PAGE: tl.constexpr, CELL: tl.constexpr,
    KEYS: tl.constexpr, SHORTEST: tl.constexpr, INTERLEAVED: tl.constexpr,
    KEY_ENCODING: tl.constexpr, VALUE_ENCODING: tl.constexpr, HAS_E4M3: tl.constexpr,
    STRIPE: tl.constexpr, STRIPES: tl.constexpr,
):  # fmt: skip
    """With `frequencies` the cache is latent: `out` holds the queries for its values, which count as keys too."""
    TILES: tl.constexpr = (GROUP + HEIGHT - 1) // HEIGHT
    row, job = tl.program_id(0).to(tl.int64) // (HEADS // GROUP * TILES), tl.program_id(0) % (HEADS // GROUP * TILES)
    part, parts = tl.program_id(1), tl.num_programs(1)
    count = _count(row, live, positions, counts, PICKS, STRIPE, STRIPES)
    size = part_size(count, parts, SHORTEST)
    if part * size < (count if sums is None else tl.maximum(count, (row < tl.load(live)).to(tl.int32))):
        kv_head, members = job // TILES, job % TILES * HEIGHT + tl.arange(0, HEIGHT)
        head, position = kv_head * GROUP + members, tl.load(positions + row)
        starts, channels = queries + row * query_stride + head * head_stride, tl.arange(0, VALUE_BLOCK)[None, :]
        results = out + ((row * HEADS + head) * VALUE)[:, None] + channels
        real = (members < GROUP)[:, None] & (channels < VALUE)
        if frequencies is None:
            tile = tl.load(starts[:, None] + channels, real, 0.0)
        else:
            tile = load_turned(
                starts, members < GROUP, position, frequencies, rotary_scale, KEY, KEY_BLOCK, KEY // 2, INTERLEAVED
            )
            absorbed = tl.load(results, real, 0.0)
        table = pages + tl.load(page_starts + tl.load(sequences + row))

        peak, total = tl.full([HEIGHT], -1e30, tl.float32), tl.zeros([HEIGHT], tl.float32)
        weighted = tl.zeros([HEIGHT, VALUE_BLOCK], tl.float32)
        for start in range(part * size, tl.minimum((part + 1) * size, count), KEYS):
            at = start + tl.arange(0, KEYS)
            present = at < count
            if rows is None:
                number = tl.load(table + at // PAGE, present, 0) * PAGE + at % PAGE
            else:
                number = tl.load(rows + row * PICKS + at, present, 0)
            within = tl.where(number < 0, ~number, number)
            page = (within // PAGE).to(tl.int64)
            page_at, entry = page * page_stride, kv_head * PAGE + within % PAGE
            if host_keys is not None:
                page_at = tl.where(page < pool_pages, page_at, (page - pool_pages) * CELL + distance(window, keys))
                page_at = tl.where(number < 0, page * page_stride + distance(host_keys, keys), page_at)
            key = read_rows(
                keys, key_scales, page_at, entry, present, tile.dtype, KEY_ENCODING, KEY, KEY_BLOCK, HAS_E4M3
            )
            value = read_rows(
                values, value_scales, page_at, entry, present, tile.dtype, VALUE_ENCODING, VALUE, VALUE_BLOCK, HAS_E4M3
            )
            scores = dot(tile, tl.trans(key), None)
            if frequencies is not None:
                scores = dot(absorbed, tl.trans(value), scores)
            scores = tl.where(present[None, :], scores * scale, -INF)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights, 1)
            weighted = dot(weights.to(value.dtype), value, weighted * decay[:, None])
            peak = new_peak
        weighted /= tl.maximum(total, 1e-30)[:, None]
        if count <= size:
            tl.store(results, weighted, real)
            if sums is not None:
                tl.store(sums + row * HEADS + head, log_sum(peak, total), members < GROUP)
        else:
            partial = partials + ((row * HEADS + head) * parts + part) * (VALUE_BLOCK + 4)
            tl.store(partial[:, None] + channels, weighted, real)
            tl.store(partial + VALUE_BLOCK, peak + tl.log2(total), members < GROUP)


@triton.jit(do_not_specialize=["parts"])
def merge_parts(
    out, sums, partials, parts, live, positions, counts,
    VALUE: tl.constexpr, VALUE_BLOCK: tl.constexpr, PICKS: tl.constexpr, SHORTEST: tl.constexpr, PARTS: tl.constexpr,
    STRIPE: tl.constexpr, STRIPES: tl.constexpr,
):  # fmt: skip
    """A part is a head's result, then its log-sum-exp."""
    row = tl.program_id(0).to(tl.int64)
    head, count = (
        row * tl.num_programs(1) + tl.program_id(1),
        _count(row, live, positions, counts, PICKS, STRIPE, STRIPES),
    )
    used = tl.cdiv(count, part_size(count, parts, SHORTEST))
    if used > 1:
        channels = tl.arange(0, VALUE_BLOCK)
        peak, total, weighted = -1e30, 0.0, tl.zeros([VALUE_BLOCK], tl.float32)
        for first in range(0, used, PARTS):
            part = first + tl.arange(0, PARTS)
            partial = partials + (head * parts + part) * (VALUE_BLOCK + 4)
            logs = tl.load(partial + VALUE_BLOCK, part < used, -INF)
            results = tl.load(partial[:, None] + channels[None, :], (part < used)[:, None] & (channels < VALUE), 0.0)
            new_peak = tl.maximum(peak, tl.max(logs))
            weights, decay = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights)
            weighted = weighted * decay + tl.sum(weights[:, None] * results, 0)
            peak = new_peak
        tl.store(out + head * VALUE + channels, weighted / total, channels < VALUE)
        if sums is not None:
            tl.store(sums + head, log_sum(peak, total))


@triton.jit
def _count(row, live, positions, counts, PICKS: tl.constexpr, STRIPE: tl.constexpr, STRIPES: tl.constexpr):
    """Of the rows that a token attends to. Padding has none."""
    if counts is None:
        count = held(tl.load(positions + row, row < tl.load(live), -1) + 1, STRIPE, STRIPES)
    else:
        count = tl.load(counts + row, row < tl.load(live), 0)
    return tl.minimum(count, PICKS) if PICKS else count
