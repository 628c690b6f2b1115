"""Lays a model's weights out in one block of memory, in the form that the kernels want."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from spillgate.engine.checkpoints.checkpoint import Checkpoint
from spillgate.engine.checkpoints.naming import Rename
from spillgate.engine.devices.arena import Arena
from spillgate.engine.errors import StartupError
from spillgate.engine.models.sharding import CutCheckpoint, ShardedDim, adds_bias, share_format, whole_size
from spillgate.kernels.blocks import BlockFormat, Blocks
from spillgate.kernels.interface import Kernels
from spillgate.kernels.quantized import RUN, QuantFormat, Quantized
from spillgate.kernels.types import Matrix

_Form = QuantFormat | BlockFormat

# For weights that we quantize. A group is halved until it divides their width.
_FORMS = {4: QuantFormat(4, 32, torch.bfloat16), 8: QuantFormat(8, 128)}


class UnlikeLayersError(Exception):
    """A module was published in finer groups than its namesake in an earlier layer, so its scales do not fit."""


class Weights:
    """The layout depends only on the order of the calls. Without `fill`, the memory is left as it is.

    With `bits`, matrices are quantized to so many, unless they were published with fewer. Only reading a published
    module tells its group, so with `alike` the first of a name speaks for those of other layers and experts.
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
    ) -> None:
        self.dtype = dtype
        self.rounds_to_fp8 = fp8 and kernels.keeps_fp8  # elsewhere int8 is as small, and more exact
        self.activation_dtype = kernels.activation_dtype(dtype)
        self.forms: Counter[_Form | None] = Counter()  # how many weights have each; None is unquantized
        # The same for the keys of stored KV pages, which know FP8 and reordered weights by the form that we round to.
        self.keyed_forms: Counter[_Form] = Counter()
        self.too_narrow: list[str] = []  # modules that stay unquantized, as no group divides their width
        self._blob = blob
        self._kernels = kernels
        self._checkpoint, self._fill, self._bits, self._alike = CutCheckpoint(checkpoint), fill, bits, alike
        self._published_forms: dict[tuple[str, int, bool], _Form | None] = {}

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
        places = list(zip(*(each.items() for each in matrices), strict=True))
        kinds = [{self._kind(name, (rows, inputs), at) for name, rows in place} for at, place in enumerate(places)]
        runs = ([place for _, place in run] for _, run in groupby(zip(kinds, places, strict=True), itemgetter(0)))
        stacks = ([dict(parts) for parts in zip(*run, strict=True)] for run in runs)
        return Matrix.fuse([self._stack_alike(stack, inputs, least_bits) for stack in stacks])

    def by_head(self, module: str, shape: tuple[int, int, int], cut: Callable[[Tensor], Tensor]) -> Matrix:
        """A matrix for each head, cut from a weight that is seen as `shape`. They are small, and stay unquantized."""
        heads, outputs, inputs = cut(torch.empty(shape, device="meta")).shape
        stack = self._take_stack(heads, outputs, inputs)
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

    def table(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, rows: list[int] | None = None) -> Tensor:
        """A tensor laid out as it is stored, for torch to read; or only some of its rows."""
        table = self._blob.take(len(rows) if rows else shape[0], *shape[1:], dtype=dtype)
        if self._fill:
            table.copy_(self._checkpoint.read(name, shape)[rows or slice(None)])
        return table

    def constant(self, value: Tensor) -> Tensor:
        stored = self._blob.take(*value.shape, dtype=value.dtype)
        if self._fill:
            stored.copy_(value)
        return stored

    def _stack_alike(self, matrices: list[dict[str, int]], inputs: int, least_bits: int) -> Matrix:
        modules = {name: rows for each in matrices for name, rows in each.items()}
        keyed = self._choose_form(modules, inputs, least_bits)
        form = self._with_short_scales(keyed, modules, inputs)
        stack = self._take_stack(len(matrices), sum(matrices[0].values()), inputs, form, keyed)
        for index, parts in enumerate(matrices if self._fill else ()):
            read = {name: self._checkpoint.read_matrix(name, (rows, inputs)) for name, rows in parts.items()}
            self._pack(stack[index], read, form)
        return stack

    def _kind(self, module: str, shape: tuple[int, int], place: int) -> object:
        """Modules of different kinds cannot share their planes. GPTQ's writers give fused modules one order."""
        if form := self._block_format(module, shape[1]):
            return form
        is_reordered = not self._alike and self._stored_bits(module, shape) == 4 and self._is_reordered(module, shape)
        return place if is_reordered else None

    def _block_format(self, module: str, inputs: int) -> BlockFormat | None:
        """The module's, if it is to be kept."""
        form = self._checkpoint.stored_bits(module)
        if not isinstance(form, BlockFormat) or form.bits > (self._bits or 8) or whole_size(inputs) % RUN:
            return None
        return share_format(form, inputs)

    def _is_reordered(self, module: str, shape: tuple[int, int]) -> bool:
        form = self._published_form(module, 4, (shape[0], whole_size(shape[1])))
        return isinstance(form, QuantFormat) and form.reordered

    def _stored_bits(self, module: str, shape: tuple[int, int]) -> int:
        """A rank's columns hold uneven parts of reordered groups, and to round those to 4 bits would lose too much."""
        bits = self._checkpoint.stored_bits(module)
        if bits == 4 and self._is_reordered(module, shape):
            return 8 if isinstance(shape[1], ShardedDim) else 4
        return bits if isinstance(bits, int) else 16

    def _choose_form(self, modules: dict[str, int], inputs: int, least_bits: int) -> _Form | None:
        """The coarsest form that loses nothing of any of the modules, but for what `bits` asks to give up."""
        in_blocks = {self._block_format(name, inputs) for name in modules}
        if len(in_blocks) == 1 and None not in in_blocks:
            return in_blocks.pop()
        stored = {name: self._stored_bits(name, (rows, inputs)) for name, rows in modules.items()}
        bits = min(max(stored.values()), max(self._bits or 16, least_bits))
        if bits == 16:
            return None
        if inputs % RUN:
            self.too_narrow.append(next(iter(modules)))
            return None
        if self.rounds_to_fp8 and least_bits < 8:
            return QuantFormat(8, int(inputs), is_float=True)
        own = _FORMS[bits]
        found = [
            self._published_form(name, stored[name], (rows, inputs)) if stored[name] <= bits else None
            for name, rows in modules.items()
        ]
        published = [each if isinstance(each, QuantFormat) else None for each in found]
        floats = [each for each in published if each and each.is_float]
        # An embedding is read by rows, which FP8 has no kernel for.
        if len(floats) == len(published) and self._kernels.keeps_fp8 and not self._bits and least_bits < 8:
            group, block_rows = math.gcd(*(each.group for each in floats)), min(each.block_rows for each in floats)
            return QuantFormat(8, group, is_float=True, block_rows=block_rows)
        reordered = bits == 4 and any(each and each.reordered for each in published)
        published = [None if each in floats or (each and each.reordered > reordered) else each for each in published]
        group = math.gcd(inputs, *((each or own).group for each in published))
        return QuantFormat(bits, group, torch.float32 if any(published) else own.scale_dtype, reordered=reordered)

    def _with_short_scales(self, form: _Form | None, modules: dict[str, int], inputs: int) -> _Form | None:
        """Published scales that are whole bfloat16s are kept as such, where the kernels have that form."""
        if form != replace(_FORMS[4], scale_dtype=torch.float32):
            return form
        is_short = all(
            self._checkpoint.stored_bits(name) == 4 and self._published_form(name, 4, (rows, inputs)) == _FORMS[4]
            for name, rows in modules.items()
        )
        return _FORMS[4] if is_short else form

    def _published_form(self, module: str, bits: int, shape: tuple[int, int]) -> _Form | None:
        kind = re.sub(r"\.\d+", "", module) if self._alike else module, bits, isinstance(shape[1], ShardedDim)
        if kind not in self._published_forms:
            weight = self._checkpoint.read_matrix(module, shape)
            self._published_forms[kind] = None if isinstance(weight, Tensor) else weight.form
            if isinstance(weight, Quantized) and weight.bits == 4 and _has_short_scales(weight):
                self._published_forms[kind] = replace(weight.form, scale_dtype=torch.bfloat16)
        return self._published_forms[kind]

    def _take_stack(
        self, count: int, outputs: int, inputs: int, form: _Form | None = None, keyed: _Form | None = None
    ) -> Matrix:
        self.forms[form] += count * outputs * inputs
        if keyed:
            if keyed.is_float or (isinstance(keyed, QuantFormat) and keyed.reordered):
                rounded = _FORMS[self._bits or 8]
                keyed = replace(rounded, group=math.gcd(inputs, rounded.group))
            self.keyed_forms[keyed] += count * outputs * inputs
        return self._kernels.take_stack(self._blob.take, count, outputs, inputs, form or self.dtype)

    def _pack(self, matrix: Matrix, parts: dict[str, Any], form: _Form | None) -> None:
        if isinstance(form, BlockFormat):
            if unlike := [module for module, weight in parts.items() if getattr(weight, "form", None) != form]:
                raise StartupError(f"{unlike[0]} is not stored as {form.name}, though its like are")
            self._kernels.pack_blocks(matrix, Blocks.concatenate(list(parts.values())))
        elif form is None:
            floats = [_as_floats(weight) for weight in parts.values()]
            self._kernels.pack(matrix, torch.cat(floats) if len(floats) > 1 else floats[0])
        else:
            ready = [self._in_form(module, weight, form, matrix.data.device) for module, weight in parts.items()]
            if form.reordered and len({each.order.numpy().tobytes() for each in ready if each.order is not None}) > 1:
                raise UnlikeLayersError(next(iter(parts)))
            self._kernels.pack_quantized(matrix, Quantized.concatenate(ready))

    def _in_form(
        self, module: str, weight: Tensor | Quantized | Blocks, form: QuantFormat, device: torch.device
    ) -> Quantized:
        if form.is_float and self.rounds_to_fp8:
            weight = _to_fp8(_as_floats(weight).to(device))
        elif not isinstance(weight, Quantized) or weight.bits > form.bits or weight.is_float != form.is_float:
            if form.is_float:
                raise UnlikeLayersError(module)
            weight = self._kernels.quantize(_as_floats(weight).to(device), form)
        elif weight.order is not None and form.bits == 8:
            weight = self._kernels.quantize(weight.dequantize().to(device), form)
        else:
            keeps_scales = form.scale_dtype == torch.float32 or _has_short_scales(weight)
            reorders = weight.form.reordered > form.reordered
            if weight.form.group % form.group or weight.block_rows % form.block_rows or not keeps_scales or reorders:
                raise UnlikeLayersError(module)
            weight = weight.restate(form).to(device)
        in_order = form.reordered and weight.order is None
        return replace(weight, order=torch.arange(weight.codes.shape[1], dtype=torch.int32)) if in_order else weight


def _to_fp8(weight: Tensor) -> Quantized:
    """With a scale for each output, which torch's own FP8 product takes on every card."""
    scales = (weight.abs().amax(1, keepdim=True).float() / torch.finfo(torch.float8_e4m3fn).max).clamp(min=1e-30)
    codes = (weight / scales).to(torch.float8_e4m3fn).view(torch.uint8)
    return Quantized(8, codes, scales, torch.full_like(scales, 128, dtype=torch.uint8), is_float=True)


def _has_short_scales(weight: Quantized) -> bool:
    return not weight.scales.is_meta and torch.equal(weight.scales, weight.scales.bfloat16().float())


def _as_floats(weight: Tensor | Quantized | Blocks) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantize()
