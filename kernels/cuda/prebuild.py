"""Compiles FlashInfer's modules for the common types and head sizes into its package, where it looks first.

It needs nvcc and no GPU: `FLASHINFER_CUDA_ARCH_LIST="8.0 9.0a" python -m spillgate.kernels.cuda.prebuild`.
The image runs it before Spillgate is installed, so it imports nothing of ours.
"""

import os
import shutil
from itertools import product
from typing import Any

import torch
from flashinfer.jit import build_jit_specs, gen_batch_mla_module
from flashinfer.jit.attention.modules import _gen_batch_prefill_primary_module, gen_batch_prefill_module

_DTYPES = torch.bfloat16, torch.float16
_HEAD_SIZES = 64, 128, 256


def modules(hopper: bool) -> list[Any]:
    def prefill(backend: str, dtype: torch.dtype, size: int, window: bool = False, fp8: bool = False) -> Any:
        describe = _gen_batch_prefill_primary_module if backend == "fa2" else gen_batch_prefill_module
        stored = torch.float8_e4m3fn if fp8 else dtype
        return describe(backend, dtype, stored, dtype, torch.int32, size, size, 0, window, False, False, fp8)

    def latent(backend: str) -> Any:
        return gen_batch_mla_module(backend, *[torch.bfloat16] * 3, torch.int32, 512, 64, False)

    wanted = [prefill("fa2", *each) for each in product(_DTYPES, _HEAD_SIZES, (False, True))]
    wanted += [*(prefill("fa2", dtype, 128, fp8=True) for dtype in _DTYPES), latent("fa2")]
    if hopper:
        wanted += [*(prefill("fa3", *each) for each in product(_DTYPES, _HEAD_SIZES)), latent("fa3")]
    return wanted


def install(wanted: list[Any]) -> None:
    build_jit_specs(wanted)
    for module in wanted:
        if not module.aot_path.exists():
            module.aot_path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(module.jit_library_path, module.aot_path)


if __name__ == "__main__":
    install(modules(hopper="9.0" in os.environ["FLASHINFER_CUDA_ARCH_LIST"]))
