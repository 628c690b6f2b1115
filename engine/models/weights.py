"""Lays a model's weights out in one block of memory, in the form that the kernels want."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from spillgate.engine.checkpoints.checkpoint import Checkpoint
from spillgate.engine.checkpoints.mapped import MappedRows
from spillgate.engine.checkpoints.naming import Rename
from spillgate.engine.checkpoints.unpacking import Weight
from spillgate.engine.devices.arena import Arena, endless_arena
from spillgate.engine.errors import StartupError
from spillgate.engine.models.expert_cache import ExpertCache
from spillgate.engine.models.forms import FormChooser, PackedForm, as_floats
from spillgate.engine.models.sharding import CutCheckpoint, adds_bias
from spillgate.engine.models.sites import Sites
from spillgate.kernels.blocks import BlockFormat, Blocks
from spillgate.kernels.interface import Kernels
from spillgate.kernels.types import Matrix


@dataclass(frozen=True)
class _Part:
    """The outputs of a stack's matrices that share a form."""

    form: PackedForm | None
    take: Callable[[Callable[..., Tensor], int], Matrix]
    fill: Callable[[Matrix, int], None]


@dataclass(frozen=True)
class StackPlan:
    """Matrices whose forms are chosen, but that have no memory yet."""

    parts: list[_Part]

    def __str__(self) -> str:
        return str([part.form for part in self.parts])

    def take(self, take: Callable[..., Tensor], count: int) -> Matrix:
        """Memory for so many of them."""
        return Matrix.fuse([part.take(take, count) for part in self.parts])

    def fill(self, matrix: Matrix, index: int) -> None:
        for part, memory in zip(self.parts, matrix.parts or [matrix], strict=True):
            part.fill(memory, index)


