"""A residual in several streams, in Triton, with the back end's launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from spillgate.kernels.cuda.fields import INF, TOKENS
from spillgate.kernels.interface import Kernels
from spillgate.kernels.streams import MOST_STREAMS, Mixer
from spillgate.kernels.types import Norm, Rows

_PARTS = 32  # of a mixer's product, which has too few outputs to keep a GPU busy otherwise
_ROWS, _DEPTH, _COLUMNS = 16, 64, 512


class TritonStreams(Kernels):
    def mixing_scratch(self, rows: int) -> int:
        return 4 * rows * _PARTS * (MOST_STREAMS + 1) ** 2

    def weigh_streams(self, mixes: Tensor, streams: Tensor, mixer: Mixer, live: Tensor, scratch: Tensor) -> None:
        (rows, count, _), (outputs, size), partials = streams.shape, mixer.weight.shape, scratch.view(torch.float32)
        parts = min(_PARTS, next_power_of_2(cdiv(size, _DEPTH)))
        project_streams[cdiv(rows, _ROWS), parts](
            partials, streams, streams.stride(0), mixer.weight, live, rows,
            outputs, size, _ROWS, max(16, next_power_of_2(outputs)), _DEPTH,
        )  # fmt: skip
        make_mixes[(rows,)](
            mixes, mixes.stride(0), partials, mixer.bias, mixer.scales, float(mixer.norm_eps), float(mixer.eps), live,
            outputs, size, count, next_power_of_2(count), parts, mixer.rounds,
            num_warps=1,
        )  # fmt: skip

    def collapse_streams(self, out: Tensor, streams: Tensor, mixes: Tensor, norm: Norm | None, live: Tensor) -> None:
        collapse_streams[(len(out),)](
            out, out.stride(0), streams, streams.stride(0), mixes, mixes.stride(0),
            norm and norm.weight, float(norm.eps if norm else 0), live, **_whole_rows(streams),
        )  # fmt: skip

    def update_streams(self, streams: Tensor, update: Tensor, mixes: Tensor, live: Tensor) -> None:
        rows, count, width = streams.shape
        update_streams[rows, cdiv(width, _COLUMNS)](
            streams, streams.stride(0), update, update.stride(0), mixes, mixes.stride(0), live,
            count, next_power_of_2(count), width, _COLUMNS,
        )  # fmt: skip

    def look_up_tokens(self, out: Tensor, table: Tensor, slot_table: Tensor, rows: Rows) -> None:
        look_up_tokens[(len(out),)](
            out, table, slot_table, slot_table.stride(0), rows.live, rows.slots, rows.positions,
            out.shape[1], next_power_of_2(out.shape[1]),
            num_warps=1,
        )  # fmt: skip

    def add_engram(self, streams: Tensor, projected: Tensor, weight: Tensor, eps: float, live: Tensor) -> None:
        add_engram[streams.shape[:2]](
            streams, streams.stride(0), projected, projected.stride(0), weight, float(eps), live, **_whole_rows(streams)
        )


def _whole_rows(streams: Tensor) -> dict[str, int]:
    _, count, width = streams.shape
    block = next_power_of_2(width)
    return {"STREAMS": count, "WIDTH": width, "BLOCK": block, "num_warps": min(16, max(1, block // 512))}


@triton.jit(do_not_specialize=["capacity"])
def project_streams(
    partials, streams, stride, weight, live, capacity,
    OUTPUTS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, SIDE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A part of each row's products, and after them of its sum of squares."""
    first, end = tl.program_id(0) * ROWS, tl.minimum(tl.load(live), capacity)
    if first < end:
        rows, outputs = (first + tl.arange(0, ROWS)).to(tl.int64), tl.arange(0, SIDE)[None, :]
        products, squares = tl.zeros([ROWS, SIDE], tl.float32), tl.zeros([ROWS, DEPTH], tl.float32)
        for start in range(tl.program_id(1) * DEPTH, SIZE, tl.num_programs(1) * DEPTH):
            at = start + tl.arange(0, DEPTH)
            x = tl.load(streams + rows[:, None] * stride + at, (rows < end)[:, None] & (at < SIZE), 0.0).to(tl.float32)
            weights = tl.load(weight + outputs * SIZE + at[:, None], (outputs < OUTPUTS) & (at < SIZE)[:, None], 0.0)
            products = tl.dot(x, weights, products, input_precision="tf32x3")
            squares += x * x
        own = partials + (rows * tl.num_programs(1) + tl.program_id(1)) * (OUTPUTS + 1)
        tl.store(own[:, None] + outputs, products, (rows < end)[:, None] & (outputs < OUTPUTS))
        tl.store(own + OUTPUTS, tl.sum(squares, 1), rows < end)


