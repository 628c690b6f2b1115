"""The ranks of one engine, apart from their steps: rank 0's messages to the others, and how they end."""

import os
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from spillgate.engine.devices.base import is_out_of_memory
from spillgate.engine.errors import RankLostError, StartupError
from spillgate.engine.models.sharding import RankInfo
from spillgate.engine.parallel import wire
from spillgate.engine.parallel.heartbeat import BEAT, SILENCE, Heartbeat

T = TypeVar("T")

dist: Any = torch.distributed  # most of it has no types

_FOREVER = timedelta(days=365)  # a rank may be idle, or downloading; the pulse tells whether waiting is in vain
_FRAME = 16 << 10  # a longer message takes a second broadcast
_UNUSED_TAG = 1


class ParallelGroup(RankInfo):
    """Each gloo group serves one thread. Whatever waits for a rank that has ended raises RankLostError."""

    def __init__(self, store: Any, rank: int, size: int, loopback: bool) -> None:
        super().__init__(rank, size)
        self._store, self._loopback = store, loopback
        self._others = [other for other in range(size) if other != rank]
        self._pulse = Heartbeat(self._gloo("pulse", SILENCE), rank, size)
        self.lost = self._pulse.lost
        self._control = self._group("control")
        self._copiers = [self._group(f"copies {direction}") for direction in ("up", "down")]
        self._sending: deque[Any] = deque()
        names = self.compare_notes(_machine())
        self.machines = [[rank for rank in range(size) if names[rank] == name] for name in dict.fromkeys(names)]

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
        self._await(self._copiers[to_host]._allgather_base(torch.empty(self.size), torch.zeros(1)))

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
        self._pulse.stop()

    def _await(self, work: Any) -> None:
        with self._blaming():
            work.wait()

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        """gloo knows only that a connection broke. The pulse knows who ended, and why."""
        try:
            yield
        except RuntimeError as error:
            with suppress(TimeoutError):
                self.lost.result(10 * BEAT.total_seconds())
            self._pulse.stop(f"rank {self.rank} cannot reach the others: {error}")
            raise RankLostError(self.lost.result()) from error

    def _group(self, name: str) -> Any:
        """Whoever waits in it is woken once any rank is lost."""

        def sever(_: object) -> None:
            for other in self._others:  # gloo has no abort, but a wait that times out closes all its connections
                with suppress(RuntimeError):
                    group.recv([torch.empty(1)], other, _UNUSED_TAG).wait(timedelta(milliseconds=1))

        def join() -> Any:
            # gloo's socket thread spins while a sender holds its lock, so it must not take the sender's core when it
            # wakes. It inherits this policy from the meeting's thread.
            with suppress(AttributeError, OSError):  # only Linux has it
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            return self._gloo(name, _FOREVER)

        group = self._meet(join)
        self.lost.add_done_callback(sever)
        return group

    def _meet(self, meeting: Callable[[], T]) -> T:
        """Nothing can end a group's wait for its members, so that gets a thread which is left behind if one is lost."""
        met: Future[Any] = Future()

        def attend() -> None:
            try:
                met.set_result(meeting())
            except Exception as error:
                met.set_exception(error)

        threading.Thread(target=attend, name="spillgate-meeting", daemon=True).start()
        with self.all_or_none():
            wait([met, self.lost], return_when=FIRST_COMPLETED)
            self.check()
            return cast(T, met.result())

    def _gloo(self, name: str, timeout: timedelta) -> Any:
        store, gloo = dist.PrefixStore(name, self._store), dist.ProcessGroupGloo
        if not self._loopback:
            return gloo(store, self.rank, self.size, timeout)
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
        return gloo(store, self.rank, self.size, options)


def _machine() -> str:
    """The same for processes that can open each other's descriptors. Without /proc, each is alone."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()} {os.environ.get('GROUP_RANK')}"
    except OSError:
        return os.urandom(16).hex()
