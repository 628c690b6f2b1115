"""A cache group whose sequences keep running while their pages are on the host.

Sparse attention reads few rows, so a sequence needs only a hot buffer for those, and the pages that it is filling.
Nothing moves until the pool runs short. Then full pages whose host copy is confirmed are swapped for that copy: the
table's entry becomes ~(the host page), which the sequence holds.

The device page is free at once, although a step in flight may read it. That is safe because later steps run later,
and loads from the host wait for the steps before them.

A sequence that does not fit whole is admitted only if the host could take all of it.
"""

import math
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from functools import partial
from itertools import chain
from operator import itemgetter

from spillgate.engine.kv.group import Group
from spillgate.engine.kv.host import HostStore
from spillgate.engine.kv.lease import Holding, Lease
from spillgate.engine.kv.restore import Destination
from spillgate.engine.kv.store import Link

DISK_SHARE = 1 / 8  # of the host pool, for the disk's reads: running sequences must not depend on those ending


def host_pages_for(context_pages: int, disk: bool) -> int:
    """The smallest host pool in which a sequence can always run."""
    return math.ceil((context_pages + 2) / (1 - 1.5 * DISK_SHARE)) if disk else context_pages


class PagingGroup(Group):
    def __init__(self, link: Link, page_size: int, hot_pages: int, window: int, lookahead: int) -> None:
        """A long prompt is admitted with `window` pages to fill, and takes up to `lookahead` where there is room."""
        assert isinstance(link.store, HostStore)
        super().__init__(link.above, link.store.page_bytes, page_size)
        self.link, self.host = link, link.store.pool
        self._hot_pages, self._window, self._lookahead = hot_pages, window, lookahead
        self._leases: dict[Holding, Lease] = {}

    def find(self, keys: list[bytes], needed: int, headroom: int) -> list[int]:
        least = min(self._cost(self.pool.find_run(keys), needed), self._hot_pages + self._window) + headroom
        self._reclaim(least, only_if_enough=True)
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
        if self._stays_whole(hits, needed, headroom):
            return super().has_room(hits, needed, headroom)
        fresh, shared = min(self._window, needed - len(hits)), [page for page in hits if page >= 0]
        fits = super().has_room(shared, len(shared) + fresh + self._hot_pages, headroom)
        return fits and self._host_can_take(hits, needed)

    def pages_beside(self, keys: list[bytes], needed: int, others: list[Holding]) -> int:
        floor = self._hot_pages + self._window
        return sum(min(len(other.pages), floor) + 1 for other in others) + min(needed, floor)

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

    def destination(self, holding: Holding, places: Sequence[int]) -> Destination:
        return partial(self._keep_on_host, holding, places[0]) if holding.hot else super().destination(holding, places)

    def settle(self, holding: Holding, cached: int, needed: int) -> None:
        rest = holding.pages[cached:]
        fresh = [page for page in rest if page >= 0]
        self._release([page for page in rest if page < 0] + fresh[needed - cached :])
        holding.pages[cached:] = array("i", fresh[: needed - cached])
        self._note_moves(holding)

    def can_grow(self, holding: Holding, tokens: int, headroom: int) -> bool:
        needed = self.pages_for(tokens)
        if self._may_lag(holding):
            self._reclaim(self._wanted(holding) + len(self._leases))
            needed = holding.published + 1
        if needed > len(holding.pages):
            self._reclaim(needed - len(holding.pages) + headroom)
        return super().can_grow(holding, needed * self.page_size, headroom)

    def grow(self, holding: Holding, tokens: int) -> None:
        if self._may_lag(holding):  # it leaves a page for each sequence
            extra = min(self._wanted(holding), self.pool.available - len(self._leases))
            tokens = max(holding.published + 1, len(holding.pages) + extra) * self.page_size
        super().grow(holding, tokens)

    def release(self, holding: Holding, keys: list[bytes]) -> list[bytes]:
        del self._leases[holding]
        self._release(holding.hot)
        return super().release(holding, keys)

    def _stays_whole(self, hits: list[int], needed: int, headroom: int) -> bool:
        most = max(self.pool.available - headroom, self._hot_pages + self._window)
        return min(hits, default=0) >= 0 and self._cost(hits, needed) <= most

    def _may_lag(self, holding: Holding) -> bool:
        """A prompt gets its pages as it goes. Not so its last, as a gap of one token is planned without asking."""
        return len(holding.pages) < self._filled_by(holding) - 1

    def _wanted(self, holding: Holding) -> int:
        return min(self._filled_by(holding), holding.published + self._lookahead) - len(holding.pages)

    def _filled_by(self, holding: Holding) -> int:
        return self.pages_for(len(self._leases[holding].tokens))

    def _host_can_take(self, hits: list[int], needed: int) -> bool:
        """Whether the host has room for a new sequence, and for all that those with hot buffers may yet send."""
        paged = [holding for holding in self._leases if holding.hot]
        resident = set(hits).union(*(holding.pages[holding.paged_out :] for holding in paged))
        owed = sum(page >= 0 or not self.host.is_taken(~page) for page in resident)
        owed += needed - len(hits) + sum(max(0, self._filled_by(holding) - len(holding.pages)) for holding in paged)
        return owed <= self.host.available

    def _parties(self) -> list[tuple[int, list[Holding]]]:
        """Those who could give up pages, and at most how many; the most first.

        A shared page is free only once all have let go. So sequences that have yet to pay for hot buffers, and share
        more than the price of one, go together.
        """
        parties = defaultdict[object, list[Holding]](list)
        for holding in self._leases:
            if holding.published > (holding.paged_out if holding.hot else self._hot_pages):
                parties[holding if holding.hot else holding.pages[self._hot_pages]].append(holding)
        yields = [
            len({*chain.from_iterable(each.pages[each.paged_out : each.published] for each in party)})
            - self._price(party)
            for party in parties.values()
        ]
        return sorted(
            (pair for pair in zip(yields, parties.values(), strict=True) if pair[0] > 0),
            key=itemgetter(0),
            reverse=True,
        )

    def _price(self, party: list[Holding]) -> int:
        return 0 if party[0].hot else self._hot_pages * len(party)

    def _reclaim(self, pages: int, *, only_if_enough: bool = False) -> None:
        """Try to have so many available."""
        parties = self._parties() if self.pool.available < pages else []
        if not only_if_enough or self.pool.available + sum(most for most, _ in parties) >= pages:
            for _, party in parties:
                if (missing := pages - self.pool.available) > 0:
                    self._page_out(party, missing)

    def _page_out(self, party: list[Holding], wanted: int) -> None:
        """Swap their oldest pages. The first to be freed pay for their hot buffers."""
        price, freed, dropped = self._price(party), 0, Counter[int]()
        turns, swaps, uncopied = deque((holding, holding.paged_out) for holding in party), [], []
        while turns and freed < wanted + price:
            holding, at = turns.popleft()
            if (page := holding.pages[at]) >= 0:
                if (copy := self.host.find(self._keys(holding)[at])) is None:
                    uncopied.append((holding, at))
                    continue
                self.host.hold(copy)  # before a new copy can evict it
                swaps.append((holding, at, copy))
                dropped[page] += 1
                freed += self.pool.would_free(page, releases=dropped[page])
            if at + 1 < holding.published:
                turns.append((holding, at + 1))
        for holding, at in uncopied:
            self._copy_again(holding, at)
        if price and freed <= price:
            self._release([~copy for _, _, copy in swaps])
            return
        for holding, at, copy in swaps:
            self.pool.release(holding.pages[at])
            holding.pages[at] = ~copy
        for holding in party:
            holding.hot.extend(self._allocate(price // len(party)))
            self._note_moves(holding)

    def _note_moves(self, holding: Holding) -> None:
        while holding.paged_out < len(holding.pages) and holding.pages[holding.paged_out] < 0:
            holding.paged_out += 1
        self._leases[holding].moved = True

    def _keys(self, holding: Holding) -> list[bytes]:
        return self._leases[holding].keys(self.page_size)

    def _copy_again(self, holding: Holding, start: int) -> None:
        """Their first copy may have been evicted or forgotten since. No more go than the host has room for.

        Once for each state of the holding: two that evicted each other's copies for ever would block preemption.
        """
        state, run = (holding.published, holding.paged_out), slice(start, holding.published)
        if self.link.writing or holding.copied_again == state:
            return
        holding.copied_again = state
        pairs = [pair for pair in zip(self._keys(holding)[run], holding.pages[run], strict=True) if pair[1] >= 0]
        for key, page in pairs[: self.host.available]:
            self.pool.publish(page, key)
            self.link.offer([key])
        self.link.pump()

    def _keep_on_host(self, holding: Holding, start: int, done: int, keys: list[bytes]) -> None:
        copies = self.host.find_run(keys)
        for page in copies:
            self.host.hold(page)
        holding.pages[start + done : start + done] = array("i", [~page for page in copies])

    def _release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            self.pool.release(page) if page >= 0 else self.host.release(~page)
