"""Checks of the adapters' kernels, for an engine that serves some."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from spillgate.kernels.adapters import TILE, Adapters, Layout, Pair
from spillgate.kernels.checks.rig import Rig

_RANKS = 3, 20
_FIRST = 70  # so that the entries lie past the directory's first tile


def _adapters(rig: Rig, inputs: int, widths: list[int]) -> Adapters:
    """Two, in shuffled pages with gaps of NaN between them. The first lacks every second entry."""
    dtype, images, draw = rig.shapes.dtype, [], rig.random.standard_normal
    page_bytes = 3 * TILE * dtype.itemsize + 64
    for step, rank in zip((2, 1), _RANKS, strict=True):
        pairs = [
            Pair(_FIRST + at, draw((rank, inputs)), draw((rank, widths[at])), 0.1 / (at + 2))
            for at in range(0, len(widths), step)
        ]
        images.append(Layout(pairs, _FIRST + len(widths), dtype).pack(page_bytes))
    packed = torch.cat(images)
    pages, pool = rig.random.permutation(len(packed)), torch.full((len(packed), page_bytes), 0xFF, dtype=torch.uint8)
    pool[pages, : packed.shape[1]] = packed
    second = len(images[0])
    lists = np.resize([0, -1, second, 0, *[second] * 14, 0, 0], rig.size)
    return Adapters.over(pool.to(rig.device), dtype, rig.ints(pages), rig.ints(lists), max(_RANKS))


def check_adapt(rig: Rig) -> list[Tensor]:
    """A fused product, one for each head, and one for each expert."""
    inputs, outputs = min(rig.shapes.inputs, 300), []
    routed = {"tokens": rig.ints(np.arange(rig.size)[::-1]), "starts": rig.ints([0, 1, 1, rig.count // 2, rig.count])}
    routed["wave"] = rig.ints([0, 0, -1, 0])
    for widths, heads, groups, rows in ([150, 7], 1, 1, {}), ([40], 2, 2, {}), ([33], 1, 4, routed):
        adapters = replace(_adapters(rig, inputs, widths * groups), **rows)  # type: ignore[arg-type]
        out, x = rig.buffer(heads, sum(widths)), rig.buffer(heads, inputs + 8)[..., :inputs]
        scratch = rig.scratch(rig.kernels.adapter_scratch(rig.size * heads, len(widths), adapters.max_rank))
        rig.kernels.adapt(out, x, adapters, _FIRST, widths, rig.live, scratch)
        outputs.append(out[: rig.count])
    return outputs


def check_adapt_embedding(rig: Rig) -> list[Tensor]:
    tokens, width = 75, min(rig.shapes.inputs, 300)
    out, slot_table = rig.buffer(width), rig.slot_table([{}] * len(rig.shapes.runs), tokens)
    rig.kernels.adapt_embedding(
        out, _adapters(rig, tokens, [width]), _FIRST, slot_table, rig.batch(rig.shapes.runs).rows
    )
    return [out[: rig.count]]
