"""Turn a step into the list of kernels that it launches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch.utils._python_dispatch import TorchDispatchMode

K = TypeVar("K")

# Nearly all of a step's ops. Looking into each would double the time that recording takes.
_COMMON_VIEWS = {torch.ops.aten.slice.Tensor, torch.ops.aten.view.default, torch.ops.aten.view.dtype}


class RecordingError(RuntimeError):
    """A step did something that a replay would not repeat."""


@dataclass(frozen=True)
class Call:
    """One launch. It keeps its tensors alive."""

    kernel: str
    args: tuple[Any, ...]

    def launch(self, kernels: object) -> None:
        getattr(kernels, self.kernel)(*self.args)


def trace(kernels: K, step: Callable[[K], None]) -> list[Call]:
    """Nothing is computed, so the step's tensors may be on the meta device."""
    tracer = Tracer(kernels)
    with _ViewsOnly():  # type: ignore[no-untyped-call]
        step(cast(K, tracer))
    return tracer.calls


class Tracer:
    """Stands in for a back end, or for another tracer."""

    def __init__(self, kernels: object) -> None:
        self.calls: list[Call] = []
        self._kernels: object = kernels._kernels if isinstance(kernels, Tracer) else kernels
        bases = type(self._kernels).__mro__
        self._names = {name for base in bases for name in getattr(base, "__abstractmethods__", ())}

    def __getattr__(self, name: str) -> Any:
        if name in self._names or name == "call":
            return lambda *args: self.calls.append(Call(name, args))
        return getattr(self._kernels, name)


class _ViewsOnly(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _COMMON_VIEWS:
            return op(*args, **kwargs or {})
        # A composite op such as reshape counts as a view even when it copies; its parts tell the truth.
        with self:
            parts = op.decompose(*args, **kwargs or {})
        if parts is not NotImplemented:
            return parts
        if not op.is_view or op.name() == "aten::lift_fresh":
            raise RecordingError(f"{op.name()} is not a kernel or a view, so a replay would skip it")
        return op(*args, **kwargs or {})
