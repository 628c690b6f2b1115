"""The kernels that add LoRA adapters to products."""

import pytest
import torch

from backends import BACKENDS, open_backend
from spillgate.engine.startup.backends import run_check
from spillgate.kernels.shapes import Shapes

UNUSED = {"outputs": 1, "heads": 1, "kv_heads": 1, "head_size": 64, "vocab_size": 1, "page_size": 16}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["adapt", "adapt_embedding"])
@pytest.mark.parametrize("backend", [each for each in BACKENDS if "flashinfer" not in str(each)])
def test_each_kernel(backend, name, dtype):
    shapes = Shapes(dtype=dtype, inputs=75, runs=((63, 2), (0, 19), (128, 1)), **UNUSED)
    run_check(name, *open_backend(backend, shapes), shapes)
