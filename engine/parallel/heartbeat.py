"""The watch that ranks keep on each other, so that one's end is known to all, with its cause, even when they idle."""

import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from spillgate.engine.parallel import wire

BEAT = timedelta(seconds=0.5)
SILENCE = timedelta(seconds=60)
_CAUSE_LETTERS = 600
_FRAME = 8 << 10  # holds so many even if JSON escapes them all


class Heartbeat:
    """Rank 0 trades beats with each other rank. A beat says whether its sender goes on, and if not, why."""

    def __init__(self, group: Any, rank: int, size: int) -> None:
        self.lost: Future[str] = Future()
        self._group, self._peers = group, [0] if rank else list(range(1, size))
        self._cause, self._ending = "", threading.Event()
        self._thread = threading.Thread(target=self._run, name="spillgate-pulse", daemon=True)
        self._thread.start()

    def stop(self, cause: str = "") -> None:
        """Returns once the others have been told. The first cause stands."""
        self._cause = self._cause or cause[:_CAUSE_LETTERS]
        self._ending.set()
        self._thread.join()
        self._report()  # the others may have left already

    def _run(self) -> None:
        while self._peers:
            self._ending.wait(BEAT.total_seconds())
            self._peers = [peer for peer in self._peers if self._trade(peer)]
        self._report()

    def _report(self) -> None:
        if self._cause:
            with suppress(InvalidStateError):
                self.lost.set_result(self._cause)

    def _trade(self, peer: int) -> bool:
        """Whether both go on."""
        ending, theirs = self._ending.is_set(), torch.empty(_FRAME, dtype=torch.uint8)
        ours = wire.encode([ending, self._cause if ending else ""], _FRAME)
        try:
            for beat in self._group.send([ours], peer, 0), self._group.recv([theirs], peer, 0):
                beat.wait()
            leaving, cause = wire.decode(theirs)
        except RuntimeError as error:
            silent = "timed out" in str(error).lower()
            leaving = True
            cause = f"rank {peer} has " + (f"been silent for {SILENCE.seconds} seconds" if silent else "died")
        if cause:
            self._cause = self._cause or cause
            self._ending.set()
        return not (ending or leaving)
