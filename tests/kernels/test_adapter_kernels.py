"""The kernels that add LoRA adapters to products."""

import pytest
import torch

from backends import NATIVE, open_backend
from spillgate.engine.startup.backends import run_check
from spillgate.kernels.shapes import Shapes

UNUSED = {"outputs": 1, "heads": 1, "kv_heads": 1, "head_size": 64, "vocab_size": 1, "page_size": 16}
DTYPES = torch.float32, torch.float16, torch.bfloat16
CASES = [(backend, dtype) for backend in NATIVE for dtype in DTYPES] + [("triton-cpu", torch.float16)]
CASES += [pytest.param("triton-cuda", dtype, marks=pytest.mark.gpu) for dtype in DTYPES]


@pytest.mark.parametrize("name", ["adapt", "adapt_embedding"])
@pytest.mark.parametrize(("backend", "dtype"), CASES, ids=str)
def test_each_kernel(backend, name, dtype):
    shapes = Shapes(dtype=dtype, inputs=75, runs=((63, 2), (0, 16), (128, 1)), **UNUSED)
    run_check(name, *open_backend(backend, shapes), shapes)
