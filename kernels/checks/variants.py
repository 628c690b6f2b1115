"""Checks for what only some models ask of the forward pass's kernels. `needed` names those of one model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from spillgate.kernels.checks import cells, compressed, layers
from spillgate.kernels.checks.caches import watch_store
from spillgate.kernels.checks.rig import Rig
from spillgate.kernels.shapes import AttentionKind, Shapes
from spillgate.kernels.types import Launch, Norm, PagedKV, Rotary, Router, Routes, Softmax

_LONGEST_WINDOW = 70  # the checks' contexts are short
_LONGEST_CHUNK = 62  # so that one ends within a run


def needed(shapes: Shapes) -> list[str]:
    wanted = {
        "rotate_variants": shapes.attentions,
        "attend_variants": shapes.attentions,
        "activations": shapes.activations,
        "gate": shapes.gates,
        "norm_in_place": shapes.post_norms,
        "head_norms": shapes.head_norms,
        "stream_scale": shapes.stream_scales,
        "squared_relu": shapes.squared_relu,
        "soft_cap": shapes.logit_cap,
        "expert_gains": shapes.expert_gains,
        "expert_bias": shapes.expert_bias,
        "published": shapes.published,
        "convolve": shapes.recurrent,
        "recur": shapes.recurrent,
        "gated_norm": shapes.recurrent,
        "adapt": shapes.adapters,
        "adapt_embedding": shapes.adapters,
    }
    return [name for name, reason in wanted.items() if reason] + compressed.needed(shapes)


def _kinds(rig: Rig) -> Iterator[tuple[AttentionKind, Rig]]:
    for kind in rig.shapes.attentions:
        yield kind, rig.but(heads=kind.heads, kv_heads=kind.kv_heads, head_size=kind.head_size)


def _cache(rig: Rig, kind: AttentionKind) -> PagedKV:
    return cells.cache(rig, value_size=kind.value_size) if kind.value_size else rig.cache()


def _rotary(rig: Rig, kind: AttentionKind) -> Rotary | None:
    if not (kind.rotated or kind.ramp):
        return None
    rotary = rig.rotary(kind.interleaved, kind.rotated)
    rotary = replace(rotary, frequencies=rotary.frequencies[: kind.rotated // 2], ramp=kind.ramp / 2, ramp_span=4)
    if kind.axes:
        axes = rig.ints([pair % 3 for pair in range(len(rotary.frequencies))])
        rows = len(rig.batch(rig.shapes.runs).sequences)
        shifts = rig.ints([at % 7 - 3 for at in range(3 * 16 * rows)]).view(3, -1)  # as wide apart as a step's
        rotary = replace(rotary, axes=axes, shifts=shifts)
    is_long = rig.ints([sequence % 2 for sequence in range(len(rig.shapes.runs))])
    return replace(rotary, long_frequencies=rotary.frequencies / 3, is_long=is_long) if kind.long else rotary


def check_rotate_variants(model: Rig) -> list[Tensor]:
    outputs = []
    for kind, rig in _kinds(model):
        _, q_norm, k_norm, _ = layers.random_rotation(rig)
        qkv = rig.buffer(kind.heads + 2 * kind.kv_heads + 1, kind.head_size)[:, :-1]  # as if a gate followed
        values = rig.buffer(2, kind.kv_heads, kind.value_size)[:, 1] if kind.value_size else None
        qkv = qkv[:, : -kind.kv_heads] if kind.value_size else qkv
        rotation, kv, batch = (qkv, q_norm, k_norm, _rotary(rig, kind)), _cache(rig, kind), rig.batch(rig.shapes.runs)
        if kind.shared:
            outputs.append((queries := rig.buffer(kind.heads, kind.head_size))[: rig.count])
            rig.kernels.rope_and_cache(queries, q_norm, None, rotation[3], replace(kv, read_only=True), batch)
        if kind.bounded and not kind.window:
            kv = replace(kv, stored_from=rig.ints([start + length // 2 for start, length in rig.shapes.runs]))
        stored = watch_store(rotation, kv, batch, values)
        rig.kernels.rope_and_cache(*rotation, kv, batch, values)
        outputs += [qkv[: rig.count, : kind.heads], *stored()]
    return outputs


def check_attend_variants(model: Rig) -> list[Tensor]:
    outputs = []
    for kind, rig in _kinds(model):
        window = min(kind.window, _LONGEST_CHUNK if kind.chunked else _LONGEST_WINDOW)
        kv, runs = replace(_cache(rig, kind), window=window, chunked=kind.chunked), rig.shapes.runs
        page_size, seen_from = rig.shapes.page_size, [0] * len(runs)
        if kind.bounded and kind.window:
            seen_from = [max(0, start - kv.window // 4) // page_size * page_size for start, _ in runs]
            kv = replace(kv, seen_from=rig.ints(seen_from))
        # Pages before a window have gone to other uses, so they may hold anything.
        for (start, _), first, seen in zip(runs, rig.page_starts(runs), seen_from, strict=False):
            gone = max(seen, start + 1 - kv.window) // page_size if kv.window else 0
            for plane in kv.planes:
                plane[kv.pages[first : first + gone]] = torch.nan if plane.is_floating_point() else 0xFF
        sinks = rig.floats(kind.heads, scale=2, dtype=torch.float32) if kind.sinks else None
        softmax = Softmax(sinks, min(kind.cap, 2.0)) if kind.sinks or kind.cap else None  # a cap that these logits feel
        out = rig.buffer(kind.heads, kind.value_size or kind.head_size)
        scratch = rig.scratch(rig.kernels.attention_scratch(rig.size, kind.heads, kind.head_size, kind.kv_heads))
        rig.prepare_attention(kv, runs, Launch.EAGER, cap=softmax.cap if softmax else 0.0)
        rig.kernels.attend(out, rig.queries(), kv, rig.batch(runs), rig.scale, scratch, softmax)
        outputs += rig.by_sequence(out)
    return outputs


def check_activations(rig: Rig) -> list[Tensor]:
    outputs = []
    for activation in rig.shapes.activations:
        for spread in 1, 8:  # where it bends, and where it clamps
            out = rig.buffer(rig.shapes.outputs)
            rig.kernels.gated_silu(out, rig.buffer(2 * rig.shapes.outputs) * spread, rig.live, activation)
            outputs.append(out[: rig.count])
    return outputs


def check_gate(rig: Rig) -> list[Tensor]:
    width, outputs = rig.shapes.heads * rig.shapes.head_size, []
    for gates in 1, rig.shapes.heads, width:
        x = rig.buffer(width)
        rig.kernels.gate(x, rig.buffer(2, gates)[:, 1], rig.live)
        outputs.append(x[: rig.count])
    return outputs


def check_norm_in_place(rig: Rig) -> list[Tensor]:
    x = rig.buffer(rig.shapes.inputs)
    rig.kernels.add_rms_norm(x, x, None, Norm(rig.floats(rig.shapes.inputs, dtype=torch.float32), 1e-5), rig.live)
    return [x[: rig.count]]


def check_head_norms(rig: Rig) -> list[Tensor]:
    heads, size, outputs = rig.shapes.heads, rig.shapes.head_size, []
    for shape in (heads, size), (1, heads * size):
        outputs.append((both := rig.buffer(2, *shape))[: rig.count])
        rig.kernels.gated_norm(both[:, 1], None, rig.norm(shape[1]), False, rig.live)
    return outputs


def check_stream_scale(rig: Rig) -> list[Tensor]:
    residual, hidden = rig.buffer(rig.shapes.inputs), rig.buffer(rig.shapes.inputs)
    norm = replace(rig.norm(rig.shapes.inputs), stream_scale=rig.floats(1, dtype=torch.float32))
    rig.kernels.add_rms_norm(hidden, residual, hidden, norm, rig.live)
    return [residual[: rig.count], hidden[: rig.count]]


def check_squared_relu(rig: Rig) -> list[Tensor]:
    rig.kernels.squared_relu(x := rig.buffer(rig.shapes.outputs), rig.live)
    return [x[: rig.count]]


def check_soft_cap(rig: Rig) -> list[Tensor]:
    cap = rig.shapes.logit_cap
    rig.kernels.soft_cap(x := rig.buffer(rig.shapes.outputs) * cap, cap, rig.live)
    return [x[: rig.count]]


def check_expert_gains(rig: Rig) -> list[Tensor]:
    experts, floats = rig.shapes.experts, partial(rig.floats, dtype=torch.float32)
    routes = Routes.take(partial(torch.empty, device=rig.device), rig.size, rig.shapes.picks, experts)
    rig.kernels.pick_experts(routes, floats(rig.size, experts), Router(normalize=True, gains=floats(experts)), rig.live)
    return [routes.shares[: rig.count]]


def _starts(rig: Rig) -> Tensor:
    return rig.ints([0, 0, 1, rig.count - rig.count // 3, rig.count])


def check_expert_bias(rig: Rig) -> list[Tensor]:
    starts, outputs = _starts(rig), []
    for x, weights in rig.operands(stacked=len(starts) - 1):
        out = rig.buffer(weights.outputs)
        rig.kernels.grouped_linear(out, x, weights, starts, rig.floats(len(starts) - 1, weights.outputs))
        outputs.append(out[: rig.count])
    return outputs
