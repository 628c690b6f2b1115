"""Experts that do not all fit: the device has slots for some, and a layer runs in waves of those that are in slots."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from spillgate.engine.devices.arena import ALIGNMENT, Arena, endless_arena
from spillgate.kernels.expert_slots import ExpertSlots, Wave
from spillgate.kernels.interface import Kernels
from spillgate.kernels.types import Matrix

_BLOCK = 4096  # bytes, of direct I/O
_INERTIA = 23  # tokens, which gives heat a half-life of 16

# The slots, in the slot table, of the sequences that have a row among some copies. Without it, a lost expert raises.
Users = Callable[[slice], list[int]] | None


class PlannedStack(Protocol):
    """A `StackPlan`."""

    def take(self, take: Callable[..., Tensor], count: int) -> Matrix: ...

    def fill(self, matrix: Matrix, index: int) -> None: ...


class Source(Protocol):
    """The tier below the slots."""

    def fill(self, kernels: Kernels, wave: Wave, users: Users) -> Iterator[None]:
        """Make a wave's loads. It yields whenever `wave.table` has more experts that are ready to run."""


@dataclass(frozen=True)
class CachedLayer:
    """An expert is one record of bytes, in every tier: room for a file's header, then its matrices' planes."""

    name: str
    held: range
    picks: int
    first: int  # its first expert's number among those of all layers
    stacks: Sequence[PlannedStack]

    def __len__(self) -> int:
        return len(self.held)

    @cached_property
    def nbytes(self) -> int:
        arena = endless_arena()
        for stack in self.stacks:
            stack.take(arena.take, 1)
        return -(-(ALIGNMENT + arena.peak) // _BLOCK) * _BLOCK

    def matrices(self, records: Tensor) -> list[Matrix]:
        """Stacks with a matrix in each row of bytes."""
        first = Arena(records[0, ALIGNMENT:])

        def take(count: int, *shape: int, dtype: torch.dtype) -> Tensor:
            plane = first.take(*shape, dtype=dtype)
            return plane.as_strided((count, *shape), (records.stride(0) // dtype.itemsize, *plane.stride()))

        return [stack.take(take, len(records)) for stack in self.stacks]

    def pack(self, index: int, record: Tensor) -> None:
        """From the checkpoint."""
        for stack, matrix in zip(self.stacks, self.matrices(record.zero_()[None]), strict=True):
            stack.fill(matrix[0], index)


class ExpertCache:
    """Layers join it as they are built. It can run them once it has been given slots and a source."""

    slots: ExpertSlots
    source: Source

    def __init__(self) -> None:
        self.layers: list[CachedLayer] = []
        self.experts = 0
        self.last_block: object = None  # that was built, which the next tells of itself
        self.least_slots = 0  # that any step will find usable, so recordings have waves enough

    def add(self, name: str, held: range, picks: int, stacks: Sequence[PlannedStack]) -> CachedLayer:
        self.layers.append(layer := CachedLayer(name, held, picks, self.experts, stacks))
        self.experts += len(held)
        return layer

    @property
    def slot_bytes(self) -> int:
        return max(layer.nbytes for layer in self.layers)

    @property
    def widest(self) -> int:
        """The most experts of a layer."""
        return max(map(len, self.layers))

    @property
    def fewest_slots(self) -> int:
        """For a token's experts in one layer, and as many for the next."""
        return min(self.experts, 2 * max(layer.picks for layer in self.layers))

    def outline(self, slots: int) -> int:
        """Lay so many out without memory, which is enough to trace a step. Returns the bytes of their books."""
        books = endless_arena()
        self.lay_out(books, endless_arena().take(slots * self.slot_bytes, dtype=torch.uint8))
        return books.peak

    def lay_out(self, books: Arena, memory: Tensor) -> None:
        self.slots = ExpertSlots.take(books.take, memory.view(-1, self.slot_bytes), self.experts, self.widest)
        self.table = books.take(self.widest, dtype=torch.int32)
        self.least_slots = min(len(self.slots.memory), self.widest)
        self._matrices = {layer.first: layer.matrices(self.slots.memory) for layer in self.layers}

    def matrices(self, layer: CachedLayer) -> list[Matrix]:
        return self._matrices[layer.first]

    def waves(
        self, kernels: Kernels, layer: CachedLayer, starts: Tensor, copies: int, guess: Tensor | None, users: Users
    ) -> Iterator[Tensor]:
        """Tables from expert to slot. Each expert that has copies is in one of them."""
        count, table = -(-min(len(layer), copies) // self.least_slots), self.table[: len(layer)]
        for number in range(1, count + 1):
            wave = Wave(
                table, starts, layer.first, number == 1, _INERTIA * layer.picks, guess if number == count else None
            )
            kernels.resolve_experts(self.slots, wave)
            for _ in self.source.fill(kernels, wave, users):
                yield table
