"""What the bytes of a page mean."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class PageLayout:
    """One cache group's page: all its layers' keys and values for a run of tokens, in one piece of memory."""

    layers: int
    heads: int
    page_size: int
    head_size: int
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layers, 2, self.heads, self.page_size, self.head_size

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def describe(self) -> dict[str, object]:
        """For the names of stored pages: if the bytes come to mean something else, this must change."""
        return {"dtype": str(self.dtype).removeprefix("torch."), "shape": self.shape}

    def layer_views(self, pool: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values within `pool`, the bytes of any number of pages."""
        pages = pool.view(self.dtype).view(-1, *self.shape)
        return [(pages[:, layer, 0], pages[:, layer, 1]) for layer in range(self.layers)]
