"""The Triton kernels on either side of a recurrence, and the sigmoid gate."""

import triton
import triton.language as tl

from spillgate.kernels.cuda.recurrent import find_target


@triton.jit
def gate(x, gates, gate_stride, WIDTH: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    factors = tl.sigmoid(tl.load(gates + row * gate_stride + columns // RUN, columns < WIDTH, 0.0).to(tl.float32))
    at = x + row * WIDTH + columns
    tl.store(at, tl.load(at, columns < WIDTH, 0.0).to(tl.float32) * factors, columns < WIDTH)


@triton.jit
def gated_norm(
    x, x_stride, gates, gate_stride, weight, eps, GATE_FIRST: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, GAINS: tl.constexpr, GROUP_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    groups = tl.program_id(1) * GROUP_BLOCK + tl.arange(0, GROUP_BLOCK)[:, None]
    columns, inside = groups * SIZE + channels, (groups < GROUPS) & (channels < SIZE)
    values = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    gains = tl.load(weight + groups * SIZE % GAINS + channels, inside, 0.0).to(tl.float32)
    if gates is not None:
        opened = _silu(tl.load(gates + row * gate_stride + columns, inside, 0.0).to(tl.float32))
        if GATE_FIRST:
            values *= opened
        else:
            gains *= opened
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + eps)
    tl.store(x + row * x_stride + columns, values * scale * gains, inside)


@triton.jit(do_not_specialize=["rows"])
def convolve(
    out, x, x_stride, weight, bias, pool, page_stride, sources, targets, live, sequences, row_starts, rows,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes so many `rows`. But a source may be a target too, so whichever has a run's first row takes all
    the rows that read the source, and then overwrites it.
    """
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < CHANNELS
    for own in range(tl.program_id(0) * rows, tl.minimum((tl.program_id(0) + 1) * rows, tl.load(live))):
        sequence = tl.load(sequences + own)
        first, end = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
        source = tl.load(sources + sequence)
        past = pool + source.to(tl.int64) * page_stride + columns
        taken = tl.where(own == first, tl.minimum(TAPS - 1, end - first), (own - first >= TAPS - 1).to(tl.int32))
        for row in range(own, own + taken):
            target = tl.load(targets + row)
            total = tl.zeros([BLOCK], tl.float32) if bias is None else tl.load(bias + columns, inside, 0.0)
            kept, keeps = pool + target.to(tl.int64) * page_stride + columns, (target >= 0) & (target != source)
            for tap in tl.static_range(TAPS):
                given = _input(x + columns, x_stride, past, source, row + tap, first, inside, CHANNELS, TAPS)
                total += given * tl.load(weight + tap * CHANNELS + columns, inside, 0.0)
                if tap > 0:
                    tl.store(kept + (tap - 1) * CHANNELS, given, inside & keeps)
            tl.store(out + tl.cast(row, tl.int64) * CHANNELS + columns, _silu(total), inside)
        if (own == first) & (source >= 0):
            last = find_target(targets, first, end, source, source)
            if last < end:
                for tap in tl.static_range(1, TAPS):
                    latest = _input(x + columns, x_stride, past, source, last + tap, first, inside, CHANNELS, TAPS)
                    tl.debug_barrier()
                    tl.store(past + (tap - 1) * CHANNELS, latest, inside)


@triton.jit
def _input(x, x_stride, past, source, shifted, first, inside, CHANNELS: tl.constexpr, TAPS: tl.constexpr):
    """That of row `shifted` - (TAPS - 1): the step's own, or one that the source page kept."""
    row = tl.cast(shifted - (TAPS - 1), tl.int64)
    new = tl.load(x + row * x_stride, inside & (row >= first), 0.0).to(tl.float32)
    return new + tl.load(past + (shifted - first) * CHANNELS, inside & (row < first) & (source >= 0), 0.0)


@triton.jit
def _silu(x):
    return x * tl.sigmoid(x)
