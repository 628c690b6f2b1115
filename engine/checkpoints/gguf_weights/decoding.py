"""From the bytes of ggml's types to our block formats, with every value unchanged, or else to floats."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spillgate.kernels.blocks import GGUF_FORMATS, Blocks

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_SLAB = 1 << 20  # bytes that are decoded at a time, so that the temporaries stay small


def is_readable(kind: str) -> bool:
    if kind in FLOATS or kind in _LAYOUTS:
        return True
    try:
        _widen(kind, torch.zeros(1, _block_bytes(kind), dtype=torch.uint8))
    except NotImplementedError:
        return False
    return True


def decode(kind: str, rows: Tensor) -> Tensor | Blocks:
    """`rows` are bytes, one row for each output."""
    if kind in FLOATS:
        return rows.view(FLOATS[kind])
    slabs = rows.split(max(1, _SLAB // rows.shape[1]))
    if kind not in _LAYOUTS:
        return torch.cat([_widen(kind, slab) for slab in slabs])
    sizes, unpack = _LAYOUTS[kind]
    parts = []
    for slab in slabs:
        by_block = unpack(*slab.reshape(-1, sum(sizes)).split(sizes, 1))
        by_row: list[Any] = [None if plane is None else plane.reshape(len(slab), -1) for plane in by_block]
        parts.append(Blocks.from_codes(GGUF_FORMATS[kind], *by_row))
    return Blocks.concatenate(parts)


def _widen(kind: str, rows: Tensor) -> Tensor:
    import gguf  # the common types do without it

    return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[kind]))


def _block_bytes(kind: str) -> int:
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]


def _fields(octets: Tensor, bits: int, run: int, up: int = 0) -> Tensor:
    """ggml fills each run of bytes by layers: first all their lowest bits, then all their next ones.

    Each field gets a byte, and is moved `up` in it. torch shifts eight bytes as fast as one, so they go by words.
    """
    shifts, mask = range(0, 8, bits), 2**bits - 1
    if run == 1:
        table = ((torch.arange(256)[:, None] >> torch.tensor(shifts) & mask) << up).byte().view(_WORDS[len(shifts)])
        fields: Tensor = table.flatten().index_select(0, octets.flatten().int())
        return fields.view(len(octets), -1).view(torch.uint8)
    size = min(run, 8)
    words = _aligned(octets).view(_WORDS[size]).view(len(octets), -1, run // size)
    layers = (words >> shift - up if shift >= up else words << up - shift for shift in shifts)
    fields = torch.stack(list(layers), 2).flatten(1).view(torch.uint8)
    return fields.bitwise_and_(mask << up)


def _aligned(octets: Tensor) -> Tensor:
    return octets.clone(memory_format=torch.contiguous_format).view(-1)


def _half(octets: Tensor) -> Tensor:
    return _aligned(octets).view(torch.float16)


def _signed(octets: Tensor, less: int = 0) -> Tensor:
    return octets.view(torch.int8) - less


# Each of these takes the fields of its type's blocks, and gives what `Blocks.from_codes` takes.
Planes = tuple[Tensor | None, ...]


def _small(scale: Tensor, low: Tensor, *, high: Tensor | None = None, offset: Tensor | None = None) -> Planes:
    codes = _fields(low, 4, 16) if high is None else _fields(low, 4, 16) | _fields(high, 1, 1, 4)
    return codes, _half(scale), None, None if offset is None else -_half(offset)


def _k_with_mins(factor: Tensor, min_factor: Tensor, packed: Tensor, *rest: Tensor) -> Planes:
    """Four scales and four mins have a byte each. The other four of each lie in what is left of the 12 bytes."""
    first, nibbles = packed[:, :8], _fields(packed[:, 8:], 4, 4)
    both = torch.stack([first & 63, nibbles | first >> 6 << 4], 1).view(torch.int8)
    codes = _fields(rest[-1], 4, 32)
    if len(rest) == 2:
        codes |= _fields(rest[0], 1, 32, 4)
    return codes, both[..., :4], _half(factor), both[..., 4:], _half(min_factor)


def _q2_k(packed: Tensor, codes: Tensor, factor: Tensor, min_factor: Tensor) -> Planes:
    return _fields(codes, 2, 32), _signed(packed & 15), _half(factor), _signed(packed >> 4), _half(min_factor)


def _q3_k(high: Tensor, low: Tensor, packed: Tensor, factor: Tensor) -> Planes:
    scales = _fields(packed[:, :8], 4, 8) | _fields(packed[:, 8:], 2, 4, 4)
    return _fields(low, 2, 32) | _fields(high, 1, 32, 2), _signed(scales, 32), _half(factor)


def _q6_k(low: Tensor, high: Tensor, scales: Tensor, factor: Tensor) -> Planes:
    return _fields(low, 4, 64) | _fields(high, 2, 32, 4), _signed(scales), _half(factor)


def _iq4_xs(factor: Tensor, high: Tensor, low: Tensor, codes: Tensor) -> Planes:
    return _fields(codes, 4, 16), _signed(_fields(low, 4, 1) | _fields(high, 2, 1, 4), 32), _half(factor)


_LAYOUTS: dict[str, tuple[list[int], Callable[..., Planes]]] = {  # the bytes of each field of a block
    "Q8_0": ([2, 32], lambda scale, codes: (codes ^ 0x80, _half(scale))),
    **dict.fromkeys(("Q4_0", "IQ4_NL"), ([2, 16], _small)),
    "Q4_1": ([2, 2, 16], lambda scale, offset, low: _small(scale, low, offset=offset)),
    "Q5_0": ([2, 4, 16], lambda scale, high, low: _small(scale, low, high=high)),
    "Q5_1": ([2, 2, 4, 16], lambda scale, offset, high, low: _small(scale, low, high=high, offset=offset)),
    "MXFP4": ([1, 16], lambda scale, codes: (_fields(codes, 4, 16), scale)),
    "Q2_K": ([16, 64, 2, 2], _q2_k),
    "Q3_K": ([32, 64, 12, 2], _q3_k),
    "Q4_K": ([2, 2, 12, 128], _k_with_mins),
    "Q5_K": ([2, 2, 12, 32, 128], _k_with_mins),
    "Q6_K": ([128, 64, 16, 2], _q6_k),
    "IQ4_XS": ([2, 2, 4, 128], _iq4_xs),
}