@triton.jit
def make_mixes(
    mixes, stride, partials, bias, scales, norm_eps, eps, live,
    OUTPUTS: tl.constexpr, SIZE: tl.constexpr, STREAMS: tl.constexpr, SIDE: tl.constexpr, PARTS: tl.constexpr,
    ROUNDS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        parts = partials + (row * PARTS + tl.arange(0, PARTS)) * (OUTPUTS + 1)
        unit, own = tl.rsqrt(tl.sum(tl.load(parts + OUTPUTS)) / SIZE + norm_eps), mixes + row * stride
        line = tl.arange(0, SIDE)[None, :]
        real = line < STREAMS
        tl.store(own + line, tl.sigmoid(_logits(parts, line, real, unit * tl.load(scales), bias)) + eps, real)
        if OUTPUTS > STREAMS:
            post = 2 * tl.sigmoid(_logits(parts, STREAMS + line, real, unit * tl.load(scales + 1), bias))
            tl.store(own + STREAMS + line, post, real)
            at, inside = (2 + tl.trans(line)) * STREAMS + line, real & tl.trans(real)
            comb = tl.where(real, _logits(parts, at, inside, unit * tl.load(scales + 2), bias), -INF)
            comb = tl.exp(comb - tl.max(comb, 1, keep_dims=True))
            comb = tl.where(inside, comb / tl.sum(comb, 1, keep_dims=True) + eps, 0.0)
            comb /= tl.sum(comb, 0, keep_dims=True) + eps
            for _ in range(ROUNDS - 1):
                comb /= tl.sum(comb, 1, keep_dims=True) + eps
                comb /= tl.sum(comb, 0, keep_dims=True) + eps
            tl.store(own + at, comb, inside)


@triton.jit
def _logits(parts, at, real, scale, bias):
    return tl.sum(tl.load(parts[:, None, None] + at[None], real[None], 0.0), 0) * scale + tl.load(bias + at, real, 0.0)


@triton.jit
def collapse_streams(
    out, out_stride, streams, stride, mixes, mix_stride, gain, eps, live,
    STREAMS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if row < tl.load(live):
        total = tl.zeros([BLOCK], tl.float32)
        for stream in tl.static_range(STREAMS):
            x = tl.load(streams + row * stride + stream * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
            total += tl.load(mixes + row * mix_stride + stream) * x
        if gain is not None:
            total *= tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
            total *= tl.load(gain + columns, columns < WIDTH, 0.0).to(tl.float32)
        tl.store(out + row * out_stride + columns, total, columns < WIDTH)


@triton.jit
def update_streams(
    streams, stride, update, update_stride, mixes, mix_stride, live,
    STREAMS: tl.constexpr, SIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    if row < tl.load(live):
        to, own, inside = tl.arange(0, SIDE)[:, None], streams + row * stride + columns, columns < WIDTH
        post = mixes + row * mix_stride + STREAMS + to
        added = tl.load(update + row * update_stride + columns, inside, 0.0).to(tl.float32)
        total = tl.load(post, to < STREAMS, 0.0) * added
        for stream in tl.static_range(STREAMS):
            x = tl.load(own + stream * WIDTH, inside, 0.0).to(tl.float32)
            total += tl.load(post + (1 + stream) * STREAMS, to < STREAMS, 0.0) * x
        tl.debug_barrier()  # a column's streams may be several threads'
        tl.store(own + to * WIDTH, total, inside & (to < STREAMS))


@triton.jit
def look_up_tokens(
    out, table, slot_table, slot_stride, live, slots, positions, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if row < tl.load(live):
        slot = slot_table + tl.load(slots + row).to(tl.int64) * slot_stride
        token = tl.load(slot + TOKENS + tl.load(positions + row))
        tl.store(
            out + row * WIDTH + columns, tl.load(table + token * WIDTH + columns, columns < WIDTH), columns < WIDTH
        )


@triton.jit
def add_engram(
    streams, stride, projected, projected_stride, weight, eps, live,
    STREAMS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if row < tl.load(live):
        at, inside, given = tl.program_id(1) * WIDTH + columns, columns < WIDTH, projected + row * projected_stride
        x = tl.load(streams + row * stride + at, inside, 0.0).to(tl.float32)
        key = tl.load(given + at, inside, 0.0).to(tl.float32)
        match = tl.sum(x * key * tl.load(weight + at, inside, 0.0)) * WIDTH**-0.5
        match *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.rsqrt(tl.sum(key * key) / WIDTH + eps)
        root = tl.sqrt(tl.maximum(tl.abs(match), 1e-6))
        value = tl.load(given + STREAMS * WIDTH + columns, inside, 0.0).to(tl.float32)
        tl.store(streams + row * stride + at, x + value * tl.sigmoid(tl.where(match < 0, -root, root)), inside)
