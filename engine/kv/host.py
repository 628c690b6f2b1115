"""The host tier: a second page pool, in ordinary memory."""

from collections.abc import Callable
from concurrent.futures import Future

from spillgate.engine.api import TierStats
from spillgate.engine.kv.copies import Copies
from spillgate.engine.kv.pool import PagePool
from spillgate.engine.kv.store import Confirm, Copied, Store

# Begins copying pages, given their numbers on the device and on the host.
Move = Callable[[list[int], list[int]], Future[Copied]]


class HostStore(Store):
    name = "host"

    def __init__(self, pool: PagePool, page_bytes: int, copies: Copies, *, down: Move, up: Move) -> None:
        self.pool, self.page_bytes = pool, page_bytes
        self._copies, self._down, self._up = copies, down, up
        self._clears = 0

    def __contains__(self, key: bytes) -> bool:
        return self.pool.find(key) is not None

    def touch(self, key: bytes) -> None:
        self.pool.touch(key)

    def write(self, keys: list[bytes], pages: list[int], confirm: Confirm) -> None:
        ours = [self.pool.allocate() for _ in keys[: self.pool.available]]
        clears = self._clears

        def publish(copied: Copied) -> None:
            if clears == self._clears:
                for key, page in zip(keys[: copied.pages], ours, strict=False):
                    self.pool.publish(page, key)
            self._release(ours)
            confirm(copied)

        self._copies.when_done(self._down(pages[: len(ours)], ours), publish)

    def read(self, keys: list[bytes], pages: list[int], confirm: Confirm) -> None:
        ours = self._hold(keys)

        def release(copied: Copied) -> None:
            self._release(ours[::-1])
            confirm(copied)

        self._copies.when_done(self._up(pages, ours), release)

    def clear(self) -> None:
        self._clears += 1
        self.pool.forget_keys()

    def add_to(self, stats: TierStats) -> None:
        self.pool.add_to(stats, self.page_bytes)

    def _hold(self, keys: list[bytes]) -> list[int]:
        pages = self.pool.find_run(keys)
        for page in pages:
            self.pool.hold(page)
        return pages

    def _release(self, pages: list[int]) -> None:
        for page in pages:
            self.pool.release(page)
