"""The kernels on a cache that holds one stripe of each context."""

from dataclasses import replace

import pytest
import torch

from backends import BACKENDS, open_backend
from spillgate.engine.startup.backends import run_check
from spillgate.kernels.checks.striped import needed
from spillgate.kernels.formats import QUANTIZED
from spillgate.kernels.shapes import Shapes
from spillgate.kernels.types import Indexer, MlaShape

UNUSED = {"inputs": 1, "outputs": 1, "vocab_size": 1}
# The long context is cut into parts on a GPU, and its run crosses a block of keys on a CPU.
GROUPED = Shapes(
    dtype=torch.float32, heads=2, kv_heads=1, head_size=16, page_size=4, stripes=4, runs=((0, 4), (255, 6)), **UNUSED
)
LATENT = replace(GROUPED, head_size=8, stripes=2, latent=MlaShape(3, 24, 8, 8, True), runs=((0, 2), (130, 1)))
SHAPES = {
    "grouped": GROUPED,
    "grouped-fp8": replace(GROUPED, dtype=torch.bfloat16, kv_format=QUANTIZED["fp8"], runs=((0, 2), (9, 3))),
    "latent": LATENT,
    "indexed": replace(LATENT, selected=5, indexer=Indexer(2, 8, False), runs=((0, 1), (3, 4), (70, 2))),
    "summaries": replace(GROUPED, selected=2, runs=((0, 1), (41, 3))),
}
CASES = [(key, name) for key, shapes in SHAPES.items() for name in needed(shapes)]


@pytest.mark.parametrize(("key", "name"), [case for case in CASES if "merge" not in case[1] or case[0] == "latent"])
@pytest.mark.parametrize("backend", [each for each in BACKENDS if "flashinfer" not in str(each)])
def test_each_kernel(backend, key, name):
    run_check(name, *open_backend(backend, SHAPES[key]), SHAPES[key])
