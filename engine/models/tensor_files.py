"""A checkpoint's safetensors files, as one set of named tensors."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from spillgate.engine.errors import StartupError

# What is read from a mapped file stays in our resident set, so files are mapped anew after this many bytes. Not after
# every tensor: opening one parses its whole header, and a mixture of experts lists thousands of tensors there.
_REMAP_AFTER = 64 << 20


class TensorFiles:
    def __init__(self, paths: list[Path]) -> None:
        self._path_of: dict[str, Path] = {}
        for path in paths:
            if not path.exists():
                raise StartupError(f"{path} is missing; weights must be safetensors, as pickled ones are never loaded")
            try:
                with safe_open(path, "pt") as file:
                    self._path_of |= dict.fromkeys(file.keys(), path)
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is truncated or damaged ({error}); delete it and get it again") from error
        self.unread = set(self._path_of)
        self._open: dict[Path, Any] = {}
        self._bytes_read = 0

    def __contains__(self, name: str) -> bool:
        return name in self._path_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._path_of)

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if not (path := self._path_of.get(name)):
            raise StartupError(f"the checkpoint has no tensor {name}, which its config.json calls for")
        if path not in self._open:
            self._open[path] = safe_open(path, "pt")
        tensor: Tensor = self._open[path].get_tensor(name)
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _REMAP_AFTER:
            self.unmap()
        if shape is not None and tensor.shape != shape:
            raise StartupError(f"{name} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}")
        self.unread.discard(name)
        return tensor

    def unmap(self) -> None:
        """A tensor that is still in use keeps its own file mapped."""
        self._open, self._bytes_read = {}, 0
