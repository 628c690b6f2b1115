"""The real tier policy over simulated memory, with copies that end late, out of order, damaged or never."""

import random
from concurrent.futures import Future
from functools import partial

from slab_memory import slabs_and_memory
from spillgate.engine.api import TierStats
from spillgate.engine.kv.pool import PagePool
from spillgate.engine.kv.store import Copied, Copies, HostStore, Store, TierLink
from spillgate.engine.kv.tiers import Tiers


class LowerTiers:
    def __init__(self, host_pages=0, disk=False, seed=0, failures=0.0, hangs=0.0, disk_seconds=0.0):
        self.host_pages, self.has_disk = host_pages, disk
        self.failures, self.hangs, self.disk_seconds = failures, hangs, disk_seconds
        self.rng = random.Random(seed)
        self.now = 0.0
        self.copies = Copies(lambda: self.now)
        self.pending, self.hung, self.host_pools, self.host_memory = [], [], [], []
        self.before_loading = lambda: None

    def build(self, pools, memories, share, page_bytes=None, paging=False):
        """With `page_bytes`, the groups share slabs, but for one that is `paging`."""
        host_stats, disk_stats, links = TierStats(), TierStats(), []
        if not self.host_pages:
            return Tiers([], self.copies)
        if page_bytes:
            division, self.host_memory = slabs_and_memory(page_bytes, self.host_pages, paging and self.host_pages)
            self.host_pools = division.pools
        else:
            self.host_pools, self.host_memory = [PagePool(self.host_pages) for _ in pools], [{} for _ in pools]
        for pool, on_device, host_pool, on_host in zip(pools, memories, self.host_pools, self.host_memory, strict=True):
            host = HostStore(
                host_pool,
                1,
                self.copies,
                down=lambda ours, theirs, a=on_device, b=on_host: self.start(a, ours, b, theirs),
                up=lambda ours, theirs, a=on_device, b=on_host: self.before_loading() or self.start(b, theirs, a, ours),
            )
            below = (
                [TierLink(host.pool, SimulatedDisk(self, on_host), disk_stats, share=share)] if self.has_disk else []
            )
            links.append(TierLink(pool, host, host_stats, below))
        return Tiers(links, self.copies)

    def start(self, source, source_pages, target, target_pages, hangs=0.0, seconds=0.0):
        """The targets are garbage from the start, and the sources are read only at the end."""
        future, pairs = Future(), list(zip(source_pages, target_pages, strict=True))
        target.update({page: {} for page in target_pages})

        def finish():
            good = self.rng.randint(0, len(pairs)) if self.rng.random() < self.failures else len(pairs)
            for at, (ours, theirs) in enumerate(pairs):
                target[theirs] = dict(source[ours]) if at < good else {}
            future.set_result(Copied(good, seconds * len(pairs)))

        (self.hung if self.rng.random() < hangs else self.pending).append(finish)
        return future

    def progress(self):
        self.now += 0.1
        if self.pending:
            self.pending.pop(self.rng.randrange(len(self.pending)))()

    def audit(self):
        assert len(self.copies) == len(self.hung)
        assert self.hung or all(pool.available == pool.size for pool in self.host_pools)


class SimulatedDisk(Store):
    name, page_bytes = "disk", 1

    def __init__(self, world, on_host):
        self.on_host, self.files, self.confirmed = on_host, {}, set()
        self.when_done = world.copies.when_done
        self.start = partial(world.start, hangs=world.hangs, seconds=world.disk_seconds)

    def __contains__(self, key):
        return key in self.confirmed

    def touch(self, key):
        assert key in self

    def write(self, keys, pages, confirm):
        def record(copied):
            self.confirmed.update(keys[: copied.pages])
            confirm(copied)

        self.when_done(self.start(self.on_host, pages, self.files, keys), record)

    def read(self, keys, pages, confirm):
        assert self.confirmed.issuperset(keys)
        self.when_done(self.start(dict(self.files), keys, self.on_host, pages), confirm)

    def clear(self):
        self.confirmed.clear()

    def add_to(self, stats):
        stats.used_bytes += len(self.confirmed)
