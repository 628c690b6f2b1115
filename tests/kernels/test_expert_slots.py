"""The kernels of a cache of experts."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from backends import BACKENDS, open_backend
from spillgate.engine.startup.backends import run_check
from spillgate.kernels.blocks import GGUF_FORMATS, NVFP4
from spillgate.kernels.checks import SLOT_CHECKS
from spillgate.kernels.expert_slots import UNUSED, WAITING, ExpertSlots, Wave
from spillgate.kernels.quantized import QuantFormat
from spillgate.kernels.reference import ReferenceKernels
from spillgate.kernels.shapes import Shapes

UNIT = dict.fromkeys(["heads", "kv_heads", "head_size", "vocab_size", "page_size"], 1)
SHAPES = Shapes(dtype=torch.bfloat16, inputs=256, outputs=40, **UNIT, runs=((0, 9),), weight_bits=(16, 4))
SHAPES = replace(SHAPES, published=(GGUF_FORMATS["Q5_K"], NVFP4, QuantFormat(4, 128, reordered=True)))


@pytest.mark.parametrize("name", SLOT_CHECKS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_kernel(backend, name):
    kernels, device = open_backend(backend, SHAPES)
    run_check(name, kernels, device, SHAPES)


def test_the_coldest_expert_gives_way_and_the_rest_wait_for_a_later_wave():
    ints = partial(torch.tensor, dtype=torch.int32)
    slots, table = ExpertSlots.take(torch.zeros, torch.zeros(4, 8), 8, 4), ints([0] * 4)
    slots.usable.fill_(3)

    def resolve(layer, copies, is_first=True, guess=None):
        starts, guess = (each and ints([0, *each]).cumsum(0).int() for each in (copies, guess))
        ReferenceKernels().resolve_experts(slots, Wave(table, starts, 4 * layer, is_first, 4, guess))
        return table.tolist(), [owner - 1 for owner in slots.owners[:3].tolist()]

    assert resolve(0, [5, 1, 0, 0], guess=[0, 0, 1, 1]) == ([0, 1, UNUSED, UNUSED], [0, 1, 6])
    assert resolve(1, [1, 0, 1, 0]) == ([1, UNUSED, 2, UNUSED], [0, 4, 6])
    assert resolve(0, [1, 1, 1, 1]) == ([0, 1, 2, WAITING], [0, 1, 2])
    assert resolve(0, [1, 1, 1, 1], is_first=False) == ([UNUSED, UNUSED, UNUSED, 2], [0, 1, 3])
    assert slots.counts.tolist() == [1, 1, 6, 1]
