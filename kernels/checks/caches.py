"""Judges what a kernel wrote to a quantized cache.

Its bytes cannot be compared with the reference's: a sine that differs in its last bit may tip a value to the next
code. But a value at a tipping point is as far from one code as from the other, so the size of the rounding error
stays, whereas a wrong row, code or scale changes it.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from spillgate.kernels.formats import PLAIN
from spillgate.kernels.reference import ReferenceKernels
from spillgate.kernels.reference.encodings import hadamard
from spillgate.kernels.reference.layers import read_pages
from spillgate.kernels.types import Batch, Norm, PagedKV, Rotary

Rotation = tuple[Tensor, Norm | None, Norm | None, Rotary | None]


def watch_store(
    rotation: Rotation, kv: PagedKV, batch: Batch, apart: Tensor | None = None
) -> Callable[[], list[Tensor]]:
    """Call it before `rope_and_cache`. The result gives the rows that were to be left, and the others' error."""
    if not kv.format.quantized:
        return lambda: kv.planes
    qkv = rotation[0]
    keys, values = (
        qkv.new_full((*kv.keys.shape[:3], each.shape[2]), torch.nan, dtype=torch.float32)
        for each in (qkv, qkv if apart is None else apart)
    )
    exact = replace(kv, keys=keys, values=values, format=PLAIN, key_scales=None, value_scales=None)
    ReferenceKernels().rope_and_cache(qkv.clone(), *rotation[1:], exact, batch, apart)
    written = ~keys[..., 0].isnan()
    keys = hadamard(keys if kv.key_centers is None else keys - kv.key_centers[:, None])

    def outputs() -> list[Tensor]:
        stored = read_pages(kv, torch.arange(len(keys), device=keys.device))
        errors = [(ours - wanted)[written].norm() for ours, wanted in zip(stored, (keys, values), strict=True)]
        # In bfloat16, for that type's tolerance: which of a block's scales are tried can tip as well.
        return [plane[~written] for plane in kv.planes] + [error.bfloat16() for error in errors]

    return outputs
