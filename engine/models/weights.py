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
        return self.stack([parts], inputs)[0]

    def stack(self, matrices: list[dict[str, int]], inputs: int) -> Matrix:
        """Matrices of one shape, each given as for `matrix`."""
        stack = self._take_stack(len(matrices), sum(matrices[0].values()), inputs)
        for index, parts in enumerate(matrices if self._fill else ()):
            read = [self._checkpoint.read(f"{name}.weight", (rows, inputs)) for name, rows in parts.items()]
            self._kernels.pack(stack[index], torch.cat(read) if len(read) > 1 else read[0])
        return stack

    def stored_stack(self, module: str, count: int, outputs: int, inputs: int) -> Matrix:
        """Matrices that the checkpoint has in one tensor."""
        stack = self._take_stack(count, outputs, inputs)
        if self._fill:
            for index, weight in enumerate(self._checkpoint.read(f"{module}.weight", (count, outputs, inputs))):
                self._kernels.pack(stack[index], weight)
        return stack

    def by_head(self, module: str, shape: tuple[int, int, int], cut: Callable[[Tensor], Tensor]) -> Matrix:
        """A matrix for each head, cut from a weight that is seen as `shape`. They are small, and stay unquantized."""
        heads, outputs, inputs = cut(torch.empty(shape, device="meta")).shape
        stack = Matrix(self._blob.take(heads, *self._kernels.packed_shape(outputs, inputs), dtype=self.dtype), outputs)
        if self._fill:
            stored = self._checkpoint.read(f"{module}.weight", (shape[0] * shape[1], shape[2]))
            for head, weight in enumerate(cut(stored.reshape(shape))):
                self._kernels.pack(stack[head], weight)
        return stack

    def _take_stack(self, count: int, outputs: int, inputs: int) -> Matrix:
        return Matrix(self._blob.take(count, *self._kernels.packed_shape(outputs, inputs), dtype=self.dtype), outputs)

    def vector(self, parts: dict[str, int], kind: str, dtype: torch.dtype | None = None, scale: float = 1) -> Tensor:
        vector = self._blob.take(sum(parts.values()), dtype=dtype or self.activation_dtype)
        if self._fill:
            read = [self._checkpoint.read(f"{name}.{kind}", (size,)) for name, size in parts.items()]
            vector.copy_(torch.cat(read).float() * scale)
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
