"""Windows and recurrent states: to go on, a sequence needs only the last few of its pages.

So it lets go of the others, and a prefix can be resumed only where those few were kept: at a *snapshot*. One is left
at each of a sequence's snapshot points, and at its last full page.
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from spillgate.engine.kv.groups.full import Group
from spillgate.engine.kv.page_table import PageTable, SeqPages
from spillgate.engine.kv.pool import PagePool
from spillgate.engine.kv.tiers import Destination, Tiers

ABSENT = -1

_REMEMBERED = 2**16  # keys, and up to as many again


@dataclass(eq=False, kw_only=True)
class Tail(PageTable):
    seq: SeqPages
    snapshot_points: set[int]  # the lengths, in pages, that are yet to get a snapshot
    held: dict[int, int] = field(default_factory=dict)  # pages by their place in the sequence, in order
    absent: list[int] = field(default_factory=list)  # places whose pages have yet to come from a lower tier


B = TypeVar("B", bound=Tail)


class BoundedGroup(Group[B]):
    def __init__(self, pool: PagePool, page_bytes: int, page_size: int, span: int) -> None:
        """A snapshot has `span` pages."""
        super().__init__(pool, page_bytes, page_size)
        self.span = span

    def needs(self, count: int) -> range:
        return range(max(0, count - self.span), count)

    def find(self, keys: list[bytes], needed: int, headroom: int) -> list[int]:
        """The pages of the snapshot at the end of `keys`. Those that are not on the device are ABSENT."""
        return [ABSENT if (page := self.pool.find(keys[at])) is None else page for at in self.needs(len(keys))]

    def pages_beside(self, keys: list[bytes], needed: int, others: list[B]) -> int:
        held = {page for other in others for page in other.held.values()}
        return len(held) + self.pages_to_prefill(needed) + len(others)

    def take(self, seq: SeqPages, hits: list[int], needed: int, headroom: int) -> B:
        tail = self._begin(seq)
        for page in hits:
            if page != ABSENT:
                self.pool.ref(page)
        for place, page in zip(self.needs(seq.pages_hit), hits, strict=True):
            tail.held[place] = self.pool.allocate(tail.nearby) if page == ABSENT else page
            if page == ABSENT:
                tail.absent.append(place)
        self.grow(tail, len(seq.tokens))
        return tail

    def absent(self, tail: B, stored: int) -> Sequence[int]:
        return tail.absent

    def destination(self, tail: B, places: Sequence[int]) -> Destination:
        return [tail.held[place] for place in places]

    def finish_load(self, tail: B, cached: int, needed: int) -> None:
        tail.absent = []
        self._keep(tail, tail.seq.keys(self.page_size), cached)

    def mark(self, tail: B, count: int) -> None:
        """Leave a snapshot after `count` pages too, unless it is too late for that."""
        if count > tail.num_cached:
            tail.snapshot_points.add(count)

    def cache_pages(self, tail: B, keys: list[bytes], count: int) -> list[bytes]:
        kept = [key for mark in sorted(tail.snapshot_points) if mark <= count for key in self._keep(tail, keys, mark)]
        tail.snapshot_points = {mark for mark in tail.snapshot_points if mark > count}
        behind = [
            place for place in range(max(0, tail.num_cached - self.span), count - self.span) if place in tail.held
        ]
        # A snapshot that was hit is in use for the lower tiers too.
        kept += [keys[place] for place in behind if self.pool.find(keys[place]) == tail.held[place]]
        self._release([tail.held.pop(place) for place in behind])
        tail.num_cached = count
        return kept

    def release(self, tail: B, keys: list[bytes]) -> list[bytes]:
        kept = [] if tail.absent else self._keep(tail, keys, tail.num_cached)
        self._release(list(tail.held.values()))
        return kept

    def _begin(self, seq: SeqPages) -> B:
        return cast(B, Tail(array("i"), seq.pages_hit, seq=seq, snapshot_points=set(seq.snapshot_points)))

    def _keep(self, tail: Tail, keys: list[bytes], count: int) -> list[bytes]:
        places = [place for place in self.needs(count) if place in tail.held]
        for place in places:
            self.pool.cache_page(tail.held[place], keys[place])
        return [keys[place] for place in places]


class Snapshots:
    """Where a prefix can be resumed in all bounded groups, and where a new sequence should leave snapshots."""

    def __init__(self, groups: dict[int, BoundedGroup[Any]], tiers: Tiers) -> None:
        """`groups` are by their numbers among all groups."""
        self.groups, self._tiers = groups, tiers
        # The keys of recent prompts. They show a branch in a prefix whose pages are gone, or that no group keeps.
        self._seen: set[bytes] = set()
        self._seen_before: set[bytes] = set()

    def on_device(self, keys: list[bytes]) -> int:
        """How many of `keys` lead up to the last snapshot that is whole on the device."""
        return self._last(keys, lambda index, key: False)

    def anywhere(self, keys: list[bytes], on_device: int) -> int:
        """The same in any tier, if loading it is quicker than computing on from `on_device`."""
        count = self._last(keys, self._tiers.holds)
        for index, group in self.groups.items():
            if absent := [keys[at] for at in group.needs(count) if group.pool.find(keys[at]) is None]:
                worth = self.worth(index, count - on_device, len(absent))
                if self._tiers.worth_loading(index, absent, worth) < len(absent):
                    return on_device
        return count

    def worth(self, index: int, gained: int, loaded: int) -> int:
        """The tokens that each of a snapshot's `loaded` pages saves, if it lengthens a hit by `gained` pages."""
        return -(-gained * self.groups[index].page_size // loaded)

    def arrived(self, seq: SeqPages, cached: int, sources: list[list[str]]) -> bool:
        """A hit that falls short of its snapshot by one page, in any group, is no hit."""
        return all(
            cached == seq.pages_hit and len(sources[index]) == len(group.absent(seq.tables[index], cached))
            for index, group in self.groups.items()
        )

    def branch(self, keys: list[bytes], stored: int) -> int:
        """Where a prompt parts from all before it. `stored` of its keys are known to the cache."""
        lengths = range(len(keys), stored, -1)
        return next((n for n in lengths if keys[n - 1] in self._seen or keys[n - 1] in self._seen_before), stored)

    def share(self, provider: SeqPages, count: int) -> None:
        """Have a running prompt leave a snapshot for one that waits for its first `count` pages."""
        for index, group in self.groups.items():
            group.mark(provider.tables[index], count)

    def remember(self, keys: list[bytes]) -> None:
        if len(self._seen) > _REMEMBERED:
            self._seen, self._seen_before = set(), self._seen
        self._seen.update(keys if self.groups else ())

    def forget(self) -> None:
        self._seen, self._seen_before = set(), set()

    def _last(self, keys: list[bytes], stored: Callable[[int, bytes], bool]) -> int:
        count = len(keys)
        while True:
            gaps = (
                at
                for index, group in self.groups.items()
                for at in group.needs(count)
                if group.pool.find(keys[at]) is None and not stored(index, keys[at])
            )
            if (gap := next(gaps, None)) is None:
                return count
            count = gap  # every snapshot in between needs that page too
