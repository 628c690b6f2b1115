"""--hf-overrides. A model is read from a folder of links with an edited config.json, so no reader can miss the edit."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from spillgate.engine.checkpoints.assets import asset_folder
from spillgate.engine.errors import StartupError

Config = dict[str, Any]

_ROPE = {"rope_parameters", "rope_scaling", "rope_theta"}
_BESIDE_SCALING = "rope_theta", "partial_rotary_factor"


def overridden(config: Config, overrides: Config) -> Config:
    """A nested model's config is merged, and any other value replaced. The text model's keys may be given outside."""
    config, overrides = dict(config), dict(overrides)
    if isinstance(text := config.get("text_config"), dict):
        inward = (text.keys() | _ROPE) - {"model_type", "architectures"}
        config["text_config"] = overridden(text, {key: value for key, value in overrides.items() if key in inward})
    elif _ROPE & overrides.keys():
        config, overrides = _with_rope_apart(config), _with_rope_apart(overrides)
        if "rope_parameters" in config and "rope_parameters" not in overrides:
            kinds = ", ".join(config["rope_parameters"])
            raise StartupError(f"--hf-overrides: this model has a RoPE for each of {kinds}; set rope_parameters so")
    if "torch_dtype" in overrides:  # the older name, which loses if both are there
        config.pop("dtype", None)
    for key, value in overrides.items():
        is_model = key.endswith("_config") and key != "quantization_config" and isinstance(config.get(key), dict)
        config[key] = overridden(config[key], value) if is_model and isinstance(value, dict) else value
    return config


def _with_rope_apart(config: Config) -> Config:
    """In the older spelling, where new scaling leaves the base as it was. Settings for each kind of layer have none."""
    config = dict(config)
    for name in "rope_parameters", "rope_scaling":  # the second wins
        rope = config.get(name)
        if isinstance(rope, dict) and not any(isinstance(each, dict) for each in rope.values()):
            del config[name]
            config |= {key: rope[key] for key in _BESIDE_SCALING if key in rope}
            scaling = {key: value for key, value in rope.items() if key not in _BESIDE_SCALING}
            config["rope_scaling"] = config.get("rope_scaling") or scaling or None
    if config.get("rope_parameters", {}) is None:
        del config["rope_parameters"]
        config.setdefault("rope_scaling", None)
    return config


def with_config(folder: Path, config: Config) -> Path:
    """A folder that has all that `folder` has now, but for this config.json."""
    folder = folder.resolve()
    text = json.dumps(config, indent=2)
    linked = asset_folder("overrides", (folder, text), lambda draft: (draft / "config.json").write_text(text))
    for path in folder.iterdir():
        with suppress(FileExistsError):
            (linked / path.name).symlink_to(path)
    return linked
