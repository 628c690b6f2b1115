"""Gives sequences their pages, in every cache group at once, and finds the ones already computed in any tier."""

from array import array
from collections import Counter
from dataclasses import replace
from enum import Enum, auto

from spillgate.engine.api import TierStats
from spillgate.engine.kv.bounded import BoundedGroup
from spillgate.engine.kv.checkpoints import Checkpoints
from spillgate.engine.kv.group import Group
from spillgate.engine.kv.lease import Lease
from spillgate.engine.kv.slabs import Demand, Slabs
from spillgate.engine.kv.state import StateGroup
from spillgate.engine.kv.tiers import Tiers
from spillgate.engine.plan import Work


class Admission(Enum):
    GRANTED = auto()
    NO_ROOM = auto()
    PAGES_COMING = auto()  # worth waiting for, and no reason to hold up other sequences


class KVCache:
    def __init__(self, page_size: int, groups: list[Group], tiers: Tiers, slabs: Slabs | None = None) -> None:
        """The groups' pools are those of `slabs` if any group is bounded."""
        self.page_size, self.tiers, self.groups, self._slabs = page_size, tiers, groups, slabs
        bounded = {index: group for index, group in enumerate(groups) if isinstance(group, BoundedGroup)}
        self.checkpoints = Checkpoints(bounded, tiers)
        self.is_bounded = bool(bounded)
        self._states = [(index, group) for index, group in bounded.items() if isinstance(group, StateGroup)]
        self._growing = {index: group for index, group in enumerate(groups) if index not in bounded}
        self._leading = [index for index, group in self._growing.items() if not group.lags]
        self._promised: dict[bytes, Lease] = {}  # keys that an admitted sequence has yet to compute or load
        self._saving = False
        self._stats = TierStats()

    @property
    def usage(self) -> float:
        return max(group.pool.usage for group in self.groups)

    def admit(self, lease: Lease, reusable: int, headroom: int) -> Admission:
        """Hold pages for the lease's tokens, if `headroom` pages stay free. `settle` must follow.

        Up to `reusable` leading tokens come from the cache.
        """
        keys = lease.keys(self.page_size)
        wanted, needed = keys[: reusable // self.page_size], self._pages_for(len(lease.tokens))
        runs = {index: group.find(wanted, needed, headroom) for index, group in self._growing.items()}
        count = min((len(runs[index]) for index in self._leading), default=len(wanted))
        lease.on_device = self.checkpoints.on_device(wanted[:count])
        if self._awaits(lease, wanted):
            return Admission.PAGES_COMING
        runs = {index: pages[:count] for index, pages in runs.items()}
        if not all(self.groups[index].has_room(pages, needed, headroom) for index, pages in runs.items()):
            return Admission.NO_ROOM

        stored = self._choose_hit(lease, wanted, runs)
        hits = [
            runs[index][: lease.resumed] if index in runs else group.find(wanted[: lease.resumed], needed, headroom)
            for index, group in enumerate(self.groups)
        ]
        found = list(zip(self.groups, hits, strict=True))
        if (slabs := self._slabs) and not slabs.grant([g.demand(lease, pages, needed, headroom) for g, pages in found]):
            scattered = wanted and slabs.available == slabs.count  # only its own hits are in its way
            return self.admit(lease, 0, headroom) if scattered else Admission.NO_ROOM
        lease.holdings = [group.take(lease, pages, needed, headroom) for group, pages in found]
        lease.looked_up, lease.published, lease.lost = len(wanted), lease.on_device, False
        lease.room = len(lease.tokens)  # it asks for no more until it has settled
        self._promised.update(dict.fromkeys(keys[lease.published :], lease))
        self.checkpoints.remember(keys)
        self._restore(lease, stored)
        return Admission.GRANTED

    def fits_beside(self, lease: Lease, reusable: int, others: list[Lease]) -> bool:
        """Whether `admit` would grant it if only `others` held pages."""
        wanted = lease.keys(self.page_size)[: reusable // self.page_size]
        pages = [
            group.pages_beside(wanted, self._pages_for(len(lease.tokens)), [other.holdings[index] for other in others])
            for index, group in enumerate(self.groups)
        ]
        if self._slabs:
            return self._slabs.would_hold(pages)
        return all(count <= group.pool.size for count, group in zip(pages, self.groups, strict=True))

    def settle(self, lease: Lease) -> dict[str, int] | None:
        """How many leading tokens each tier supplied. None while pages are on their way, or if the lease is `lost`."""
        restores = [holding.restore for holding in lease.holdings if holding.restore]
        for restore in restores:
            restore.advance()
        if not all(restore.ended for restore in restores):
            return None
        sources = [holding.restore.sources if holding.restore else [] for holding in lease.holdings]
        arrived = [holding.published + len(each) for holding, each in zip(lease.holdings, sources, strict=True)]
        cached = min((arrived[index] for index in self._leading), default=lease.resumed)
        lease.lost = not self.checkpoints.arrived(lease, cached, sources)
        if lease.lost:
            return None

        suppliers = self._suppliers(lease, cached, sources)
        lease.drafted = min(cached, arrived[-1]) * self.page_size
        for group, holding in zip(self.groups, lease.holdings, strict=True):
            group.settle(holding, cached, self._pages_for(len(lease.tokens)))
        self._note_room(lease)
        self.publish(lease, cached * self.page_size)
        start = max(0, cached - max(group.pages_to_replay() for group in self.groups))
        lease.replayed = range(start * self.page_size, cached * self.page_size) if start < cached else range(0)

        supplied = {"device": 0} | {tier: n * self.page_size for tier, n in Counter(suppliers[:start]).items()}
        missed = lease.looked_up * self.page_size - supplied["device"]
        self._stats.hit_tokens += supplied["device"]
        self._stats.miss_tokens += missed
        self.tiers.count_lookup(missed, supplied)
        return supplied

    def grow(self, lease: Lease, tokens: int, headroom: int = 0) -> bool:
        """Make room for `tokens` tokens in all, if `headroom` pages stay free. A long prompt may get it bit by bit."""
        if tokens > lease.room:
            held = list(zip(self.groups, lease.holdings, strict=True))
            if self._slabs:
                fits = self._slabs.grant([Demand([], group.growth(each, tokens, headroom)) for group, each in held])
            else:
                fits = all(group.can_grow(holding, tokens, headroom) for group, holding in held)
            if not fits:
                return False
            for group, holding in held:
                group.grow(holding, tokens)
            self._note_room(lease)
        return True

    def tables(self, lease: Lease, tokens: int) -> "list[array[int]]":
        """For each group, a copy of the page list that covers the first `tokens` tokens, then any hot buffer's."""
        return [holding.pages[: self._pages_for(tokens)] + holding.hot for holding in lease.holdings]

    def complete_work(self, lease: Lease, work: Work) -> None:
        """Add what bounded groups need to know of a step besides their tables."""
        work.replayed = lease.replayed
        for index, group in self._states:
            work.source, work.targets = group.plan(lease.holdings[index], work.length, bool(work.drafts))
            lease.room = group.room(lease.holdings[index])  # it ends within a page that the other groups have

    def publish(self, lease: Lease, computed: int) -> None:
        """Offer the full pages among the first `computed` tokens, whose steps have ended, to every tier."""
        for index, states in self._states:
            states.accept(lease.holdings[index], computed)
            self._note_room(lease)
        keys = lease.keys(self.page_size)
        for index, (group, holding) in enumerate(zip(self.groups, lease.holdings, strict=True)):
            count = (min(computed, lease.drafted) if group.lags else computed) // self.page_size
            if count > holding.published:
                self.tiers.spill(index, group.publish(holding, keys, count))
        for key in keys[lease.published : computed // self.page_size]:
            self._promised.pop(key, None)
            lease.published += 1

    def release(self, lease: Lease) -> None:
        """No step in flight may touch the lease's pages. A copy in flight may: it holds them itself."""
        keys = lease.keys(self.page_size)
        for key in keys[lease.published :]:
            if self._promised.get(key) is lease:
                del self._promised[key]
        for index, holding in enumerate(lease.holdings):
            if holding.restore:
                holding.restore.ended = True
            self.tiers.spill(index, self.groups[index].release(holding, keys))
        lease.holdings = []

    def begin_saving(self) -> bool:
        """After a preemption. Its checkpoint is new to the tiers, and all its pages are useless if that is evicted."""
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
        self.checkpoints.forget()
        self.tiers.clear()

    def forget_device(self) -> None:
        for group in self.groups:
            group.pool.forget_keys()

    def stats(self) -> dict[str, TierStats]:
        device = replace(self._stats)
        for group in self.groups:
            group.pool.add_to(device, group.page_bytes)
        return {"device": device, **self.tiers.stats()}

    def _awaits(self, lease: Lease, wanted: list[bytes]) -> bool:
        """Whether a sequence that is at least as urgent is about to supply more of them."""
        for count in range(len(wanted), lease.on_device, -1):
            if (provider := self._promised.get(wanted[count - 1])) and provider.priority <= lease.priority:
                self.checkpoints.share(provider, count)
                return True
        return False

    def _choose_hit(self, lease: Lease, wanted: list[bytes], runs: dict[int, list[int]]) -> dict[int, int]:
        """Decide where it resumes and leaves checkpoints. Returns how many pages each growing group can get."""
        stored = {index: len(pages) for index, pages in runs.items()}
        if lease.lost:  # the lower tiers have had their chance
            lease.resumed = lease.on_device
        else:
            for index, count in stored.items():
                stored[index] += self.tiers.worth_loading(index, wanted[count:], self.page_size)
            reach = min((stored[index] for index in self._leading), default=len(wanted))
            lease.resumed = self.checkpoints.anywhere(wanted[:reach], lease.on_device)
        known = min((stored[index] for index in self._leading), default=0)
        marks = self.checkpoints.branch(wanted, known), (len(lease.tokens) - 1) // self.page_size
        lease.marks = tuple(mark for mark in marks if mark > lease.resumed)
        return stored

    def _restore(self, lease: Lease, stored: dict[int, int]) -> None:
        keys = lease.keys(self.page_size)
        for index, (group, holding) in enumerate(zip(self.groups, lease.holdings, strict=True)):
            if places := group.absent(holding, min(lease.resumed, stored.get(index, 0))):
                gained = lease.resumed - lease.on_device
                worth = self.page_size if index in stored else self.checkpoints.worth(index, gained, len(places))
                holding.restore = self.tiers.restore(
                    index, [keys[place] for place in places], group.destination(holding, places), worth
                )

    def _suppliers(self, lease: Lease, cached: int, sources: list[list[str]]) -> list[str]:
        """A tier for each page of a hit. Pages that were no use without a checkpoint count for the checkpoint's."""
        loaded = min((sources[index] for index in self._leading), key=len, default=[])
        if checkpoint := [tier for index in self.checkpoints.groups for tier in sources[index]]:
            on_device, tier = lease.on_device, checkpoint[-1]
        else:
            paged_out = sum(page < 0 for page in lease.holdings[0].pages[: lease.holdings[0].published])
            on_device, tier = cached - len(loaded) - paged_out, "host"
        return ["device"] * on_device + [tier] * (cached - on_device - len(loaded)) + loaded

    def _note_room(self, lease: Lease) -> None:
        lease.room = min([group.room(holding) for group, holding in zip(self.groups, lease.holdings, strict=True)])

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
