"""Checks for a cache that holds one stripe of each context, as under decode context parallelism."""

from dataclasses import replace

import torch
from torch import Tensor

from spillgate.kernels.checks import cells, layers, sparse
from spillgate.kernels.checks.caches import watch_store
from spillgate.kernels.checks.rig import Rig
from spillgate.kernels.shapes import Shapes
from spillgate.kernels.types import PagedKV, Stripe


def needed(shapes: Shapes) -> list[str]:
    if shapes.stripes == 1:
        return []
    summarizes = bool(shapes.selected and not shapes.indexer)
    return ["store_stripe", "attend_stripe", "merge_attention"] + ["summarize_stripe"] * summarizes


def check_store_stripe(rig: Rig) -> list[Tensor]:
    if rig.shapes.latent:
        return sparse.store_latent_in(rig, _striped(rig, cells.cache(rig)))
    rotation, kv, batch = layers.random_rotation(rig), _striped(rig, rig.cache()), rig.batch(rig.shapes.runs)
    stored = watch_store(rotation, kv, batch)
    rig.kernels.rope_and_cache(*rotation, kv, batch)
    return stored()


def check_summarize_stripe(rig: Rig) -> list[Tensor]:
    kv = _striped(rig, cells.cache(rig))
    return sparse.store_summaries_of(rig.but(page_size=kv.page_size), kv)


def check_attend_stripe(rig: Rig) -> list[Tensor]:
    """For the heads of all ranks that share the context."""
    shapes, kernels, batch, latent = rig.shapes, rig.kernels, rig.batch(rig.shapes.runs), rig.shapes.latent
    heads, size = (latent.heads, latent.rank) if latent else (shapes.heads, shapes.head_size)
    out, queries = (rig.buffer(heads * shapes.stripes, each) for each in (size, shapes.head_size))
    sums, scratch = rig.floats(*out.shape[:2], dtype=torch.float32), rig.scratch(kernels.parts_scratch(size))
    hot = cells.hot_buffers(rig, 2 * shapes.selected) if shapes.selected else None
    kv = _striped(rig, cells.cache(rig, hot.size if hot else 0) if hot or latent else rig.cache())
    selection = None
    if hot:
        selection = replace(cells.selection(rig, kv, window=1), counts=rig.ints([0] * rig.size))
        cells.resolve(rig, selection, kv, hot, batch)
    if latent:
        rotary, scale = rig.rotary(latent.interleaved), (size + shapes.head_size) ** -0.5
        kernels.attend_latent(out, queries, rotary, kv, selection, batch, scale, scratch, sums)
    elif selection:
        kernels.attend_selected(out, queries, kv, selection, batch, rig.scale, scratch, sums)
    else:
        kernels.attend(
            out, queries, kv, batch, rig.scale, rig.scratch(kernels.attention_scratch(*out.shape)), None, sums
        )
    return [*rig.by_sequence(out), sums[: rig.count].clamp(min=-10).to(rig.activations)]


def check_merge_attention(rig: Rig) -> list[Tensor]:
    shapes, outputs = rig.shapes, []
    heads, size = (shapes.latent.heads, shapes.latent.rank) if shapes.latent else (shapes.heads, shapes.head_size)
    parts = rig.floats(shapes.stripes, rig.size + 1, heads + 1, size)[:, 1:, :heads]
    sums = rig.floats(shapes.stripes, rig.size, heads + 4, scale=3, dtype=torch.float32)[..., :heads]
    sums[-1, 0] = -1e30
    for sinks in None, rig.floats(heads, dtype=torch.float32):
        rig.kernels.merge_attention(out := rig.buffer(heads, size), parts, sums, sinks, rig.live)
        outputs.append(out[: rig.count])
    return outputs


def _striped(rig: Rig, kv: PagedKV) -> PagedKV:
    """The last, in which a context's first rows find nothing."""
    return replace(kv, stripe=Stripe(rig.shapes.stripes - 1, rig.shapes.stripes))
