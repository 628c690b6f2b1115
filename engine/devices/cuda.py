"""An NVIDIA GPU. Every call into torch.cuda that the engine makes is here."""

import logging
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from spillgate.engine.devices import machine
from spillgate.engine.devices.base import Device, Tuning, Wait, is_out_of_memory
from spillgate.engine.devices.host_memory import Pins
from spillgate.engine.errors import StartupError
from spillgate.kernels.interface import Replay

if TYPE_CHECKING:
    from spillgate.engine.devices.cuda_memory import Span

logger = logging.getLogger(__name__)

LARGE_CARD = 70 << 30
_LEAST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version


def tune_for(memory: int, generation: int, host_memory: int | None = None) -> Tuning:
    """`generation` is the compute capability's major number, and `host_memory` is this GPU's share of the host's."""
    is_large = memory >= LARGE_CARD and generation >= 9
    step_tokens = 8192 if is_large else 2048
    return Tuning(
        backends=("flashinfer", "triton"),  # the reference waits for the device in every kernel
        sequences=1024 if is_large else 256,
        step_tokens=step_tokens,
        prefill_beside_streams=step_tokens // 4,
        has_bfloat16=generation >= 8,
        largest_recording=2048,
        reserve=256 << 20,
        host_tier_share=1 / 3,
        host_memory=host_memory,
    )


def require_driver() -> None:
    """A GPU that NVML lists and CUDA cannot use is no reason to serve on the CPU."""
    if torch.version.cuda and not torch.cuda.is_available() and torch.cuda.device_count():
        least = _LEAST_DRIVERS.get(torch.version.cuda.partition(".")[0])
        raise StartupError(
            f"there is a GPU, but CUDA {torch.version.cuda}, which this torch is built for, cannot use it. It needs "
            f"{f'NVIDIA driver {least} or later' if least else 'a newer NVIDIA driver'}; `nvidia-smi` shows yours. "
            "Upgrade that, or install a torch for an older CUDA; for the CPU, pass --device cpu"
        )


