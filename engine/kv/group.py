"""One cache group's part in a sequence's pages."""

from array import array
from collections.abc import Sequence

from spillgate.engine.kv.lease import Holding, Lease
from spillgate.engine.kv.pool import PagePool
from spillgate.engine.kv.restore import Destination


class Group:
    """Layers that keep the same kind of state. All of a running sequence's pages are on the device.

    `needed` counts the pages that a sequence's tokens fill, and `headroom` those that must stay free for others.
    """

    def __init__(self, pool: PagePool, page_bytes: int, lags: bool = False) -> None:
        self.pool, self.page_bytes = pool, page_bytes
        self.lags = lags  # a draft model's: it may have fewer of a sequence's tokens, and never shortens a hit

    def find(self, keys: list[bytes], needed: int, headroom: int) -> list[int]:
        """The pages of leading `keys` that can be used where they are."""
        return self.pool.find_run(keys)

    def has_room(self, hits: list[int], needed: int, headroom: int) -> bool:
        return self._cost(hits, needed) + headroom <= self.pool.available

    def fits_beside(self, keys: list[bytes], needed: int, others: list[Holding]) -> bool:
        held = {page for other in others for page in other.pages}
        return len(held) + needed - len(held.intersection(self.pool.find_run(keys))) + len(others) <= self.pool.size

    def take(self, lease: Lease, hits: list[int], needed: int, headroom: int) -> Holding:
        for page in hits:
            self.pool.hold(page)
        return Holding(array("i", hits + self._allocate(needed - len(hits))), len(hits))

    def destination(self, holding: Holding, run: slice) -> Destination:
        """Where the pages of `run` go as they come from a lower tier."""
        return holding.pages[run].tolist()

    def settle(self, holding: Holding, cached: int, needed: int) -> None:
        """Hear that only the first `cached` pages will be used as they are."""

    def can_grow(self, holding: Holding, needed: int, headroom: int) -> bool:
        missing = needed - len(holding.pages)
        return missing <= 0 or missing + headroom <= self.pool.available

    def grow(self, holding: Holding, needed: int) -> None:
        holding.pages.extend(self._allocate(needed - len(holding.pages)))

    def release(self, holding: Holding) -> None:
        self._release(holding.pages)

    def _cost(self, hits: list[int], needed: int) -> int:
        return needed - sum(map(self.pool.is_taken, hits))

    def _allocate(self, count: int) -> list[int]:
        return [self.pool.allocate() for _ in range(count)]

    def _release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # tails first, to be evicted first: a page is no use without its parents
            self.pool.release(page)
