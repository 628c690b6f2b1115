"""The tier that replicas share. Others change it, so it is asked about each prompt before that is scheduled."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from spillgate.engine.api import TierStats
from spillgate.engine.kv.copies import Copies
from spillgate.engine.kv.identity import page_name
from spillgate.engine.kv.page_files import page_header
from spillgate.engine.kv.store import Confirm, Copied, HostPages, Store
from spillgate.engine.remote.clients import open_client

logger = logging.getLogger(__name__)

T = TypeVar("T")

VERSION = 1  # of names and values, which docs/scaling.md describes
_LOOKUP_SECONDS = 1.0
_WRITE_PAUSE = 5.0  # seconds, after a write was refused
_CALL_BYTES = 8 << 20  # a store serves one call at a time, and others are waiting
_MOST_LOOKUPS = 1024
_MOST_KNOWN = 2**18  # keys of a group


class SharedPool:
    """Shared by the cache groups. While the store does not answer in time, no request waits for it."""

    def __init__(self, url: str, copies: Copies) -> None:
        self.identities: list[bytes] = []  # of each group; the tier is empty until they are known
        self.known: list[OrderedDict[bytes, None]] = []  # the keys that were stored when we last heard
        self.answering, self.damaged = True, 0
        self._client, self._copies = open_client(url, _CALL_BYTES), copies
        self._finder, self._reader, self._writer = (ThreadPoolExecutor(1, "spillgate-store") for _ in range(3))
        self._lookups = self._clearing = self._outages = 0
        self._refused_at: float | None = None  # when a write last failed, unless one has worked since

    @property
    def writable(self) -> bool:
        paused = self._refused_at is not None and self._copies.clock() < self._refused_at + _WRITE_PAUSE
        return bool(self.identities) and self.answering and not paused

    def turn_on(self, identify: Callable[[], list[bytes]]) -> None:
        """`identify` may take long."""

        def record(identities: list[bytes] | None, _: float) -> None:
            self.identities, self.known = identities or [], [OrderedDict() for _ in identities or []]
            self.look_up([bytes(32)])  # so that a wrong address is reported now

        self._call(self._finder, identify, record, self._fail)

    def look_up(self, keys: list[bytes]) -> Callable[[], bool]:
        """Returns what says when the wait for the answer is over. Keys that we have are asked too, to keep them."""
        if not (keys and self.identities) or self._clearing or self._lookups >= _MOST_LOOKUPS:
            return lambda: True
        deadline, outages, answered = self._copies.clock() + _LOOKUP_SECONDS, self._outages, False

        def find() -> list[list[bool]]:
            if outages != self._outages:  # it queued behind a call that failed
                return []
            return [self._client.find(self._names(group, keys)) for group in range(len(self.identities))]

        def record(found: list[list[bool]] | None, seconds: float) -> None:
            nonlocal answered
            self._lookups, answered = self._lookups - 1, True
            if found and seconds < _LOOKUP_SECONDS and not self.answering:
                logger.info("The KV store answers again.")
                self.answering = True
            for group, stored in enumerate([] if self._clearing else found or []):
                self._note(group, [key for key, there in zip(keys, stored, strict=True) if there])
                self._forget(group, [key for key, there in zip(keys, stored, strict=True) if not there])

        def is_over() -> bool:
            if not answered and self._copies.clock() > deadline:
                self._give_up(f"no answer in {_LOOKUP_SECONDS:g} s")
            return answered or not self.answering

        self._lookups += 1
        self._call(self._finder, find, record, self._fail)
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
            self.damaged += damaged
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
                self._note(group, [] if self._clearing else keys)
            confirm(Copied(count or 0, seconds))

        self._call(self._writer, put, record, refused)

    def clear(self, group: int) -> None:
        def record(*_: object) -> None:
            self._clearing -= 1

        if self.identities:
            self._clearing += 1
            self.known[group].clear()
            self._call(self._writer, lambda: self._client.delete_all(self._prefix(group)), record, self._fail)

    def close(self) -> None:
        for thread in self._finder, self._reader, self._writer:
            thread.shutdown(wait=False, cancel_futures=True)
        if not self._copies:  # else a call may be stuck in it
            self._client.close()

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

        self._copies.when_done(thread.submit(attempt), conclude)

    def _fail(self, error: Exception) -> None:
        self._outages += 1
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
        self._pool.clear(self._group)

    def add_to(self, stats: TierStats) -> None:
        stats.is_remote, stats.up, stats.checksum_failures = True, self._pool.answering, self._pool.damaged
