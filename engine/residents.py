"""Device memory that a sleeping engine gives back. Its addresses stay, so recorded steps outlive a sleep."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from spillgate.engine.devices.base import Device
from spillgate.engine.errors import StartupError
from spillgate.engine.sizing import size


class Resident(Protocol):
    def leave(self) -> None:
        """No step or copy may be in flight, and none may begin until `come_back` has returned. It may be repeated."""

    def come_back(self) -> None:
        """Raises if there is no room, and may then be called again."""


@dataclass(frozen=True)
class OwnMemory:
    device: Device
    memory: Tensor  # all of one `device.allocate`
    refill: Callable[[], object] | None = None

    def leave(self) -> None:
        self.device.vacate(self.memory)
        self.device.available_memory()  # and what the allocator has cached

    def come_back(self) -> None:
        if self.refill:  # a CPU grants any memory, and then kills the process that fills too much of it
            require_room(self.device, len(self.memory))
        self.device.reoccupy(self.memory)
        if self.refill:
            self.refill()
        # This hands back what loading took besides. It also waits for the zeroing, which a copy could else overtake.
        self.device.available_memory()


def require_room(device: Device, needed: int) -> None:
    if needed > (available := device.available_memory()):
        raise StartupError(f"the weights need {size(needed)}, but only {size(available)} is available")
