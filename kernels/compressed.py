"""The kernels of DeepSeek-V4's attention: a window of rows and compressed entries, each both key and value.

An *entry* stands for a group of `ratio` tokens. The row at position p sees (p + 1) // ratio of them, and it finishes
one if that division leaves nothing over. RoPE here turns neighbouring pairs of a row's last channels.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from spillgate.kernels.formats import Encoding, KVFormat
from spillgate.kernels.types import Batch, Norm, PagedKV, PagedState, Rotary, Selection


@dataclass(frozen=True)
class PagedRows:
    """One layer's window rows (with a ratio of 1), entries or index keys.

    Entry j is in the page of its group's last token, at place j % the page's places.
    """

    kv: PagedKV  # of one head; its values are its keys, so that `resolve` and `fetch` take it as it is
    ratio: int
    page_size: int  # in tokens


@dataclass(frozen=True)
class RowCell:
    """One layer's part of a page of `PagedRows`: all its rows' codes, then all their scales.

    Scales follow the rule that V4.1 was trained with, and nothing is centered or mixed first.
    """

    size: int
    ratio: int
    page_size: int  # it and the ratio are powers of two
    dtype: torch.dtype
    encoding: Encoding = Encoding.PLAIN  # or MXFP8, NVFP4 or MXFP4, if the size is a multiple of 32

    @property
    def places(self) -> int:
        return max(1, self.page_size // self.ratio)

    @property
    def nbytes(self) -> int:
        return -(-self.places * sum(self._row_bytes) // 16) * 16

    def view(self, cells: Tensor, page_starts: Tensor, pages: Tensor, **fields: Any) -> PagedRows:
        """Of uint8 [pages, nbytes], which may have gaps. `fields` are more of `PagedKV`'s."""
        sizes = [self.places * size for size in self._row_bytes]
        codes, *rest = (part.unflatten(1, (1, self.places, -1)) for part in cells[:, : sum(sizes)].split(sizes, 1))
        keys, scales = (codes, rest[0]) if rest else (codes.view(self.dtype), None)
        format = KVFormat(self.encoding.name.lower(), self.encoding, self.encoding, 32 if rest else 1)
        kv = PagedKV(keys, keys, page_starts, pages, format, scales, scales, cell_bytes=self.nbytes, **fields)
        return PagedRows(kv, self.ratio, self.page_size)

    @property
    def _row_bytes(self) -> list[int]:
        if self.encoding is Encoding.PLAIN:
            return [self.size * self.dtype.itemsize]
        return [self.encoding.code_bytes(self.size), self.encoding.scale_bytes(self.size)]


@dataclass(frozen=True)
class Compressor:
    """An entry is the sum over its tokens of value * softmax(gate + bias), with a softmax for each channel."""

    ratio: int
    bias: Tensor | None = None  # float32 [ratio, width], by a token's place in its group
    # Values and gates are then twice as wide as an entry, which also sums the first halves of the group before its own.
    overlaps: bool = False


@dataclass(frozen=True)
class Candidates:
    """The blocks of entries that each row's later indexers choose among."""

    blocks: Tensor  # [rows, count], ascending. A row has as many as it sees, if those are fewer
    size: int  # entries in a block; a power of two


@dataclass(frozen=True)
class Picks:
    """The entries that each row attends to."""

    selection: Selection  # its positions are entries' numbers
    lasts: Tensor  # [rows]: the number of the last entry that the row sees, or -1

    def batch(self, tokens: Batch) -> Batch:
        """For `resolve` and `fetch`, to which entries are then positions."""
        return replace(tokens, rows=replace(tokens.rows, positions=self.lasts))


@dataclass(frozen=True)
class Attending:
    """A layer's settings."""

    rotary: Rotary
    scale: float
    sinks: Tensor  # float32 [heads]
    window: int  # rows that a row sees, its own among them
    query_eps: float | None = None  # if set, each query head is first divided by its RMS
    up_to: Tensor | None = None  # [rows]: the position at which each one's window ends, if not at its own


class CompressedKernels(ABC):
    @abstractmethod
    def store_rows(self, x: Tensor, norm: Norm | None, rotary: Rotary | None, cache: PagedRows, batch: Batch) -> None:
        """Each row that finishes a group is normed, rotated to the group's first position, and cached as its entry.

        `x` may have gaps, and is left as it is. Rows before `stored_from` are not stored.
        """

    @abstractmethod
    def compress(self, out: Tensor, projected: Tensor, compressor: Compressor, paged: PagedState, batch: Batch) -> None:
        """out[i] = the entry that row i finishes, or else zeros. A row of `projected` is its values, then its gates.

        The state is [pages, 2 with overlap or else 1, 3, size]: for the unfinished entry and the one after it, the
        greatest gate so far, the sum of the weights and the weighted sum. `conv` is unused. `projected` may have gaps.
        """

    @abstractmethod
    def score_entries(
        self,
        scores: Tensor,
        queries: Tensor,
        weights: Tensor,
        rotary: Rotary,
        index: PagedRows,
        among: Candidates | None,
        batch: Batch,
        first: int,
    ) -> None:
        """scores[row - first, j] = the sum over heads of weight * relu(rotated query . the j-th key that it sees).

        `scores` is float32 [rows from `first`, context // ratio or more]. With `among`, only keys of the row's blocks
        count. Rotated queries are rounded as the keys were, unless those are plain. Inputs may have gaps between rows.
        """

    @abstractmethod
    def pick_entries(
        self,
        picks: Picks,
        kept: Candidates | None,
        scores: Tensor,
        ratio: int,
        among: Candidates | None,
        batch: Batch,
        first: int,
        scratch: Tensor,
    ) -> None:
        """Fill in `positions` and `lasts` from what `score_entries` wrote. Of equals, the earliest are taken.

        `kept` gets the newest block and those with the best maxima; it never comes with `among`. `scores` is left
        undefined.
        """

    @abstractmethod
    def attend_compressed(
        self,
        out: Tensor,
        out_scales: Tensor | None,
        queries: Tensor,
        how: Attending,
        window: PagedRows,
        entries: PagedRows | None,
        selection: Selection | None,
        batch: Batch,
        scratch: Tensor,
    ) -> None:
        """Rotate the queries, attend to the window, the entries and the sink under one softmax, and rotate back.

        Without a resolved selection a row attends to all the entries that it sees. `out` is [rows, heads, size], and
        may be `queries`, which may have gaps between rows. With `out_scales`, the two are MXFP8's bytes instead.
        """

    def picking_scratch(self, rows: int, blocks: int) -> int:
        """The bytes that `pick_entries` needs for so many rows of scores, each of so many blocks if it keeps any."""
        return 0
