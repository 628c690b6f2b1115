"""Copies that run in the background. Their books are kept on the engine's thread, so nothing else needs a lock."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

T = TypeVar("T")

_STUCK_AFTER = 30.0  # seconds; an idle engine then stops polling for it


class Copies:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._pending: dict[Future[Any], tuple[Callable[[Any], None], float, Callable[[], bool]]] = {}

    def __len__(self) -> int:
        return len(self._pending)

    @property
    def expected(self) -> bool:
        """Whether some copy is likely to end soon."""
        return any(self.clock() - began < _STUCK_AFTER for _, began, _ in self._pending.values())

    @property
    def awaited(self) -> bool:
        """Whether some copy is worth holding up a sleep or a stop for."""
        return any(matters() for _, _, matters in self._pending.values())

    def when_done(
        self, copy: Future[T], confirm: Callable[[T], None], matters: Callable[[], bool] = lambda: True
    ) -> None:
        self._pending[copy] = confirm, self.clock(), matters

    def poll(self) -> None:
        for copy in [copy for copy in self._pending if copy.done()]:
            self._pending.pop(copy)[0](copy.result())

    def wait(self, seconds: float) -> None:
        """Until a copy ends, or for so long."""
        wait(self._pending, seconds, FIRST_COMPLETED) if self._pending else time.sleep(seconds)
