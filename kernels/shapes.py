"""The sizes and variants that a model asks of the kernels, for which a back end is built and checked."""

from dataclasses import dataclass

import torch

from spillgate.kernels.blocks import BlockFormat
from spillgate.kernels.formats import PLAIN, Encoding, KVFormat
from spillgate.kernels.quantized import QuantFormat
from spillgate.kernels.types import Activation, Indexer, MlaShape, Recurrent

Runs = tuple[tuple[int, int], ...]  # each sequence's first position and number of rows


@dataclass(frozen=True, kw_only=True)
class AttentionKind:
    heads: int
    kv_heads: int
    head_size: int
    rotated: int  # of a head's channels
    value_size: int = 0  # if it is stated apart from the head's; the cache is then in cells
    window: int = 0
    chunked: bool = False
    interleaved: bool = False
    ramp: bool = False  # whether its `Rotary` has one,
    long: bool = False  # or other frequencies for long sequences
    axes: bool = False  # or positions on several axes
    shared: bool = False  # whether some of its layers read another's cache
    sinks: bool = False
    cap: float = 0.0
    bounded: bool = False  # whether its cache has `seen_from` (with a window) or `stored_from` (without)


@dataclass(frozen=True, kw_only=True)
class CompressedShape:
    """DeepSeek-V4's attention and residual streams."""

    heads: int
    size: int
    rotated: int
    window: int
    ratios: tuple[int, ...]  # of the entries that an indexer picks from
    dense_ratios: tuple[int, ...] = ()  # of those that are all attended to
    overlaps: bool = False  # V4's form: the first kind overlap, gates have a bias, and query heads are normed
    index_heads: int
    index_size: int
    picks: int
    candidates: int = 0  # blocks, of
    block_size: int = 1  # so many entries
    encodings: tuple[Encoding, Encoding, Encoding] = (Encoding.PLAIN,) * 3  # window rows, entries and index keys
    streams: int = 4


@dataclass(frozen=True, kw_only=True)
class Shapes:
    dtype: torch.dtype
    inputs: int  # of a matrix; also the width of the residual stream
    outputs: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    page_size: int
    kv_format: KVFormat = PLAIN
    qk_norm: bool = True
    weight_bits: tuple[int, ...] = (16,)  # 16 stands for `dtype`, and any other for a quantized form
    published: tuple[BlockFormat | QuantFormat, ...] = ()  # forms that only a loaded checkpoint tells of
    experts: int = 12
    picks: int = 3  # of experts, by a row
    latent: MlaShape | None = None
    selected: int = 0  # positions that a row attends to, if attention is sparse
    served_selection: int = 0  # the model's own number, where `selected` is cut to suit short contexts
    indexer: Indexer | None = None  # what selects them; without one, summaries do
    attentions: tuple[AttentionKind, ...] = ()  # those that are not plain attention of the sizes above
    activations: tuple[Activation, ...] = ()  # other than SiLU
    gates: bool = False  # whether the model has sigmoid gates
    post_norms: bool = False  # or norms with float32 weights
    head_norms: bool = False  # or norms of values, or over all heads at once
    stream_scales: bool = False
    squared_relu: bool = False
    logit_cap: float = 0.0
    expert_gains: bool = False
    expert_bias: bool = False
    adapters: bool = False
    recurrent: Recurrent | None = None
    compressed: CompressedShape | None = None
    stripes: int = 1  # that ranks divide a context into
    runs: Runs = ((0, 1), (150, 1), (60, 9), (0, 5))
    padding: int = 3

    @property
    def head_sizes(self) -> list[int]:
        return [self.head_size, *(kind.head_size for kind in self.attentions)]
