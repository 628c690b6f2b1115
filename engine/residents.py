"""Device memory that a sleeping engine gives back. Its addresses stay, so recorded steps outlive a sleep."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from spillgate.engine.devices.base import Device


class Resident(Protocol):
    def leave(self) -> None:
        """No step or copy may be in flight, and none may begin until `come_back` has returned."""

    def come_back(self) -> None:
        """Raises if there is no room, and may then be called again."""


@dataclass(frozen=True)
class OwnMemory:
    device: Device
    memory: Tensor  # all of one `device.allocate`
    refill: Callable[[], object] = lambda: None

    def leave(self) -> None:
        self.device.vacate(self.memory)

    def come_back(self) -> None:
        self.device.reoccupy(self.memory)
        self.refill()
