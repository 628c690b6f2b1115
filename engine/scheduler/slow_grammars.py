"""Choices whose grammars cannot keep up with the steps. They join a step only once its mask is there."""

from collections.abc import Iterable
from concurrent.futures import Executor

from spillgate.engine.api import Constraint
from spillgate.engine.scheduler.scheduler import Scheduler
from spillgate.engine.scheduler.sequence import Sequence


class SlowGrammars:
    def __init__(self, scheduler: Scheduler, requests: dict[str, dict[int, Sequence]]) -> None:
        """`requests` are the engine's unfinished choices, among which one that starts over is replaced."""
        self.sequences: list[Sequence] = []
        self._scheduler, self._requests = scheduler, requests

    def poll(self, late: Iterable[tuple[Constraint, Executor, float]]) -> None:
        for each in late:
            self._set_aside(*each)
        if self.sequences:
            for sequence in self.sequences:
                sequence.resume_if_masked()
            self.sequences = [each for each in self.sequences if not each.done and each.grammar and each.grammar.ahead]

    def _set_aside(self, source: Constraint, thread: Executor, quick_seconds: float) -> None:
        """Steps in flight lack these choices' masks, so they take those steps again."""
        everyone = (each for choices in self._requests.values() for each in choices.values())
        keeping_up = ((each, each.grammar) for each in everyone if each.grammar and not each.grammar.ahead)
        slow = [(sequence, grammar) for sequence, grammar in keeping_up if grammar.source is source]
        for sequence, grammar in slow:
            # One of several never comes back, as it could then wait for a lock that another holds.
            grammar.step_aside(thread, quick_seconds if len(slow) == 1 else 0)
            if sequence.slot >= 0:
                void, sequence = sequence, sequence.successor()
                self._requests[sequence.request.id][sequence.index] = sequence
                self._scheduler.finish(void)
                self._scheduler.add(sequence)
            sequence.pause()
            self.sequences.append(sequence)
