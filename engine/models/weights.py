"""Lays a model's weights out in one block of memory, in the form that the kernels want."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from spillgate.engine.checkpoints.checkpoint import Checkpoint
from spillgate.engine.checkpoints.naming import Rename
from spillgate.engine.checkpoints.unpacking import Mxfp4, Weight
from spillgate.engine.devices.arena import Arena
from spillgate.engine.errors import StartupError
from spillgate.engine.models.sharding import CutCheckpoint, adds_bias
from spillgate.kernels.interface import Kernels
from spillgate.kernels.quantized import MXFP4, RUN, QuantFormat, Quantized
from spillgate.kernels.types import Matrix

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
        alike: bool = True,
    ) -> None:
        self.dtype = dtype
        self.activation_dtype = kernels.activation_dtype(dtype)
        self.forms: Counter[QuantFormat | None] = Counter()  # how many weights have each; None is unquantized
        # The same for the keys of stored KV pages, which know FP8 weights by the form that they have on a CPU.
        self.keyed_forms: Counter[QuantFormat] = Counter()
        self.too_narrow: list[str] = []  # modules that stay unquantized, as no group divides their width
        self._blob = blob
        self._kernels = kernels
        self._checkpoint, self._fill, self._bits, self._alike = CutCheckpoint(checkpoint), fill, bits, alike
        self._published_forms: dict[tuple[str, int], QuantFormat | None] = {}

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
        modules = {name: rows for each in matrices for name, rows in each.items()}
        keyed = self._choose_form(modules, inputs, least_bits)
        form = self._with_short_scales(keyed, modules, inputs)
        stack = self._take_stack(len(matrices), sum(matrices[0].values()), inputs, form, keyed)
        for index, parts in enumerate(matrices if self._fill else ()):
            read = {name: self._checkpoint.read_matrix(name, (rows, inputs)) for name, rows in parts.items()}
            self._pack(stack[index], read, form)
        return stack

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

    def constant(self, value: Tensor) -> Tensor:
        stored = self._blob.take(*value.shape, dtype=value.dtype)
        if self._fill:
            stored.copy_(value)
        return stored

    def _choose_form(self, modules: dict[str, int], inputs: int, least_bits: int) -> QuantFormat | None:
        """The coarsest form that loses nothing of any of the modules, but for what `bits` asks to give up."""
        stored = {name: self._checkpoint.stored_bits(name) or 16 for name in modules}
        bits = min(max(stored.values()), max(self._bits or 16, least_bits))
        if bits == 16:
            return None
        if inputs % RUN:
            self.too_narrow.append(next(iter(modules)))
            return None
        own = _FORMS[bits]
        published = [
            self._published_form(name, stored[name], (rows, inputs)) if stored[name] <= bits else None
            for name, rows in modules.items()
        ]
        if MXFP4 in published:
            return MXFP4
        floats = [each for each in published if each and each.is_float]
        # An embedding is read by rows, which FP8 has no kernel for.
        if len(floats) == len(published) and self._kernels.keeps_fp8 and not self._bits and least_bits < 8:
            group, block_rows = math.gcd(*(each.group for each in floats)), min(each.block_rows for each in floats)
            return QuantFormat(8, group, is_float=True, block_rows=block_rows)
        published = [None if each in floats else each for each in published]
        group = math.gcd(inputs, *((each or own).group for each in published))
        return QuantFormat(bits, group, torch.float32 if any(published) else own.scale_dtype)

    def _with_short_scales(self, form: QuantFormat | None, modules: dict[str, int], inputs: int) -> QuantFormat | None:
        """Published scales that are whole bfloat16s are kept as such, where the kernels have that form."""
        if form != replace(_FORMS[4], scale_dtype=torch.float32):
            return form
        is_short = all(
            self._checkpoint.stored_bits(name) == 4 and self._published_form(name, 4, (rows, inputs)) == _FORMS[4]
            for name, rows in modules.items()
        )
        return _FORMS[4] if is_short else form

    def _published_form(self, module: str, bits: int, shape: tuple[int, int]) -> QuantFormat | None:
        kind = re.sub(r"\.\d+", "", module) if self._alike else module, bits
        if kind not in self._published_forms:
            weight = self._checkpoint.read_matrix(module, shape)
            form = None if isinstance(weight, Tensor) else weight.form
            is_short = isinstance(weight, Quantized) and weight.bits == 4 and _has_short_scales(weight)
            self._published_forms[kind] = replace(form, scale_dtype=torch.bfloat16) if form and is_short else form
        return self._published_forms[kind]

    def _take_stack(
        self, count: int, outputs: int, inputs: int, form: QuantFormat | None = None, keyed: QuantFormat | None = None
    ) -> Matrix:
        self.forms[form] += count * outputs * inputs
        if keyed:
            keyed = replace(_FORMS[8], group=math.gcd(inputs, _FORMS[8].group)) if keyed.is_float else keyed
            self.keyed_forms[keyed] += count * outputs * inputs
        return self._kernels.take_stack(self._blob.take, count, outputs, inputs, form or self.dtype)

    def _pack(self, matrix: Matrix, parts: dict[str, Weight], form: QuantFormat | None) -> None:
        blocks = [weight for weight in parts.values() if isinstance(weight, Mxfp4)]
        others = {module: weight for module, weight in parts.items() if not isinstance(weight, Mxfp4)}
        if others if form == MXFP4 else blocks:
            raise StartupError(f"only some of {', '.join(parts)} and their like are stored as MXFP4")
        if blocks:
            self._kernels.pack_mxfp4(
                matrix, torch.cat([w.blocks for w in blocks]), torch.cat([w.scales for w in blocks])
            )
        elif form is None:
            floats = [_as_floats(weight) for weight in others.values()]
            self._kernels.pack(matrix, torch.cat(floats) if len(floats) > 1 else floats[0])
        else:
            ready = [self._in_form(module, weight, form, matrix.data.device) for module, weight in others.items()]
            self._kernels.pack_quantized(matrix, Quantized.concatenate(ready))

    def _in_form(self, module: str, weight: Tensor | Quantized, form: QuantFormat, device: torch.device) -> Quantized:
        if not isinstance(weight, Quantized) or weight.bits > form.bits or weight.is_float != form.is_float:
            if form.is_float:
                raise UnlikeLayersError(module)
            return self._kernels.quantize(_as_floats(weight).to(device), form)
        keeps_scales = form.scale_dtype == torch.float32 or _has_short_scales(weight)
        if weight.form.group % form.group or weight.block_rows % form.block_rows or not keeps_scales:
            raise UnlikeLayersError(module)
        return weight.restate(form).to(device)


def _has_short_scales(weight: Quantized) -> bool:
    return not weight.scales.is_meta and torch.equal(weight.scales, weight.scales.bfloat16().float())


def _as_floats(weight: Tensor | Quantized) -> Tensor:
    return weight.dequantize() if isinstance(weight, Quantized) else weight
