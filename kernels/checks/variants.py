"""Checks for what only some models ask of the forward pass's kernels. `needed` names those of one model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from spillgate.kernels.blocks import MXFP4, Blocks
from spillgate.kernels.checks import layers
from spillgate.kernels.checks.caches import watch_store
from spillgate.kernels.checks.rig import Rig
from spillgate.kernels.shapes import AttentionKind, Shapes
from spillgate.kernels.types import Launch, Norm, Softmax

_LONGEST_WINDOW = 70  # the checks' contexts are short


def needed(shapes: Shapes) -> list[str]:
    wanted = {
        "rotate_variants": shapes.attentions,
        "attend_variants": shapes.attentions,
        "activations": shapes.activations,
        "gate": shapes.gates,
        "norm_in_place": shapes.post_norms,
        "expert_bias": shapes.expert_bias,
        "mxfp4": shapes.mxfp4,
        "convolve": shapes.recurrent,
        "recur": shapes.recurrent,
        "gated_norm": shapes.recurrent,
    }
    return [name for name, reason in wanted.items() if reason]


def _kinds(rig: Rig) -> Iterator[tuple[AttentionKind, Rig]]:
    for kind in rig.shapes.attentions:
        yield kind, rig.but(heads=kind.heads, kv_heads=kind.kv_heads, head_size=kind.head_size)


def check_rotate_variants(model: Rig) -> list[Tensor]:
    outputs = []
    for kind, rig in _kinds(model):
        _, q_norm, k_norm, _ = layers.random_rotation(rig)
        qkv = rig.buffer(kind.heads + 2 * kind.kv_heads + 1, kind.head_size)[:, :-1]  # as if a gate followed
        turned = rig.rotary(size=kind.rotated) if kind.rotated else None
        rotation, kv, batch = (qkv, q_norm, k_norm, turned), rig.cache(), rig.batch(rig.shapes.runs)
        if kind.bounded and not kind.window:
            kv = replace(kv, stored_from=rig.ints([start + length // 2 for start, length in rig.shapes.runs]))
        stored = watch_store(rotation, kv, batch)
        rig.kernels.rope_and_cache(*rotation, kv, batch)
        outputs += [qkv[: rig.count, : kind.heads], *stored()]
    return outputs


def check_attend_variants(model: Rig) -> list[Tensor]:
    outputs = []
    for kind, rig in _kinds(model):
        kv, runs = replace(rig.cache(), window=min(kind.window, _LONGEST_WINDOW)), rig.shapes.runs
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
        out = rig.buffer(kind.heads, kind.head_size)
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


def _starts(rig: Rig) -> Tensor:
    return rig.ints([0, 0, 1, rig.count - rig.count // 3, rig.count])


def check_expert_bias(rig: Rig) -> list[Tensor]:
    starts, outputs = _starts(rig), []
    for x, weights in rig.operands(stacked=len(starts) - 1):
        out = rig.buffer(weights.outputs)
        rig.kernels.grouped_linear(out, x, weights, starts, rig.floats(len(starts) - 1, weights.outputs))
        outputs.append(out[: rig.count])
    return outputs


def check_mxfp4(rig: Rig) -> list[Tensor]:
    starts, outputs, runs = _starts(rig), rig.shapes.outputs, -(-rig.shapes.inputs // MXFP4.group)
    experts, x = len(starts) - 1, rig.buffer(runs * MXFP4.group)
    weights = rig.kernels.take_stack(partial(torch.empty, device=rig.device), experts, outputs, x.shape[1], MXFP4)
    for expert in range(experts):
        weight = Blocks.random(MXFP4, (outputs, x.shape[1]), 0.2, torch.Generator().manual_seed(expert))
        rig.kernels.pack_blocks(weights[expert], weight)
    grouped, plain = rig.buffer(outputs), rig.buffer(outputs)
    rig.kernels.grouped_linear(grouped, x, weights, starts, rig.floats(experts, outputs))
    rig.kernels.linear(plain, x, weights[1], None, rig.live)
    return [grouped[: rig.count], plain[: rig.count]]
