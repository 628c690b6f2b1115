"""A GGUF's tensors, as its model's safetensors files would have them."""

import logging
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spillgate.engine.checkpoints.gguf.header import Entry
from spillgate.engine.checkpoints.gguf_weights.decoding import FLOATS, decode, is_readable
from spillgate.engine.checkpoints.gguf_weights.names import View, views_of
from spillgate.engine.checkpoints.naming import EXPERT
from spillgate.engine.checkpoints.unpacking import Bits, Weight
from spillgate.engine.errors import StartupError
from spillgate.kernels.blocks import GGUF_FORMATS, BlockFormat, Blocks

logger = logging.getLogger(__name__)


class GgufCheckpoint:
    """`config` is the one that was made from the files. Without them the weights are made up, in the same forms."""

    def __init__(self, config: dict[str, Any], paths: list[Path], made_up: torch.Generator | None = None) -> None:
        self.files, self._generator = paths, made_up
        self.label = (
            "gguf" if paths else f"random, seed {made_up and made_up.initial_seed()}, torch {torch.__version__}"
        )
        scheme = config["quantization_config"]
        self._tensors = {
            name: Entry(kind, tuple(shape), *place) for name, (kind, shape, *place) in scheme["tensors"].items()
        }
        for kind, name in {entry.type: name for name, entry in self._tensors.items()}.items():
            if not is_readable(kind):
                raise StartupError(f"{name} has the GGUF type {kind}, which is not supported")
        try:
            self._views = views_of(config, scheme["architecture"], self._tensors)
        except (RuntimeError, IndexError) as error:
            raise StartupError("the GGUF's tensors do not have the shapes that its settings call for") from error
        self._layers, self._unread = config["num_hidden_layers"], set(self._tensors)
        for part, path in enumerate(paths):
            end = max((each.start + each.nbytes for each in self._tensors.values() if each.part == part), default=0)
            if not path.exists() or path.stat().st_size < end:
                raise StartupError(f"{path} is missing or truncated; delete it and get it again")

    def __contains__(self, name: str) -> bool:
        return EXPERT.sub("*", name) in self._views or self._is_cut_by_head(name)

    def read(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Tensor:
        if self._is_cut_by_head(name):
            return self._joined_heads(name, shape)
        weight = self._read(name, shape)
        return (weight if isinstance(weight, Tensor) else weight.dequantize()).reshape(shape)

    def stored_bits(self, module: str) -> Bits:
        if self._is_cut_by_head(f"{module}.weight"):
            return None
        view = self._view(f"{module}.weight")
        return self._form(view) or (None if self._tensors[view.tensor].type in FLOATS else 8)

    def read_matrix(self, module: str, shape: tuple[int, int], expert: int | None = None) -> Weight:
        if self._is_cut_by_head(f"{module}.weight"):
            return self._joined_heads(f"{module}.weight", shape)
        weight = self._read(f"{module}.weight", shape)
        return weight.reshape(shape) if isinstance(weight, Tensor) else weight

    def read_indices(self, name: str, *shape: int) -> Tensor:
        raise StartupError(f"the GGUF has no tensor for {name}")

    def report_unread(self, layers: bool = True, head: bool = True) -> None:
        """A model's MTP layers and the model itself are read apart."""
        ours = [name for name in sorted(self._unread) if int((re.findall(r"\d+", name) or [0])[0]) < self._layers]
        if layers and ours and "output_norm.weight" not in ours:
            logger.warning("The model has no place for %d of the GGUF's tensors, such as %s", len(ours), ours[0])

    def _view(self, name: str) -> View:
        if not (view := self._views.get(EXPERT.sub("*", name))):
            raise StartupError(f"the GGUF has no tensor for {name}, which its settings call for")
        return view

    def _is_cut_by_head(self, name: str) -> bool:
        return name.endswith("kv_b_proj.weight") and name.replace("kv_b_proj", "k_b_proj") in self._views

    def _form(self, view: View) -> BlockFormat | None:
        entry = self._tensors[view.tensor]
        form = None if view.convert else GGUF_FORMATS.get(entry.type)
        return form.cut_at(entry.shape[-1] // len(view.columns)) if form and view.columns is not None else form

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor | Blocks:
        entry = self._entry(name, view := self._view(name))
        rows = torch.arange(entry.shape[0])[view.rows]
        found = len(rows), *entry.shape[1:]
        is_alike = math.prod(found) == math.prod(shape) and (len(shape) != 2 or 1 in shape or found[-1] == shape[-1])
        if not is_alike:  # the converter adds and drops axes, of vectors and convolutions
            raise StartupError(
                f"{view.tensor} gives {name} the shape {list(found)}, but its settings call for {list(shape)}"
            )
        self._unread.discard(view.tensor)
        if not self.files:
            return self._made_up(name, view, found)
        stored = self._bytes(entry).view(entry.shape[0] if len(entry.shape) > 1 else 1, -1)
        weight: Tensor | Blocks
        if len(entry.shape) == 1:
            weight = _as_floats(decode(entry.type, stored))[0, view.rows]
        else:
            weight = decode(entry.type, stored[view.rows].flatten(1).view(math.prod(found[:-1]), -1))
        if view.columns is not None:
            weight = _reordered(weight, view.columns, self._form(view))
        return view.convert(_as_floats(weight).float()) if view.convert else weight

    def _entry(self, name: str, view: View) -> Entry:
        entry = self._tensors[view.tensor]
        if not (match := EXPERT.search(name)):
            return entry
        if (expert := int(match[0])) >= entry.shape[0]:
            raise StartupError(f"{view.tensor} holds {entry.shape[0]} experts, but its settings call for more")
        size = entry.nbytes // entry.shape[0]
        return entry._replace(shape=entry.shape[1:], start=entry.start + expert * size, nbytes=size)

    def _bytes(self, entry: Entry) -> Tensor:
        """They are copied, as what is read from a mapped file would stay in our resident set."""
        octets = torch.empty(entry.nbytes, dtype=torch.uint8)
        with self.files[entry.part].open("rb") as file:
            file.seek(entry.start)
            if file.readinto(octets.numpy().data) < entry.nbytes:
                raise StartupError(f"{file.name} is truncated; delete it and get it again")
        return octets

    def _joined_heads(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The converter cuts the matrix that expands a latent into the keys' part, transposed, and the values'."""
        names = [name.replace("kv_b_proj", part) for part in ("k_b_proj", "v_b_proj")]
        keys, values = (self.read(each, self._tensors[self._view(each).tensor].shape) for each in names)
        return torch.cat([keys.mT.float(), values.float()], 1).view(shape)

    def _made_up(self, name: str, view: View, shape: tuple[int, ...]) -> Tensor | Blocks:
        if form := self._form(view):
            return Blocks.random(form, (math.prod(shape[:-1]), shape[-1]), 0.03, self._generator)
        tensor = torch.empty(shape, device=self._generator.device if self._generator else "meta")
        return (
            tensor.fill_(1) if name.endswith("norm.weight") else tensor.uniform_(-0.03, 0.03, generator=self._generator)
        )


def _as_floats(weight: Tensor | Blocks) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def _reordered(weight: Tensor | Blocks, runs: Tensor, form: BlockFormat | None) -> Tensor | Blocks:
    def moved(plane: Tensor) -> Tensor:
        return plane.reshape(len(plane), len(runs), -1)[:, runs].flatten(1)

    if isinstance(weight, Tensor) or not form:
        return moved(_as_floats(weight))
    planes = weight.columns(form, 0, weight.inputs).planes
    return Blocks(form, **{name: moved(plane) for name, plane in planes.items()})
