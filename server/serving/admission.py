"""Bound the work that the server holds, and know when the last of it is gone."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

from spillgate.server.serving.metrics import Metrics

MAX_CHOICES = 4096  # of one request: prompts times n


class NotAdmitted(Exception):
    """The same request may succeed later, or on another server."""


class Admission:
    """A choice counts from before its prompt is tokenized until its client has taken the reply."""

    def __init__(self, limit: int, metrics: Metrics) -> None:
        self.choices = 0
        self.is_leaving = False  # routers are told to look elsewhere, before anything is refused
        self._limit, self._metrics = limit, metrics
        self._by_priority: Counter[int] = Counter()
        self._on_drained: Callable[[], None] | None = None

    @property
    def is_draining(self) -> bool:
        return self._on_drained is not None

    def drain(self, then: Callable[[], None]) -> None:
        self._on_drained = then

    @contextlib.contextmanager
    def reserve(self, choices: int, priority: int = 0) -> Iterator[None]:
        if self.is_draining:
            self._metrics.refused["draining"].inc()
            raise NotAdmitted("The server is shutting down.")
        if self._is_full(priority):
            self._metrics.refused["queue_full"].inc()
            raise NotAdmitted(f"The queue is full: {self.choices} choices are waiting or running.")
        self.choices += choices
        self._by_priority[priority] += choices
        try:
            yield
        finally:
            self.choices -= choices
            self._by_priority[priority] -= choices
            if not self._by_priority[priority]:
                del self._by_priority[priority]
            if self._on_drained and not self.choices:
                self._on_drained()

    def _is_full(self, priority: int) -> bool:
        """The newcomer is not counted, so that even the largest gets its turn. Nor are those that it would overtake."""
        if self.choices < self._limit:
            return False
        ahead = sum(choices for theirs, choices in self._by_priority.items() if theirs <= priority)
        return ahead >= self._limit or self.choices >= 2 * self._limit + MAX_CHOICES
