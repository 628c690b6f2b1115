"""The one interface that every back end implements, and the records that its kernels take.

Kernels write into buffers that they are given and return nothing. A recorded step is replayed on fewer rows than
its buffers hold, so every kernel takes the live row count as a tensor. Rows past it are padding: they hold garbage,
their outputs are undefined, and they never reach the KV cache or the slot table. Index tensors are int32.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum, auto
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spillgate.kernels.fast_paths import FastPaths
from spillgate.kernels.formats import PLAIN, Cell, KVFormat
from spillgate.kernels.quantized import MXFP4, Form, Quantized, quantize
from spillgate.kernels.tracing import trace


@dataclass(frozen=True)
class Matrix:
    """A weight of `outputs` rows, in the layout that its back end's `pack` chose. A stack has a leading axis."""

    data: Tensor
    outputs: int
    # A quantized one has `Quantized.words` for its data, and zeros only if it has 4 bits. All are laid out alike.
    # MXFP4 has its published bytes: words of codes, and uint8 scales. FP8 has e4m3 for its data, and a row of scales
    # for each block of outputs.
    scales: Tensor | None = None
    zeros: Tensor | None = None

    @property
    def mxfp4(self) -> bool:
        return self.scales is not None and self.scales.dtype == MXFP4.scale_dtype

    @property
    def fp8(self) -> bool:
        return self.data.dtype == torch.float8_e4m3fn

    def __getitem__(self, index: int | None) -> Self:
        scales, zeros = (None if plane is None else plane[index] for plane in (self.scales, self.zeros))
        return replace(self, data=self.data[index], scales=scales, zeros=zeros)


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
    # Positions, by the batch's sequence. No row sees one before the first, and pages that end there may be any page.
    seen_from: Tensor | None = None
    stored_from: Tensor | None = None  # `rotate_and_store` writes no row before this one

    @classmethod
    def of_cells(cls, cell: Cell, cells: Tensor, page_starts: Tensor, pages: Tensor) -> Self:
        keys, values, *scales = cell.planes(cells)
        key_scales, value_scales = scales or (None, None)
        return cls(keys, values, page_starts, pages, cell.format, key_scales, value_scales, cell_bytes=cell.nbytes)

    @property
    def planes(self) -> list[Tensor]:
        return [each for each in (self.keys, self.values, self.key_scales, self.value_scales) if each is not None]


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
class Latent:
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
    update_scale: float = 1.0  # for `add_norm`


@dataclass(frozen=True)
class Rotary:
    """RoPE on a head's leading channels, which pairs each in their first half with its twin in the second."""

    frequencies: Tensor  # float32 [rotated channels / 2]
    scale: float  # multiplies the rotated channels
    interleaved: bool = False  # pair neighbours instead; only the latent and indexer kernels can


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
    scale: float = 1.0  # times this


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


Replay = Callable[[], None]


class UnavailableError(Exception):
    """A back end is not installed, or does not cover this device or model. That is no fault in it."""


