"""Fits a model's KV pages to a quantized format.

A head's keys share a large mean, which costs a format precision and tells attention nothing: a vector taken from
every key shifts all of a query's scores alike. The mean hardly depends on the text, so it is measured once, on
made-up tokens, and a page still depends on nothing but the model and its prefix.
"""

from dataclasses import replace

import torch
from torch import Tensor

from spillgate.engine.devices.base import Device
from spillgate.engine.kv.layout import PageLayout
from spillgate.engine.models.decoder import Decoder
from spillgate.engine.runner.probe import CHUNK, Probe
from spillgate.kernels.interface import Kernels, PagedKV
from spillgate.kernels.reference.encodings import mix
from spillgate.kernels.reference.layers import read_pages

_HORIZON = 4096  # RoPE turns the mean as positions grow; the center is its average over this many


def calibrated_groups(model: Decoder, kernels: Kernels, device: Device, groups: list[PageLayout]) -> list[PageLayout]:
    """`groups`, with their keys' centers if they are quantized."""
    if not any(group.format.quantized for group in groups):
        return groups
    probe = Probe(model, kernels, device, groups, CHUNK)
    probe.extend([(place + 1) * 2654435761 % 2**32 % model.spec.vocab_size for place in range(CHUNK)])
    centers = [torch.stack([_center(kv, model.spec.rope_frequencies) for kv in layers]) for layers in probe.caches]
    return [
        replace(group, key_centers=each.to(device.torch_device)) for group, each in zip(groups, centers, strict=True)
    ]


def _center(kv: PagedKV, frequencies: Tensor) -> Tensor:
    pages = read_pages(kv, torch.arange(len(kv.keys), device=kv.keys.device))[0].cpu()
    keys = mix(pages.transpose(0, 1).flatten(1, 2)[:, :CHUNK])
    # To RoPE, a channel and its twin are one complex number. The first token is left out, as it is like no other.
    angles = torch.arange(_HORIZON)[:, None] * frequencies.double()
    turns = torch.polar(torch.ones_like(angles), angles)
    center = (torch.complex(*keys.chunk(2, -1)) / turns[:CHUNK])[:, 1:].mean(1) * turns.mean(0)
    return torch.cat([center.real, center.imag], -1).float()
