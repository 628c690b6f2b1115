"""LongRoPE rotates all of a sequence by other frequencies once it is longer than a bound, as transformers does.

Its pages from before then are of no use to it, so it starts over, under keys that only long sequences have.
"""

from spillgate.engine.api import Output
from spillgate.engine.kv.page_table import SeqPages
from spillgate.engine.scheduler.scheduler import Scheduler
from spillgate.engine.scheduler.sequence import Sequence
from spillgate.engine.scheduler.slow_grammars import SlowGrammars


class LongContexts:
    def __init__(
        self, bound: int, scheduler: Scheduler, requests: dict[str, dict[int, Sequence]], slow_grammars: SlowGrammars
    ) -> None:
        self._bound, self._scheduler, self._requests, self._slow_grammars = bound, scheduler, requests, slow_grammars

    def mark(self, pages: SeqPages) -> None:
        """Before any key is taken from them."""
        pages.is_long = len(pages.tokens) > self._bound

    def admit(self, sequence: Sequence) -> None:
        sequence.hold_at(None if sequence.seq_pages.is_long else self._bound)

    def after_step(self, outputs: list[Output]) -> None:
        for output in (each for each in outputs if not each.finish_reason):
            choices = self._requests[output.request_id]
            if (short := choices[output.index]).seq_pages.is_long or len(short.tokens) <= self._bound:
                continue
            long = choices[output.index] = short.successor()
            self.mark(long.seq_pages)
            self.admit(long)
            self._scheduler.finish(short)
            self._scheduler.add(long)
            if short in self._slow_grammars.sequences:
                self._slow_grammars.sequences.append(long)
