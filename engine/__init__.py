"""Token ids in, token ids out. The names listed here are the public Python interface."""

from typing import TYPE_CHECKING, Any

from spillgate.engine.api import Output, Request, SamplingParams
from spillgate.engine.config import EngineConfig
from spillgate.engine.errors import RequestError, StartupError, WakeError

if TYPE_CHECKING:
    from spillgate.engine.engine import Engine

__all__ = ["Engine", "EngineConfig", "Output", "Request", "RequestError", "SamplingParams", "StartupError", "WakeError"]


def __getattr__(name: str) -> Any:
    # Engine pulls in torch, which the HTTP frontend must not pay for.
    if name == "Engine":
        from spillgate.engine.engine import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
