"""The records that a `ModelSpec` is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Literal, NamedTuple

from torch import Tensor

from spillgate.engine.checkpoints.naming import Rename
from spillgate.engine.errors import StartupError
from spillgate.kernels.types import Activation, Indexer, Recurrent, Rotary


class NotNativeError(StartupError):
    """The model needs something that our decoder lacks, though transformers' own modules may have it."""


def require_one_of(what: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise NotNativeError(f"the {what} {value} is not supported; these are: {', '.join(map(str, supported))}")


@dataclass(frozen=True)
class Window:
    """A layer that attends to only so many tokens, a row's own among them."""

    size: int
    chunked: bool = False  # as in `PagedKV`
    # The rest are given where they are not the other layers'.
    heads: int = 0  # of queries
    kv_heads: int = 0
    head_size: int = 0
    rotary: Rotary | None = None
    sinks: bool = False
    unit_norms: bool = False  # queries and keys are normed, with no weights

    def __post_init__(self) -> None:
        if not (isinstance(self.size, int) and self.size > 0):
            raise ValueError(f"a sliding window cannot hold {self.size} tokens")


@dataclass(frozen=True)
class LongRope:
    """All of a sequence is rotated by these frequencies once it has more than `after` tokens."""

    after: int
    frequencies: Tensor


@dataclass(frozen=True)
class AttentionGroup:
    """The attention layers that share a cache group."""

    window: int  # or 0
    heads: int
    scale: float
    layers: tuple[int, ...]
    cap: float = 0.0  # of its logits


@dataclass(frozen=True, kw_only=True)
class RecurrenceSpec:
    layers: tuple[int, ...]
    sizes: Recurrent
    bias: bool = False
    conv_bias: bool = False

    def __post_init__(self) -> None:
        if (sizes := self.sizes).heads % sizes.key_heads:
            raise ValueError(f"{sizes.heads} recurrent heads cannot share {sizes.key_heads} heads of keys")


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """The routing's fields are those of the kernels' `Router`."""

    count: int
    picks: int  # by each token
    size: int
    shared_size: int = 0  # of the experts that every token passes through, side by side
    shared_gate: bool = False  # a sigmoid of the token scales what they give
    linear_bias: bool = False  # the router and the experts have biases
    activations: Mapping[int, Activation] = field(default_factory=dict)  # by layer, where it is not SiLU
    dense_layers: frozenset[int] = frozenset()
    hashed_layers: frozenset[int] = frozenset()  # where a stored table gives each token's experts
    sigmoid: bool = False
    root_softplus: bool = False
    biased: bool = False
    groups: int = 1
    open_groups: int = 1
    normalize: bool = True
    scale: float = 1.0
    gains: bool = False
    weighs_inputs: bool = False  # a token's share scales what its one expert is given, and not what it gives
    latent_size: int = 0  # if set, tokens are narrowed to this for the routed experts
    beside_mlp: bool = False  # each layer has its dense MLP as well, and both have norms of their own

    def __post_init__(self) -> None:
        if not 0 < self.open_groups <= self.groups or self.count % self.groups or self.count < 2 * self.groups:
            raise ValueError(f"{self.count} experts do not make {self.groups} groups with {self.open_groups} open")
        if not 0 < self.picks <= (available := self.count // self.groups * self.open_groups):
            raise ValueError(f"a token cannot pick {self.picks} experts out of {available}")


@dataclass(frozen=True, kw_only=True)
class Sparsity:
    """Each token attends to only so many others. An indexer selects them, or else summaries of the keys do."""

    selected: int
    indexer: Indexer | None = None
    sharing_layers: frozenset[int] = frozenset()  # these use the selection of the layer before
    leading: int = 0  # tokens that are always selected, like
    recent: int = 0  # these


@dataclass(frozen=True, kw_only=True)
class MtpSpec:
    """How a family's MTP layer differs from DeepSeek's."""

    counted_by: str | None = "num_nextn_predict_layers"  # the field of config.json that says whether there is one
    renames: Sequence[Rename] = ()
    embeds_first: bool = False  # whether the row at position 0 gets its embedding too
    normed_states: bool = True  # it reads and leaves states that have passed the final norm
    own_head: bool = False
    layers: int = 1  # with several, each drafts one place
    chained: bool = True  # each of those reads the states of the one before, and not the model's


class Role(IntEnum):
    """What a cache group holds. Groups are numbered in this order, and stored pages are named by their numbers."""

    ATTENTION = auto()  # keys and values, or latents
    INDEX = auto()  # what sparse attention selects those by
    STATE = auto()  # of recurrent layers
    DRAFT = auto()  # all that the drafter keeps


class CacheSpec(NamedTuple):
    """What a layer keeps between steps. Layers whose specs are equal share a cache group."""

    role: Role
    window: int = 0  # 0 is the whole context
    heads: int = 0  # of its queries


class LayerSpec(NamedTuple):
    number: int
    mixer: Literal["attention", "sparse", "mla", "recurrent", "compressed"] | None
    mlp: Literal["dense", "moe"] | None
    caches: tuple[CacheSpec, ...]
