"""Brings adapters from their files into pages, on threads beside the steps."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from spillgate.engine.api import Adapter
from spillgate.engine.checkpoints import peft
from spillgate.engine.devices.base import Device
from spillgate.engine.errors import AdapterError, StartupError
from spillgate.engine.models.adapters import AdapterFitter

logger = logging.getLogger(__name__)

T = TypeVar("T")

_KEPT_BYTES = 256 << 20


class AdapterLoader:
    def __init__(self, device: Device, fitter: AdapterFitter, pool: Tensor) -> None:
        """`pool` is [pages, bytes]."""
        self._device, self._fitter, self._pool = device, fitter, pool
        # One for each job, so that the next adapter to run never queues behind a crowd of new ones.
        self._threads = [ThreadPoolExecutor(1, "spillgate-adapter") for _ in range(2)]
        self._just_read: deque[tuple[bytes, peft.Files]] = deque(maxlen=2)  # which a fill is likely to ask for

    def identify(self, adapter: Adapter) -> Future[tuple[bytes, bytes, int] | str]:
        """Its digest, the name of its pages and their count; or why it is refused."""

        def identify() -> tuple[bytes, bytes, int]:
            files = peft.read(Path(adapter.path))
            pages = self._fitter.plan(files.description).pages
            self._fitter.check_tables(files)
            digest = files.digest()
            if files.data.nbytes <= _KEPT_BYTES:
                self._just_read.append((digest, files))
            return digest, sha256(self._fitter.stamp + digest).digest(), pages

        return self._threads[0].submit(_or_cause, identify)

    def fill(self, path: str, digest: bytes, pages: dict[int, int]) -> Future[str | None]:
        """Write these pages, by their places in the adapter. The result is why that failed."""
        return self._threads[1].submit(lambda: self._outcome(_or_cause(lambda: self._fill(path, digest, pages))))

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown(cancel_futures=thread is self._threads[0])

    def _outcome(self, fault: str | None) -> str | None:
        return fault

    def _fill(self, path: str, digest: bytes, pages: dict[int, int]) -> None:
        if not (files := self._take_just_read(digest)):
            files = peft.read(Path(path))
            if files.digest() != digest:
                raise AdapterError("its files are damaged, or have changed since they were first read; load it again")
        packed = self._fitter.pack(files)
        self._device.copy_aside([(self._pool[page, : packed.shape[1]], packed[place]) for place, page in pages.items()])

    def _take_just_read(self, digest: bytes) -> peft.Files | None:
        while self._just_read:  # only this thread takes any
            theirs, files = self._just_read.popleft()
            if theirs == digest:
                return files
        return None


def _or_cause(job: Callable[[], T]) -> T | str:
    """Whatever is wrong with one adapter must not end the engine."""
    try:
        return job()
    except StartupError as error:
        return str(error)
    except Exception as error:
        logger.exception("Reading an adapter failed.")
        return f"reading it failed with {type(error).__name__}"
