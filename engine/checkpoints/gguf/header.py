"""The settings and the table of tensors that a GGUF file begins with.

The gguf package's reader wants the whole file at hand, and takes seconds over a vocabulary. This one reads a stream.
"""

import math
import struct
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

from spillgate.engine.errors import StartupError

Opener = Callable[[str], AbstractContextManager[BinaryIO]]

_LARGEST = 256 << 20  # bytes of a header; one with 262,144 tokens and their merges has 16 MiB
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # struct's letters, by type
_STRING, _ARRAY = 8, 9


class Entry(NamedTuple):
    type: str  # such as Q4_K
    shape: tuple[int, ...]  # outermost first, as torch has it
    part: int  # of a model that is split into files
    start: int
    nbytes: int


@dataclass(frozen=True)
class Header:
    settings: dict[str, Any]
    tensors: dict[str, Entry]
    factors: dict[str, list[float]]  # the tensors that only scale RoPE's frequencies, which a config states


def read_header(names: list[str], open: Opener) -> Header:
    """`names` are a model's files in their order. The first has the settings."""
    header = Header({}, {}, {})
    for part, name in enumerate(names):
        with open(name) as file:
            try:
                _read_part(_Stream(file), part, header)
            except (ValueError, KeyError, TypeError, OverflowError, RecursionError, struct.error) as error:
                cause = error if isinstance(error, ValueError) else "its header is damaged"
                raise StartupError(f"cannot read {name}: {cause}") from error
    if (count := header.settings.get("split.count") or 1) != len(names):
        raise StartupError(
            f"{names[0]} is one of {count} files, whose names must end in -00001-of-00002.gguf and so on"
        )
    return header


def _read_part(stream: "_Stream", part: int, header: Header) -> None:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType  # it takes longer than all the rest

    if (magic := stream.file.read(4)) != b"GGUF":
        raise ValueError("it is only a Git LFS pointer; run `git lfs pull`" if magic == b"vers" else "it is no GGUF")
    version, tensor_count, setting_count = stream.numbers("IQQ")
    if version not in (2, 3):
        raise ValueError("it is big-endian" if version >> 16 else f"GGUF version {version} is not supported")
    settings = {stream.string(): stream.value(*stream.numbers("I")) for _ in range(setting_count)}
    table: list[Any] = [
        (stream.string(), stream.array("Q", *stream.numbers("I")), *stream.numbers("IQ")) for _ in range(tensor_count)
    ]
    data = stream.file.tell() + -stream.file.tell() % (settings.get("general.alignment") or 32)
    header.settings.update(settings if part == 0 else {})
    for name, sizes, code, offset in table:
        if code not in GGML_QUANT_SIZES:
            raise ValueError(f"{name} has the type {code}, which the gguf package does not know")
        kind, (block, block_bytes) = GGMLQuantizationType(code).name, GGML_QUANT_SIZES[code]
        if not sizes or 0 in sizes or sizes[0] % block:
            raise ValueError(f"{name} is not made of whole blocks of {kind}")
        if name.startswith("rope_") and kind == "F32":
            stream.file.seek(data + offset)
            header.factors[name] = stream.array("f", sizes[0])
        else:
            nbytes = math.prod(sizes) // block * block_bytes
            header.tensors[name] = Entry(kind, tuple(reversed(sizes)), part, data + offset, nbytes)


class _Stream:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self._left = file, _LARGEST

    def numbers(self, letters: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{letters}", self._take(struct.calcsize(f"<{letters}")))

    def array(self, letter: str, count: int) -> list[Any]:
        return list(self.numbers(f"{count}{letter}"))

    def string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.numbers(_NUMBERS[kind])[0]
        kind, count = self.numbers("IQ")
        return self.array(_NUMBERS[kind], count) if kind in _NUMBERS else [self.value(kind) for _ in range(count)]

    def _take(self, count: int) -> bytes:
        self._left -= count
        if self._left < 0:
            raise ValueError(f"its header is damaged, or larger than {_LARGEST >> 20} MiB")
        if len(taken := self.file.read(count)) < count:
            raise ValueError("its header is truncated; delete it and get it again")
        return taken
