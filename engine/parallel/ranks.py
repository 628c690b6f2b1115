"""The ranks of one engine: their collectives, and rank 0's messages to the others."""

import ctypes
import os
import shutil
import socket
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from spillgate.engine.devices.base import is_out_of_memory
from spillgate.engine.errors import RankLostError, StartupError
from spillgate.engine.models.shares import Shard
from spillgate.engine.parallel import wire
from spillgate.engine.parallel.pulse import BEAT, SILENCE, Pulse

T = TypeVar("T")

dist: Any = torch.distributed  # most of it has no types

_FOREVER = timedelta(days=365)  # a rank may be idle, or downloading; the pulse tells whether waiting is in vain
_STEP = timedelta(minutes=10)  # one rank may be compiling kernels
_FRAME = 16 << 10  # a longer message takes a second broadcast
_ABORT_SECONDS = 5


class Ranks(Shard):
    """Each gloo group serves one thread. Whatever waits for a rank that has ended raises RankLostError."""

    def __init__(self, store: Any, rank: int, size: int, device: torch.device, loopback: bool) -> None:
        super().__init__(rank, size)
        self._store, self._loopback, self._on_cpu = store, loopback, device.type == "cpu"
        self._pulse = Pulse(self._gloo("pulse", SILENCE), rank, size)
        self.lost = self._pulse.lost
        self._control = self._gloo("control", _FOREVER)
        self._copiers = [self._gloo(f"copies {direction}", _FOREVER) for direction in ("up", "down")]
        self._steps = self._gloo("steps", _STEP) if self._on_cpu else self._nccl()
        self._sending: deque[Any] = deque()
        self.lost.add_done_callback(lambda _: self._abort_nccl())  # or its kernels would wait for ever
        self._pulse.start()
        names = self.compare_notes(_machine())
        self.machines = [[rank for rank in range(size) if names[rank] == name] for name in dict.fromkeys(names)]
        # NCCL meets the others at its first collective, and cannot be aborted until it has. So that is now.
        self.exchange(*torch.zeros(2, size, device=device))

    def rows(self, x: Tensor, live: Tensor) -> int:
        """A GPU's recording cannot know the live count, and sends its padding too."""
        return min(len(x), int(live)) if self._on_cpu else len(x)

    def add_up(self, x: Tensor, live: Tensor | None = None) -> None:
        x = x if live is None else x[: self.rows(x, live)]
        self._await_step(self._steps.allreduce([_lent(x)], _in_line(dist.AllreduceOptions)))

    def collect(self, out: Tensor, x: Tensor) -> None:
        options = _in_line(torch._C._distributed_c10d.AllgatherOptions)
        self._await_step(self._steps._allgather_base(_lent(out), _lent(x), options))

    def exchange(self, out: Tensor, x: Tensor) -> None:
        self._await_step(self._steps.alltoall_base(_lent(out), _lent(x), [], [], _in_line(dist.AllToAllOptions)))

    def copy_first(self, x: Tensor) -> None:
        self._await_step(self._steps.broadcast([_lent(x)], _in_line(dist.BroadcastOptions)))

    def least(self, ours: int) -> int:
        return min(self.compare_notes(ours))

    def compare_notes(self, ours: T) -> list[T]:
        """Every rank's value, which is plain data."""
        notes = []
        for rank in range(self.size):
            if rank == self.rank:
                self.send(ours)
            notes.append(ours if rank == self.rank else self.receive(rank))
        self.flush()
        return notes

    def send(self, message: object) -> None:
        """To all the others, without waiting for them."""
        self.check()
        while self._sending and self._sending[0].is_completed():
            self._await(self._sending.popleft())
        data = wire.encode(message, _FRAME)
        self._sending += [self._control.broadcast(part, self.rank) for part in data.tensor_split([_FRAME]) if len(part)]

    def flush(self) -> None:
        while self._sending:
            self._await(self._sending.popleft())

    def receive(self, sender: int = 0) -> Any:
        def read(size: int) -> Tensor:
            self._await(self._control.broadcast(part := torch.empty(size, dtype=torch.uint8), sender))
            return part

        first = read(_FRAME)
        rest = wire.length(first) - _FRAME
        return wire.decode(first, read(rest)) if rest > 0 else wire.decode(first)

    def meet_copiers(self, to_host: bool) -> None:
        """Return once every rank's thread for that direction has finished the same copy."""
        self._await(self._copiers[to_host].allreduce([torch.zeros(1)]))

    def check(self) -> None:
        if self.lost.done():
            raise RankLostError(self.lost.result())

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """A rank that gives up leaves the others waiting in a collective, so its failure is the end of all."""
        try:
            yield
        except BaseException as error:
            self.check()  # an earlier failure is the cause of this one
            cause = str(error) if isinstance(error, StartupError) else f"{type(error).__name__}: {error}"
            cause = "it ran out of memory; lower --gpu-memory-utilization" if is_out_of_memory(error) else cause
            self._pulse.stop(f"rank {self.rank} failed: {cause}")
            raise

    def close(self) -> None:
        """Recordings that hold collectives must be gone by now, as NCCL waits for that."""
        self._pulse.stop()
        if self.lost.done():  # a group's destructor would wait for the lost rank, so this is never freed
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        else:
            self._abort_nccl()

    def _await_step(self, work: Any) -> None:
        if self._on_cpu:
            self._await(work)
        elif work is not None:
            work.wait()  # it is the stream that waits

    def _await(self, work: Any) -> None:
        while not work.is_completed():
            self.check()
            with suppress(RuntimeError):  # only the wait has timed out, or else the next one raises again
                work.wait(BEAT)
        try:
            work.wait()
        except RuntimeError as error:
            with suppress(TimeoutError):
                self.lost.result(10 * BEAT.total_seconds())  # which knows who ended, and why
            self._pulse.stop(f"rank {self.rank} cannot reach the others: {error}")
            raise RankLostError(self.lost.result() if self.lost.done() else str(error)) from error

    def _abort_nccl(self) -> None:
        if not self._on_cpu:  # it ends the kernels at once, but returns only when no graph holds any
            (thread := threading.Thread(target=self._steps.abort, daemon=True)).start()
            thread.join(0 if self.lost.done() else _ABORT_SECONDS)

    def _gloo(self, name: str, timeout: timedelta) -> Any:
        store, gloo = dist.PrefixStore(name, self._store), dist.ProcessGroupGloo
        if not self._loopback:
            return gloo(store, self.rank, self.size, timeout)
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
        return gloo(store, self.rank, self.size, options)

    def _nccl(self) -> Any:
        if self._loopback:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if shutil.disk_usage("/dev/shm").free < 1 << 30:  # GPUs that cannot reach each other would fill it
            os.environ.setdefault("NCCL_SHM_DISABLE", "1")
        os.environ.setdefault(
            "NCCL_GRAPH_REGISTER", "0"
        )  # that is for memory that NCCL allocated, and the arena is not
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = _STEP
        return dist.ProcessGroupNCCL(dist.PrefixStore("steps", self._store), self.rank, self.size, options)


def _lent(x: Tensor) -> Tensor:
    """The same memory, flat and with no hold on it. A group's threads keep a tensor a while, and the arena checks."""
    assert x.is_contiguous()
    storage = torch._C._construct_storage_from_data_pointer(x.data_ptr(), x.device, x.nbytes)
    return x.new_empty(0).set_(storage)


def _in_line(kind: Any) -> Any:
    """NCCL then runs on the caller's stream, where a graph can capture it."""
    options = kind()
    options.asyncOp = False
    return options


def _machine() -> str:
    """The same for processes that can open each other's descriptors. Without /proc, each is alone."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()} {os.environ.get('GROUP_RANK')}"
    except OSError:
        return os.urandom(16).hex()
