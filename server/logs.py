"""One log format for both processes."""

import logging


def configure() -> None:
    """Our own messages from INFO up, and the libraries' from WARNING up, on stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    for name, level in ("spillgate", logging.INFO), ("uvicorn", logging.WARNING):
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.addHandler(handler)
        logger.propagate = False
