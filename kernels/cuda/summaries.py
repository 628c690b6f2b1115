"""Keys in two bits a channel, as ../reference/encodings.py defines them, and the attention that they predict."""

import triton
import triton.language as tl

from spillgate.kernels.cuda.attention import dot
from spillgate.kernels.cuda.encodings import PLAIN, mix, read_rows
from spillgate.kernels.cuda.fields import INF
from spillgate.kernels.cuda.sparse import part_size


@triton.jit
def store_summaries(
    words, word_stride, scales, scale_stride, centers, index_starts, index_pages,
    keys, key_scales, page_stride, page_starts, pages, live, positions, sequences,
    HEAD: tl.constexpr, PAGE: tl.constexpr, ENCODING: tl.constexpr, STRIPE: tl.constexpr, STRIPES: tl.constexpr,
):  # fmt: skip
    row, kv_head = tl.program_id(0), tl.program_id(1)
    position, sequence = tl.load(positions + row), tl.load(sequences + row)
    if (row < tl.load(live)) & (position % STRIPES == STRIPE):
        one, place = tl.arange(0, 1), position % PAGE
        page_at = tl.load(pages + tl.load(page_starts + sequence) + position // PAGE + one).to(tl.int64) * page_stride
        entry = (kv_head * PAGE + place) // STRIPES + one
        key = read_rows(keys, key_scales, page_at, entry, one == 0, tl.float32, ENCODING, HEAD, HEAD, False)
        key = key.to(tl.float32)
        if ENCODING == PLAIN:
            if centers is not None:
                key -= tl.load(centers + kv_head * HEAD + tl.arange(0, HEAD))[None, :]
            key = mix(tl.reshape(key, [1, 2, HEAD // 2]), HEAD)
        runs = tl.reshape(key, [HEAD // 16, 16])
        squares = tl.sum(runs * runs) + 1e-20
        step = tl.sqrt(squares / HEAD)
        codes = (runs >= -step).to(tl.int32) + (runs >= 0).to(tl.int32) + (runs >= step).to(tl.int32)
        page = tl.load(index_pages + tl.load(index_starts + sequence) + position // PAGE).to(tl.int64)
        at = (kv_head * (HEAD // 16) + tl.arange(0, HEAD // 16)) * PAGE + place
        tl.store(words + page * word_stride + at, tl.sum(codes << 2 * tl.arange(0, 16)[None, :], 1))
        agreement = tl.sum(runs * (codes.to(tl.float32) - 1.5)) + 1e-10
        tl.store(scales + page * scale_stride + kv_head * PAGE + place, squares / agreement)


@triton.jit(do_not_specialize=["first", "context"])
def score_summaries(
    scores, sums, context, queries, query_stride, scale, words, word_stride, scales, scale_stride,
    page_starts, pages, live, positions, sequences, first,
    GROUP: tl.constexpr, HEAD: tl.constexpr, HEIGHT: tl.constexpr, PAGE: tl.constexpr, MIXED: tl.constexpr,
    KEYS: tl.constexpr, PARTS: tl.constexpr, SUMMING: tl.constexpr,
):  # fmt: skip
    """Launched twice over the parts of each context, first for the softmax's sums: to keep the logits costs more."""
    row, kv_head = first + tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row < tl.load(live):
        position, table = tl.load(positions + row), pages + tl.load(page_starts + tl.load(sequences + row))
        members = tl.arange(0, HEIGHT)[:, None]
        starts = queries + row * query_stride + (kv_head * GROUP + members) * HEAD
        tile = tl.load(starts + tl.arange(0, HEAD)[None, :], members < GROUP, 0.0)
        if not MIXED:
            mixed = mix(tl.reshape(tile.to(tl.float32), [HEIGHT, 2, HEAD // 2]), HEAD)
            tile = tl.reshape(mixed, [HEIGHT, HEAD]).to(tile.dtype)
        words += kv_head * (HEAD // 16) * PAGE
        scales += kv_head * PAGE
        plane, part, parts = (row - first) * tl.num_programs(1) + kv_head, tl.program_id(2), tl.num_programs(2)
        size = part_size(position + 1, parts, KEYS)
        own_sums = sums + plane * parts * HEIGHT + members
        if SUMMING:
            peak, total = tl.full([HEIGHT, 1], -1e30, tl.float32), tl.zeros([HEIGHT, 1], tl.float32)
        else:
            logs = tl.load(own_sums + tl.arange(0, PARTS)[None, :] * HEIGHT, tl.arange(0, PARTS)[None, :] < parts, -INF)
            peak = tl.max(logs, 1, keep_dims=True)
            shifts = tl.where(members < GROUP, peak + tl.log2(tl.sum(tl.exp2(logs - peak), 1, keep_dims=True)), INF)
        for start in range(part * size, tl.minimum((part + 1) * size, position + 1), KEYS):
            at = start + tl.arange(0, KEYS)
            logits = _estimate(tile, at, at <= position, table, words, word_stride, scales, scale_stride, PAGE) * scale
            if SUMMING:
                new_peak = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
                total = total * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(logits - new_peak), 1, keep_dims=True)
                peak = new_peak
            else:
                tl.store(scores + plane * context + at, tl.sum(tl.exp2(logits - shifts), 0), at <= position)
        if SUMMING:
            tl.store(own_sums + part * HEIGHT, peak + tl.log2(total))


@triton.jit
def _estimate(tile, at, present, table, words, word_stride, scales, scale_stride, PAGE: tl.constexpr):
    HEAD: tl.constexpr = tile.shape[1]
    page = tl.load(table + at // PAGE, present, 0).to(tl.int64)
    firsts = words + page * word_stride + at % PAGE
    packed = tl.load(firsts[:, None] + tl.arange(0, HEAD // 16)[None, :] * PAGE, present[:, None], 0)
    codes = tl.reshape(packed[:, :, None] >> 2 * tl.arange(0, 16)[None, None, :] & 3, [at.shape[0], HEAD])
    products = dot(tile, tl.trans((codes.to(tl.float32) - 1.5).to(tile.dtype)), None)
    factors = tl.load(scales + page * scale_stride + at % PAGE, present, 0.0).to(tl.float32)
    return tl.where(present[None, :], products * factors[None, :], -INF)
