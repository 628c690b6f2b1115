"""A cache group of recurrent layers. A page is one whole state, kept under the key of the page of tokens that it ends.

A step starts from one page and writes to others, so nothing is ever copied. A state within a page of tokens is written
over by the next. One at a page's end is left alone, as it may become a snapshot. A step with drafts writes a state
for every row, and the sequence goes on from the last that was accepted.
"""

from array import array
from dataclasses import dataclass, field

from spillgate.engine.batch import ScheduledSeq
from spillgate.engine.kv.groups.bounded import ABSENT, BoundedGroup, Tail
from spillgate.engine.kv.page_table import SeqPages
from spillgate.engine.kv.pool import PagePool
from spillgate.engine.kv.slabs import Demand

_MOST_MARKS = 4  # that are pending; each holds a page
_RUNNERS_TO_A_SPARE = 8  # a sequence needs a third page only in the step after it fills a page of tokens


@dataclass(eq=False, kw_only=True)
class States(Tail):
    num_computed: int  # tokens
    room: int = 0
    latest: int = ABSENT  # the state after those, unless they end a page
    stock: list[int] = field(default_factory=list)  # for the next step to write to
    tried: dict[int, int] | None = None  # by length, while a step with drafts is in flight


class StateGroup(BoundedGroup[States]):
    def __init__(self, pool: PagePool, page_bytes: int, page_size: int) -> None:
        super().__init__(pool, page_bytes, page_size, span=1)

    def pages_to_prefill(self, needed: int) -> int:
        return min(needed, 5)  # at two snapshots, at two pages' ends and after the last row

    def pages_to_decode(self, needed: int) -> int:
        return min(needed, 2)

    def demand(self, seq: SeqPages, hits: list[int], needed: int, headroom: int) -> Demand:
        fresh = hits.count(ABSENT) + self.growth(self._begin(seq), len(seq.tokens), headroom)
        return Demand([page for page in hits if page != ABSENT], fresh)

    def pages_beside(self, keys: list[bytes], needed: int, others: list[States]) -> int:
        return self.pages_to_prefill(needed) + 2 * len(others)

    def room(self, states: States) -> int:
        return states.room

    def growth(self, states: States, tokens: int, headroom: int) -> int:
        """Enough for a step that ends anywhere up to `tokens`."""
        size = self.page_size
        start = states.num_computed
        if tokens > len(states.seq.tokens):  # a row that decodes, and any drafts
            targets = tokens - start
        else:
            snapshot_points = sum(start < mark * size < tokens for mark in states.snapshot_points)
            targets = min((tokens - 1) // size - start // size, snapshot_points + 1) + 1
        missing = targets - len(states.stock) - (states.latest != ABSENT)
        return missing - headroom // -_RUNNERS_TO_A_SPARE if missing > 0 else 0

    def grow(self, states: States, tokens: int) -> None:
        if tokens > states.room:
            states.stock += self._allocate(self.growth(states, tokens, 0), states)
            states.room = tokens

    def mark(self, states: States, count: int) -> None:
        in_time = count * self.page_size > states.num_computed
        if (
            in_time
            and count not in states.snapshot_points
            and len(states.snapshot_points) < _MOST_MARKS
            and self.pool.available
        ):
            states.snapshot_points.add(count)
            states.stock.append(self.pool.allocate(states.nearby))

    def describe_step(self, seq: SeqPages, states: States, scheduled: ScheduledSeq) -> None:
        scheduled.source, scheduled.targets = self._advance(states, scheduled.length, bool(scheduled.drafts))
        seq.token_room = self.room(states)  # it ends within a page that the other groups have

    def _advance(self, states: States, length: int, drafts: bool) -> tuple[int, tuple[tuple[int, int], ...]]:
        """The source and the targets of the sequence's next `length` rows."""
        size = self.page_size
        start, end, source = states.num_computed, states.num_computed + length, states.latest
        if length == 1 and source != ABSENT and end % size and not states.stock:  # as nearly every row that decodes
            states.num_computed, states.room = end, end + 1
            return source, ((0, source),)
        if source == ABSENT:
            source = states.held.get(start // size - 1, ABSENT)
        else:
            states.stock.append(source)
        if drafts or length == 1:
            stops = [*range(start + 1, end + 1)]
        else:
            ends = {end, end // size * size, *(mark * size for mark in states.snapshot_points)}
            stops = sorted(stop for stop in ends if start < stop <= end)
        pages = {stop: states.stock.pop() for stop in stops}
        targets = tuple([(stop - 1 - start, page) for stop, page in pages.items()])
        for stop in stops:
            if stop % size == 0:
                states.held[stop // size - 1] = pages.pop(stop)
        states.tried = pages if drafts else None
        self._move(states, end, ABSENT if drafts else pages.get(end, ABSENT))
        if states.stock and end >= len(states.seq.tokens):
            self._release(states.stock)
            states.stock = []
        return source, targets

    def accept(self, states: States, computed: int) -> bool:
        """Go back to the state after `computed` tokens, if the step that has ended had drafts."""
        if (tried := states.tried) is not None:
            states.tried = None
            self._move(states, computed, tried.pop(computed, ABSENT))
            rejected = [place for place in states.held if place >= computed // self.page_size]
            self._release([*tried.values(), *map(states.held.pop, rejected)])
        return True

    def release(self, states: States, keys: list[bytes]) -> list[bytes]:
        self._release([*states.stock, *(states.tried or {}).values(), *{states.latest} - {ABSENT}])
        return super().release(states, keys)

    def _begin(self, seq: SeqPages) -> States:
        num_computed = seq.pages_hit * self.page_size
        return States(
            array("i"), seq.pages_hit, seq=seq, snapshot_points=set(seq.snapshot_points), num_computed=num_computed
        )

    def _move(self, states: States, num_computed: int, latest: int) -> None:
        states.num_computed, states.latest, states.room = num_computed, latest, num_computed + (latest != ABSENT)
