"""The hardware, apart from kernels: memory, ordered asynchronous execution, and graph capture."""

import torch

from spillgate.engine.devices.base import Device
from spillgate.engine.devices.cpu import CpuDevice
from spillgate.engine.devices.cuda import CudaDevice, require_driver
from spillgate.engine.errors import StartupError


def open_device(name: str, place: int | None = None, places: int = 1) -> Device:
    """With several ranks on this machine, this one is at `place` of so many."""
    if name == "auto":
        require_driver()
    on_gpu = name == "cuda" or (name == "auto" and torch.cuda.is_available())
    return CudaDevice(place) if on_gpu else CpuDevice(places)


def require_gpus(name: str, ranks: int) -> None:
    if name != "cpu" and 0 < (visible := torch.cuda.device_count()) < ranks:
        raise StartupError(f"{ranks} ranks on this machine need a GPU each, but it has {visible}")
