"""GPU memory that keeps its address while it is given back or shared, through the driver's virtual-memory calls."""

import sys
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

_BY_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_ON_DEVICE = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE


def is_supported(index: int) -> bool:
    """Some virtual GPUs lack it."""
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    return bool(_call(driver.cuDeviceGetAttribute, attribute, _call(driver.cuDeviceGet, index)))


class Span:
    """A range of addresses, reserved apart from what fills them. It is freed with the last of its tensors.

    That lets a sleeping engine give memory back under its recorded graphs. It also lets one process hand weights to
    another as a file descriptor, which unlike a classic IPC handle maps read-only and outlives its exporter.
    """

    def __init__(self, index: int, size: int, piece: int | None = None) -> None:
        """It is filled and emptied by the `piece`, or else whole."""
        self._index = index
        unit = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        granule = int(_call(driver.cuMemGetAllocationGranularity, self._properties(), unit))
        self._size = -(-max(size, 1) // granule) * granule
        self.address = int(_call(driver.cuMemAddressReserve, self._size, 0, 0, 0))
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 2,
        }
        self._piece = piece or self._size
        self._mapped: dict[int, int] = {}  # sizes, by where they begin

    @property
    def filled(self) -> bool:
        return bool(self._mapped)

    def tensor(self) -> Tensor:
        return torch.as_tensor(self, device=torch.device("cuda", self._index))

    def fill(self, start: int = 0, stop: int = sys.maxsize) -> None:
        for at in range(start, min(max(stop, 1), self._size), self._piece):
            if at not in self._mapped:
                size = min(self._piece, self._size - at)
                self._map(_call(driver.cuMemCreate, size, self._properties(), 0), at, size)

    def fill_to_share(self) -> int:
        """Returns a descriptor. The memory lives until that is closed, and unmapped by all."""
        properties = self._properties()
        properties.requestedHandleTypes = _BY_DESCRIPTOR
        handle = _call(driver.cuMemCreate, self._size, properties, 0)
        descriptor = int(_call(driver.cuMemExportToShareableHandle, handle, _BY_DESCRIPTOR, 0))
        self._map(handle, 0, self._size)
        return descriptor

    def fill_from(self, descriptor: int) -> None:
        self._map(
            _call(driver.cuMemImportFromShareableHandle, descriptor, _BY_DESCRIPTOR), 0, self._size, writable=False
        )

    def empty(self, start: int = 0, stop: int = sys.maxsize) -> None:
        if pieces := [at for at in self._mapped if start <= at < stop]:
            torch.cuda.synchronize(self._index)  # unlike cudaFree, unmapping does not wait for kernels
        for at in pieces:
            _call(driver.cuMemUnmap, self.address + at, self._mapped.pop(at))

    def __del__(self) -> None:
        if hasattr(self, "_mapped") and not sys.is_finalizing():
            self.empty()
            _call(driver.cuMemAddressFree, self.address, self._size)

    def _map(self, handle: Any, at: int, size: int, writable: bool = True) -> None:
        try:
            _call(driver.cuMemMap, self.address + at, size, 0, handle, 0)
        finally:
            _call(driver.cuMemRelease, handle)  # the mapping holds it from here on
        self._mapped[at] = size
        access, flags = driver.CUmemAccessDesc(), driver.CUmemAccess_flags
        access.location.type, access.location.id = _ON_DEVICE, self._index
        access.flags = flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if writable else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
        _call(driver.cuMemSetAccess, self.address + at, size, [access], 1)

    def _properties(self) -> Any:
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type, properties.location.id = _ON_DEVICE, self._index
        return properties


def _call(function: Any, *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("the GPU is out of memory")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None
