"""The prefill side: keeps prompts' pages in the host pool until a peer has pulled them, or their lease is over.

Peers are served by other threads, and never wait for a step. Those read a hold only once it is `ready`, after which
the engine's thread changes nothing in it until it is freed.
"""

import math
import threading
import time
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from spillgate.engine.api import Prefill, TierStats, TransferStats
from spillgate.engine.kv.store import HostPages, TierLink
from spillgate.engine.offload.peer.wire import TIMEOUT, Channel, Listener, Message, TransferError

_RELEASED = -math.inf


class Prompt(NamedTuple):
    last_key: str  # in hex, or empty if it fills no page
    needs: list[list[bytes]]  # for each group, the pages that a peer resumes from: of a window or a state, the last


@dataclass(eq=False)
class _Hold:
    pages: list[dict[bytes, int]]  # for each group, the host pages that it holds
    cached: dict[str, dict[str, int]] = field(default_factory=dict)  # each prompt's hits, by its last key
    wanted: int = 0  # bytes, for its prompts
    unfinished: int = 0  # requests and copies
    readers: int = 0
    expires: float = math.inf  # its lease begins when it is ready
    ready: threading.Event = field(default_factory=threading.Event)


class Holds:
    def __init__(self, listener: Listener, identity: str, lease: float, stats: TransferStats) -> None:
        self._listener, self._identity, self._lease, self._stats = listener, identity, lease, stats
        self._holds: dict[str, _Hold] = {}
        self._requests: dict[str, tuple[_Hold, Prompt]] = {}  # those that have been let in
        self._lock = threading.Lock()  # for `_holds`, and each one's `readers` and `expires`
        self._wanted = 0

    def start(self, links: list[TierLink], on_host: list[HostPages]) -> None:
        self._links, self._on_host = links, on_host
        self._pools = [link.below[0].above for link in links]
        host = TierStats()
        for link in links:
            link.store.add_to(host)
        self._room = host.capacity_bytes // 2  # the rest is for the cache, and for pulls
        self._listener.start(self._serve)

    def __len__(self) -> int:
        return len(self._holds)

    @property
    def awaited(self) -> bool:
        """Whether a peer may yet come for some hold."""
        return any(hold.ready.is_set() for hold in self._holds.values())

    def admit(self, request_id: str, name: str, prompt: Prompt, *, behind_others: bool) -> bool:
        """Whether there is room for this prompt's pages. One that joins a hold must not wait for that to end."""
        size = sum(len(keys) * link.store.page_bytes for keys, link in zip(prompt.needs, self._links, strict=True))
        if name not in self._holds and (behind_others or (self._holds and self._wanted + size > self._room)):
            return False
        with self._lock:
            hold = self._holds.setdefault(name, _Hold([{} for _ in self._links]))
        hold.ready.clear()
        hold.unfinished += 1
        hold.wanted += size
        self._wanted += size
        self._requests[request_id] = hold, prompt
        return True

    def prefilled(self, request_id: str, prefill: Prefill) -> None:
        """Call before anything can evict its pages."""
        if request_id not in self._requests:
            return
        hold, prompt = self._requests[request_id]
        hold.cached[prompt.last_key] = prefill.cached_by_tier
        for group, (link, keys) in enumerate(zip(self._links, prompt.needs, strict=True)):
            ours = self._fitting(group, [key for key in keys if link.above.find(key) is not None or key in link.store])
            self._keep(hold, group, ours)
            found = ((key, link.above.find(key)) for key in ours if key not in hold.pages[group])
            hold.unfinished += 1
            link.write({key: page for key, page in found if page is not None}, partial(self._copied, hold, group, ours))

    def end(self, request_id: str, completed: bool) -> None:
        """Nobody is told of a hold unless all its requests complete."""
        if request_id in self._requests:
            hold, _ = self._requests.pop(request_id)
            if not completed:
                hold.expires = _RELEASED
            self._finish(hold)

    def release(self, name: str) -> None:
        with self._lock:
            if hold := self._holds.get(name):
                hold.expires = _RELEASED

    def poll(self) -> None:
        now = time.monotonic()
        with self._lock:
            over = [name for name, it in self._holds.items() if it.expires < now and not it.readers + it.unfinished]
            freed = [self._holds.pop(name) for name in over]
        for hold in freed:
            self._stats.expired_holds += hold.expires != _RELEASED
            self._wanted -= hold.wanted
            for pool, pages in zip(self._pools, hold.pages, strict=True):
                for page in reversed(pages.values()):
                    pool.release(page)

    def _serve(self, message: Message, channel: Channel) -> None:
        """Answer a peer, on its own thread."""
        match message:
            case {"open": name}:
                with self._reading(name) as hold:
                    keys = [[key.hex() for key in pages] for pages in hold.pages]
                    terms = {"identity": self._identity, "lease": self._lease}
                    channel.answer(terms | {"keys": keys, "cached": hold.cached})
            case {"read": name, "group": group, "keys": keys, "checksum": checksum}:
                with self._reading(name) as hold:
                    pages = self._on_host[group].views(hold.pages[group][bytes.fromhex(key)] for key in keys)
                    channel.answer({})
                    for page in pages:
                        channel.send_page(page, checksum)
            case {"renew": renewed, "release": released}:
                with self._lock:
                    for name in renewed:
                        self._renew(name)
                for name in released:
                    self.release(name)
                channel.answer({})

    @contextmanager
    def _reading(self, name: str) -> Iterator[_Hold]:
        with self._lock:
            if not (hold := self._renew(name)):
                raise TransferError("no longer holds the pages")
            hold.readers += 1
        try:
            if not hold.ready.wait(TIMEOUT * 0.8):
                raise TransferError("does not have the pages ready")
            yield hold
        finally:
            with self._lock:
                hold.readers -= 1

    def _renew(self, name: str) -> _Hold | None:
        if not (hold := self._holds.get(name)) or hold.expires == _RELEASED:
            return None
        hold.expires = max(hold.expires, time.monotonic() + self._lease)
        return hold

    def _fitting(self, group: int, keys: list[bytes]) -> list[bytes]:
        """Those that the host pool has room for. They are the first, as a page is no use without its parents."""
        pool = self._pools[group]
        costs = accumulate((page := pool.find(key)) is None or not pool.is_taken(page) for key in keys)
        return keys[: bisect_right(list(costs), pool.available)]

    def _keep(self, hold: _Hold, group: int, keys: list[bytes]) -> None:
        pool, pages = self._pools[group], hold.pages[group]
        for key in keys:
            if key not in pages and (page := pool.find(key)) is not None:
                pool.ref(page)
                pages[key] = page

    def _copied(self, hold: _Hold, group: int, keys: list[bytes]) -> None:
        self._keep(hold, group, keys)
        self._finish(hold)

    def _finish(self, hold: _Hold) -> None:
        hold.unfinished -= 1
        if not hold.unfinished:
            with self._lock:
                if hold.expires != _RELEASED:
                    hold.expires = time.monotonic() + self._lease
            hold.ready.set()
