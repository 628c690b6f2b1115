"""The decode side: learns what a peer holds for a request, offers that as a tier, and tells the peer when to let go."""

import ipaddress
import logging
import math
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile

from spillgate.engine.api import Prefill, RemoteHold, TierStats, TransferStats
from spillgate.engine.kv.store import Confirm, Copied, Copies, HostPages, Store
from spillgate.engine.offload.peer import wire
from spillgate.engine.offload.peer.config import Address, TransferConfig
from spillgate.engine.offload.peer.wire import TIMEOUT, DamagedError, TransferError

logger = logging.getLogger(__name__)

_REMEMBERED = 1.0  # seconds for which the addresses behind the names are taken to be the same

_THREADS = 16  # of each kind; they are started as they are needed
_MOST_UNSENT = 2**14  # releases; a hold that is not released expires
_QUIET_SECONDS = 10  # between warnings


class Peers:
    """Those that the operator listed. A request names an address, but only one of these is ever called.

    Any thread but the engine's may call: resolving a name can take long.
    """

    def __init__(self, config: TransferConfig) -> None:
        self._listed, self._secret = config.addresses, config.secret
        self._resolved: tuple[float, set[Address]] = 0, set()

    def call(
        self, address: Address, message: wire.Message
    ) -> AbstractContextManager[tuple[wire.Message, wire.Channel]]:
        address = _plain(address[0]), address[1]
        if address not in self._listed and address not in self._addresses():
            raise wire.TransferError('is not among the "peers" of --kv-transfer-config')
        return wire.call(address, self._secret, message)

    def _addresses(self) -> set[Address]:
        """A listed name stands for all its addresses, as that of a headless Service does for its pods."""
        until, addresses = self._resolved
        if time.monotonic() > until:
            addresses = set()
            for host, port in self._listed:
                with suppress(OSError, UnicodeError):
                    addresses |= {(_plain(str(found[4][0])), port) for found in socket.getaddrinfo(host, port)}
            self._resolved = time.monotonic() + _REMEMBERED, addresses
        return addresses


