"""The recurrence of Mamba-2 and of a gated delta net, in Triton.

A program keeps a strip of one head's state in registers for a whole run. `_step` takes short runs a row at a time.
`_scan` takes long ones a chunk at a time on tensor cores, after `_relate` has worked out, for all chunks at once, what
does not depend on the state. Each finds its own runs in the batch's tensors, so one recording serves any batch.

Within a chunk that starts from state S, let d[i] be the decay up to and including row i, and d[i, j] = d[i] / d[j]:

    outputs = d * (queries @ S) + reads @ changes,  reads[i, j] = d[i, j] * query[i] . key[j] for j <= i
    changes = writes @ (values - d * (keys @ S)),   writes = inverse(1 + overlaps) * strengths, for a delta net
                                                    overlaps[i, j] = strength[i] * d[i, j] * key[i] . key[j] for j < i

Mamba's changes are its values, and its step goes into its key's scale.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillgate.kernels.cuda.attention import dot
from spillgate.kernels.types import Batch, PagedState, Recurrence, Recurrent, Signals

_LEVELS = tl.constexpr(6)
_CHUNK = tl.constexpr(64)  # rows: 2 ** _LEVELS
_STRIP = tl.constexpr(32)  # of a value's channels
_LONGEST_STEPPED = tl.constexpr(16)  # rows of a run, in a step that scans the others
_FEW_ROWS = 32  # a step this small scans nothing, and saves two launches
_SCANNERS = 8  # programs for each strip, which share out the long runs; few runs are long


def scratch_bytes(rows: int, sizes: Recurrent) -> int:
    """For each row and head: four float32, then its 16-bit row of `reads`, and of `writes`."""
    return 0 if rows <= _FEW_ROWS else rows * sizes.heads * (16 + 2 * _CHUNK.value * (1 + sizes.delta))


def recur(
    out: Tensor, signals: Signals, recurrence: Recurrence, paged: PagedState, batch: Batch, scratch: Tensor
) -> None:
    (rows, heads, value_size), (_, key_heads, key_size) = out.shape, signals.keys.shape
    queries, keys, values, steps, strengths = (
        (each, 0 if each is None else each.stride(0)) for each in vars(signals).values()
    )
    gates = *steps, *strengths, recurrence.rates, recurrence.step_bias
    states = paged.state, paged.state.stride(0), paged.sources, paged.targets
    runs, capacity = (batch.rows.live, batch.sequences, batch.row_starts), len(batch.row_starts) - 1
    keyed = heads, heads // key_heads, key_size, max(16, triton.next_power_of_2(key_size))
    strips = heads * triton.cdiv(value_size, _STRIP.value)
    # Tensor cores would round float32, and a chunk of longer keys would not fit in shared memory.
    scans = rows > _FEW_ROWS and out.itemsize == 2 and key_size <= 128
    _step[strips, min(rows, capacity)](
        out, *queries, *keys, *values, *gates, recurrence.skips, *states, *runs, *keyed, value_size, scans
    )
    if not scans:
        return
    scalars, relations = scratch.tensor_split([16 * rows * heads])
    related = scalars.view(torch.float32), relations.view(out.dtype)
    _relate[triton.cdiv(rows, _CHUNK.value), heads](*related, *queries, *keys, *gates, *runs, *keyed, num_stages=1)
    _scan[strips, _SCANNERS](
        out, *related, *queries, *keys, *values, recurrence.skips, *states, *runs, *keyed, value_size,
        signals.strengths is not None, max(256, triton.next_power_of_2(capacity)),
        num_stages=2, maxnreg=255,
    )  # fmt: skip


@triton.jit
def _step(
    out, queries, query_stride, keys, key_stride, values, value_stride,
    steps, step_stride, strengths, strength_stride, rates, step_bias, skips,
    states, page_stride, sources, targets, live, sequences, row_starts,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE: tl.constexpr,
    SCANS: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(1)
    first, end = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    if (sequence > tl.load(sequences + tl.load(live) - 1)) | ((end - first > _LONGEST_STEPPED) & SCANS):
        return
    head, channels, columns, within, inside = _strip(KEY, KEY_BLOCK, VALUE)
    source = tl.load(sources + sequence)
    state = tl.load(states + source.to(tl.int64) * page_stride + within, inside & (source >= 0), 0.0)
    rate, bias = tl.load(rates + head), tl.load(step_bias + head)
    keyed, valued = head // GROUP * KEY + channels, head * VALUE + columns
    for row in range(first.to(tl.int64), end):
        query = tl.load(queries + row * query_stride + keyed, channels < KEY, 0.0).to(tl.float32)
        key = tl.load(keys + row * key_stride + keyed, channels < KEY, 0.0).to(tl.float32)
        value = tl.load(values + row * value_stride + valued, columns < VALUE, 0.0).to(tl.float32)
        step = _softplus(tl.load(steps + row * step_stride + head).to(tl.float32) + bias)
        target = tl.load(targets + row)
        state *= tl.exp(step * rate)
        if strengths is None:
            change = value * step
        else:
            strength = tl.sigmoid(tl.load(strengths + row * strength_stride + head).to(tl.float32))
            query *= _inverse_length(query, 0) * KEY**-0.5
            key *= _inverse_length(key, 0)
            change = (value - tl.sum(state * key[:, None], 0)) * strength
        state += key[:, None] * change[None, :]
        result = tl.sum(state * query[:, None], 0)
        if skips is not None:
            result += value * tl.load(skips + head)
        tl.store(out + row * (HEADS * VALUE) + valued, result, columns < VALUE)
        tl.store(states + target.to(tl.int64) * page_stride + within, state, inside & (target >= 0))


@triton.jit
def _relate(
    scalars, relations, queries, query_stride, keys, key_stride,
    steps, step_stride, strengths, strength_stride, rates, step_bias, live, sequences, row_starts,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, KEY_BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes the chunks that begin in its stretch of the buffer. A run's chunks count from its first row."""
    head, lanes, channels = tl.program_id(1), tl.arange(0, _CHUNK), tl.arange(0, KEY_BLOCK)[None, :]
    stretch = tl.program_id(0) * _CHUNK + lanes
    real = stretch < tl.load(live)
    owners = tl.load(sequences + stretch, real, 0)
    firsts, ends = tl.load(row_starts + owners), tl.load(row_starts + owners + 1)
    begins = (real & (ends - firsts > _LONGEST_STEPPED) & ((stretch - firsts) % _CHUNK == 0)).to(tl.int32)
    order = tl.cumsum(begins) * begins
    for number in range(1, tl.sum(begins) + 1):
        rows = (tl.sum(tl.where(order == number, stretch, 0)) + lanes).to(tl.int64)
        present = rows < tl.sum(tl.where(order == number, ends, 0))
        keyed, inside = head // GROUP * KEY + channels, present[:, None] & (channels < KEY)
        query = tl.load(queries + rows[:, None] * query_stride + keyed, inside, 0.0)
        key = tl.load(keys + rows[:, None] * key_stride + keyed, inside, 0.0)
        step = tl.load(steps + rows * step_stride + head, present, 0.0).to(tl.float32)
        step = _softplus(step + tl.load(step_bias + head))
        log_decay = tl.cumsum(step * tl.load(rates + head))
        query_scale, key_scale = tl.full([_CHUNK], 1.0, tl.float32), step
        if strengths is not None:
            query_scale, key_scale = _inverse_length(query, 1) * KEY**-0.5, _inverse_length(key, 1)
        entry = rows * HEADS + head
        tl.store(scalars + 4 * entry, log_decay, present)
        tl.store(scalars + 4 * entry + 1, query_scale, present)
        tl.store(scalars + 4 * entry + 2, key_scale, present)

        later, earlier = lanes[:, None], lanes[None, :]
        reach = tl.exp(tl.minimum(log_decay[:, None] - log_decay[None, :], 0.0)) * key_scale[None, :]
        reads = tl.where(earlier <= later, dot(query, tl.trans(key), None) * reach * query_scale[:, None], 0.0)
        own = relations + entry[:, None] * (_CHUNK if strengths is None else 2 * _CHUNK) + earlier
        tl.store(own, reads, present[:, None])
        if strengths is not None:
            strength = tl.sigmoid(tl.load(strengths + rows * strength_stride + head, present, 0.0).to(tl.float32))
            overlaps = dot(key, tl.trans(key), None) * reach * (strength * key_scale)[:, None]
            writes = _invert(tl.where(earlier < later, overlaps, 0.0), later, earlier) * strength[None, :]
            tl.store(own + _CHUNK, writes, present[:, None])


