"""The checks for a cache of experts."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spillgate.kernels.checks.rig import Rig
from spillgate.kernels.expert_slots import UNUSED, WAITING, ExpertSlots, Wave
from spillgate.kernels.quantized import QuantFormat
from spillgate.kernels.types import Matrix

_LAYERS, _EXPERTS = 3, 6


def check_resolve_experts(rig: Rig) -> list[Tensor]:
    """Two steps in two waves a layer, with slots to spare and then with too few. All books are compared."""
    zeros, outputs = partial(torch.zeros, device=rig.device), []
    host = rig.ints(rig.random.integers(2**31, size=(_LAYERS * _EXPERTS, 1024))).view(torch.uint8)
    for usable in 9, 3:
        slots = ExpertSlots.take(zeros, zeros(10, host.shape[1], dtype=torch.uint8), len(host), _EXPERTS)
        table = zeros(_EXPERTS, dtype=torch.int32)
        slots.usable.fill_(usable)
        for layer in [*range(_LAYERS)] * 2:
            starts, guess = (rig.ints([0, *rig.random.integers(3, size=_EXPERTS).cumsum()]) for _ in range(2))
            first = Wave(table, starts, layer * _EXPERTS, True, 5)
            for wave in first, replace(first, is_first=False, guess=guess if layer + 1 < _LAYERS else None):
                rig.kernels.resolve_experts(slots, wave)
                rig.kernels.fetch_experts(slots, host, wave.guess is not None)
                books = table, slots.places, slots.heat, slots.owners, slots.guessed, slots.loads[0], slots.counts
                outputs.append(torch.cat(books))
        outputs.append(slots.memory)
    return outputs


def check_slotted_linear(rig: Rig) -> list[Tensor]:
    """A wave must leave the rows of other experts as they are."""
    starts, table = rig.ints([0, 0, 1, 2, rig.count - rig.count // 3, rig.count]), rig.ints([UNUSED, 2, WAITING, 0, 1])
    operands, outputs = list(rig.operands(stacked=3)), []
    for form in rig.shapes.published:
        x = rig.lossless_rows(rig.shapes.inputs, reordered=isinstance(form, QuantFormat))
        operands.append((x, rig.matrix(rig.shapes.outputs, x.shape[1], 3, form)))
    for x, stack in operands:
        out, bias = rig.buffer(stack.outputs), rig.floats(len(table), stack.outputs) / 8
        rig.kernels.slotted_linear(out, x, _in_slots(stack), starts, bias, table, rig.scratch_for(x, stack))
        outputs.append(out[: rig.count])
    return outputs


def _in_slots(stack: Matrix) -> Matrix:
    """With each matrix's planes side by side."""
    rows = [plane.flatten(1).view(torch.uint8) for plane in stack.planes.values()]
    padded = [torch.nn.functional.pad(each, (0, -each.shape[1] % 256)) for each in rows]
    parts = torch.cat(padded, 1).split([each.shape[1] for each in padded], 1)
    planes: dict[str, Any] = {
        name: part[:, : plane[0].nbytes].view(plane.dtype).view(plane.shape)
        for (name, plane), part in zip(stack.planes.items(), parts, strict=True)
    }
    return replace(stack, **planes)
