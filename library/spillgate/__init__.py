"""Run a model inside a Python program, by vLLM's names. `spillgate.engine` is the level below, with no text."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spillgate.arguments import EngineArgs
    from spillgate.engine.errors import RequestError, StartupError
    from spillgate.inputs import LoRARequest, TextPrompt, TokensPrompt
    from spillgate.llm import LLM
    from spillgate.outputs import CompletionOutput, RequestOutput
    from spillgate.sampling_params import PoolingParams, SamplingParams
    from spillgate.server.serving.generation import GenerationFailed

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineArgs",
    "GenerationFailed",
    "LoRARequest",
    "PoolingParams",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StartupError",
    "TextPrompt",
    "TokensPrompt",
]

_HOMES = {
    "LLM": "llm",
    "EngineArgs": "arguments",
    "GenerationFailed": "server.serving.generation",
    **dict.fromkeys(["RequestError", "StartupError"], "engine.errors"),
    **dict.fromkeys(["PoolingParams", "SamplingParams"], "sampling_params"),
    **dict.fromkeys(["LoRARequest", "TextPrompt", "TokensPrompt"], "inputs"),
    **dict.fromkeys(["CompletionOutput", "RequestOutput"], "outputs"),
}


def __getattr__(name: str) -> Any:
    # Every part of the package imports this file first, and the engine must do without the server's packages.
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