@triton.jit
def _invert(lower, rows, columns):
    """The inverse of 1 + a strictly lower triangle. Each level joins the inverses of pairs of diagonal blocks."""
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, -lower, 0.0))
    for level in range(1, _LEVELS):
        between = tl.where((rows ^ columns) >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, between, input_precision="tf32"), inverse, input_precision="tf32")
    return inverse


@triton.jit
def _scan(
    out, scalars, relations, queries, query_stride, keys, key_stride, values, value_stride, skips,
    states, page_stride, sources, targets, live, sequences, row_starts,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE: tl.constexpr,
    DELTA: tl.constexpr, SEQUENCES: tl.constexpr,
):  # fmt: skip
    """A run goes in legs that each end at a target. Any rows of a chunk, on their own, are a chunk too."""
    each = tl.arange(0, SEQUENCES)
    running = each <= tl.load(sequences + tl.load(live) - 1)
    lengths = tl.load(row_starts + each + 1, running, 0) - tl.load(row_starts + each, running, 0)
    long_runs = tl.cumsum((lengths > _LONGEST_STEPPED).to(tl.int32))
    head, channels, columns, within, inside = _strip(KEY, KEY_BLOCK, VALUE)
    lanes, channels, columns = tl.arange(0, _CHUNK), channels[None, :], columns[None, :]
    keyed, valued = head // GROUP * KEY + channels, head * VALUE + columns
    for number in range(tl.program_id(1), tl.max(long_runs), tl.num_programs(1)):
        sequence = tl.sum((long_runs <= number).to(tl.int32))
        first, end = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
        source = tl.load(sources + sequence)
        state = tl.load(states + source.to(tl.int64) * page_stride + within, inside & (source >= 0), 0.0)
        start = first
        while start < end:
            last = tl.minimum(find_target(targets, start, end, 0, 2**30), end - 1)
            for chunk in range(start - (start - first) % _CHUNK, last + 1, _CHUNK):
                rows = (chunk + lanes).to(tl.int64)[:, None]
                present, entry = (rows >= start) & (rows <= last), rows * HEADS + head
                query = tl.load(queries + rows * query_stride + keyed, present & (channels < KEY), 0.0)
                key = tl.load(keys + rows * key_stride + keyed, present & (channels < KEY), 0.0)
                value = tl.load(values + rows * value_stride + valued, present & (columns < VALUE), 0.0)
                own = relations + entry * (2 * _CHUNK if DELTA else _CHUNK) + lanes[None, :]
                before = tl.load(scalars + 4 * ((start - 1) * HEADS + head), start > chunk, 0.0)
                after = tl.load(scalars + 4 * (tl.minimum(last, chunk + _CHUNK - 1) * HEADS + head))
                log_decay = tl.where(present, tl.load(scalars + 4 * entry, present, 0.0), before)
                query_scale = tl.load(scalars + 4 * entry + 1, present, 0.0)
                key_scale = tl.load(scalars + 4 * entry + 2, present, 0.0)

                decay, rounded, changes = tl.exp(log_decay - before), state.to(key.dtype), value.to(tl.float32)
                if DELTA:
                    misses = changes - dot(key, rounded, None) * (decay * key_scale)
                    changes = dot(tl.load(own + _CHUNK, present, 0.0), misses.to(key.dtype), None)
                result = dot(query, rounded, None) * (decay * query_scale)
                result = dot(tl.load(own, present, 0.0), changes.to(key.dtype), result)
                if skips is not None:
                    result += value.to(tl.float32) * tl.load(skips + head)
                tl.store(out + entry * VALUE + columns, result, present & (columns < VALUE))
                lasting = changes * (tl.exp(after - log_decay) * key_scale)
                state = dot(tl.trans(key), lasting.to(key.dtype), state * tl.exp(after - before))
            target = tl.load(targets + last)
            tl.store(states + target.to(tl.int64) * page_stride + within, state, inside & (target >= 0))
            start = last + 1


