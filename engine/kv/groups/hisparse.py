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
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from operator import itemgetter

from spillgate.engine.kv.groups.full import Group
from spillgate.engine.kv.page_table import PageTable, SeqPages
from spillgate.engine.kv.store import HostStore, TierLink
from spillgate.engine.kv.tiers import Destination

DISK_SHARE = 1 / 8  # of the host pool, for the disk's reads: running sequences must not depend on those ending


def host_pages_for(context_pages: int, disk: bool) -> int:
    """The smallest host pool in which a sequence can always run."""
    return math.ceil((context_pages + 2) / (1 - 1.5 * DISK_SHARE)) if disk else context_pages


@dataclass(eq=False)
class HiSparseTable(PageTable):
    hot: "array[int]" = field(default_factory=lambda: array("i"))  # its hot buffer, once pages may be on the host
    paged_out: int = 0  # leading pages that are
    copied_again: tuple[int, int] | None = None  # `num_cached` and `paged_out` when their copies were last renewed


class HiSparseGroup(Group[HiSparseTable]):
    table_type = HiSparseTable

    def __init__(self, link: TierLink, page_size: int, hot_pages: int, window: int, lookahead: int) -> None:
        """A long prompt is admitted with `window` pages to fill, and takes up to `lookahead` where there is room."""
        assert isinstance(link.store, HostStore)
        super().__init__(link.above, link.store.page_bytes, page_size)
        self.link, self.host = link, link.store.pool
        self._hot_pages, self._window, self._lookahead = hot_pages, window, lookahead
        self._seqs: dict[HiSparseTable, SeqPages] = {}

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

    def pages_beside(self, keys: list[bytes], needed: int, others: list[HiSparseTable]) -> int:
        floor = self._hot_pages + self._window
        return sum(min(len(other.pages), floor) + 1 for other in others) + min(needed, floor)

    def take(self, seq: SeqPages, hits: list[int], needed: int, headroom: int) -> HiSparseTable:
        if self._stays_whole(hits, needed, headroom):
            table = super().take(seq, hits, needed, headroom)
        else:
            for page in hits:
                self.pool.ref(page) if page >= 0 else self.host.ref(~page)
            table = HiSparseTable(array("i", hits + self._allocate(min(self._window, needed - len(hits)))), len(hits))
            table.hot.extend(self._allocate(self._hot_pages))
        self._seqs[table] = seq
        return table

    def page_list(self, table: HiSparseTable, count: int) -> "array[int]":
        return table.pages[:count] + table.hot

    def destination(self, table: HiSparseTable, places: Sequence[int]) -> Destination:
        return partial(self._keep_on_host, table, places[0]) if table.hot else super().destination(table, places)

    def finish_load(self, table: HiSparseTable, cached: int, needed: int) -> None:
        rest = table.pages[cached:]
        fresh = [page for page in rest if page >= 0]
        self._release([page for page in rest if page < 0] + fresh[needed - cached :])
        table.pages[cached:] = array("i", fresh[: needed - cached])
        self._note_moves(table)

    def can_grow(self, table: HiSparseTable, tokens: int, headroom: int) -> bool:
        needed = self.pages_for(tokens)
        if self._may_lag(table):
            self._reclaim(self._wanted(table) + len(self._seqs))
            needed = table.num_cached + 1
        if needed > len(table.pages):
            self._reclaim(needed - len(table.pages) + headroom)
        return super().can_grow(table, needed * self.page_size, headroom)

    def grow(self, table: HiSparseTable, tokens: int) -> None:
        if self._may_lag(table):  # it leaves a page for each sequence
            extra = min(self._wanted(table), self.pool.available - len(self._seqs))
            tokens = max(table.num_cached + 1, len(table.pages) + extra) * self.page_size
        super().grow(table, tokens)

    def release(self, table: HiSparseTable, keys: list[bytes]) -> list[bytes]:
        del self._seqs[table]
        self._release(table.hot)
        return super().release(table, keys)

    def _stays_whole(self, hits: list[int], needed: int, headroom: int) -> bool:
        most = max(self.pool.available - headroom, self._hot_pages + self._window)
        return min(hits, default=0) >= 0 and self._cost(hits, needed) <= most

    def _may_lag(self, table: HiSparseTable) -> bool:
        """A prompt gets its pages as it goes. Not so its last, as a single token is scheduled without asking."""
        return len(table.pages) < self._filled_by(table) - 1

    def _wanted(self, table: HiSparseTable) -> int:
        return min(self._filled_by(table), table.num_cached + self._lookahead) - len(table.pages)

    def _filled_by(self, table: HiSparseTable) -> int:
        return self.pages_for(len(self._seqs[table].tokens))

    def _host_can_take(self, hits: list[int], needed: int) -> bool:
        """Whether the host has room for a new sequence, and for all that those with hot buffers may yet send."""
        paged = [table for table in self._seqs if table.hot]
        resident = set(hits).union(*(table.pages[table.paged_out :] for table in paged))
        owed = sum(page >= 0 or not self.host.is_taken(~page) for page in resident)
        owed += needed - len(hits) + sum(max(0, self._filled_by(table) - len(table.pages)) for table in paged)
        return owed <= self.host.available

    def _parties(self) -> list[tuple[int, list[HiSparseTable]]]:
        """Those who could give up pages, and at most how many; the most first.

        A shared page is free only once all have let go. So sequences that have yet to pay for hot buffers, and share
        more than the price of one, go together.
        """
        parties = defaultdict[object, list[HiSparseTable]](list)
        for table in self._seqs:
            if table.num_cached > (table.paged_out if table.hot else self._hot_pages):
                parties[table if table.hot else table.pages[self._hot_pages]].append(table)
        yields = [
            len({*chain.from_iterable(each.pages[each.paged_out : each.num_cached] for each in party)})
            - self._price(party)
            for party in parties.values()
        ]
        return sorted(
            (pair for pair in zip(yields, parties.values(), strict=True) if pair[0] > 0),
            key=itemgetter(0),
            reverse=True,
        )

    def _price(self, party: list[HiSparseTable]) -> int:
        return 0 if party[0].hot else self._hot_pages * len(party)

    def _reclaim(self, pages: int, *, only_if_enough: bool = False) -> None:
        """Try to have so many available."""
        parties = self._parties() if self.pool.available < pages else []
        if not only_if_enough or self.pool.available + sum(most for most, _ in parties) >= pages:
            for _, party in parties:
                if (missing := pages - self.pool.available) > 0:
                    self._page_out(party, missing)

    def _page_out(self, party: list[HiSparseTable], wanted: int) -> None:
        """Swap their oldest pages. The first to be freed pay for their hot buffers."""
        price, freed, dropped = self._price(party), 0, Counter[int]()
        turns, swaps, uncopied = deque((table, table.paged_out) for table in party), [], []
        while turns and freed < wanted + price:
            table, at = turns.popleft()
            if (page := table.pages[at]) >= 0:
                if (copy := self.host.find(self._keys(table)[at])) is None:
                    uncopied.append((table, at))
                    continue
                self.host.ref(copy)  # before a new copy can evict it
                swaps.append((table, at, copy))
                dropped[page] += 1
                freed += self.pool.would_free(page, releases=dropped[page])
            if at + 1 < table.num_cached:
                turns.append((table, at + 1))
        for table, at in uncopied:
            self._copy_again(table, at)
        if price and freed <= price:
            self._release([~copy for _, _, copy in swaps])
            return
        for table, at, copy in swaps:
            self.pool.release(table.pages[at])
            table.pages[at] = ~copy
        for table in party:
            table.hot.extend(self._allocate(price // len(party)))
            self._note_moves(table)

    def _note_moves(self, table: HiSparseTable) -> None:
        while table.paged_out < len(table.pages) and table.pages[table.paged_out] < 0:
            table.paged_out += 1
        self._seqs[table].moved = True

    def _keys(self, table: HiSparseTable) -> list[bytes]:
        return self._seqs[table].keys(self.page_size)

    def _copy_again(self, table: HiSparseTable, start: int) -> None:
        """Their first copy may have been evicted or forgotten since. No more go than the host has room for.

        Once for each state of the table: two that evicted each other's copies for ever would block preemption.
        """
        state, run = (table.num_cached, table.paged_out), slice(start, table.num_cached)
        if self.link.writing or table.copied_again == state:
            return
        table.copied_again = state
        pairs = [pair for pair in zip(self._keys(table)[run], table.pages[run], strict=True) if pair[1] >= 0]
        for key, page in pairs[: self.host.available]:
            self.pool.cache_page(page, key)
            self.link.offer([key])
        self.link.pump()

    def _keep_on_host(self, table: HiSparseTable, start: int, done: int, keys: list[bytes]) -> None:
        copies = self.host.find_run(keys)
        for page in copies:
            self.host.ref(page)
        table.pages[start + done : start + done] = array("i", [~page for page in copies])

    def _release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            self.pool.release(page) if page >= 0 else self.host.release(~page)
