"""An engine that shares the device. It is driven as `Engine` is, and has memory while it has requests."""

import logging
import math
import time
from concurrent.futures import Executor, Future, wait
from contextlib import suppress
from dataclasses import replace
from typing import cast

from spillgate.engine.api import Constraint, EngineStats, Output, Request, ResidencyStats
from spillgate.engine.encoder_engine import EncoderEngine
from spillgate.engine.engine import Engine
from spillgate.engine.errors import RequestError
from spillgate.engine.startup.offload import FLUSH_SECONDS
from spillgate.engine.tenants.budget import Budget
from spillgate.engine.tenants.parts import KVMemory, SpareSlots, Whole

logger = logging.getLogger(__name__)

_IDLE_WAIT = 0.002  # seconds, while nobody has a step to take
_REGROW_SECONDS = 5  # after it gave up slots, or it would take back at once what the other has yet to use


class Tenant:
    def __init__(
        self, engine: Engine | EncoderEngine, parts: list[Whole], kv: KVMemory | None, budget: Budget, mover: Executor
    ) -> None:
        """`parts` are given back in their order, and `mover` moves them while other models step."""
        self.engine, self.info, self.lost, self.parts, self.kv = engine, engine.info, engine.lost, parts, kv
        self.release_hold, self.reset_prefix_cache = engine.release_hold, engine.reset_prefix_cache
        self.last_used, self.stalled_since = budget.clock(), math.inf
        self.slots: SpareSlots | None = None
        self._gave_slots_at = -math.inf
        self.moving: Future[None] | None = None
        self._budget, self._mover, self._stats = budget, mover, ResidencyStats(budget_bytes=budget.capacity)
        self._queue: dict[str, tuple[Request, Constraint | None]] = {}  # that the engine has not been given yet
        self._outputs: list[Output] = []  # of steps that ended while another model took its turn
        self._is_sleeping = False
        self._loading_since: float | None = None
        if kv:
            kv.slabs.on_touch = self._back

    @property
    def busy(self) -> bool:
        return bool(self._queue or self._outputs or self._loading_since) or self.engine.busy

    @property
    def held(self) -> int:
        return sum(part.held for part in self.parts) + sum(each.held for each in (self.kv, self.slots) if each)

    @property
    def lacking(self) -> int:
        return self._absent + max(0, -self._spare_kv)

    @property
    def surplus(self) -> int:
        return max(0, self._spare_kv) + (self.slots.held if self.slots else 0)

    @property
    def is_active(self) -> bool:
        return bool(self.engine.unfinished) and self.stalled_since == math.inf

    @property
    def is_moving(self) -> bool:
        return bool(self._loading_since or (self.moving and not self.moving.done()))

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        self.info.check(request)
        if request.id in self._queue or request.id in self.engine.unfinished:
            raise RequestError("id", f"a request with the id {request.id!r} is still unfinished")
        self._queue[request.id], self._is_sleeping = (request, constraint), False
        self._stats.hits += self._is_whole
        self._stats.misses += not self._is_whole

    def abort(self, request_id: str, index: int | None = None) -> None:
        if not self._queue.pop(request_id, None):
            self.engine.abort(request_id, index)
        self._outputs = [
            each for each in self._outputs if each.request_id != request_id or index not in (None, each.index)
        ]
        if not (self._queue or self.engine.unfinished):
            self.stalled_since = math.inf

    def step(self) -> list[Output]:
        has_arrived = self._arrive()
        is_alone = not any(each.is_active for each in self._budget.holders if each is not self)
        if (self._queue or self.engine.unfinished) and not self._take_turn(has_arrived):
            time.sleep(_IDLE_WAIT * is_alone)
        elif self.engine.busy:
            self._outputs += self.engine.step(may_wait=is_alone)
        outputs, self._outputs = self._outputs, []
        return outputs

    def give(self, nbytes: int) -> None:
        """KV and spare slots go at once. The other parts go when they `settle`."""
        keep, was_whole = self.held - nbytes, self._is_whole
        spare_kv = max(0, self._spare_kv) * self.is_active
        self._outputs += self.engine.pause()
        if self.slots and nbytes > spare_kv:
            self.slots.resize(self.slots.held - (nbytes - spare_kv))
            self._gave_slots_at = self._budget.clock() if self.is_active else -math.inf
        if self.is_active or self._kv_has_room_below:  # else weights are the quicker to bring back
            self._give_kv(keep)
        if not self.is_active:
            for part in self.parts:
                if self.held > keep:
                    part.give(self.held - keep)
            self._give_kv(keep)
        self._stats.evictions += was_whole and not self._is_whole

    def settle(self) -> None:
        for part in self.parts:
            part.settle()

    def sleep(self) -> None:
        if self._queue or self.engine.unfinished:
            raise RuntimeError("an engine cannot sleep while requests are unfinished")
        wait([self.moving] if self.moving else [])
        self._arrive()
        self.engine.pause(FLUSH_SECONDS)
        self.give(self.held)
        self.settle()
        self._is_sleeping = True

    def wake_up(self) -> None:
        """Its memory comes with its next request."""
        self._is_sleeping = False

    def leave(self) -> None:
        """Undo the cycles, as the collector is frozen and would never free its engine."""
        with suppress(ValueError):
            self._budget.holders.remove(self)
        if self.kv:
            self.kv.slabs.on_touch = lambda count: None

    def stats(self) -> EngineStats:
        stats, kv_bytes = self.engine.stats(), self.kv.held if self.kv else 0
        return replace(
            stats,
            waiting=stats.waiting + sum(request.n for request, _ in self._queue.values()),
            is_sleeping=self._is_sleeping,
            residency=replace(self._stats, is_whole=self._is_whole, held_bytes=self.held, kv_bytes=kv_bytes),
        )

    @property
    def _absent(self) -> int:
        return sum(part.nbytes - part.held for part in self.parts)

    @property
    def _is_whole(self) -> bool:
        return not (self._absent or self._loading_since)

    @property
    def _spare_kv(self) -> int:
        """Beyond what its sequences hold and the next one needs. It may be negative."""
        if not (kv := self.kv):
            return 0
        scheduler = cast(Engine, self.engine).scheduler
        tokens, pages = 0, len(scheduler.running) + 1
        for first in scheduler.waiting[:1]:
            tokens, adapter = len(first.tokens), first.seq_pages.adapter
            pages += len(adapter.keys) if adapter and not adapter.holders else 0
        wanted = kv.slabs.held + kv.slabs_to_admit(scheduler.cache.groups, tokens, pages)
        return kv.held - kv.bytes_for(min(wanted, kv.slabs.most))

    @property
    def _kv_has_room_below(self) -> bool:
        host = self.engine.stats().tiers.get("host")
        return bool(self.kv and host and host.capacity_bytes >= self.kv.held)

    def _give_kv(self, keep: int) -> None:
        if self.kv and self.held > keep:
            self.kv.resize(max(0, self.kv.held - (self.held - keep)))

    def _take_turn(self, has_arrived: bool) -> bool:
        """Whether it can step. All who waited for it to load are served before it gives way again."""
        budget, now = self._budget, self._budget.clock()
        self.last_used = now
        may_begin = not self.is_moving and (has_arrived or budget.may_begin(self, self._is_whole))
        if may_begin and self._is_whole:
            self._offer_kv()
            for request_id in list(self._queue):
                self.engine.add(*self._queue.pop(request_id))
        if self.slots and (short := min(self.slots.held, self.lacking - budget.at_hand(self))) > 0:
            self.give(short)
        is_running = self.is_active and (not self.kv or bool(cast(Engine, self.engine).scheduler.running))
        has_room = (may_begin or self.is_active) and budget.provide(self)
        if has_room and self._absent:
            self._load()
        if not (is_running or (has_room and self._is_whole)):
            self.stalled_since = min(self.stalled_since, now)
            return False
        if self.kv and has_room:  # while it still counts as having waited, so that those behind it give way
            self._back(self.kv.slabs_in(self.kv.held - self._spare_kv))
        self.stalled_since = math.inf
        if self.slots and now > self._gave_slots_at + _REGROW_SECONDS:
            self._grow(self.slots)
        self._offer_kv()
        return True

    def _grow(self, slots: SpareSlots) -> None:
        if (more := slots.within(slots.held + self._budget.at_hand(self)) - slots.held) > 0:
            self._reclaim(more)
            slots.resize(slots.held + more)

    def _offer_kv(self) -> None:
        """Tell the pool how far it may grow in this step."""
        if kv := self.kv:
            kv.slabs.count = kv.slabs_in(kv.held + max(0, self._budget.at_hand(self)))
            kv.slabs.for_cache = kv.slabs_in(kv.held + max(0, self._budget.at_hand(self, for_cache=True)))

    def _back(self, slabs: int) -> None:
        """Put memory behind so many."""
        assert self.kv
        if (more := self.kv.bytes_for(slabs) - self.kv.held) > 0:
            self._reclaim(more)
            self.kv.resize(self.kv.held + more)

    def _reclaim(self, nbytes: int) -> None:
        for giver in self._budget.reclaim(nbytes, self):
            cast(Tenant, giver).settle()

    def _load(self) -> None:
        movers = [*cast(list[Tenant], self._budget.reclaim(self.lacking, self)), self]
        self._stats.loaded_bytes += self._absent
        for part in self.parts:
            part.held = part.nbytes

        def move() -> None:
            for each in movers:
                each.settle()

        self._loading_since, moving = time.monotonic(), self._mover.submit(move)
        for each in movers:
            each.moving = moving

    def _arrive(self) -> bool:
        """Whether it has just been loaded. If that failed, so do its requests."""
        if not (self._loading_since and self.moving and self.moving.done()):
            return False
        began, self._loading_since = self._loading_since, None
        if error := self.moving.exception():
            logger.error("A model cannot be brought back: %s", error)
            failed = {name: range(request.n) for name, (request, _) in self._queue.items()}
            for name, choices in (failed | dict(self.engine.unfinished)).items():
                indices, cause = list(choices), f"the model cannot be loaded again: {error}"
                self.abort(name)
                self._outputs += [Output(name, index, [], finish_reason="error", error=cause) for index in indices]
            self.give(self.held)
            self.settle()
            return False
        self._stats.loads += 1
        self._stats.load_seconds += time.monotonic() - began
        return True
