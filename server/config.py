"""The server's settings: the engine's, plus those of text and HTTP."""

import os
from dataclasses import dataclass
from typing import Any

from spillgate.engine.config import EngineConfig, setting
from spillgate.engine.errors import StartupError

# vLLM flags that existing manifests carry and that change nothing here, with the reason given in the warning.
IGNORED_FLAGS = {
    "disable_log_requests": "requests are never logged",
    "enable_chunked_prefill": "prefill is always chunked",
    "swap_space": "preempted requests are not swapped",
}


@dataclass(frozen=True, kw_only=True)
class ServerConfig(EngineConfig):
    """Serve a model over the OpenAI API."""

    host: str = setting("127.0.0.1", "the address to listen on; 0.0.0.0 is every interface")
    port: int = setting(8000, "the port to listen on; 0 picks a free one")
    served_model_name: tuple[str, ...] = setting((), "the names that clients may ask for (default: the model's)")
    api_key: tuple[str, ...] = setting((), "require one of these bearer tokens (default: $VLLM_API_KEY, if set)")

    tokenizer: str | None = setting(None, "a Hugging Face id or a folder to take the tokenizer from")
    chat_template: str | None = setting(None, "a Jinja file, or its text, to use instead of the tokenizer's")
    default_chat_template_kwargs: dict[str, Any] | None = setting(
        None, "JSON variables for the chat template; a request's chat_template_kwargs win"
    )
    enable_prompt_tokens_details: bool = setting(True, "has no effect: usage always reports cached_tokens")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("port", 0 <= self.port <= 65535, "between 0 and 65535")
        if not all(self.api_key):  # most likely an unset shell variable, which must not leave the server open
            raise StartupError("--api-key must not be empty")

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)

    @property
    def accepted_keys(self) -> tuple[str, ...]:
        from_environment = os.environ.get("VLLM_API_KEY")
        return self.api_key or ((from_environment,) if from_environment else ())
