"""Names a block of weights by all that decides its bytes, without reading them."""

import hashlib
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from torch import Tensor

from spillgate.engine.arena import Arena
from spillgate.kernels.checks import Shapes
from spillgate.kernels.interface import Kernels


class Outline(Arena):
    """An arena without memory, which notes what is taken from it."""

    def __init__(self) -> None:
        super().__init__(torch.empty(2**60, dtype=torch.uint8, device="meta"))
        self._taken: list[object] = []

    def take(self, *shape: int, dtype: torch.dtype) -> Tensor:
        self._taken.append((shape, dtype))
        return super().take(*shape, dtype=dtype)

    def digest(self) -> str:
        return _digest([repr(self._taken).encode()])


def stamp_checkpoint(description: Path, weights: list[Path]) -> str:
    """Two fine-tunes have the same headers, and hashing their contents takes seconds. So files go by their identity.

    No write leaves the time of change as it was. The path is left out, as containers mount a folder where they like.
    """
    abouts = [path.stat() for path in weights]
    stamps = [(about.st_ino, about.st_size, about.st_mtime_ns, about.st_ctime_ns) for about in abouts]
    return _digest([description.read_bytes(), repr(stamps).encode()])


@cache
def stamp_code() -> str:
    """The code that fills a block. A daemon may outlive an upgrade, and a checkout changes under one version number."""
    engine = Path(__file__).parent
    patterns = "loading.py", "models/**/*.py", "plugged/*.py", "../kernels/**/*.py"
    sources = sorted(path for pattern in patterns for path in engine.glob(pattern))
    if (native := find_spec("spillgate.kernels.cpu._portable")) and native.origin:
        sources += sorted(Path(native.origin).parent.glob("_*.so"))
    return _digest([f"{torch.__version__} {transformers.__version__}".encode(), *map(Path.read_bytes, sources)])


def stamp_check(kernels: Kernels, shapes: Shapes) -> str:
    """All that decides whether kernels that were compiled beforehand pass their check, on one machine."""
    return _digest([repr((kernels.name, shapes, stamp_code())).encode()])


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()
