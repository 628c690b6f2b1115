"""Records the modules' forward pass as calls on fixed buffers, so that a replay runs none of their Python.

Their torch operations are noted between our kernels. Views and what nothing reads fall away, and the temporaries are
then laid out in one buffer, each for as long as it is needed.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from spillgate.kernels.interface import Kernels
from spillgate.kernels.tracing import Call, Tracer

aten = torch.ops.aten
unwatched: Callable[[], Any] = _disable_current_modes
_ALIGNMENT = 256
_COPIES = aten._to_copy.default, aten.clone.default
_EMPTIES = aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided


class _Watch(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds


class Trial(_Watch):
    """Notes what a pass does. One can be recorded if it does the same for any tokens and positions."""

    def __init__(self, tokens: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[object] = []
        self.reads_values = False  # whether its Python sees anything that depends on the tokens
        self._derived = {_storage(tokens): tokens}  # they are kept, so that no address is used again

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, given = op(*args, **kwargs or {}), list(_tensors((args, kwargs)))
        is_derived, made = any(_storage(each) in self._derived for each in given), list(_tensors(result))
        self._derived |= {_storage(each): each for each in made if is_derived and each.numel()}
        by_integers = op is aten.index.Tensor and all(each.dtype != torch.bool for each in given[1:])
        by_mask = op.overloadpacket in (aten.index_put, aten.index_put_) and given[1].dtype == torch.bool
        is_shaped_by_values = by_mask or (torch.Tag.dynamic_output_shape in op.tags and not by_integers)
        self.reads_values |= is_shaped_by_values or (is_derived and not made)
        self.steps.append((op, [each for each in tree_leaves((args, kwargs, result)) if not isinstance(each, Tensor)]))
        return result


class HostReads(TorchFunctionMode):
    """Catches the two ways of reading a tensor that pass the dispatcher by."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._trial.reads_values |= func in (Tensor.tolist, Tensor.numpy)
        return func(*args, **kwargs or {})


@dataclass(frozen=True)
class _Operation:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    made: list[Tensor]  # none if it works in place


class _Tape(_Watch):
    def __init__(self, entries: list[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.temporaries: dict[int, Tensor] = {}
        self._entries = entries

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = aten.clone.default if op is aten.lift_fresh.default else op  # it may be written to
        result, given = op(*args, **kwargs or {}), set(map(_storage, _tensors((args, kwargs))))
        made = [each for each in _tensors(result) if _storage(each) not in given]
        self.temporaries |= {_storage(each): each for each in made}
        if op.overloadpacket in _EMPTIES:
            return result.zero_()  # no kernel runs now, and the modules may take indices from what it would write
        if made or op._schema.is_mutable:
            self._entries.append(_Operation(op, args, kwargs or {}, made))
        return result


class Recorder:
    """Its recordings share their temporaries' buffer, so the largest should come first."""

    def __init__(self, all_rows: Tensor) -> None:
        self._all_rows, self._buffer = all_rows, all_rows.new_empty(0, dtype=torch.uint8)

    def record(self, kernels: Kernels, run: Callable[[Kernels], None]) -> None:
        """`kernels` is the tracer of a step that is being recorded."""
        with unwatched():
            tracer: Any = Tracer(kernels)
            with _Tape(tracer.calls) as tape:
                run(tracer)
            entries = _in_long_runs([self._natively(each) for each in _needed(tracer.calls, tape.temporaries)])
            offsets, size = _lay_out(entries, tape.temporaries)
            if size > len(self._buffer):
                self._buffer = self._buffer.new_zeros(size)
            calls = [_as_call(_moved(entry, partial(self._place, offsets))) for entry in entries]
        for call in calls:
            call.launch(kernels)

    def _natively(self, entry: Any) -> Any:
        """On a CPU, a sum is a kernel that gives the same bits. The kernels on both its sides then run as one."""
        if isinstance(entry, Call):
            return entry
        operands = [*entry.made, *entry.args]
        if entry.op is aten.add.Tensor and not entry.kwargs and all(_is_like(each, operands[0]) for each in operands):
            return Call("spread", (*(each.view(len(each), -1) for each in operands), None, self._all_rows))
        return entry

    def _place(self, offsets: dict[int, int], tensor: Tensor) -> Tensor:
        if (offset := offsets.get(_storage(tensor))) is None or tensor.device != self._buffer.device:
            return tensor
        start = offset // tensor.itemsize + tensor.storage_offset()
        return self._buffer.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), start)


