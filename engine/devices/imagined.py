"""Devices to plan for. They have a size and the real ones' defaults, and their memory is only counted."""

import torch
from torch import Tensor

from spillgate.engine.devices import machine
from spillgate.engine.devices.base import Device
from spillgate.engine.devices.cpu import CpuDevice
from spillgate.engine.devices.cuda import LARGE_CARD, CudaDevice, tune_for
from spillgate.engine.errors import StartupError


class ImaginedDevice(Device):
    memory: int
    _taken, _tenants = 0, 1

    def allocate(self, size: int) -> Tensor:
        self._taken += size * self._tenants
        return torch.empty(size, dtype=torch.uint8, device="meta")

    def available_memory(self) -> int:
        return self.memory - self._taken


class ImaginedCpu(ImaginedDevice, CpuDevice):
    def __init__(self, memory: int, ranks: int = 1) -> None:
        super().__init__(ranks)
        self.name, self.memory = "CPU", memory


class ImaginedGpu(ImaginedDevice, CudaDevice):
    torch_device = torch.device("cuda")

    def __init__(self, memory: int, processors: int, capability: int) -> None:
        self.name, self.processors, self.capability = f"GPU (sm_{capability})", processors, capability
        self.memory = self._total = self._free_at_start = memory
        self.tuning = tune_for(memory, capability // 10)


def imagine(kind: str, memory: int | None, ranks: int = 1) -> ImaginedDevice:
    """Given `memory`, "auto" is a GPU. Without, the device is this machine's. Ranks share a CPU."""
    if kind == "cpu" or (kind == "auto" and memory is None and not torch.cuda.is_available()):
        return ImaginedCpu(memory or machine.available_memory(), ranks)
    if memory:
        return ImaginedGpu(memory, 132, 90) if memory >= LARGE_CARD else ImaginedGpu(memory, 128, 89)  # H100, RTX 4090
    if not torch.cuda.is_available():
        raise StartupError("there is no GPU here to take a size from; give --device-memory")
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    return ImaginedGpu(card.total_memory, card.multi_processor_count, 10 * card.major + card.minor)
