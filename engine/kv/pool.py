"""Who holds which page. The free list is the prefix cache: a page keeps its key until it is handed out again."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from spillgate.engine.api import TierStats


class PagePool:
    """A page is held (by sequences or copies), idle (unheld, but findable by its key) or spare."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.pinned: Counter[int] = Counter()  # being copied down: kept from reuse, but no more recent for that
        self._evictions = 0
        self._holders: dict[int, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._page_of: dict[bytes, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        # A stack: pages that were used before go out before pages whose memory was never touched.
        self._spare = list(reversed(range(size)))

    @property
    def available(self) -> int:
        return len(self._spare) + len(self._idle) - len(self._idle.keys() & self.pinned.keys())

    @property
    def usage(self) -> float:
        return 1 - self.available / self.size

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def find_run(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of `keys`, up to the first that is absent."""
        pages = []
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                break
            pages.append(page)
        return pages

    def keys_by_age(self) -> list[bytes]:
        """Those of idle pages, least recently used first, then those of held ones."""
        return [self._key_of[page] for page in dict.fromkeys([*self._idle, *self._key_of]) if page in self._key_of]

    def is_taken(self, page: int) -> bool:
        """Whether `available` already leaves it out."""
        return page in self._holders or page in self.pinned

    def would_free(self, page: int, releases: int) -> bool:
        """Whether so many releases would add it to `available`."""
        return self._holders.get(page) == releases and page not in self.pinned

    def beside(self, pages: Sequence[int]) -> list[int]:
        """In a pool that keeps a sequence's pages together, the unheld ones next to these, which are held."""
        return []

    def allocate(self, nearby: list[int] | None = None) -> int:
        """`nearby` is a sequence's list from `beside`, which such a pool takes from and adds to."""
        if self._spare:
            page = self._spare.pop()
        else:
            page = next(page for page in self._idle if page not in self.pinned)
            self._forget(page)
            self._evictions += 1
        self._holders[page] = 1
        return page

    def ref(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            del self._holders[page]
            self._let_go(page)

    def touch(self, key: bytes) -> None:
        """Make its page the last to be evicted."""
        if (page := self._page_of.get(key, -1)) in self._idle:
            self._renew(page)

    def cache_page(self, page: int, key: bytes) -> None:
        """Make a held page findable. Nothing may write to it afterwards.

        Of two pages with one key, the new one replaces an idle one, and else stays private.
        """
        if (twin := self._page_of.get(key)) is not None and not self.is_taken(twin):
            self._discard(twin)
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def evict(self, key: bytes) -> None:
        """At once, unless its page is taken."""
        if (page := self._page_of.get(key)) is not None and not self.is_taken(page):
            self._discard(page)

    def forget_keys(self) -> None:
        self._spare += (page for page in self._idle if page not in self.pinned)
        self._idle = OrderedDict.fromkeys(self._idle.keys() & self.pinned)
        self._key_of.clear()
        self._page_of.clear()

    def add_to(self, stats: TierStats, page_bytes: int) -> None:
        stats.capacity_bytes += self.size * page_bytes
        stats.used_bytes += (self.size - len(self._spare)) * page_bytes
        stats.evictions += self._evictions

    def _let_go(self, page: int) -> None:
        if page in self._key_of or page in self.pinned:
            self._idle[page] = None
        else:
            self._spare.append(page)

    def _renew(self, page: int) -> None:
        self._idle.move_to_end(page)

    def _discard(self, page: int) -> None:
        self._forget(page)
        self._spare.append(page)

    def _forget(self, page: int) -> None:
        del self._idle[page]
        self._page_of.pop(self._key_of.pop(page, b""), None)
