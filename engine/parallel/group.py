"""Some of the mesh's ranks, apart from their steps: the messages between their hosts."""

import os
import socket
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from spillgate.engine.models.sharding import RankInfo
from spillgate.engine.parallel import wire
from spillgate.engine.parallel.links import Links

T = TypeVar("T")

_FRAME = 16 << 10  # a longer message takes a second broadcast


class ParallelGroup(RankInfo):
    """`members` are numbered as in the mesh, and everything else as in this group. One thread sends its messages."""

    def __init__(self, links: Links, members: Sequence[int]) -> None:
        super().__init__(members.index(links.rank), len(members))
        self.links, self.members = links, members
        self.lost, self.check, self.all_or_none = links.lost, links.check, links.all_or_none
        self._others = [other for other in range(self.size) if other != self.rank]
        self._sending: deque[Any] = deque()
        self._messages: Any = None

    def open_steps(self) -> None:
        """Connect for the collectives of a step."""
        raise NotImplementedError

    def open_copies(self) -> None:
        """Learn which ranks share a machine, and connect the threads that copy pages."""
        self._copiers = [self.links.gloo(f"copies {way}", self.members) for way in ("up", "down") if self._others]
        names = self.compare_notes(_machine())
        self.machines = [[rank for rank in range(self.size) if names[rank] == name] for name in dict.fromkeys(names)]

    def twin(self, name: str) -> "ParallelGroup":
        """The same ranks, for the messages of another thread."""
        twin = ParallelGroup(self.links, self.members)
        twin._messages = self.links.gloo(name, self.members) if self._others else None
        return twin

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
        if not self._others:
            return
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

    def meet_copiers(self, to_host: bool, parts: list[tuple[Tensor, int]]) -> None:
        """Return once every rank's thread for that direction has finished the same copy.

        First `parts` travel, each with the rank at its other end: to rank 0 if `to_host`, and else from it.
        """
        if self._others:
            group = self._copiers[to_host]
            way = group.send if to_host == bool(self.rank) else group.recv
            with self.links.blaming():
                works = [way([part], rank, 0) for part, rank in parts]
            self._await(*works)
            self._await(group._allgather_base(torch.empty(self.size), torch.zeros(1)))

    def close(self) -> None:
        pass

    @property
    def _control(self) -> Any:
        """Made at the first message, as most groups never send one."""
        self._messages = self._messages or self.links.gloo("control", self.members)
        return self._messages

    def _await(self, *works: Any) -> None:
        with self.links.blaming():
            for work in works:
                work.wait()


def _machine() -> str:
    """The same for processes that can open each other's descriptors. Without /proc, each is alone."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()} {os.environ.get('GROUP_RANK')}"
    except OSError:
        return os.urandom(16).hex()
