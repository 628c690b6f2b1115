"""Keys in two bits a channel, as ../reference/encodings.py defines them, and the attention that they predict."""

import triton
import triton.language as tl

from spillgate.kernels.cuda.attention import dot
from spillgate.kernels.cuda.encodings import PLAIN, mix, read_rows
from spillgate.kernels.cuda.fields import INF


@triton.jit
def store_summaries(
    words, word_stride, scales, scale_stride, centers, index_starts, index_pages,
    keys, key_scales, page_stride, page_starts, pages, live, positions, sequences,
    HEAD: tl.constexpr, PAGE: tl.constexpr, ENCODING: tl.constexpr,
):  # fmt: skip
    row, kv_head = tl.program_id(0), tl.program_id(1)
    if row < tl.load(live):
        position, sequence = tl.load(positions + row), tl.load(sequences + row)
        one, place = tl.arange(0, 1), position % PAGE
        page_at = tl.load(pages + tl.load(page_starts + sequence) + position // PAGE + one).to(tl.int64) * page_stride
        entry = kv_head * PAGE + place + one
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
    scores, context, queries, query_stride, scale, words, word_stride, scales, scale_stride,
    page_starts, pages, live, positions, sequences, first,
    GROUP: tl.constexpr, HEAD: tl.constexpr, HEIGHT: tl.constexpr, PAGE: tl.constexpr, MIXED: tl.constexpr,
    KEYS: tl.constexpr,
):  # fmt: skip
    """The logits are computed twice, first for the softmax's sum: keeping them would cost more traffic than that."""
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
        peak, total = tl.full([HEIGHT], -1e30, tl.float32), tl.zeros([HEIGHT], tl.float32)
        for start in range(0, position + 1, KEYS):
            at = start + tl.arange(0, KEYS)
            logits = _estimate(tile, at, at <= position, table, words, word_stride, scales, scale_stride, PAGE) * scale
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            total = total * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(logits - new_peak[:, None]), 1)
            peak = new_peak
        shifts = tl.where(members < GROUP, (peak + tl.log2(total))[:, None], INF)
        plane = scores + ((row - first) * tl.num_programs(1) + kv_head) * context
        for start in range(0, position + 1, KEYS):
            at = start + tl.arange(0, KEYS)
            logits = _estimate(tile, at, at <= position, table, words, word_stride, scales, scale_stride, PAGE) * scale
            tl.store(plane + at, tl.sum(tl.exp2(logits - shifts), 0), at <= position)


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
