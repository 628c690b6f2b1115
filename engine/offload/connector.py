"""Where a request waits on other machines. The scheduler gets it afterwards, and finds their pages like any others."""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any, NamedTuple

from spillgate.engine.api import Output, RemoteHold, Request, TransferStats
from spillgate.engine.errors import StartupError
from spillgate.engine.kv.manager import KVCacheManager
from spillgate.engine.kv.store import Copies
from spillgate.engine.offload.peer.config import parse_transfer_config
from spillgate.engine.offload.peer.holds import Holds, Prompt
from spillgate.engine.offload.peer.pulls import Pulls
from spillgate.engine.offload.peer.wire import Listener
from spillgate.engine.offload.store import SharedPool


class Transfer(NamedTuple):
    """Split prefill and decode. An engine has both sides, as it may take either role in any request."""

    holds: Holds
    pulls: Pulls
    port: int
    totals: TransferStats


class Port:
    """Claimed before the model is loaded, and opened after."""

    def __init__(self, given: dict[str, Any], copies: Copies, resources: ExitStack) -> None:
        self._config = config = parse_transfer_config(given)
        self._copies, self._resources = copies, resources
        self._listener = resources.enter_context(closing(Listener((config.kv_ip, config.kv_port), config.secret)))

    def open(self, identify: Callable[[], list[bytes]]) -> Transfer:
        """Waits for the weights' hashes: a server that cannot yet name its pages is of no use to a peer."""
        try:
            identities = identify()
        except OSError as error:
            raise StartupError(f"--kv-transfer-config: cannot hash the weights: {error}") from error
        identity, totals = sha256(b"".join(identities)).hexdigest(), TransferStats()
        holds = Holds(self._listener, identity, self._config.kv_lease_duration, totals)
        pulls = Pulls(self._config, identity, len(identities), self._copies, totals)
        self._resources.callback(pulls.close)
        return Transfer(holds, pulls, self._listener.port, totals)


class _Waiting(NamedTuple):
    request: Request
    prompt: Prompt
    waits: list[Callable[[], bool]]


@dataclass
class KVConnector:
    shared: SharedPool | None = None
    transfer: Transfer | None = None
    waiting_for_remote: dict[str, _Waiting] = field(default_factory=dict)  # in the order of their arrival

    @property
    def busy(self) -> bool:
        return self.transfer is not None and bool(self.transfer.holds or self.transfer.pulls)

    @property
    def owes_peers(self) -> bool:
        """Whether some peer has yet to fetch its pages, or to hear that it may let go of ours."""
        return self.transfer is not None and bool(self.transfer.holds.awaited or self.transfer.pulls)

    def add(self, request: Request, keys: list[bytes], cache: KVCacheManager) -> None:
        """`keys` are those of the prompt's pages that can be reused."""
        needs = [[keys[at] for at in group.needs(len(keys))] for group in cache.groups]
        prompt = Prompt(keys[-1].hex() if keys else "", needs)
        waits = [self.shared.look_up(keys, _seconds_to_compute(prompt, cache))] if self.shared else []
        if self.transfer and request.pull:
            waits.append(self.transfer.pulls.begin(request.id, request.pull, prompt.last_key))
        self.waiting_for_remote[request.id] = _Waiting(request, prompt, waits)

    def poll(self) -> None:
        """Serve and renew holds."""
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

    def take_ready(self) -> list[str]:
        """The requests whose wait is over."""
        ready, is_full = [], False
        for request, prompt, waits in sorted(
            self.waiting_for_remote.values(), key=lambda waiting: waiting.request.priority
        ):
            if not all(is_over() for is_over in waits):
                continue
            holds, name = self.transfer.holds if self.transfer else None, request.hold
            if holds is None or not name or holds.admit(request.id, name, prompt, behind_others=is_full):
                ready.append(self.waiting_for_remote.pop(request.id).request.id)
            else:
                is_full = True  # nobody overtakes one that lacks room, or a long prompt could wait for ever
        return ready

    def on_output(self, output: Output) -> None:
        """Of a choice's first output, at once. What it says of the cache may be amended."""
        if self.transfer and output.prefill and not output.index:
            output.prefill = self.transfer.pulls.prefilled(output.request_id, output.prefill)
            self.transfer.holds.prefilled(output.request_id, output.prefill)

    def finish(self, request_id: str, completed: bool) -> None:
        self.waiting_for_remote.pop(request_id, None)
        if self.transfer:
            self.transfer.holds.end(request_id, completed)
            self.transfer.pulls.end(request_id)

    def stats(self) -> TransferStats:
        if not self.transfer:
            return TransferStats()
        return replace(self.transfer.totals, holds=len(self.transfer.holds), pulls=len(self.transfer.pulls))


def _seconds_to_compute(prompt: Prompt, cache: KVCacheManager) -> float:
    """About how long the pages would take that are neither on the device nor on the host."""
    lacking = [
        sum(group.pool.find(key) is None and key not in link.store for key in keys)
        for group, link, keys in zip(cache.groups, cache.tiers.links, prompt.needs, strict=True)
        if not group.is_draft_model
    ]
    return (cache.tiers.compute_pace.estimate(max(lacking) * cache.page_size) or math.inf) if any(lacking) else 0
