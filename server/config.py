"""The server's settings: the engine's, plus those of text and HTTP."""

import ipaddress
import math
import os
from dataclasses import dataclass
from typing import Any, Literal

from spillgate.engine.config import EngineConfig, setting
from spillgate.engine.errors import StartupError, suggestion
from spillgate.engine.startup.speculative_config import parse_speculative_config
from spillgate.kernels.limits import MAX_LOGPROBS

# vLLM's names. The text tools say which of them mean more than `auto` does.
_TOOL_PARSERS = """
    apertus beam cohere_command3 cohere_command4 deepseek_v3 deepseek_v31 deepseek_v32 deepseek_v4 deepseek_v41 dots
    ergo ernie45 functiongemma gemma4 gigachat3 glm45 glm47 granite granite-20b-fc granite4 granite_toolcall_parser
    hermes hf hunyuan_a13b hy_v3 hy_v4 inkling internlm jamba k2_horizon kimi_k2 kimi_k3 lfm2 ling3 llama3_json
    llama4_json llama4_pythonic longcat mimo minicpm5 minimax minimax_m2 minimax_m3 mistral muse muse_glimmer musespark
    olmo3 openai phi4_mini_json plamo3 poolside_v1 pythonic qwen3_coder qwen3_json qwen3_xml qwen4 ripple seed_oss step3
    step3p5 step5 xlam zaya zaya_xml
"""
_REASONING_PARSERS = """
    beam cohere_command3 cohere_command4 deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 ergo ernie45 gemma4 glm45
    glm47 glm4_moe granite granite_thinking_parser hf holo2 hunyuan_a13b hy_v3 hy_v4 inkling k2_horizon kimi_k2 kimi_k3
    ling3 mimo minicpmv minimax_m2 minimax_m2_append_think minimax_m3 mistral muse muse_glimmer musespark nano_v3
    nemotron_v3 olmo3 openai_gptoss plamo3 poolside_v1 qwen3 qwen4 ripple seed_oss step3 step3p5 step5 super_v3 zaya
"""


