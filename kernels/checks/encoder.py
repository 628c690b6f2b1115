"""Seeded calls of each of an encoder's kernels, to compare two back ends by."""

import torch
from torch import Tensor

from spillgate.kernels.encoder import EncoderKernels, attention_blocks

_ROW_STARTS = 0, 1, 18, 165


def run_encoder_kernels(
    kernels: EncoderKernels, heads: int, head_size: int, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    generator, rows, width = torch.Generator().manual_seed(0), _ROW_STARTS[-1], heads * head_size

    def floats(*shape: int) -> Tensor:
        return (2 * torch.randn(shape, generator=generator) + 0.5).to(device, dtype)

    first, second, residual = outputs = [floats(rows, width) for _ in range(3)]
    kernels.add_layer_norm(first, residual, None, floats(width), None, 1e-5)
    kernels.add_layer_norm(second, residual, second, floats(width), floats(width), 0.1)
    outputs.append(kernels.activate(floats(rows, width), None, "gelu"))
    inner, factors = floats(rows, 2 * width).chunk(2, 1)
    outputs.append(kernels.activate(inner, factors, "gelu"))
    for reach in 5, rows:
        outputs.append(out := floats(rows, heads, head_size))
        kernels.attend_both_ways(
            out, floats(rows, 3, heads, head_size), attention_blocks(_ROW_STARTS).to(device), reach
        )
    return [each.cpu() for each in outputs]