class Kernels(ABC):
    """A back end. Its abstract methods are the kernels. A recorded step may use only them, and `call`."""

    name: str
    capturable = False  # whether its kernels never wait for the device, as a CUDA Graph demands
    scored_rows = 16  # how many rows' contexts to score at a time, for a selection
    stages_host_pages = False  # whether a selection needs a window
    specializes = False  # whether it compiles kernels for each shape of a matrix, and picks tiles by a step's size
    records_decodes = False  # whether decodes deserve recordings of their own
    row_multiple = 1  # that an eager step is best padded to

    def __init__(self) -> None:
        self.fast_paths = FastPaths()

    @property
    def keeps_fp8(self) -> bool:
        """Whether it takes FP8 weights as they were published."""
        return False

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type of activations, norm weights and biases for a model whose matrices and KV are `dtype`."""
        return dtype

    def packed_shape(self, outputs: int, inputs: int) -> tuple[int, ...]:
        return outputs, inputs

    def pack(self, matrix: Matrix, weight: Tensor) -> None:
        """Fill `matrix` from a host tensor of shape [outputs, inputs]."""
        matrix.data.copy_(weight)

    def take_stack(
        self, take: Callable[..., Tensor], count: int, outputs: int, inputs: int, form: Form | torch.dtype
    ) -> Matrix:
        """Memory for so many matrices."""

        def plane(columns: int, dtype: torch.dtype) -> Tensor:
            return take(count, *self.packed_shape(outputs, columns), dtype=dtype)

        if not isinstance(form, Form):
            return Matrix(plane(inputs, form), outputs)
        if form.is_float:
            scales = take(count, outputs // form.block_rows, inputs // form.group, dtype=form.scale_dtype)
            return Matrix(plane(inputs, torch.float8_e4m3fn), outputs, scales)
        words, scales = plane(inputs * form.bits // 32, torch.int32), plane(inputs // form.group, form.scale_dtype)
        has_zeros = form.bits == 4 and form != MXFP4
        return Matrix(words, outputs, scales, plane(inputs // form.group, torch.uint8) if has_zeros else None)

    def pack_mxfp4(self, matrix: Matrix, blocks: Tensor, scales: Tensor) -> None:
        """From the published bytes: [outputs, inputs / 32, 16] and [outputs, inputs / 32]."""
        assert matrix.scales is not None
        self.pack(Matrix(matrix.data, matrix.outputs), blocks.flatten(1).contiguous().view(torch.int32))
        self.pack(Matrix(matrix.scales, matrix.outputs), scales)

    def pack_quantized(self, matrix: Matrix, weight: Quantized) -> None:
        if matrix.fp8:
            assert matrix.scales is not None
            matrix.data.view(torch.uint8).copy_(weight.codes)
            matrix.scales.copy_(weight.scales[:: matrix.outputs // len(matrix.scales)])
            return
        for plane, values in (
            (matrix.data, weight.words()),
            (matrix.scales, weight.scales),
            (matrix.zeros, weight.zeros),
        ):
            if plane is not None:
                self.pack(Matrix(plane, matrix.outputs), values)

    def quantize(self, weight: Tensor, form: Form) -> Quantized:
        """Some rows at a time, as the search keeps several float32 copies of them."""
        parts = [quantize(rows, form) for rows in weight.split(max(1, 2**24 // weight.shape[1]))]
        return Quantized.concatenate(parts)

    def attention_scratch(self, rows: int, heads: int, head_size: int, kv_heads: int = 0) -> int:
        """The bytes that `attend` needs. Like the other scratches, it never shrinks as `rows` grows.

        `kv_heads` is for a layer that has another number than the shapes that the back end was loaded for.
        """
        return 0

    def product_scratch(self, rows: int, inputs: int, weight: Matrix, dtype: torch.dtype) -> int:
        """The bytes that let `linear` or `grouped_linear` be as quick as it can, on rows of `dtype`."""
        return 0

    def loose_bytes(self, rows: int, weights: Matrix, dtype: torch.dtype) -> int:
        """What `grouped_linear` may allocate by itself, in an eager step."""
        return 0

    def parts_scratch(self, value_size: int = 0) -> int:
        """The bytes for the latent and sparse kernels that split a context. Those that attend give a value's size."""
        return 0

    def recurrence_scratch(self, rows: int, sizes: Recurrent) -> int:
        """The bytes that `recur` needs."""
        return 0

    def resolve_scratch(self, rows: int, context: int, hot_rows: int) -> int:
        """The bytes that `resolve` needs."""
        return 0

    def sampling_scratch(self, rows: int, vocab_size: int) -> int:
        """The bytes that `sample` and `score` each need."""
        return 0

    def launch_for(self, row_starts: NDArray[np.int32], lengths: NDArray[np.int32]) -> Launch:
        """What suits a step, if there is a recording of its size. The arrays are as in `AttentionPlan`."""
        return Launch.RECORDED

    def prepare_attention(self, plan: AttentionPlan) -> None:  # noqa: B027
        """Called once a step's inputs are on their way to the device, before it is run, recorded or replayed."""

    def call(self, function: Callable[..., None], *args: object) -> None:
        """A part of a step that is no kernel, such as a collective. It may use torch, but must never wait for a GPU."""
        function(*args)

    def record(self, step: Callable[["Kernels"], None]) -> Replay:
        """Note the kernels that `step` launches, without running them. The result launches them on the same buffers."""
        calls = trace(self, step)

        def replay() -> None:
            for call in calls:
                call.launch(self)

        return replay

    @abstractmethod
    def embed(self, out: Tensor, table: Matrix, slot_table: Tensor, rows: Rows) -> None:
        """out[i] = the row of `table` for the token that row i stands for."""

    @abstractmethod
    def gather(self, out: Tensor, x: Tensor, index: Tensor, live: Tensor) -> None:
        """out[i] = x[index[i]]. `out` may be some columns of a wider buffer."""

    @abstractmethod
    def linear(
        self, out: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None, live: Tensor, scratch: Tensor | None = None
    ) -> None:
        """out = x @ weight.T + bias. `out` may be float32 whatever `x` is.

        For a weight of integers, a back end may round each run of a row to 255 even steps that span its largest size.
        For an FP8 one, it may round a row to e4m3, with a scale for the whole or for each 128 inputs.
        """

    @abstractmethod
    def grouped_linear(
        self,
        out: Tensor,
        x: Tensor,
        weights: Matrix,
        starts: Tensor,
        bias: Tensor | None = None,
        scratch: Tensor | None = None,
    ) -> None:
        """Rows starts[e] up to starts[e + 1] get the stack's matrix e, and bias[e]. Later rows are padding."""

    @abstractmethod
    def pick_experts(self, routes: Routes, logits: Tensor, router: Router, live: Tensor) -> None:
        """Fill in `picks` and `shares` from float32 logits. Of equal merits, the first is picked."""

    @abstractmethod
    def group_by_expert(self, routes: Routes, live: Tensor) -> None:
        """Fill in `places`, `sources` and `starts` from `picks`."""

    @abstractmethod
    def combine_experts(self, out: Tensor, x: Tensor, shared: Tensor | None, routes: Routes, live: Tensor) -> None:
        """out[i] = shared[i] + the sum over k of shares[i, k] * x[places[i, k]]. `out` may be `shared`."""

    @abstractmethod
    def add_norm(self, out: Tensor, residual: Tensor, update: Tensor | None, norm: Norm, live: Tensor) -> None:
        """residual += update * norm.update_scale, then out = norm(residual). `update` may be either of the others.

        With no update, `out` may be `residual`: a norm in place.
        """

    @abstractmethod
    def gated_silu(self, out: Tensor, gate_up: Tensor, live: Tensor, activation: Activation | None = None) -> None:
        """out = silu(first half of a row) * its second half, or the variant of that which `activation` gives."""

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, live: Tensor) -> None:
        """x *= sigmoid(gates), where each of a row's gates has an equal run of its columns. `gates` may have gaps."""

    @abstractmethod
    def convolve(
        self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, paged: PagedState, batch: Batch
    ) -> None:
        """out = silu(bias + the sum over taps of weight[tap] * the sequence's row of x that is taps - 1 - tap back).

        `weight` is float32 [taps, channels], and `bias` float32. `x` may have gaps, and is not `out`.
        """

    @abstractmethod
    def recur(
        self, out: Tensor, signals: Signals, recurrence: Recurrence, paged: PagedState, batch: Batch, scratch: Tensor
    ) -> None:
        """Run each head's state through its sequence's rows. `out` is [rows, heads, value size].

        With step = softplus(steps + step_bias), a row multiplies the state by exp(step * rate), adds the outer
        product of its key and a change, and puts out query @ state + skip * value. The change is step * value.
        With `strengths` it is sigmoid(strength) * (value - key @ state), keys are first divided by their length, and
        queries by theirs and by the root of their size. A length is sqrt(sum of squares + 1e-6).
        """

    @abstractmethod
    def gated_norm(self, x: Tensor, gates: Tensor, norm: Norm, gate_first: bool, live: Tensor) -> None:
        """x = norm(x) * silu(gates), or norm(x * silu(gates)), where x is [rows, groups, size] and groups are normed.

        `gates` is [rows, groups * size], and may have gaps. The weight is for one group, or for all of them.
        """

    @abstractmethod
    def rotate_and_store(
        self, qkv: Tensor, q_norm: Norm | None, k_norm: Norm | None, rotary: Rotary | None, kv: PagedKV, batch: Batch
    ) -> None:
        """Norm and rotate queries in place, and put the normed, rotated keys and the values in the cache.

        `qkv` is [rows, query heads + 2 * kv heads, head size], and may have gaps between rows. Its key heads are left
        undefined.
        For a quantized cache, keys then lose their center, and both they and the queries are mixed by a Hadamard
        transform. Neither changes attention's result, and both leave less to rounding.
        """

    @abstractmethod
    def attend(
        self,
        out: Tensor,
        queries: Tensor,
        kv: PagedKV,
        batch: Batch,
        scale: float,
        scratch: Tensor,
        softmax: Softmax | None = None,
    ) -> None:
        """Causal attention over the cache. Both tensors are [rows, query heads, head size]; `queries` may have gaps."""

    @abstractmethod
    def linear_heads(self, out: Tensor, x: Tensor, weights: Matrix, live: Tensor) -> None:
        """out[:, h] = x[:, h] @ weights[h].T. `x` may have gaps, and the weights are never quantized."""

    @abstractmethod
    def store_latent(self, compressed: Tensor, norm: Norm, rotary: Rotary, kv: PagedKV, batch: Batch) -> None:
        """A row is a latent, which is normed and cached as the value, then the key to rotate. It is left undefined."""

    @abstractmethod
    def attend_latent(
        self,
        latents: Tensor,
        queries: Tensor,
        rotary: Rotary,
        kv: PagedKV,
        selection: Selection | None,
        batch: Batch,
        scale: float,
        scratch: Tensor,
    ) -> None:
        """Attention whose logit is rotated query . key + latent . value. Each head's result replaces its latent.

        `queries` is left undefined.
        """

    @abstractmethod
    def store_index(
        self, keys: Tensor, norm: Norm, bias: Tensor, rotary: Rotary, index: PagedIndex, batch: Batch
    ) -> None:
        """Cache the keys, after a LayerNorm and RoPE on their leading channels. They are left undefined."""

    @abstractmethod
    def score_index(
        self,
        scores: Tensor,
        queries: Tensor,
        weights: Tensor,
        rotary: Rotary,
        index: PagedIndex,
        batch: Batch,
        first: int,
    ) -> None:
        """scores[row - first, 0, position] = the sum over heads of weight * relu(rotated query . that key).

        `scores` is float32 [rows from `first`, planes, context]. Only positions up to a row's own are written.
        """

    @abstractmethod
    def store_summaries(self, index: PagedIndex, kv: PagedKV, batch: Batch) -> None:
        """Summarize the keys that `rotate_and_store` has just cached, centered and mixed as if they were quantized."""

    @abstractmethod
    def score_summaries(
        self,
        scores: Tensor,
        queries: Tensor,
        mixed: bool,
        index: PagedIndex,
        batch: Batch,
        scale: float,
        first: int,
        scratch: Tensor,
    ) -> None:
        """Like `score_index`, with a plane for each KV head: the attention that its queries would pay to summaries."""

    @abstractmethod
    def select(
        self, selection: Selection, scores: Tensor, leading: int, recent: int, batch: Batch, first: int, scratch: Tensor
    ) -> None:
        """Fill in `positions`: so many leading and recent ones, and those whose planes have the greatest sums.

        Of equals, the earliest are taken. `scores` is left undefined.
        """

    @abstractmethod
    def resolve(self, selection: Selection, kv: PagedKV, hot: HotBuffers | None, batch: Batch, scratch: Tensor) -> None:
        """Fill in `rows` and `sources`. A position on a device page is read there, and its hot buffer is not touched.

        Any other is a hit in the hot buffer, or takes the oldest entry that none of the sequence's rows hits. Misses
        become newer than all else, and hits newer still. A run of rows too long to be sure of room leaves the buffer
        and the counts alone, and reads host rows.
        """

    @abstractmethod
    def fetch(self, selection: Selection, kv: PagedKV, hot: HotBuffers, batch: Batch) -> None:
        """Copy this layer's missed rows from the host."""

    @abstractmethod
    def attend_selected(
        self,
        out: Tensor,
        queries: Tensor,
        kv: PagedKV,
        selection: Selection,
        batch: Batch,
        scale: float,
        scratch: Tensor,
    ) -> None:
        """Like `attend`, over the selection's rows."""

    @abstractmethod
    def put_tokens(self, slot_table: Tensor, tokens: Tensor, rows: Rows) -> None:
        """Make tokens[i] the token that row i stands for, unless it is NO_TOKEN."""

    @abstractmethod
    def spread(self, out: Tensor, x: Tensor, extra: Tensor | None, columns: Tensor | None, live: Tensor) -> None:
        """out[i, t] = (x + extra)[i, columns[t]], or -inf where columns[t] is -1. No `columns` means t itself."""

    @abstractmethod
    def restrict(self, logits: Tensor, masks: Tensor, masked: Tensor, live: Tensor) -> None:
        """In each row where `masked` is not 0, set logit t to -inf unless bit t % 32 of masks[row, t // 32] is set."""

    @abstractmethod
    def sample(
        self, tokens: Tensor, kept: Tensor | None, logits: Tensor, slot_table: Tensor, rows: Rows, scratch: Tensor
    ) -> None:
        """Pick each row's next token, and append it to its sequence in the slot table. `logits` is left as it is.

        The order is bias, bans, penalties, temperature, min-p, top-k, top-p; ties at a cut are all kept. The pick is
        the argmax of logit + Gumbel noise, and the noise is a hash of (seed, position, token) that every back end
        shares. A row with no valid pick reports NO_TOKEN and appends token 0.

        With a watermark, the noise after a new context of generated tokens is a keyed hash of (context, token). If a
        row's slot asks, its row of `kept` gets the tokens that could have been picked, as bits like `restrict`'s.
        """

    @abstractmethod
    def score(self, scores: Tensor, logits: Tensor, slot_table: Tensor, rows: Rows, scratch: Tensor) -> None:
        """Write a SCORE record for the token that follows each row, if its slot asks for one."""
