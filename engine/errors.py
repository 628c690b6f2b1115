"""The errors that are the user's to fix. Each message is one line that names the cause."""

import difflib
from collections.abc import Iterable


class StartupError(Exception):
    """The model, the machine or the configuration rules out serving."""


class AdapterError(StartupError):
    """An adapter cannot be used. After start-up, that fails only the requests that need it."""


class WakeError(Exception):
    """A sleeping engine could not take its memory back. It sleeps on, and may be woken again."""


class RankLostError(RuntimeError):
    """One of the engine's ranks has ended, so the others cannot go on."""


class RequestError(ValueError):
    """One request is invalid; `param` names the field at fault."""

    def __init__(self, param: str, message: str) -> None:
        super().__init__(message)
        self.param = param


def suggestion(typo: str, known: Iterable[str]) -> str:
    """A clause that names the nearest of `known`, if any is near."""
    nearest = difflib.get_close_matches(typo, list(known), n=1, cutoff=0.7)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def format_bytes(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.2f} MiB"
