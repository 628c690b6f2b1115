"""One host pool for each machine. Rank 0 keeps its books, and a copy has landed once it has on every rank."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from spillgate.engine.devices import host_memory
from spillgate.engine.kv.mover import Mover
from spillgate.engine.kv.store import Copied
from spillgate.engine.parallel.ranks import Ranks


class RankMover(Mover):
    def __init__(self, ranks: Ranks, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ranks = ranks
        self._steps_in_flight: Callable[[], int] | None = None

    def lead(self, steps_in_flight: Callable[[], int]) -> None:
        self._steps_in_flight = steps_in_flight

    def move(self, group: int, to_host: bool, device_pages: list[int], host_pages: list[int]) -> Future[Copied]:
        if self._steps_in_flight:
            self._ranks.send(["move", self._steps_in_flight(), group, to_host, device_pages, host_pages])
        return super().move(group, to_host, device_pages, host_pages)

    def _map(self, nbytes: int) -> Tensor:
        """The memory has no name, so /dev/shm's size does not bound it, and it is freed however the ranks end."""
        ranks = self._ranks
        first = ranks.neighbours[0]
        with ExitStack() as opened:
            descriptor = host_memory.create_shared(nbytes) if ranks.rank == first else -1
            path = ranks.compare_notes(f"/proc/{os.getpid()}/fd/{descriptor}")[first]
            descriptor = descriptor if ranks.rank == first else os.open(path, os.O_RDWR)
            opened.callback(os.close, descriptor)
            ranks.compare_notes("opened")
            return host_memory.map_shared(descriptor, nbytes, writable=True)

    def _copy(self, group: int, to_host: bool, runs: list[list[int]]) -> None:
        with self._ranks.all_or_none():
            super()._copy(group, to_host, runs)
            self._ranks.meet_copiers(to_host)
