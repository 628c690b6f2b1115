"""Brings a run of one group's pages back to the device: straight from the host, or from further down through it."""

from collections.abc import Callable
from itertools import takewhile

from spillgate.engine.kv.store import Link

# The device pages to fill; or a function that keeps keys' pages on the host, and is told how many came before them.
Destination = list[int] | Callable[[int, list[bytes]], None]


class Restore:
    """`sources` grows by a tier's name for each page that arrives. It stops at the first that is missing or late."""

    def __init__(self, host: Link, keys: list[bytes], pages: Destination, overdue: Callable[[], bool]) -> None:
        self.sources: list[str] = []
        self.ended = False
        self._host, self._keys, self._pages, self._overdue = host, keys, pages, overdue
        self._staged: dict[bytes, str] = {}  # keys that this restore brought to the host, and from where
        self._below = list(host.below)  # those that have not let it down
        self._waiting_on: Link | None = None

    def advance(self) -> None:
        host = self._host
        if self.ended or self._waiting_on is host:  # a copy into the device's pages cannot be walked away from
            return
        rest = self._keys[len(self.sources) :]
        if not self._waiting_on and (run := list(takewhile(host.store.__contains__, rest))):
            self._load(run)
        elif rest and self._overdue():
            self.ended = True
            if late := self._waiting_on or self._source(rest[0]):
                late.stats.late_reads += 1
        elif not self._waiting_on:
            if rest and (link := self._source(rest[0])):
                self._stage(link, list(takewhile(lambda key: key in link.store and key not in host.store, rest)))
            else:
                self.ended = True

    def _source(self, key: bytes) -> Link | None:
        return next((link for link in self._below if key in link.store), None)

    def _load(self, keys: list[bytes]) -> None:
        host = self._host

        def done(count: int) -> None:
            self.sources += [self._staged.get(key, host.store.name) for key in keys[:count]]
            self._waiting_on = None
            self.ended |= count < len(keys)
            self.advance()

        if callable(self._pages):
            self._pages(len(self.sources), keys)
            done(len(keys))
        else:
            self._waiting_on = host
            host.read(keys, self._pages[len(self.sources) :][: len(keys)], done)

    def _stage(self, link: Link, keys: list[bytes]) -> None:
        pool = link.above
        # With no room at all, the next poll tries again.
        pages = [pool.allocate() for _ in keys[: min(pool.available, link.most_staged - link.pages_reading)]]

        def done(count: int) -> None:
            for key, page in zip(keys[:count], pages, strict=False):
                pool.publish(page, key)
            self._staged.update(dict.fromkeys(keys[:count], link.store.name))
            for page in reversed(pages):
                pool.release(page)
            if count < len(pages):
                self._below.remove(link)
            self._waiting_on = None
            self.advance()  # at once, before anything can evict what has just come

        if pages:
            self._waiting_on = link
            link.read(keys[: len(pages)], pages, done)