class CudaDevice(Device):
    """Jobs run in the caller's thread, as their kernels only join the current stream."""

    granule = 32 << 20
    _is_sibling = False

    def __init__(self, index: int | None = None) -> None:
        require_driver()
        if not torch.cuda.is_available():
            cause = "this torch was built without CUDA" if torch.version.cuda is None else "no GPU is visible"
            raise StartupError(
                f"cannot use CUDA: {cause}. With Docker, pass --gpus all; for the CPU, pass --device cpu"
            )
        if index is not None:
            torch.cuda.set_device(index)
        self.torch_device = torch.device("cuda", torch.cuda.current_device())
        card = torch.cuda.get_device_properties(self.torch_device)
        self.name = f"{card.name} (sm_{card.major}{card.minor})"
        self.identity = f"GPU-{card.uuid}"
        self.tuning = tune_for(card.total_memory, card.major, machine.memory_for_each_gpu(torch.cuda.device_count()))
        if card.major < 8:
            logger.warning("The %s is older than Ampere, so attention gets no tensor cores and is slow", self.name)
        self._pins: list[Pins] = []
        self._side = threading.local()  # each copying thread has a stream
        self._spans: WeakValueDictionary[int, Span] = WeakValueDictionary()  # by address
        try:
            self._capture_stream = torch.cuda.Stream()
            self._free_at_start, self._total = torch.cuda.mem_get_info()
        except RuntimeError as error:  # the card is full, or set aside for another process
            raise StartupError(f"cannot use the {self.name}: {str(error).splitlines()[0]}") from error

    def sibling(self) -> Device:
        """It captures on a stream of its own, as a graph that goes takes its stream's cuBLAS workspace along."""
        if not self._has_spans:
            raise StartupError(f"the {self.name} cannot give memory back under recorded steps, so it holds one model")
        sibling = CudaDevice(self.torch_device.index)
        sibling._is_sibling = True
        return sibling

    def reserve(self, size: int) -> Tensor:
        span = self._new_span(size)
        span.fill(0, 1)  # torch asks the driver whose the address is
        return span.tensor()

    def allocate(self, size: int) -> Tensor:
        if not self._has_spans:
            return torch.zeros(size, dtype=torch.uint8, device=self.torch_device)
        span = self._new_span(size)
        span.fill()
        return span.tensor().zero_()

    def vacate(self, memory: Tensor) -> None:
        if span := self._spans.get(memory.untyped_storage().data_ptr()):
            span.empty(at := int(memory.storage_offset()), at + len(memory))

    def reoccupy(self, memory: Tensor) -> None:
        if span := self._spans.get(memory.untyped_storage().data_ptr()):
            span.fill(at := int(memory.storage_offset()), at + len(memory))
            memory.zero_()
            torch.cuda.synchronize(self.torch_device)  # a copy on another stream could overtake the zeroing

    def allocate_shared(self, size: int) -> tuple[Tensor, int]:
        span = self._new_span(size)
        descriptor = span.fill_to_share()
        return span.tensor().zero_(), descriptor

    def seal(self, descriptor: int) -> None:
        torch.cuda.synchronize()

    def map_shared(self, descriptor: int, size: int) -> Tensor:
        span = self._new_span(size)
        span.fill_from(descriptor)
        self._free_at_start += size  # it was taken before we started, but it is ours to count
        return span.tensor()

    def remap_shared(self, memory: Tensor, descriptor: int) -> None:
        span = self._spans[memory.data_ptr()]
        span.empty()
        span.fill_from(descriptor)

    def allocate_staging(self, size: int) -> Tensor:
        # torch's pinned allocator does not reuse a freed block until the copies that read it have run.
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def available_memory(self) -> int:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def allowed_memory(self, share: float | None) -> int:
        return int(self._total * (share or 0.92)) - (self._free_at_start - self.available_memory())

    def submit(self, job: Callable[[], None]) -> Wait:
        failure = None
        try:
            job()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            failure = str(error)  # not the error itself, whose frames hold tensors
        done = torch.cuda.Event(blocking=True)  # a waiting engine leaves its core to the frontend
        done.record()

        def wait() -> None:
            done.synchronize()
            if failure:
                raise torch.OutOfMemoryError(failure)

        return wait

    def current_stream(self) -> Hashable:
        return int(torch.cuda.current_stream().cuda_stream)

    def capture(self, launch: Replay) -> Replay:
        # A first run on the same stream compiles the kernels and makes cuBLAS's workspace, which capture forbids.
        self._capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capture_stream):
            launch()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._capture_stream):  # waits for the whole device first
            launch()
        return _Graph(graph, launch)

    @contextmanager
    def pinned(self, memory: Tensor) -> Iterator[bool]:
        worked = self._pin(memory)
        try:
            yield worked
        finally:
            if worked:
                self._unpin(memory)

    @contextmanager
    def pinned_as_used(self, memory: Tensor) -> Iterator[None]:
        with closing(Pins(memory, self._pin, self._unpin)) as pins:
            self._pins.append(pins)
            yield
            self._pins.remove(pins)

    def copy_aside(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        # No event ties this to the steps' stream: the cache copies only pages that no step in flight writes or awaits.
        if not hasattr(self._side, "stream"):
            torch.cuda.set_device(self.torch_device)  # a new thread begins on GPU 0, and would make a context there
            self._side.stream = torch.cuda.Stream(self.torch_device)
        for pins in self._pins:
            pairs = pins.ready(pairs)
        landed = torch.cuda.Event(blocking=True)
        with torch.cuda.stream(self._side.stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
            landed.record(self._side.stream)
        landed.synchronize()

    def close(self) -> None:
        torch.cuda.synchronize()

    def _pin(self, memory: Tensor) -> bool:
        if int(failure := torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
            logger.warning("The host tier could not be pinned (%s), so its copies will be slower", failure)
            with suppress(RuntimeError):  # CUDA reports the failure once more, at this thread's next launch
                torch.zeros(1, device=self.torch_device).add_(1)
            return False
        return True

    def _unpin(self, memory: Tensor) -> None:
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())

    @cached_property
    def _has_spans(self) -> bool:
        from spillgate.engine.devices.cuda_memory import is_supported  # its library comes with torch's CUDA builds

        return is_supported(self.torch_device.index)

    def _new_span(self, size: int) -> "Span":
        from spillgate.engine.devices.cuda_memory import Span

        if not self._has_spans:
            raise StartupError(f"the {self.name} cannot share its memory between processes")
        span = Span(self.torch_device.index, size, self.granule if self._is_sibling else None)
        self._spans[span.address] = span
        return span


class _Graph:
    def __init__(self, graph: torch.cuda.CUDAGraph, launch: Replay) -> None:
        self._graph = graph
        self._launch = launch  # holds the tensors whose addresses are in the graph

    def __call__(self) -> None:
        self._graph.replay()