class Weights:
    """The layout depends only on the order of the calls. Without `fill`, the memory is left as it is.

    `bits`, `fp8` and `alike` are for the FormChooser.
    """

    def __init__(
        self,
        blob: Arena,
        kernels: Kernels,
        dtype: torch.dtype,
        checkpoint: Checkpoint,
        *,
        fill: bool = True,
        bits: int | None = None,
        fp8: bool = False,
        alike: bool = True,
        offloads_experts: bool = False,
    ) -> None:
        self.dtype = dtype
        self.activation_dtype = kernels.activation_dtype(dtype)
        self.forms: Counter[PackedForm | None] = Counter()  # how many weights have each; None is unquantized
        self.keyed_forms: Counter[PackedForm] = Counter()  # the same, as the keys of stored KV pages know them
        self.sites = Sites()
        self.expert_cache = ExpertCache() if offloads_experts else None  # they are then not in the block
        self._blob = blob
        self._kernels = kernels
        self._checkpoint, self._fill = CutCheckpoint(checkpoint), fill
        self.chooser = FormChooser(self._checkpoint, kernels, bits, fp8, alike)

    def elsewhere(self) -> "Weights":
        """For parts that another rank holds. They get their shapes, and no memory."""
        ghost = copy(self)
        ghost._blob, ghost._fill, ghost.forms, ghost.keyed_forms = endless_arena(), False, Counter(), Counter()
        return ghost

    def follow(self, renames: Sequence[Rename]) -> None:
        """Say what the checkpoint calls the tensors that will be asked for."""
        self._checkpoint.renames = renames

    def has(self, name: str) -> bool:
        return name in self._checkpoint

    def matrix(self, parts: dict[str, int], inputs: int, least_bits: int = 4) -> Matrix:
        """The named modules' weights, each of so many outputs, stacked so that one product serves them all."""
        return self.stack([parts], inputs, least_bits)[0]

    def vocabulary(self, module: str, size: int, width: int) -> Matrix:
        """An embedding or a head. A head's errors reach the logits undamped, so 4 bits would cost too much."""
        return self.matrix({module: size}, width, least_bits=8)

    def stack(self, matrices: list[dict[str, int]], inputs: int, least_bits: int = 4) -> Matrix:
        """Matrices of one shape, each given as for `matrix`."""
        stacks = []
        for part in self._plan_parts(matrices, inputs, least_bits):
            stacks.append(stack := part.take(self._blob.take, len(matrices)))
            for index in range(len(matrices) * self._fill):
                part.fill(stack[index], index)
        return Matrix.fuse(stacks)

    def plan_stack(self, matrices: list[dict[str, int]], inputs: int) -> StackPlan:
        """`stack`, for matrices that are kept outside the block."""
        return StackPlan(list(self._plan_parts(matrices, inputs, 4)))

    def by_head(self, module: str, shape: tuple[int, int, int], cut: Callable[[Tensor], Tensor]) -> Matrix:
        """A matrix for each head, cut from a weight that is seen as `shape`. They are small, and stay unquantized."""
        heads, outputs, inputs = cut(torch.empty(shape, device="meta")).shape
        self.forms[None] += heads * outputs * inputs
        stack = self._kernels.take_stack(self._blob.take, heads, outputs, inputs, self.dtype)
        if self._fill:
            stored = self._checkpoint.read(f"{module}.weight", (shape[0] * shape[1], shape[2]))
            for head, weight in enumerate(cut(stored.reshape(shape))):
                self._kernels.pack(stack[head], weight)
        return stack

    def vector(
        self,
        parts: dict[str, int],
        kind: str,
        dtype: torch.dtype | None = None,
        convert: Callable[[Tensor], Tensor] = lambda stored: stored,
    ) -> Tensor:
        vector = self._blob.take(sum(parts.values()), dtype=dtype or self.activation_dtype)
        if self._fill:
            read = [self._checkpoint.read(f"{name}.{kind}", (size,)) for name, size in parts.items()]
            vector.copy_(convert(torch.cat(read).float()))
        return vector

    def bias(self, parts: dict[str, int], inputs: int) -> Tensor:
        return self.vector(parts, "bias", convert=lambda stored: stored * adds_bias(inputs))

    def taps(self, parts: dict[str, int], count: int) -> Tensor:
        """Convolutions of single channels, side by side: float32 [taps, channels]."""
        taps = self._blob.take(count, sum(parts.values()), dtype=torch.float32)
        if self._fill:
            read = [self._checkpoint.read(f"{name}.weight", (size, 1, count)) for name, size in parts.items()]
            taps.copy_(torch.cat(read)[:, 0].T)
        return taps

    def derived(self, name: str, stored_size: int, size: int, convert: Callable[[Tensor], Tensor]) -> Tensor:
        """A table of indices, made from a stored one."""
        table = self._blob.take(size, dtype=torch.int32)
        if self._fill:
            table.copy_(convert(self._checkpoint.read_indices(name, stored_size)))
        return table

    def indices(self, name: str, shape: tuple[int, ...], bound: int) -> Tensor:
        """A stored table of numbers below `bound`. Kernels index by them unchecked."""
        table = self._blob.take(*shape, dtype=torch.int32)
        if self._fill:
            stored = self._checkpoint.read_indices(name, *shape)
            if not 0 <= stored.min() <= stored.max() < bound:
                raise StartupError(f"{name} holds numbers that are not from 0 to {bound - 1}")
            table.copy_(stored)
        return table

    def table(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, rows: list[int] | None = None) -> Tensor:
        """A tensor laid out as it is stored, for torch to read; or only some of its rows."""
        table = self._blob.take(len(rows) if rows else shape[0], *shape[1:], dtype=dtype)
        if self._fill:
            table.copy_(self._checkpoint.read(name, shape)[rows or slice(None)])
        return table

    def product(self, names: Sequence[str], shape: tuple[int, ...]) -> Tensor:
        """Of stored tensors, entry by entry, in float32."""
        table = self._blob.take(*shape, dtype=torch.float32)
        if self._fill:
            table.copy_(torch.stack([self._checkpoint.read(name, shape).float() for name in names]).prod(0))
        return table

    def mapped(self, name: str) -> MappedRows | None:
        """A table that is left in its file, if there are files."""
        return self._checkpoint.map_rows(name)

    def constant(self, value: Tensor) -> Tensor:
        stored = self._blob.take(*value.shape, dtype=value.dtype)
        if self._fill:
            stored.copy_(value)
        return stored

    def _plan_parts(self, matrices: list[dict[str, int]], inputs: int, least_bits: int) -> Iterator[_Part]:
        modules = [list(each.items()) for each in matrices]

        def kinds(place: int) -> set[object]:
            return {self.chooser.kind(each[place][0], (each[place][1], inputs), place) for each in modules}

        for places in (list(run) for _, run in groupby(range(len(modules[0])), kinds)):
            yield self._plan_alike([dict(each[at] for at in places) for each in modules], inputs, least_bits)

    def _plan_alike(self, matrices: list[dict[str, int]], inputs: int, least_bits: int) -> _Part:
        modules, outputs = {name: rows for each in matrices for name, rows in each.items()}, sum(matrices[0].values())
        if chosen := self.chooser.choose(modules, inputs, least_bits):
            self.keyed_forms[self.chooser.keyed(chosen, inputs)] += len(matrices) * outputs * inputs
        form = self.chooser.with_short_scales(chosen, modules, inputs)
        self.forms[form] += len(matrices) * outputs * inputs

        def fill(matrix: Matrix, index: int) -> None:
            read = {name: self._checkpoint.read_matrix(name, (rows, inputs)) for name, rows in matrices[index].items()}
            self._pack(matrix, read, form)

        take = partial(self._kernels.take_stack, outputs=outputs, inputs=inputs, form=form or self.dtype)
        return _Part(form, take, fill)

    def _pack(self, matrix: Matrix, parts: dict[str, Weight], form: PackedForm | None) -> None:
        if isinstance(form, BlockFormat):
            blocks = [weight for weight in parts.values() if isinstance(weight, Blocks) and weight.form == form]
            if len(blocks) < len(parts):
                raise StartupError(f"only some of {', '.join(parts)} are stored as {form.name}")
            self._kernels.pack_blocks(matrix, Blocks.concatenate(blocks))
        elif form:
            self._kernels.pack_quantized(matrix, self.chooser.convert(parts, form, matrix.data.device))
        else:
            floats = [as_floats(weight) for weight in parts.values()]
            self._kernels.pack(matrix, torch.cat(floats) if len(floats) > 1 else floats[0])
