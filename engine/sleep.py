"""An idle engine gives the device's memory back. Its warm pages wait in the tiers below, to be hit like any others."""

import logging
import time

from spillgate.engine.devices.base import Sleepable, is_out_of_memory
from spillgate.engine.errors import StartupError, WakeError
from spillgate.engine.kv.manager import KVCacheManager

logger = logging.getLogger(__name__)


class Sleep:
    def __init__(self, cache: KVCacheManager | None, sleepables: list[Sleepable]) -> None:
        self.is_sleeping = False
        self._cache, self._sleepables = cache, sleepables

    def begin(self) -> None:
        """The engine must have paused."""
        if not self.is_sleeping:
            if self._cache:
                self._cache.forget_device()
            self._leave()
            self.is_sleeping = True
            logger.info("Asleep: the weights, the arena and the KV pool have been given back.")

    def end(self) -> None:
        if not self.is_sleeping:
            return
        began = time.perf_counter()
        try:
            for sleepable in self._sleepables:
                sleepable.restore()
        except (StartupError, OSError, RuntimeError, MemoryError) as error:
            self._leave()  # half awake, it would keep memory that it cannot use
            cause = "the device has no room for its weights and KV pool" if is_out_of_memory(error) else error
            logger.warning("The engine cannot wake: %s", cause)
            raise WakeError(f"The engine is asleep and cannot wake: {cause}") from error
        self.is_sleeping = False
        logger.info("Awake after %.2f s.", time.perf_counter() - began)

    def _leave(self) -> None:
        for sleepable in self._sleepables:
            sleepable.release()
