"""Chooses the form that a matrix is kept in, and brings weights into it."""

import math
import re
from dataclasses import replace

import torch
from torch import Tensor

from spillgate.engine.checkpoints.unpacking import Weight
from spillgate.engine.models.sharding import CutCheckpoint, ShardedDim, share_format, whole_size
from spillgate.kernels.blocks import BlockFormat
from spillgate.kernels.interface import Kernels
from spillgate.kernels.quantized import RUN, QuantFormat, Quantized

PackedForm = QuantFormat | BlockFormat

# For weights that we quantize. A group is halved until it divides their width.
_FORMS = {4: QuantFormat(4, 32, torch.bfloat16), 8: QuantFormat(8, 128)}


class UnlikeLayersError(Exception):
    """A module does not fit the form of its namesake in an earlier layer, or the order of those fused with it."""


class FormChooser:
    """With `bits`, matrices are quantized to so many, unless they were published with fewer.

    Only reading a module of integers tells its group and order. So with `alike` the first of a name speaks for those
    of other layers and experts, and fused modules are taken to share their order, as GPTQ's writers make them.
    """

    def __init__(self, checkpoint: CutCheckpoint, kernels: Kernels, bits: int | None, fp8: bool, alike: bool) -> None:
        self.rounds_to_fp8 = fp8 and kernels.keeps_fp8  # elsewhere int8 is as small, and more exact
        self.too_narrow: list[str] = []  # modules that stay unquantized, as no group divides their width
        self._checkpoint, self._kernels, self._bits, self._alike = checkpoint, kernels, bits, alike
        self._published_forms: dict[tuple[str, int, bool], QuantFormat | None] = {}

    def kind(self, module: str, shape: tuple[int, int], place: int) -> object:
        """Fused modules of one kind share their planes. `place` is the module's among them."""
        if form := self._block_format(module, shape[1]):
            return form
        return place if not self._alike and self._is_reordered(module, shape) else None

    def choose(self, modules: dict[str, int], inputs: int, least_bits: int) -> PackedForm | None:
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
        published = [
            self._published_form(name, stored[name], (rows, inputs)) if stored[name] <= bits else None
            for name, rows in modules.items()
        ]
        floats = [each for each in published if each and each.is_float]
        # The table of an embedding stays in integers.
        if len(floats) == len(published) and self._kernels.keeps_fp8 and not self._bits and least_bits < 8:
            group, block_rows = math.gcd(*(each.group for each in floats)), min(each.block_rows for each in floats)
            return QuantFormat(8, group, is_float=True, block_rows=block_rows)
        kept = [None if each and (each.is_float or (each.reordered and bits == 8)) else each for each in published]
        group, reordered = math.gcd(inputs, *((each or own).group for each in kept)), any(map(_reorders, kept))
        return QuantFormat(bits, group, torch.float32 if any(kept) else own.scale_dtype, reordered=reordered)

    def with_short_scales(self, form: PackedForm | None, modules: dict[str, int], inputs: int) -> PackedForm | None:
        """Published scales that are whole bfloat16s are kept as such, where the kernels have that form."""
        if form != replace(_FORMS[4], scale_dtype=torch.float32):
            return form
        is_short = all(
            self._checkpoint.stored_bits(name) == 4 and self._published_form(name, 4, (rows, inputs)) == _FORMS[4]
            for name, rows in modules.items()
        )
        return _FORMS[4] if is_short else form

    def keyed(self, form: PackedForm, inputs: int) -> PackedForm:
        """The keys of stored KV pages know FP8 and reordered weights by the form that we would round them to."""
        rounded = _FORMS[self._bits or 8]
        return replace(rounded, group=math.gcd(inputs, rounded.group)) if form.is_float or _reorders(form) else form

    def convert(self, parts: dict[str, Weight], form: QuantFormat, device: torch.device) -> Quantized:
        """The parts' rows, in a form that was chosen for them."""
        ready = [self._convert(module, weight, form, device) for module, weight in parts.items()]
        if not form.reordered:
            return Quantized.concatenate(ready)
        in_order = torch.arange(ready[0].codes.shape[1], dtype=torch.int32)
        order, *others = (in_order if each.order is None else each.order.cpu() for each in ready)
        if not all(torch.equal(order, other) for other in others):
            raise UnlikeLayersError(next(iter(parts)))
        return replace(Quantized.concatenate(ready), order=order)

    def _convert(self, module: str, weight: Weight, form: QuantFormat, device: torch.device) -> Quantized:
        if form.is_float and self.rounds_to_fp8:
            return _to_fp8(as_floats(weight).to(device))
        if not isinstance(weight, Quantized) or not _can_restate(weight, form):
            if form.is_float:
                raise UnlikeLayersError(module)
            return self._kernels.quantize(as_floats(weight).to(device), form)
        keeps_scales = form.scale_dtype == torch.float32 or _has_short_scales(weight)
        keeps_groups = weight.form.group % form.group == weight.block_rows % form.block_rows == 0
        if not (keeps_scales and keeps_groups and (form.reordered or weight.order is None)):
            raise UnlikeLayersError(module)
        return weight.restate(form).to(device)

    def _block_format(self, module: str, inputs: int) -> BlockFormat | None:
        """The module's, if it is to be kept."""
        form = self._checkpoint.stored_bits(module)
        if not isinstance(form, BlockFormat) or form.bits > (self._bits or 8) or whole_size(inputs) % RUN:
            return None
        return share_format(form, inputs)

    def _is_reordered(self, module: str, shape: tuple[int, int]) -> bool:
        whole = shape[0], whole_size(shape[1])
        return self._checkpoint.stored_bits(module) == 4 and _reorders(self._published_form(module, 4, whole))

    def _stored_bits(self, module: str, shape: tuple[int, int]) -> int:
        """A rank's columns hold uneven parts of reordered groups, and to round those to 4 bits would lose too much."""
        if isinstance(shape[1], ShardedDim) and self._is_reordered(module, shape):
            return 8
        return bits if isinstance(bits := self._checkpoint.stored_bits(module), int) else 16

    def _published_form(self, module: str, bits: int, shape: tuple[int, int]) -> QuantFormat | None:
        kind = re.sub(r"\.\d+", "", module) if self._alike else module, bits, isinstance(shape[1], ShardedDim)
        if kind not in self._published_forms:
            weight, form = self._checkpoint.read_matrix(module, shape), None
            if isinstance(weight, Quantized):
                is_short = weight.bits == 4 and _has_short_scales(weight)
                form = replace(weight.form, scale_dtype=torch.bfloat16) if is_short else weight.form
            self._published_forms[kind] = form
        return self._published_forms[kind]


def as_floats(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def _reorders(form: PackedForm | None) -> bool:
    return isinstance(form, QuantFormat) and form.reordered


def _can_restate(weight: Quantized, form: QuantFormat) -> bool:
    return weight.bits <= form.bits and weight.is_float == form.is_float and (weight.order is None or form.bits == 4)


def _to_fp8(weight: Tensor) -> Quantized:
    """With a scale for each output, which torch's own FP8 product takes on every card."""
    scales = (weight.abs().amax(1, keepdim=True).float() / torch.finfo(torch.float8_e4m3fn).max).clamp(min=1e-30)
    codes = (weight / scales).to(torch.float8_e4m3fn).view(torch.uint8)
    return Quantized(8, codes, scales, torch.full_like(scales, 128, dtype=torch.uint8), is_float=True)


def _has_short_scales(weight: Quantized) -> bool:
    scales = weight.scales  # those of a plan have only their type
    return scales.dtype == torch.bfloat16 if scales.is_meta else torch.equal(scales, scales.bfloat16().float())
