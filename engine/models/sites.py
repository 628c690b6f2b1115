"""The places in a model where a LoRA adapter can add to a product. Each has entries in an adapter's directory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from spillgate.engine.devices.arena import Arena
from spillgate.kernels.adapters import Adapters
from spillgate.kernels.interface import Kernels


@dataclass(frozen=True)
class Site:
    entry: int  # its first
    parts: dict[str, int]  # modules and their outputs, as for `Weights.matrix`; * stands for an expert
    inputs: int
    kind: Literal["linear", "embedding", "keys", "values"] = "linear"
    experts: range | None = None
    # The last two kinds are latent attention's products for each head, which has so many rows of keys and then values.
    heads: int = 1
    key_size: int = 0

    @property
    def entries(self) -> int:
        return len(self.parts) * (len(self.experts) if self.experts else int(self.heads))

    def modules(self) -> Iterator[tuple[int, str, int]]:
        """An entry, its module, and that one's outputs."""
        for at, expert in enumerate(self.experts or [0]):
            for part, (name, outputs) in enumerate(self.parts.items()):
                yield self.entry + at * len(self.parts) + part, name.replace("*", str(expert)), outputs

    def add(self, kernels: Kernels, arena: Arena, adapters: Adapters, out: Tensor, x: Tensor, live: Tensor) -> None:
        widths = [out.shape[2]] if out.ndim == 3 else list(map(int, self.parts.values()))
        out, x = (out, x) if out.ndim == 3 else (out.unsqueeze(1), x.unsqueeze(1))
        with arena.frame():
            size = kernels.adapter_scratch(x.shape[0] * x.shape[1], len(widths), adapters.max_rank)
            kernels.adapt(out, x, adapters, self.entry, widths, live, arena.take(size, dtype=torch.uint8))


class Sites(list[Site]):
    """Numbered as the model is built."""

    @property
    def entries(self) -> int:
        return self[-1].entry + self[-1].entries if self else 0

    def new(self, parts: dict[str, int], inputs: int, **details: Any) -> Site:
        self.append(Site(self.entries, parts, inputs, **details))
        return self[-1]
