"""Weights as small integers, with a scale for each group of inputs."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Quantized:
    """A weight on the host. Entry [o, i] is (codes[o, i] - zeros[o, g]) * scales[o, g], where g is i's group."""

    bits: int  # 4 or 8
    codes: Tensor  # uint8 [outputs, inputs], each below 2**bits
    scales: Tensor  # float32 [outputs, groups]; the groups are equal runs of inputs
    zeros: Tensor  # uint8, shaped like `scales`; with 8 bits, all are 128

    def dequantize(self) -> Tensor:
        codes: Tensor = self.codes.unflatten(1, (self.scales.shape[1], -1))
        return codes.float().sub(self.zeros[..., None]).mul(self.scales[..., None]).flatten(1)
