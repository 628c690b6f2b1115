"""The quicker ways that a back end has to do some of its work. One that fails its check is given up alone."""

from collections.abc import Iterator
from contextlib import contextmanager


class FastPaths:
    def __init__(self) -> None:
        self.taken: set[str] = set()  # since the last check began
        self.failed: list[str] = []
        self._suspended = False

    def take(self, name: str) -> bool:
        """Ask last, once all else speaks for it."""
        if self._suspended or name in self.failed:
            return False
        self.taken.add(name)
        return True

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self._suspended = True
        try:
            yield
        finally:
            self._suspended = False
