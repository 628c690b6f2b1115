"""The records of a cache of experts: slots on the device, and the books of which expert is in each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

# A wave's entry for an expert, if it is not its slot.
UNUSED, WAITING = -1, -2
FULL_HEAT = 1 << 24  # of an expert that gets all of its layer's copies


@dataclass(frozen=True)
class ExpertSlots:
    """The experts of all layers are numbered in one run, and any may be in any slot. Zeros mean an empty cache."""

    memory: Tensor  # uint8 [slots, bytes]
    usable: Tensor  # [1]: how many leading slots have memory behind them
    places: Tensor  # [experts]: the slot + 1
    heat: Tensor  # [experts]: a running mean of its share of its layer's copies
    owners: Tensor  # [slots]: the expert + 1
    guessed: Tensor  # [slots]: whether the latest wave filled it for the next layer
    # [1 + loads, 2]: how many loads the latest wave needs, and how many there are with its guesses. Then for each an
    # expert and its slot.
    loads: Tensor
    counts: Tensor  # [4]: uses that were hits, were guessed and were misses, and loads for guesses; they wrap around

    @classmethod
    def take(cls, take: Callable[..., Tensor], memory: Tensor, experts: int, in_a_layer: int) -> Self:
        shapes = (1,), (experts,), (experts,), (len(memory),), (len(memory),), (1 + 2 * in_a_layer, 2), (4,)
        return cls(memory, *(take(*shape, dtype=torch.int32) for shape in shapes))


@dataclass(frozen=True)
class Wave:
    """Those of a layer's experts that are in slots at once."""

    table: Tensor  # by the layer's expert: its slot, UNUSED or WAITING
    starts: Tensor  # as in `Routes`
    first: int  # the number of the layer's first expert
    is_first: bool  # of the layer's waves in this step
    inertia: int  # heat so far weighs as much as so many new copies
    guess: Tensor | None = None  # the `starts` that the next layer is expected to have
