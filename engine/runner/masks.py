"""Makes a step's token masks on a thread, so that the step can go on without one that takes long."""

import os
import threading
import time
from collections import defaultdict, deque
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from functools import cached_property
from typing import NamedTuple

from spillgate.engine.api import Constraint
from spillgate.engine.batch import ScheduledBatch
from spillgate.engine.constraints import GrammarState, Masks

_LEAST_PATIENCE = 0.003  # seconds
_BLOCKED = 20  # times the patience, on the wall's clock: a thread that only waits for a core is given so long
_NICENESS = 10  # a thread then gets a tenth of a core that steps want too


class _Rows(NamedTuple):
    grammar: GrammarState
    drafts: tuple[int, ...]
    first: int


class Late(NamedTuple):
    source: Constraint
    thread: Executor  # which is still busy with a copy of it
    quick_seconds: float


class MaskBuilder:
    """A constraint whose masks outlast half a step is left behind with the thread, and its rows allow nothing."""

    def __init__(self) -> None:
        self._late: list[Late] = []
        self.step_seconds = deque([0.0], maxlen=8)  # of the last steps
        self._thread = _Thread()

    def take_late(self) -> list[Late]:
        """Those left behind since the last call, whose choices must take their steps again."""
        late, self._late = self._late, []
        return late

    def fill(self, scheduled: ScheduledBatch, masks: Masks) -> None:
        by_source: defaultdict[int, list[_Rows]] = defaultdict(list)
        row = 0
        for seq in scheduled:
            if (grammar := seq.grammar) and grammar.ahead:
                masks[row] = grammar.ahead.result() if grammar.ahead.done() else 0  # else the choice has left this step
            elif grammar:
                by_source[id(grammar.source)].append(_Rows(grammar, seq.drafts, row))
            row += seq.samples

        requests, patience = list(by_source.values()), max(_LEAST_PATIENCE, min(self.step_seconds) / 2)
        while requests:
            made = self._thread.make(requests, patience)
            for rows, blocks in zip(requests, made, strict=False):
                for each, block in zip(rows, blocks, strict=True):
                    masks[each.first : each.first + len(block)] = block
            if requests := requests[len(made) :]:
                self._leave_behind(requests.pop(0), masks, patience)

    def _leave_behind(self, rows: list[_Rows], masks: Masks, patience: float) -> None:
        thread, self._thread = self._thread, _Thread()
        thread.lower_priority()
        self._late.append(Late(rows[0].grammar.source, thread, patience / 4))
        for _, drafts, first in rows:
            masks[first : first + 1 + len(drafts)] = 0


class _Thread(ThreadPoolExecutor):
    """It ends when nothing refers to it."""

    def __init__(self) -> None:
        super().__init__(1, "spillgate-masks")
        self._gave_up = False
        self._began = (0.0, 0.0)  # its work on the request in hand, on its own clock and on the wall's

    @cached_property
    def _ids(self) -> tuple[int, int]:
        """The thread's own, and that of its clock."""
        return self.submit(
            lambda: (threading.get_native_id(), time.pthread_getcpuclockid(threading.get_ident()))
        ).result()

    def make(self, requests: list[list[_Rows]], patience: float) -> list[list[Masks]]:
        """The masks of each request, up to one that takes too long. Nothing after that one is touched."""
        clock, made = self._ids[1], list[list[Masks]]()

        def note_time() -> None:
            self._began = time.clock_gettime(clock), time.monotonic()

        def work() -> None:
            for rows in requests:
                if self._gave_up:
                    return
                blocks = [each.grammar.masks(each.drafts) for each in rows]
                note_time()
                made.append(blocks)

        note_time()
        job = self.submit(work)
        while wait([job], patience / 2).not_done:
            busy, waited = time.clock_gettime(clock) - self._began[0], time.monotonic() - self._began[1]
            if busy > patience or waited > _BLOCKED * patience:
                self._gave_up = True  # before `made` is read, or the thread could begin a request unseen
                if len(finished := made[:]) < len(requests):
                    return finished
                self._gave_up = False
        return made

    def lower_priority(self) -> None:
        thread = self._ids[0]
        os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + _NICENESS)
