"""Gives sequences their pages, in every cache group at once, and finds the ones already computed in any tier."""

from array import array
from collections import Counter
from dataclasses import replace
from enum import Enum, auto

from spillgate.engine.api import TierStats
from spillgate.engine.kv.group import Group
from spillgate.engine.kv.lease import Lease
from spillgate.engine.kv.tiers import Tiers


class Admission(Enum):
    GRANTED = auto()
    NO_ROOM = auto()
    PAGES_COMING = auto()  # worth waiting for, and no reason to hold up other sequences


class KVCache:
    def __init__(self, page_size: int, groups: list[Group], tiers: Tiers) -> None:
        self.page_size, self.tiers = page_size, tiers
        self._groups = groups
        self._leading = [index for index, group in enumerate(groups) if not group.lags]
        self._promised: dict[bytes, Lease] = {}  # keys that an admitted sequence has yet to compute or load
        self._stats = TierStats()

    @property
    def usage(self) -> float:
        return max(1 - group.pool.available / group.pool.size for group in self._groups)

    def admit(self, lease: Lease, reusable: int, headroom: int) -> Admission:
        """Hold pages for the lease's tokens, if `headroom` pages stay free. `settle` must follow.

        Up to `reusable` leading tokens come from the cache.
        """
        keys = lease.keys(self.page_size)
        wanted, needed = keys[: reusable // self.page_size], self._pages_for(len(lease.tokens))
        hits = [group.find(wanted, needed, headroom) for group in self._groups]
        count = min(len(hits[index]) for index in self._leading)
        hits = [pages[:count] for pages in hits]
        provider = self._promised.get(wanted[count]) if count < len(wanted) else None
        if provider and provider.priority <= lease.priority:
            return Admission.PAGES_COMING

        found = list(zip(self._groups, hits, strict=True))
        if not all(group.has_room(pages, needed, headroom) for group, pages in found):
            return Admission.NO_ROOM
        lease.holdings = [group.take(lease, pages, needed, headroom) for group, pages in found]
        lease.looked_up, lease.room = len(wanted), len(lease.tokens)  # it asks for no more until it has settled
        self._promised.update(dict.fromkeys(keys[count:], lease))

        stored = [
            len(pages) + self.tiers.worth_loading(index, wanted[len(pages) :], self.page_size)
            for index, pages in enumerate(hits)
        ]
        reach = min(stored[index] for index in self._leading)
        for index, holding in enumerate(lease.holdings):
            run = slice(holding.published, min(reach, stored[index]))
            if wanted[run]:
                destination = self._groups[index].destination(holding, run)
                holding.restore = self.tiers.restore(index, wanted[run], destination, self.page_size)
        return Admission.GRANTED

    def fits_beside(self, lease: Lease, reusable: int, others: list[Lease]) -> bool:
        """Whether `admit` would grant it if only `others` held pages."""
        wanted = lease.keys(self.page_size)[: reusable // self.page_size]
        return all(
            group.fits_beside(wanted, self._pages_for(len(lease.tokens)), [other.holdings[index] for other in others])
            for index, group in enumerate(self._groups)
        )

    def settle(self, lease: Lease) -> dict[str, int] | None:
        """How many leading tokens each tier supplied, or None while pages are still on their way."""
        restores = [holding.restore for holding in lease.holdings if holding.restore]
        for restore in restores:
            restore.advance()
        if not all(restore.ended for restore in restores):
            return None
        hits = lease.holdings[0].pages[: lease.holdings[0].published]
        on_device = sum(page >= 0 for page in hits)
        sources = [holding.restore.sources if holding.restore else [] for holding in lease.holdings]
        loaded = ["host"] * (len(hits) - on_device) + min((sources[index] for index in self._leading), key=len)
        cached = on_device + len(loaded)
        lease.drafted = min(cached, lease.holdings[-1].published + len(sources[-1])) * self.page_size
        for group, holding in zip(self._groups, lease.holdings, strict=True):
            group.settle(holding, cached, self._pages_for(len(lease.tokens)))
        lease.room = len(lease.holdings[0].pages) * self.page_size
        self.publish(lease, cached * self.page_size)

        supplied = {tier: pages * self.page_size for tier, pages in {"device": on_device, **Counter(loaded)}.items()}
        missed = (lease.looked_up - on_device) * self.page_size
        self._stats.hit_tokens += supplied["device"]
        self._stats.miss_tokens += missed
        self.tiers.count_lookup(missed, supplied)
        return supplied

    def grow(self, lease: Lease, tokens: int, headroom: int = 0) -> bool:
        """Make room for `tokens` tokens in all, if `headroom` pages stay free. A long prompt may get it bit by bit."""
        if tokens > lease.room:
            needed, held = self._pages_for(tokens), list(zip(self._groups, lease.holdings, strict=True))
            for group, holding in held:
                if not group.can_grow(holding, needed, headroom):
                    return False
            for group, holding in held:
                group.grow(holding, needed)
            lease.room = len(lease.holdings[0].pages) * self.page_size
        return True

    def tables(self, lease: Lease, tokens: int) -> "list[array[int]]":
        """For each group, a copy of the page list that covers the first `tokens` tokens, then any hot buffer's."""
        return [holding.pages[: self._pages_for(tokens)] + holding.hot for holding in lease.holdings]

    def publish(self, lease: Lease, computed: int) -> None:
        """Offer the full pages among the first `computed` tokens, whose steps have ended, to every tier."""
        for index, holding in enumerate(lease.holdings):
            count = (min(computed, lease.drafted) if self._groups[index].lags else computed) // self.page_size
            if count > holding.published:
                keys = lease.keys(self.page_size)[holding.published : count]
                for key, page in zip(keys, holding.pages[holding.published :], strict=False):
                    if page >= 0:
                        self._groups[index].pool.publish(page, key)
                    self._promised.pop(key, None)
                self.tiers.spill(index, keys)
                holding.published = count

    def release(self, lease: Lease) -> None:
        """No step in flight may touch the lease's pages. A copy in flight may: it holds them itself."""
        keys = lease.keys(self.page_size)
        for key in keys[lease.holdings[0].published :]:
            if self._promised.get(key) is lease:
                del self._promised[key]
        for index, holding in enumerate(lease.holdings):
            if holding.restore:
                holding.restore.ended = True
            self._groups[index].release(holding)
            self.tiers.spill(index, keys[: holding.published][::-1])  # tails first there too
        lease.holdings = []

    def clear(self) -> None:
        """Forget every key. Running sequences keep their pages."""
        self.forget_device()
        self.tiers.clear()

    def forget_device(self) -> None:
        for group in self._groups:
            group.pool.forget_keys()

    def stats(self) -> dict[str, TierStats]:
        device = replace(self._stats)
        for group in self._groups:
            group.pool.add_to(device, group.page_bytes)
        return {"device": device, **self.tiers.stats()}

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
