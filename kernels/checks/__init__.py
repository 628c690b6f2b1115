"""Holds a back end to the reference on seeded inputs: at start-up, in `spillgate doctor`, and in the tests."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from spillgate.kernels.checks import (
    adapters,
    compressed,
    expert_slots,
    layers,
    moe,
    published,
    recurrent,
    sampling,
    sparse,
    striped,
    variants,
)
from spillgate.kernels.checks.rig import Recorder, Rig, slot_header
from spillgate.kernels.interface import Kernels
from spillgate.kernels.reference import ReferenceKernels
from spillgate.kernels.shapes import Shapes

# The largest error allowed, relative to an output's largest value: a few roundings in the coarsest type involved.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_ROUNDED_ATTENTION = 1e-2  # its queries and weights pass through bfloat16, though its output does not

__all__ = [
    "CHECKS",
    "SLOT_CHECKS",
    "SPARSE_CHECKS",
    "STRIPED_CHECKS",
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
STRIPED_CHECKS = _checks_in(striped)
VARIANT_CHECKS = _checks_in(variants, adapters, compressed, published, recurrent)
SLOT_CHECKS = _checks_in(expert_slots)  # for a model whose experts are offloaded


class MismatchError(Exception):
    """A kernel disagrees with the reference."""


def check(name: str, kernels: Kernels, shapes: Shapes, device: torch.device, record: Recorder) -> float:
    """Run one of the checks. Returns its largest relative error, or raises MismatchError if that is too large."""
    activations = kernels.activation_dtype(shapes.dtype)
    case = (CHECKS | SPARSE_CHECKS | STRIPED_CHECKS | SLOT_CHECKS | VARIANT_CHECKS)[name]
    got, expected = (
        [output.cpu() for output in case(Rig(each, shapes, activations, device, record))]
        for each in (kernels, ReferenceKernels())
    )
    rounds = kernels.rounds_to_bf16 and shapes.dtype == torch.bfloat16 and name.startswith("attend")
    return compare(name, got, expected, _ROUNDED_ATTENTION if rounds else 0)


def compare(name: str, got: list[Tensor], expected: list[Tensor], least_tolerance: float = 0) -> float:
    worst = 0.0
    for index, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        error = float((ours.double() - theirs.double()).abs().max() / theirs.double().abs().max().clamp(min=1e-30))
        allowed = max(TOLERANCES.get(theirs.dtype, 0), least_tolerance)
        if not error <= allowed:  # a NaN fails too
            raise MismatchError(f"{name}: output {index} is off by {error:.1e} of its range; {allowed:.0e} is allowed")
        worst = max(worst, error)
    return worst
