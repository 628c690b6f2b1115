"""What all of a rank's groups share: where ranks meet, the heartbeat, and how a loss wakes whoever waits."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch

from spillgate.engine.devices.base import is_out_of_memory
from spillgate.engine.errors import RankLostError, StartupError
from spillgate.engine.parallel import heartbeat

T = TypeVar("T")

dist: Any = torch.distributed  # most of it has no types

_FOREVER = timedelta(days=365)  # a rank may be idle, or downloading; the pulse tells whether waiting is in vain
_UNUSED_TAG = 1


class Links:
    """Whatever waits for a rank that has ended raises RankLostError.

    torch's default process group is left alone, as a program that embeds an engine may have its own.
    """

    def __init__(self, store: Any, rank: int, size: int, loopback: bool) -> None:
        self.rank, self.loopback, self._store = rank, loopback, store
        self._pulse = heartbeat.Heartbeat(self._gloo("pulse", range(size), heartbeat.SILENCE), rank, size)
        self.lost = self._pulse.lost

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

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """gloo knows only that a connection broke. The pulse knows who ended, and why."""
        try:
            yield
        except RuntimeError as error:
            with suppress(TimeoutError):
                self.lost.result(10 * heartbeat.BEAT.total_seconds())
            self._pulse.stop(f"rank {self.rank} cannot reach the others: {error}")
            raise RankLostError(self.lost.result()) from error

    def store(self, name: str, members: Sequence[int]) -> Any:
        return dist.PrefixStore(f"{name} of {list(members)}", self._store)

    def gloo(self, name: str, members: Sequence[int]) -> Any:
        """A group for one thread. Whoever waits in it is woken once any rank is lost."""

        def join() -> Any:
            # gloo's socket thread spins while a sender holds its lock, so it must not take the sender's core when it
            # wakes. It inherits this policy from the meeting's thread.
            with suppress(AttributeError, OSError):  # only Linux has it
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            return self._gloo(name, members, _FOREVER)

        group = self.meet(join)
        self.lost.add_done_callback(lambda _: self.sever(group, members))
        return group

    def sever(self, group: Any, members: Sequence[int]) -> None:
        """gloo has no abort, but a wait that times out closes all of a group's connections."""
        for other, rank in enumerate(members):
            with suppress(RuntimeError):
                if rank != self.rank:
                    group.recv([torch.empty(1)], other, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def meet(self, meeting: Callable[[], T]) -> T:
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

    def close(self) -> None:
        self._pulse.stop()

    def _gloo(self, name: str, members: Sequence[int], timeout: timedelta) -> Any:
        place, gloo = (self.store(name, members), members.index(self.rank), len(members)), dist.ProcessGroupGloo
        if not self.loopback:
            return gloo(*place, timeout)
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
        return gloo(*place, options)
