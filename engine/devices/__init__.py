"""The hardware, apart from kernels: memory, ordered asynchronous execution, and graph capture."""

import torch

from spillgate.engine.devices.base import Device
from spillgate.engine.devices.cpu import CpuDevice
from spillgate.engine.devices.cuda import CudaDevice


def open_device(name: str) -> Device:
    return CudaDevice() if name == "cuda" or (name == "auto" and torch.cuda.is_available()) else CpuDevice()
