"""The records that kernels take: views of weights, rows and caches, and the settings of a layer."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum, auto
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spillgate.kernels.blocks import BlockFormat
from spillgate.kernels.formats import PLAIN, Cell, KVFormat


@dataclass(frozen=True)
class Matrix:
    """A weight of `outputs` rows, in the layout that its back end's `pack` chose. A stack has a leading axis."""

    data: Tensor
    outputs: int
    # A quantized one has `Quantized.words` for its data, and zeros only if it has 4 bits. All are laid out alike.
    # FP8 has e4m3 for its data, and a row of scales for each block of outputs.
    scales: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None  # as `Quantized` has it
    form: BlockFormat | None = None  # with one, the planes are those of `Blocks`
    factors: Tensor | None = None
    tops: Tensor | None = None
    # If its outputs are in several forms, a matrix for each run of them. Its own data is then the first one's.
    parts: tuple["Matrix", ...] = ()

    @classmethod
    def fuse(cls, parts: Sequence["Matrix"]) -> "Matrix":
        """One matrix with all their outputs."""
        outputs = sum(part.outputs for part in parts)
        return parts[0] if len(parts) == 1 else Matrix(parts[0].data, outputs, parts=tuple(parts))

    @property
    def fp8(self) -> bool:
        return self.data.dtype == torch.float8_e4m3fn

    @property
    def planes(self) -> dict[str, Tensor]:
        return {name: plane for name, plane in vars(self).items() if isinstance(plane, Tensor)}

    def split(self, out: Tensor, bias: Tensor | None) -> Iterator[tuple[Tensor, "Matrix", Tensor | None]]:
        """Each part, with its columns of a product's output and bias."""
        start = 0
        for part in self.parts:
            columns = slice(start, start := start + part.outputs)
            yield out[..., columns], part, None if bias is None else bias[..., columns]

    def __getitem__(self, index: int | None) -> Self:
        planes: dict[str, Any] = {name: plane[index] for name, plane in self.planes.items()}
        return replace(self, **planes, parts=tuple(part[index] for part in self.parts))


@dataclass(frozen=True)
class Rows:
    """Which token of which sequence each row of a buffer stands for."""

    live: Tensor  # [1]: how many leading rows are real; may exceed the buffer
    slots: Tensor  # [rows]: the sequence's row of the slot table
    positions: Tensor  # [rows]

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.live, self.slots[rows], self.positions[rows])


@dataclass(frozen=True)
class Batch:
    """A step's tokens. Each sequence has one run of rows, at consecutive positions."""

    rows: Rows
    sequences: Tensor  # [rows]: the row's sequence, counted within this batch
    row_starts: Tensor  # [sequences + 1]: where each run begins


@dataclass(frozen=True)
class Stripe:
    """The positions that leave `rank` when they are divided by `count`, a power of two."""

    rank: int = 0
    count: int = 1

    def held(self, length: int) -> int:
        """How many of a context's positions are in it."""
        return (length - self.rank + self.count - 1) // self.count


@dataclass(frozen=True)
class PagedKV:
    """One layer's cache. Sequence i of the batch owns pages[page_starts[i] : page_starts[i + 1]]."""

    keys: Tensor  # [pages, kv heads, page size, head size]; only the first axis may have gaps
    values: Tensor
    page_starts: Tensor
    pages: Tensor
    # In a quantized format the last axis is a row's bytes, and the four planes have the same gaps.
    format: KVFormat = PLAIN
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None
    key_centers: Tensor | None = None  # float32 [kv heads, head size]
    _: KW_ONLY
    # The next two are for caches that are read row by row. There, a layer's planes are one cell in each page.
    cell_bytes: int = 0
    # The same layer in the host pool. An entry of `pages` may then be ~(a host page), and such a sequence's entries
    # end with the pages of its hot buffer.
    host: "PagedKV | None" = None
    # If set, a row sees only so many positions, its own among them. Entries of `pages` that lie wholly before the
    # window of a run's first row may name any page.
    window: int = 0
    chunked: bool = False  # the window does not slide: it begins anew at each multiple of its size
    read_only: bool = False  # another layer stores the rows, so `rope_and_cache` is given only queries
    # Positions, by the batch's sequence. No row sees one before the first, and pages that end there may be any page.
    seen_from: Tensor | None = None
    stored_from: Tensor | None = None  # `rope_and_cache` writes no row before this one
    # It holds only these positions, one after another, and has no window. Rows at others are not stored.
    stripe: Stripe = Stripe()

    @classmethod
    def of_cells(cls, cell: Cell, cells: Tensor, page_starts: Tensor, pages: Tensor) -> Self:
        keys, values, *scales = cell.planes(cells)
        key_scales, value_scales = scales or (None, None)
        return cls(keys, values, page_starts, pages, cell.format, key_scales, value_scales, cell_bytes=cell.nbytes)

    @property
    def planes(self) -> list[Tensor]:
        return [each for each in (self.keys, self.values, self.key_scales, self.value_scales) if each is not None]

    @property
    def page_size(self) -> int:
        """In positions."""
        return self.keys.shape[2] * self.stripe.count

    def query_heads(self, qkv: Tensor, values: Tensor | None) -> int:
        """How many are among the heads that `rope_and_cache` is given."""
        return qkv.shape[1] - self.keys.shape[1] * (0 if self.read_only else 2 if values is None else 1)


