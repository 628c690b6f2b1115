"""Brings adapters from their files into pages, on threads beside the steps."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

from torch import Tensor

from spillgate.engine.checkpoints import peft
from spillgate.engine.devices.base import Device
from spillgate.engine.errors import AdapterError, StartupError
from spillgate.engine.models.adapters import AdapterFitter

logger = logging.getLogger(__name__)

Identity = tuple[bytes, list[bytes]]  # an adapter's digest, and the keys of its pages

_KEPT_BYTES = 256 << 20


class AdapterLoader:
    """A result that is text says why the adapter cannot be used."""

    def __init__(self, device: Device, fitter: AdapterFitter, pool: Tensor) -> None:
        """`pool` is [pages, bytes]."""
        self._device, self._fitter, self._pool, self._is_closing = device, fitter, pool, False
        # Two, so that the next adapter to run never queues behind a crowd of new ones.
        self._reader, self._filler = (ThreadPoolExecutor(1, "spillgate-adapter") for _ in range(2))
        self._just_read: deque[peft.Files] = deque(maxlen=2)  # which a fill is likely to ask for

    def identify(self, path: str) -> Future[Identity | str]:
        digest = b""

        def read() -> int:
            nonlocal digest
            files = peft.read(Path(path))
            pages = self._fitter.plan(files.description).pages
            self._fitter.check_tables(files)
            digest = files.digest
            if files.data.nbytes <= _KEPT_BYTES:
                self._just_read.append(files)
            return pages

        def identify() -> Identity | str:
            if isinstance(pages := self._attempt(self._reader, read), str):
                return pages
            return digest, [sha256(self._fitter.stamp + digest + place.to_bytes(4)).digest() for place in range(pages)]

        return self._reader.submit(identify)

    def fill(self, path: str, digest: bytes, pages: dict[int, int]) -> Future[int | str]:
        """Write these pages, by their places in the adapter."""

        def fill() -> int:
            if (files := self._take_just_read(digest) or peft.read(Path(path))).digest != digest:
                raise AdapterError("its files are damaged, or have changed since they were first read; load it again")
            packed = self._fitter.pack(files)
            ours = [place for place in pages if place < len(packed)]  # another rank's share may be larger
            self._device.copy_aside([(self._pool[pages[at], : packed.shape[1]], packed[at]) for at in ours])
            return len(ours)

        return self._filler.submit(self._attempt, self._filler, fill)

    def close(self) -> None:
        self._is_closing = True
        self._reader.shutdown()
        self._filler.shutdown()

    def _attempt(self, thread: Executor, job: Callable[[], int]) -> int | str:
        """Whatever is wrong with one adapter must not end the engine."""
        try:
            return "the engine is closing" if self._is_closing else job()
        except StartupError as error:
            return str(error)
        except Exception as error:
            logger.exception("Reading an adapter failed.")
            return f"reading it failed with {type(error).__name__}"

    def _take_just_read(self, digest: bytes) -> peft.Files | None:
        while self._just_read:  # only this thread takes any
            if (files := self._just_read.popleft()).digest == digest:
                return files
        return None
