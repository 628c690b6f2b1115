"""Gives sequences their pages, in every cache group at once, and finds the ones already computed in any tier."""

from array import array
from collections import Counter
from dataclasses import replace
from enum import Enum, auto

from spillgate.engine.api import TierStats
from spillgate.engine.batch import ScheduledSeq
from spillgate.engine.kv.groups.bounded import BoundedGroup, Snapshots
from spillgate.engine.kv.groups.full import AnyGroup
from spillgate.engine.kv.page_table import SeqPages
from spillgate.engine.kv.slabs import Demand, Slabs
from spillgate.engine.kv.tiers import Tiers


class Admission(Enum):
    GRANTED = auto()
    NO_ROOM = auto()
    PAGES_COMING = auto()  # worth waiting for, and no reason to hold up other sequences


class KVCacheManager:
    def __init__(self, page_size: int, groups: list[AnyGroup], tiers: Tiers, slabs: Slabs | None = None) -> None:
        """If any group is bounded, their pools are those of `slabs`, but for one whose pages move to the host."""
        self.page_size, self.tiers, self.groups, self._slabs = page_size, tiers, groups, slabs
        bounded = {index: group for index, group in enumerate(groups) if isinstance(group, BoundedGroup)}
        self.snapshots = Snapshots(bounded, tiers)
        self.is_bounded = bool(bounded)
        self._growing = {index: group for index, group in enumerate(groups) if index not in bounded}
        self._in_slabs = [index for index, group in enumerate(groups) if slabs and group.pool in slabs.pools]
        self._apart = [index for index in range(len(groups)) if index not in self._in_slabs]
        self._target_groups = [index for index, group in self._growing.items() if not group.is_draft_model]
        self._promised: dict[bytes, SeqPages] = {}  # keys that an admitted sequence has yet to compute or load
        self._saving = False
        self._stats = TierStats()

    @property
    def usage(self) -> float:
        return max(group.pool.usage for group in self.groups)

    def admit(self, seq: SeqPages, reusable: int, headroom: int) -> Admission:
        """Hold pages for the sequence's tokens, if `headroom` pages stay free. `finish_load` must follow.

        Up to `reusable` leading tokens come from the cache.
        """
        keys = seq.keys(self.page_size)
        wanted, needed = keys[: reusable // self.page_size], self._pages_for(len(seq.tokens))
        runs = {index: group.find(wanted, needed, headroom) for index, group in self._growing.items()}
        count = min((len(runs[index]) for index in self._target_groups), default=len(wanted))
        seq.pages_on_device = self.snapshots.on_device(wanted[:count])
        if self._awaits(seq, wanted):
            return Admission.PAGES_COMING
        runs = {index: pages[:count] for index, pages in runs.items()}
        if not all(self.groups[index].has_room(pages, needed, headroom) for index, pages in runs.items()):
            return Admission.NO_ROOM

        stored = self._choose_hit(seq, wanted, runs)
        hits = [
            runs[index][: seq.pages_hit] if index in runs else group.find(wanted[: seq.pages_hit], needed, headroom)
            for index, group in enumerate(self.groups)
        ]
        found = list(zip(self.groups, hits, strict=True))
        if slabs := self._slabs:  # a snapshot may have cut the hit short
            if not all(self.groups[index].has_room(hits[index], needed, headroom) for index in self._apart):
                return Admission.NO_ROOM
            if not slabs.grant([self.groups[at].demand(seq, hits[at], needed, headroom) for at in self._in_slabs]):
                scattered = wanted and slabs.available == slabs.count  # only its own hits are in its way
                return self.admit(seq, 0, headroom) if scattered else Admission.NO_ROOM
        seq.tables = [group.take(seq, pages, needed, headroom) for group, pages in found]
        seq.pages_wanted, seq.num_cached, seq.lost = len(wanted), seq.pages_on_device, False
        seq.token_room = len(seq.tokens)  # it asks for no more until `finish_load`
        self._promised.update(dict.fromkeys(keys[seq.num_cached :], seq))
        self.snapshots.remember(keys)
        self._restore(seq, stored)
        return Admission.GRANTED

    def fits_beside(self, seq: SeqPages, reusable: int, others: list[SeqPages]) -> bool:
        """Whether `admit` would grant it if only `others` held pages."""
        wanted = seq.keys(self.page_size)[: reusable // self.page_size]
        pages = [
            group.pages_beside(wanted, self._pages_for(len(seq.tokens)), [other.tables[index] for other in others])
            for index, group in enumerate(self.groups)
        ]
        if self._slabs and not self._slabs.would_hold([pages[index] for index in self._in_slabs]):
            return False
        return all(pages[index] <= self.groups[index].pool.size for index in self._apart)

    def finish_load(self, seq: SeqPages) -> dict[str, int] | None:
        """How many leading tokens each tier supplied. None while pages are on their way, or if it is `lost`."""
        restores = [table.restore for table in seq.tables if table.restore]
        for restore in restores:
            restore.advance()
        if not all(restore.ended for restore in restores):
            return None
        sources = [table.restore.sources if table.restore else [] for table in seq.tables]
        arrived = [table.num_cached + len(each) for table, each in zip(seq.tables, sources, strict=True)]
        cached = min((arrived[index] for index in self._target_groups), default=seq.pages_hit)
        seq.lost = not self.snapshots.arrived(seq, cached, sources)
        if seq.lost:
            return None

        suppliers = self._suppliers(seq, cached, sources)
        seq.num_draft_kv = (
            min([cached, *(count for count, group in zip(arrived, self.groups, strict=True) if group.is_draft_model)])
            * self.page_size
        )
        for group, table in zip(self.groups, seq.tables, strict=True):
            group.finish_load(table, cached, self._pages_for(len(seq.tokens)))
        self._note_room(seq)
        self.cache_pages(seq, cached * self.page_size)
        start = max(0, cached - max(group.pages_to_recompute() for group in self.groups))
        seq.recomputed = range(start * self.page_size, cached * self.page_size) if start < cached else range(0)

        supplied = {"device": 0} | {tier: n * self.page_size for tier, n in Counter(suppliers[:start]).items()}
        missed = seq.pages_wanted * self.page_size - supplied["device"]
        self._stats.hit_tokens += supplied["device"]
        self._stats.miss_tokens += missed
        self.tiers.count_lookup(missed, supplied)
        return supplied

    def grow(self, seq: SeqPages, tokens: int, headroom: int = 0) -> bool:
        """Make room for `tokens` tokens in all, if `headroom` pages stay free. A long prompt may get it bit by bit."""
        if tokens > seq.token_room:
            groups, tables = self.groups, seq.tables
            if not all(groups[index].can_grow(tables[index], tokens, headroom) for index in self._apart):
                return False
            demands = [Demand([], groups[index].growth(tables[index], tokens, headroom)) for index in self._in_slabs]
            if self._slabs and not self._slabs.grant(demands):
                return False
            for group, table in zip(groups, tables, strict=True):
                group.grow(table, tokens)
            self._note_room(seq)
        return True

    def page_lists(self, seq: SeqPages, tokens: int) -> "list[array[int]]":
        """For each group, a copy of the pages that cover the first `tokens` tokens."""
        count = self._pages_for(tokens)
        return [group.page_list(table, count) for group, table in zip(self.groups, seq.tables, strict=True)]

    def describe_step(self, seq: SeqPages, scheduled: ScheduledSeq) -> None:
        """Add what bounded groups need to know of a step besides their pages."""
        scheduled.recomputed = seq.recomputed
        for index, group in self.snapshots.groups.items():
            group.describe_step(seq, seq.tables[index], scheduled)

    def cache_pages(self, seq: SeqPages, computed: int) -> None:
        """Offer the full pages among the first `computed` tokens, whose steps have ended, to every tier."""
        for index, bounded in self.snapshots.groups.items():
            if bounded.accept(seq.tables[index], computed):
                self._note_room(seq)
        keys = seq.keys(self.page_size)
        for index, (group, table) in enumerate(zip(self.groups, seq.tables, strict=True)):
            count = (min(computed, seq.num_draft_kv) if group.is_draft_model else computed) // self.page_size
            if count > table.num_cached:
                self.tiers.spill(index, group.cache_pages(table, keys, count))
        for key in keys[seq.num_cached : computed // self.page_size]:
            self._promised.pop(key, None)
            seq.num_cached += 1

    def release(self, seq: SeqPages) -> None:
        """No step in flight may touch the sequence's pages. A copy in flight may: it holds them itself."""
        keys = seq.keys(self.page_size)
        for key in keys[seq.num_cached :]:
            if self._promised.get(key) is seq:
                del self._promised[key]
        for index, table in enumerate(seq.tables):
            if table.restore:
                table.restore.ended = True
            self.tiers.spill(index, self.groups[index].release(table, keys))
        seq.tables = []

    def begin_saving(self) -> bool:
        """After a preemption. Its snapshot is new to the tiers, and all its pages are useless if that is evicted."""
        self._saving = self.is_bounded
        return self.is_saving()

    def is_saving(self) -> bool:
        """No page may be handed out meanwhile."""
        if self._saving:
            self.tiers.poll()
            self._saving = self.tiers.holding_device_pages
        return self._saving

    def clear(self) -> None:
        """Forget every key. Running sequences keep their pages."""
        self.forget_device()
        self.snapshots.forget()
        self.tiers.clear()

    def forget_device(self) -> None:
        for group in self.groups:
            group.pool.forget_keys()

    def stats(self) -> dict[str, TierStats]:
        device = replace(self._stats)
        for group in self.groups:
            group.pool.add_to(device, group.page_bytes)
        return {"device": device, **self.tiers.stats()}

    def _awaits(self, seq: SeqPages, wanted: list[bytes]) -> bool:
        """Whether a sequence that is at least as urgent is about to supply more of them."""
        for count in range(len(wanted), seq.pages_on_device, -1):
            if (provider := self._promised.get(wanted[count - 1])) and provider.priority <= seq.priority:
                self.snapshots.share(provider, count)
                return True
        return False

    def _choose_hit(self, seq: SeqPages, wanted: list[bytes], runs: dict[int, list[int]]) -> dict[int, int]:
        """Decide where it resumes and leaves snapshots. Returns how many pages each growing group can get."""
        stored = {index: len(pages) for index, pages in runs.items()}
        if seq.lost:  # the lower tiers have had their chance
            seq.pages_hit = seq.pages_on_device
        else:
            for index, count in stored.items():
                stored[index] += self.tiers.worth_loading(index, wanted[count:], self.page_size)
            reach = min((stored[index] for index in self._target_groups), default=len(wanted))
            seq.pages_hit = self.snapshots.anywhere(wanted[:reach], seq.pages_on_device)
        known = min((stored[index] for index in self._target_groups), default=0)
        snapshot_points = self.snapshots.branch(wanted, known), (len(seq.tokens) - 1) // self.page_size
        seq.snapshot_points = tuple(mark for mark in snapshot_points if mark > seq.pages_hit)
        return stored

    def _restore(self, seq: SeqPages, stored: dict[int, int]) -> None:
        keys = seq.keys(self.page_size)
        for index, (group, table) in enumerate(zip(self.groups, seq.tables, strict=True)):
            if places := group.absent(table, min(seq.pages_hit, stored.get(index, 0))):
                gained = seq.pages_hit - seq.pages_on_device
                worth = self.page_size if index in stored else self.snapshots.worth(index, gained, len(places))
                table.restore = self.tiers.restore(
                    index, [keys[place] for place in places], group.destination(table, places), worth
                )

    def _suppliers(self, seq: SeqPages, cached: int, sources: list[list[str]]) -> list[str]:
        """A tier for each page of a hit. Pages that were no use without a snapshot count for the snapshot's."""
        loaded = min((sources[index] for index in self._target_groups), key=len, default=[])
        if snapshot := [tier for index in self.snapshots.groups for tier in sources[index]]:
            on_device, tier = seq.pages_on_device, snapshot[-1]
        else:
            paged_out = max(sum(page < 0 for page in table.pages[: table.num_cached]) for table in seq.tables)
            on_device, tier = cached - len(loaded) - paged_out, "host"
        return ["device"] * on_device + [tier] * (cached - on_device - len(loaded)) + loaded

    def _note_room(self, seq: SeqPages) -> None:
        seq.token_room = min([group.room(table) for group, table in zip(self.groups, seq.tables, strict=True)])

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
