"""Where a request waits until its adapter's content is known, as that names its KV. Then it is scheduled like any."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import islice

from spillgate.engine.api import Adapter, AdapterStats
from spillgate.engine.kv.adapters import AdaptedCache
from spillgate.engine.kv.page_table import AdapterPages
from spillgate.engine.scheduler.scheduler import Scheduler
from spillgate.engine.scheduler.sequence import Sequence

logger = logging.getLogger(__name__)

_LOOK_AHEAD = 8  # waiting sequences
_REMEMBERED = 4096  # adapters that no request has. One that is forgotten is only hashed again
_LISTED = 256  # names in a report

Found = tuple[bytes, list[bytes]] | str  # an adapter's digest and the keys of its pages, or why it is refused
Identify = Callable[[str], Future[Found]]  # begins to read a folder


class AdapterQueue:
    def __init__(self, scheduler: Scheduler, identify: Identify, default: Adapter | None) -> None:
        """`default` is for requests that name none."""
        assert isinstance(scheduler.cache, AdaptedCache)
        self._default, self.waiting = default, dict[str, dict[int, Sequence]]()
        self._scheduler, self._cache, self._identify = scheduler, scheduler.cache, identify
        self._known: OrderedDict[Adapter, AdapterPages] = OrderedDict()  # least recently asked for first
        self._requests: dict[str, AdapterPages] = {}
        self._users: Counter[AdapterPages] = Counter()
        self._unknown: set[AdapterPages] = set()
        self._loaded_ahead: set[str] = set()
        self._failures: list[tuple[str, str]] = []

    @property
    def busy(self) -> bool:
        return bool(self._unknown or self._cache.loading or self._cache.failed)

    def find(self, adapter: Adapter | None) -> AdapterPages | None:
        if not (adapter := adapter or self._default):
            return None
        if adapter not in self._known:
            for old in list(islice(self._known.values(), max(0, len(self._known) - _REMEMBERED - len(self._users)))):
                if old not in self._users:
                    del self._known[old.adapter]
            self._known[adapter] = AdapterPages(adapter)
        self._known.move_to_end(adapter)
        return self._known[adapter]

    def add(self, request_id: str, choices: dict[int, Sequence], adapter: AdapterPages) -> None:
        self.waiting[request_id], self._requests[request_id] = choices, adapter
        self._users[adapter] += 1
        self._cache.totals.lookups += 1
        self._cache.totals.hits += self._cache.is_resident(adapter)
        if not adapter.digest and adapter not in self._unknown:
            self._unknown.add(adapter)
            copies = self._cache.tiers.copies
            copies.when_done(self._identify(adapter.adapter.path), partial(self._identified, adapter, copies.clock()))

    def finish(self, request_id: str) -> None:
        if adapter := self._requests.pop(request_id, None):
            self.waiting.pop(request_id, None)
            self._loaded_ahead.discard(request_id)
            self._users[adapter] -= 1
            if not self._users[adapter]:
                del self._users[adapter]

    def take_ready(self) -> list[str]:
        """The requests whose wait is over. A reply ends where the pool has no more room for it beside its adapter."""
        self._cache.poll()
        ready = []
        for request_id, choices in list(self.waiting.items()):
            if (adapter := self._requests[request_id]).digest:
                request = next(iter(choices.values())).request
                room = self._cache.longest_beside(adapter, len(request.prompt) + request.sampling.max_tokens)
                if room < len(request.prompt) + bool(request.sampling.max_tokens):
                    cause = f"the KV pool has room for only {room} tokens beside it; raise --kv-cache-memory-bytes"
                    self._fail(adapter, cause, [request_id])
                    continue
                for choice in self.waiting.pop(request_id).values():
                    choice.end_at(room)
                ready.append(request_id)
        return ready

    def load_ahead(self) -> None:
        """Once for each request, so that those who wait cannot keep pushing out each other's."""
        most, ahead = self._cache.settings.most_adapters, set(self._cache.held)
        for sequence in self._scheduler.waiting[:_LOOK_AHEAD]:
            if adapter := sequence.seq_pages.adapter:
                ahead.add(adapter)
                if sequence.request.id in self._loaded_ahead:
                    continue
                if (most and len(ahead) > most) or not self._cache.load_ahead(adapter):
                    return
                self._loaded_ahead.add(sequence.request.id)

    def failures(self) -> list[tuple[str, str]]:
        """The requests that must fail, and why."""
        while self._cache.failed:
            adapter, cause = self._cache.failed.pop()
            self._fail(adapter, cause, [name for name, theirs in self._requests.items() if theirs is adapter])
        failures, self._failures = dict(self._failures), []
        return [(name, cause) for name, cause in failures.items() if name in self._requests]

    def settle(self) -> None:
        """Wait for the loads that have begun, as they hold pages."""
        while self._cache.loading:
            self._cache.tiers.copies.wait(0.01)
            self._cache.poll()

    def stats(self) -> AdapterStats:
        totals, (resident, resident_bytes) = self._cache.totals, self._cache.count_resident()
        running = [adapter for adapter in self._cache.held if adapter.is_ready]
        return replace(
            totals,
            running=sorted(each.adapter.name for each in running[:_LISTED]),
            waiting=[each.adapter.name for each in islice(self._users, _LISTED) if not each.is_ready],
            resident=resident,
            resident_bytes=resident_bytes,
            loads=dict(totals.loads),
            load_seconds=dict(totals.load_seconds),
        )

    def _identified(self, adapter: AdapterPages, began: float, found: Found) -> None:
        self._unknown.remove(adapter)
        if isinstance(found, str):
            self._cache.failed.append((adapter, found))
        else:
            adapter.digest, adapter.keys = found
            adapter.seconds_to_identify = self._cache.tiers.copies.clock() - began

    def _fail(self, adapter: AdapterPages, cause: str, requests: list[str]) -> None:
        message = f"The adapter {adapter.adapter.name} cannot be used: {cause}."
        logger.warning("%s", message)
        self._cache.totals.failures += 1
        self._failures += [(request_id, message) for request_id in requests]
