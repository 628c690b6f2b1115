"""Turns the tensors of a module that was published quantized into codes, or into floats."""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from spillgate.engine.checkpoints.schemes import SMALLEST_GROUP, Encoding
from spillgate.engine.checkpoints.tensor_files import TensorFiles
from spillgate.engine.errors import StartupError
from spillgate.kernels.blocks import NVFP4, BlockFormat, Blocks
from spillgate.kernels.quantized import SLAB, Quantized, split_nibbles

MARKS = (
    "qweight",
    "weight_packed",
    "weight_scale",
    "weight_scale_2",
    "weight_scale_inv",
    "blocks",
)  # of quantized ones

_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the output that each nibble of a word belongs to, lowest first

Weight = Tensor | Quantized | Blocks
Bits = int | BlockFormat | None


def rows_of(weight: Weight, rows: Tensor | slice) -> Weight:
    return weight[rows] if isinstance(weight, Tensor) else weight.rows(rows)


class StoredMatrix:
    """Integers are handled unsigned throughout: signed codes and zero points both get half their range added."""

    def __init__(self, tensors: TensorFiles, module: str, encoding: Encoding, expert: int | None = None) -> None:
        self._tensors, self._module, self._encoding, self._expert = tensors, module, encoding, expert

    def of_expert(self, expert: int | None) -> "StoredMatrix":
        """One matrix of a stack, whose tensors all have a leading axis of experts."""
        return StoredMatrix(self._tensors, self._module, self._encoding, expert)

    @cached_property
    def bits(self) -> int | BlockFormat:
        """Of the packed form that suits it. A second rounding to 4 bits would lose too much."""
        if self._encoding.form or self._encoding.bits == 8:
            return self._encoding.form or 8
        return 8 if self._runs(self._stored_inputs())[0] % SMALLEST_GROUP else 4

    @property
    def has_shifted_zeros(self) -> bool:
        """Symmetric GPTQ's are the middle code. Stored as one version under the other's label, all are one off."""
        if not (self._encoding.packing.startswith("gptq") and self._encoding.symmetric):
            return False
        words = self._read("qzeros")
        neighbour = (1 << self._encoding.bits - 1) + (1 if self._encoding.packing == "gptq_v1" else -1)
        return words.dtype == torch.int32 and bool((self._gptq_zeros(words) == neighbour).all())

    def read(self, shape: tuple[int, ...], *, as_codes: bool) -> Weight:
        """Float32, unless codes are wanted and a packed form can keep them."""
        if len(shape) != 2:
            raise StartupError(f"{self._module} is stored quantized, which is not supported for such a module")
        (outputs, inputs), encoding = shape, self._encoding
        if encoding.form:
            blocks = self._blocks(encoding.form, outputs, inputs)
            return blocks if as_codes and blocks.inputs == inputs else blocks.dequantize()[:, :inputs]
        grid = -(-outputs // (encoding.block[0] or outputs)), -(-inputs // (encoding.block[1] or inputs))
        readers = {"plain": self._plain, "compressed-tensors": self._compressed, "awq": self._awq}
        values, scales, zeros = readers.get(encoding.packing, self._gptq)(outputs, inputs, grid)
        if len(scales) != outputs:
            rows = torch.arange(outputs) // (encoding.block[0] or outputs)
            scales, zeros = scales[rows], zeros[rows]
        run, groups, order = self._runs(inputs)
        if groups.min() < 0 or groups.max() >= scales.shape[1]:
            raise StartupError(f"{self._module} puts inputs in groups that it has no scales for")

        keepable = as_codes and run % SMALLEST_GROUP == 0
        if values.dtype == torch.float8_e4m3fn:
            codes = values.contiguous().view(torch.uint8)
            weight = Quantized(8, codes, scales[:, groups], zeros[:, groups], True, encoding.block_rows(outputs))
            return weight if keepable else weight.dequantize()
        if order is not None:
            weight = Quantized(4, values.index_select(1, order), scales[:, groups], zeros[:, groups], order=order)
            return weight if keepable else weight.dequantize()
        if keepable and not encoding.is_float and (encoding.bits == 4 or (zeros == 128).all()):
            return Quantized(encoding.bits, values.contiguous(), scales[:, groups], zeros[:, groups])
        return _dequantize(values, scales, None if encoding.is_float else zeros, groups)

    def _runs(self, inputs: int) -> tuple[int, Tensor, Tensor | None]:
        """A row as equal runs of inputs that share a scale: their length, each one's group, and the inputs' order."""
        group, order = self._encoding.block[1] or inputs, None
        in_order = torch.arange(inputs) // group
        if name := self._first_of("g_idx", "weight_g_idx"):
            stored = self._read(name, (inputs,)).long()
            if not torch.equal(stored, in_order) and (stored != -1).any():  # all -1 stands for no reordering
                order = stored.argsort(stable=True).int()
                if self._encoding.bits != 4 or not torch.equal(stored[order], in_order):
                    return 1, stored, None
        run = math.gcd(group, inputs)  # the last group may be short
        return run, in_order[::run], order

    def _stored_inputs(self) -> int:
        if self._encoding.packing == "compressed-tensors":
            return int(self._read("weight_shape").flatten()[-1])
        if self._encoding.packing == "plain":
            return self._read("weight").shape[-1]
        return self._read("qweight").shape[-2] * (1 if self._encoding.packing == "awq" else 32 // self._encoding.bits)

    def _blocks(self, form: BlockFormat, outputs: int, inputs: int) -> Blocks:
        """With zeros after the last input, if the packed form has no such width."""
        group = self._encoding.block[1] or form.group
        grid, width = (outputs, inputs // group), inputs * form.bits // 8
        if self._first_of("blocks"):
            codes, scales = self._read("blocks", (*grid, group // 2)).flatten(1), self._read("scales", grid)
        else:
            names = self._first_of("weight_packed") or "weight", self._scales_name
            # ModelOpt leaves a stack of experts transposed if the model has it so.
            shapes = [(width, outputs), grid[::-1]]
            if self._expert is not None and [self._read(name).shape for name in names] == shapes:
                codes, scales = (self._read(name).T for name in names)
            else:
                codes, scales = self._read(names[0], (outputs, width)), self._read(names[1], grid)
        code_types = (torch.float8_e4m3fn,) if form.is_float else (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
        scale_types = (torch.float8_e4m3fn,) if form == NVFP4 else (torch.uint8, torch.float8_e8m0fnu)
        if inputs % group or codes.dtype not in code_types or scales.dtype not in scale_types:
            raise StartupError(f"{self._module} is not stored as bytes of {form.name}, in whole groups of {group}")
        codes, scales = codes.view(torch.uint8), scales.view(torch.uint8).repeat_interleave(group // form.group, 1)
        if spare := -inputs % SMALLEST_GROUP:
            codes, scales = pad(codes, (0, spare * form.bits // 8)), pad(scales, (0, spare // form.group))
        return Blocks.from_bytes(form, codes, scales, self._factor(outputs) if form == NVFP4 else None)

    def _factor(self, outputs: int) -> Tensor:
        """ModelOpt's scale for the whole tensor multiplies, and compressed-tensors' divides."""
        if not (name := self._first_of("weight_scale_2", "weight_global_scale")):
            raise StartupError(f"{self._module} is stored as NVFP4, with no weight_scale_2 or weight_global_scale")
        factor = self._read(name).float().flatten()
        factor = factor if name == "weight_scale_2" else 1 / factor
        if len(factor) not in (1, outputs) or not factor.isfinite().all():
            raise StartupError(f"{self._module}.{name} is not one finite scale, or one for each output")
        return factor

    # Each of these returns values [outputs, inputs], then float32 scales and uint8 zero points, shaped like `grid`.

    def _plain(self, outputs: int, inputs: int, grid: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
        values, is_float = self._read("weight", (outputs, inputs)), self._encoding.is_float
        if values.itemsize != 1 or not (values.is_floating_point() if is_float else values.dtype == torch.int8):
            raise StartupError(f"{self._module}.weight is stored as {values.dtype}, against what config.json says")
        scales = self._scales(self._scales_name, grid)
        return values if is_float else self._unsigned(values), scales, self._zero_points(scales)

    def _compressed(self, outputs: int, inputs: int, grid: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
        values = self._split(self._words("weight_packed", outputs, self._word_count(inputs)))[:, :inputs]
        scales = self._scales("weight_scale", grid)
        return values, scales, self._zero_points(scales)

    def _gptq(self, outputs: int, inputs: int, grid: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
        values = self._split(self._words("qweight", self._word_count(inputs), outputs).T)[:, :inputs]
        zeros = self._gptq_zeros(self._words("qzeros", grid[1], self._word_count(outputs)))[:, :outputs].T
        if self.has_shifted_zeros:
            zeros = torch.full_like(zeros, 1 << self._encoding.bits - 1)
        return values, self._read("scales", grid[::-1]).T.float(), zeros

    def _gptq_zeros(self, words: Tensor) -> Tensor:
        if self._encoding.packing == "gptq_v1":  # each is stored less 1, and a 0 has borrowed from its neighbour
            words = words + (0x11111111 if self._encoding.bits == 4 else 0x01010101)
        return self._split(words)

    def _awq(self, outputs: int, inputs: int, grid: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
        def split(name: str, rows: int) -> Tensor:
            words = self._words(name, rows, self._word_count(outputs)).T.contiguous()
            codes = torch.empty(len(words), 8, rows, dtype=torch.uint8)
            for place, output in enumerate(_AWQ_ORDER):
                codes[:, output] = (words >> 4 * place).bitwise_and_(15)
            return codes.flatten(0, 1)[:outputs]

        return split("qweight", inputs), self._read("scales", grid[::-1]).T.float(), split("qzeros", grid[1])

    def _scales(self, name: str, grid: tuple[int, int]) -> Tensor:
        scales = self._read(name)
        scales = torch.exp2(scales - 127.0) if scales.dtype == torch.uint8 else scales.float()  # a bare exponent
        scales = scales[:, 0, :, 0] if scales.ndim == 4 else scales  # ModelOpt keeps the axes that it reduced
        if scales.numel() == 1:  # an FP8 config does not say whether it is for the tensor or for each output
            return scales.reshape(1, 1).expand(grid)
        if (scales[:, None] if scales.ndim == 1 else scales).shape != grid:
            found = f"{self._module}.{name} has shape {list(scales.shape)}"
            raise StartupError(f"{found}, but config.json calls for {list(grid)}")
        return scales.view(grid)

    def _zero_points(self, scales: Tensor) -> Tensor:
        rows, columns = scales.shape
        if self._encoding.symmetric:
            return self._unsigned(torch.zeros(rows, columns, dtype=torch.int8))
        zeros = self._read("weight_zero_point")
        if zeros.dtype == torch.int8 and zeros.numel() == scales.numel():
            return self._unsigned(zeros.reshape(rows, columns))
        return self._split(self._words("weight_zero_point", self._word_count(rows), columns).T)[:, :rows].T

    def _unsigned(self, signed: Tensor) -> Tensor:
        return signed.view(torch.uint8) + (1 << self._encoding.bits - 1)

    def _split(self, words: Tensor) -> Tensor:
        """Each row's words as the codes that fill them, lowest bits first."""
        octets = words.flatten().view(torch.uint8).view(len(words), -1)
        return octets if self._encoding.bits == 8 else split_nibbles(octets)

    def _word_count(self, codes: int) -> int:
        return -(-codes * self._encoding.bits // 32)

    def _words(self, name: str, *shape: int) -> Tensor:
        words = self._read(name, shape)
        if words.dtype != torch.int32:
            raise StartupError(f"{self._module}.{name} is stored as {words.dtype}, not as torch.int32")
        return words

    @property
    def _scales_name(self) -> str:
        """All of these multiply."""
        return self._first_of("weight_scale_inv", "weight_scale", "scale") or "weight_scale"

    def _first_of(self, *names: str) -> str | None:
        return next((name for name in names if f"{self._module}.{name}" in self._tensors), None)

    def _read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        return self._tensors.read(f"{self._module}.{name}", shape, self._expert)


def _dequantize(values: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor) -> Tensor:
    weight, step = torch.empty(values.shape), max(1, SLAB // values.shape[1])
    for slab in (slice(start, start + step) for start in range(0, len(values), step)):
        part, factors = values[slab], scales[slab]
        runs, group_of = weight[slab].copy_(part).view(len(part), len(groups), -1), groups.expand(len(part), -1)
        if zeros is not None:
            runs -= zeros[slab].float().gather(1, group_of)[..., None]
        runs *= factors.gather(1, group_of)[..., None]
    return weight
