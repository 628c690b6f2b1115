"""What the bytes of a page mean."""

import hashlib
import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from spillgate.kernels.formats import PLAIN, KVFormat
from spillgate.kernels.interface import PagedKV

_ENCODER_VERSION = 1  # stands for the planes' order, the Hadamard transform and the choice of scales


@dataclass(frozen=True)
class PageLayout:
    """One cache group's page: all its layers' keys and values for a run of tokens, in one piece of memory."""

    layers: int
    heads: int
    page_size: int
    head_size: int
    dtype: torch.dtype
    format: KVFormat = PLAIN
    key_centers: Tensor | None = field(default=None, compare=False)  # float32 [layers, heads, head size]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layers, 2, self.heads, self.page_size, self.head_size

    @property
    def nbytes(self) -> int:
        if self.format.quantized:
            return self.format.page_bytes((self.layers, self.heads, self.page_size), self.head_size)
        return math.prod(self.shape) * self.dtype.itemsize

    def describe(self) -> dict[str, object]:
        """For the names of stored pages: if the bytes come to mean something else, this must change."""
        facts: dict[str, object] = {"dtype": str(self.dtype).removeprefix("torch."), "shape": self.shape}
        if self.format.quantized:
            facts |= {"format": self.format.name, "encoder": _ENCODER_VERSION}
        if self.key_centers is not None:
            facts["key_centers"] = hashlib.sha256(self.key_centers.cpu().numpy().tobytes()).hexdigest()
        return facts

    def layer_views(self, pool: Tensor, page_starts: Tensor, pages: Tensor) -> list[PagedKV]:
        """Each layer's cache within `pool`, the bytes of any number of pages."""
        layers = range(self.layers)
        if not self.format.quantized:
            both = pool.view(self.dtype).view(-1, *self.shape)
            return [PagedKV(both[:, layer, 0], both[:, layer, 1], page_starts, pages) for layer in layers]
        keys, values, *scales = self.format.planes(pool, (self.layers, self.heads, self.page_size), self.head_size)
        centers = [None] * self.layers if self.key_centers is None else self.key_centers
        return [
            PagedKV(
                keys[:, n], values[:, n], page_starts, pages, self.format, scales[0][:, n], scales[1][:, n], centers[n]
            )
            for n in layers
        ]
