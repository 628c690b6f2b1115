"""The collectives of a step: gloo's on CPUs, and NCCL's on GPUs."""

import os
import threading
from collections.abc import Sequence
from datetime import timedelta
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from spillgate.engine.errors import StartupError
from spillgate.engine.parallel.group import ParallelGroup, dist

_COMPILING = timedelta(minutes=10)  # how long one GPU may wait for another's kernels
_ABORT_SECONDS = 5


def connect(store: Any, rank: int, size: int, device: torch.device, loopback: bool) -> ParallelGroup:
    place = store, rank, size, loopback
    return GlooGroup(*place) if device.type == "cpu" else NcclGroup(device, *place)


class GlooGroup(ParallelGroup):
    """Every rank sends to every other, from the calling thread.

    gloo's own all-reduce takes several times as long for a step's few rows, and its order of summing depends on a
    row's place in the batch.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._steps = self._group("steps")

    def rows(self, x: Tensor, live: Tensor) -> int:
        return min(len(x), int(live))

    def all_reduce(self, x: Tensor, live: Tensor | None = None) -> None:
        x = x if live is None else x[: self.rows(x, live)]
        parts = [x if rank == self.rank else torch.empty_like(x) for rank in range(self.size)]
        self._trade(parts, [x] * self.size)
        torch.add(reduce(Tensor.add_, parts[:-1]), parts[-1], out=x)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        self._trade(out.unbind(), [x] * self.size)
        out[self.rank] = x

    def all_to_all(self, out: Tensor, x: Tensor) -> None:
        self._trade(out.unbind(), x.unbind())
        out[self.rank] = x[self.rank]

    def broadcast(self, x: Tensor) -> None:
        with self._blaming():
            works = (
                [self._steps.recv([x], 0, 0)] if self.rank else [self._steps.send([x], to, 0) for to in self._others]
            )
            for work in works:
                work.wait()

    def _trade(self, received: Sequence[Tensor], sent: Sequence[Tensor]) -> None:
        """Both go by the other rank."""
        with self._blaming():
            works = [self._steps.recv([received[rank]], rank, 0) for rank in self._others]
            for work in works + [self._steps.send([sent[rank]], rank, 0) for rank in self._others]:
                work.wait()


class NcclGroup(ParallelGroup):
    """NCCL runs on the caller's stream, where a graph can capture it."""

    def __init__(self, device: torch.device, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self._loopback:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")  # that is for memory that NCCL allocated, unlike the arena
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = _COMPILING
        self._steps = dist.ProcessGroupNCCL(dist.PrefixStore("steps", self._store), self.rank, self.size, options)
        greetings = torch.zeros(2, self.size, device=device)

        def greet() -> None:
            with torch.cuda.device_of(greetings):  # a new thread begins on GPU 0
                self.all_to_all(*greetings)

        self._meet(greet)  # NCCL meets the others at its first collective, and cannot be aborted until it has
        self._abort = threading.Thread(target=self._steps.abort, daemon=True)  # it waits until no graph holds any of it
        self.lost.add_done_callback(lambda _: self._abort.start())  # or kernels would wait for the lost rank for ever

    def rows(self, x: Tensor, live: Tensor) -> int:
        """A recording cannot know the live count, and sends its padding too."""
        return len(x)

    def all_reduce(self, x: Tensor, live: Tensor | None = None) -> None:
        _launch(self._steps.allreduce, dist.AllreduceOptions(), [_lent(x)])

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        _launch(self._steps._allgather_base, torch._C._distributed_c10d.AllgatherOptions(), _lent(out), _lent(x))

    def all_to_all(self, out: Tensor, x: Tensor) -> None:
        _launch(self._steps.alltoall_base, dist.AllToAllOptions(), _lent(out), _lent(x), [], [])

    def broadcast(self, x: Tensor) -> None:
        _launch(self._steps.broadcast, dist.BroadcastOptions(), [_lent(x)])

    def close(self) -> None:
        super().close()
        if not self.lost.done():
            self._abort.start()
            self._abort.join(_ABORT_SECONDS)


def _launch(collective: Any, options: Any, *arguments: object) -> None:
    options.asyncOp = False
    try:
        work = collective(*arguments, options)
    except RuntimeError as error:
        # NCCL_SHM_DISABLE is no way out: the network takes over, and its proxy keeps 33 MiB a rank there.
        if "/dev/shm" in str(error):
            raise StartupError("NCCL has no room in /dev/shm; with Docker, pass --shm-size 1g") from error
        raise
    if work is not None:
        work.wait()  # it is the stream that waits


def _lent(x: Tensor) -> Tensor:
    """The same memory, flat and with no hold on it. The group may keep a tensor a while, which the arena forbids."""
    assert x.is_contiguous()
    return x.new_empty(0).set_(torch._C._construct_storage_from_data_pointer(x.data_ptr(), x.device, x.nbytes))
