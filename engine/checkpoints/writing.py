"""Writes a model with 4-bit matrices as compressed-tensors does, so that other servers can load it too."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from spillgate.engine.checkpoints.hub import read_json
from spillgate.kernels.quantized import RUN, Quantized


def write_compressed(
    out: Path, config: Path, files: list[Path], rounded: Mapping[str, Quantized], unrounded: list[str]
) -> None:
    """`rounded` and `unrounded` name all linear modules. The other tensors of `files` are kept as they are."""
    places: dict[str, str] = {}
    for number, path in enumerate(files, 1):
        tensors = load_file(path)
        for module in [module for module in rounded if f"{module}.weight" in tensors]:
            packed = _packed(rounded[module], tensors.pop(f"{module}.weight").dtype)
            tensors |= {f"{module}.{kind}": tensor.contiguous() for kind, tensor in packed.items()}
        name = f"model-{number:05}-of-{len(files):05}.safetensors" if files[1:] else "model.safetensors"
        save_file(tensors, out / name, {"format": "pt"})
        (out / name).chmod(out.stat().st_mode & 0o666)  # the library makes it private, whatever the umask
        places |= dict.fromkeys(tensors, name)
    if files[1:]:
        (out / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2))

    weights = {"type": "int", "num_bits": 4, "symmetric": False, "strategy": "group", "group_size": RUN}
    scheme = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": unrounded,
    }
    (out / "config.json").write_text(json.dumps(read_json(config) | {"quantization_config": scheme}, indent=2))


def _packed(weight: Quantized, dtype: torch.dtype) -> dict[str, Tensor]:
    return {
        "weight_packed": weight.words(),
        "weight_scale": weight.scales.to(dtype),
        "weight_zero_point": replace(weight, codes=weight.zeros.T).words().T,  # packed along the outputs
        "weight_shape": torch.tensor(weight.codes.shape),
    }
