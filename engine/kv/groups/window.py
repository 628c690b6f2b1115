"""Cache groups of sliding-window layers. A sequence holds its window, and the pages of a prompt's next steps."""

from array import array

from spillgate.engine.kv.groups.bounded import ABSENT, BoundedGroup, Tail
from spillgate.engine.kv.page_table import SeqPages
from spillgate.engine.kv.pool import PagePool
from spillgate.engine.kv.slabs import Demand


class WindowGroup(BoundedGroup[Tail]):
    """Its tables start at position 0 like any other. Entries that the window has left behind are never read."""

    def __init__(self, pool: PagePool, page_bytes: int, page_size: int, window: int, ahead: int) -> None:
        """A prompt holds `ahead` pages besides its window, at least 2."""
        super().__init__(pool, page_bytes, page_size, span=max(1, -(-(window - 1) // page_size)))
        self._ahead = ahead

    def pages_to_prefill(self, needed: int) -> int:
        return min(needed, self.span + self._ahead + 1)

    def pages_to_decode(self, needed: int) -> int:
        return min(needed, self.span + 1)

    def demand(self, seq: SeqPages, hits: list[int], needed: int, headroom: int) -> Demand:
        found, first = [page for page in hits if page != ABSENT], max(0, seq.pages_hit - self.span)
        return Demand(found, self._reach(first, 0, needed) - first - len(found) + headroom)

    def growth(self, tail: Tail, tokens: int, headroom: int) -> int:
        missing = self._missing(tail, tokens)
        return missing + headroom if missing > 0 else 0

    def grow(self, tail: Tail, tokens: int) -> None:
        if not tail.pages:
            tail.pages = array("i", [0]) * self._first(tail) + array("i", tail.held.values())
        fresh = self._allocate(self._missing(tail, tokens), tail)
        tail.held.update(enumerate(fresh, len(tail.pages)))
        tail.pages.extend(fresh)

    def _first(self, tail: Tail) -> int:
        return max(0, tail.num_cached - self.span)

    def _missing(self, tail: Tail, tokens: int) -> int:
        return self._reach(self._first(tail), len(tail.pages), self.pages_for(tokens)) - len(tail.pages)

    def _reach(self, first: int, length: int, needed: int) -> int:
        """How long a table may get. The last page is never held back, as a single token is scheduled unasked."""
        most = first + self.span + self._ahead
        return needed if needed <= max(most, length) + 1 else most


class RecomputedWindowGroup(WindowGroup):
    """It keeps no snapshots. After a hit, the last window's tokens are computed again to fill it.

    That is approximate: those tokens see nothing of the window before them. Full attention's KV is the cached one.
    """

    def needs(self, count: int) -> range:
        return range(0)

    def pages_to_recompute(self) -> int:
        return self.span