@dataclass(frozen=True, kw_only=True)
class ServerConfig(EngineConfig):
    """Serve a model over the OpenAI API. A `vllm serve` line works as it is, or each of its faults is named.

      spillgate serve Qwen/Qwen3-4B --max-model-len 32K --port 8000

    A flag may be cut short, and a JSON flag's keys given one by one, as in --speculative-config.method ngram.
    """

    host: str = setting("127.0.0.1", "the address to listen on; 0.0.0.0 is every interface", section="HTTP")
    port: int = setting(8000, "the port to listen on; 0 picks a free one")
    uds: str | None = setting(None, "a Unix socket to listen on, instead of --host and --port")
    root_path: str | None = setting(None, "the prefix under which a proxy serves the API, such as /llm")
    served_model_name: tuple[str, ...] = setting((), "the names that clients may ask for (default: the model's)")
    api_key: tuple[str, ...] = setting(
        (), "require one of these bearer tokens; each has its own cache (default: $VLLM_API_KEY, if set)", secret=True
    )
    admin_key: str | None = setting(
        None, "the only token that may sleep the server or empty its cache (default: $SPILLGATE_ADMIN_KEY)", secret=True
    )
    allowed_origins: tuple[str, ...] = setting((), "web origins whose pages may call the API, or * (default: none)")
    allowed_media_domains: tuple[str, ...] = setting((), "hosts from which images may be fetched (default: none)")
    allowed_local_media_path: str | None = setting(None, "a folder from which images may be read (default: none)")
    max_num_queued_reqs: int | None = setting(
        None, "how many choices may wait or run before new requests get 503 (default: 8 batches, at least 1024)"
    )
    scheduling_policy: Literal["priority", "fcfs"] = setting("priority", "fcfs refuses a request that has a priority")
    max_logprobs: int = setting(MAX_LOGPROBS, f"the alternatives that a request may ask for, up to {MAX_LOGPROBS}")
    sse_keep_alive_interval: float = setting(15, "seconds of silence after which a stream gets a comment; 0 is never")
    response_store_size: float = setting(0.25, "GiB of memory for the replies that /v1/responses stores; 0 stores none")
    shutdown_delay: float = setting(0, "seconds after SIGTERM in which /ready fails, but new requests are still taken")
    shutdown_timeout: float = setting(30, "seconds that open requests get to finish after SIGTERM")
    stall_timeout: float = setting(120, "seconds that one step may take before /health fails")
    data_parallel_rpc_port: int = setting(
        29550, "under torchrun, data-parallel engine N reaches the first machine on this port plus N"
    )
    idle_sleep_after: float | None = setting(
        None, "seconds without a request after which the device's memory is given back, until the next one"
    )
    enable_sleep_mode: bool = setting(True, "serve /sleep and /wake_up")
    allow_runtime_lora_updating: bool = setting(
        False, "serve the routes that load and unload adapters (default: $VLLM_ALLOW_RUNTIME_LORA_UPDATING)"
    )
    log_level: Literal["debug", "info", "warning", "error"] = setting(
        "info", "the least that is logged", section="Logs"
    )
    enable_log_requests: bool = setting(False, "log a line for each request, without any of its text")
    disable_log_stats: bool = setting(False, "do not log a line every few seconds while busy")

    chat_template: str | None = setting(
        None, "a Jinja file, or its text, to use instead of the tokenizer's", section="Text"
    )
    tokenizer_mode: Literal["auto", "deepseek_v4", "deepseek_v41"] = setting(
        "auto", "a built-in prompt format; auto takes the model's own, if it has no chat template"
    )
    default_chat_template_kwargs: dict[str, Any] | None = setting(
        None, "JSON variables for the chat template; a request's chat_template_kwargs win"
    )
    tool_call_parser: str = setting("auto", "vLLM's name for how calls are written; auto learns it from the template")
    reasoning_parser: str = setting("auto", "the same for reasoning; none leaves it in the content")
    enable_auto_tool_choice: bool = setting(True, "has no effect: tools always work")
    enable_prompt_tokens_details: bool = setting(True, "has no effect: usage always reports cached_tokens")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("port", 0 <= self.port <= 65535, "between 0 and 65535")
        last = 65536 - self.data_parallel_size
        self._require("data_parallel_rpc_port", 0 < self.data_parallel_rpc_port <= last, f"between 1 and {last}")
        self._require(
            "max_num_queued_reqs", self.max_num_queued_reqs is None or self.max_num_queued_reqs > 0, "positive"
        )
        for name in "shutdown_delay", "shutdown_timeout", "sse_keep_alive_interval", "response_store_size":
            self._require(name, 0 <= getattr(self, name) < math.inf, "0 or more")
        self._require("stall_timeout", self.stall_timeout > 0, "positive")
        self._require(
            "idle_sleep_after", self.idle_sleep_after is None or 0 < self.idle_sleep_after < 2**30, "positive"
        )
        self._require("max_logprobs", self.max_logprobs >= -1, "0 or more")
        for name, known in ("tool_call_parser", _TOOL_PARSERS), ("reasoning_parser", f"none {_REASONING_PARSERS}"):
            if (parser := getattr(self, name)) not in ("auto", *known.split()):
                hint = suggestion(parser, known.split()) or "; leave it out, as the chat template shows the syntax"
                raise StartupError(f"--{name.replace('_', '-')} {parser} is unknown{hint}")
        if self.speculative_config:
            parse_speculative_config(self.speculative_config)
        if self.idle_sleep_after and not self.enable_sleep_mode:
            raise StartupError("--idle-sleep-after cannot be combined with --no-enable-sleep-mode")
        if taken := self.adapter_paths.keys() & self.model_names:
            raise StartupError(f"--lora-modules gives an adapter the model's own name, {min(taken)}")
        # An empty key is most likely an unset variable, which must not leave the server open.
        if "" in self.accepted_keys:
            raise StartupError(f"{'--api-key' if self.api_key else '$VLLM_API_KEY'} must not be empty")
        if self.accepted_admin_key == "":
            raise StartupError(
                f"{'$SPILLGATE_ADMIN_KEY' if self.admin_key is None else '--admin-key'} must not be empty"
            )

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)

    @property
    def patience(self) -> float:
        """The seconds after which a data-parallel engine that answers no heartbeat counts as frozen."""
        return min(self.stall_timeout, 60)

    @property
    def updates_adapters(self) -> bool:
        variable = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "")
        return self.allow_runtime_lora_updating or variable.strip().lower() in ("1", "true")

    @property
    def path_prefix(self) -> str:
        return f"/{(self.root_path or '').strip('/')}".rstrip("/")

    @property
    def transfer_host(self) -> Any:
        """Where peers fetch pages."""
        return (self.kv_transfer_config or {}).get("kv_ip") or self.host

    @property
    def is_loopback(self) -> bool:
        """A Unix socket does not count: it is there for a proxy, whose callers may be anybody."""
        if self.uds:
            return False
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def accepted_keys(self) -> tuple[str, ...]:
        keys = self.api_key or [key for key in [os.environ.get("VLLM_API_KEY")] if key is not None]
        return tuple(key.strip() for key in keys)

    @property
    def accepted_admin_key(self) -> str | None:
        key = os.environ.get("SPILLGATE_ADMIN_KEY") if self.admin_key is None else self.admin_key
        return key and key.strip()
