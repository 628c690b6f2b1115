"""Fits a model's KV pages to a quantized format, or to summaries.

A head's keys share a large mean, which costs a format precision and tells attention nothing: a vector taken from
every key shifts all of a query's scores alike. The mean hardly depends on the text, so it is measured once, on
made-up tokens, and a page still depends on nothing but the model and its prefix.
"""

from dataclasses import replace

import torch
from torch import Tensor

from spillgate.engine.devices.base import Device
from spillgate.engine.models.cache_layout import PageLayout
from spillgate.engine.models.model import Model
from spillgate.engine.models.sharding import RankInfo
from spillgate.engine.runner.probe import CHUNK, Probe
from spillgate.kernels.formats import QUANTIZED, Encoding
from spillgate.kernels.interface import Kernels
from spillgate.kernels.reference.encodings import decode, encode, hadamard
from spillgate.kernels.reference.layers import read_pages
from spillgate.kernels.types import PagedKV, Rotary

_HORIZON = 4096  # RoPE turns the mean as positions grow; the center is its average over this many


def calibrated_groups(model: Model, kernels: Kernels, device: Device, groups: list[PageLayout]) -> list[PageLayout]:
    """`groups`, with the keys' centers in those that round them first: quantized rows, or else summaries."""
    spec, quantized = model.spec, groups[0].format.quantized
    # A sink's logit would not be shifted with the others.
    if (
        spec.latent
        or spec.sinks
        or any(kind.sinks for kind in spec.attention_kinds)
        or not (quantized or spec.sparsity)
    ):
        return groups
    attended = spec.attention_groups
    fine = [replace(rows, format=QUANTIZED["fp8"]) for rows in groups[: len(attended)]]  # FlashInfer would take 16 bits
    probe = Probe(model, kernels, device, [*fine, *groups[len(fine) :]], CHUNK)
    with kernels.fast_paths.suspended():  # stored pages are named by the centers, to the bit
        probe.extend([(place + 1) * 2654435761 % 2**32 % spec.vocab_size for place in range(CHUNK)])
    groups = list(groups)
    for at, group in enumerate(attended):
        keys = torch.stack([_read_keys(kv, spec.mesh.decode_context) for kv in probe.caches[at]])
        centers = _mean_key(keys, spec.rotary(group))
        if quantized:
            centers = _spare_first_key(centers, keys[:, :, 0], groups[at].format.keys)
        rounding = at if quantized else at + 1
        groups[rounding] = replace(groups[rounding], key_centers=_on(device, centers))
    return groups


def _on(device: Device, centers: Tensor) -> Tensor:
    return device.allocate(centers.nbytes).view(centers.dtype).view(centers.shape).copy_(centers)


def _read_keys(kv: PagedKV, stripes: RankInfo) -> Tensor:
    """[heads, tokens, head size], as RoPE left them."""
    pages = read_pages(kv, torch.arange(len(kv.keys), device=kv.keys.device))[0]
    if kv.stripe.count > 1:  # all stripes must have one center, or their logits would be shifted apart
        stripes.all_gather(everyone := pages.new_empty(stripes.size, *pages.shape), pages.contiguous())
        pages = everyone.movedim(0, 3).flatten(2, 3)
    return hadamard(pages.cpu().transpose(0, 1).flatten(1, 2)[:, :CHUNK])


def _mean_key(keys: Tensor, rotary: Rotary) -> Tensor:
    # To RoPE, a channel and its twin are one complex number. The first token is left out, as it is like no other.
    frequencies = rotary.frequencies
    angles = torch.arange(_HORIZON)[:, None] * frequencies.double()
    turns = torch.polar(torch.ones_like(angles), angles)
    rotated, rest = keys.tensor_split([2 * len(frequencies)], -1)
    twins = (rotated[..., 0::2], rotated[..., 1::2]) if rotary.interleaved else rotated.tensor_split(2, -1)
    mean = (torch.complex(*twins) / turns[:CHUNK])[..., 1:, :].mean(-2) * turns.mean(0)
    channels = torch.stack([mean.real, mean.imag], -1 if rotary.interleaved else -2).flatten(-2)
    return torch.cat([channels, rest[..., 1:, :].mean(-2)], -1).float()


def _spare_first_key(centers: Tensor, first: Tensor, encoding: Encoding) -> Tensor:
    """Move each center by less than a rounding, so that the first token's key is stored exactly.

    Most heads park their spare attention on that key, so its error meets every query. In all but the lowest layers
    it is nearly the same whatever the token.
    """
    stored = hadamard(first - centers)
    return centers + hadamard(stored - decode(encoding, *encode(encoding, stored)))
