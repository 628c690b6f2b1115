"""Builds the tiers that the config asks for, and owns their memory and threads."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

from torch import Tensor

from spillgate.engine.api import TierStats
from spillgate.engine.checkpoints.hub import expand_home
from spillgate.engine.config import EngineConfig
from spillgate.engine.devices import machine
from spillgate.engine.kv.groups.hisparse import DISK_SHARE
from spillgate.engine.kv.pool import PagePool
from spillgate.engine.kv.store import Copies, HostPages, HostStore, Store, TierLink
from spillgate.engine.kv.tiers import Tiers
from spillgate.engine.offload.centers import settle_centers
from spillgate.engine.offload.connector import KVConnector, Port
from spillgate.engine.offload.disk import Disk, DiskStore
from spillgate.engine.offload.format import Digests, PageFiles
from spillgate.engine.offload.host import HostCopier, Pieces, SpreadingLink
from spillgate.engine.offload.peer.pulls import PeerStore
from spillgate.engine.offload.store import SharedPool, SharedStore
from spillgate.engine.startup import sizing

FLUSH_SECONDS = 20

Pages = tuple[PagePool, Tensor]  # a pool, and its bytes as [pages, page bytes]


class Offload:
    """What it opens is closed by `resources`, after a last flush."""

    def __init__(self, config: EngineConfig, copier: HostCopier, resources: ExitStack) -> None:
        """Whatever can be refused is refused here, before the weights are loaded."""
        self._config, self.copier, self._resources = config, copier, resources
        self._copies, self._paging = Copies(), config.hisparse_config is not None
        self._disk: Disk | None = None
        self._files = PageFiles(expand_home(config.kv_disk_dir)) if config.kv_disk_dir else None
        resources.callback(self._close_disk)
        self.connector, self._port = KVConnector(), None
        if config.kv_store_url:
            self.connector.shared = resources.enter_context(closing(SharedPool(config.kv_store_url, self._copies)))
        if config.kv_transfer_config is not None:
            self._port = Port(config.kv_transfer_config, self._copies, resources)
        sizing.host_bytes(config, self.copier.device.tuning, machine.available_memory(), page_bytes=1)

    def settle_centers(self, name: str, ours: bytes) -> bytes:
        return settle_centers(name, ours, self._files, self.connector.shared)

    def open_tiers(self, identify: Callable[[Digests], list[bytes]]) -> None:
        """Begin hashing the weights and reading the folder, beside the rest of start-up."""
        if not self._config.has_tiers_below_host:
            return
        hasher = ThreadPoolExecutor(1, "spillgate-hash")
        self._identities = hasher.submit(identify, Digests(self._files.folder if self._files else None))
        hasher.shutdown(wait=False)
        if self._files and self._config.kv_disk_size:
            capacity = int(self._config.kv_disk_size * sizing.GIB)
            self._disk = Disk(self._files, capacity, self._copies, self._identities.result)
        if self.connector.shared:
            self.connector.shared.turn_on(self._identities.result)

    def build(self, on_device: list[Pages], on_host: list[Pages], pieces: list[Pieces]) -> Tiers:
        """Each has an entry for each group. Without a host tier, `on_host` is empty."""
        if not on_host:
            return Tiers([], self._copies)
        self.copier.connect([pages for _, pages in on_device], [pages for _, pages in on_host], pieces)
        views = [HostPages(pages.view(-1).numpy().data, pages.shape[1]) for _, pages in on_host]
        makers = self._stores_below_host()
        share = (DISK_SHARE if self._paging else 0.5) / max(1, len(makers))
        host_stats, stats_below, links = TierStats(), [TierStats() for _ in makers], []
        for group, ((pool, _), (host_pool, host_pages)) in enumerate(zip(on_device, on_host, strict=True)):
            host = HostStore(
                host_pool,
                host_pages.shape[1],
                self._copies,
                down=partial(self.copier.move, group, True),
                up=partial(self.copier.move, group, False),
            )
            link: Callable[..., TierLink] = TierLink
            if pieces[group].away:
                link = partial(SpreadingLink, self._copies, partial(self.copier.spread, group))
            below = [
                link(host_pool, make(group, views[group]), stats, share=share)
                for make, stats in zip(makers, stats_below, strict=True)
            ]
            links.append(TierLink(pool, host, host_stats, below))

        tiers = Tiers(links, self._copies)
        if self.connector.transfer:
            self.connector.transfer.holds.start(links, views)
        if makers:
            self._resources.callback(self._finish, tiers)
            tiers.drain(2)  # enough for a known model, so that the first request can hit
        return tiers

    def _stores_below_host(self) -> list[Callable[[int, HostPages], Store]]:
        """What makes a group's store, for each tier in the order in which they are asked."""
        makers: list[Callable[[int, HostPages], Store]] = []
        if self._port:
            self.connector.transfer = self._port.open(self._identities.result)
            makers.append(partial(PeerStore, self.connector.transfer.pulls))
        if self._disk:
            makers.append(partial(DiskStore, self._disk))
        if self.connector.shared:
            makers.append(partial(SharedStore, self.connector.shared))
        return makers

    def _finish(self, tiers: Tiers) -> None:
        """Write what is pending, and let peers fetch what they were promised."""
        deadline = time.monotonic() + FLUSH_SECONDS
        self.connector.poll()
        tiers.flush(FLUSH_SECONDS)
        while self.connector.owes_peers and time.monotonic() < deadline:
            self._copies.wait(0.01)
            tiers.poll()
            self.connector.poll()

    def _close_disk(self) -> None:
        if opened := self._disk or self._files:
            opened.close()
