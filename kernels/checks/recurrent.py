"""A check for each kernel of a recurrent layer."""

import torch
from torch import Tensor

from spillgate.kernels.checks.rig import Rig
from spillgate.kernels.types import Norm, PagedState, Recurrence, Recurrent, Signals

_LONG_RUN = 9, 83  # more rows than a back end scans at once


def _sizes(rig: Rig) -> Recurrent:
    assert rig.shapes.recurrent
    return rig.shapes.recurrent


def _paged(rig: Rig) -> PagedState:
    """The second of two layers. Sequences start from zeros, from a page that they share, or from one they overwrite.

    A short run keeps the state after each row, as drafts do. A long one keeps two on its way, and its last.
    """
    sizes, sources, targets, pages = _sizes(rig), [], [], 1
    for sequence, (start, length) in enumerate(rig.shapes.runs):
        kept = range(length) if length <= 5 else [length // 7, length // 7 + 1, length - 1]
        sources.append(-1 if not start else 0 if sequence % 2 == 0 else pages + len(kept) // 2)
        targets += [pages + kept.index(row) if row in kept else -1 for row in range(length)]
        pages += len(kept)
    shapes = (sizes.taps - 1, sizes.channels), (sizes.heads, sizes.key_size, sizes.value_size)
    conv, state = (rig.floats(pages, 2, *shape, scale=0.3, dtype=torch.float32)[:, 1] for shape in shapes)
    return PagedState(conv, state, rig.ints([*sources, 0]), rig.ints(targets + [0] * rig.shapes.padding))


def _with_a_long_run(rig: Rig) -> Rig:
    return rig.but(runs=(*rig.shapes.runs, _LONG_RUN))


def check_convolve(model: Rig) -> list[Tensor]:
    rig, sizes = _with_a_long_run(model), _sizes(model)
    out, x, paged = rig.buffer(sizes.channels), rig.buffer(2, sizes.channels)[:, 1], _paged(rig)
    weight, bias = (rig.floats(*shape, sizes.channels, dtype=torch.float32) for shape in ([sizes.taps], []))
    rig.kernels.convolve(out, x, weight, None if sizes.delta else bias, paged, rig.batch(rig.shapes.runs))
    return [out[: rig.count], paged.conv]


def check_recur(model: Rig) -> list[Tensor]:
    """At two sizes, as a back end may have other kernels for a step of few rows."""
    return _recur(model) + _recur(_with_a_long_run(model))


def _recur(rig: Rig) -> list[Tensor]:
    sizes, paged = _sizes(rig), _paged(rig)
    keyed = sizes.key_heads * sizes.key_size
    queries, keys, values = rig.buffer(sizes.channels).tensor_split([keyed, 2 * keyed], 1)
    queries, keys = (each.unflatten(1, (sizes.key_heads, -1)) for each in (queries, keys))
    steps, strengths = rig.buffer(2, sizes.heads).unbind(1)
    signals = Signals(queries, keys, values.unflatten(1, (sizes.heads, -1)), steps, strengths if sizes.delta else None)
    step_bias, skips = rig.floats(2, sizes.heads, dtype=torch.float32)
    rates = -torch.logspace(-2.5, 1.2, sizes.heads).to(rig.device)  # from heads that remember to those that forget
    out = rig.buffer(sizes.heads, sizes.value_size)
    scratch = rig.scratch(rig.kernels.recurrence_scratch(rig.size, sizes))
    recurrence = Recurrence(rates, step_bias, None if sizes.delta else skips)
    rig.kernels.recur(out, signals, recurrence, paged, rig.batch(rig.shapes.runs), scratch)
    # A state is made of products of activations, so it is no finer than they are.
    return [*rig.by_sequence(out), *paged.state.to(rig.activations)]


def check_gated_norm(rig: Rig) -> list[Tensor]:
    sizes = _sizes(rig)
    width, groups = sizes.heads * sizes.value_size, sizes.heads if sizes.delta else sizes.key_heads
    x, norm = rig.buffer(groups, width // groups), Norm(rig.floats(sizes.value_size if sizes.delta else width), 1e-5)
    rig.kernels.gated_norm(x, rig.buffer(2, width)[:, 1], norm, not sizes.delta, rig.live)
    return [x[: rig.count]]
