"""One log format for both processes."""

import logging
import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class Formatter(logging.Formatter):
    """Only a record's first line starts at the margin, so text that an exception quotes cannot pose as a record."""

    def format(self, record: logging.LogRecord) -> str:
        return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], super().format(record)).replace("\n", "\n  ")


def configure() -> None:
    """Our own messages from INFO up, and the libraries' from WARNING up, on stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    for name, level in ("spillgate", logging.INFO), ("uvicorn", logging.WARNING):
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.addHandler(handler)
        logger.propagate = False
