"""A CPU device that holds interpreted Triton kernels to a GPU's rules for capture and for memory."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from spillgate.engine.devices.base import Device
from spillgate.engine.devices.cpu import CpuDevice

HOST_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}


class GpuRuleError(RuntimeError):
    """What was done would fail, stall or go wrong on a GPU."""


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class StrictDevice(CpuDevice):
    """A capture runs nothing. It keeps each launch with the very arguments that it had, and a replay runs no Python of
    the back end's. With `separate_memory`, the device has only what `allocate` gave, and the host cannot read that.
    """

    copier = Device.copier

    def __init__(self, monkeypatch, separate_memory=False):
        super().__init__()
        self.tuning = replace(self.tuning, largest_recording=4, padding_is_free=False, reserve=1)
        self.replays, self.allows_torch = 0, False  # whether a capture may hold operations of torch that allocate
        self._separate_memory, self._blocks, self._graph = separate_memory, [], None
        interpret = InterpretedFunction.run
        monkeypatch.setattr(
            InterpretedFunction, "run", lambda *args, **options: self.launch(partial(interpret, **options), *args)
        )

    def launch(self, kernel, *args):
        if self._separate_memory and not all(map(self.holds, tensors_in(args))):
            raise GpuRuleError("a kernel was given a tensor in host memory")
        if self._graph is not None:
            self._graph.append(partial(kernel, *args))
            return
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            kernel(*args)

    def holds(self, tensor):
        return any(0 <= tensor.data_ptr() - block.data_ptr() < len(block) for block in self._blocks)

    def allocate(self, size):
        self._blocks.append(super().allocate(size))
        return self._blocks[-1]

    def pinned(self, memory):
        self._blocks.append(memory)  # kernels may read it
        return super().pinned(memory)

    def submit(self, job):
        def watched():
            with self._watching():
                job()

        return super().submit(watched)

    def capture(self, launch):
        launch()
        graph = self._graph = []
        try:
            with self._watching():
                launch()
        finally:
            self._graph = None

        def replay():
            self.replays += 1
            for call in graph:
                self.launch(call)

        return replay

    @contextmanager
    def _watching(self):
        with _Reads(self), _Operations(self):
            yield


class _Reads(TorchFunctionMode):
    def __init__(self, device):
        self.strict = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in HOST_READS and (self.strict._graph is not None or self.strict.holds(args[0])):
            raise GpuRuleError(f"{function.__name__} makes the host wait for the device")
        return function(*args, **kwargs or {})


class _Operations(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.strict = device

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.strict.allows_torch and self.strict._graph is not None and not op.is_view:
            made = op(*args, **kwargs)

            def again():
                for out, each in zip(tensors_in(made), tensors_in(op(*args, **kwargs)), strict=True):
                    out.copy_(each)

            self.strict._graph.append(again)
            return made
        if "out" in kwargs:
            self.strict.launch(lambda out, *inputs: op(*inputs, **kwargs), kwargs["out"], *args)
            return kwargs["out"]
        if self.strict._graph is not None and not op.is_view:
            raise GpuRuleError(f"{op.name()} allocates or waits during a capture")
        return op(*args, **kwargs)
