"""An adapter is a run of ordinary pages, which each of its sequences holds beside its own.

So it has no memory or policy of its own: it is admitted, preempted, evicted and spilled as KV is. Its file is the last
tier.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from spillgate.engine.api import AdapterStats
from spillgate.engine.kv.manager import Admission, KVCacheManager
from spillgate.engine.kv.page_table import AdapterPages, SeqPages
from spillgate.engine.kv.slabs import Demand
from spillgate.engine.kv.tiers import Restore

_PATIENCE = 2.0  # seconds for which others may overtake a sequence that only --max-loras holds back

# Given a folder and its digest, begins to write pages by their places in the adapter. Text says why that failed.
Fill = Callable[[str, bytes, dict[int, int]], Future[int | str]]


class Settings(NamedTuple):
    group: int  # whose pool has the adapters
    fill: Fill
    most_adapters: int | None
    most_pages: int  # that a step's inputs can list
    spills: bool  # not if ranks keep one host page between them, as each has its own share of an adapter


class _Load(NamedTuple):
    places: list[int]
    began: float
    restore: Restore | None


class AdaptedCache(KVCacheManager):
    def __init__(self, settings: Settings, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.settings, self.totals = settings, AdapterStats()
        self.failed: list[tuple[AdapterPages, str]] = []
        self.loading: dict[AdapterPages, _Load] = {}  # each holds its adapter
        self.held: set[AdapterPages] = set()
        self._group = self.groups[settings.group]
        self._idle: OrderedDict[bytes, list[bytes]] = OrderedDict()  # keys by digest, least recently used first

    def admit(self, seq: SeqPages, reusable: int, headroom: int) -> Admission:
        """It is granted while its adapter is still on its way, and then waits as it would for KV."""
        if not (adapter := seq.adapter):
            return super().admit(seq, reusable, headroom)
        if not adapter.holders and len(self.held) == self.settings.most_adapters:
            now = self.tiers.copies.clock()
            adapter.kept_out_at = min(adapter.kept_out_at, now)
            return Admission.PAGES_COMING if now < adapter.kept_out_at + _PATIENCE else Admission.NO_ROOM
        is_alone = self._slabs and self._slabs.available == self._slabs.count
        if not self._hold(adapter, headroom):
            return Admission.NO_ROOM
        admission = super().admit(seq, reusable, headroom)
        if is_alone and admission is Admission.NO_ROOM:  # only its own hits, scattered over slabs, are in its way
            admission = super().admit(seq, 0, headroom)
        if admission is Admission.GRANTED:
            adapter.kept_out_at = float("inf")
        else:
            self._let_go(adapter)
            if is_alone and admission is Admission.NO_ROOM and not adapter.holders:
                self._evict(adapter.digest)
        return admission

    def finish_load(self, seq: SeqPages) -> dict[str, int] | None:
        return None if seq.adapter and not seq.adapter.is_ready else super().finish_load(seq)

    def release(self, seq: SeqPages) -> None:
        super().release(seq)
        if seq.adapter:  # last, as the sequence's pages are no use without it
            self._let_go(seq.adapter)

    def is_resident(self, adapter: AdapterPages) -> bool:
        return adapter.is_ready or 0 < len(self._group.pool.find_run(adapter.keys)) == len(adapter.keys)

    def load_ahead(self, adapter: AdapterPages) -> bool:
        """Make it the last to be evicted, if it leaves as much again for the sequences that run."""
        if not adapter.holders and len(self.held) == self.settings.most_adapters:
            return False
        if has_room := self._hold(adapter, len(adapter.keys)):
            self._let_go(adapter)
        return has_room

    def longest_beside(self, adapter: AdapterPages, tokens: int) -> int:
        """How many of so many tokens one sequence can have, with the pool to itself."""

        def overflows(length: int) -> bool:
            pages = [group.pages_to_prefill(group.pages_for(length)) for group in self.groups]
            pages[self.settings.group] += len(adapter.keys)
            if not self._slabs:
                return any(count > group.pool.size for count, group in zip(pages, self.groups, strict=True))
            pools = zip(pages, self._slabs.pools, strict=True)  # a run may begin anywhere in a slab
            return not self._slabs.would_hold([count + pool.per_slab for count, pool in pools])

        if len(adapter.keys) > self.settings.most_pages:
            return 0
        return bisect_left(range(1, tokens + 1), True, key=overflows) if overflows(tokens) else tokens

    def poll(self) -> None:
        """Read from their files what the lower tiers have failed to supply."""
        self.tiers.poll()
        for adapter, load in list(self.loading.items()):
            if restore := load.restore:
                restore.advance()
                if restore.ended:
                    self._read_file(adapter, load, restore.sources)

    def count_resident(self) -> tuple[int, int]:
        """Adapters and their bytes. The pool evicts the oldest first, from its last page."""
        while self._idle and self._group.pool.find(next(iter(self._idle.values()))[-1]) is None:
            self._idle.popitem(last=False)
        pages = sum(map(len, self._idle.values())) + sum(len(adapter.keys) for adapter in self.held)
        return len(self._idle) + len(self.held), pages * self._group.page_bytes

    def _hold(self, adapter: AdapterPages, headroom: int) -> bool:
        if not adapter.holders:
            found = [self._group.pool.find(key) for key in adapter.keys]
            if not self._has_room([page for page in found if page is not None], len(found), headroom):
                return False
            self._take(adapter, found)
        adapter.holders += 1
        return True

    def _has_room(self, hits: list[int], needed: int, headroom: int) -> bool:
        if needed + sum(len(adapter.keys) for adapter in self.held) > self.settings.most_pages:
            return False
        if not self._slabs:
            return self._group.has_room(hits, needed, headroom)
        ours = Demand(hits, needed - len(hits) + headroom)
        return self._slabs.grant([ours if group is self._group else Demand([], 0) for group in self.groups])

    def _take(self, adapter: AdapterPages, found: list[int | None]) -> None:
        pool, most = self._group.pool, self.settings.most_adapters
        for page in (page for page in found if page is not None):
            pool.ref(page)
        self._idle.pop(adapter.digest, None)
        self.held.add(adapter)
        while most and len(self.held) + len(self._idle) > most:
            self._evict(next(iter(self._idle)))
        nearby: list[int] = []
        adapter.pages = array("i", (pool.allocate(nearby) if page is None else page for page in found))
        places = [place for place, page in enumerate(found) if page is None]
        adapter.is_ready = not places
        if places:
            adapter.holders += 1
            load, keys = _Load(places, self.tiers.copies.clock(), None), [adapter.keys[place] for place in places]
            if self.settings.spills and all(map(partial(self.tiers.holds, self.settings.group), keys)):
                pages = [adapter.pages[place] for place in places]
                restore = self.tiers.restore(self.settings.group, keys, pages, self.page_size)
                self.loading[adapter] = load._replace(restore=restore)
            else:
                self._read_file(adapter, load, [])

    def _read_file(self, adapter: AdapterPages, load: _Load, sources: list[str]) -> None:
        self.loading[adapter] = load._replace(restore=None)
        if rest := {place: adapter.pages[place] for place in load.places[len(sources) :]}:
            filling = self.settings.fill(adapter.adapter.path, adapter.digest, rest)
            self.tiers.copies.when_done(filling, partial(self._end_load, adapter, "file"))
        else:
            self._end_load(adapter, next((tier for tier in sources if tier != "host"), "host"), len(sources))

    def _end_load(self, adapter: AdapterPages, tier: str, result: int | str) -> None:
        load, totals = self.loading.pop(adapter), self.totals
        if isinstance(result, str):
            self.failed.append((adapter, result))
        else:
            for place in load.places:
                self._group.pool.cache_page(adapter.pages[place], adapter.keys[place])
            seconds = self.tiers.copies.clock() - load.began + adapter.seconds_to_identify
            adapter.is_ready, adapter.seconds_to_identify = True, 0
            totals.loads[tier] = totals.loads.get(tier, 0) + 1
            totals.load_seconds[tier] = totals.load_seconds.get(tier, 0) + seconds
            self._spill(adapter)
        self._let_go(adapter)

    def _let_go(self, adapter: AdapterPages) -> None:
        adapter.holders -= 1
        if adapter.holders:
            return
        for page in reversed(adapter.pages):
            self._group.pool.release(page)
        self.held.remove(adapter)
        if adapter.is_ready:
            self._idle[adapter.digest] = adapter.keys
            self._spill(adapter)
        adapter.is_ready = False

    def _spill(self, adapter: AdapterPages) -> None:
        if self.settings.spills:
            self.tiers.spill(self.settings.group, adapter.keys[::-1])

    def _evict(self, digest: bytes) -> None:
        for key in self._idle.pop(digest, ()):
            self._group.pool.evict(key)
