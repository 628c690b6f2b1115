"""Each rank reads its own share of an adapter, into the pages that rank 0 names."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from spillgate.engine.parallel.group import ParallelGroup
from spillgate.engine.runner.adapters import AdapterLoader, Identity


class RankAdapterLoader(AdapterLoader):
    def __init__(self, ranks: ParallelGroup, steps_in_flight: Callable[[], int], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ranks, self._steps_in_flight = ranks, steps_in_flight
        self._groups: dict[Executor, ParallelGroup] = {
            thread: ranks.twin(f"adapters {at}") for at, thread in enumerate((self._reader, self._filler))
        }

    def identify(self, path: str) -> Future[Identity | str]:
        if not self._ranks.rank:
            self._ranks.send(["identify", path])
        return super().identify(path)

    def fill(self, path: str, digest: bytes, pages: dict[int, int]) -> Future[int | str]:
        if not self._ranks.rank:
            self._ranks.send(["fill", self._steps_in_flight(), path, digest.hex(), list(pages.items())])
        return super().fill(path, digest, pages)

    def _attempt(self, thread: Executor, job: Callable[[], int]) -> int | str:
        """Once every rank has tried: the first cause of a failure, or else the greatest result."""
        results = self._groups[thread].compare_notes(super()._attempt(thread, job))
        for rank, result in enumerate(results):
            if isinstance(result, str):
                return f"on rank {rank}, {result}" if rank else result
        return max(results)