@dataclass(frozen=True)
class PagedState:
    """One recurrent layer's states, in float32. Only their first axis may have gaps.

    In a step, a page is the target of at most one row, and then the source of no sequence but that row's own.
    """

    conv: Tensor  # [pages, taps - 1, channels]: the convolution's latest inputs, oldest first
    state: Tensor  # [pages, heads, key size, value size]
    sources: Tensor  # by the batch's sequence: the page that its run starts from, or -1 for zeros
    targets: Tensor  # [rows]: the page that gets the state after this row, or -1


@dataclass(frozen=True)
class PagedIndex:
    """One layer's small stand-ins for its keys. Selecting scans them all, so they stay on the device."""

    keys: Tensor  # an indexer's: [pages, 1, page size, size]; summaries: int32 [pages, kv heads, words, page size]
    page_starts: Tensor
    pages: Tensor
    scales: Tensor | None = None  # of summaries: bfloat16 [pages, kv heads, page size]
    centers: Tensor | None = None  # float32 [kv heads, head size]


@dataclass(frozen=True)
class MlaShape:
    """Latent attention's sizes. The rotated part of its keys is as long as an ordinary head."""

    heads: int
    rank: int
    unrotated: int  # the rest of a key, and
    value_size: int  # a value, as they are once the latent is expanded
    interleaved: bool


@dataclass(frozen=True)
class Indexer:
    """The sizes of the small attention that selects for a sparse one. Its heads share one key."""

    heads: int
    size: int
    interleaved: bool


@dataclass(frozen=True)
class Recurrent:
    """A recurrent layer's sizes. Neighbouring heads share their queries and keys."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int  # of its convolution
    delta: bool  # a gated delta net, or else Mamba-2

    @property
    def channels(self) -> int:
        """Those that are convolved: the queries', the keys' and the values'."""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size


@dataclass(frozen=True)
class Recurrence:
    """A recurrent layer's own numbers, each float32 [heads]."""

    rates: Tensor  # negative: -exp(A_log)
    step_bias: Tensor
    skips: Tensor | None = None  # how much of a value goes straight to the output: Mamba's D


@dataclass(frozen=True)
class Signals:
    """What each row feeds to a recurrence. All may have gaps between rows."""

    queries: Tensor  # [rows, key heads, key size]: Mamba's C
    keys: Tensor  # the same: its B
    values: Tensor  # [rows, heads, value size]: its x
    steps: Tensor  # [rows, heads]: its dt, or a delta net's a
    strengths: Tensor | None = None  # [rows, heads]: a delta net's b


@dataclass(frozen=True)
class Selection:
    """What each row attends to. All are [rows, size], and a row at position p uses at most p + 1 entries."""

    positions: Tensor  # ascending
    rows: Tensor  # where each is: page * page size + place on the device, or ~(the same) on the host
    sources: Tensor  # the host row to fetch into that row first, or -1
    window: Tensor  # uint8 [cells, cell bytes], in which a back end may stage host pages
    # For a cache's stripe, `resolve` keeps only its positions, numbers them within it, and counts them here.
    counts: Tensor | None = None  # [rows]

    @property
    def size(self) -> int:
        return self.positions.shape[1]


@dataclass(frozen=True)
class HotBuffers:
    """The books of every slot's hot buffer, for the layers that share one selection. Zeros mean an empty buffer."""

    state: Tensor  # [slots, 2, size]: each entry's position + 1; then the entries, oldest first, less 0, 1, 2, ...
    counts: Tensor  # [3]: rows that were resident, were hits and were misses; they wrap around

    @property
    def size(self) -> int:
        return self.state.shape[2]


class Launch(Enum):
    """How a step's kernels reach the device."""

    EAGER = auto()
    RECORDED = auto()
    DECODES = auto()  # recorded too, but only ever replayed on runs of a few rows


