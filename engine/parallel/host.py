"""The host pools of several ranks: one on each machine. Rank 0 keeps their books, and sends each copy to the others.

Only rank 0 talks to the tiers below. If there are any, its machine is sent the pieces of each page that it lacks,
and it sends the other machines their pieces of each page that comes up from there.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from spillgate.engine.devices import host_memory
from spillgate.engine.kv.store import Copied
from spillgate.engine.models.cache_layout import PageLayout
from spillgate.engine.models.sharding import Mesh, ShardedDim
from spillgate.engine.offload.host import HostCopier, Pieces
from spillgate.engine.parallel.group import ParallelGroup


def pieces_of(layout: PageLayout, mesh: Mesh, whole: bool) -> Pieces:
    """With `whole`, a host page has room for the pieces of all machines."""

    def piece(place: Mesh) -> tuple[int, ...]:
        """Ranks that give the same hold the same bytes."""
        return (
            place.pipeline.rank if isinstance(layout.layers, ShardedDim) else 0,
            layout.heads.starts[place.tensor.rank] if isinstance(layout.heads, ShardedDim) else 0,
            place.decode_context.rank % layout.stripe.count,
        )

    ranks = mesh.engine
    held = [piece(mesh.at(rank)) for rank in range(ranks.size)]
    writers = [{held[rank]: rank for rank in reversed(machine)} for machine in ranks.machines]
    here = writers[ranks.machines.index(ranks.neighbours)]
    order = sorted(set(held) if whole else here)
    pieces = Pieces(len(order), order.index(held[ranks.rank]), ranks.rank in here.values())
    if not whole:
        return pieces._replace(parts=max(map(len, writers)))
    away = {rank: order.index(each) for machine in writers[1:] for each, rank in machine.items()}
    return pieces._replace(away=away, lacking={rank: at for rank, at in away.items() if held.index(held[rank]) == rank})


class RankHostCopier(HostCopier):
    """A copy has landed once it has on every rank."""

    def __init__(self, ranks: ParallelGroup, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ranks = ranks
        self._steps_in_flight: Callable[[], int] | None = None

    def lead(self, steps_in_flight: Callable[[], int]) -> None:
        self._steps_in_flight = steps_in_flight

    def move(self, group: int, to_host: bool, device_pages: list[int], host_pages: list[int]) -> Future[Copied]:
        if self._steps_in_flight:
            self._ranks.send(["move", self._steps_in_flight(), group, to_host, device_pages, host_pages])
        return super().move(group, to_host, device_pages, host_pages)

    def spread(self, group: int, pages: list[int]) -> Future[None]:
        def run() -> None:
            with self._ranks.all_or_none():
                self._carry(group, False, pages)

        if self._steps_in_flight:
            self._ranks.send(["spread", group, pages])
        return self._threads[False].submit(run)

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
            self._carry(group, to_host, [first + n for _, first, count in runs for n in range(count * to_host)])

    def _carry(self, group: int, inward: bool, pages: list[int]) -> None:
        """Between rank 0's pool and the other machines'. Returns once every rank is done."""
        (_, pool, pieces), rank = self._groups[group], self._ranks.rank
        parts = [
            (pool[page].view(pieces.parts, -1)[at], 0 if rank else other)
            for other, at in (pieces.lacking if inward else pieces.away).items()
            if rank in (0, other)
            for page in pages
        ]
        self._ranks.meet_copiers(inward, parts)