def _needed(entries: list[Any], temporaries: dict[int, Tensor]) -> list[Any]:
    kept, read = [], set[int]()
    for entry in reversed(entries):
        if isinstance(entry, _Operation):
            written = set(map(_storage, entry.made or _tensors(entry)))
            if written <= temporaries.keys() and not written & read:
                continue
        kept.append(entry)
        read.update(map(_storage, _tensors(entry)))
    return kept[::-1]


def _in_long_runs(entries: list[Any]) -> list[Any]:
    """A CPU pays for each change between kernels and torch, so an entry overtakes a run that it shares nothing with."""
    runs: list[tuple[bool, list[Any], set[int]]] = []
    for entry in entries:
        is_kernel, storages = isinstance(entry, Call) and entry.kernel != "call", set(map(_storage, _tensors(entry)))
        overtakes = len(runs) > 1 and runs[-1][0] != is_kernel and not storages & runs[-1][2]
        if not (overtakes or (runs and runs[-1][0] == is_kernel)):
            runs.append((is_kernel, [], set()))
        _, run, touched = runs[-1 - overtakes]
        run.append(entry)
        touched |= storages
    return [entry for _, run, _ in runs for entry in run]


def _lay_out(entries: list[Any], temporaries: dict[int, Tensor]) -> tuple[dict[int, int], int]:
    """Each temporary takes the first gap that fits it, until its last use."""
    uses = [[key for key in map(_storage, _tensors(entry)) if key in temporaries] for entry in entries]
    last = {key: at for at, keys in enumerate(uses) for key in keys}
    offsets: dict[int, int] = {}
    alive: dict[int, tuple[int, int]] = {}
    peak = _ALIGNMENT
    for at, keys in enumerate(uses):
        for key in (key for key in keys if key not in offsets):
            start, size = 0, -(-temporaries[key].untyped_storage().nbytes() // _ALIGNMENT) * _ALIGNMENT
            for begin, end in sorted(alive.values()):
                start = start if begin - start >= size else max(start, end)
            offsets[key], alive[key], peak = start, (start, start + size), max(peak, start + size)
        alive = {key: span for key, span in alive.items() if last[key] > at}
    return offsets, peak


def _is_like(value: object, out: Tensor) -> bool:
    is_plain = isinstance(value, Tensor) and value.is_cpu and value.dtype == torch.float32 and value.is_contiguous()
    return is_plain and cast(Tensor, value).shape == out.shape and out.ndim > 1 and out.numel() > 0


def _as_call(entry: Any) -> Call:
    if isinstance(entry, Call):
        return entry
    op, args, kwargs, made = entry.op, entry.args, entry.kwargs, entry.made
    if not made:
        return Call("call", (partial(op, *args, **kwargs),))
    if op in _COPIES and args[0].device == made[0].device:
        return Call("call", (partial(made[0].copy_, args[0]),))
    if op in _COPIES:  # a constant from the host, which a CUDA Graph could not copy
        return Call("call", (partial(made[0].copy_, args[0].to(made[0].device)),))
    name = op.overloadpacket.__name__
    if function := getattr(torch._C._VariableFunctions, name, None) or getattr(torch._C._nn, name, None):
        direct = partial(function, *args, **kwargs, out=made[0] if len(made) == 1 else tuple(made))
        with suppress(TypeError, RuntimeError):  # not every operation can be told where to write
            if not any(each.dtype in (torch.int32, torch.int64) for each in _tensors(args)):
                direct()
                return Call("call", (direct,))
    return Call("call", (_run_and_copy, partial(op, *args, **kwargs), made))


def _run_and_copy(run: Callable[[], Any], made: list[Tensor]) -> None:
    result = run()
    for out, each in zip(made, [result] if isinstance(result, Tensor) else result, strict=True):
        out.copy_(each)


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict) or is_dataclass(value):
        for each in (
            value if isinstance(value, list | tuple) else (value if isinstance(value, dict) else vars(value)).values()
        ):
            yield from _tensors(each)


def _moved(value: Any, place: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return place(value)
    if type(value) in (list, tuple):
        return type(value)(_moved(each, place) for each in value)
    if isinstance(value, dict):
        return {name: _moved(each, place) for name, each in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{each.name: _moved(getattr(value, each.name), place) for each in fields(value)})
    return value
