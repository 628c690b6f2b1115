"""When the engine sleeps: when it is told to or has been idle, and only until the next request."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from spillgate.engine.errors import WakeError
from spillgate.server.ipc.pool import AnyClient

_RETRY_SECONDS = 2, 60  # at first, and at most


class StillInUse(Exception):
    pass


class Sleep:
    def __init__(self, engine: AnyClient) -> None:
        self._engine = engine
        self.wake_error: str | None = None  # of the last attempt
        self._open = self._arrivals = 0
        self._last_used = time.monotonic()
        self._turn = asyncio.Lock()  # held while the engine falls asleep or wakes
        self._changed = asyncio.Event()

    @property
    def has_begun(self) -> bool:
        return self._engine.stats.is_sleeping or self._turn.locked()

    @contextlib.asynccontextmanager
    async def kept_awake(self, *, is_probe: bool = False) -> AsyncIterator[None]:
        """Raises WakeError. A probe is no use of the server, or one that is watched would never be idle."""
        self._open += 1
        self._arrivals += not is_probe
        self._changed.set()
        try:
            if self.has_begun:
                async with self._turn:
                    if self._engine.stats.is_sleeping:
                        await self._wake_up()
            yield
        finally:
            self._open -= 1
            self._last_used = self._last_used if is_probe else time.monotonic()
            self._changed.set()

    async def begin(self) -> None:
        """Let the open requests end first. Raises StillInUse if another comes, as that would wake it at once."""
        arrivals = self._arrivals
        while self._open and arrivals == self._arrivals:
            self._changed.clear()
            await self._changed.wait()
        async with self._turn:
            if self._open or arrivals != self._arrivals:
                raise StillInUse("The server stays awake: a new request came while it waited for the open ones.")
            await self._engine.sleep()

    async def when_idle(self, seconds: float) -> None:
        """For ever."""
        while True:
            left = self._last_used + seconds - time.monotonic()
            if self._open or self.has_begun:
                self._changed.clear()
                await self._changed.wait()
            elif left > 0:
                await asyncio.sleep(left)
            else:
                with contextlib.suppress(StillInUse):
                    await self.begin()

    async def retry_waking(self) -> None:
        """For ever. After a failure the probes keep requests away, so none would come to try again."""
        seconds, longest = _RETRY_SECONDS
        while True:
            await asyncio.sleep(seconds)
            if self.wake_error:
                with contextlib.suppress(WakeError):
                    async with self.kept_awake(is_probe=True):
                        self._last_used = time.monotonic()
            seconds = min(2 * seconds, longest) if self.wake_error else _RETRY_SECONDS[0]

    async def _wake_up(self) -> None:
        try:
            await self._engine.wake_up()
            self.wake_error = None
        except WakeError as error:
            self.wake_error = str(error)
            raise
