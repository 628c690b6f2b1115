"""Weights as transformers reads them, which knows the names and forms that each architecture has been stored in."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spillgate.engine.checkpoints.checkpoint import Checkpoint, SafetensorsCheckpoint, untied_error
from spillgate.engine.errors import StartupError
from spillgate.engine.models.hf.published import Published
from spillgate.engine.models.hf.spec import HFSpec, fallback_label


def converted(spec: HFSpec, stored: Checkpoint) -> Checkpoint:
    if isinstance(stored, SafetensorsCheckpoint) and (spec.quantized or stored.is_quantized):
        return Published(spec, stored)
    return _Converted(spec, stored.files) if stored.files else stored


class _Converted:
    def __init__(self, spec: HFSpec, files: list[Path]) -> None:
        self.files, self.label = files, fallback_label()
        self._spec = spec

    def read(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Tensor:
        name = name if name in self._tensors else name.removesuffix(".weight")  # not every parameter has that ending
        tensor = self._tensors[name] if expert is None else self._tensors[name][expert]
        if not (tensor.is_floating_point() or torch.equal(tensor.float().to(tensor.dtype), tensor)):
            raise StartupError(f"{name} holds integers that are too large to load")
        return (tensor.mT if self._spec.packed.get(name) else tensor).reshape(shape)

    def stored_bits(self, module: str) -> None:
        return None

    def read_matrix(self, module: str, shape: tuple[int, int], expert: int | None = None) -> Tensor:
        """One of a stack is asked for as `stack#.number`."""
        module, _, number = module.partition("#.")
        return self.read(f"{module}.weight", shape, int(number) if number else expert)

    def read_indices(self, name: str, *shape: int) -> Tensor:
        return self.read(name, shape).long()

    def __contains__(self, name: str) -> bool:
        return False  # no name needs looking for, and looking would load them all

    def report_unread(self, layers: bool = True, head: bool = True) -> None:
        del self._tensors  # transformers has reported them

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        """Those that need no conversion stay mapped from their files."""
        settings: dict[str, Any] = {"dtype": "auto", "attn_implementation": "eager", "use_kernels": False}
        settings |= {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
        try:
            model, report = self._spec.loader.from_pretrained(self.files[0].parent, **settings)
        except Exception as error:  # a model's code can raise anything
            raise StartupError(f"transformers cannot load the weights: {' '.join(str(error).split())}") from error
        if missing := sorted(name for name in report["missing_keys"] if not name.startswith(self._spec.idle)):
            raise StartupError(f"the checkpoint has no tensor {missing[0]}, which its config.json calls for")
        tensors: dict[str, Tensor] = model.state_dict()
        for first, *others in self._spec.tied:
            if any(tensors[name].data_ptr() != tensors[first].data_ptr() for name in others):
                raise untied_error(others[0], first)
        return tensors
