"""Data-parallel engines that share their experts must run each pass together. Before it, they agree on it in a round.

In a round every engine says which stage it wants to run, and on how many tokens. All then run the first of those
stages on buffers of one length: the whole of it if they asked for it, and else only its experts. An idle engine takes
part until a round finds all idle. After that, the first with work rings for the others.
"""

import os
import threading
from contextlib import suppress
from typing import NamedTuple

import torch

from spillgate.engine.parallel.group import ParallelGroup

IDLE, RESTING = 2**20, 2**20 + 1  # after every stage. One that rests has gone to sleep, or is about to close


class Round(NamedTuple):
    stage: int
    tokens: int


class Lockstep:
    """`peers` are the ranks at the same place in every engine. All places come to the same rounds."""

    def __init__(self, peers: ParallelGroup, leads: bool) -> None:
        self.last = Round(IDLE, 0)
        self._peers, self._group = peers, peers.links.gloo("rounds", peers.members)
        self._rounds = 0
        self.bell = Bell(peers) if leads else None  # an engine's other ranks are told by its first

    @property
    def is_wanted(self) -> bool:
        """Whether another engine is waiting for this one, or soon will be."""
        return (self.bell is not None and self.bell.answer() > self._rounds) or self.last.stage < IDLE

    def meet(self, stage: int, tokens: int = 0) -> Round:
        """Call on the device's stream, which keeps rounds in the order of their passes."""
        if self.bell and self.last.stage >= IDLE:
            self.bell.ring(self._rounds + 1)
        notes, peers = torch.tensor([stage, tokens]).repeat(self._peers.size, 1), self._peers
        with peers.links.blaming():
            others = [peer for peer in range(peers.size) if peer != peers.rank]
            works = [self._group.recv([notes[peer]], peer, 0) for peer in others]
            for work in works + [self._group.send([notes[peers.rank]], peer, 0) for peer in others]:
                work.wait()
        wanted = notes.tolist()
        first = min(each for each, _ in wanted)
        self.last = Round(first, max(count for each, count in wanted if each == first))
        self._rounds += 1
        return self.last

    def close(self) -> None:
        if self.bell:
            self.bell.close()


class Bell:
    """The number of a round, passed from each engine to the next. `fileno` can be read from once it has come."""

    def __init__(self, peers: ParallelGroup) -> None:
        self._peers, self._group = peers, peers.links.gloo("bell", peers.members)
        self._called, self._lock = 0, threading.Lock()
        self._heard, self._sound = os.pipe()
        for end in self._heard, self._sound:
            os.set_blocking(end, False)
        self._thread = threading.Thread(target=self._listen, name="spillgate-bell", daemon=True)
        self._thread.start()

    def fileno(self) -> int:
        return self._heard

    def answer(self) -> int:
        """The latest round that was rung for."""
        with suppress(BlockingIOError):
            os.read(self._heard, 4096)
        return self._called

    def ring(self, number: int) -> None:
        with self._peers.links.blaming():
            self._pass_on(number)

    def close(self) -> None:
        self._peers.links.sever(self._group, self._peers.members)
        self._thread.join()
        os.close(self._heard)
        os.close(self._sound)

    def _listen(self) -> None:
        number, before = torch.zeros(1, dtype=torch.int64), (self._peers.rank - 1) % self._peers.size
        with suppress(RuntimeError):  # an engine has closed or is lost, which the heartbeat tells apart
            while True:
                self._group.recv([number], before, 0).wait()
                self._pass_on(int(number))

    def _pass_on(self, number: int) -> None:
        with self._lock:
            is_new, self._called = number > self._called, max(number, self._called)
        if is_new:
            with suppress(BlockingIOError):
                os.write(self._sound, b"!")
            self._group.send([torch.tensor([number])], (self._peers.rank + 1) % self._peers.size, 0).wait()
