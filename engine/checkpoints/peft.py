"""A LoRA adapter's folder, as PEFT saves it."""

import hashlib
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spillgate.engine.checkpoints.hub import ADAPTER_FILES
from spillgate.engine.errors import AdapterError

CONFIG, WEIGHTS = ADAPTER_FILES

_TYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}  # numpy has no bfloat16
_LONGEST_JSON = 100 << 20  # safetensors' own limit
_PIECE = 1 << 20
_FACTOR = re.compile(r"(.+?)((?:\.base_layer)*)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_LACKED = "modules_to_save", "trainable_token_indices", "lora_bias", "alora_invocation_tokens", "layer_replication"
# Any other switch or block that is set is a variant of LoRA, also one that is newer than this code.
_HARMLESS = "use_rslora", "eva_config", "runtime_config", "velora_config", "megatron_config"
_PLAIN_STARTS = True, False, None, "gaussian", "eva", "orthogonal", "nora", "mica"


class Stored(NamedTuple):
    kind: Any
    shape: tuple[int, ...]
    start: int  # in the file

    def read(self, data: NDArray[np.uint8] | None) -> NDArray[Any]:
        """Without the file's bytes, zeros that take no memory."""
        if data is None:
            return np.broadcast_to(self.kind(0), self.shape)
        return np.frombuffer(data, self.kind, math.prod(self.shape), self.start).reshape(self.shape)


class Module(NamedTuple):
    a: Stored
    b: Stored
    alpha: float
    is_embedding: bool


@dataclass(frozen=True)
class Description:
    """All of an adapter but its numbers. Those of one training run have equal ones."""

    settings: str  # the JSON of those that decide what the numbers mean
    header: bytes
    size: int  # of the file

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(json.loads(self.settings))

    def scale(self, module: Module, rank: int) -> float:
        return module.alpha / (math.sqrt(rank) if self.config["use_rslora"] else rank)

    def contents(self) -> tuple[dict[str, Module], dict[str, Stored]]:
        """Its pairs, by the modules that they adapt, and any other tensors."""
        factors: dict[tuple[str, bool], dict[str, Stored]] = defaultdict(dict)
        others = {}
        for name, stored in self._tensors().items():
            if match := _FACTOR.fullmatch(name := name.removeprefix("base_model.model.")):
                factors[self._target(match[1], match[2].count(".")), bool(match[3])][match[4]] = stored
            else:
                others[name] = stored
        modules = {}
        for (name, is_embedding), pair in factors.items():
            if len(pair) < 2 or any(len(each.shape) != 2 for each in pair.values()):
                raise AdapterError(f"{name} needs both lora_A and lora_B, as matrices")
            modules[name.removesuffix(".weight")] = Module(pair["A"], pair["B"], self._alpha(name), is_embedding)
        return modules, others

    def _tensors(self) -> dict[str, Stored]:
        first, tensors = 8 + len(self.header), {}
        try:
            for name, about in json.loads(self.header).items():
                if name == "__metadata__":
                    continue
                if about["dtype"] not in _TYPES:
                    raise AdapterError(f"{name} is in {about['dtype']}, and not in one of {', '.join(_TYPES)}")
                kind, shape, (start, end) = _TYPES[about["dtype"]], tuple(about["shape"]), about["data_offsets"]
                is_whole = all(type(each) is int and each >= 0 for each in (*shape, start))
                if not is_whole or end - start != math.prod(shape) * kind().nbytes or first + end > self.size:
                    raise ValueError(name)
                tensors[name] = Stored(kind, shape, first + start)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise AdapterError(f"{WEIGHTS} is truncated or damaged") from error
        return tensors

    def _target(self, module: str, depth: int) -> str:
        """PEFT wraps a module once for each parameter that it adapts, and the tensors' names tell only how deep."""
        targets = self.config["target_parameters"]
        kinds = ("down_proj", "gate_up_proj", "up_proj") if module.endswith(".experts") else ("weight",)
        names = [f"{module}.{kind}" for kind in kinds]
        names = [name for name in names if any(f".{name}".endswith(f".{target}") for target in targets)]
        return names[depth] if depth < len(names) else module + ".base_layer" * depth

    def _alpha(self, name: str) -> float:
        for pattern, alpha in self.config["alpha_pattern"].items():
            if re.match(rf"(.*\.)?({pattern})$", name):
                return float(alpha)
        return float(self.config["lora_alpha"])


class Files(NamedTuple):
    description: Description
    data: NDArray[np.uint8]  # all of the weights' file
    digest: bytes


def describe(folder: Path) -> Description:
    settings = _read_settings(folder)
    with _opened(folder / WEIGHTS) as file:
        return _describe(settings, file)


def read(folder: Path) -> Files:
    """Into memory, and not mapped: a file that is written over meanwhile would end the process."""
    settings = _read_settings(folder)
    with _opened(folder / WEIGHTS) as file:
        description = _describe(settings, file)
        data, hasher = np.empty(description.size, np.uint8), hashlib.sha256(hashlib.sha256(settings.encode()).digest())
        with suppress(AttributeError):  # only Linux has it
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
        file.seek(0)
        for piece in np.split(data, range(_PIECE, len(data), _PIECE)):  # the OS reads ahead while one is hashed
            if file.readinto(piece) < len(piece):  # type: ignore[attr-defined]
                raise AdapterError(f"{WEIGHTS} is truncated or damaged")
            hasher.update(piece.data)
    return Files(description, data, hasher.digest())


def _describe(settings: str, file: BinaryIO) -> Description:
    size, start = os.fstat(file.fileno()).st_size, file.read(8)
    if start == b"version ":
        raise AdapterError(f"{WEIGHTS} is only a Git LFS pointer; run `git lfs pull` in its folder")
    if (length := int.from_bytes(start, "little")) > min(size - 8, _LONGEST_JSON):
        raise AdapterError(f"{WEIGHTS} is truncated or damaged")
    return Description(settings, file.read(length), size)


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    """Clients see these errors, so they name no folder."""
    try:
        if not path.is_file():
            is_pickled = path.name == WEIGHTS and path.with_suffix(".bin").exists()
            raise AdapterError(f"{path.name} is missing" + ", and pickled weights are never loaded" * is_pickled)
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise AdapterError(f"{path.name} cannot be read: {error.strerror}") from error


def _read_settings(folder: Path) -> str:
    with _opened(folder / CONFIG) as file:
        text = file.read(_LONGEST_JSON)
    try:
        config = json.loads(text)
        _refuse_variants(config)
        version = [int(each) for each in re.findall(r"\d+", config.get("peft_version") or "")[:3]]
        alphas = {key: float(alpha) for key, alpha in (config.get("alpha_pattern") or {}).items()}
        for pattern in alphas:
            re.compile(rf"(.*\.)?({pattern})$")
        targets = sorted(map(str, config.get("target_parameters") or ()))
        settings = {
            "lora_alpha": float(config.get("lora_alpha", 8)),
            "alpha_pattern": alphas,
            "use_rslora": bool(config.get("use_rslora")),
            "target_parameters": targets,
            "peft_version": version if targets else [],
        }
        return json.dumps(settings, allow_nan=False)
    except (ValueError, TypeError, AttributeError, RecursionError, re.error) as error:
        raise AdapterError(f"{CONFIG} is damaged: {error}") from error


def _refuse_variants(config: dict[str, Any]) -> None:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise AdapterError(f"its peft_type is {kind}, and only LORA is supported")
    remedy = "merge it into the model, and serve that"
    for name, value in config.items():
        is_variant = (name.startswith("use_") or name.endswith("_config")) and name not in _HARMLESS
        if (value and (is_variant or name in _LACKED)) or (name == "bias" and value not in (None, "none")):
            raise AdapterError(f"it sets {name}, which is not supported; {remedy}")
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise AdapterError(f"its init_lora_weights is {start}, which changes the base weights; {remedy}")
