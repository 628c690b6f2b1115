"""Lays a model's weights out in one block of memory, in the form that the kernels want."""

from collections.abc import Callable

import torch
from torch import Tensor

from spillgate.engine.arena import Arena
from spillgate.engine.models.checkpoint import Checkpoint
from spillgate.kernels.interface import Kernels, Matrix


class Weights:
    """The layout depends only on the order of the calls. Without `fill`, the memory is left as it is."""

    def __init__(
        self, blob: Arena, kernels: Kernels, dtype: torch.dtype, checkpoint: Checkpoint, *, fill: bool = True
    ) -> None:
        self.dtype = dtype
        self.activation_dtype = kernels.activation_dtype(dtype)
        self._blob = blob
        self._kernels = kernels
        self._checkpoint, self._fill = checkpoint, fill

    def has(self, name: str) -> bool:
        return name in self._checkpoint

    def matrix(self, parts: dict[str, int], inputs: int) -> Matrix:
        """The named modules' weights, each of so many outputs, stacked so that one product serves them all."""
        outputs = sum(parts.values())
        matrix = Matrix(self._blob.take(*self._kernels.packed_shape(outputs, inputs), dtype=self.dtype), outputs)
        if self._fill:
            stack = [self._checkpoint.read(f"{name}.weight", (rows, inputs)) for name, rows in parts.items()]
            self._kernels.pack(matrix, torch.cat(stack) if len(stack) > 1 else stack[0])
        return matrix

    def vector(self, parts: dict[str, int], kind: str) -> Tensor:
        vector = self._blob.take(sum(parts.values()), dtype=self.activation_dtype)
        if self._fill:
            vector.copy_(torch.cat([self._checkpoint.read(f"{name}.{kind}", (size,)) for name, size in parts.items()]))
        return vector

    def derived(self, name: str, stored_size: int, size: int, convert: Callable[[Tensor], Tensor]) -> Tensor:
        """A table of indices, made from a stored one."""
        table = self._blob.take(size, dtype=torch.int32)
        if self._fill:
            table.copy_(convert(self._checkpoint.read_indices(name, stored_size)))
        return table

    def constant(self, value: Tensor) -> Tensor:
        stored = self._blob.take(*value.shape, dtype=value.dtype)
        if self._fill:
            stored.copy_(value)
        return stored
