"""Gives sequences their pages, in every cache group at once, and finds the ones already computed.

A page's key is the hash of its parent's key and its tokens, so equal keys mean equal prefixes.
"""

from array import array
from collections.abc import Sequence
from enum import Enum, auto
from hashlib import sha256

from spillgate.engine.kv.pool import PagePool


class Lease:
    """One sequence's tokens, their keys, and the pages that it holds now. The keys outlive a preemption."""

    def __init__(self, tokens: "array[int]", salt: bytes, priority: int) -> None:
        self.tokens = tokens  # shared with the sequence, which appends only tokens that were read back
        self.priority = priority
        self.root = sha256(b"salt:" + salt).digest()
        self.keys: list[bytes] = []
        self.pages: list[array[int]] = []  # for each group
        self.published = 0  # leading pages that were hit, or offered to the cache


class Admission(Enum):
    GRANTED = auto()
    NO_ROOM = auto()
    PAGES_COMING = auto()  # worth waiting for, and no reason to hold up other sequences


class KVCache:
    def __init__(self, page_size: int, pools: Sequence[PagePool]) -> None:
        self.page_size = page_size
        self._pools = pools
        self._promised: dict[bytes, Lease] = {}  # keys that an admitted sequence has yet to compute

    @property
    def usage(self) -> float:
        return max(1 - pool.available / pool.size for pool in self._pools)

    def admit(self, lease: Lease, reusable: int, headroom: int) -> Admission:
        """Hold pages for all of the lease's tokens, if `headroom` pages stay free.

        Up to `reusable` leading tokens come from the cache; `lease.published` then counts their pages.
        """
        keys = self._keys(lease, len(lease.tokens))
        wanted = keys[: reusable // self.page_size]
        hits = [self._find(pool, wanted) for pool in self._pools]
        count = min(map(len, hits))
        provider = self._promised.get(wanted[count]) if count < len(wanted) else None
        if provider and provider.priority <= lease.priority:
            return Admission.PAGES_COMING

        needed = self._pages_for(len(lease.tokens))
        for pool, pages in zip(self._pools, hits, strict=True):
            if needed - sum(map(pool.is_held, pages[:count])) + headroom > pool.available:
                return Admission.NO_ROOM
        for pool, pages in zip(self._pools, hits, strict=True):
            for page in pages[:count]:
                pool.hold(page)
            lease.pages.append(array("i", pages[:count] + [pool.allocate() for _ in range(needed - count)]))
        lease.published = count
        self._promised.update(dict.fromkeys(keys[count:], lease))
        return Admission.GRANTED

    def grow(self, lease: Lease, tokens: int) -> bool:
        """Make room for `tokens` tokens in all, or change nothing."""
        missing = self._pages_for(tokens) - len(lease.pages[0])
        if missing > 0:
            if any(pool.available < missing for pool in self._pools):
                return False
            for pool, pages in zip(self._pools, lease.pages, strict=True):
                pages.extend(pool.allocate() for _ in range(missing))
        return True

    def tables(self, lease: Lease, tokens: int) -> "list[array[int]]":
        """For each group, a copy of the page list that covers the first `tokens` tokens."""
        return [pages[: self._pages_for(tokens)] for pages in lease.pages]

    def publish(self, lease: Lease, computed: int) -> None:
        """Offer the full pages among the first `computed` tokens, whose steps have ended."""
        for index in range(lease.published, computed // self.page_size):
            key = self._keys(lease, computed)[index]
            for pool, pages in zip(self._pools, lease.pages, strict=True):
                pool.publish(pages[index], key)
            self._promised.pop(key, None)
            lease.published += 1

    def release(self, lease: Lease) -> None:
        """No step in flight may touch the lease's pages."""
        for key in lease.keys[lease.published :]:
            if self._promised.get(key) is lease:
                del self._promised[key]
        for pool, pages in zip(self._pools, lease.pages, strict=True):
            for page in reversed(pages):  # tails are evicted first: a page is no use without its parents
                pool.release(page)
        lease.pages = []

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _keys(self, lease: Lease, tokens: int) -> list[bytes]:
        """The lease's keys, extended to cover the full pages among its first `tokens` tokens."""
        keys, size = lease.keys, self.page_size
        for start in range(len(keys) * size, tokens - size + 1, size):
            parent = keys[-1] if keys else lease.root
            keys.append(sha256(parent + lease.tokens[start : start + size].tobytes()).digest())
        return keys

    @staticmethod
    def _find(pool: PagePool, keys: list[bytes]) -> list[int]:
        pages = []
        for key in keys:
            if (page := pool.find(key)) is None:
                break
            pages.append(page)
        return pages
