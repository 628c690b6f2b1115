"""What inspection finds out about a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, NamedTuple

from spillgate.engine.models.parts import AttentionGroup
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
    head: str

    @property
    def kinds(self) -> list[Kind]:
        return sorted({call.kind for call in self.calls})

    @property
    def attention_groups(self) -> list[AttentionGroup]:
        members = [(kind, sorted({call.source for call in self.calls if call.kind == kind})) for kind in self.kinds]
        return [
            AttentionGroup(kind.window, kind.heads, self.calls[at[0]].scale, tuple(at), kind.cap)
            for kind, at in members
        ]

    @property
    def attention_kinds(self) -> list[AttentionKind]:
        return [AttentionKind(**kind._asdict(), rotated=0) for kind in self.kinds]
