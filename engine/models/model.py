"""What the runner needs of the model that it serves."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from spillgate.engine.kv.layout import PageLayout
from spillgate.engine.models.blocks import Step
from spillgate.engine.models.spec import ModelSpec
from spillgate.kernels.formats import KVFormat
from spillgate.kernels.interface import Kernels, Matrix

Taps = Sequence[tuple[int, Tensor]]  # a layer, and where to copy the residual stream that enters it


class Model(ABC):
    spec: ModelSpec
    dtype: torch.dtype
    activation_dtype: torch.dtype
    head: Matrix
    # A model that is not made of kernels alone runs eagerly, and allocates up to so many bytes for each token of a
    # step. On tensors that have no memory it takes only what it needs of the arena, so it can still be measured.
    recordable = True
    loose_bytes = 0

    @abstractmethod
    def cache_groups(self, page_size: int, format: KVFormat) -> list[PageLayout]: ...

    @abstractmethod
    def forward(self, step: Step, hidden: Tensor, taps: Taps = ()) -> None:
        """Extend the cache by the step's tokens, and leave their final, normed states in `hidden`."""

    def project(self, kernels: Kernels, logits: Tensor, states: Tensor, live: Tensor) -> None:
        """With several ranks, for this one's run of the vocabulary."""
        kernels.linear(logits, states, self.head, None, live)
