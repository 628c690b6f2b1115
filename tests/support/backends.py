"""Every back end that a test can ask for by name."""

import pytest

from spillgate.engine.devices import open_device
from spillgate.engine.startup.backends import load_backend
from spillgate.kernels.cpu.backend import CpuKernels, instruction_sets
from spillgate.kernels.interface import UnavailableError

try:
    NATIVE = [f"cpu-{name}" for name in instruction_sets()]
except UnavailableError:
    NATIVE = ["cpu-portable"]

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("triton-cuda", "flashinfer-cuda")]
BACKENDS = [*NATIVE, "triton-cpu", *ON_GPU]


def open_backend(name, shapes):
    """The kernels, and the device that they run on."""
    if name.startswith("cpu-"):
        return CpuKernels(name.removeprefix("cpu-")), open_device("cpu")
    backend, _, device_name = name.partition("-")
    device = open_device(device_name or "cpu")
    try:
        return load_backend(backend, device, shapes), device
    except UnavailableError as error:
        pytest.skip(str(error))
