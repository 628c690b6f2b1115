"""The records of a `ModelSpec` that describe DeepSeek-V4's attention and residual streams."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from spillgate.engine.models.parts import CacheSpec, Role


@dataclass(frozen=True, kw_only=True)
class StreamsSpec:
    """mHC: the residual is several streams, which each block reads and writes in proportions of its own."""

    count: int
    eps: float
    rounds: int  # of Sinkhorn's normalization
    lagged: bool  # a block reads them in the proportions that the block before it worked out


@dataclass(frozen=True)
class CandidateBlocks:
    """One indexer keeps its best blocks of entries, and the later ones choose among those."""

    layer: int
    count: int
    size: int


@dataclass(frozen=True, kw_only=True)
class CompressionSpec:
    """Each layer attends to a window of its own rows. Most also attend to *entries*, one for every `ratio` tokens."""

    window: int
    groups: int  # of heads, each with its own block of the output's first matrix
    output_rank: int  # of a group
    norms_queries: bool
    frequencies: Tensor  # RoPE's, in layers that have entries
    # These go by the layer's number.
    ratios: Mapping[int, int]  # of the layers that have entries
    sources: tuple[int, ...]  # that make entries; the others read the latest
    indexers: tuple[int, ...]  # that select; the others read the latest picks, or all entries of a source without
    selected: int
    index_heads: int
    index_size: int
    candidates: CandidateBlocks | None = None
    # V4's compressors have a bias. Where there is an indexer their groups overlap, and it has a compressor of its own.
    overlaps: bool = False
    trained_rounded: bool = False  # on rows in the formats of --kv-cache-dtype nvfp4
    tail_from: int | None = None  # from this layer's attention on, only a prompt's last rows are computed

    def source_of(self, layer: int) -> int:
        return max(source for source in self.sources if source <= layer)

    def caches(self, layer: int, heads: int) -> tuple[CacheSpec, ...]:
        """What is read whole at every step counts as an index: its keys, and entries that nothing selects among."""
        window = CacheSpec(Role.ATTENTION, self.window, heads)
        if layer not in self.sources:
            return (window,)
        selected = [CacheSpec(Role.ATTENTION, 0, heads)] * (layer in self.indexers)
        return window, *selected, CacheSpec(Role.INDEX), *[CacheSpec(Role.STATE)] * (self.ratios[layer] > 1)

    def states(self, head_size: int) -> list[tuple[int, int, int]]:
        """Of each compressor that has unfinished groups: its layer, how many groups it has open, and their size."""
        found = []
        for layer in self.sources:
            if self.overlaps and layer in self.indexers:
                found += [(layer, 2, head_size), (layer, 2, self.index_size)]
            elif self.ratios[layer] > 1:
                found.append((layer, 1, head_size))
        return found
