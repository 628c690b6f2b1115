"""Where weights come from: safetensors files, or a random generator."""

import logging
import re
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spillgate.engine import hub
from spillgate.engine.config import EngineConfig
from spillgate.engine.errors import StartupError
from spillgate.kernels.quantized import Quantized

logger = logging.getLogger(__name__)

_INDEX = "model.safetensors.index.json"
# A copy of a tied head, old RoPE tables, and the parts of a drafter that serve other engines.
_SPARE = re.compile(r"^lm_head\.|rotary_emb|^[dt]2[dt]$|^confidence_head\.")


class Checkpoint(Protocol):
    files: list[Path]  # with `label`, all that decides the weights
    label: str

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...

    def stored_bits(self, module: str) -> int | None:
        """4 or 8 if the module's weight was published quantized: the packed form that suits it."""

    def read_matrix(self, module: str, shape: tuple[int, int]) -> Tensor | Quantized:
        """A module's weight. It comes as codes if a packed form of `stored_bits` can keep those as they are."""

    def read_indices(self, name: str, size: int) -> Tensor: ...

    def __contains__(self, name: str) -> bool: ...

    def report_unread(self) -> None: ...


def open_checkpoint(folder: Path, config: EngineConfig, device: torch.device) -> Checkpoint:
    """Downloads the weights if need be. `folder` already holds the model's JSON files."""
    if config.load_format == "dummy":
        return RandomCheckpoint(config.seed, device)
    files = ["model.safetensors"]
    if (folder / _INDEX).exists():
        files = sorted(set(hub.read_json(folder / _INDEX).get("weight_map", {}).values()))
    if not all((folder / file).exists() for file in files):
        folder = hub.fetch(config.model, files, config, progress=True)
    return SafetensorsCheckpoint([folder / file for file in files])


class SafetensorsCheckpoint:
    def __init__(self, paths: list[Path]) -> None:
        self.files, self.label = paths, "safetensors"
        self._path_of: dict[str, Path] = {}
        for path in paths:
            if not path.exists():
                raise StartupError(f"{path} is missing; weights must be safetensors, as pickled ones are never loaded")
            try:
                with safe_open(path, "pt") as file:
                    self._path_of |= dict.fromkeys(file.keys(), path)
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is truncated or damaged ({error}); delete it and get it again") from error
        self._unread = set(self._path_of)

    def __contains__(self, name: str) -> bool:
        return name in self._path_of

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._read(name, shape)
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise StartupError(f"{name} is stored as {tensor.dtype}; quantized checkpoints are not supported")
        return tensor

    def stored_bits(self, module: str) -> int | None:
        return None

    def read_matrix(self, module: str, shape: tuple[int, int]) -> Tensor | Quantized:
        return self.read(f"{module}.weight", shape)

    def read_indices(self, name: str, size: int) -> Tensor:
        return self._read(name, (size,)).long()

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._path_of:
            raise StartupError(f"the checkpoint has no tensor {name}, which its config.json calls for")
        # Mapped anew for each tensor, so that the file's pages leave our resident set as we go.
        with safe_open(self._path_of[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(f"{name} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}")
        self._unread.discard(name)
        return tensor

    def report_unread(self) -> None:
        # A model's MTP layers and the model itself are read apart, and neither reads the other's tensors.
        mtp = tuple(name.removesuffix("eh_proj.weight") for name in self._path_of if name.endswith(".eh_proj.weight"))
        if any(f"{layer}eh_proj.weight" not in self._unread for layer in mtp):
            return
        if unread := sorted(name for name in self._unread if not (name.startswith(mtp) or _SPARE.search(name))):
            logger.warning("config.json has no place for %d stored tensors, such as %s", len(unread), unread[0])


class RandomCheckpoint:
    def __init__(self, seed: int, device: torch.device) -> None:
        self.files: list[Path] = []
        self.label = f"random, seed {seed}, {device.type}, torch {torch.__version__}"
        self._device = device
        self._generator = torch.Generator(device).manual_seed(seed % 2**63)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        return (
            tensor.fill_(1) if name.endswith("norm.weight") else tensor.uniform_(-0.03, 0.03, generator=self._generator)
        )

    def stored_bits(self, module: str) -> int | None:
        return None

    def read_matrix(self, module: str, shape: tuple[int, int]) -> Tensor | Quantized:
        return self.read(f"{module}.weight", shape)

    def read_indices(self, name: str, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.long)

    def __contains__(self, name: str) -> bool:
        return False

    def report_unread(self) -> None:
        pass
