"""The collectives of a step: gloo's on CPUs, and NCCL's on GPUs."""

import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from spillgate.engine.errors import StartupError
from spillgate.engine.models.sharding import Mesh
from spillgate.engine.parallel.group import ParallelGroup
from spillgate.engine.parallel.links import Links, dist
from spillgate.engine.parallel_layout import ParallelLayout

_COMPILING = timedelta(minutes=10)  # how long one GPU may wait for another's kernels
_ABORT_SECONDS = 5


def connect(links: Links, layout: ParallelLayout, device: torch.device, resources: ExitStack) -> Mesh:
    def join(members: Sequence[int]) -> ParallelGroup:
        return resources.enter_context(closing(_group(links, members, device)))

    mesh = Mesh(layout, links.rank, join)
    resources.callback(links.close)  # before the groups, whose ends the others would take for a loss
    # All ranks open their groups in one order, or two could wait for each other.
    axes = mesh.tensor, mesh.decode_context, mesh.prefill_context, mesh.pipeline, mesh.exchange
    for group in dict.fromkeys(axes):
        if isinstance(group, ParallelGroup) and group.size > 1:
            group.open_steps()
    return mesh


def _group(links: Links, members: Sequence[int], device: torch.device) -> ParallelGroup:
    return GlooGroup(links, members) if device.type == "cpu" else NcclGroup(links, members, device)


class GlooGroup(ParallelGroup):
    """Every rank sends to every other, from the calling thread.

    gloo's own all-reduce takes several times as long for a step's few rows, and its order of summing depends on a
    row's place in the batch.
    """

    sends_padding = False

    def open_steps(self) -> None:
        self._steps = self.links.gloo("steps", self.members)

    def rows(self, x: Tensor, live: Tensor) -> int:
        return min(len(x), int(live))

    def all_reduce(self, x: Tensor, live: Tensor | None = None) -> None:
        x = x if live is None else x[: self.rows(x, live)]
        parts = [x if rank == self.rank else torch.empty_like(x) for rank in range(self.size)]
        self.trade(parts, [x] * self.size)
        torch.add(reduce(Tensor.add_, parts[:-1]), parts[-1], out=x)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        self.trade(out.unbind(), [x] * self.size)
        out[self.rank] = x

    def all_to_all(self, out: Tensor, x: Tensor) -> None:
        self.trade(out.unbind(), x.unbind())
        out[self.rank] = x[self.rank]

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None:
        parts = torch.empty_like(x)
        self.all_to_all(parts, x)
        torch.add(reduce(Tensor.add_, parts[:-1]), parts[-1], out=out)

    def broadcast(self, x: Tensor) -> None:
        with self.links.blaming():
            works = (
                [self._steps.recv([x], 0, 0)] if self.rank else [self._steps.send([x], to, 0) for to in self._others]
            )
        self._await(*works)

    def send_to(self, x: Tensor, rank: int, live: Tensor | None = None) -> None:
        self._pass(self._steps.send, x, rank, live)

    def receive_from(self, x: Tensor, rank: int, live: Tensor | None = None) -> None:
        self._pass(self._steps.recv, x, rank, live)

    def _pass(self, way: Any, x: Tensor, rank: int, live: Tensor | None) -> None:
        with self.links.blaming():
            way([x if live is None else x[: self.rows(x, live)]], rank, 0).wait()

    def trade(self, received: Sequence[Tensor], sent: Sequence[Tensor]) -> None:
        """Both go by the other rank, and may be of any sizes."""
        with self.links.blaming():
            works = [self._steps.recv([received[rank]], rank, 0) for rank in self._others if received[rank].numel()]
            works += [self._steps.send([sent[rank]], rank, 0) for rank in self._others if sent[rank].numel()]
            for work in works:
                work.wait()


class NcclGroup(ParallelGroup):
    """NCCL runs on the caller's stream, where a graph can capture it."""

    def __init__(self, links: Links, members: Sequence[int], device: torch.device) -> None:
        super().__init__(links, members)
        self._device = device
        self._abort: threading.Thread | None = None

    def open_steps(self) -> None:
        if self.links.loopback:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")  # that is for memory that NCCL allocated, unlike the arena
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = _COMPILING
        self._steps = dist.ProcessGroupNCCL(self.links.store("steps", self.members), self.rank, self.size, options)
        greetings = torch.zeros(2, self.size, device=self._device)

        def greet() -> None:
            with torch.cuda.device_of(greetings):  # a new thread begins on GPU 0
                self.all_to_all(*greetings)

        self.links.meet(greet)  # NCCL meets the others at its first collective, and cannot be aborted until it has
        # An abort waits until no graph holds any of the group.
        self._abort = abort = threading.Thread(target=self._steps.abort, daemon=True)
        self.lost.add_done_callback(lambda _: abort.start())  # or kernels would wait for the lost rank for ever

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

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None:
        _launch(self._steps._reduce_scatter_base, dist.ReduceScatterOptions(), _lent(out), _lent(x))

    def send_to(self, x: Tensor, rank: int, live: Tensor | None = None) -> None:
        self._steps.send([_lent(x)], rank, 0).wait()

    def receive_from(self, x: Tensor, rank: int, live: Tensor | None = None) -> None:
        self._steps.recv([_lent(x)], rank, 0).wait()

    def close(self) -> None:
        if self._abort and not self.lost.done():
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
