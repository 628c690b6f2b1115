"""The tiers below the device, for every cache group: what is copied down, and what is worth fetching back."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import takewhile

from spillgate.engine.api import TierStats
from spillgate.engine.kv.store import Copies, HostStore, MovingAverage, TierLink

# The device pages to fill; or a function that keeps keys' pages on the host, and is told how many came before them.
Destination = list[int] | Callable[[int, list[bytes]], None]

_NEGLIGIBLE = 0.02  # seconds: a load this quick is never worth doubting
_MIN_PATIENCE = 1.0  # seconds: a restore is looked at only between steps
_LONGEST_WAIT = 120.0  # seconds, for pages that were computed elsewhere to spare this device the work


class Restore:
    """Brings a run of one group's pages back to the device: straight from the host, or from further down through it.

    `sources` grows by a tier's name for each page that arrives. It stops at the first that is missing or late.
    """

    def __init__(self, host: TierLink, keys: list[bytes], pages: Destination, overdue: Callable[[], bool]) -> None:
        self.sources: list[str] = []
        self.ended = False
        self._host, self._keys, self._pages, self._overdue = host, keys, pages, overdue
        self._staged: dict[bytes, str] = {}  # keys that this restore brought to the host, and from where
        self._below = list(host.below)  # those that have not let it down
        self._waiting_on: TierLink | None = None

    def advance(self) -> None:
        host = self._host
        if self.ended or self._waiting_on is host:  # a copy into the device's pages cannot be walked away from
            return
        rest = self._keys[len(self.sources) :]
        if not self._waiting_on and (run := list(takewhile(host.store.__contains__, rest))):
            self._load(run)
        elif rest and self._overdue():
            self.ended = True
            if late := self._waiting_on or self._source(rest[0]):
                late.stats.late_reads += 1
        elif not self._waiting_on:
            if rest and (link := self._source(rest[0])):
                self._stage(link, list(takewhile(lambda key: key in link.store and key not in host.store, rest)))
            else:
                self.ended = True

    def _source(self, key: bytes) -> TierLink | None:
        return next((link for link in self._below if key in link.store), None)

    def _load(self, keys: list[bytes]) -> None:
        host = self._host

        def done(count: int) -> None:
            self.sources += [self._staged.get(key, host.store.name) for key in keys[:count]]
            self._waiting_on = None
            self.ended |= count < len(keys)
            self.advance()

        if callable(self._pages):
            self._pages(len(self.sources), keys)
            done(len(keys))
        else:
            self._waiting_on = host
            host.read(keys, self._pages[len(self.sources) :][: len(keys)], done)

    def _stage(self, link: TierLink, keys: list[bytes]) -> None:
        pool = link.above
        # With no room at all, the next poll tries again.
        pages = [pool.allocate() for _ in keys[: min(pool.available, link.most_staged - link.pages_reading)]]

        def done(count: int) -> None:
            for key, page in zip(keys[:count], pages, strict=False):
                pool.cache_page(page, key)
            self._staged.update(dict.fromkeys(keys[:count], link.store.name))
            for page in reversed(pages):
                pool.release(page)
            if count < len(pages):
                self._below.remove(link)
            self._waiting_on = None
            self.advance()  # at once, before anything can evict what has just come

        if pages:
            self._waiting_on = link
            link.read(keys[: len(pages)], pages, done)


class Tiers:
    def __init__(self, links: list[TierLink], copies: Copies) -> None:
        """`links` has each group's link from the device to the host. With none, there are no tiers."""
        self.copies = copies
        self.compute_pace = MovingAverage()  # of prefilling a token
        self.links = links

    @property
    def holding_device_pages(self) -> bool:
        return any(link.writing or link.pages_reading for link in self.links)

    def spill(self, group: int, keys: list[bytes]) -> None:
        """These device pages were just in use, the last of them most recently."""
        if self.links:
            self.links[group].offer(keys)

    def holds(self, group: int, key: bytes) -> bool:
        """Whether some tier is known to have it."""
        return any(key in link.store for link in self._chain(group))

    def worth_loading(self, group: int, keys: list[bytes], page_size: int) -> int:
        """How many leading `keys` are stored, and quicker to load than to compute again."""
        chain, sources = self._chain(group), []
        for key in keys:
            if not (link := next((link for link in chain if key in link.store), None)):
                break
            sources.append(link)
        count = len(sources)
        for link, pages in Counter(sources).items():
            load = link.pace.estimate(link.pages_reading + pages) or 0
            compute = self.compute_pace.estimate(pages * page_size)
            if link.store.is_optional and compute is not None and load > max(compute, _NEGLIGIBLE):
                link.pace.relent(0.9)
                link.stats.skipped_reads += 1
                count = min(count, sources.index(link))
        return count

    def restore(self, group: int, keys: list[bytes], pages: Destination, page_size: int) -> Restore:
        """Begin filling `pages`. The wait for a slow tier ends once computing them would have been done."""
        compute = self.compute_pace.estimate(len(keys) * page_size)
        insisting = (link.store for link in self._chain(group) if not link.store.is_optional)
        least = _LONGEST_WAIT if any(keys[-1] in store for store in insisting) else _MIN_PATIENCE
        deadline = self.copies.clock() + max(least, 10.0 if compute is None else compute)
        restore = Restore(self.links[group], keys, pages, lambda: self.copies.clock() > deadline)
        restore.advance()
        return restore

    def poll(self) -> None:
        self.copies.poll()
        for link in self._all():
            link.pump()

    def flush(self, seconds: float) -> None:
        """Write all that the device and the host hold to the tiers below them, or as much as `seconds` allow."""
        deadline = self.copies.clock() + seconds
        self.drain(seconds)
        for link in self.links:
            for below in (below for below in link.below if below.store.writable):
                # A slow tier may have let the host evict pages unwritten. They go again, a poolful at a time.
                missing = [key for key in link.above.keys_by_age() if key not in below.store]
                share = max(1, below.above.size // 2)
                for start in range(0, len(missing), share):
                    link.offer(missing[start : start + share])
                    self.drain(deadline - self.copies.clock())

    def evacuate(self, seconds: float) -> None:
        """Flush, and leave the device's most recent pages on the host. Afterwards no copy touches the device."""
        self.flush(seconds)
        for link in self.links:
            assert isinstance(link.store, HostStore)
            link.offer(link.above.keys_by_age()[-link.store.pool.size :])
        self.poll()
        while self.holding_device_pages:
            self.copies.wait(seconds)
            self.poll()

    def drain(self, seconds: float) -> None:
        """Wait for the copies that have begun or are queued."""
        deadline = self.copies.clock() + seconds
        while (left := deadline - self.copies.clock()) > 0:
            self.poll()
            if not self.copies.awaited:
                return
            self.copies.wait(left)

    def clear(self) -> None:
        for link in self._all():
            link.clear()

    def count_lookup(self, missed_tokens: int, supplied: dict[str, int]) -> None:
        """Book the tokens that the device lacked to the tiers that had them, and as misses to those above."""
        for link in self._chain(0):
            hits = supplied.get(link.store.name, 0)
            missed_tokens -= hits
            link.stats.hit_tokens += hits
            link.stats.miss_tokens += missed_tokens

    def stats(self) -> dict[str, TierStats]:
        stats = {link.store.name: replace(link.stats) for link in self._chain(0)}  # groups share a tier's counters
        for link in self._all():
            link.store.add_to(stats[link.store.name])
        return stats

    def _chain(self, group: int) -> list[TierLink]:
        return [self.links[group], *self.links[group].below] if self.links else []

    def _all(self) -> Iterator[TierLink]:
        return (link for group in range(len(self.links)) for link in self._chain(group))
