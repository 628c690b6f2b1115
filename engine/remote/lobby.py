"""Where a request waits on other machines. The scheduler gets it afterwards, and finds their pages like any others."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from spillgate.engine.api import Output, RemoteHold, Request, TransferStats
from spillgate.engine.kv.cache import KVCache
from spillgate.engine.remote.holds import Prompt
from spillgate.engine.remote.shared import SharedPool
from spillgate.engine.remote.transfer import Transfer


class _Guest(NamedTuple):
    request: Request
    prompt: Prompt
    waits: list[Callable[[], bool]]


@dataclass
class Lobby:
    shared: SharedPool | None = None
    transfer: Transfer | None = None
    guests: dict[str, _Guest] = field(default_factory=dict)  # in the order of their arrival

    @property
    def is_used(self) -> bool:
        return bool(self.shared or self.transfer)

    @property
    def busy(self) -> bool:
        return self.transfer is not None and bool(self.transfer.holds or self.transfer.pulls)

    @property
    def owes_peers(self) -> bool:
        """Whether some peer has yet to fetch its pages, or to hear that it may let go of ours."""
        return self.transfer is not None and bool(self.transfer.holds.awaited or self.transfer.pulls)

    def enter(self, request: Request, keys: list[bytes], cache: KVCache) -> None:
        """`keys` are those of the prompt's pages that can be reused."""
        needs = [[keys[at] for at in group.needs(len(keys))] for group in cache.groups]
        prompt = Prompt(keys[-1].hex() if keys else "", needs)
        waits = [self.shared.look_up(keys, _seconds_to_compute(prompt, cache))] if self.shared else []
        if self.transfer and request.pull:
            waits.append(self.transfer.pulls.begin(request.id, request.pull, prompt.last_key))
        self.guests[request.id] = _Guest(request, prompt, waits)

    def poll(self) -> None:
        if self.transfer:
            self.transfer.holds.poll()
            self.transfer.pulls.poll()

    def failures(self) -> list[tuple[str, str]]:
        """The requests that must fail, and why."""
        return self.transfer.pulls.failures() if self.transfer else []

    def release(self, hold: RemoteHold | str) -> None:
        if self.transfer and isinstance(hold, str):
            self.transfer.holds.release(hold)
        elif self.transfer and isinstance(hold, RemoteHold):
            self.transfer.pulls.release(hold)

    def let_in(self) -> list[str]:
        """The requests whose wait is over."""
        ready, is_full = [], False
        for request, prompt, waits in sorted(self.guests.values(), key=lambda guest: guest.request.priority):
            if not all(is_over() for is_over in waits):
                continue
            holds, name = self.transfer.holds if self.transfer else None, request.hold
            if holds is None or not name or holds.admit(request.id, name, prompt, behind_others=is_full):
                ready.append(self.guests.pop(request.id).request.id)
            else:
                is_full = True  # nobody overtakes one that lacks room, or a long prompt could wait for ever
        return ready

    def hear(self, output: Output) -> None:
        """Of a choice's first output, at once. What it says of the cache may be amended."""
        if self.transfer and output.prefill and not output.index:
            output.prefill = self.transfer.pulls.prefilled(output.request_id, output.prefill)
            self.transfer.holds.prefilled(output.request_id, output.prefill)

    def leave(self, request_id: str, completed: bool) -> None:
        self.guests.pop(request_id, None)
        if self.transfer:
            self.transfer.holds.end(request_id, completed)
            self.transfer.pulls.end(request_id)

    def stats(self) -> TransferStats:
        if not self.transfer:
            return TransferStats()
        return replace(self.transfer.totals, holds=len(self.transfer.holds), pulls=len(self.transfer.pulls))


def _seconds_to_compute(prompt: Prompt, cache: KVCache) -> float:
    """About how long the pages would take that are neither on the device nor on the host."""
    lacking = [
        sum(group.pool.find(key) is None and key not in link.store for key in keys)
        for group, link, keys in zip(cache.groups, cache.tiers.links, prompt.needs, strict=True)
        if not group.lags
    ]
    return (cache.tiers.compute_pace.estimate(max(lacking) * cache.page_size) or math.inf) if any(lacking) else 0
