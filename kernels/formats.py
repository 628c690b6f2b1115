"""The ways to store a KV row, which is one token's key or value for one head. docs/formats.md has the bytes."""

import math
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

# Both 8-bit encodings clamp a block's largest magnitude to this range before they take its scale.
LEAST_PEAK, GREATEST_PEAK = 1e-4, 448.0 * 128
# NVFP4 tries these steps from the scale that fits a block's largest value to 6. They span an octave, from clipping
# that value a little to fitting it to 4.
SCALE_STEPS = range(-2, 6)


class Encoding(IntEnum):
    """The C++ kernels know these numbers."""

    PLAIN = 0  # the model's own type
    FP8 = 1  # e4m3, and a float32 scale for the row
    MXFP8 = 2  # e4m3, and a power of two for every 32
    NVFP4 = 3  # e2m1, and an e4m3 scale for every 16
    MXFP4 = 4  # e2m1, and a power of two for every 32; only for `PagedRows`

    def code_bytes(self, head_size: int) -> int:
        return head_size // 2 if self in (Encoding.NVFP4, Encoding.MXFP4) else head_size

    def scale_bytes(self, head_size: int) -> int:
        return 4 if self is Encoding.FP8 else head_size // (16 if self is Encoding.NVFP4 else 32)


@dataclass(frozen=True)
class KVFormat:
    name: str
    keys: Encoding
    values: Encoding
    head_multiple: int  # of the head sizes that it can take

    @property
    def quantized(self) -> bool:
        return self.keys is not Encoding.PLAIN

    def page_bytes(self, rows: tuple[int, ...], head_size: int) -> int:
        """Of a quantized page with so many keys. It is padded, so that every page is aligned alike."""
        return -(-math.prod(rows) * sum(self._row_bytes(head_size)) // 16) * 16

    def planes(self, pool: Tensor, rows: tuple[int, ...], head_size: int) -> list[Tensor]:
        """The keys' codes, the values' codes, then the scales of each: [pages, *rows, a row's bytes]."""
        pages, sizes = pool.view(-1, self.page_bytes(rows, head_size)), self._row_bytes(head_size)
        parts = pages[:, : math.prod(rows) * sum(sizes)].split([math.prod(rows) * size for size in sizes], dim=1)
        return [part.unflatten(1, (*rows, -1)) for part in parts]

    def _row_bytes(self, head_size: int) -> list[int]:
        both = self.keys, self.values
        return [each.code_bytes(head_size) for each in both] + [each.scale_bytes(head_size) for each in both]


@dataclass(frozen=True)
class Cell:
    """One layer's part of a page, for caches that are read row by row: the same four planes, in one piece."""

    heads: int
    page_size: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    format: KVFormat

    @property
    def nbytes(self) -> int:
        spare = 4 if self.format.quantized else 0  # scales are read a word at a time
        return -(-(self.heads * self.page_size * sum(self._row_bytes) + spare) // 16) * 16

    def planes(self, cells: Tensor) -> list[Tensor]:
        """Of uint8 [pages, nbytes]."""
        sizes = [self.heads * self.page_size * size for size in self._row_bytes]
        parts = [part.unflatten(1, (self.heads, self.page_size, -1)) for part in cells[:, : sum(sizes)].split(sizes, 1)]
        return parts if self.format.quantized else [part.view(self.dtype) for part in parts]

    @property
    def _row_bytes(self) -> list[int]:
        both = (self.format.keys, self.key_size), (self.format.values, self.value_size)
        if not self.format.quantized:
            return [size * self.dtype.itemsize for _, size in both]
        return [how.code_bytes(size) for how, size in both] + [how.scale_bytes(size) for how, size in both]


PLAIN = KVFormat("auto", Encoding.PLAIN, Encoding.PLAIN, 1)
QUANTIZED = {
    each.name: each
    for each in [
        KVFormat("fp8", Encoding.FP8, Encoding.FP8, 16),
        KVFormat("mxfp8", Encoding.MXFP8, Encoding.MXFP8, 32),
        KVFormat("k8v4", Encoding.FP8, Encoding.NVFP4, 16),
        KVFormat("nvfp4", Encoding.NVFP4, Encoding.NVFP4, 16),
    ]
}
FORMATS = {"auto": PLAIN, "fp8_e4m3": QUANTIZED["fp8"], **QUANTIZED}  # by --kv-cache-dtype