@triton.jit
def find_target(targets, start, end, least, greatest):
    """The first row from `start` whose target is within the bounds, or else `end`."""
    found = end
    while start < found:
        rows = start + tl.arange(0, 512)
        pages = tl.load(targets + rows, rows < end, -1)
        found = tl.min(tl.where((pages >= least) & (pages <= greatest), rows, end))
        start += 512
    return found


@triton.jit
def _strip(KEY: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE: tl.constexpr):
    """This program's head, its channels of a key and of a value, their places in a page, and which of those exist."""
    STRIPS: tl.constexpr = (VALUE + _STRIP - 1) // _STRIP
    head, channels = tl.program_id(0) // STRIPS, tl.arange(0, KEY_BLOCK)
    columns = tl.program_id(0) % STRIPS * _STRIP + tl.arange(0, _STRIP)
    within = (head * KEY + channels)[:, None] * VALUE + columns[None, :]
    return head, channels, columns, within, (channels < KEY)[:, None] & (columns < VALUE)[None, :]


@triton.jit
def _inverse_length(x, AXIS: tl.constexpr):
    return tl.rsqrt(tl.sum(x.to(tl.float32) * x.to(tl.float32), AXIS) + 1e-6)


@triton.jit
def _softplus(x):
    """A fast logarithm is poor near 1, where the steps of the heads that remember longest are. They get a series."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.04, series, tl.log(1 + small))
