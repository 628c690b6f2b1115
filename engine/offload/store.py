"""The tier that replicas share. Others change it, so it is asked about each prompt before that is scheduled."""

import logging
import math
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from spillgate.engine.api import TierStats
from spillgate.engine.kv.store import Confirm, Copied, Copies, HostPages, Store
from spillgate.engine.offload.format import page_header, page_name
from spillgate.engine.offload.store_clients import open_client

logger = logging.getLogger(__name__)

T = TypeVar("T")

VERSION = 1  # of names and values, which docs/formats.md describes
_LOOKUP_SECONDS = 1.0
_AGREE_SECONDS = 3.0
_NEGLIGIBLE = 0.1  # seconds: a lookup this quick is always waited for
_WRITE_PAUSE = 5.0  # seconds, after a write was refused
_CALL_BYTES = 8 << 20  # a store serves one call at a time, and others are waiting
_CALL_KEYS = 4096  # no further prompt joins a lookup of this many
_MOST_LOOKUPS = 1024
_MOST_KNOWN = 2**18  # keys of a group


@dataclass(eq=False)
class _Lookup:
    keys: list[bytes]
    answered: bool = False


class _Answer(NamedTuple):
    lookups: list[_Lookup]
    keys: list[bytes]
    stored: list[bool]  # for each group in turn, each of the keys


