"""The disk tier: which pages are in the folder, within its size, and the threads that read and write them."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Literal, TypeVar

from spillgate.engine.api import TierStats
from spillgate.engine.kv.store import Confirm, Copied, Copies, HostPages, Store
from spillgate.engine.offload.direct_io import DirectReader
from spillgate.engine.offload.format import DamagedPageError, PageFiles, page_name, size_on_disk

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PARALLEL_READS = 4
HUNG_SECONDS = 20


class Disk:
    """Shared by the cache groups. Pages of other models share the folder's budget, and never its names."""

    def __init__(self, files: PageFiles, capacity: int, copies: Copies, identify: Callable[[], list[bytes]]) -> None:
        """`identify` gives each group's identity. It may take long, so the tier is empty until it has run."""
        self.identities: list[bytes] = []  # empty while the tier is not yet on, or off
        self._files, self._capacity, self._copies = files, capacity, copies
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # confirmed pages, least recently used first
        self._used = self._reserved = self._evictions = self._damaged = self._clears = 0
        self._touched: list[tuple[bytes, int]] = []
        self._off = False
        self._reset: Literal["done", "running", "failed"] = "done"
        self._hung: set[threading.Timer] = set()
        # All changes go through one thread, so a delete never overtakes the write before it.
        self._writer = ThreadPoolExecutor(1, "spillgate-disk-write")
        self._reader = ThreadPoolExecutor(1, "spillgate-disk-read")
        self._direct = DirectReader()  # the reading thread's
        self._read_workers = ThreadPoolExecutor(_PARALLEL_READS, "spillgate-disk-read")
        self._change(lambda: (identify(), self._watched(files.scan)), self._turn_on, is_watched=False)

    def __contains__(self, name: bytes) -> bool:
        return name in self._sizes

    def touch(self, name: bytes) -> None:
        self._sizes.move_to_end(name)
        self._touched.append((name, time.time_ns()))  # saved with the next write, for the next start's order
        if len(self._touched) >= 4096:
            self._save_order()

    def write(self, names: list[bytes], pages: Sequence[memoryview], confirm: Confirm) -> None:
        size = size_on_disk(len(pages[0]))
        names = names[: (self._capacity - self._reserved) // size]
        self._reserved += size * len(names)
        self._evict()
        self._save_order()
        clears, now = self._clears, time.time_ns()

        def write_all() -> float:
            began = time.perf_counter()
            for order, (name, page) in enumerate(zip(names, pages, strict=False)):
                self._files.write(name, page, now + order)
            return time.perf_counter() - began

        def record(seconds: float | None) -> None:
            self._reserved -= size * len(names)
            kept = names if self.identities and clears == self._clears else []
            for name in kept:
                self._add(name, size)
            confirm(Copied(len(kept), seconds or 0))

        self._change(write_all, record)

    def read(self, names: list[bytes], pages: Sequence[memoryview], confirm: Confirm) -> None:
        def read_one(name: bytes, page: memoryview) -> Exception | None:
            try:
                self._files.read(name, page)
            except (DamagedPageError, OSError) as error:
                return error
            return None

        def read_all() -> tuple[list[Exception | None], float]:
            began = time.perf_counter()
            filled = self._files.read_uncached(self._direct, names, pages)
            # Only a plain read can condemn a page, as a file system may just decline the other kind.
            rest = {
                at: self._read_workers.submit(read_one, names[at], pages[at])
                for at in range(len(names))
                if at not in filled
            }
            errors = [rest[at].result() if at in rest else None for at in range(len(names))]
            return errors, time.perf_counter() - began

        def record(result: tuple[list[Exception | None], float]) -> None:
            errors, seconds = result
            self._damaged += sum(isinstance(error, DamagedPageError) for error in errors)
            self._remove([name for name, error in zip(names, errors, strict=True) if error and name in self])
            confirm(Copied(next((at for at, error in enumerate(errors) if error), len(names)), seconds))

        self._copies.when_done(self._reader.submit(self._watched, read_all), record)

    def clear(self) -> None:
        self._clears += 1
        self._sizes.clear()
        self._used = 0
        self._reset, ours = "running", self._clears

        def delete() -> bool:
            self._files.delete(name for name, _ in self._files.scan())
            return True

        def record(worked: bool | None) -> None:
            if ours == self._clears:
                self._reset = "done" if worked else "failed"

        self._change(delete, record)

    def add_to(self, stats: TierStats) -> None:
        stats.capacity_bytes, stats.used_bytes = 0 if self._off else self._capacity, self._used
        stats.up, stats.reset = not (self._off or self._hung), self._reset
        stats.evictions, stats.checksum_failures = self._evictions, self._damaged

    def close(self) -> None:
        self._save_order()
        unlocked = self._writer.submit(self._files.close)
        self._reader.submit(self._direct.close)
        for threads in self._writer, self._reader, self._read_workers:
            threads.shutdown(wait=False)
        wait([unlocked], timeout=2)  # a slow disk must not hold up the caller

    def _turn_on(self, found: tuple[list[bytes], list[tuple[bytes, int]]] | None) -> None:
        if found:
            self.identities, pages = found
            for name, size in [] if self._clears else pages:
                self._add(name, size)
            self._evict()

    def _add(self, name: bytes, size: int) -> None:
        self._used += size - self._sizes.get(name, 0)
        self._sizes[name] = size

    def _evict(self) -> None:
        excess, victims = self._used + self._reserved - self._capacity, []
        for name, size in self._sizes.items():
            if excess <= 0:
                break
            victims.append(name)
            excess -= size
        self._evictions += len(victims)
        self._remove(victims)

    def _remove(self, names: list[bytes]) -> None:
        if names:
            self._used -= sum(map(self._sizes.pop, names))
            self._change(lambda: self._files.delete(names))

    def _save_order(self) -> None:
        touched, self._touched = self._touched, []
        if touched:
            self._change(lambda: self._files.touch(touched))

    def _change(
        self, job: Callable[[], T], then: Callable[[T | None], None] = lambda _: None, *, is_watched: bool = True
    ) -> None:
        """Run `job` on the writing thread. If it fails, the tier is turned off and `then` gets None."""

        def attempt() -> T | OSError:
            try:
                return self._watched(job) if is_watched else job()
            except OSError as error:
                return error

        def conclude(result: T | OSError) -> None:
            if isinstance(result, OSError):
                self._turn_off(result)
            then(None if isinstance(result, OSError) else result)

        self._copies.when_done(self._writer.submit(attempt), conclude)

    def _watched(self, job: Callable[[], T]) -> T:
        """A mount that hangs raises nothing, so another thread must say so."""

        def report() -> None:
            if not self._hung:
                logger.warning("The disk tier in %s has not answered for %d s.", self._files.folder, HUNG_SECONDS)
            self._hung.add(timer)

        timer = threading.Timer(HUNG_SECONDS, report)
        timer.daemon = True
        timer.start()
        try:
            return job()
        finally:
            timer.cancel()
            timer.join()
            if self._hung == {timer}:
                logger.info("The disk tier answers again.")
            self._hung.discard(timer)

    def _turn_off(self, error: OSError) -> None:
        if not self._off:
            logger.warning("The disk tier in %s is off until the next start: %s", self._files.folder, error)
        self._off, self.identities, self._used = True, [], 0
        self._sizes.clear()


class DiskStore(Store):
    """One cache group's view of the disk. Its pages pass through the host pool."""

    name = "disk"

    def __init__(self, disk: Disk, group: int, on_host: HostPages) -> None:
        self.page_bytes = on_host.page_bytes
        self._disk, self._group, self._on_host = disk, group, on_host

    @property
    def writable(self) -> bool:
        return bool(self._disk.identities)

    def __contains__(self, key: bytes) -> bool:
        return self.writable and self._name(key) in self._disk

    def touch(self, key: bytes) -> None:
        self._disk.touch(self._name(key))

    def write(self, keys: list[bytes], pages: list[int], confirm: Confirm) -> None:
        self._disk.write(list(map(self._name, keys)), self._on_host.views(pages), confirm)

    def read(self, keys: list[bytes], pages: list[int], confirm: Confirm) -> None:
        self._disk.read(list(map(self._name, keys)), self._on_host.views(pages), confirm)

    def clear(self) -> None:
        self._disk.clear()

    def add_to(self, stats: TierStats) -> None:
        self._disk.add_to(stats)

    def _name(self, key: bytes) -> bytes:
        return page_name(self._disk.identities[self._group], key)
