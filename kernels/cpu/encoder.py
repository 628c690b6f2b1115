"""An encoder's kernels in C++."""

from torch import Tensor

from spillgate.kernels.cpu.backend import CpuKernels
from spillgate.kernels.encoder import BLOCK_ROWS, EncoderKernels
from spillgate.kernels.tracing import Call


class CpuEncoderKernels(EncoderKernels):
    def __init__(self, kernels: CpuKernels) -> None:
        self._kernels = kernels

    def add_layer_norm(
        self, out: Tensor, residual: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> None:
        self._run("add_layer_norm", out, residual, update, weight, bias, float(eps))

    def activate(self, x: Tensor, factors: Tensor | None, activation: str) -> Tensor:
        if activation != "gelu":
            return super().activate(x, factors, activation)
        self._run("gelu", x, factors)
        return x

    def attend_both_ways(self, out: Tensor, qkv: Tensor, blocks: Tensor, reach: int) -> None:
        self._run("attend_both_ways", out, *qkv.unbind(1), blocks, BLOCK_ROWS, reach)

    def _run(self, kernel: str, *args: object) -> None:
        self._kernels.program([Call(kernel, args)])()