def _plain(host: str) -> str:
    """One spelling for each address."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower()
    return str(getattr(address, "ipv4_mapped", None) or address)


@dataclass(eq=False)
class _Pull:
    hold: RemoteHold
    deadline: float  # for the peer's first answer
    requests: set[str] = field(default_factory=set)  # that have yet to get their first token
    keys: list[set[bytes]] = field(default_factory=list)  # on offer, for each group
    cached: dict[str, dict[str, int]] = field(default_factory=dict)
    answered: bool = False
    failure: str | None = None
    calls: int = 0  # in flight; the hold is not released under them
    renew_every: float = 0
    renew_at: float = math.inf

    @property
    def address(self) -> Address:
        return self.hold.host, self.hold.port


class Pulls:
    def __init__(
        self, config: TransferConfig, identity: str, groups: int, copies: Copies, stats: TransferStats
    ) -> None:
        self.offers: list[dict[bytes, list[_Pull]]] = [{} for _ in range(groups)]
        self.damaged = 0
        self._config, self._identity, self._copies, self._stats = config, identity, copies, stats
        self._peers, self._recomputes = Peers(config), config.kv_load_failure_policy == "recompute"
        self._callers, self._readers = (ThreadPoolExecutor(_THREADS, "spillgate-pull") for _ in range(2))
        self._pulls: dict[RemoteHold, _Pull] = {}
        self._requests: dict[str, tuple[_Pull, str]] = {}  # and the prompt's last key
        self._unsent: set[RemoteHold] = set()  # releases
        self._telling: dict[Address, int] = {}  # the releases in each notice that is on its way
        self._warned_at = -math.inf

    def __len__(self) -> int:
        return len(self._pulls) + len(self._unsent) + sum(self._telling.values())

    def begin(self, request_id: str, hold: RemoteHold, last_key: str) -> Callable[[], bool]:
        """Returns what says when the request may be scheduled."""
        if hold not in self._pulls:
            self._open(self._pulls.setdefault(hold, _Pull(hold, time.monotonic() + 2 * TIMEOUT)))
        pull = self._pulls[hold]
        pull.requests.add(request_id)
        self._requests[request_id] = pull, last_key
        return lambda: pull.answered or (pull.failure is not None and self._recomputes)

    def prefilled(self, request_id: str, prefill: Prefill) -> Prefill:
        """What the client is told: tokens that the peer computed for this very request were no hits."""
        pull, last_key = self._requests.get(request_id, (None, ""))
        self.end(request_id)
        theirs = pull.cached.get(last_key) if pull else None
        if theirs is None or sum(theirs.values()) > prefill.cached_tokens:
            return prefill
        return replace(prefill, cached_tokens=sum(theirs.values()), cached_by_tier=theirs)

    def end(self, request_id: str) -> None:
        if request_id in self._requests:
            self._requests.pop(request_id)[0].requests.remove(request_id)

    def release(self, hold: RemoteHold) -> None:
        if hold not in self._pulls and len(self._unsent) < _MOST_UNSENT:
            self._unsent.add(hold)

    def failures(self) -> list[tuple[str, str]]:
        pulls = () if self._recomputes else self._pulls.values()
        return [(request_id, pull.failure) for pull in pulls if pull.failure for request_id in pull.requests]

    def poll(self) -> None:
        """Send what is due."""
        now = time.monotonic()
        notices = defaultdict[Address, dict[str, list[str]]](lambda: {"renew": [], "release": []})
        for pull in list(self._pulls.values()):
            if not pull.answered and now > pull.deadline:
                self._fail(pull, TransferError("did not answer in time"))
            if not (pull.requests or pull.calls):
                self._withdraw(self._pulls.pop(pull.hold))
                self.release(pull.hold)
            elif now > pull.renew_at and pull.address not in self._telling:
                pull.renew_at = now + pull.renew_every
                notices[pull.address]["renew"].append(pull.hold.name)
        for hold in [hold for hold in self._unsent if (hold.host, hold.port) not in self._telling]:
            self._unsent.remove(hold)
            notices[hold.host, hold.port]["release"].append(hold.name)
        for address, notice in notices.items():
            self._tell(address, notice)

    def read(self, group: int, keys: list[bytes], pages: list[memoryview], confirm: Confirm) -> None:
        # Prompts that begin alike offer the same keys. The one with the most of these has the last of them.
        last = next(key for key in reversed(keys) if key in self.offers[group])
        pull, arrived, began = self.offers[group][last][-1], 0, time.perf_counter()
        pull = pull if keys[0] in pull.keys[group] else self.offers[group][keys[0]][-1]
        wanted = [key.hex() for key in takewhile(pull.keys[group].__contains__, keys)]
        message = {"read": pull.hold.name, "group": group, "keys": wanted, "checksum": self._config.checksum}
        seconds = 0.0

        def receive() -> None:
            nonlocal arrived, seconds
            with self._peers.call(pull.address, message) as (_, channel):
                for page in pages[: len(wanted)]:
                    channel.receive_page(page, self._config.checksum)
                    arrived, seconds = arrived + 1, time.perf_counter() - began

        self._call(self._readers, pull, receive, lambda: confirm(Copied(arrived, seconds)))

    def close(self) -> None:
        for threads in self._callers, self._readers:
            threads.shutdown(wait=False, cancel_futures=True)

    def _open(self, pull: _Pull) -> None:
        keys: list[set[bytes]] = []

        def ask() -> None:
            with self._peers.call(pull.address, {"open": pull.hold.name}) as (answer, _):
                if answer["identity"] != self._identity:
                    raise TransferError(
                        "has other weights or key centers, or another dtype, KV format, page size or drafter"
                    )
                keys.extend(set(map(bytes.fromhex, group)) for group in answer["keys"])
                pull.cached, pull.renew_every = answer["cached"], answer["lease"] / 4

        def offer() -> None:
            if not pull.failure:
                pull.answered, pull.keys, pull.renew_at = True, keys, time.monotonic() + pull.renew_every
                for offers, group in zip(self.offers, keys, strict=True):
                    for key in group:
                        offers.setdefault(key, []).append(pull)

        self._call(self._callers, pull, ask, offer)

    def _withdraw(self, pull: _Pull) -> None:
        for offers, group in zip(self.offers, pull.keys, strict=False):
            for key in group:
                offers[key].remove(pull)
                if not offers[key]:
                    del offers[key]
        pull.keys, pull.renew_at = [], math.inf

    def _tell(self, address: Address, notice: dict[str, list[str]]) -> None:
        def tell() -> None:
            with self._peers.call(address, notice):
                pass

        def conclude(error: Exception | None) -> None:
            del self._telling[address]
            self._stats.failed_notices += sum(map(len, notice.values())) if error else 0

        self._telling[address] = len(notice["release"])
        self._submit(self._callers, tell, conclude)

    def _call(
        self, threads: ThreadPoolExecutor, pull: _Pull, job: Callable[[], None], then: Callable[[], None]
    ) -> None:
        def conclude(error: Exception | None) -> None:
            pull.calls -= 1
            self.damaged += isinstance(error, DamagedError)
            if isinstance(error, TimeoutError):  # the others would each wait as long, and keep the threads meanwhile
                for other in self._pulls.values():
                    if other.address == pull.address:
                        self._fail(other, error)
            elif error:
                self._fail(pull, error)
            then()

        pull.calls += 1
        self._submit(threads, lambda: None if pull.failure else job(), conclude)

    def _submit(
        self, threads: ThreadPoolExecutor, job: Callable[[], None], conclude: Callable[[Exception | None], None]
    ) -> None:
        self._copies.when_done(threads.submit(_attempt, job), conclude, matters=lambda: False)  # no flush needs a peer

    def _fail(self, pull: _Pull, error: Exception) -> None:
        if pull.failure:
            return
        cause = error if isinstance(error, TransferError) else f"could not be reached ({error})"
        pull.failure = f"The prompt's KV did not arrive: the peer {pull.hold.host!r} port {pull.hold.port} {cause}."
        pull.renew_at = math.inf
        self._withdraw(pull)
        self._stats.failed_pulls += 1
        if time.monotonic() > self._warned_at + _QUIET_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning("%s", pull.failure)


def _attempt(job: Callable[[], None]) -> Exception | None:
    try:
        job()
    except Exception as error:  # whatever a peer does, this engine goes on
        return error
    return None


class PeerStore(Store):
    """One cache group's view of what peers hold for this engine. It is only ever read."""

    name, is_optional = "peer", False

    def __init__(self, pulls: Pulls, group: int, on_host: HostPages) -> None:
        self.page_bytes = on_host.page_bytes
        self._pulls, self._group, self._on_host = pulls, group, on_host

    @property
    def writable(self) -> bool:
        return False

    def __contains__(self, key: bytes) -> bool:
        return key in self._pulls.offers[self._group]

    def read(self, keys: list[bytes], pages: list[int], confirm: Confirm) -> None:
        self._pulls.read(self._group, keys, self._on_host.views(pages), confirm)

    def add_to(self, stats: TierStats) -> None:
        stats.is_remote, stats.checksum_failures = True, self._pulls.damaged
