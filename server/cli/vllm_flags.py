"""vLLM's flags that Spillgate lacks. Existing manifests carry them, so each gets a better answer than "unknown"."""

import logging
from dataclasses import dataclass
from typing import Any

import msgspec

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Foreign:
    reason: str
    is_switch: bool = False
    harmless: tuple[str, ...] | None = None  # if set, any other value would change replies or safety, and is refused
    idle_keys: tuple[str, ...] | None = None  # the same, for the keys of a JSON object

    def answer(self, name: str, value: Any) -> None:
        flag = "--" + name.replace("_", "-")
        if self.idle_keys is not None:
            settings = value if isinstance(value, dict) else msgspec.json.decode(value, type=dict[str, Any])
            if other := next((key for key, each in settings.items() if each and key not in self.idle_keys), None):
                raise ValueError(f"{flag} with {other} is not supported: {self.reason}")
        if self.harmless is None:
            logger.warning("%s is ignored: %s", flag, self.reason)
        elif str(value).lower() not in self.harmless:
            raise ValueError(f"{flag} is not supported: {self.reason}")


def _ignored(reason: str, options: str = "", *, switches: str = "") -> dict[str, Foreign]:
    return {name: Foreign(reason, name in switches.split()) for name in f"{options} {switches}".split()}


def _refused(reason: str, options: str = "", *, switches: str = "", unless: str = "") -> dict[str, Foreign]:
    harmless = ("false", "none", *unless.split())
    return {name: Foreign(reason, name in switches.split(), harmless) for name in f"{options} {switches}".split()}


VLLM_FLAGS = {
    **_ignored(
        "use --enable-log-requests, which never logs text, and --log-level",
        "uvicorn_log_level max_log_len",
        switches="disable_log_requests enable_log_outputs disable_uvicorn_access_log",
    ),
    **_ignored("prefill is always chunked", "long_prefill_token_threshold", switches="enable_chunked_prefill"),
    **_ignored("steps always overlap", "num_scheduler_steps", switches="async_scheduling"),
    **_ignored("KV goes to host memory with --kv-offloading-size", "swap_space kv_offloading_backend"),
    **_ignored("pages are always named by a cryptographic hash", "prefix_caching_hash_algo"),
    **_ignored("steps are recorded, not compiled", "compilation_config max_seq_len_to_capture"),
    **_ignored("there is one engine process", "distributed_executor_backend", switches="disable_custom_all_reduce"),
    **_ignored("there is one frontend process", "api_server_count"),
    **_ignored("llguidance enforces every grammar", "guided_decoding_backend"),
    "structured_outputs_config": Foreign(
        "llguidance enforces every grammar", idle_keys=("backend", "disable_fallback")
    ),
    **_ignored("only text is served", "limit_mm_per_prompt mm_processor_kwargs", switches="language_model_only"),
    **_ignored("X-Request-Id is always sent back", switches="enable_request_id_headers"),
    **_ignored("/load always works", switches="enable_server_load_tracking"),
    **_ignored("replies carry the summary whenever speculation is on", "per_request_spec_decode_metrics"),
    **_ignored("there are no documentation pages", switches="disable_fastapi_docs"),
    **_ignored("no traces are exported", "otlp_traces_endpoint"),
    **_refused("merge the adapter into the model", "lora_modules", switches="enable_lora"),
    **_refused("edit a copy of the model's config.json", "rope_scaling rope_theta", unless="{}"),
    **_refused("a server uses one device", "pipeline_parallel_size data_parallel_size", unless="1"),
    **_refused("weights stay on the device", "cpu_offload_gb", unless="0"),
    **_refused("only generation is served", "task runner convert", unless="auto generate"),
    **_refused("the tokenizer is Hugging Face's", "tokenizer_mode", switches="skip_tokenizer_init", unless="auto hf"),
    **_refused("logprobs are taken before penalties and filters", "logprobs_mode", unless="raw_logprobs"),
    **_refused("plug-ins are not loaded", "logits_processors tool_parser_plugin middleware"),
    **_refused("end TLS at a proxy", "ssl_keyfile ssl_certfile ssl_ca_certs"),
    **_refused("replies are the assistant's", "response_role", unless="assistant"),
    **_refused("set the request's field of that name", switches="return_tokens_as_token_ids"),
}
