"""A tier below the device, and the policy that moves pages between it and the pool above. No bytes are seen here."""

import math
import time
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple, TypeVar

from spillgate.engine.api import TierStats
from spillgate.engine.kv.pool import PagePool

T = TypeVar("T")

_STUCK_AFTER = 30.0  # seconds; an idle engine then stops polling for it


class Copies:
    """Those that run in the background. Their books are kept on the engine's thread, so nothing else needs a lock."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._pending: dict[Future[Any], tuple[Callable[[Any], None], float, Callable[[], bool]]] = {}

    def __len__(self) -> int:
        return len(self._pending)

    @property
    def expected(self) -> bool:
        """Whether some copy is likely to end soon."""
        return any(self.clock() - began < _STUCK_AFTER for _, began, _ in self._pending.values())

    @property
    def awaited(self) -> bool:
        """Whether some copy is worth holding up a sleep or a stop for."""
        return any(matters() for _, _, matters in self._pending.values())

    def when_done(
        self, copy: Future[T], confirm: Callable[[T], None], matters: Callable[[], bool] = lambda: True
    ) -> None:
        self._pending[copy] = confirm, self.clock(), matters

    def poll(self) -> None:
        for copy in [copy for copy in self._pending if copy.done()]:
            self._pending.pop(copy)[0](copy.result())

    def wait(self, seconds: float) -> None:
        """Until a copy ends, or for so long."""
        wait(self._pending, seconds, FIRST_COMPLETED) if self._pending else time.sleep(seconds)


class Copied(NamedTuple):
    pages: int  # how many leading pages arrived whole
    seconds: float


Confirm = Callable[[Copied], None]


class Store(ABC):
    """One cache group's pages under their keys. The caller holds the `pages` of the pool above until `confirm`."""

    name: str
    page_bytes: int
    is_optional = True  # whether its pages are passed over when computing them would be quicker

    @property
    def writable(self) -> bool:
        return True

    @abstractmethod
    def __contains__(self, key: bytes) -> bool:
        """True only once the page's copy is confirmed."""

    def touch(self, key: bytes) -> None:  # noqa: B027
        """Make a stored page the last to be evicted."""

    def write(self, keys: list[bytes], pages: list[int], confirm: Confirm) -> None:
        """Only called while it is `writable`."""
        raise NotImplementedError

    @abstractmethod
    def read(self, keys: list[bytes], pages: list[int], confirm: Confirm) -> None: ...

    def clear(self) -> None:  # noqa: B027
        """Forget every page, including those whose write has begun."""

    @abstractmethod
    def add_to(self, stats: TierStats) -> None:
        """Add this group's capacity, use, evictions and faults."""


class HostPages(NamedTuple):
    """One group's host pool, as the stores below it see it."""

    memory: memoryview
    page_bytes: int

    def views(self, pages: Iterable[int]) -> list[memoryview]:
        return [self.memory[page * self.page_bytes : (page + 1) * self.page_bytes] for page in pages]


class MovingAverage:
    """A running estimate of the seconds that one unit of work takes; None until some work has been timed."""

    def __init__(self) -> None:
        self._seconds = self._units = 0.0

    def observe(self, seconds: float, units: float) -> None:
        self._seconds = 0.75 * self._seconds + seconds
        self._units = 0.75 * self._units + units

    def estimate(self, units: float) -> float | None:
        return units * self._seconds / self._units if self._units else None

    def relent(self, factor: float) -> None:
        """Grow hopeful, so that work which was passed over as too slow is tried, and timed, again some day."""
        self._seconds *= factor


