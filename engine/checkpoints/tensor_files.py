"""A checkpoint's safetensors files, as one set of named tensors."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from safetensors import SafetensorError, safe_open
from torch import Tensor

from spillgate.engine.checkpoints.hub import refuse_lfs_pointer
from spillgate.engine.errors import StartupError

# What is read from a mapped file stays in our resident set, so files are mapped anew after this many bytes. Not after
# every tensor: opening one parses its whole header, and a mixture of experts lists thousands of tensors there.
_REMAP_AFTER = 64 << 20
# Some stacks of experts are published as bare parameters. They are known here by the names that a module's would have.
_BARE = re.compile(r"(.*\.experts\.(?:gate_up|down)_proj)(?:_(bias|blocks|scales|scale_inv|\w+_scale(?:_2)?))?")


class TensorFiles:
    def __init__(self, paths: list[Path]) -> None:
        self._path_of: dict[str, tuple[Path, str]] = {}
        for path in paths:
            if not path.exists():
                raise StartupError(f"{path} is missing; weights must be safetensors, as pickled ones are never loaded")
            try:
                with safe_open(path, "pt", backend="pread") as file:
                    self._path_of |= {_as_module(name): (path, name) for name in file.keys()}  # noqa: SIM118
            except (SafetensorError, OSError) as error:
                refuse_lfs_pointer(path)
                raise StartupError(f"{path} is truncated or damaged ({error}); delete it and get it again") from error
        self.unread = set(self._path_of)
        self._open: dict[Path, Any] = {}
        self._bytes_read = 0

    def __contains__(self, name: str) -> bool:
        return name in self._path_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._path_of)

    def read(self, name: str, shape: tuple[int, ...] | None = None, expert: int | None = None) -> Tensor:
        """With `expert`, the tensor is a stack or else one number for all, and `shape` is that of one entry."""
        path, stored = self.locate(name)
        if path not in self._open:
            try:
                self._open[path] = safe_open(path, "pt")
            except RuntimeError:  # its mapping is writable, so Linux refuses one that is larger than the memory
                self._open[path] = safe_open(path, "pt", backend="pread")

        if expert is None or math.prod(sizes := (stack := self._open[path].get_slice(stored)).get_shape()) == 1:
            tensor = self._open[path].get_tensor(stored)
        elif expert < sizes[0]:
            tensor = stack[expert]
        else:
            raise StartupError(f"{stored} holds {sizes[0]} experts, but config.json calls for more")
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _REMAP_AFTER:
            self.unmap()
        if shape is not None and tensor.shape != shape:
            what = stored if expert is None else f"an expert of {stored}"
            raise StartupError(f"{what} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}")
        return cast(Tensor, tensor)

    def locate(self, name: str) -> tuple[Path, str]:
        """Its file and its name there, for one who will read it."""
        if name not in self._path_of:
            raise StartupError(f"the checkpoint has no tensor {name}, which its config.json calls for")
        self.unread.discard(name)
        return self._path_of[name]

    def unmap(self) -> None:
        """A tensor that is still in use keeps its own file mapped."""
        self._open, self._bytes_read = {}, 0


def _as_module(name: str) -> str:
    if not (bare := _BARE.fullmatch(name)):
        return name
    return f"{bare[1]}.{'weight_scale_inv' if bare[2] == 'scale_inv' else bare[2] or 'weight'}"