class SharedPool:
    """Shared by the cache groups. While the store does not answer in time, no request waits for it."""

    def __init__(self, url: str, copies: Copies) -> None:
        self.identities: list[bytes] = []  # of each group; the tier is empty until they are known
        self.known: list[OrderedDict[bytes, None]] = []  # the keys that were stored when we last heard
        self.answering, self._damaged = True, 0
        self._client, self._copies = open_client(url), copies
        self._finder, self._reader, self._writer = (ThreadPoolExecutor(1, "spillgate-store") for _ in range(3))
        self._queued: deque[_Lookup] = deque()  # for the finder's next call
        self._asked_at = math.inf  # when its call began, while one is out
        self._lookup_times = deque([0.0], maxlen=3)  # the quickest counts, so that one hiccup costs no hits
        self._clears_out = 0
        self._clear_owed = False  # from when a reset is asked for until the store has carried it out
        self._agreed: dict[str, bytes] = {}
        self._refused_at: float | None = None  # when a write last failed, unless one has worked since

    @property
    def writable(self) -> bool:
        paused = self._refused_at is not None and self._copies.clock() < self._refused_at + _WRITE_PAUSE
        return bool(self.identities) and self.answering and not paused

    def turn_on(self, identify: Callable[[], list[bytes]]) -> None:
        """`identify` may take long."""

        def record(identities: list[bytes] | None, _: float) -> None:
            self.identities, self.known = identities or [], [OrderedDict() for _ in identities or []]
            self.look_up([bytes(32)], worth=0)  # so that a wrong address is reported now

        self._call(self._finder, identify, record, self._fail)

    def look_up(self, keys: list[bytes], worth: float) -> Callable[[], bool]:
        """Returns what says when the wait for the answer is over, which could save `worth` seconds of computing.

        Keys that we have are asked too, to keep them.
        """
        if self._clear_owed and not self._clears_out:
            self.clear()
        is_crowded = len(self._queued) >= (_MOST_LOOKUPS if self.answering else 1)
        if not (keys and self.identities) or self._clear_owed or is_crowded:
            return lambda: True
        self._queued.append(lookup := _Lookup(keys))
        self._call(self._finder, self._find, self._record, self._fail)
        pays = worth and min(self._lookup_times) <= max(worth, _NEGLIGIBLE)
        deadline = self._copies.clock() + _LOOKUP_SECONDS

        def is_over() -> bool:
            now = self._copies.clock()
            if now > self._asked_at + _LOOKUP_SECONDS:  # a queue that is long is no fault of the store's
                self._give_up(f"no answer in {_LOOKUP_SECONDS:g} s")
            return lookup.answered or not (pays and self.answering) or now > deadline

        return is_over

    def read(self, group: int, keys: list[bytes], pages: list[memoryview], confirm: Confirm) -> None:
        def get() -> tuple[int, bool]:
            """How many arrived, and whether the next was damaged."""
            for call in _calls(pages):
                for at, value in enumerate(self._client.get(self._names(group, keys[call])), call.start):
                    page = memoryview(value or b"")[-len(pages[at]) :]
                    header = self._header(group, keys[at], page)
                    if not value or len(value) != len(header) + len(pages[at]) or not value.startswith(header):
                        return at, value is not None
                    pages[at][:] = page
            return len(pages), False

        def record(result: tuple[int, bool] | None, seconds: float) -> None:
            count, damaged = result or (0, False)
            self._damaged += damaged
            self._forget(group, keys[count : count + 1])  # so it is written again once it has been computed
            confirm(Copied(count, seconds))

        self._call(self._reader, get, record, self._fail)

    def write(self, group: int, keys: list[bytes], pages: list[memoryview], confirm: Confirm) -> None:
        def put() -> int:
            for call in _calls(pages):
                pairs = zip(keys[call], pages[call], strict=True)
                values = [self._header(group, key, page) + page for key, page in pairs]
                self._client.put(self._names(group, keys[call]), values)
            return len(pages)

        def refused(error: Exception) -> None:
            if self._refused_at is None and self.answering:
                logger.warning("The KV store takes no pages for now: %s", error)
            self._refused_at = self._copies.clock()

        def record(count: int | None, seconds: float) -> None:
            if count:
                self._refused_at = None
                self._note(group, [] if self._clear_owed else keys)
            confirm(Copied(count or 0, seconds))

        self._call(self._writer, put, record, refused)

    def clear(self) -> None:
        """While the store is down, or the identities are unknown, this stays owed, and the tier is a miss."""

        def delete() -> bool:
            for group in range(len(self.identities)):
                self._client.delete_all(self._prefix(group))
            return True

        def record(worked: bool | None, _: float) -> None:
            self._clears_out -= 1
            self._clear_owed = bool(self._clears_out) or not worked

        self._clear_owed = True
        if self.identities:
            self._clears_out += 1
            self.known = [OrderedDict() for _ in self.identities]
            self._call(self._writer, delete, record, self._fail)

    def agree(self, name: str, ours: bytes) -> bytes | None:
        """The value that the first replica to ask gave for `name`, or None if the store does not answer."""
        name = f"spillgate:{name}"
        try:
            self._agreed[name] = self._reader.submit(self._client.set_default, name, ours).result(_AGREE_SECONDS)
        except Exception:  # the first lookup reports it
            self._agreed[name] = ours
            return None
        return self._agreed[name]

    def add_to(self, stats: TierStats) -> None:
        stats.is_remote, stats.up, stats.checksum_failures = True, self.answering, self._damaged
        if self._clear_owed:
            stats.reset = "running" if self._clears_out or (self.answering and not self.identities) else "failed"

    def close(self) -> None:
        for thread in self._finder, self._reader, self._writer:
            thread.shutdown(wait=False, cancel_futures=True)
        if not self._copies:  # else a call may be stuck in it
            self._client.close()

    def _find(self) -> _Answer:
        """One round trip for the lookups that are waiting, or the queue would multiply a distant store's delay."""
        lookups, keys = [], dict[bytes, None]()
        with suppress(IndexError):  # an earlier call may have taken them all
            while len(keys) < _CALL_KEYS:
                lookups.append(self._queued.popleft())
                keys |= dict.fromkeys(lookups[-1].keys)
        names = [name for group in range(len(self.identities)) for name in self._names(group, list(keys))]
        self._asked_at = self._copies.clock()
        try:
            stored = self._client.find([*names, *self._agreed]) if names else []
            for name, there in zip(self._agreed, stored[len(names) :], strict=False):
                if not there:  # the store has evicted it or been restarted, and a new replica will ask
                    with suppress(Exception):  # it may take no writes
                        self._client.set_default(name, self._agreed[name])
            return _Answer(lookups, list(keys), stored)
        finally:
            self._asked_at = math.inf

    def _record(self, answer: _Answer | None, seconds: float) -> None:
        if not (answer and answer.lookups):
            return
        self._lookup_times.append(seconds)
        if seconds < _LOOKUP_SECONDS and not self.answering:
            logger.info("The KV store answers again.")
            self.answering = True
        for lookup in answer.lookups:
            lookup.answered = True
        for group in range(0 if self._clear_owed else len(self.known)):
            found = list(zip(answer.keys, answer.stored[group * len(answer.keys) :], strict=False))
            self._note(group, [key for key, there in found if there])
            self._forget(group, [key for key, there in found if not there])

    def _call(
        self,
        thread: ThreadPoolExecutor,
        job: Callable[[], T],
        then: Callable[[T | None, float], None],
        failed: Callable[[Exception], None],
    ) -> None:
        def attempt() -> tuple[T | Exception, float]:
            began = time.perf_counter()
            try:
                return job(), time.perf_counter() - began
            except Exception as error:  # whatever a store does, it is a miss
                return error, 0

        def conclude(outcome: tuple[T | Exception, float]) -> None:
            result, seconds = outcome
            if isinstance(result, Exception):
                failed(result)
            then(None if isinstance(result, Exception) else result, seconds)

        self._copies.when_done(thread.submit(attempt), conclude, matters=lambda: self.answering)

    def _fail(self, error: Exception) -> None:
        self._queued.clear()
        self._give_up(str(error))

    def _give_up(self, cause: str) -> None:
        if self.answering:
            logger.warning("The KV store is a miss until it answers again: %s", cause)
        self.answering = False

    def _note(self, group: int, keys: list[bytes]) -> None:
        known = self.known[group]
        for key in keys:
            known[key] = None
            known.move_to_end(key)
        while len(known) > _MOST_KNOWN:
            known.popitem(last=False)

    def _forget(self, group: int, keys: list[bytes]) -> None:
        for key in keys:
            self.known[group].pop(key, None)

    def _prefix(self, group: int) -> str:
        return f"spillgate:kv:v{VERSION}:{self.identities[group].hex()}:"

    def _names(self, group: int, keys: list[bytes]) -> list[str]:
        prefix = self._prefix(group)
        return [prefix + key.hex() for key in keys]

    def _header(self, group: int, key: bytes, page: memoryview) -> bytes:
        return page_header(page_name(self.identities[group], key), page)


def _calls(pages: list[memoryview]) -> Iterator[slice]:
    count = max(1, _CALL_BYTES // len(pages[0]))
    return (slice(start, start + count) for start in range(0, len(pages), count))


class SharedStore(Store):
    """One cache group's view of the pool."""

    name = "store"

    def __init__(self, pool: SharedPool, group: int, on_host: HostPages) -> None:
        self.page_bytes = on_host.page_bytes
        self._pool, self._group, self._on_host = pool, group, on_host

    @property
    def writable(self) -> bool:
        return self._pool.writable

    def __contains__(self, key: bytes) -> bool:
        return self._pool.answering and bool(self._pool.known) and key in self._pool.known[self._group]

    def write(self, keys: list[bytes], pages: list[int], confirm: Confirm) -> None:
        self._pool.write(self._group, keys, self._on_host.views(pages), confirm)

    def read(self, keys: list[bytes], pages: list[int], confirm: Confirm) -> None:
        self._pool.read(self._group, keys, self._on_host.views(pages), confirm)

    def clear(self) -> None:
        if self._group == 0:  # one call covers them all
            self._pool.clear()

    def add_to(self, stats: TierStats) -> None:
        self._pool.add_to(stats)
