"""A residual in several streams."""

import torch
from torch import Tensor

from spillgate.kernels.interface import Kernels
from spillgate.kernels.reference.layers import normalize
from spillgate.kernels.slots import HEADER_WORDS
from spillgate.kernels.streams import Mixer
from spillgate.kernels.types import Norm, Rows


class ReferenceStreams(Kernels):
    def weigh_streams(self, mixes: Tensor, streams: Tensor, mixer: Mixer, live: Tensor, scratch: Tensor) -> None:
        rows, count = slice(int(live)), streams.shape[1]
        part = (torch.arange(len(mixer.bias), device=mixes.device) // count).clamp(max=2)
        logits = unit(streams[rows].flatten(1), mixer.norm_eps) @ mixer.weight.T * mixer.scales[part] + mixer.bias
        mixes[rows, :count] = logits[:, :count].sigmoid() + mixer.eps
        if len(mixer.bias) == count:
            return
        comb = logits[:, 2 * count :].unflatten(1, (count, count)).softmax(2) + mixer.eps
        for turn in range(2 * mixer.rounds - 1):
            comb /= comb.sum(1 + turn % 2, keepdim=True) + mixer.eps
        mixes[rows, count:] = torch.cat([2 * logits[:, count : 2 * count].sigmoid(), comb.flatten(1)], 1)

    def collapse_streams(self, out: Tensor, streams: Tensor, mixes: Tensor, norm: Norm | None, live: Tensor) -> None:
        rows = slice(int(live))
        out[rows] = normalize((mixes[rows, : streams.shape[1], None] * streams[rows]).sum(1), norm)

    def update_streams(self, streams: Tensor, update: Tensor, mixes: Tensor, live: Tensor) -> None:
        rows, count = slice(int(live)), streams.shape[1]
        post, comb = mixes[rows, count : 2 * count], mixes[rows, 2 * count :].unflatten(1, (count, count))
        streams[rows] = post[..., None] * update[rows, None] + comb.mT @ streams[rows].float()

    def look_up_tokens(self, out: Tensor, table: Tensor, slot_table: Tensor, rows: Rows) -> None:
        live = slice(int(rows.live))
        out[live] = table[slot_table[rows.slots[live], HEADER_WORDS + rows.positions[live]]]

    def add_engram(self, streams: Tensor, projected: Tensor, weight: Tensor, eps: float, live: Tensor) -> None:
        rows, (_, count, width) = slice(int(live)), streams.shape
        keys, value = projected[rows].float().unflatten(1, (-1, width)).split([count, 1], 1)
        match = (unit(streams[rows], eps) * unit(keys, eps) * weight).sum(-1, keepdim=True) * width**-0.5
        streams[rows] += value * match.abs().clamp(min=1e-6).sqrt().copysign(match).sigmoid()


def unit(x: Tensor, eps: float) -> Tensor:
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
