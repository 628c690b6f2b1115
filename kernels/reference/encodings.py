"""What the bytes of a quantized row mean. Each function works along its tensors' last axis."""

import torch
from torch import Tensor

from spillgate.kernels.formats import GREATEST_PEAK, LEAST_PEAK, SCALE_STEPS, Encoding

_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def hadamard(heads: Tensor) -> Tensor:
    """The orthonormal Hadamard transform, which spreads an outlier over the head. It is its own inverse.

    If the size is no power of two, it mixes a run of channels with the same run in the head's other half.
    """
    half = heads.shape[-1] // 2
    run = half & -half
    for span in [*(1 << bit for bit in range(run.bit_length() - 1)), half]:
        first, second = heads.unflatten(-1, (-1, 2, span)).unbind(-2)
        heads = torch.stack([first + second, first - second], -2).flatten(-3)
    return heads * float((2 * run) ** -0.5)


def encode(encoding: Encoding, rows: Tensor, search: bool = True) -> tuple[Tensor, Tensor]:
    """The bytes of the codes, and of the scales. Without `search`, an NVFP4 scale fits its block's peak to 6."""
    if encoding is Encoding.NVFP4:
        return _encode_nvfp4(rows.float().unflatten(-1, (-1, 16)), SCALE_STEPS if search else range(1))
    if encoding is Encoding.MXFP4:
        blocks = rows.float().unflatten(-1, (-1, 32))
        scales = _power_above(_divide(blocks.abs().amax(-1).clamp(min=6 * 2.0**-126), 6))
        return _join(_to_e2m1(blocks / _decode_scales(encoding, scales)[..., None]).flatten(-2)), scales
    blocks = rows.float().unflatten(-1, (-1, 32) if encoding is Encoding.MXFP8 else (1, -1))
    exact = _divide(blocks.abs().amax(-1).clamp(LEAST_PEAK, GREATEST_PEAK), 448)
    if encoding is Encoding.MXFP8:
        scales = _power_above(exact)
    else:
        scales = exact.flatten().view(torch.uint8).view(*rows.shape[:-1], 4)
    return _to_e4m3(blocks / _decode_scales(encoding, scales)[..., None]).flatten(-2), scales


def decode(encoding: Encoding, codes: Tensor, scales: Tensor | None) -> Tensor:
    if scales is None:
        return codes.float()
    if encoding in (Encoding.NVFP4, Encoding.MXFP4):
        numbers = _from_e2m1(torch.stack([codes & 15, codes >> 4], -1).flatten(-2))
    else:
        numbers = _from_e4m3(codes)
    factors = _decode_scales(encoding, scales)
    return numbers * factors.repeat_interleave(numbers.shape[-1] // factors.shape[-1], -1)


def summarize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Two bits a channel, 16 channels to an int32 from its low end, and a bfloat16 scale.

    Mixed channels are nearly normal, and for those the best even steps are one standard deviation. The scale makes
    a summary's product with its own row come out right, so that strong matches are not underrated.
    """
    squares = rows.square().sum(-1, keepdim=True) + 1e-20
    step = (squares / rows.shape[-1]).sqrt()
    codes = (rows >= -step).int() + (rows >= 0) + (rows >= step)
    scales = squares[..., 0] / ((rows * (codes - 1.5)).sum(-1) + 1e-10)
    return (codes.unflatten(-1, (-1, 16)) << _shifts(rows)).sum(-1).int(), scales.bfloat16()


def unsummarize(words: Tensor, scales: Tensor) -> Tensor:
    return (words[..., None] >> _shifts(words) & 3).flatten(-2).sub(1.5) * scales[..., None].float()


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(0, 32, 2, device=like.device)


def _decode_scales(encoding: Encoding, scales: Tensor) -> Tensor:
    if encoding is Encoding.FP8:
        return scales.contiguous().view(torch.float32)
    return _from_e4m3(scales) if encoding is Encoding.NVFP4 else (scales.int() << 23).view(torch.float32)


def _encode_nvfp4(blocks: Tensor, steps: range) -> tuple[Tensor, Tensor]:
    """Each block takes the scale that leaves the least squared error; of equals, the smallest."""
    fitted = _to_e4m3(_divide(blocks.abs().amax(-1, keepdim=True), 6))
    tried = (fitted + torch.tensor(steps, device=blocks.device)).clamp(1, 126).byte()
    factors, blocks = _from_e4m3(tried)[..., None], blocks[..., None, :]
    codes = _to_e2m1(blocks / factors)
    best = (_from_e2m1(codes) * factors - blocks).square().sum(-1).argmin(-1, keepdim=True)
    return _join(codes.take_along_dim(best[..., None], -2).flatten(-3)), tried.take_along_dim(best, -1)[..., 0]


def _join(nibbles: Tensor) -> Tensor:
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def _power_above(x: Tensor) -> Tensor:
    """The byte of the least power of two that is no smaller."""
    return ((x.view(torch.int32) + 0x7FFFFF) >> 23).byte()


def _divide(x: Tensor, by: float) -> Tensor:
    return x / torch.full_like(x, by)  # given a number, CUDA would multiply by its reciprocal


def _to_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def _from_e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def _to_e2m1(x: Tensor) -> Tensor:
    """Steps are 0.5 below 2, 1 below 4 and then 2. Like `round`, a tie goes to the even code."""
    size = x.abs().clamp(max=6)
    codes = torch.where(size < 2, (size * 2).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    return codes.byte() | x.signbit().byte() << 3


def _from_e2m1(codes: Tensor) -> Tensor:
    return torch.tensor([*_E2M1, *(-each for each in _E2M1)], device=codes.device)[codes.int()]
