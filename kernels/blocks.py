"""Weights in the block formats that others publish: the microscaled floats, and GGUF's. We never make these."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from spillgate.kernels.quantized import RUN, SLAB, join_nibbles, split_nibbles

ROW = -1  # a block that is as long as the row


@dataclass(frozen=True)
class BlockFormat:
    """A weight is level(code) * (scale * factor) - min * min_factor.

    A group of inputs shares a scale and a min, and a block of groups shares their factors.
    """

    name: str
    bits: int  # 4, 5, 6 or 8
    group: int  # 16 or 32
    scale_dtype: torch.dtype  # of mins too: int8, float16, e4m3, or uint8 for a power of two, as its exponent + 127
    zero: int = 0  # a code's level is the code less this,
    table: tuple[float, ...] = ()  # or its entry here,
    is_float: bool = False  # or the code read as an e4m3
    has_mins: bool = False
    block: int = 0  # in inputs; without blocks, the factors are 1

    def planes(self, inputs: int) -> dict[str, tuple[int, torch.dtype]]:
        """The columns and type of each of a weight's tensors."""
        sides, low_bits = 1 + self.has_mins, 8 if self.bits == 8 else 4
        blocks = 1 if self.block == ROW else self.block and inputs // self.block
        planes = {
            "data": (inputs * low_bits // 32, torch.int32),
            "tops": (inputs * (self.bits - low_bits) // 32, torch.int32),
            "scales": (inputs // self.group * sides, self.scale_dtype),
            "factors": (blocks * sides, torch.float32 if self.block == ROW else torch.float16),
        }
        return {name: plane for name, plane in planes.items() if plane[0]}

    def cut_at(self, *edges: int) -> Self | None:
        """The format of the columns between any of these edges, if they can stay codes."""
        if math.gcd(*edges) % RUN:
            return None
        return replace(self, block=math.gcd(self.block, *edges)) if self.block > 0 else self


_E2M1 = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

NVFP4 = BlockFormat("nvfp4", 4, 16, torch.float8_e4m3fn, table=_E2M1, block=ROW)
MXFP4 = BlockFormat("mxfp4", 4, 32, torch.uint8, table=_E2M1)
MXFP8 = BlockFormat("mxfp8", 8, 32, torch.uint8, is_float=True)
# By GGUF's names. Codes of 2 and 3 bits take 4.
GGUF_FORMATS = {
    form.name.upper(): form
    for form in (
        BlockFormat("Q8_0", 8, 32, torch.float16, zero=128),
        BlockFormat("Q4_0", 4, 32, torch.float16, zero=8),
        BlockFormat("Q5_0", 5, 32, torch.float16, zero=16),
        BlockFormat("Q4_1", 4, 32, torch.float16, has_mins=True),
        BlockFormat("Q5_1", 5, 32, torch.float16, has_mins=True),
        BlockFormat("Q2_K", 4, 16, torch.int8, has_mins=True, block=256),
        BlockFormat("Q3_K", 4, 16, torch.int8, zero=4, block=256),
        BlockFormat("Q4_K", 4, 32, torch.int8, has_mins=True, block=256),
        BlockFormat("Q5_K", 5, 32, torch.int8, has_mins=True, block=256),
        BlockFormat("Q6_K", 6, 16, torch.int8, zero=32, block=256),
        BlockFormat("IQ4_NL", 4, 32, torch.float16, table=_IQ4),
        BlockFormat("IQ4_XS", 4, 32, torch.int8, table=_IQ4, block=256),
        MXFP4,
    )
}
BLOCK_FORMATS = (NVFP4, MXFP8, *GGUF_FORMATS.values())


@dataclass(frozen=True)
class Blocks:
    """A weight in a block format. Each tensor has a row for each output, as `BlockFormat.planes` says."""

    form: BlockFormat
    data: Tensor  # 8-bit codes, or the low 4 bits of others, with the first in a word's lowest bits
    scales: Tensor  # each followed by its min, if there are mins
    factors: Tensor | None = None  # likewise
    tops: Tensor | None = None  # the codes' fifth and sixth bits, where `_top_shifts` says

    def __post_init__(self) -> None:
        found = {name: (plane.shape[1], plane.dtype) for name, plane in self.planes.items()}
        if self.inputs % max(RUN, self.form.block) or found != self.form.planes(self.inputs):
            raise ValueError(f"{found} is no weight in {self.form.name}")

    @classmethod
    def from_bytes(cls, form: BlockFormat, codes: Tensor, scales: Tensor, factor: Tensor | None = None) -> Self:
        """From codes that are packed as `data` is, and one factor for all outputs or one for each."""
        factors = None if factor is None else factor.float().reshape(-1, 1).expand(len(codes), 1)
        return cls(form, codes.flatten(1).contiguous().view(torch.int32), scales.view(form.scale_dtype), factors)

    @classmethod
    def from_codes(
        cls,
        form: BlockFormat,
        codes: Tensor,
        scales: Tensor,
        factors: Tensor | None = None,
        mins: Tensor | None = None,
        min_factors: Tensor | None = None,
    ) -> Self:
        """From a uint8 for each weight."""
        codes, tops = codes.contiguous(), None
        if form.bits in (5, 6):
            tops, codes = _join_tops(codes, form.bits - 4), codes & 15
        if mins is not None:
            scales = torch.stack([scales, mins], -1).flatten(1)
        if factors is not None and min_factors is not None:
            factors = torch.stack([factors, min_factors], -1).flatten(1)
        return cls(form, (codes if form.bits == 8 else join_nibbles(codes)).view(torch.int32), scales, factors, tops)

    @classmethod
    def random(cls, form: BlockFormat, shape: tuple[int, int], size: float, generator: torch.Generator | None) -> Self:
        """Weights of up to about `size`, on the generator's device. Without a generator they have no memory."""
        device, planes = generator.device if generator else "meta", {}
        largest = 448 if form.is_float else max(map(abs, form.table), default=2**form.bits - form.zero)
        for name, (columns, dtype) in form.planes(shape[1]).items():
            plane = torch.empty(shape[0], columns, dtype=dtype if dtype == torch.int32 else None, device=device)
            if dtype == torch.int32:
                plane.view(torch.uint8).random_(generator=generator)
                planes[name] = plane & ~0x01010101 if form.is_float else plane  # no NaN
                continue
            top = size / largest if not form.block else 32 if name == "scales" else size / largest / 32
            plane.uniform_(top / 4, top, generator=generator)
            if dtype == torch.uint8:
                plane = plane.log2() + 127.5
            elif form.scale_dtype != torch.float8_e4m3fn:
                plane[::2].neg_()
            planes[name] = plane.to(dtype)
        return cls(form, **planes)

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        """Their rows. All have one format."""
        if len(parts) == 1:
            return parts[0]
        return cls(
            parts[0].form, **{name: torch.cat([each.planes[name] for each in parts]) for name in parts[0].planes}
        )

    @property
    def planes(self) -> dict[str, Tensor]:
        return {name: plane for name, plane in vars(self).items() if isinstance(plane, Tensor)}

    @property
    def inputs(self) -> int:
        return self.data.shape[1] * (4 if self.form.bits == 8 else 8)

    def rows(self, rows: Tensor | slice) -> Self:
        return type(self)(self.form, **{name: plane[rows] for name, plane in self.planes.items()})

    def columns(self, form: BlockFormat, start: int, stop: int, blank: int = 0) -> Self:
        """In a format that `cut_at` gave for these edges, with zeros for the first `blank` of them."""
        planes = self.planes
        if form.block != self.form.block:
            pairs = planes["factors"].unflatten(1, (-1, 1 + form.has_mins))
            planes["factors"] = pairs.repeat_interleave(self.form.block // form.block, 1).flatten(1)
        for name, plane in planes.items():
            if name == "factors" and form.block == ROW:
                continue
            first, end, blanked = (edge * plane.shape[1] // self.inputs for edge in (start, stop, blank))
            planes[name] = plane[:, first:end]
            if blank and name != "factors":  # a power of two is never 0, but then the code 0 is
                planes[name] = planes[name].clone()
                planes[name][:, :blanked] = 0
        return type(self)(form, **planes)

    def dequantize(self) -> Tensor:
        weight = torch.empty(len(self.data), self.inputs, device=self.data.device)
        step = max(1, len(weight) if weight.is_meta else SLAB // self.inputs)
        for slab in (slice(start, start + step) for start in range(0, len(weight), step)):
            weight[slab] = self.rows(slab)._widen()
        return weight

    def _widen(self) -> Tensor:
        form, codes = self.form, self.data.contiguous().view(torch.uint8)
        codes = codes if form.bits == 8 else split_nibbles(codes)
        if self.tops is not None:
            tops = self.tops[..., None] >> _top_shifts(form.bits - 4, codes.device)
            codes = codes | (tops.flatten(1).byte() << 4 & 2**form.bits - 1)
        if form.table:
            levels = torch.tensor(form.table, dtype=torch.float32, device=codes.device)[codes.int()]
        else:
            levels = codes.view(torch.float8_e4m3fn).float() if form.is_float else codes.float() - form.zero
        scales = torch.exp2(self.scales - 127.0) if form.scale_dtype == torch.uint8 else self.scales.float()
        sides = 1 + form.has_mins
        if self.factors is not None:
            factors = self.factors.float().unflatten(1, (-1, 1, sides))
            scales = scales.unflatten(1, (factors.shape[1], -1, sides)) * factors
        scales = scales.reshape(len(codes), -1, sides)
        weight: Tensor = levels.unflatten(1, (-1, form.group)) * scales[..., :1]
        return (weight - scales[..., 1:] if form.has_mins else weight).flatten(1)


def _top_shifts(bits: int, device: torch.device) -> Tensor:
    """Where each input's bits are in a word of `tops`: in the byte that has its low bits in their word of `data`."""
    inputs = torch.arange(32 // bits, dtype=torch.int32, device=device)
    return inputs % 8 // 2 * 8 + (inputs // 8 * 2 + inputs % 2) * bits


def _join_tops(codes: Tensor, bits: int) -> Tensor:
    pairs = (codes >> 4).view(torch.int16)
    words: Tensor = (pairs | pairs >> 8 - bits).to(torch.uint8).view(torch.int32).unflatten(1, (-1, 4 // bits))
    tops = words[..., 0].clone()
    for word in range(1, 4 // bits):
        tops |= words[..., word] << 2 * bits * word
    return tops
