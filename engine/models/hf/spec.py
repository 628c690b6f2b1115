"""What inspection finds out about a model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any, NamedTuple

from spillgate.engine.models.parts import AttentionGroup
from spillgate.engine.models.sharded_spec import cut_heads
from spillgate.engine.models.sharding import RankInfo
from spillgate.engine.models.spec import ModelSpec
from spillgate.kernels.shapes import AttentionKind


def fallback_label() -> str:
    """What names its weights in the keys of stored pages."""
    return f"safetensors, on the modules of transformers {version('transformers')}"


class Kind(NamedTuple):
    """What the attention calls of one cache group have in common."""

    window: int
    heads: int
    kv_heads: int
    head_size: int  # keys or values that are shorter get zeros added
    cap: float
    sinks: bool


class Call(NamedTuple):
    kind: Kind
    scale: float
    source: int  # the first call with its keys and values, whose layer of the cache it shares
    share: Kind  # with this rank's heads


@dataclass(frozen=True, kw_only=True)
class HFSpec(ModelSpec):
    """Of the usual fields, only the sizes mean anything.

    `layers` counts the calls of attention, and `intermediate_size` is the most numbers that a token has in a product.
    """

    native = False

    config: Any
    loader: Any  # the `AutoModel` class that makes it
    calls: tuple[Call, ...]
    packed: Mapping[str, bool]  # the weights that only our kernels read, and whether each is stored transposed
    tied: tuple[list[str], ...]  # the names of each tensor that has several
    idle: tuple[str, ...]  # the beginnings of the names of parts that text never reaches
    norms: Mapping[str, float]  # the epsilon of each plain RMS norm
    head: str
    quantized: bool  # as it was published
    recordable: bool

    def cut(self, shard: RankInfo) -> "HFSpec":
        """Every rank runs all the modules, with its share of each product's outputs and of attention's heads."""

        def cut_call(call: Call) -> Call:
            kv_heads, heads = cut_heads(shard, call.kind.kv_heads, call.kind.heads)
            return call._replace(share=call.kind._replace(heads=heads, kv_heads=kv_heads))

        calls = tuple(map(cut_call, self.calls))
        first = min(calls, key=lambda call: call.kind).share
        return replace(self, shard=shard, calls=calls, heads=first.heads, kv_heads=first.kv_heads)

    @property
    def kinds(self) -> list[Kind]:
        """Of this rank's share of each cache group."""
        return [share for _, share in sorted({call.kind: call.share for call in self.calls}.items())]

    @property
    def attention_groups(self) -> list[AttentionGroup]:
        wholes = sorted({call.kind for call in self.calls})
        members = [sorted({call.source for call in self.calls if call.kind == kind}) for kind in wholes]
        return [
            AttentionGroup(kind.window, kind.heads, self.calls[at[0]].scale, tuple(at), kind.cap)
            for kind, at in zip(self.kinds, members, strict=True)
        ]

    @property
    def attention_kinds(self) -> list[AttentionKind]:
        return [AttentionKind(**kind._asdict(), rotated=0) for kind in self.kinds]
