"""What windows and recurrent states have in common: to go on, a sequence needs only the last few of its pages.

So it lets go of the others, and a prefix can be resumed only where those few were kept: at a *checkpoint*. One is left
at each of a sequence's marks, and at its last full page.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from spillgate.engine.kv.group import Group
from spillgate.engine.kv.lease import Holding, Lease
from spillgate.engine.kv.pool import PagePool
from spillgate.engine.kv.restore import Destination

ABSENT = -1


@dataclass(eq=False, kw_only=True)
class Tail(Holding):
    lease: Lease
    marks: set[int]  # the lengths, in pages, that are yet to get a checkpoint
    held: dict[int, int] = field(default_factory=dict)  # pages by their place in the sequence, in order
    absent: list[int] = field(default_factory=list)  # places whose pages have yet to come from a lower tier


class BoundedGroup(Group):
    def __init__(self, pool: PagePool, page_bytes: int, page_size: int, span: int) -> None:
        """A checkpoint has `span` pages."""
        super().__init__(pool, page_bytes, page_size)
        self.span = span

    def needs(self, count: int) -> range:
        return range(max(0, count - self.span), count)

    def find(self, keys: list[bytes], needed: int, headroom: int) -> list[int]:
        """The pages of the checkpoint at the end of `keys`. Those that are not on the device are ABSENT."""
        return [ABSENT if (page := self.pool.find(keys[at])) is None else page for at in self.needs(len(keys))]

    def pages_beside(self, keys: list[bytes], needed: int, others: list[Holding]) -> int:
        held = {page for other in others for page in cast(Tail, other).held.values()}
        return len(held) + self.pages_to_prefill(needed) + len(others)

    def take(self, lease: Lease, hits: list[int], needed: int, headroom: int) -> Holding:
        tail = self._begin(lease)
        for page in hits:
            if page != ABSENT:
                self.pool.hold(page)
        for place, page in zip(self.needs(lease.resumed), hits, strict=True):
            tail.held[place] = self.pool.allocate(tail.nearby) if page == ABSENT else page
            if page == ABSENT:
                tail.absent.append(place)
        self.grow(tail, len(lease.tokens))
        return tail

    def absent(self, holding: Holding, stored: int) -> Sequence[int]:
        return cast(Tail, holding).absent

    def destination(self, holding: Holding, places: Sequence[int]) -> Destination:
        return [cast(Tail, holding).held[place] for place in places]

    def settle(self, holding: Holding, cached: int, needed: int) -> None:
        tail = cast(Tail, holding)
        tail.absent = []
        self._keep(tail, tail.lease.keys(self.page_size), cached)

    def mark(self, holding: Holding, count: int) -> None:
        """Leave a checkpoint after `count` pages too, unless it is too late for that."""
        if count > holding.published:
            cast(Tail, holding).marks.add(count)

    def publish(self, holding: Holding, keys: list[bytes], count: int) -> list[bytes]:
        tail = cast(Tail, holding)
        kept = [key for mark in sorted(tail.marks) if mark <= count for key in self._keep(tail, keys, mark)]
        tail.marks = {mark for mark in tail.marks if mark > count}
        behind = [place for place in range(max(0, tail.published - self.span), count - self.span) if place in tail.held]
        # A checkpoint that was hit is in use for the lower tiers too.
        kept += [keys[place] for place in behind if self.pool.find(keys[place]) == tail.held[place]]
        self._release([tail.held.pop(place) for place in behind])
        tail.published = count
        return kept

    def release(self, holding: Holding, keys: list[bytes]) -> list[bytes]:
        tail = cast(Tail, holding)
        kept = [] if tail.absent else self._keep(tail, keys, tail.published)
        self._release(list(tail.held.values()))
        return kept

    def _begin(self, lease: Lease) -> Tail:
        return Tail(array("i"), lease.resumed, lease=lease, marks=set(lease.marks))

    def _keep(self, tail: Tail, keys: list[bytes], count: int) -> list[bytes]:
        places = [place for place in self.needs(count) if place in tail.held]
        for place in places:
            self.pool.publish(tail.held[place], keys[place])
        return [keys[place] for place in places]
