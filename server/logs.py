"""One log format for both processes."""

import logging
import re
import time

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class Formatter(logging.Formatter):
    """Only a record's first line starts at the margin, so text that an exception quotes cannot pose as a record."""

    def format(self, record: logging.LogRecord) -> str:
        return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], super().format(record)).replace("\n", "\n  ")


class Throttle:
    """For warnings that clients can cause at will."""

    LINES, SECONDS = 10, 10

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._until, self._lines = 0.0, 0

    def warn(self, line: str) -> None:
        if (now := time.monotonic()) > self._until:
            line += f" (and {self._lines - self.LINES:,} more before it)" if self._lines > self.LINES else ""
            self._until, self._lines = now + self.SECONDS, 0
        self._lines += 1
        if self._lines <= self.LINES:
            self._logger.warning("%s", line)


def configure() -> None:
    """Our own messages from INFO up, and the libraries' from WARNING up, on stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    for name, level in ("spillgate", logging.INFO), ("uvicorn", logging.WARNING):
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.addHandler(handler)
        logger.propagate = False


def set_level(level: str) -> None:
    logging.getLogger("spillgate").setLevel(level.upper())
    logging.getLogger("uvicorn").setLevel(max(logging.WARNING, logging.getLogger("spillgate").level))