@dataclass(frozen=True)
class AttentionPlan:
    """The host's knowledge of the next `attend` calls on one cache group. The arrays cover live sequences only."""

    rows: int  # in the buffers, padding included
    launch: Launch  # of the calls, or of the recording that they are about to be part of
    heads: int
    scale: float
    cap: float  # as in `Softmax`
    kv: PagedKV  # any layer of the group
    row_starts: NDArray[np.int32]
    page_starts: NDArray[np.int32]
    lengths: NDArray[np.int32]  # of each context, this step's tokens included; it ends in the sequence's last page


@dataclass(frozen=True)
class Norm:
    """RMS normalization. The weight may be float32 whatever the activations are, as a folded 1 + weight needs."""

    weight: Tensor
    eps: float
    update_scale: float = 1.0  # for `add_rms_norm`, like
    stream_scale: Tensor | None = None  # this float32 [1], which multiplies the sum of the residual and an update


@dataclass(frozen=True)
class Rotary:
    """RoPE on a head's leading channels, which pairs each in their first half with its twin in the second."""

    frequencies: Tensor  # float32 [rotated channels / 2]
    scale: float  # multiplies the rotated channels
    interleaved: bool = False  # pair neighbours instead
    # The rest are for `rope_and_cache` alone.
    ramp: float = 0.0  # queries are multiplied by 1 + ramp * log(1 + (position + 1) // ramp_span)
    ramp_span: int = 1
    long_frequencies: Tensor | None = None  # LongRoPE's other set, for
    is_long: Tensor | None = None  # each of the batch's sequences where this is not 0
    axes: Tensor | None = None  # int32: by which of three positions each frequency turns,
    shifts: Tensor | None = None  # and what is added to a row's position on each: [3, at least the rows]


@dataclass(frozen=True)
class Softmax:
    """How attention departs from a plain softmax."""

    sinks: Tensor | None = None  # float32 [heads]: one more logit, which is not capped and has no value
    cap: float = 0.0  # if set, a scaled logit x becomes cap * tanh(x / cap)


@dataclass(frozen=True)
class Activation:
    """min(gate * sigmoid(slope * gate + cubic * gate**3), ceiling) * (clamp(up, -up_limit, up_limit) + up_offset)."""

    slope: float = 1.0
    cubic: float = 0.0
    ceiling: float = math.inf
    up_limit: float = math.inf
    up_offset: float = 0.0

    @classmethod
    def tanh_gelu(cls) -> Self:
        return cls(slope=math.sqrt(8 / math.pi), cubic=math.sqrt(8 / math.pi) * 0.044715)

    @classmethod
    def clamped(cls, limit: float) -> Self:
        """Step's, which clamps after the SiLU."""
        return cls(ceiling=limit, up_limit=limit)

    @classmethod
    def offset(cls, slope: float, limit: float) -> Self:
        """gpt-oss's. It clamps before the SiLU, which only rises from there on, so a ceiling does the same."""
        return cls(slope=slope, ceiling=limit / (1 + math.exp(-slope * limit)), up_limit=limit, up_offset=1.0)


@dataclass(frozen=True)
class Router:
    """How a row's logits become its experts. An expert's merit is its score plus its bias, and the best are picked."""

    sigmoid: bool = False  # scores are the logits' sigmoids, or else their softmax
    bias: Tensor | None = None  # float32 [experts]
    groups: int = 1  # equal runs of experts, each worth the sum of its two best merits
    open_groups: int = 1  # only so many of the worthiest are picked from
    normalize: bool = False  # a pick's share is its score, over the sum of the picks' scores if this is set,
    scale: float = 1.0  # times this,
    gains: Tensor | None = None  # and times its expert's among these, which are float32
    root_softplus: bool = False  # scores are sqrt(softplus(logit)) instead
    given: bool = False  # `picks` is filled in already, and only their shares are wanted


@dataclass(frozen=True)
class Routes:
    """Each row's experts, and where its copies for them stand once all copies are sorted by expert, then by row."""

    picks: Tensor  # [rows, picks], best first
    shares: Tensor  # float32 [rows, picks]
    places: Tensor  # [rows, picks]
    sources: Tensor  # [rows * picks]: the row that each copy is of
    starts: Tensor  # [experts + 1]: where each expert's copies begin

    @classmethod
    def take(cls, take: Callable[..., Tensor], rows: int, picks: int, experts: int) -> Self:
        ints = [take(*shape, dtype=torch.int32) for shape in [(rows, picks)] * 2 + [(rows * picks,), (experts + 1,)]]
        return cls(ints[0], take(rows, picks, dtype=torch.float32), *ints[1:])

    @property
    def live(self) -> Tensor:
        """How many copies are real."""
        return self.starts[-1:]
