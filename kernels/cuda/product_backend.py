"""Chooses how each matrix product is done: by cuBLAS or CUTLASS where they can take it, and else by Triton."""

import math
from collections.abc import Callable
from copy import copy

import torch
import triton
from torch import Tensor
from torch.nn.functional import ScalingType

from spillgate.kernels.cuda import microscaled, packed, products, rowwise
from spillgate.kernels.cuda.attention import Card
from spillgate.kernels.interface import Kernels, Replay
from spillgate.kernels.types import Matrix, Rows

# Up to so many rows for each matrix, a product waits for memory, and rounding the rows would gain nothing.
_FP8_ROWS = 64
_GROUPED_ROWS = 64
_DEQUANTIZED_ROWS = 1024  # from here on, writing the matrix out in 16 bits costs less than unpacking it for every tile
_LARGEST_DEQUANTIZED = 1 << 30  # bytes


class TritonProducts(Kernels):
    row_multiple = 4  # for cuBLAS's products with scales by block
    _card: Card
    _may_allocate = True

    @property
    def keeps_fp8(self) -> bool:
        return self._card.capability >= 89

    def record(self, step: Callable[[Kernels], None]) -> Replay:
        recorder = copy(self)
        recorder._may_allocate = False  # each graph would keep what it took
        return Kernels.record(recorder, step)

    def product_scratch(self, rows: int, inputs: int, weight: Matrix, dtype: torch.dtype) -> int:
        if weight.parts:
            return max(self.product_scratch(rows, inputs, part, dtype) for part in weight.parts)
        experts = len(weight.data) if weight.data.ndim == 3 else 1
        sizes = [0]
        for count in (min(rows, 1 << power) for power in range(rows.bit_length() + 1)):
            tiling = products.tiling_for(count, dtype.itemsize, inputs, weight, experts, self._card)
            sizes.append(products.partial_bytes(count, weight.outputs, tiling))
        if weight.fp8:
            return max(sizes) + _aligned(products.rounded_bytes(rows, inputs))
        reordered = 0 if weight.order is None else _aligned(rows * inputs * dtype.itemsize)
        return reordered + max(*sizes, _dequantized_bytes(rows, inputs, weight, dtype))

    def loose_bytes(self, rows: int, weights: Matrix, dtype: torch.dtype) -> int:
        suited = [part for part in weights.parts or [weights] if self._suits_grouped_mm(rows, part)]
        return rows * max((part.outputs for part in suited), default=0) * dtype.itemsize

    def embed(self, out: Tensor, table: Matrix, slot_table: Tensor, rows: Rows) -> None:
        tokens, width = (slot_table, slot_table.stride(0), rows.live, rows.slots, rows.positions), out.shape[1]
        if table.scales is None:
            rowwise.embed[len(out), triton.cdiv(width, packed.BLOCK)](out, table.data, *tokens, width, packed.BLOCK)
            return
        planes, depth = packed.planes(table, width), math.gcd(width, packed.BLOCK)
        packed.embed_quantized[len(out), width // depth](
            out, *planes, table.order, *tokens, width, depth, math.gcd(depth, planes.group)
        )

    def linear(
        self, out: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None, live: Tensor, scratch: Tensor | None = None
    ) -> None:
        (rows, inputs), take = x.shape, self.fast_paths.take
        if weight.parts:
            for columns, part, own_bias in weight.split(out, bias):
                self.linear(columns, x, part, own_bias, live, scratch)
        elif weight.order is not None and scratch is not None:
            rest = scratch[_aligned(x.nbytes) :]
            self.linear(out, *products.reorder(x, weight, live, None, scratch), bias, live, rest)
        elif weight.scales is None and out.dtype == x.dtype:
            _multiply_plain(out, x, weight.data, bias)
        elif weight.scales is None and bias is None and self._card.has_libraries and take("torch.mm to float32"):
            torch.mm(x, weight.data.T, out.dtype, out=out)
        elif scratch is None or out.dtype != x.dtype:
            self._multiply(out, x, weight, bias, live, None, scratch)
        elif (run := self._scaled_run(x, weight)) and take(f"torch.scaled_mm by {'row' if run == inputs else 'block'}"):
            _multiply_scaled(out, *products.round_rows(x, run, scratch), weight, bias)
        elif _dequantized_bytes(rows, inputs, weight, x.dtype) and take("dequantizing for torch.mm"):
            _multiply_plain(out, x, _dequantize(weight, x, scratch), bias)
        else:
            self._multiply(out, x, weight, bias, live, None, scratch)

    def linear_heads(self, out: Tensor, x: Tensor, weights: Matrix, live: Tensor, scales: Tensor | None = None) -> None:
        if scales is not None:
            microscaled.multiply_heads(out, x, scales, weights, live)
        elif weights.scales is None:
            torch.bmm(x.transpose(0, 1), weights.data.mT, out=out.transpose(0, 1))
        else:
            for head in range(x.shape[1]):
                self.linear(out[:, head], x[:, head], weights[head], None, live)

    def grouped_linear(
        self,
        out: Tensor,
        x: Tensor,
        weights: Matrix,
        starts: Tensor,
        bias: Tensor | None = None,
        scratch: Tensor | None = None,
    ) -> None:
        self._multiply_groups(out, x, weights, starts, bias, None, scratch)

    def slotted_linear(
        self,
        out: Tensor,
        x: Tensor,
        weights: Matrix,
        starts: Tensor,
        bias: Tensor | None,
        table: Tensor,
        scratch: Tensor | None = None,
    ) -> None:
        self._multiply_groups(out, x, weights, starts, bias, table, scratch)

    def _multiply_groups(
        self,
        out: Tensor,
        x: Tensor,
        weights: Matrix,
        starts: Tensor,
        bias: Tensor | None,
        table: Tensor | None,
        scratch: Tensor | None,
    ) -> None:
        suits = self._may_allocate and bias is None and table is None and self._suits_grouped_mm(len(x), weights)
        if weights.parts:
            for columns, part, own_bias in weights.split(out, bias):
                self._multiply_groups(columns, x, part, starts, own_bias, table, scratch)
        elif weights.order is not None and scratch is not None:
            rest = scratch[_aligned(x.nbytes) :]
            reordered = products.reorder(x, weights, starts[-1:], starts, scratch, table)
            self._multiply_groups(out, *reordered, starts, bias, table, rest)
        elif suits and self.fast_paths.take("torch.grouped_mm"):
            out.copy_(torch.nn.functional.grouped_mm(x, weights.data.mT, offs=starts[1:]))
        else:
            self._multiply(out, x, weights, bias, starts[-1:], starts, scratch, table)

    def _multiply(
        self,
        out: Tensor,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        live: Tensor,
        starts: Tensor | None,
        scratch: Tensor | None,
        table: Tensor | None = None,
    ) -> None:
        (rows, inputs), experts = x.shape, 1 if starts is None else len(starts) - 1
        tiling = products.tiling_for(rows, x.itemsize, inputs, weight, experts, self._card)
        partials = x_scales = None
        if scratch is not None:
            in_runs = weight.fp8 and packed.planes(weight, inputs).group % 128 == 0
            if in_runs and tiling.height > _FP8_ROWS and self.fast_paths.take("FP8 arithmetic in Triton"):
                x, x_scales = products.round_rows(x, 128, scratch)
                scratch = scratch[_aligned(products.rounded_bytes(rows, inputs)) :]
            size = products.partial_bytes(rows, weight.outputs, tiling)
            if size and self.fast_paths.take("splitting a product's sum"):
                partials = scratch[:size].view(torch.float32)
        products.multiply(out, x, weight, bias, live, starts, tiling, partials, x_scales, table)

    def _scaled_run(self, x: Tensor, weight: Matrix) -> int:
        """How many of a row's inputs get one scale for torch's FP8 product, or 0 if that cannot take these."""
        (rows, inputs), card = x.shape, self._card
        if not (
            card.has_libraries and weight.fp8 and x.itemsize == 2 and rows > _FP8_ROWS and weight.outputs % 16 == 0
        ):
            return 0
        *_, group, block_rows, _ = packed.planes(weight, inputs)
        if (group, block_rows) == (inputs, 1):
            return inputs
        # Only Hopper has scales by block, and it wants four of them at a time each way.
        return 128 * (card.capability == 90 and group == block_rows == 128 and inputs % 512 == rows % 4 == 0)

    def _suits_grouped_mm(self, rows: int, weights: Matrix) -> bool:
        """On other cards and types, torch reads the offsets on the host."""
        experts, outputs, inputs = weights.data.shape
        fits = weights.data.dtype == torch.bfloat16 and outputs % 8 == inputs % 8 == 0 and experts < 1024
        card = self._card
        return fits and card.has_libraries and card.capability // 10 in (9, 10) and rows > _GROUPED_ROWS * experts


