"""A cache group whose sequences keep running while their pages are on the host.

Sparse attention reads few rows, so a sequence needs only a hot buffer for those, and the pages that it is filling.
Nothing moves until the pool runs short. Then full pages whose host copy is confirmed are swapped for that copy: the
table's entry becomes ~(the host page), which the sequence holds.

The device page is free at once, although a step in flight may read it. That is safe because later steps run later,
and loads from the host wait for the steps before them.

The host never lacks room: the groups that stay on the device have no more pages than it has.
"""

from array import array
from collections.abc import Sequence
from functools import partial

from spillgate.engine.kv.group import Group
from spillgate.engine.kv.host import HostStore
from spillgate.engine.kv.lease import Holding, Lease
from spillgate.engine.kv.restore import Destination
from spillgate.engine.kv.store import Link


class PagingGroup(Group):
    def __init__(self, link: Link, page_size: int, hot_pages: int, window: int, lookahead: int) -> None:
        """A long prompt is admitted with `window` pages to fill, and takes up to `lookahead` where there is room."""
        assert isinstance(link.store, HostStore)
        super().__init__(link.above, link.store.page_bytes)
        self.link, self.host = link, link.store.pool
        self._page_size, self._hot_pages, self._window, self._lookahead = page_size, hot_pages, window, lookahead
        self._leases: dict[Holding, Lease] = {}

    def find(self, keys: list[bytes], needed: int, headroom: int) -> list[int]:
        least = min(self._cost(self.pool.find_run(keys), needed), self._hot_pages + self._window) + headroom
        if self.pool.available < least <= self.pool.available + sum(map(self._yield_of, self._leases)):
            self._reclaim(least)
        if self._stays_whole(hits := self.pool.find_run(keys), needed, headroom):
            return hits
        hits = []
        for key in keys:
            if (page := self.pool.find(key)) is not None and self.pool.is_taken(page):  # sharing it costs nothing
                hits.append(page)
            elif (page := self.host.find(key)) is not None:
                hits.append(~page)
            else:
                break
        return hits

    def has_room(self, hits: list[int], needed: int, headroom: int) -> bool:
        if not self._stays_whole(hits, needed, headroom):
            fresh, hits = min(self._window, needed - len(hits)), [page for page in hits if page >= 0]
            needed = len(hits) + fresh + self._hot_pages
        return super().has_room(hits, needed, headroom)

    def fits_beside(self, keys: list[bytes], needed: int, others: list[Holding]) -> bool:
        floor = self._hot_pages + self._window
        return sum(min(len(other.pages), floor) + 1 for other in others) + min(needed, floor) <= self.pool.size

    def take(self, lease: Lease, hits: list[int], needed: int, headroom: int) -> Holding:
        if self._stays_whole(hits, needed, headroom):
            holding = super().take(lease, hits, needed, headroom)
        else:
            for page in hits:
                self.pool.hold(page) if page >= 0 else self.host.hold(~page)
            holding = Holding(array("i", hits + self._allocate(min(self._window, needed - len(hits)))), len(hits))
            holding.hot.extend(self._allocate(self._hot_pages))
        self._leases[holding] = lease
        return holding

    def destination(self, holding: Holding, run: slice) -> Destination:
        return partial(self._keep_on_host, holding, run.start) if holding.hot else super().destination(holding, run)

    def settle(self, holding: Holding, cached: int, needed: int) -> None:
        rest = holding.pages[cached:]
        fresh = [page for page in rest if page >= 0]
        self._release([page for page in rest if page < 0] + fresh[needed - cached :])
        holding.pages[cached:] = array("i", fresh[: needed - cached])

    def can_grow(self, holding: Holding, needed: int, headroom: int) -> bool:
        if self._may_lag(holding):
            self._reclaim(self._wanted(holding) + len(self._leases))
            needed = holding.published + 1
        if needed > len(holding.pages):
            self._reclaim(needed - len(holding.pages) + headroom)
        return super().can_grow(holding, needed, headroom)

    def grow(self, holding: Holding, needed: int) -> None:
        if self._may_lag(holding):  # it leaves a page for each sequence
            extra = min(self._wanted(holding), self.pool.available - len(self._leases))
            needed = max(holding.published + 1, len(holding.pages) + extra)
        super().grow(holding, needed)

    def release(self, holding: Holding) -> None:
        del self._leases[holding]
        self._release(holding.pages + holding.hot)

    def _stays_whole(self, hits: list[int], needed: int, headroom: int) -> bool:
        most = max(self.pool.available - headroom, self._hot_pages + self._window)
        return min(hits, default=0) >= 0 and self._cost(hits, needed) <= most

    def _may_lag(self, holding: Holding) -> bool:
        """A prompt gets its pages as it goes. Not so its last, as a gap of one token is planned without asking."""
        return len(holding.pages) < self._filled_by(holding) - 1

    def _wanted(self, holding: Holding) -> int:
        return min(self._filled_by(holding), holding.published + self._lookahead) - len(holding.pages)

    def _filled_by(self, holding: Holding) -> int:
        return -(-len(self._leases[holding].tokens) // self._page_size)

    def _yield_of(self, holding: Holding) -> int:
        """At most how many pages it could give up."""
        return max(0, holding.published - holding.paged_out - (0 if holding.hot else self._hot_pages))

    def _reclaim(self, pages: int) -> None:
        """Try to have so many available, at the cost of those who hold most."""
        if self.pool.available < pages:
            for holding in sorted(filter(self._yield_of, self._leases), key=self._yield_of, reverse=True):
                if (missing := pages - self.pool.available) > 0:
                    self._page_out(holding, missing)

    def _page_out(self, holding: Holding, wanted: int) -> None:
        """Swap its oldest pages. The first to be freed pay for its hot buffer."""
        lease, price = self._leases[holding], 0 if holding.hot else self._hot_pages
        keys, copies, freed, end = lease.keys(self._page_size), {}, 0, holding.paged_out
        while end < holding.published and freed < wanted + price:
            if holding.pages[end] >= 0:
                if (copy := self.host.find(keys[end])) is None:
                    break
                self.host.hold(copy)  # before a new copy can evict it
                copies[end] = copy
                freed += self.pool.would_free(holding.pages[end])
            end += 1
        if freed < wanted + price:
            self._copy_again(keys[end : holding.published], holding.pages[end:])
        if price and freed <= price:
            self._release([~copy for copy in copies.values()])
            return
        for at, copy in copies.items():
            self.pool.release(holding.pages[at])
            holding.pages[at] = ~copy
        holding.hot.extend(self._allocate(price))
        holding.paged_out, lease.moved = end, True

    def _copy_again(self, keys: list[bytes], pages: Sequence[int]) -> None:
        """Their first copy may have been evicted or forgotten since. No more go than the host has room for."""
        pairs = [pair for pair in zip(keys, pages, strict=False) if pair[1] >= 0][: self.host.available]
        if pairs and not self.link.writing:
            for key, page in pairs:
                self.pool.publish(page, key)
            self.link.offer(key for key, _ in pairs)
            self.link.pump()

    def _keep_on_host(self, holding: Holding, start: int, done: int, keys: list[bytes]) -> None:
        copies = self.host.find_run(keys)
        for page in copies:
            self.host.hold(page)
        holding.pages[start + done : start + done] = array("i", [~page for page in copies])

    def _release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            self.pool.release(page) if page >= 0 else self.host.release(~page)
