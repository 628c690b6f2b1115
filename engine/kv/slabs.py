"""One block of memory for cache groups whose needs do not keep step.

Short requests need mostly windows or states, and long ones mostly full attention's pages, so any fixed split would
waste half on one of them. Instead every group numbers its pages through the whole block, which is cut into slabs. A
slab belongs to one group at a time. Once no page in it is held, any group may take it, least recently used first.

While slabs are plentiful, each sequence fills slabs of its own, so they age and come free as a whole. When they are
scarce, the gaps are filled first. A slab that stays in use may have pages that do not, such as the reasoning that a
chat drops from its history. Once they are older than a slab that was evicted, they are as good as empty.
"""

import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from spillgate.engine.api import TierStats
from spillgate.engine.kv.pool import PagePool

_SCARCE = 1 / 4  # of the slabs


class Demand(NamedTuple):
    """What a sequence asks of one group's pool."""

    hits: list[int]
    fresh: int


def pages_in(slab_bytes: int, page_bytes: int) -> int:
    """How many lie wholly within every slab."""
    return (slab_bytes - page_bytes + math.gcd(slab_bytes, page_bytes)) // page_bytes


def choose_slab_bytes(nbytes: int, page_bytes: list[int]) -> int:
    """A few of the largest pages. More of them leave less unused at a slab's ends, but are coarser to share out."""

    def waste(count: int) -> float:
        size = count * max(page_bytes)
        least = min(pages_in(size, each) * each for each in page_bytes)
        return 1 - least / size + 0.005 * count + len(page_bytes) * size / nbytes if least else math.inf

    return min(range(1, 17), key=waste) * max(page_bytes)


