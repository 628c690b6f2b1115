"""Who gets the device's bytes. Plain integers.

A model takes what is free, then from idle models, least recently used first, and then the cached pages of busy ones.
If that is not enough, it waits its turn: those in its way take no new requests, and their streams run to their ends.
"""

import math
import time
from collections.abc import Callable
from typing import Protocol

_COLD_SECONDS = 60  # a model that is idle for longer is worth less than another's prefix cache


class Holder(Protocol):
    last_used: float
    stalled_since: float  # infinite, unless it has requests and no room to run any

    @property
    def held(self) -> int: ...

    @property
    def lacking(self) -> int:
        """The bytes that it needs besides, for its next step."""

    @property
    def surplus(self) -> int:
        """Those of its KV and its experts' slots that its requests do not need."""

    @property
    def is_active(self) -> bool: ...

    @property
    def is_moving(self) -> bool: ...

    def give(self, nbytes: int) -> None:
        """At least so many, or all that it can. An active one gives only its surplus."""


class Budget:
    def __init__(self, capacity: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.capacity, self.clock = capacity, clock
        self.holders: list[Holder] = []
        self.set_aside = 0  # what no model can give back

    @property
    def free(self) -> int:
        return self.capacity - self.set_aside - sum(each.held for each in self.holders)

    def at_hand(self, taker: Holder | None, *, for_cache: bool = False) -> int:
        """What `reclaim` can be asked for."""
        since = self.clock() - _COLD_SECONDS if for_cache else math.inf
        return self.free + sum(each.held for each in self._idle(taker) if each.last_used < since)

    def reclaim(self, nbytes: int, taker: Holder | None) -> list[Holder]:
        """Have idle models give until so many bytes are free, and return those that did."""
        givers = []
        for each in self._idle(taker):
            if self.free < nbytes and each.held:
                each.give(nbytes - self.free)
                givers.append(each)
        return givers

    def provide(self, taker: Holder) -> bool:
        """Whether what it lacks is at hand, if need be after busy models gave up cached pages."""
        short = taker.lacking - self.at_hand(taker)
        if short <= 0:
            return True
        busy = [each for each in self.holders if each.is_active and each is not taker]
        if sum(each.surplus for each in busy) >= short:
            for each in sorted(busy, key=lambda each: -each.surplus):
                if (short := taker.lacking - self.at_hand(taker)) > 0:
                    each.give((each.surplus + min(short, each.surplus)) // 2)  # amply, as its streams pause for it
        return taker.lacking <= self.at_hand(taker)

    def may_begin(self, newcomer: Holder, is_whole: bool) -> bool:
        """Whether it may take on requests, which would keep its memory from one that has waited longer."""
        first = min(self.holders, key=lambda each: each.stalled_since)
        if first.stalled_since >= newcomer.stalled_since:
            return True
        if not is_whole:
            return False
        room = self.free - first.lacking
        for each in sorted((each for each in self.holders if each is not first), key=lambda each: -each.held):
            if room >= 0 or each is newcomer:
                break
            room += each.held
        return room >= 0

    def _idle(self, taker: Holder | None) -> list[Holder]:
        """Of two that are stalled, the one that began later gives way."""
        since = taker.stalled_since if taker else -math.inf
        others = (each for each in self.holders if each is not taker and not (each.is_active or each.is_moving))
        idle = (each for each in others if each.stalled_since == math.inf or each.stalled_since > since)
        return sorted(idle, key=lambda each: each.last_used)
