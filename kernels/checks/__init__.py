"""Holds a back end to the reference on seeded inputs: at start-up, in `spillgate doctor`, and in the tests."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from spillgate.kernels.checks import layers, moe, recurrent, sampling, sparse, variants
from spillgate.kernels.checks.rig import Recorder, Rig, slot_header
from spillgate.kernels.interface import Kernels
from spillgate.kernels.reference import ReferenceKernels
from spillgate.kernels.shapes import Shapes

# The largest error allowed, relative to an output's largest value: a few roundings in the coarsest type involved.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}

__all__ = [
    "CHECKS",
    "SPARSE_CHECKS",
    "VARIANT_CHECKS",
    "MismatchError",
    "Rig",
    "check",
    "compare",
    "slot_header",
]


def _checks_in(*modules: ModuleType) -> dict[str, Callable[[Rig], list[Tensor]]]:
    cases = (case for module in modules for case in vars(module).items())
    return {name.removeprefix("check_"): case for name, case in cases if name.startswith("check_")}


CHECKS = _checks_in(layers, moe, sampling)  # for every model
SPARSE_CHECKS = _checks_in(sparse)
VARIANT_CHECKS = _checks_in(variants, recurrent)


class MismatchError(Exception):
    """A kernel disagrees with the reference."""


def check(name: str, kernels: Kernels, shapes: Shapes, device: torch.device, record: Recorder) -> float:
    """Run one of the checks. Returns its largest relative error, or raises MismatchError if that is too large."""
    activations = kernels.activation_dtype(shapes.dtype)
    case = (CHECKS | SPARSE_CHECKS | VARIANT_CHECKS)[name]
    got, expected = (
        [output.cpu() for output in case(Rig(each, shapes, activations, device, record))]
        for each in (kernels, ReferenceKernels())
    )
    return compare(name, got, expected)


def compare(name: str, got: list[Tensor], expected: list[Tensor]) -> float:
    worst = 0.0
    for index, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        error = float((ours.double() - theirs.double()).abs().max() / theirs.double().abs().max().clamp(min=1e-30))
        if not error <= (allowed := TOLERANCES.get(theirs.dtype, 0)):  # a NaN fails too
            raise MismatchError(f"{name}: output {index} is off by {error:.1e} of its range; {allowed:.0e} is allowed")
        worst = max(worst, error)
    return worst