class TierLink:
    """Writes the pages of a pool down to a store as they fill, and reads them back up."""

    BATCH_BYTES = 64 << 20

    def __init__(
        self, above: PagePool, store: Store, stats: TierStats, below: "Sequence[TierLink]" = (), share: float = 0.5
    ) -> None:
        """Even if the store hangs, staging reads keep at most `share` of the pool above, and writes half of that."""
        self.above, self.store, self.stats = above, store, stats
        self.below = below  # the links from the store's own pool, in the order in which they are asked
        self.pace = MovingAverage()  # of reading a page
        self.pages_reading = self._pages_writing = 0
        # Keys only: a copy that has not begun holds no page, so evicting the page cancels it.
        self._queue: OrderedDict[bytes, None] = OrderedDict()
        self.most_staged = math.ceil(above.size * share)
        # A part of the smaller pool, so that the link below has time to pass a batch on.
        pages = min(link.above.size for link in (self, *below))
        self._batch = max(1, min(self.BATCH_BYTES // store.page_bytes, int(pages * share / 2)))

    @property
    def writing(self) -> bool:
        return bool(self._pages_writing)

    @property
    def backlog(self) -> int:
        """Pages that are being written, or are to be."""
        queued = sum(key not in self.store and self.above.find(key) is not None for key in self._queue)
        return max(queued, self._pages_writing)

    def offer(self, keys: Iterable[bytes]) -> None:
        """These pages were just in use, the last of them most recently."""
        for key in keys:  # a key that is already stored queues too, to be touched in its turn
            self._queue[key] = None
            self._queue.move_to_end(key)
        while len(self._queue) > 2 * self.above.size:  # behind a store that has stopped
            self._queue.popitem(last=False)

    def pump(self) -> None:
        """Begin the next batch of writes, if the last has ended."""
        if self.writing or not self.store.writable:
            return
        offered: list[bytes] = []
        pages: dict[bytes, int] = {}
        while self._queue and len(pages) < self._batch:
            key, _ = self._queue.popitem(last=False)
            offered.append(key)
            if (page := self.above.find(key)) is not None and key not in self.store:
                pages[key] = page

        def pass_on() -> None:
            stored = [key for key in offered if key in self.store]
            for key in stored:
                self.store.touch(key)
            for link in self.below:
                link.offer(stored)

        if offered:
            self.write(pages, pass_on)

    def write(self, pages: dict[bytes, int], done: Callable[[], None]) -> None:
        """Write these at once, whatever is queued. They are not reused before `done` is called."""

        def confirm(copied: Copied) -> None:
            self._pages_writing -= len(pages)
            self.above.pinned -= Counter(pages.values())
            self.stats.written_bytes += copied.pages * self.store.page_bytes
            self.stats.write_seconds += copied.seconds
            done()

        if pages:
            self._pages_writing += len(pages)
            self.above.pinned.update(pages.values())
            self.store.write(list(pages), list(pages.values()), confirm)
        else:
            done()

    def read(self, keys: list[bytes], pages: list[int], done: Callable[[int], None]) -> None:
        """Fill `pages`, and tell `done` how many arrived. They are held meanwhile, even if their owner lets go."""
        for page in pages:
            self.above.ref(page)
        self.pages_reading += len(pages)

        def confirm(copied: Copied) -> None:
            self.pages_reading -= len(pages)
            self.stats.reads += 1
            self.stats.read_bytes += copied.pages * self.store.page_bytes
            self.stats.read_seconds += copied.seconds
            if copied.pages:
                self.pace.observe(copied.seconds, copied.pages)
            for page in reversed(pages):
                self.above.release(page)
            done(copied.pages)

        self.store.read(keys, pages, confirm)

    def clear(self) -> None:
        self._queue.clear()
        self.store.clear()


# Begins copying pages, given their numbers on the device and on the host.
Move = Callable[[list[int], list[int]], Future[Copied]]


class HostStore(Store):
    """A second page pool, in ordinary memory."""

    name = "host"

    def __init__(self, pool: PagePool, page_bytes: int, copies: Copies, *, down: Move, up: Move) -> None:
        self.pool, self.page_bytes = pool, page_bytes
        self._copies, self._down, self._up = copies, down, up
        self._clears = 0

    def __contains__(self, key: bytes) -> bool:
        return self.pool.find(key) is not None

    def touch(self, key: bytes) -> None:
        self.pool.touch(key)

    def write(self, keys: list[bytes], pages: list[int], confirm: Confirm) -> None:
        ours = [self.pool.allocate() for _ in keys[: self.pool.available]]
        clears = self._clears

        def cache_pages(copied: Copied) -> None:
            if clears == self._clears:
                for key, page in zip(keys[: copied.pages], ours, strict=False):
                    self.pool.cache_page(page, key)
            self._release(ours)
            confirm(copied)

        self._copies.when_done(self._down(pages[: len(ours)], ours), cache_pages)

    def read(self, keys: list[bytes], pages: list[int], confirm: Confirm) -> None:
        ours = self._hold(keys)

        def release(copied: Copied) -> None:
            self._release(ours[::-1])
            confirm(copied)

        self._copies.when_done(self._up(pages, ours), release)

    def clear(self) -> None:
        self._clears += 1
        self.pool.forget_keys()

    def add_to(self, stats: TierStats) -> None:
        self.pool.add_to(stats, self.page_bytes)

    def _hold(self, keys: list[bytes]) -> list[int]:
        pages = self.pool.find_run(keys)
        for page in pages:
            self.pool.ref(page)
        return pages

    def _release(self, pages: list[int]) -> None:
        for page in pages:
            self.pool.release(page)
