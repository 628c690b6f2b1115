"""Quantized weights for transformers' modules. Its loader would drop the scales, so it only tells us the names."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from spillgate.engine.checkpoints.checkpoint import Checkpoint
from spillgate.engine.checkpoints.tensor_files import TensorFiles
from spillgate.engine.checkpoints.unpacking import Bits, Weight, rows_of
from spillgate.engine.errors import StartupError
from spillgate.engine.models.hf.screening import UnfitError
from spillgate.engine.models.hf.spec import HFSpec


def require_plain_layout(model: Any, used: list[str]) -> None:
    """Codes can be renamed, and experts stacked, but transformers does more than that to some models' tensors."""
    for each in get_model_conversion_mapping(model):
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in getattr(each, "operations", ())]
        halves = len(each.source_patterns) == 2 and each.target_patterns[0].endswith("gate_up_proj")
        if steps not in ([], [("MergeModulelist", 0)] + [("Concatenate", 1)] * halves):
            for name in (name for name in used if any(re.search(target, name) for target in each.target_patterns)):
                raise UnfitError(f"it was published quantized, and transformers rearranges {name} as it loads")


class Published:
    """One of a stack is asked for as `stack#.number`, and a half of that as `stack#.number.half`."""

    def __init__(self, spec: HFSpec, stored: Checkpoint) -> None:
        self.files, self.label = stored.files, f"{stored.label}, on transformers' modules"
        self._stored, self._transposed = stored, spec.packed
        with torch.device("meta"):
            model = spec.loader.from_config(spec.config, trust_remote_code=False)
        self._shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        self._sources: dict[str, str] = {}
        conversions = get_model_conversion_mapping(model)
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        parts = {pattern: at for each in converters for at, pattern in enumerate(each.source_patterns)}
        names = list(TensorFiles(stored.files))
        weights = {f"{name.rpartition('.')[0]}.weight" for name in names}
        for name in {*names, *(weight for weight in weights if weight in stored)}:
            bare = re.sub(r"(experts\.(?:gate_up|down)_proj)\.(weight|(bias))$", _as_parameter, name)
            target, pattern = rename_source_key(bare, renamings, converters, model.base_model_prefix, self._shapes)
            if pattern:
                expert = re.findall(r"\.(\d+)\.", name)[-1]
                self._sources[f"{target}#.{expert}" + f".{parts[pattern]}" * target.endswith("gate_up_proj")] = name
            else:
                self._sources[target if target in self._shapes else bare] = name
        for tied in spec.tied:
            if found := next((name for name in tied if name in self._sources), None):
                self._sources.setdefault(tied[0], self._sources[found])

    def read(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Tensor:
        name = name if name in self._shapes else name.removesuffix(".weight")
        return self._stored.read(self._source(name), self._shapes[name]).reshape(shape)

    def stored_bits(self, module: str) -> Bits:
        source = self._sources.get(module) or self._source(self._parameter(module))
        return self._stored.stored_bits(source.removesuffix(".weight"))

    def read_matrix(self, module: str, shape: tuple[int, int], expert: int | None = None) -> Weight:
        if "#" in module and module in self._sources:
            return self._stored.read_matrix(self._sources[module].removesuffix(".weight"), shape)
        name, place = self._parameter(module), [int(each) for each in module.partition("#.")[2].split(".") if each]
        source, expert, stored = self._source(name), place[0] if place else None, self._shapes[name][-2:]
        if not self.stored_bits(module):
            whole: Weight = self._stored.read(source, stored, expert)
            whole = whole.T if self._transposed.get(name) and isinstance(whole, Tensor) else whole
        else:
            outputs = stored[1] if self._transposed.get(name) else stored[0]
            whole = self._stored.read_matrix(source.removesuffix(".weight"), (outputs, shape[1]), expert)
        return rows_of(whole, slice(place[1] * shape[0], (place[1] + 1) * shape[0])) if place[1:] else whole

    def read_indices(self, name: str, *shape: int) -> Tensor:
        return self._stored.read_indices(self._source(name), *shape)

    def __contains__(self, name: str) -> bool:
        return False  # no name needs looking for

    def report_unread(self, layers: bool = True, head: bool = True) -> None:
        self._stored.report_unread()

    def _parameter(self, module: str) -> str:
        name = module.partition("#")[0]
        return name if name in self._shapes else f"{name}.weight"

    def _source(self, name: str) -> str:
        if name not in self._sources:
            raise StartupError(f"the checkpoint has no tensor {name}, which its config.json calls for")
        return self._sources[name]


def _as_parameter(match: re.Match[str]) -> str:
    return match[1] + ("_bias" if match[3] else "")
