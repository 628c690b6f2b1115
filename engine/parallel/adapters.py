"""Each rank reads its own share of an adapter, into the pages that rank 0 names."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from spillgate.engine.parallel.group import ParallelGroup
from spillgate.engine.runner.adapters import AdapterLoader


class RankAdapterLoader(AdapterLoader):
    def __init__(self, ranks: ParallelGroup, steps_in_flight: Callable[[], int], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ranks, self._steps_in_flight = ranks, steps_in_flight
        self._loaders = ranks.links.gloo("adapters", ranks.members)

    def fill(self, path: str, digest: bytes, pages: dict[int, int]) -> Future[str | None]:
        if not self._ranks.rank:
            self._ranks.send(["adapter", self._steps_in_flight(), path, digest.hex(), list(pages.items())])
        return super().fill(path, digest, pages)

    def _outcome(self, fault: str | None) -> str | None:
        """Once every rank has written its pages, or has failed to."""
        failed = torch.empty(self._ranks.size)
        with self._ranks.links.blaming():
            self._loaders._allgather_base(failed, torch.tensor([float(bool(fault))])).wait()
        if fault or not failed.any():
            return fault
        return f"rank {int(failed.argmax())} finds other files at its path, or none"
