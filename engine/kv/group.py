"""One cache group's part in a sequence's pages."""

from array import array
from collections.abc import Sequence

from spillgate.engine.kv.lease import Holding, Lease
from spillgate.engine.kv.pool import PagePool
from spillgate.engine.kv.restore import Destination
from spillgate.engine.kv.slabs import Demand


class Group:
    """Layers that keep the same kind of state. This kind has a page on the device for all of a sequence's tokens.

    `needed` counts the pages that a sequence's tokens fill, and `headroom` those that must stay free for others.
    """

    def __init__(self, pool: PagePool, page_bytes: int, page_size: int, lags: bool = False) -> None:
        self.pool, self.page_bytes, self.page_size = pool, page_bytes, page_size
        self.lags = lags  # a draft model's: it may have fewer of a sequence's tokens, and never shortens a hit

    def needs(self, count: int) -> range:
        """Which of a prefix's `count` pages it must have to go on from there."""
        return range(count)

    def pages_to_replay(self) -> int:
        """How many of a hit's last pages must be computed again."""
        return 0

    def pages_to_prefill(self, needed: int) -> int:
        """The most that a sequence holds."""
        return needed

    def pages_to_decode(self, needed: int) -> int:
        return needed

    def find(self, keys: list[bytes], needed: int, headroom: int) -> list[int]:
        """The pages of leading `keys` that can be used where they are."""
        return self.pool.find_run(keys)

    def has_room(self, hits: list[int], needed: int, headroom: int) -> bool:
        return self._cost(hits, needed) + headroom <= self.pool.available

    def demand(self, lease: Lease, hits: list[int], needed: int, headroom: int) -> Demand:
        """What `take` would ask of the pool."""
        return Demand(hits, needed - len(hits) + headroom)

    def pages_beside(self, keys: list[bytes], needed: int, others: list[Holding]) -> int:
        """How many the pool must have for a sequence to be admitted beside `others`."""
        held = {page for other in others for page in other.pages}
        return len(held) + needed - len(held.intersection(self.pool.find_run(keys))) + len(others)

    def take(self, lease: Lease, hits: list[int], needed: int, headroom: int) -> Holding:
        for page in hits:
            self.pool.hold(page)
        holding = Holding(array("i", hits), len(hits), nearby=self.pool.beside(hits))
        holding.pages.extend(self._allocate(needed - len(hits), holding))
        return holding

    def absent(self, holding: Holding, stored: int) -> Sequence[int]:
        """The places of the pages that must come from a lower tier, for a hit of `stored` pages."""
        return range(holding.published, stored)

    def destination(self, holding: Holding, places: Sequence[int]) -> Destination:
        return [holding.pages[place] for place in places]

    def settle(self, holding: Holding, cached: int, needed: int) -> None:
        """Hear that only the first `cached` pages will be used as they are."""

    def room(self, holding: Holding) -> int:
        """How many leading tokens may be planned without growing."""
        return len(holding.pages) * self.page_size

    def growth(self, holding: Holding, tokens: int, headroom: int) -> int:
        """What `grow` would ask of the pool."""
        missing = self.pages_for(tokens) - len(holding.pages)
        return missing + headroom if missing > 0 else 0

    def can_grow(self, holding: Holding, tokens: int, headroom: int) -> bool:
        return self.growth(holding, tokens, headroom) <= self.pool.available

    def grow(self, holding: Holding, tokens: int) -> None:
        holding.pages.extend(self._allocate(self.pages_for(tokens) - len(holding.pages), holding))

    def publish(self, holding: Holding, keys: list[bytes], count: int) -> list[bytes]:
        """Hear that `count` pages are computed, more than before. Returns the keys for the lower tiers."""
        fresh = keys[holding.published : count]
        for key, page in zip(fresh, holding.pages[holding.published :], strict=False):
            if page >= 0:
                self.pool.publish(page, key)
        holding.published = count
        return fresh

    def release(self, holding: Holding, keys: list[bytes]) -> list[bytes]:
        """Returns the keys for the lower tiers, in the order that they should evict them."""
        self._release(holding.pages)
        return keys[: holding.published][::-1]

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _cost(self, hits: list[int], needed: int) -> int:
        return needed - sum(map(self.pool.is_taken, hits))

    def _allocate(self, count: int, holding: Holding | None = None) -> list[int]:
        return [self.pool.allocate(holding.nearby if holding else None) for _ in range(count)]

    def _release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # tails first, to be evicted first: a page is no use without its parents
            self.pool.release(page)
