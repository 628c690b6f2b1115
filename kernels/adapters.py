"""A LoRA adapter as kernels read it: a run of tiles, laid through pages that may lie anywhere in a pool.

The run begins with a directory, which has an entry for every product that the model could adapt. An entry gives the
first tile of A and of B, the count of groups of ranks (0 if it is absent), and the scale as a float. A tile is
[RANKS, COLUMNS], padded with zeros. A's tiles go along its inputs, group after group; B's go through the groups, for
one run of outputs after another. So a row reads both from end to end.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spillgate.kernels.types import Rows

RANKS, COLUMNS = 8, 32
TILE = RANKS * COLUMNS
ENTRY_WORDS = 4

# numpy has no bfloat16, so uint16 stands for it. torch would start a second team of threads to convert.
STORED_AS: dict[torch.dtype, Any] = {torch.bfloat16: np.uint16, torch.float16: np.float16, torch.float32: np.float32}


@dataclass(frozen=True)
class Adapters:
    """Which adapter each row of a buffer has."""

    tiles: Tensor  # [pages, the elements of a page's whole tiles]
    words: Tensor  # the same, as int32
    pages: Tensor  # each adapter's, one list after another
    lists: Tensor  # by token: where its adapter's list begins, or -1
    max_rank: int
    tokens: Tensor | None = None  # by row: its token, if that is not the row's own number
    starts: Tensor | None = None  # as in `Routes`, if the rows are sorted by expert
    wave: Tensor | None = None  # by expert: negative for those to leave out

    @classmethod
    def over(cls, pool: Tensor, dtype: torch.dtype, pages: Tensor, lists: Tensor, max_rank: int) -> Self:
        """`pool` is [pages, bytes]."""
        whole = pool[:, : usable_bytes(pool.shape[1], dtype)]
        return cls(whole.view(dtype), whole.view(torch.int32), pages, lists, max_rank)


class AdapterKernels(ABC):
    def adapter_scratch(self, rows: int, parts: int, max_rank: int) -> int:
        """The bytes that `adapt` needs, where each of a row's heads counts as a row."""
        return 0

    @abstractmethod
    def adapt(
        self,
        out: Tensor,
        x: Tensor,
        adapters: Adapters,
        entry: int,
        widths: Sequence[int],
        live: Tensor,
        scratch: Tensor,
    ) -> None:
        """out += scale * B @ A @ x, by each row's adapter. Both are [rows, heads, size], and may have gaps.

        `widths` cuts the outputs into parts. From `entry` on, each head or else each expert has one for every part.
        """

    @abstractmethod
    def adapt_embedding(self, out: Tensor, adapters: Adapters, entry: int, slot_table: Tensor, rows: Rows) -> None:
        """out += scale * B @ the column of A for the row's token. The entry's B must follow its A."""


class Pair(NamedTuple):
    """One entry: out += scale * b.T @ (a @ x). Pairs that have the same array share its tiles."""

    entry: int
    a: NDArray[Any]  # [rank, inputs]
    b: NDArray[Any]  # [rank, outputs]
    scale: float


def usable_bytes(page_bytes: int, dtype: torch.dtype) -> int:
    return page_bytes - page_bytes % (TILE * dtype.itemsize)


class Layout:
    """Where the pairs go. Only their shapes are read until `pack`."""

    def __init__(self, pairs: Sequence[Pair], entries: int, dtype: torch.dtype) -> None:
        self._kind: np.dtype[Any] = np.dtype(STORED_AS[dtype])
        self._directory = np.zeros((entries, ENTRY_WORDS), np.int32)
        self._tiles: int = -(-self._directory.nbytes // (TILE * self._kind.itemsize))
        self._placed: dict[tuple[int, bool], tuple[int, NDArray[Any]]] = {}
        at = [pair.entry for pair in pairs]
        places = [(self._place(a, False), self._place(b, True), -(-len(a) // RANKS)) for _, a, b, _ in pairs]
        self._directory[at, :3] = np.reshape(places, (-1, 3))
        self._directory.view(np.float32)[at, 3] = [pair.scale for pair in pairs]

    def count_pages(self, page_bytes: int) -> int:
        return -(-self._tiles // (page_bytes // (TILE * self._kind.itemsize)))

    def pack(self, page_bytes: int) -> Tensor:
        """[pages, usable bytes]."""
        count = self.count_pages(page_bytes)
        tiles = np.zeros((count * (page_bytes // (TILE * self._kind.itemsize)), RANKS, COLUMNS), self._kind)
        tiles.reshape(-1).view(np.int32)[: self._directory.size] = self._directory.ravel()
        for (_, is_b), (first, matrix) in self._placed.items():
            groups, runs = _tiles_of(matrix)
            if matrix.size < groups * runs * TILE:
                matrix = np.pad(matrix, [(0, -len(matrix) % RANKS), (0, -matrix.shape[1] % COLUMNS)])
            cut = converted(matrix, self._kind).reshape(groups, RANKS, runs, COLUMNS)
            cut = cut.transpose((2, 0, 1, 3) if is_b else (0, 2, 1, 3))
            tiles[first : first + groups * runs].reshape(cut.shape)[:] = cut
        return torch.from_numpy(tiles.view(np.uint8).reshape(count, -1))

    def _place(self, matrix: NDArray[Any], is_b: bool) -> int:
        if (key := (id(matrix), is_b)) not in self._placed:
            groups, runs = _tiles_of(matrix)
            self._placed[key] = self._tiles, matrix
            self._tiles += groups * runs
        return self._placed[key][0]


def converted(values: NDArray[Any], kind: np.dtype[Any]) -> NDArray[Any]:
    """Between the types of STORED_AS."""
    if values.dtype == kind:
        return values
    if values.dtype == np.uint16:
        values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    if kind != np.uint16:
        return values.astype(kind, copy=False)
    rounded = values.astype(np.float32, copy=False).view(np.uint32) + np.uint32(0x8000)
    rounded >>= 16
    return rounded.astype(np.uint16)


def _tiles_of(matrix: NDArray[Any]) -> tuple[int, int]:
    return -(-matrix.shape[0] // RANKS), -(-matrix.shape[1] // COLUMNS)
