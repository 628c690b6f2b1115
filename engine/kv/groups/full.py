"""One cache group's part in a sequence's pages."""

from array import array
from collections.abc import Sequence
from typing import Any, Generic, TypeVar, cast

from spillgate.engine.batch import ScheduledSeq
from spillgate.engine.kv.page_table import PageTable, SeqPages
from spillgate.engine.kv.pool import PagePool
from spillgate.engine.kv.slabs import Demand
from spillgate.engine.kv.tiers import Destination

T = TypeVar("T", bound=PageTable)


class Group(Generic[T]):
    """Layers that keep the same kind of state. This kind has a page on the device for all of a sequence's tokens.

    `needed` counts the pages that a sequence's tokens fill, and `headroom` those that must stay free for others.
    """

    table_type = PageTable  # what it keeps of each sequence

    def __init__(self, pool: PagePool, page_bytes: int, page_size: int, is_draft_model: bool = False) -> None:
        self.pool, self.page_bytes, self.page_size = pool, page_bytes, page_size
        self.is_draft_model = (
            is_draft_model  # a draft model's: it may have fewer of a sequence's tokens, and never shortens a hit
        )

    def needs(self, count: int) -> range:
        """Which of a prefix's `count` pages it must have to go on from there."""
        return range(count)

    def pages_to_recompute(self) -> int:
        """How many of a hit's last pages must be computed again."""
        return 0

    def pages_to_prefill(self, needed: int) -> int:
        """The most that a sequence holds."""
        return needed

    def pages_to_decode(self, needed: int) -> int:
        return needed

    def find(self, keys: list[bytes], needed: int, headroom: int) -> list[int]:
        """The pages of leading `keys` that can be used where they are."""
        return self.pool.find_run(keys)

    def has_room(self, hits: list[int], needed: int, headroom: int) -> bool:
        return self._cost(hits, needed) + headroom <= self.pool.available

    def demand(self, seq: SeqPages, hits: list[int], needed: int, headroom: int) -> Demand:
        """What `take` would ask of the pool."""
        return Demand(hits, needed - len(hits) + headroom)

    def pages_beside(self, keys: list[bytes], needed: int, others: list[T]) -> int:
        """How many the pool must have for a sequence to be admitted beside `others`."""
        held = {page for other in others for page in other.pages}
        return len(held) + needed - len(held.intersection(self.pool.find_run(keys))) + len(others)

    def take(self, seq: SeqPages, hits: list[int], needed: int, headroom: int) -> T:
        for page in hits:
            self.pool.ref(page)
        table = cast(T, self.table_type(array("i", hits), len(hits), nearby=self.pool.beside(hits)))
        table.pages.extend(self._allocate(needed - len(hits), table))
        return table

    def absent(self, table: T, stored: int) -> Sequence[int]:
        """The places of the pages that must come from a lower tier, for a hit of `stored` pages."""
        return range(table.num_cached, stored)

    def destination(self, table: T, places: Sequence[int]) -> Destination:
        return [table.pages[place] for place in places]

    def finish_load(self, table: T, cached: int, needed: int) -> None:
        """Hear that only the first `cached` pages will be used as they are."""

    def room(self, table: T) -> int:
        """How many leading tokens may be scheduled without growing."""
        return len(table.pages) * self.page_size

    def page_list(self, table: T, count: int) -> "array[int]":
        """What the kernels get, to reach the first `count` pages."""
        return table.pages[:count]

    def describe_step(self, seq: SeqPages, table: T, scheduled: ScheduledSeq) -> None:
        """Add what a bounded group's layers need to know of a step besides their pages."""

    def accept(self, table: T, computed: int) -> bool:
        """Hear that so many tokens stand, drafts included. Returns whether that may have changed its room."""
        return False

    def growth(self, table: T, tokens: int, headroom: int) -> int:
        """What `grow` would ask of the pool."""
        missing = self.pages_for(tokens) - len(table.pages)
        return missing + headroom if missing > 0 else 0

    def can_grow(self, table: T, tokens: int, headroom: int) -> bool:
        return self.growth(table, tokens, headroom) <= self.pool.available

    def grow(self, table: T, tokens: int) -> None:
        table.pages.extend(self._allocate(self.pages_for(tokens) - len(table.pages), table))

    def cache_pages(self, table: T, keys: list[bytes], count: int) -> list[bytes]:
        """Hear that `count` pages are computed, more than before. Returns the keys for the lower tiers."""
        fresh = keys[table.num_cached : count]
        for key, page in zip(fresh, table.pages[table.num_cached :], strict=False):
            if page >= 0:
                self.pool.cache_page(page, key)
        table.num_cached = count
        return fresh

    def release(self, table: T, keys: list[bytes]) -> list[bytes]:
        """Returns the keys for the lower tiers, in the order that they should evict them."""
        self._release(table.pages)
        return keys[: table.num_cached][::-1]

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _cost(self, hits: list[int], needed: int) -> int:
        return needed - sum(map(self.pool.is_taken, hits))

    def _allocate(self, count: int, table: T | None = None) -> list[int]:
        return [self.pool.allocate(table.nearby if table else None) for _ in range(count)]

    def _release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # tails first, to be evicted first: a page is no use without its parents
            self.pool.release(page)


AnyGroup = Group[Any]
