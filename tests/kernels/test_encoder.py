"""An encoder's kernels equal their plain torch forms, on every back end."""

import pytest
import torch

from backends import BACKENDS, open_backend
from spillgate.engine.startup.encoder import encoder_kernels
from spillgate.kernels.checks import compare
from spillgate.kernels.checks.encoder import run_encoder_kernels
from spillgate.kernels.encoder import EncoderKernels
from spillgate.kernels.shapes import Shapes


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("heads", "head_size", "dtype"), [(2, 32, torch.float16), (3, 26, torch.float32)])
def test_they_agree_with_torch(backend, heads, head_size, dtype):
    sizes = dict.fromkeys(("inputs", "outputs", "head_size", "vocab_size", "page_size"), 64)
    kernels, device = open_backend(backend, Shapes(dtype=dtype, heads=heads, kv_heads=heads, **sizes))
    case = heads, head_size, kernels.activation_dtype(dtype), device.torch_device
    compare(
        "encoder", run_encoder_kernels(encoder_kernels(kernels), *case), run_encoder_kernels(EncoderKernels(), *case)
    )
