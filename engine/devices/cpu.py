"""The CPU as a device."""

import ctypes
import mmap
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
from torch import Tensor

from spillgate.engine.devices import machine
from spillgate.engine.devices.base import Device, Tuning, Wait
from spillgate.kernels.interface import Replay

_HUGE_PAGE = 2 << 20


class CpuDevice(Device):
    """A worker thread plays the part of a GPU's stream. Kernels drop the GIL, so the next step is planned meanwhile."""

    torch_device = torch.device("cpu")

    def __init__(self) -> None:
        threads = max(1, int(min(torch.get_num_threads(), machine.core_quota())))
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
        self._stream = ThreadPoolExecutor(1, thread_name_prefix="spillgate-stream")

    def allocate(self, size: int) -> Tensor:
        return map_memory(size)

    def vacate(self, memory: Tensor) -> None:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(len(memory)), mmap.MADV_DONTNEED)

    def allocate_staging(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def available_memory(self) -> int:
        return machine.available_memory()

    def allowed_memory(self, share: float | None) -> int:
        return int(self.available_memory() * (share or 0.5))

    def submit(self, job: Callable[[], None]) -> Wait:
        return self._stream.submit(job).result

    def current_stream(self) -> Hashable:
        return threading.get_ident()

    def capture(self, launch: Replay) -> Replay:
        return launch

    def copy_aside(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        for target, source in pairs:
            target.numpy()[:] = source.numpy()  # torch would start a second team of threads for it

    def close(self) -> None:
        self._stream.shutdown()


def map_memory(size: int) -> Tensor:
    """Zeroed host memory. The OS supplies each page when it is first written."""
    try:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError from error
    with suppress(AttributeError, OSError):  # huge pages spare the weights' stream its TLB misses
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE
    return memory[start : start + size]
