"""What the engine needs of a device, and of the memory that it gives back to sleep."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from spillgate.engine.errors import StartupError, format_bytes
from spillgate.kernels.interface import Replay

Wait = Callable[[], None]
Copy = Callable[[int], object]


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's own allocator raises OutOfMemoryError; the driver and cuBLAS say it in words."""
    in_words = isinstance(error, RuntimeError) and ("out of memory" in str(error) or "ALLOC_FAILED" in str(error))
    return in_words or isinstance(error, torch.OutOfMemoryError | MemoryError)


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The defaults that suit a device."""

    backends: tuple[str, ...]  # best first
    sequences: int
    step_tokens: int
    prefill_beside_streams: int  # until steps have been timed; a quarter of it is the least from then on
    speculation: str = "none"
    has_bfloat16: bool = True
    largest_recording: int | None = None  # longer steps run eagerly
    padding_is_free: bool = False
    # Bytes kept free for what libraries allocate outside the arena. If any do, the worst step is warmed up first.
    reserve: int = 0
    host_tier_share: float = 0  # of the host memory available
    host_memory: int | None = None  # the most that counts as available, as replicas on other GPUs see the same


class Device(ABC):
    name: str
    identity: str = "cpu"  # the same in every process that can map this device's shared memory
    torch_device: torch.device
    tuning: Tuning
    granule = 2 << 20  # a sibling's memory is given back and taken in multiples of it
    make_room: Callable[[int], None] | None = None  # has other models give way to so many bytes of weights
    budget: int | None = None  # the bytes that a sibling has once all others have given way

    def sibling(self) -> "Device":
        """The same device, for one of several engines. It need not be closed."""
        raise NotImplementedError

    def reserve(self, size: int) -> Tensor:
        """Addresses that are as if vacated."""
        return self.allocate(size)

    @abstractmethod
    def allocate(self, size: int) -> Tensor:
        """`size` zeroed bytes on the device."""

    def vacate(self, memory: Tensor) -> None:  # noqa: B027
        """Give back what `allocate` returned, or a sibling's granules of it, but keep the addresses."""

    def reoccupy(self, memory: Tensor) -> None:  # noqa: B027
        """Put zeroed memory behind vacated addresses."""

    def allocate_shared(self, size: int) -> tuple[Tensor, int]:
        """Like `allocate`, with a file descriptor that the caller owns. Either keeps the memory alive."""
        raise NotImplementedError

    def seal(self, descriptor: int) -> None:  # noqa: B027
        """Call once the shared memory is filled, and before its descriptor is handed out."""

    def map_shared(self, descriptor: int, size: int) -> Tensor:
        """Another process's shared memory, read-only. The descriptor may be closed afterwards."""
        raise NotImplementedError

    def remap_shared(self, memory: Tensor, descriptor: int) -> None:
        """`reoccupy`, for what `map_shared` returned and `vacate` let go of."""
        raise NotImplementedError

    @abstractmethod
    def allocate_staging(self, size: int) -> Tensor:
        """`size` bytes on the host, which the device can copy to and from without blocking."""

    @abstractmethod
    def available_memory(self) -> int: ...

    @abstractmethod
    def allowed_memory(self, share: float | None) -> int:
        """How much more --gpu-memory-utilization lets this process take."""

    @abstractmethod
    def submit(self, job: Callable[[], None]) -> Wait:
        """Run `job`'s kernels and copies after those of earlier jobs. Waiting raises what the job raised."""

    def copier(self, target: Tensor, source: Tensor) -> Copy:
        """What a job calls to copy so many leading elements, between a vector on the device and one in staging."""
        return lambda count: target[:count].copy_(source[:count], non_blocking=True)

    @abstractmethod
    def current_stream(self) -> Hashable:
        """Names the queue that the caller's kernels go to."""

    @abstractmethod
    def capture(self, launch: Replay) -> Replay:
        """The cheapest way to repeat `launch`, which may be run once in the making."""

    def pinned(self, memory: Tensor) -> AbstractContextManager[bool]:
        """Keep host memory ready for quick copies, and for kernels to read. It says whether that worked."""
        return nullcontext(True)

    def pinned_as_used(self, memory: Tensor) -> AbstractContextManager[None]:
        """The same, for `copy_aside` alone: each piece is taken from the system when a copy first needs it."""
        return nullcontext()

    def copy_aside(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """Copy each (target, source) beside the running step, and return when all have landed. Any thread may call."""
        for target, source in pairs:
            target.copy_(source)

    def settle(self) -> None:  # noqa: B027
        """Start-up is over on this thread."""

    @abstractmethod
    def close(self) -> None: ...


class Sleepable(Protocol):
    """Device memory that a sleeping engine gives back. Its addresses stay, so recorded steps outlive a sleep."""

    def release(self) -> None:
        """No step or copy may be in flight, and none may begin until `restore` has returned. It may be repeated."""

    def restore(self) -> None:
        """Raises if there is no room, and may then be called again."""


@dataclass(frozen=True)
class OwnMemory:
    device: Device
    memory: Tensor  # all of one `device.allocate`
    refill: Callable[[], object] | None = None

    def release(self) -> None:
        self.device.vacate(self.memory)
        self.device.available_memory()  # and what the allocator has cached

    def restore(self) -> None:
        if self.refill:  # a CPU grants any memory, and then kills the process that fills too much of it
            require_room(self.device, len(self.memory))
        self.device.reoccupy(self.memory)
        if self.refill:
            self.refill()
        # This hands back what loading took besides. It also waits for the zeroing, which a copy could else overtake.
        self.device.available_memory()


def require_room(device: Device, needed: int) -> None:
    if device.make_room:
        device.make_room(needed)
    if needed > (available := device.available_memory()):
        raise StartupError(f"the weights need {format_bytes(needed)}, but only {format_bytes(available)} is available")


def calm_collector() -> None:
    """Call it once the engine has started."""
    gc.freeze()  # a full collection of torch's objects would stall every stream
    gc.set_threshold(50_000)  # a step's objects are in no cycle, and should be gone before a collection sees them


def collect_frozen_too() -> None:
    """A plain collection passes over whatever was there at a freeze, even if it was dead by then."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()
