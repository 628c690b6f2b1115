"""Names a block of weights by all that decides its bytes, or by those bytes."""

import hashlib
import os
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from spillgate.kernels.interface import Kernels
from spillgate.kernels.shapes import Shapes

_SAMPLES, _SAMPLE_BYTES = 64, 4096
_ROW_BYTES = 8 * 8191  # a prime number of words, so that no tensor's rows fall in with it


def checksum(memory: Tensor) -> str:
    """Of its sums by row and by column, which a device takes as fast as it reads. It is no proof against forgery."""
    whole = len(memory) // _ROW_BYTES * _ROW_BYTES
    words = memory[:whole].view(torch.int64).view(-1, _ROW_BYTES // 8)
    return _digest(part.cpu().numpy().tobytes() for part in (words.sum(0), words.sum(1), memory[whole:]))


def stamp_samples(paths: list[Path]) -> str:
    """Two fine-tunes have the same headers, and hashing them takes seconds. So this takes samples."""
    return _digest(piece for path in paths for piece in _sample(path, -(-_SAMPLES // len(paths))))


def stamp_contents(description: Path, weights: list[Path]) -> str:
    abouts = [(about.st_size, about.st_mtime_ns) for about in map(Path.stat, weights)]
    return _digest([description.read_bytes(), repr(abouts).encode(), stamp_samples(weights).encode()])


def stamp_inodes(weights: list[Path]) -> str:
    """No write leaves the time of change as it was. The path is left out, as containers mount a folder where they like.

    It is not enough alone: images that are built reproducibly give like files the same inodes and times.
    """
    return _digest([repr([(about.st_ino, about.st_ctime_ns) for about in map(Path.stat, weights)]).encode()])


@cache
def stamp_code() -> str:
    """All of our code. A daemon may outlive an upgrade, and a checkout changes under one version number."""
    engine = Path(__file__).parents[1]
    sources = sorted(path for folder in (engine, engine.with_name("kernels")) for path in folder.rglob("*.py"))
    if (native := find_spec("spillgate.kernels.cpu._portable")) and native.origin:
        sources += sorted(Path(native.origin).parent.glob("_*.so"))
    return _digest([f"{torch.__version__} {version('transformers')}".encode(), *map(Path.read_bytes, sources)])


def stamp_check(kernels: Kernels, shapes: Shapes) -> str:
    """All that decides whether kernels that were compiled beforehand pass their check, on one machine."""
    return _digest([repr((kernels.name, shapes, stamp_code())).encode()])


def _sample(path: Path, count: int) -> list[bytes]:
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        # Steps of the golden ratio never fall in with the period of the layers.
        return [os.pread(file.fileno(), _SAMPLE_BYTES, int(at * 0.618034 % 1 * size)) for at in range(1, count + 1)]


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()
