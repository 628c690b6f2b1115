"""Find a model's files: in a folder, in the Hugging Face cache, or by downloading them."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, snapshot_download

from spillgate.engine.config import EngineConfig
from spillgate.engine.errors import StartupError


def fetch(model: str, patterns: list[str], config: EngineConfig, *, progress: bool = False) -> Path:
    """The folder that holds those of `model`'s files that match `patterns`."""
    folder = expand_home(model)
    if folder.is_dir():
        return folder
    if folder.exists() or model.startswith(("/", ".", "~")):
        raise StartupError(f"{model} is not a folder; give a Hugging Face model id or a folder that holds config.json")
    try:
        return Path(
            snapshot_download(
                model,
                revision=config.revision if model == config.model else None,
                cache_dir=config.download_dir,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],  # subfolders hold the same model in other formats
                tqdm_class=None if progress else _silent_bar(),
            )
        )
    except (OSError, ValueError, errors.HfHubHTTPError) as error:
        raise StartupError(f"cannot get the model {model}: {_explain(error, config)}") from error


def expand_home(path: str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise StartupError(f"{path} names a home folder that does not exist") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def _explain(error: Exception, config: EngineConfig) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "it is gated; accept its licence on huggingface.co and set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision {config.revision}"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "no such folder or Hugging Face model; check the name, and set HF_TOKEN if it is private"
    if constants.HF_HUB_OFFLINE:
        return "it is not in the cache, or only partly, and HF_HUB_OFFLINE is set"
    if isinstance(cause := error.__cause__ or error, errors.HfHubHTTPError):
        return f"Hugging Face answered {cause.response.status_code}; check the name, and HF_TOKEN if it is private"
    return str(cause).strip().partition("\n")[0]


def _silent_bar() -> Any:
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

    return Silent
