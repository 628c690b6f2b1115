"""Checks for a back end that picks its kernels by a step's size and a matrix's shape: all that serving will pick."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from spillgate.kernels.interface import Kernels
from spillgate.kernels.reference.layers import read_rows
from spillgate.kernels.shapes import Runs, Shapes
from spillgate.kernels.tracing import Call
from spillgate.kernels.types import Matrix

_STEPS: list[Runs] = [
    (*((9 * at, 1) for at in range(40)), (3000, 1)),  # a large batch, of which only one context is split
    ((50, 7), (1300, 7)),  # drafts, in a taller tile
    ((70, 16), (500, 16)),
    ((30, 1), (900, 17)),  # prompts on long contexts, which are split
    ((30, 1), (2500, 100)),
    ((30, 1), (0, 300)),  # and one that is not
]
_TALLEST_TILE = 128
_JUDGED = 128  # of a matrix's outputs, as all would need memory that the weights may have taken


def steps(shapes: Shapes) -> Iterator[tuple[str, Shapes]]:
    """Checks by name, at the steps that reach each tile of attention."""
    names = ["attend", "replay", *(["attend_variants"] if shapes.attentions else [])]
    if shapes.latent or shapes.selected:
        names = ["attend_latent" if shapes.latent else "attend_selected"]
        names += ["select", "score_index" if shapes.indexer else "score_summaries"] if shapes.selected else []
    if shapes.compressed:
        names = ["attend_compressed", "score_entries", "pick_entries"]
    for runs in _STEPS:
        yield from (
            (name, replace(shapes, runs=runs, selected=shapes.served_selection or shapes.selected)) for name in names
        )


def products(calls: list[Call]) -> Iterator[tuple[Call, int]]:
    """One call for each kind of product among a largest step's, with each count of rows that may get its own kernel."""
    kinds = {_kind(call): call for call in calls if call.kernel in ("linear", "grouped_linear")}
    for call in kinds.values():
        out, x, weight = call.args[:3]
        is_plain = weight.scales is None and not weight.parts
        if not is_plain or out.dtype != x.dtype or call.kernel == "grouped_linear":  # the rest is cuBLAS
            # A head, which has no scratch, may also score a prompt in chunks of any size.
            most = len(x) if len(call.args) > 5 else max(len(x), _TALLEST_TILE)
            yield from ((call, rows) for rows in {most, *(1 << power for power in range(most.bit_length()))})


def _kind(call: Call) -> tuple[object, ...]:
    out, x, weight, *rest = call.args
    parts = weight.parts or [weight]
    planes = [(part.form, plane.shape, plane.dtype) for part in parts for plane in part.planes.values()]
    return call.kernel, out.dtype, out.stride(), x.shape, x.stride(), *planes, *(each is None for each in rest)


def run_product(kernels: Kernels, call: Call, rows: int, recorded: bool) -> tuple[Tensor, Tensor]:
    """Some outputs of a call's own matrix on new rows, and what they should be."""
    grouped, (like_out, like_x, weight), device = (
        call.kernel == "grouped_linear",
        call.args[:3],
        call.args[2].data.device,
    )
    bias, has_scratch = call.args[4 if grouped else 3], len(call.args) > 5 and call.args[5] is not None
    out, x = (
        torch.empty_strided((rows, like.shape[1]), like.stride(), dtype=like.dtype, device=device)
        for like in (like_out, like_x)
    )
    _fill_lossless(x)
    size = kernels.product_scratch(rows, x.shape[1], weight, x.dtype)
    scratch = torch.full((size,), 0xFF, dtype=torch.uint8, device=device) if has_scratch else None
    edges = _uneven_starts(rows, len(weight.data)) if grouped else [0, rows]
    starts = torch.tensor(edges, dtype=torch.int32, device=device)

    def step(kernels: Kernels) -> None:
        if grouped:
            kernels.grouped_linear(out, x, weight, starts, bias, scratch)
        else:
            kernels.linear(out, x, weight, bias, starts[1:], scratch)

    out.fill_(torch.nan)
    if recorded:
        kernels.record(step)()
    else:
        step(kernels)
    judged = torch.linspace(0, weight.outputs - 1, min(_JUDGED, weight.outputs), device=device).long()
    expected = torch.empty(rows, len(judged), device=device)
    for expert, (start, end) in enumerate(pairwise(edges)):
        if start < end:
            matrix: Matrix = weight[expert] if grouped else weight
            added = 0 if bias is None else (bias[expert] if grouped else bias)[judged].float()
            expected[start:end] = x[start:end].float() @ read_rows(matrix, judged).T + added
    return out[:, judged], expected.to(x.dtype)


def _fill_lossless(x: Tensor) -> None:
    """Rows that rounding to e4m3 leaves as they are, whether each 128 inputs get a scale or all share one."""
    generator = torch.Generator(x.device).manual_seed(0)
    x.copy_(torch.empty_like(x).normal_(0, 50, generator=generator).clamp_(-448, 448).round_().to(torch.float8_e4m3fn))
    x[:, ::128] = 448
    powers = torch.randint(-13, -10, (len(x), math.ceil(x.shape[1] / 128)), generator=generator, device=x.device)
    x.mul_(powers.exp2().to(x.dtype).repeat_interleave(128, 1)[:, : x.shape[1]])


def _uneven_starts(rows: int, experts: int) -> list[int]:
    """A few experts have all the rows, the first and the last among them."""
    random = np.random.default_rng(rows)
    busy = [0, experts - 1, *random.integers(experts, size=6)]
    return [0, *np.bincount(random.choice(busy, rows), minlength=experts).cumsum().tolist()]
