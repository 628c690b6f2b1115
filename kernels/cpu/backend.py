"""The C++ kernels, for the best instruction set that this CPU has."""

import importlib
from abc import update_abstractmethods
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from spillgate.kernels.cpu.topology import numa_nodes
from spillgate.kernels.interface import Form, Kernels, Replay, UnavailableError
from spillgate.kernels.quantized import QuantFormat, Quantized
from spillgate.kernels.shapes import Shapes
from spillgate.kernels.slots import HEADER, SCORE
from spillgate.kernels.tracing import Call, trace
from spillgate.kernels.types import Matrix


def instruction_sets() -> list[str]:
    """Those that this CPU can run, best first."""
    try:
        return list(_native("portable").runnable())
    except ImportError as error:
        raise UnavailableError(f"the C++ kernels are not built ({error}); install the package with pip") from error


def units(instruction_set: str) -> list[str]:
    """The matrix and bf16 instructions that this CPU has and gains by, best first."""
    return list(_native(instruction_set).usable_units())


def _native(instruction_set: str) -> ModuleType:
    # torch is already loaded, so the module binds to torch's OpenMP runtime rather than starting a second one.
    module = importlib.import_module(f"spillgate.kernels.cpu._{instruction_set}")
    if (HEADER.itemsize, SCORE.itemsize) != module.RECORD_SIZES:
        raise ImportError("the compiled kernels do not match this source")
    return module


# The kernels that a unit can serve.
_PRODUCTS = {"linear", "grouped_linear", "slotted_linear"}
_ON_A_UNIT = {*_PRODUCTS, "linear_heads", "attend", "attend_latent", "attend_selected"}


class CpuKernels(Kernels):
    def __init__(self, instruction_set: str | None = None, unit: str | None = None) -> None:
        """`unit` names the matrix or bf16 instructions to use, or with "" none. Both default to the CPU's best."""
        super().__init__()
        self._instruction_set = instruction_set or instruction_sets()[0]
        self._native = _native(self._instruction_set)
        self._unit = next(iter(units(self._instruction_set)), "") if unit is None else unit
        self._team = self._native.Team(torch.get_num_threads(), numa_nodes())
        self.compresses = self._instruction_set == "avx512"  # narrower vectors expand 12 bits too slowly to gain

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"cpu-{self._instruction_set}" + (f"+{self._unit}" if self.rounds_to_bf16 else "")

    @property
    def rounds_to_bf16(self) -> bool:
        return bool(self._unit) and self._unit not in self.fast_paths.failed

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def packed_shape(self, outputs: int, inputs: int) -> tuple[int, ...]:
        return -(-outputs // self._native.PANEL), inputs, self._native.PANEL

    def take_stack(self, take: Callable[..., Tensor], count: int, outputs: int, inputs: int, form: Form) -> Matrix:
        if form != torch.bfloat16:
            return super().take_stack(take, count, outputs, inputs, form)
        pairs = (inputs + -inputs % self._native.PAIR_DEPTH) // 2  # see csrc/pairs.h
        return super().take_stack(take, count, outputs, pairs, torch.int32)

    def pack(self, matrix: Matrix, weight: Tensor) -> None:
        in_pairs = matrix.data.dtype == torch.int32 and weight.is_floating_point()
        weight = weight.to(torch.bfloat16 if in_pairs else matrix.data.dtype)
        self._run("pack", matrix.data, weight.contiguous(), self.compresses)

    def quantize(self, weight: Tensor, form: QuantFormat) -> Quantized:
        scales = torch.empty(len(weight), weight.shape[1] // form.group)
        codes, zeros = (torch.empty(like.shape, dtype=torch.uint8) for like in (weight, scales))
        quantized = Quantized(form.bits, codes, scales, zeros)
        self._run("quantize", quantized, weight.contiguous())
        return quantized

    def record(self, step: Callable[[Kernels], None]) -> Replay:
        parts: list[Replay] = []
        for in_python, run in groupby(trace(self, step), lambda call: call.kernel == "call"):
            calls = list(run)
            parts += [partial(each.args[0], *each.args[1:]) for each in calls] if in_python else [self.program(calls)]

        def replay() -> None:
            for part in parts:
                part()

        return replay

    def program(self, calls: Sequence[Call]) -> "Program":
        on_unit = self._unit and any(call.kernel in _ON_A_UNIT for call in calls) and self.fast_paths.take(self._unit)
        return Program(self._native.Program(self._unit if on_unit else ""), calls, self._team)

    def _run(self, kernel: str, *args: Any) -> None:
        self.program([Call(kernel, args)])()


def _forward_to_native(name: str) -> Callable[..., None]:
    return lambda self, *args: self._run(name, *args)


for _name in CpuKernels.__abstractmethods__:  # every kernel is the C++ function of its name
    setattr(CpuKernels, _name, _forward_to_native(_name))
update_abstractmethods(CpuKernels)  # type: ignore[type-abstract]

# How many arguments those kernels have in C++ whose last, a scratch, serves only a GPU.
_BEFORE_SCRATCH = {"linear": 5, "grouped_linear": 5, "score_summaries": 7}
_BEFORE_SCRATCH |= {"slotted_linear": 6, "select": 6, "linear_heads": 4}


def _by_part(call: Call) -> Iterator[Call]:
    """A product for each part of a matrix that is in several forms."""
    if call.kernel not in _PRODUCTS or not call.args[2].parts:
        yield call
        return
    out, x, weight, *rest = call.args
    at = int(call.kernel != "linear")  # of the bias
    for columns, part, bias in weight.split(out, rest[at] if at < len(rest) else None):
        yield Call(call.kernel, (columns, x, part, *rest[:at], bias, *rest[at + 1 :]))


class Program:
    """Runs its calls in one parallel region, without the GIL."""

    def __init__(self, native: Any, calls: Sequence[Call], team: object) -> None:
        self._native, self._team = native, team
        self._calls = calls  # the native program only borrows their tensors
        for call in chain.from_iterable(map(_by_part, calls)):
            getattr(native, call.kernel)(*call.args[: _BEFORE_SCRATCH.get(call.kernel)])

    @property
    def barriers(self) -> int:
        """How often its threads wait for each other."""
        return int(self._native.barriers())

    def __call__(self) -> None:
        self._native.run(self._team)


def load(device: torch.device, shapes: Shapes) -> Kernels:
    return CpuKernels()  # type: ignore[abstract]
