"""The C++ kernels, for the best instruction set that this CPU has."""

import importlib
from abc import update_abstractmethods
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from spillgate.kernels.interface import Kernels, Replay, UnavailableError
from spillgate.kernels.quantized import QuantFormat, Quantized
from spillgate.kernels.shapes import Shapes
from spillgate.kernels.slots import HEADER, SCORE
from spillgate.kernels.tracing import Call, trace
from spillgate.kernels.types import (
    Matrix,
)


def instruction_sets() -> list[str]:
    """Those that this CPU can run, best first."""
    try:
        return list(_native("portable").runnable())
    except ImportError as error:
        raise UnavailableError(f"the C++ kernels are not built ({error}); install the package with pip") from error


def _native(instruction_set: str) -> ModuleType:
    # torch is already loaded, so the module binds to torch's OpenMP runtime rather than starting a second one.
    module = importlib.import_module(f"spillgate.kernels.cpu._{instruction_set}")
    if (HEADER.itemsize, SCORE.itemsize) != module.RECORD_SIZES:
        raise ImportError("the compiled kernels do not match this source")
    return module


class CpuKernels(Kernels):
    def __init__(self, instruction_set: str | None = None) -> None:
        super().__init__()
        instruction_set = instruction_set or instruction_sets()[0]
        self._native = _native(instruction_set)
        self._threads = torch.get_num_threads()
        self.name = f"cpu-{instruction_set}"

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def packed_shape(self, outputs: int, inputs: int) -> tuple[int, ...]:
        return -(-outputs // self._native.PANEL), inputs, self._native.PANEL

    def pack(self, matrix: Matrix, weight: Tensor) -> None:
        self._run("pack", matrix, weight.to(matrix.data.dtype).contiguous())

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
            parts += (
                [partial(each.args[0], *each.args[1:]) for each in calls]
                if in_python
                else [_Program(self._native, calls, self._threads)]
            )

        def replay() -> None:
            for part in parts:
                part()

        return replay

    def _run(self, kernel: str, *args: Any) -> None:
        _Program(self._native, [Call(kernel, args)], self._threads)()


def _forward_to_native(name: str) -> Callable[..., None]:
    return lambda self, *args: self._run(name, *args)


for _name in CpuKernels.__abstractmethods__:  # every kernel is the C++ function of its name
    setattr(CpuKernels, _name, _forward_to_native(_name))
update_abstractmethods(CpuKernels)  # type: ignore[type-abstract]

# How many arguments those kernels have in C++ whose last, a scratch, serves only a GPU.
_BEFORE_SCRATCH = {"linear": 5, "grouped_linear": 5, "attend_latent": 7, "score_summaries": 7}
_BEFORE_SCRATCH |= {"select": 6, "attend_selected": 6}


class _Program:
    """Runs its calls in one parallel region, without the GIL."""

    def __init__(self, native: ModuleType, calls: Sequence[Call], threads: int) -> None:
        self._calls = calls  # the native program only borrows their tensors
        self._threads = threads
        self._program = native.Program()
        for call in calls:
            getattr(self._program, call.kernel)(*call.args[: _BEFORE_SCRATCH.get(call.kernel)])

    def __call__(self) -> None:
        self._program.run(self._threads)


def load(device: torch.device, shapes: Shapes) -> Kernels:
    return CpuKernels()  # type: ignore[abstract]
