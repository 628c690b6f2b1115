"""The host pool's memory, and the copies between it and the device."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor

from spillgate.engine.devices.base import Device
from spillgate.engine.devices.host_memory import map_memory
from spillgate.engine.errors import StartupError
from spillgate.engine.kv.store import Copied, Copies, TierLink


class Pieces(NamedTuple):
    """A host page is the device pages of a machine's ranks, side by side. Those that are equal are stored once."""

    parts: int = 1
    ours: int = 0
    writes: bool = True  # of the ranks that have a piece, the first does
    # With tiers below the host: the piece of each rank that writes one on another machine than rank 0's.
    away: Mapping[int, int] = {}
    lacking: Mapping[int, int] = {}  # one of them for each piece that no rank writes on that machine


class HostCopier:
    def __init__(self, device: Device, resources: ExitStack, is_read_by_kernels: bool) -> None:
        """Kernels read the host pool with HiSparse."""
        self.device, self._resources, self._paging = device, resources, is_read_by_kernels

    def allocate(self, nbytes: int) -> Tensor:
        """One block for all groups' host pools."""
        memory = self._map(nbytes)
        if not self._paging:
            self._resources.enter_context(self.device.pinned_as_used(memory))
        elif not self._resources.enter_context(self.device.pinned(memory)):
            raise StartupError(
                "--hisparse-config needs a host pool that the GPU can read, and it could not be pinned; lower "
                "--kv-offloading-size, or raise the limit on locked memory (ulimit -l)"
            )
        return memory

    def connect(self, on_device: list[Tensor], on_host: list[Tensor], pieces: list[Pieces]) -> None:
        """Each group's pages, as rows of bytes."""
        self._groups = list(zip(on_device, on_host, pieces, strict=True))
        # A thread each way, so that a load never queues behind spills.
        self._threads = [self._resources.enter_context(ThreadPoolExecutor(1, "spillgate-copy")) for _ in range(2)]

    def move(self, group: int, to_host: bool, device_pages: list[int], host_pages: list[int]) -> Future[Copied]:
        # A page that a running sequence has given up may still be read by the steps that were launched before.
        earlier_steps = None if to_host or not self._paging else self.device.submit(lambda: None)

        def copy() -> Copied:
            if earlier_steps:
                earlier_steps()
            began = time.perf_counter()
            self._copy(group, to_host, _runs(device_pages, host_pages))
            return Copied(len(device_pages), time.perf_counter() - began)

        return self._threads[to_host].submit(copy)

    def spread(self, group: int, pages: list[int]) -> Future[None]:
        """Give other machines their pieces of host pages that a tier below has filled."""
        raise NotImplementedError

    def _map(self, nbytes: int) -> Tensor:
        return map_memory(nbytes)

    def _copy(self, group: int, to_host: bool, runs: list[list[int]]) -> None:
        on_device, on_host, pieces = self._groups[group]
        on_host = on_host.view(len(on_host), pieces.parts, -1)[:, pieces.ours]
        pairs = [(on_device[a : a + n], on_host[b : b + n]) for a, b, n in runs]
        if pieces.parts > 1:  # a GPU would copy a run that has gaps through a temporary
            pairs = [pair for device, host in pairs for pair in zip(device, host, strict=True)]
        if not to_host:
            self.device.copy_aside(pairs)
        elif pieces.writes:
            self.device.copy_aside([(host, device) for device, host in pairs])


class SpreadingLink(TierLink):
    """From the host pools of several machines. A page has not arrived until each has its pieces."""

    def __init__(self, copies: Copies, spread: Callable[[list[int]], Future[None]], *rest: Any, share: float) -> None:
        super().__init__(*rest, share=share)  # type: ignore[misc]
        self._copies, self._spread = copies, spread

    def read(self, keys: list[bytes], pages: list[int], done: Callable[[int], None]) -> None:
        super().read(
            keys, pages, lambda count: self._copies.when_done(self._spread(pages[:count]), lambda _: done(count))
        )


def _runs(ours: list[int], theirs: list[int]) -> list[list[int]]:
    """[first of ours, first of theirs, length] for each run of pages that are neighbours on both sides."""
    runs: list[list[int]] = []
    for a, b in sorted(zip(ours, theirs, strict=True)):
        if runs and a - runs[-1][0] == b - runs[-1][1] == runs[-1][2]:
            runs[-1][2] += 1
        else:
            runs.append([a, b, 1])
    return runs