def _multiply_plain(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


def _multiply_scaled(out: Tensor, x: Tensor, x_scales: Tensor, weight: Matrix, bias: Tensor | None) -> None:
    assert weight.scales is not None
    if x_scales.shape[1] == 1:
        ours = x_scales.T.view(-1, 1), ScalingType.RowWise
        theirs = weight.scales.view(1, -1), ScalingType.RowWise
    else:
        ours, theirs = (x_scales, ScalingType.BlockWise1x128), (weight.scales.T, ScalingType.BlockWise128x128)
    scalings = [part for scales, recipe in (ours, theirs) for part in ([scales], [recipe.value], [])]
    torch.ops.aten._scaled_mm_v2.out(x, weight.data.T, *scalings, None, out.dtype, out=out)  # only this takes `out`
    if bias is not None:
        torch.add(out, bias, out=out)


def _dequantized_bytes(rows: int, inputs: int, weight: Matrix, dtype: torch.dtype) -> int:
    size = weight.outputs * inputs * dtype.itemsize
    pays = weight.scales is not None and weight.data.ndim == 2 and not weight.fp8 and rows >= _DEQUANTIZED_ROWS
    return size if pays and size <= _LARGEST_DEQUANTIZED else 0


def _dequantize(weight: Matrix, x: Tensor, scratch: Tensor) -> Tensor:
    outputs, inputs = weight.outputs, x.shape[1]
    plain = scratch[: outputs * inputs * x.itemsize].view(x.dtype).view(outputs, inputs)
    planes, depth, width = packed.planes(weight, inputs), math.gcd(inputs, 256), 32
    packed.dequantize[inputs // depth, triton.cdiv(outputs, width)](
        plain, *planes, outputs, inputs, width, depth, math.gcd(depth, planes.group)
    )
    return plain


def _aligned(size: int) -> int:
    return -(-size // 256) * 256
