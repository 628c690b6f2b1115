"""Weights as small integers or 8-bit floats, with a scale for each group of inputs."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

RUN = 32  # inputs that the kernels sum as integers; a group is a whole number of runs
SLAB = 1 << 18  # elements that are widened at a time, so that the temporaries stay in the CPU's cache
# The steps that 4-bit rounding tries, as shares of the one that just spans a group. Finer ones clip its extremes.
SHRINKS = tuple(1.02 - 0.02 * trial for trial in range(12))


@dataclass(frozen=True)
class QuantFormat:
    bits: int  # 4, with zero points, or 8, without
    group: int  # inputs that share a scale
    scale_dtype: torch.dtype = torch.float32  # or bfloat16, to which packing rounds the scales
    is_float: bool = False  # FP8: each code is an e4m3
    block_rows: int = 1  # outputs that share their scales; only FP8 has more than one
    reordered: bool = False  # GPTQ's act-order: a group's inputs are not neighbours

    @property
    def name(self) -> str:
        return "fp8" if self.is_float else f"int{self.bits}"


@dataclass(frozen=True)
class Quantized:
    """A weight on the host. Entry [o, i] is (codes[o, i] - zeros[o, g]) * scales[o, g], where g is i's group."""

    bits: int  # 4 or 8
    codes: Tensor  # uint8 [outputs, inputs], each below 2**bits
    scales: Tensor  # float32 [outputs, groups]; the groups are equal runs of inputs
    zeros: Tensor  # uint8, shaped like `scales`; with 8 bits, all are 128
    is_float: bool = False  # if so, the entry is codes[o, i], read as an e4m3, times the scale
    block_rows: int = 1  # each run of so many outputs has the same scales
    order: Tensor | None = None  # int32 [inputs]: the input that each column of `codes` is for, if not its own

    @classmethod
    def from_words(cls, words: Tensor, scales: Tensor, zeros: Tensor | None) -> Self:
        codes = words.view(torch.uint8)
        if zeros is None:
            return cls(8, codes, scales, torch.full_like(scales, 128, dtype=torch.uint8))
        return cls(4, split_nibbles(codes), scales, zeros)

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        """Their rows. All have one form, and one order."""
        planes = zip(*((part.codes, part.scales, part.zeros) for part in parts), strict=True)
        if len(parts) == 1:
            return parts[0]
        codes, scales, zeros = map(torch.cat, planes)
        block_rows = math.gcd(*(part.block_rows for part in parts))
        return replace(parts[0], codes=codes, scales=scales, zeros=zeros, block_rows=block_rows)

    @property
    def form(self) -> QuantFormat:
        group = self.codes.shape[1] // self.scales.shape[1]
        return QuantFormat(self.bits, group, torch.float32, self.is_float, self.block_rows, self.order is not None)

    def rows(self, rows: Tensor | slice) -> Self:
        edges = rows.indices(len(self.codes)) if isinstance(rows, slice) else None
        whole_blocks = edges and edges[2] == 1 and edges[0] % self.block_rows == edges[1] % self.block_rows == 0
        codes, scales, zeros = self.codes[rows], self.scales[rows], self.zeros[rows]
        return replace(self, codes=codes, scales=scales, zeros=zeros, block_rows=self.block_rows if whole_blocks else 1)

    def words(self) -> Tensor:
        """The codes packed into int32, the first in the lowest bits."""
        codes = self.codes.contiguous()
        return (join_nibbles(codes) if self.bits == 4 else codes).view(torch.int32)

    def to(self, device: torch.device) -> Self:
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device), zeros=self.zeros.to(device))

    def restate(self, form: QuantFormat) -> Self:
        """The same values, in a form with no fewer bits and a group that divides ours."""
        codes, zeros, parts = self.codes, self.zeros, self.form.group // form.group
        if self.bits < form.bits:
            codes, zeros = codes + 128 - zeros.repeat_interleave(self.form.group, 1), torch.full_like(zeros, 128)
        scales, zeros = (each.repeat_interleave(parts, 1) for each in (self.scales, zeros))
        return replace(self, bits=form.bits, codes=codes, scales=scales, zeros=zeros)

    def dequantize(self) -> Tensor:
        codes: Tensor = self.codes.unflatten(1, (self.scales.shape[1], -1))
        if self.is_float:
            return _widen_fp8(codes, self.scales)
        weight = codes.float().sub(self.zeros[..., None]).mul(self.scales[..., None]).flatten(1)
        return weight if self.order is None else weight[:, self.order.argsort()]


def join_nibbles(codes: Tensor) -> Tensor:
    """Two codes to a byte, the first in its low half."""
    pairs = codes.view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8)


def split_nibbles(octets: Tensor) -> Tensor:
    wide = octets.to(torch.int16, memory_format=torch.contiguous_format)  # quicker than interleaving two tensors
    return (wide << 4).bitwise_or_(wide).bitwise_and_(0x0F0F).view(torch.uint8)


def _widen_fp8(codes: Tensor, scales: Tensor) -> Tensor:
    """torch's own conversion is slow on a CPU. In a float16, an e4m3's bits mean 1/256 as much."""
    weight, step = scales.new_empty(codes.shape), max(1, SLAB // math.prod(codes.shape[1:]))
    for slab in (slice(start, start + step) for start in range(0, len(codes), step)):
        halves = (codes[slab].view(torch.int8).short() << 7).bitwise_and_(~0x4000).view(torch.half)
        weight[slab].copy_(halves).mul_(scales[slab, :, None] * 256)
    return weight.flatten(1)


def quantize(weight: Tensor, form: QuantFormat) -> Quantized:
    """8 bits round to the nearest. 4 bits try each of SHRINKS, refit its scale by least squares, and keep the best."""
    groups = weight.float().unflatten(1, (-1, form.group))
    if form.bits == 8:
        scales = groups.abs().amax(-1, keepdim=True) / 127
        steps, zeros = (groups / scales.clamp(min=1e-30)).round(), torch.full_like(scales, 128)
    else:
        low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
        span = (high - low).clamp(min=1e-30)
        zeros, steps = (-15 * low / span).round(), torch.zeros_like(groups)
        scales, best = torch.zeros_like(span), torch.zeros_like(span)
        for shrink in SHRINKS:
            trial = (groups * (15 / (span * shrink))).round().clamp(-zeros, 15 - zeros)
            overlap = (trial * groups).sum(-1, keepdim=True)
            scale = overlap / trial.square().sum(-1, keepdim=True).clamp(min=1)
            better = overlap * scale > best  # the squared error is the group's own square less this
            steps, scales = trial.where(better, steps), scale.where(better, scales)
            best = best.maximum(overlap * scale)
    return Quantized(form.bits, (steps + zeros).to(torch.uint8).flatten(1), scales[..., 0], zeros[..., 0].byte())
