"""The windows of a model whose last layers keep nothing else, so that most of a prompt can skip those layers.

A layer's row depends on a window of the rows of the layer before. So the last layer's window is exact once all those
layers have run on an unbroken run of rows that begins `depth` earlier. Only a prompt's end and its snapshots need
that. A run's first rows see nothing before it, so they are not exact, and their pages never get keys.
"""

from array import array
from dataclasses import dataclass
from typing import cast

from spillgate.engine.batch import ScheduledSeq
from spillgate.engine.kv.groups.bounded import Tail
from spillgate.engine.kv.groups.window import WindowGroup
from spillgate.engine.kv.page_table import SeqPages
from spillgate.engine.kv.pool import PagePool


@dataclass(eq=False, kw_only=True)
class Runs(Tail):
    exact: list[range]  # the positions of each run whose rows are exact; the last run may have none yet
    seen_from: int = 0  # where the last run began, unless it goes on from a hit


class TailOnlyGroup(WindowGroup):
    def __init__(
        self, pool: PagePool, page_bytes: int, page_size: int, window: int, ahead: int, depth: int, widest: int
    ) -> None:
        """`widest` is the largest window of any such group, as all must skip the same rows."""
        super().__init__(pool, page_bytes, page_size, window, ahead)
        self._depth, self._before_end = depth, depth + widest
        self._before_snapshot = depth + max(1, self.pages_for(widest - 1)) * page_size

    def describe_step(self, seq: SeqPages, tail: Tail, scheduled: ScheduledSeq) -> None:
        runs, start, end = cast(Runs, tail), scheduled.start, scheduled.start + scheduled.length
        first = start
        if scheduled.length > 1 and scheduled.prompt_logprobs is None:
            points = [count * self.page_size for count in runs.snapshot_points]
            needed = [point - self._before_snapshot for point in points if point > start]
            # The last row always goes on, so that the batch keeps its sequences.
            first = max(start, min(end - 1, len(seq.tokens) - self._before_end, *needed))
        if first > start:
            runs.exact, runs.seen_from = [*filter(None, runs.exact), range(first + self._depth, end)], first
        else:
            runs.exact[-1] = range(runs.exact[-1].start, end)
        scheduled.skipped, scheduled.seen_from = first - start, runs.seen_from

    def _begin(self, seq: SeqPages) -> Tail:
        exact, points = [range(seq.pages_hit * self.page_size)], set(seq.snapshot_points)
        return Runs(array("i"), seq.pages_hit, seq=seq, snapshot_points=points, exact=exact)

    def _keep(self, tail: Tail, keys: list[bytes], count: int) -> list[bytes]:
        start, stop = self.needs(count).start * self.page_size, count * self.page_size
        is_exact = any(run.start <= start and stop <= run.stop for run in cast(Runs, tail).exact)
        return super()._keep(tail, keys, count) if is_exact else []
