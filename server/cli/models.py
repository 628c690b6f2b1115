"""--models: the settings of each of the models behind one port."""

import json
from collections import Counter
from dataclasses import dataclass, fields
from typing import Any

from spillgate.engine.config import setting
from spillgate.engine.errors import StartupError
from spillgate.server.cli import flags
from spillgate.server.cli.machines import MachinesConfig
from spillgate.server.cli.settings import flag_of
from spillgate.server.cli.vllm_flags import VLLM_FLAGS
from spillgate.server.config import ServerConfig

# These describe one model's files, so the models of the list do not take them over from the one before it.
_OWN = {
    *("revision", "tokenizer", "tokenizer_revision", "hf_overrides", "served_model_name", "runner", "pooler_config"),
    *("chat_template", "tool_call_parser", "reasoning_parser", "speculative_config", "lora_modules"),
    "kv_transfer_config",
}
_SERVER_WIDE = {
    *("host", "port", "uds", "root_path", "api_key", "admin_key", "allowed_origins", "response_store_size"),
    *("shutdown_delay", "shutdown_timeout", "enable_sleep_mode", "log_level", "enable_log_requests"),
    *("device", "gpu_memory_utilization", "kv_offloading_size", "kv_disk_dir", "kv_disk_size", "models"),
    *("memory_budget", "allow_runtime_lora_updating"),
}


@dataclass(frozen=True, kw_only=True)
class ServeConfig(MachinesConfig):
    __doc__ = ServerConfig.__doc__

    models: tuple[Any, ...] = setting(
        (),
        'more models behind the port: each an id, a folder, or JSON with "model" and flags of its own',
        section="Several models",
    )
    memory_budget: int | None = setting(
        None, "the device memory that they share (default: --gpu-memory-utilization; on a CPU, 0.8)", unit="bytes"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("memory_budget", self.memory_budget is None or self.memory_budget > 0, "positive")


def each_model(config: ServeConfig) -> list[ServerConfig]:
    given = {field.name: getattr(config, field.name) for field in fields(ServerConfig)}
    configs = [ServerConfig(**given)] if config.model else []
    shared = {name: value for name, value in given.items() if name != "model" and not (configs and name in _OWN)}
    configs += [_listed(entry, shared, f"--models, item {at}") for at, entry in enumerate(config.models, 1)]
    names = Counter(name for each in configs for name in {*each.model_names, *each.adapter_paths})
    if repeated := [name for name, count in names.items() if count > 1]:
        raise StartupError(f"two models are named {repeated[0]}; give each its own served-model-name")
    return configs


def _listed(entry: Any, shared: dict[str, Any], where: str) -> ServerConfig:
    try:
        if isinstance(entry, str):
            entry = json.loads(entry) if entry.lstrip().startswith("{") else {"model": entry}
        if not (isinstance(entry, dict) and entry.get("model")):
            raise StartupError('it must be a model, or settings that include "model"')
        own = {key.strip().lstrip("-").replace("-", "_"): value for key, value in entry.items()}
        if wide := sorted(_SERVER_WIDE & own.keys()):
            raise StartupError(f"{flag_of(wide[0])} is the whole server's; give it outside the list")
        return flags.lay_over(ServerConfig, shared, own, VLLM_FLAGS)
    except (StartupError, ValueError) as error:
        raise StartupError(f"{where}: {error}") from error
