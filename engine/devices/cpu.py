"""The CPU as a device."""

import ctypes
import os
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from copy import copy

import torch
from torch import Tensor

from spillgate.engine.devices import host_memory, machine
from spillgate.engine.devices.base import Copy, Device, Tuning, Wait
from spillgate.engine.devices.stream import Stream
from spillgate.kernels.interface import Replay

_SOFT_PAUSE = 1


class CpuDevice(Device):
    """A worker thread plays the part of a GPU's stream. Kernels drop the GIL, so the next step is planned meanwhile."""

    torch_device = torch.device("cpu")

    def __init__(self, tenants: int = 1) -> None:
        """So many ranks share this machine's cores and memory."""
        self._tenants, self._threads_before = tenants, torch.get_num_threads()
        cores = torch.get_num_threads() / (1 if "OMP_NUM_THREADS" in os.environ else tenants)  # that is for each
        threads = max(1, int(min(cores, machine.core_quota() / tenants)))
        torch.set_num_threads(threads)
        self.name = f"CPU, {threads} thread{'s' * (threads > 1)}"
        # Matrix products are at full speed by a few dozen rows, so longer steps would only delay streams.
        self.tuning = Tuning(
            backends=("cpu", "reference"),
            sequences=128,
            step_tokens=384,
            prefill_beside_streams=24 * threads,
            speculation="ngram",
            padding_is_free=True,
        )
        self._stream = Stream()

    def sibling(self) -> Device:
        return copy(self)  # with the one stream, as two would fight over the cores

    def allocate(self, size: int) -> Tensor:
        return host_memory.map_memory(size)

    def vacate(self, memory: Tensor) -> None:
        host_memory.vacate(memory)

    def allocate_shared(self, size: int) -> tuple[Tensor, int]:
        descriptor = host_memory.create_shared(size)
        return host_memory.map_shared(descriptor, size, writable=True), descriptor

    def seal(self, descriptor: int) -> None:
        host_memory.seal(descriptor)

    def map_shared(self, descriptor: int, size: int) -> Tensor:
        return host_memory.map_shared(descriptor, size, writable=False)

    def remap_shared(self, memory: Tensor, descriptor: int) -> None:
        host_memory.remap_shared(memory, descriptor)

    def allocate_staging(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def available_memory(self) -> int:
        return machine.available_memory()

    def allowed_memory(self, share: float | None) -> int:
        return int(self.available_memory() * (share or 0.5)) // self._tenants

    def submit(self, job: Callable[[], None]) -> Wait:
        return self._stream.submit(job)

    def copier(self, target: Tensor, source: Tensor) -> Copy:
        # torch would let go of the GIL, and the next kernels would wait until the scheduler's thread gave it back.
        into, out_of = target.numpy().data, source.numpy().data

        def assign(count: int) -> None:
            into[:count] = out_of[:count]

        return assign

    def current_stream(self) -> Hashable:
        return threading.get_ident()

    def capture(self, launch: Replay) -> Replay:
        return launch

    def copy_aside(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        for target, source in pairs:
            target.numpy()[:] = source.numpy()  # torch would start a second team of threads for it

    def settle(self) -> None:
        """End this thread's OpenMP team. With more threads than cores, libgomp puts the stream's to sleep at once."""
        with suppress(OSError, AttributeError):  # another runtime
            ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_SOFT_PAUSE)

    def close(self) -> None:
        self._stream.close()
        torch.set_num_threads(self._threads_before)
