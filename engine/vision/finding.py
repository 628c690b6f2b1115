"""Whether a model can take images, as far as its small files say. This imports nothing heavy."""

from pathlib import Path

from spillgate.engine.checkpoints import hub
from spillgate.engine.config import EngineConfig
from spillgate.engine.errors import StartupError

# By model_type. All of them replace embeddings with the tower's output; what else they do is read from their config.
MODELS = "gemma3", "idefics3", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "smolvlm", "step3p7"
PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
UNCONFIGURED = {"step3p7": "Step3p7ImageProcessor"}  # published with code for a processor, and with no such file


class NoImages(Exception):
    """Why a model is served for text alone."""

    def __init__(self, reason: str, *, is_surprising: bool = True) -> None:
        super().__init__(reason)
        self.is_surprising = is_surprising


def find_processor(config: EngineConfig, folder: Path) -> None:
    """Raises NoImages."""
    settings = hub.read_json(folder / "config.json")
    if "vision_config" not in settings:
        raise NoImages("it reads only text", is_surprising=False)
    # A text model's architecture has none of the positions that images need.
    if not config.images_per_prompt or any("ForCausalLM" in name for name in settings.get("architectures") or ()):
        raise NoImages("the server was started for text alone", is_surprising=False)
    if (kind := settings.get("model_type")) not in MODELS:
        raise NoImages(f"images are not supported for the model type {kind}")
    if config.read_recipe():
        raise NoImages("only text is embedded or scored", is_surprising=False)
    try:
        folder = hub.fetch(config.source, PROCESSOR_FILES)
    except StartupError as error:  # a read-only cache may have all but these
        raise NoImages(str(error)) from error
    if kind not in UNCONFIGURED and not any((folder / name).exists() for name in PROCESSOR_FILES):
        raise NoImages(f"its folder has no {PROCESSOR_FILES[0]}")