class Slabs:
    def __init__(self, count: int, size: int, page_bytes: list[int]) -> None:
        self.most, self.size = count, size
        # Where models share the memory, these two change between steps. Cached pages are kept only in the second.
        self.count = self.for_cache = count
        self.on_touch: Callable[[int], None] = lambda count: None  # hears how many need memory behind them
        self.unheld: OrderedDict[int, SlabPool] = OrderedDict()  # and their owners; the first to be taken is first
        self.pools = [SlabPool(self, each) for each in page_bytes]
        self.clock = itertools.count()
        self.horizon = -1  # the latest use of any page that was evicted with its slab
        self._touched = 0  # slabs from here on have never had an owner
        self._promised = 0  # to the last demands that were granted

    @property
    def available(self) -> int:
        pinned = {pool.slab_of(page) for pool in self.pools for page in pool.pinned}
        return self._unused - len(self.unheld.keys() & pinned)

    @property
    def held(self) -> int:
        return self._touched - len(self.unheld)

    @property
    def plentiful(self) -> bool:
        least = _SCARCE * self.count + self._promised
        return self._unused > least and self.available > least  # the first is quicker to find

    @property
    def _unused(self) -> int:
        return self.count - self._touched + len(self.unheld)

    def would_hold(self, pages: list[int]) -> bool:
        """Whether so many pages of each group fit, if they are packed."""
        return sum(-(-count // pool.per_slab) for pool, count in zip(self.pools, pages, strict=True)) <= self.most

    def grant(self, demands: list[Demand]) -> bool:
        """Whether every pool can meet its demand. If so, the hits are safe until they have been met."""
        costs = [pool.cost(demand) for pool, demand in zip(self.pools, demands, strict=True)]
        needed = sum(len(hit) + more for hit, more in costs)
        if needed and needed > self.available:
            return False
        for hit, _ in costs:
            for slab in hit:
                self.unheld.move_to_end(slab)
        self._promised = needed
        return True

    def vacate(self) -> int:
        """A slab with nothing in it. One that is empty goes before untouched memory, and that before cached pages."""
        free = (slab for slab, owner in self.unheld.items() if owner.pinned.keys().isdisjoint(owner.pages_of(slab)))
        slab = next(free, None)
        if slab is None or (self._touched < self.for_cache and self.unheld[slab].has_keys_in(slab)):
            self._touched += 1
            self.on_touch(self._touched)
            return self._touched - 1
        self.horizon = max(self.horizon, self.unheld.pop(slab).evict_from(slab))
        return slab

    def cut(self, count: int) -> int:
        """Use no more than so many, or as few as the held ones allow. Returns that."""
        while self._touched > count and (owner := self.unheld.get(slab := self._touched - 1)):
            if not owner.pinned.keys().isdisjoint(owner.pages_of(slab)):
                break
            self.unheld.pop(slab).evict_from(slab)
            self._touched -= 1
        self.count = self.for_cache = max(count, self._touched)
        return self.count


class SlabPool(PagePool):
    """Its `size` is what it would have if it owned every slab."""

    def __init__(self, slabs: Slabs, page_bytes: int) -> None:
        super().__init__(0)
        self.per_slab = pages_in(slabs.size, page_bytes)
        self.size = slabs.count * self.per_slab
        self._slabs, self._page_bytes = slabs, page_bytes
        self._held_in: Counter[int] = Counter()  # by slab
        self._gaps: OrderedDict[int, None] = OrderedDict()  # unheld pages of held slabs: spare ones, then by age
        self._used_at: dict[int, int] = {}  # of idle pages, by the slabs' clock
        self._row: list[int] = []  # the rest of the slab that is being filled for no sequence

    @property
    def available(self) -> int:
        return len(self._gaps) - len(self._gaps.keys() & self.pinned.keys()) + self._slabs.available * self.per_slab

    @property
    def usage(self) -> float:
        return sum(len(pool._holders) / pool.size for pool in self._slabs.pools)

    def slab_of(self, page: int) -> int:
        return page * self._page_bytes // self._slabs.size

    def pages_of(self, slab: int) -> range:
        first = -(-slab * self._slabs.size // self._page_bytes)
        return range(first, first + self.per_slab)

    def has_keys_in(self, slab: int) -> bool:
        return not self._key_of.keys().isdisjoint(self.pages_of(slab))

    def cost(self, demand: Demand) -> tuple[set[int], int]:
        """The unheld slabs that its hits lie in, and how many more slabs it takes."""
        idle = {page for page in demand.hits if page not in self._holders}
        hit = self._slabs.unheld.keys() & set(map(self.slab_of, idle))
        pinned = (page for page in self.pinned if page in self._gaps or self.slab_of(page) in hit)
        gaps = len(self._gaps) + len(hit) * self.per_slab - len(idle.union(pinned))
        return hit, max(0, -((gaps - demand.fresh) // self.per_slab))

    def beside(self, pages: Sequence[int]) -> list[int]:
        slabs = sorted(set(map(self.slab_of, pages)), reverse=True)
        return [page for slab in slabs for page in reversed(self.pages_of(slab)) if page in self._gaps]

    def allocate(self, nearby: list[int] | None = None) -> int:
        """With no `nearby`, pages are handed out in a row, as a lower tier gets them."""
        page = self._next_in_row() if nearby is None else self._next_nearby(nearby)
        self._evict(page)
        self.ref(page)
        return page

    def ref(self, page: int) -> None:
        if page not in self._holders:
            slab = self.slab_of(page)
            if not self._held_in[slab]:
                self._slabs.unheld.pop(slab, None)
                for gap in reversed(self.pages_of(slab)):
                    self._add_gap(gap)
            self._held_in[slab] += 1
            del self._gaps[page]
        super().ref(page)

    def evict_from(self, slab: int) -> int:
        """Returns the latest use of what was in it."""
        cached = self._key_of.keys() & self.pages_of(slab)
        for page in cached:
            self._evict(page)
        return max(map(self._used_at.__getitem__, cached), default=-1)

    def forget_keys(self) -> None:
        self._idle.clear()
        self._key_of.clear()
        self._page_of.clear()

    def add_to(self, stats: TierStats, page_bytes: int) -> None:
        if self is self._slabs.pools[0]:
            stats.capacity_bytes += self._slabs.most * self._slabs.size
        stats.used_bytes += (len(self._holders) + len(self._idle)) * page_bytes
        stats.evictions += self._evictions

    def _next_nearby(self, nearby: list[int]) -> int:
        while nearby:
            if (page := nearby.pop()) in self._gaps and self._is_expendable(page):
                return page
        gap = next((gap for gap in self._gaps if gap not in self.pinned), None)
        if gap is not None and not self._slabs.plentiful:
            return gap
        nearby += reversed(self.pages_of(self._slabs.vacate()))
        return nearby.pop()

    def _next_in_row(self) -> int:
        oldest = next(iter(self._idle), None)
        if not self._row and oldest is not None and self._is_expendable(oldest):
            self._row += reversed(self.pages_of(self.slab_of(oldest)))
        while self._row:
            page = self._row.pop()
            if (page in self._gaps or self._slabs.unheld.get(self.slab_of(page)) is self) and self._is_expendable(page):
                return page
        return self._next_nearby(self._row)

    def _is_expendable(self, page: int) -> bool:
        """Of an unheld page."""
        return page not in self.pinned and (page not in self._key_of or self._used_at[page] <= self._slabs.horizon)

    def _let_go(self, page: int) -> None:
        if page in self._key_of:
            self._idle[page], self._used_at[page] = None, next(self._slabs.clock)
        self._add_gap(page)
        slab = self.slab_of(page)
        self._held_in[slab] -= 1
        if not self._held_in[slab]:
            for gap in self.pages_of(slab):
                del self._gaps[gap]
            self._slabs.unheld[slab] = self
            self._slabs.unheld.move_to_end(slab, last=self.has_keys_in(slab))

    def _renew(self, page: int) -> None:
        super()._renew(page)
        self._used_at[page] = next(self._slabs.clock)
        if page in self._gaps:
            self._gaps.move_to_end(page)
        else:
            self._slabs.unheld.move_to_end(self.slab_of(page))

    def _discard(self, page: int) -> None:
        self._forget(page)
        if page in self._gaps:
            self._add_gap(page)

    def _add_gap(self, page: int) -> None:
        self._gaps[page] = None
        self._gaps.move_to_end(page, last=page in self._key_of)

    def _evict(self, page: int) -> None:
        if page in self._key_of:
            self._forget(page)
            self._evictions += 1
