"""Triton kernels that treat each row alone. The grid's first axis is the row, so no row count is compiled in."""

import triton
import triton.language as tl

from spillgate.kernels.cuda.encodings import PLAIN, mix, write_row
from spillgate.kernels.cuda.fields import INF, NO_TOKEN, TOKENS


@triton.jit
def embed(out, table, slot_table, slot_stride, live, slots, positions, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        slot = slot_table + tl.load(slots + row).to(tl.int64) * slot_stride
        token = tl.load(slot + TOKENS + tl.load(positions + row))
        _copy_block(out + row * WIDTH, table + token.to(tl.int64) * WIDTH, WIDTH, BLOCK)


@triton.jit
def gather(out, out_stride, x, x_stride, index, live, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        _copy_block(out + row * out_stride, x + tl.load(index + row).to(tl.int64) * x_stride, WIDTH, BLOCK)


@triton.jit
def _copy_block(target, source, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + columns, tl.load(source + columns, columns < WIDTH), columns < WIDTH)


@triton.jit(do_not_specialize=["tokens", "slots", "positions"])
def put_tokens(slot_table, slot_stride, tokens, live, slots, positions):
    row = tl.program_id(0)
    token = tl.load(tokens + row)
    if (row < tl.load(live)) & (token != NO_TOKEN):
        slot = slot_table + tl.load(slots + row).to(tl.int64) * slot_stride
        tl.store(slot + TOKENS + tl.load(positions + row), token)


@triton.jit
def spread(out, x, extra, columns, live, WIDTH: tl.constexpr, SOURCE_WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        targets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        sources, present = targets, targets < WIDTH
        if columns is not None:
            sources = tl.load(columns + targets, present, -1)
            present = sources >= 0
        total = tl.load(x + row * SOURCE_WIDTH + sources, present, 0.0).to(tl.float32)
        if extra is not None:
            total += tl.load(extra + row * SOURCE_WIDTH + sources, present, 0.0).to(tl.float32)
        tl.store(out + row * WIDTH + targets, tl.where(present, total, -INF), targets < WIDTH)


@triton.jit
def apply_token_mask(logits, masks, mask_stride, masked, live, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    if (row < tl.load(live)) & (tl.load(masked + row) != 0):
        # Few programs a row, as most rows have no mask and each program of theirs is launched for nothing.
        for start in range(tl.program_id(1) * BLOCK, WIDTH, tl.num_programs(1) * BLOCK):
            ids = start + tl.arange(0, BLOCK)
            words = tl.load(masks + row * mask_stride + ids // 32, ids < WIDTH, -1)
            tl.store(logits + row * WIDTH + ids, tl.full([BLOCK], -INF, tl.float32), (words >> ids % 32) & 1 == 0)


# The next four also compute padding rows. That is harmless, and waiting for the live count would delay every real row.
@triton.jit
def add_rms_norm(
    out, residual, update, SCALE: tl.constexpr, stream_scale, weight, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    stream = tl.load(residual + at, inside, 0.0)
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    if update is not None:
        change = tl.load(update + at, inside, 0.0).to(tl.float32) * SCALE
        stream = (stream.to(tl.float32) + change).to(stream.dtype)
        if stream_scale is not None:
            stream = (stream.to(tl.float32) * tl.load(stream_scale)).to(stream.dtype)
    x = stream.to(tl.float32)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain, inside)
    if update is not None:
        tl.store(residual + at, stream, inside)


@triton.jit
def gated_silu(
    out,
    gate_up,
    slope,
    cubic,
    ceiling,
    up_limit,
    up_offset,
    USUAL: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + 2 * row * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, inside).to(tl.float32)
    if USUAL:
        gate /= 1 + tl.exp(-gate)
    else:
        gate /= 1 + tl.exp(-gate * (slope + cubic * gate * gate))
        gate = tl.where(gate > ceiling, ceiling, gate)  # unlike `minimum`, this lets a NaN pass
        up = tl.where(up > up_limit, up_limit, tl.where(up < -up_limit, -up_limit, up)) + up_offset
    tl.store(out + row * WIDTH + columns, gate * up, inside)


@triton.jit
def squared_relu(x, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(at, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(at, tl.where(values < 0, 0.0, values * values), columns < WIDTH)


@triton.jit
def soft_cap(x, cap, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(at, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(at, (2 * tl.sigmoid(values * (2 / cap)) - 1) * cap, columns < WIDTH)


@triton.jit
def _angles(position, frequencies, axes, shifts, shift_stride, row, pairs, inside):
    place = position + 0 * pairs
    if shifts is not None:
        place += tl.load(shifts + tl.load(axes + pairs, inside, 0) * shift_stride + row)
    return place.to(tl.float32) * tl.load(frequencies + pairs, inside, 0.0)


@triton.jit
def rope_and_cache(
    qkv, qkv_stride, new_values, value_stride, q_gain, q_eps, k_gain, k_eps,
    frequencies, long_frequencies, is_long, axes, shifts, shift_stride, rotary_scale, ramp, ramp_span,
    keys, values, key_scales, value_scales, key_centers, page_stride, page_starts, pages, stored_from,
    live, positions, sequences,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD: tl.constexpr, PAIRS: tl.constexpr, PAGE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr, KEY_ENCODING: tl.constexpr, VALUE_ENCODING: tl.constexpr,
    VALUE: tl.constexpr, VALUE_BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr,
    STRIPE: tl.constexpr, STRIPES: tl.constexpr,
):  # fmt: skip
    """One warp takes one token's KV head and the query heads that share it. A head is held as [2 halves, channels].

    Without `new_values` there are only queries.
    """
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position, sequence = tl.load(positions + row), tl.load(sequences + row)
    if row < tl.load(live):
        page = tl.load(pages + tl.load(page_starts + sequence) + position // (PAGE * STRIPES))
        pairs = tl.arange(0, HALF_BLOCK)[None, None, :]
        channels = tl.arange(0, 2)[None, :, None] * (HEAD // 2) + pairs
        inside = pairs < HEAD // 2
        members = tl.arange(0, GROUP_BLOCK)[:, None, None]
        token = qkv + row * qkv_stride + channels
        query_at = token + (kv_head * GROUP + members) * HEAD
        queries = tl.load(query_at, inside & (members < GROUP), 0.0)
        key = tl.zeros(channels.shape, tl.float32)
        if new_values is not None:
            key = tl.load(token + (GROUP * KV_HEADS + kv_head) * HEAD, inside, 0.0)
            places = tl.arange(0, VALUE_BLOCK)[None, None, :]
            value_at = new_values + row * value_stride + kv_head * VALUE + tl.arange(0, 2)[None, :, None] * (VALUE // 2)
            value = tl.load(value_at + places, places < VALUE // 2, 0.0)
        if is_long is not None:
            frequencies = tl.where(tl.load(is_long + sequence) != 0, long_frequencies, frequencies)

        queries = _normalize(queries, q_gain, q_eps, channels, inside, HEAD)
        key = _normalize(key, k_gain, k_eps, channels, inside, HEAD)
        if 2 * PAIRS == HEAD and not INTERLEAVED:
            angles = _angles(position, frequencies, axes, shifts, shift_stride, row, pairs, inside)
            cos, sin = tl.cos(angles) * rotary_scale, tl.sin(angles) * rotary_scale
            queries, key = _rotate(queries, cos, sin), _rotate(key, cos, sin)
        elif PAIRS > 0:
            turned = inside & (channels < 2 * PAIRS)
            if INTERLEAVED:
                pair, leads, twins = channels // 2, channels % 2 == 0, channels ^ 1
            else:
                pair, leads, twins = channels % PAIRS, channels < PAIRS, (channels + PAIRS) % (2 * PAIRS)
            angles = _angles(position, frequencies, axes, shifts, shift_stride, row, pair, turned)
            cos = tl.where(turned, tl.cos(angles) * rotary_scale, 1.0)
            sin = tl.sin(angles) * tl.where(leads, -rotary_scale, rotary_scale)
            twins = tl.where(turned, twins, 0)
            queries = queries * cos + _take_channels(queries, twins, HEAD) * sin
            key = key * cos + _take_channels(key, twins, HEAD) * sin
        if ramp is not None:
            queries *= 1 + ramp * tl.log(1 + ((position + 1) // ramp_span).to(tl.float32))
        if key_centers is not None:
            key -= tl.load(key_centers + kv_head * HEAD + channels, inside, 0.0)
        if KEY_ENCODING != PLAIN:
            queries, key = mix(queries, HEAD), mix(key, HEAD)
        tl.store(query_at, queries, inside & (members < GROUP))
        page_at, entry = page.to(tl.int64) * page_stride, kv_head * PAGE + position // STRIPES % PAGE
        if new_values is not None:
            is_new = position >= (0 if stored_from is None else tl.load(stored_from + sequence))
            if is_new & (position % STRIPES == STRIPE):
                write_row(keys, key_scales, page_at, entry, key, KEY_ENCODING, HEAD)
                write_row(values, value_scales, page_at, entry, value, VALUE_ENCODING, VALUE)


@triton.jit
def _take_channels(heads, channels, HEAD: tl.constexpr):
    places = tl.where(channels < HEAD // 2, channels, channels - HEAD // 2 + heads.shape[2])
    places = tl.reshape(tl.broadcast_to(places, heads.shape), heads.shape[0], 2 * heads.shape[2])
    return tl.reshape(tl.gather(tl.reshape(heads, places.shape), places, 1), heads.shape)


@triton.jit
def _normalize(heads, gain, eps, channels, inside, HEAD: tl.constexpr):
    heads = heads.to(tl.float32)
    if gain is not None:
        squares = tl.sum(tl.sum(heads * heads, 2, keep_dims=True), 1, keep_dims=True)
        heads *= tl.rsqrt(squares / HEAD + eps) * tl.load(gain + channels, inside, 0.0).to(tl.float32)
    return heads


@triton.jit
def _rotate(heads, cos, sin):
    first, second = tl.split(tl.permute(heads, 0, 2, 1))
    twins = tl.permute(tl.join(-second, first), 0, 2, 1)
    return heads * cos + twins * sin
