"""Builds the tiers that the config asks for, and owns their memory and threads."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from torch import Tensor

from spillgate.engine import sizing
from spillgate.engine.api import TierStats
from spillgate.engine.config import EngineConfig
from spillgate.engine.devices import machine
from spillgate.engine.devices.base import Device
from spillgate.engine.devices.host_memory import map_memory
from spillgate.engine.errors import StartupError
from spillgate.engine.hub import expand_home
from spillgate.engine.kv.copies import Copies
from spillgate.engine.kv.disk import Disk, DiskStore
from spillgate.engine.kv.host import HostStore
from spillgate.engine.kv.page_files import PageFiles
from spillgate.engine.kv.paging import DISK_SHARE
from spillgate.engine.kv.pool import PagePool
from spillgate.engine.kv.store import Copied, Link
from spillgate.engine.kv.tiers import Tiers

_FLUSH_SECONDS = 20


class Offload:
    """What it opens is closed by `resources`, after a last flush."""

    def __init__(self, config: EngineConfig, device: Device, resources: ExitStack) -> None:
        self._config, self._device, self._resources = config, device, resources
        self._copies, self._paging = Copies(), config.hisparse_config is not None
        self._disk: Disk | None = None
        self._files = PageFiles(expand_home(config.kv_disk_dir)) if config.kv_disk_dir else None
        resources.callback(self._close_disk)
        self.host_bytes(page_bytes=1)  # refuse an impossible size before the weights are loaded

    def open_disk(self, identify: Callable[[PageFiles], list[bytes]]) -> None:
        """Begin hashing the weights and reading the folder, beside the rest of start-up."""
        if self._files and self._config.kv_disk_size:
            capacity = int(self._config.kv_disk_size * sizing.GIB)
            self._disk = Disk(self._files, capacity, self._copies, partial(identify, self._files))

    open_tiers = open_disk

    def host_bytes(self, page_bytes: int) -> int:
        """The host pool's size, in whole pages."""
        return sizing.host_bytes(self._config, self._device.tuning, machine.available_memory(), page_bytes)

    def allocate(self, host_bytes: int, page_bytes: list[int]) -> list[Tensor]:
        """Each group's host pool, all of the same number of pages."""
        if not host_bytes:
            return []
        count = host_bytes // sum(page_bytes)
        memory = map_memory(host_bytes)
        if not self._resources.enter_context(self._device.pinned(memory)) and self._paging:
            raise StartupError(
                "--hisparse-config needs a host pool that the GPU can read, and it could not be pinned; lower "
                "--kv-offloading-size, or raise the limit on locked memory (ulimit -l)"
            )
        return list(memory.split([count * each for each in page_bytes]))

    def build(self, pools: list[PagePool], memories: list[Tensor], host_memories: list[Tensor]) -> Tiers:
        """`memories` holds the bytes of each group's device pool."""
        if not host_memories:
            return Tiers([], self._copies)
        # A thread each way, so that a load never queues behind spills.
        down, up = (self._resources.enter_context(ThreadPoolExecutor(1, "spillgate-copy")) for _ in range(2))
        device_pages = [each.view(pool.size, -1) for pool, each in zip(pools, memories, strict=True)]
        count = len(host_memories[0]) // device_pages[0].shape[1]

        share = DISK_SHARE if self._paging else 0.5
        host_stats, disk_stats, links = TierStats(), TierStats(), []
        for group, (pool, on_device, host_memory) in enumerate(zip(pools, device_pages, host_memories, strict=True)):
            page_bytes, on_host = on_device.shape[1], host_memory.view(count, -1)
            host = HostStore(
                PagePool(count),
                page_bytes,
                self._copies,
                down=partial(self._move, down, on_device, on_host, to_host=True),
                up=partial(self._move, up, on_device, on_host, to_host=False),
            )
            below = None
            if self._disk:
                below = Link(
                    host.pool,
                    DiskStore(self._disk, group, host_memory.numpy().data, page_bytes),
                    disk_stats,
                    share=share,
                )
            links.append(Link(pool, host, host_stats, below))

        tiers = Tiers(links, self._copies)
        if self._disk:
            self._resources.callback(tiers.flush, _FLUSH_SECONDS)
            self._copies.wait(2)  # enough for a known model, so that the first request can hit
            tiers.poll()
        return tiers

    def _move(
        self,
        thread: ThreadPoolExecutor,
        on_device: Tensor,
        on_host: Tensor,
        device_pages: list[int],
        host_pages: list[int],
        *,
        to_host: bool,
    ) -> Future[Copied]:
        # A page that a running sequence has given up may still be read by the steps that were launched before.
        earlier_steps = None if to_host or not self._paging else self._device.submit(lambda: None)

        def copy() -> Copied:
            if earlier_steps:
                earlier_steps()
            began = time.perf_counter()
            pairs = [(on_device[a : a + n], on_host[b : b + n]) for a, b, n in _runs(device_pages, host_pages)]
            self._device.copy_aside([(host, device) for device, host in pairs] if to_host else pairs)
            return Copied(len(device_pages), time.perf_counter() - began)

        return thread.submit(copy)

    def _close_disk(self) -> None:
        if opened := self._disk or self._files:
            opened.close()


def _runs(ours: list[int], theirs: list[int]) -> list[list[int]]:
    """[first of ours, first of theirs, length] for each run of pages that are neighbours on both sides."""
    runs: list[list[int]] = []
    for a, b in sorted(zip(ours, theirs, strict=True)):
        if runs and a - runs[-1][0] == b - runs[-1][1] == runs[-1][2]:
            runs[-1][2] += 1
        else:
            runs.append([a, b, 1])
    return runs
