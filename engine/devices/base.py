"""What the runner asks of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from spillgate.kernels.interface import Replay

Wait = Callable[[], None]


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
    # Bytes kept free for what libraries allocate outside the arena. If any do, the worst step is rehearsed first.
    reserve: int = 0
    host_tier_share: float = 0  # of the host memory available
    host_memory: int | None = None  # the most that counts as available, as replicas on other GPUs see the same


class Device(ABC):
    name: str
    identity: str = "cpu"  # the same in every process that can map this device's shared memory
    torch_device: torch.device
    tuning: Tuning

    @abstractmethod
    def allocate(self, size: int) -> Tensor:
        """`size` zeroed bytes on the device."""

    def vacate(self, memory: Tensor) -> None:  # noqa: B027
        """Give back what `allocate` returned, but keep its addresses."""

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

    @abstractmethod
    def close(self) -> None: ...
