"""The blocks ask for every family's tensors by one set of names. This finds them in a checkpoint that has others."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from spillgate.engine.checkpoints.checkpoint import Checkpoint, RandomCheckpoint, SafetensorsCheckpoint
from spillgate.engine.checkpoints.mapped import MappedRows
from spillgate.engine.checkpoints.unpacking import Bits, Weight, rows_of
from spillgate.engine.errors import StartupError

EXPERT = re.compile(r"(?<=\.experts\.)\d+")


@dataclass(frozen=True)
class Rename:
    """Replaces whole words of a name. ^ is its start, and * an expert: if `theirs` has none, it stacks them all."""

    ours: str
    theirs: str
    runs: tuple[int, ...] = (1,)  # the stored rows are runs of these lengths, over and over,
    run: int = 0  # and these runs are ours
    transposed: bool = False  # unless it is quantized

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(rf"\b{self.ours.replace('.', '[.]').replace('*', '([0-9]+)')}\b")


def split(theirs: str, ours: dict[str, int], transposed: bool = False) -> list[Rename]:
    """One stored module holds several of ours, which take turns with so many rows each."""
    return [Rename(name, theirs, tuple(ours.values()), run, transposed) for run, name in enumerate(ours)]


@dataclass(frozen=True)
class Place:
    name: str
    expert: int | None = None
    cut: Rename = Rename("", "")

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[0] // self.cut.runs[self.cut.run] * sum(self.cut.runs), *shape[1:]

    def rows(self, stored: int) -> Tensor | slice:
        runs, run = self.cut.runs, self.cut.run
        if len(runs) == 1:
            return slice(None)
        ours = slice(sum(runs[:run]), sum(runs[: run + 1]))
        return ours if stored == sum(runs) else torch.arange(stored).view(-1, sum(runs))[:, ours].flatten()


class Renamed:
    """Renames apply in their order, and each is left out if the tensor cannot be found with it.

    So one list serves all the layouts that a family is published in: quantizers, for one, tend to unstack experts.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._renames: Sequence[Rename] = ()
        self._bits: dict[str, Bits] = {}  # they are asked for several times, and there may be 70,000 experts
        self._checkpoint = checkpoint
        self._latest: tuple[tuple[str, int | None], Weight] | None = None  # its parts are asked for one after another

    @property
    def renames(self) -> Sequence[Rename]:
        return self._renames

    @renames.setter
    def renames(self, renames: Sequence[Rename]) -> None:
        self._renames, self._bits = renames, {}

    def __contains__(self, name: str) -> bool:
        return self.find(name).name in self._checkpoint

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        place = self.find(name)
        stored = place.stored_shape(shape)
        return self._checkpoint.read(place.name, stored, place.expert)[place.rows(stored[0])]

    def read_indices(self, name: str, *shape: int) -> Tensor:
        return self._checkpoint.read_indices(self.find(name).name, *shape)

    def map_rows(self, name: str) -> MappedRows | None:
        """None for random weights."""
        if isinstance(self._checkpoint, RandomCheckpoint):
            return None
        return cast(SafetensorsCheckpoint, self._checkpoint).map_rows(self.find(name).name)

    def stored_bits(self, module: str) -> Bits:
        if isinstance(self._checkpoint, RandomCheckpoint):  # a layer's first expert speaks for the others
            module = EXPERT.sub("0", module)
        if module not in self._bits:
            self._bits[module] = self._checkpoint.stored_bits(self.find(f"{module}.weight").module)
        return self._bits[module]

    def read_matrix(self, module: str, shape: tuple[int, int]) -> Weight:
        place = self.find(f"{module}.weight")
        (outputs, inputs), key = place.stored_shape(shape), (place.name, place.expert)
        if self._latest and self._latest[0] == key:
            whole = self._latest[1]
        elif place.cut.transposed and not self._checkpoint.stored_bits(place.module):
            whole = self._read_transposed(place, outputs, inputs)
        else:
            whole = self._checkpoint.read_matrix(place.module, (outputs, inputs), place.expert)
        self._latest = (key, whole) if outputs != shape[0] else None
        return rows_of(whole, place.rows(outputs))

    def _read_transposed(self, place: Place, outputs: int, inputs: int) -> Tensor:
        """transformers saves some such stacks the usual way round, and tells them apart by their shapes."""
        try:
            return self._checkpoint.read(place.name, (inputs, outputs), place.expert).T.contiguous()
        except StartupError:
            with suppress(StartupError):
                return self._checkpoint.read(place.name, (outputs, inputs), place.expert)
            raise

    def find(self, name: str) -> Place:
        """If it is nowhere, the likeliest place."""
        places = self._places(Place(name), 0)
        likeliest = next(places)
        if isinstance(self._checkpoint, RandomCheckpoint):  # it takes any name
            return likeliest
        return next((place for place in chain([likeliest], places) if place.name in self._checkpoint), likeliest)

    def _places(self, place: Place, first: int) -> Iterator[Place]:
        for index, rename in enumerate(self._renames[first:], first):
            if match := rename.pattern.search(place.name):
                number = match[1] if "*" in rename.ours else ""
                moved = replace(place, name=rename.pattern.sub(rename.theirs.replace("*", number), place.name, 1))
                if number and "*" not in rename.theirs:
                    moved = replace(moved, expert=int(number))
                if len(rename.runs) > 1 or rename.transposed:
                    moved = replace(moved, cut=rename)
                yield from self._places(moved, index + 1)
        yield place
