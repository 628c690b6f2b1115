"""The matrix products that are left to Triton: quantized weights, rows grouped by expert, and float32 results.

A tile is computed transposed, as weights times rows. Hopper's tensor cores then take the unpacked weights straight from
registers, and as few as 16 rows.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillgate.kernels.blocks import MXFP4
from spillgate.kernels.cuda import packed
from spillgate.kernels.cuda.attention import Card, dot
from spillgate.kernels.cuda.packed import matrix_of, read_weights
from spillgate.kernels.types import Matrix

_SHORTEST_PART = 4  # of a sum that is split, in steps of the loop


@dataclass(frozen=True)
class Tiling:
    height: int  # rows
    width: int  # outputs
    depth: int  # inputs
    warps: int
    parts: int  # that the sum is split into, so that a narrow matrix still keeps every processor busy


@cache
def _tiling(
    rows: int, experts: int, outputs: int, inputs: int, bits: int, is_float: bool, is_intricate: bool, itemsize: int,
    card: Card,
) -> Tiling:  # fmt: skip
    """`rows` is a power of two, as rehearsal runs only those."""
    # Before and after Hopper, warps that share outputs each unpack them, so integers gain nothing from a tall tile.
    tallest = 32 if itemsize > 2 else 64 if bits and not is_float and card.capability != 90 else 128
    height = min(max(16, triton.next_power_of_2(-(-rows // experts))), tallest)
    width = 128 if height >= 64 else 64
    depth = math.gcd(inputs, 128 if height < 128 else 64) if bits else 128 // itemsize
    depth = min(depth, 64) if height == 64 and not card.has_large_shared_memory else depth
    if is_intricate and height == 64 and card.capability != 90:  # or four warps run out of registers
        width, depth = 64, min(depth, 64)
    programs = max(-(-rows // height), min(rows, experts)) * -(-outputs // width)
    # A processor holds one tall tile, but several low ones, which hide each other's waits for memory.
    parts = card.processors // programs if height == 128 else round(3 * card.processors / programs)
    warps = 8 if width == 128 and (card.capability == 90 or height == 128) else 4
    return Tiling(height, width, depth, warps, max(1, min(parts, inputs // (_SHORTEST_PART * depth))))


def tiling_for(rows: int, x_size: int, inputs: int, weight: Matrix, experts: int, card: Card) -> Tiling:
    form = packed.planes(weight, inputs).bits, weight.fp8, weight.form not in (None, MXFP4)
    return _tiling(triton.next_power_of_2(rows), experts, weight.outputs, inputs, *form, x_size, card)


def partial_bytes(rows: int, outputs: int, tiling: Tiling) -> int:
    return 4 * tiling.parts * rows * outputs if tiling.parts > 1 else 0


def multiply(
    out: Tensor,
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    live: Tensor,
    starts: Tensor | None,
    tiling: Tiling,
    partials: Tensor | None,
    x_scales: Tensor | None = None,
    table: Tensor | None = None,
) -> None:
    """With `starts`, `weight` is a stack. With `x_scales`, `x` is e4m3, as `round_rows` leaves it in runs of 128.

    `table` is as for `slotted_linear`.
    """
    (rows, inputs), experts = x.shape, 1 if starts is None else len(starts) - 1
    planes, depth = packed.planes(weight, inputs), tiling.depth if x_scales is None else 128
    # The grid has room for any grouping, and spare programs end at once.
    tiles = (rows + min(experts, rows) * (tiling.height - 1)) // tiling.height
    columns, parts = triton.cdiv(weight.outputs, tiling.width), 1 if partials is None else tiling.parts
    # Neighbours should share what is larger than the cache: a lone matrix, or else the experts' rows.
    _multiply[(tiles, columns, parts) if starts is None else (columns, tiles, parts)](
        out, out.stride(0), partials, x, x.stride(0), x_scales, bias, live, starts, table, rows, weight.order, *planes,
        0 if table is None else weight.data.stride(0) * weight.data.itemsize,
        0 if bias is None or starts is None else bias.stride(0),
        experts, triton.next_power_of_2(experts), weight.outputs, inputs,
        tiling.height, tiling.width, depth, math.gcd(depth, planes.group),
        num_warps=tiling.warps, num_stages=4 if tiling.height < 64 else 3,
    )  # fmt: skip
    if partials is not None:
        _add_parts[rows, triton.cdiv(weight.outputs, packed.BLOCK)](
            out, out.stride(0), partials, parts, live, None if table is None else starts, table,
            0 if table is None else experts, weight.outputs, packed.BLOCK,
        )  # fmt: skip


def reorder(
    x: Tensor, weight: Matrix, live: Tensor, starts: Tensor | None, scratch: Tensor, table: Tensor | None = None
) -> tuple[Tensor, Matrix]:
    """Once for all tiles, which could not fetch scattered inputs ahead."""
    out, experts = scratch[: x.nbytes].view(x.dtype).view(x.shape), 1 if starts is None else len(starts) - 1
    packed.reorder[len(x), triton.cdiv(x.shape[1], packed.BLOCK)](
        out, x, x.stride(0), weight.order, live, starts, table, experts,
        0 if starts is None or weight.order is None else weight.order.stride(0), x.shape[1], packed.BLOCK,
    )  # fmt: skip
    return out, replace(weight, order=None)


def round_rows(x: Tensor, run: int, scratch: Tensor) -> tuple[Tensor, Tensor]:
    """`x` as e4m3, and its scales: [rows, runs], by columns."""
    rows, inputs = x.shape
    codes = scratch[: rows * inputs].view(rows, inputs)
    factors = scratch[rows * inputs :][: 4 * rows * (inputs // run)].view(torch.float32).view(-1, rows)
    packed.round_rows[(rows,)](codes, factors, x, x.stride(0), inputs, run, 4 * packed.BLOCK)
    return codes.view(torch.float8_e4m3fn), factors.T


def rounded_bytes(rows: int, inputs: int) -> int:
    return rows * (inputs + 4 * -(-inputs // 128))


@triton.jit
def _find_tile(tile, starts, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, HEIGHT: tl.constexpr):
    """A tile's expert, its first row and the end of the expert's rows. A spare tile gets no rows."""
    experts = tl.arange(0, EXPERT_BLOCK)
    firsts, ends = tl.load(starts + experts, experts < EXPERTS, 0), tl.load(starts + experts + 1, experts < EXPERTS, 0)
    counts = tl.cdiv(ends - firsts, HEIGHT)
    within = tile - (tl.cumsum(counts) - counts)
    mine = (within >= 0) & (within < counts)
    first = tl.sum(tl.where(mine, firsts + within * HEIGHT, 0))
    return tl.sum(tl.where(mine, experts, 0)), first, tl.sum(tl.where(mine, ends, 0))


@triton.jit
def _in_slot(plane, slot, SLOT_BYTES: tl.constexpr):
    return plane + slot * (8 * SLOT_BYTES // plane.dtype.element_ty.primitive_bitwidth)


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["live"])
def _multiply(
    out, out_stride, partials, x, x_stride, x_scales, bias, live, starts, table, capacity, order,
    weight, scales, zeros, tops, block_factors, BITS: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    FORM: tl.constexpr, SLOT_BYTES: tl.constexpr, BIAS_STRIDE: tl.constexpr, EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    if starts is None:
        expert, first, end = tl.zeros([], tl.int32), tl.program_id(0) * HEIGHT, tl.minimum(tl.load(live), capacity)
        first_column = tl.program_id(1) * WIDTH
    else:
        expert, first, end = _find_tile(tl.program_id(1), starts, EXPERTS, EXPERT_BLOCK, HEIGHT)
        first_column = tl.program_id(0) * WIDTH
    if table is not None:  # a slot is a stack of one matrix
        slot = tl.load(table + expert).to(tl.int64)
        end = tl.where(slot < 0, first, end)
        weight = _in_slot(weight, slot, SLOT_BYTES)
        if scales is not None:
            scales = _in_slot(scales, slot, SLOT_BYTES)
        if zeros is not None:
            zeros = _in_slot(zeros, slot, SLOT_BYTES)
        if tops is not None:
            tops = _in_slot(tops, slot, SLOT_BYTES)
        if block_factors is not None:
            block_factors = _in_slot(block_factors, slot, SLOT_BYTES)
        if order is not None:
            order = _in_slot(order, slot, SLOT_BYTES)
        if bias is not None:
            bias += expert * BIAS_STRIDE
        expert = tl.zeros([], tl.int32)
    if first < end:
        # Rows and columns past the last repeat it, so that the loop needs no mask for them.
        rows, columns, part = first + tl.arange(0, HEIGHT), first_column + tl.arange(0, WIDTH), tl.program_id(2)
        read = tl.minimum(rows, end - 1).to(tl.int64)
        stored = expert.to(tl.int64) * OUTPUTS + tl.minimum(columns, OUTPUTS - 1)
        STEPS: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
        total = tl.zeros([WIDTH, HEIGHT], tl.float32)
        for step in range(part * STEPS // tl.num_programs(2), (part + 1) * STEPS // tl.num_programs(2)):
            inputs = step * DEPTH + tl.arange(0, DEPTH)[None, :]
            inside = (inputs < INPUTS) | (INPUTS % DEPTH == 0)
            columns_of_x = inputs if order is None else tl.load(order + expert * INPUTS + inputs)
            tile = tl.load(x + read[:, None] * x_stride + columns_of_x, inside, 0.0)
            if scales is None or x_scales is not None:
                weights = tl.load(weight + stored[:, None] * INPUTS + inputs, inside, 0.0)
            else:
                weights = read_weights(
                    weight, scales, zeros, tops, block_factors, BITS, GROUP, BLOCK_ROWS, FORM, stored, step * DEPTH,
                    INPUTS, DEPTH, SPAN, tile.dtype,
                )  # fmt: skip
            if x_scales is None:
                total = dot(weights, tl.trans(tile), total)
            else:  # this way round a thread has few rows, and so few of their scales to load; the tile is square
                groups = scales + step * DEPTH // GROUP
                if BLOCK_ROWS == WIDTH:
                    factors = tl.load(groups + (expert * OUTPUTS + first_column) // WIDTH * (INPUTS // GROUP))
                else:
                    factors = tl.load(groups + stored // BLOCK_ROWS * (INPUTS // GROUP))[None, :]
                total += dot(tile, tl.trans(weights), None) * (
                    tl.load(x_scales + step * capacity + read)[:, None] * factors
                )
        if x_scales is not None:
            total = tl.trans(total)
        if bias is not None:
            added = tl.load(bias + stored + expert * (BIAS_STRIDE - OUTPUTS))
            total += tl.where(part == 0, added.to(tl.float32), 0.0)[:, None]
        real = (rows < end)[None, :] & (columns < OUTPUTS)[:, None]
        if partials is None:
            tl.store(out + read[None, :] * out_stride + columns[:, None], total, real)
        else:
            tl.store(partials + (read * tl.num_programs(2) + part)[None, :] * OUTPUTS + columns[:, None], total, real)


@triton.jit(do_not_specialize=["parts"], do_not_specialize_on_alignment=["live"])
def _add_parts(
    out, out_stride, partials, parts, live, starts, table,
    EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    is_ours = row < tl.load(live)
    if table is not None:
        is_ours &= matrix_of(row, starts, table, EXPERTS) >= 0
    if is_ours:
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        total = tl.zeros([BLOCK], tl.float32)
        for part in tl.range(parts, loop_unroll_factor=4):
            total += tl.load(partials + (row * parts + part) * OUTPUTS + columns, columns < OUTPUTS, 0.0)
        tl.store(out + row * out_stride + columns, total, columns < OUTPUTS)
