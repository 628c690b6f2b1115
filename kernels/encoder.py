"""What an encoder needs besides `Kernels.linear`, in plain torch. A back end replaces the parts that it does faster.

An encoder's step is never recorded and keeps no cache: its rows are whole sequences, end to end, with no padding.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

BLOCK_ROWS = 64
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "gelu": functional.gelu,
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), partial(functional.gelu, approximate="tanh")),
    **dict.fromkeys(("silu", "swish"), functional.silu),
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def attention_blocks(row_starts: Iterable[int]) -> Tensor:
    """[blocks, 3]: the first of up to BLOCK_ROWS queries, and the rows at which their sequence begins and ends."""
    blocks = [(first, begin, end) for begin, end in pairwise(row_starts) for first in range(begin, end, BLOCK_ROWS)]
    return torch.tensor(blocks, dtype=torch.int32)


class EncoderKernels:
    def add_layer_norm(
        self, out: Tensor, residual: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> None:
        """residual += update, then out = norm(residual). `out` may be either of the others."""
        if update is not None:
            residual += update
        out.copy_(functional.layer_norm(residual, weight.shape, weight, bias, eps))

    def activate(self, x: Tensor, factors: Tensor | None, activation: str) -> Tensor:
        """activation(x) * factors. Both may have gaps between rows, and the result may take the place of `x`."""
        return ACTIVATIONS[activation](x) if factors is None else ACTIVATIONS[activation](x) * factors

    def attend_both_ways(self, out: Tensor, qkv: Tensor, blocks: Tensor, reach: int) -> None:
        """Each row attends to those of its sequence that are at most `reach` away.

        `qkv` is [rows, 3, heads, head size], and `out` [rows, heads, head size].
        """
        by_head = qkv.float().permute(1, 2, 0, 3)
        for first, begin, end in blocks.tolist():
            last = min(first + BLOCK_ROWS, end)
            low, high = max(begin, first - reach), min(end, last + reach)
            queries, (_, keys, values) = by_head[0, :, first:last], by_head[:, :, low:high]
            apart = torch.arange(first, last, device=out.device)[:, None] - torch.arange(low, high, device=out.device)
            attended = functional.scaled_dot_product_attention(queries, keys, values, apart.abs() <= reach)
            out[first:last] = attended.transpose(0, 1)
