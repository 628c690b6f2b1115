"""A check for each kernel of latent and sparse attention. A model needs only those that `needed` names."""

from dataclasses import replace

import torch
from torch import Tensor

from spillgate.kernels.checks import cells
from spillgate.kernels.checks.rig import Rig
from spillgate.kernels.formats import PLAIN
from spillgate.kernels.reference import ReferenceKernels
from spillgate.kernels.reference.encodings import summarize, unsummarize
from spillgate.kernels.reference.layers import read_pages
from spillgate.kernels.shapes import Shapes
from spillgate.kernels.types import Batch, Launch, PagedIndex, PagedKV, Selection

_FIRST = 1  # of the rows that are scored


def needed(shapes: Shapes) -> list[str]:
    names = ["linear_heads", "store_latent", "attend_latent"] if shapes.latent else []
    if shapes.selected:
        names += ["select", "resolve", "fetch"]
        names += ["store_index", "score_index"] if shapes.indexer else ["store_summaries", "score_summaries"]
        names += [] if shapes.latent else ["attend_selected"]
    return names


def check_linear_heads(rig: Rig) -> list[Tensor]:
    latent = rig.shapes.latent
    assert latent
    heads = min(latent.heads, 5)
    x, out = rig.exact(heads, latent.unrotated + rig.shapes.head_size), rig.buffer(heads, latent.rank)
    weights = rig.matrix(latent.rank, latent.unrotated, stacked=heads)
    rig.kernels.linear_heads(out, x[..., : latent.unrotated], weights, rig.live)
    return [out[: rig.count]]


def check_store_latent(rig: Rig) -> list[Tensor]:
    return store_latent_in(rig, cells.cache(rig))


def store_latent_in(rig: Rig, kv: PagedKV) -> list[Tensor]:
    """Quantized rows are judged by the size of their error, for the reason that caches.py gives."""
    latent = rig.shapes.latent
    assert latent
    batch, compressed = rig.batch(rig.shapes.runs), rig.buffer(latent.rank + rig.shapes.head_size)
    settings, pages = (rig.norm(latent.rank), rig.rotary(latent.interleaved)), torch.arange(len(kv.keys))
    keys, values = read_pages(kv, pages)
    exact = replace(kv, keys=keys.clone(), values=values.clone(), format=PLAIN, key_scales=None, value_scales=None)
    ReferenceKernels().store_latent(compressed, *settings, exact, batch)
    rig.kernels.store_latent(compressed, *settings, kv, batch)
    if not kv.format.quantized:
        return kv.planes
    return [(ours - right).norm().bfloat16() for ours, right in zip(read_pages(kv, pages), exact.planes, strict=True)]


def check_attend_latent(rig: Rig) -> list[Tensor]:
    latent = rig.shapes.latent
    assert latent
    batch, size = rig.batch(rig.shapes.runs), rig.shapes.head_size
    kv, selection = _resolved(rig, batch) if rig.shapes.selected else (cells.cache(rig), None)
    latents = rig.buffer(latent.heads, latent.rank)
    queries = rig.buffer(latent.heads, latent.unrotated + size)[..., latent.unrotated :]
    rotary, scale = rig.rotary(latent.interleaved), (latent.rank + size) ** -0.5
    rig.prepare_attention(kv, rig.shapes.runs, Launch.EAGER, heads=latent.heads, scale=scale)
    rig.kernels.attend_latent(latents, queries, rotary, kv, selection, batch, scale, _scratch(rig, latent.rank))
    return rig.by_sequence(latents)


def check_store_index(rig: Rig) -> list[Tensor]:
    indexer = rig.shapes.indexer
    assert indexer
    index, keys, rotary = _index(rig), rig.buffer(indexer.size) + 1, rig.rotary(indexer.interleaved)
    rig.kernels.store_index(
        keys, rig.norm(indexer.size), rig.floats(indexer.size), rotary, index, rig.batch(rig.shapes.runs)
    )
    return [index.keys]


def check_score_index(rig: Rig) -> list[Tensor]:
    indexer = rig.shapes.indexer
    assert indexer
    batch, scores, rotary = rig.batch(rig.shapes.runs), _scores(rig, 1), rig.rotary(indexer.interleaved)
    queries, weights = rig.buffer(indexer.heads, indexer.size), rig.buffer(indexer.heads)
    rig.kernels.score_index(scores, queries, weights, rotary, _index(rig), batch, _FIRST)
    return [cells.visible(rig, scores, batch, _FIRST).to(rig.activations)]


def check_store_summaries(rig: Rig) -> list[Tensor]:
    return store_summaries_of(rig, cells.cache(rig))


def store_summaries_of(rig: Rig, kv: PagedKV) -> list[Tensor]:
    """A channel at a tipping point may take either code, so the words are compared as a few products."""
    index, probes = _summaries(rig), rig.floats(rig.shapes.head_size, 4, dtype=torch.float32)
    assert index.scales is not None
    before = unsummarize(index.keys.mT, index.scales)
    rig.kernels.store_summaries(index, kv, rig.batch(rig.shapes.runs))
    change = unsummarize(index.keys.mT, index.scales) - before
    return [index.scales, (change.square() @ probes.abs()).sum((1, 2)).bfloat16()]


def check_score_summaries(rig: Rig) -> list[Tensor]:
    shapes, batch, scores = rig.shapes, rig.batch(rig.shapes.runs), _scores(rig, rig.shapes.kv_heads)
    mixed = shapes.kv_format.quantized
    rig.kernels.score_summaries(scores, rig.queries(), mixed, _summaries(rig), batch, rig.scale, _FIRST, _scratch(rig))
    return [cells.visible(rig, scores, batch, _FIRST).log().to(rig.activations)]


def check_select(rig: Rig) -> list[Tensor]:
    batch, selection, size = rig.batch(rig.shapes.runs), cells.selection(rig), rig.shapes.selected
    picked = []
    for scores, forced in (_scores(rig, 3), size // 4), (_scores(rig, 1).round(), 0):  # the second is full of ties
        rig.kernels.select(selection, scores, forced // 2, forced, batch, _FIRST, _scratch(rig))
        picked.append(cells.visible(rig, selection.positions, batch))
    return picked


def check_resolve(rig: Rig) -> list[Tensor]:
    """Three steps, the last two with hits. Runs of up to five rows fit in the hot buffers."""
    batch, hot = rig.batch(rig.shapes.runs), cells.hot_buffers(rig, 5 * rig.shapes.selected + 1)
    kv, outputs = cells.cache(rig, hot.size), [hot.state, hot.counts]
    for _ in range(3):
        selection = cells.selection(rig, kv)
        cells.resolve(rig, selection, kv, hot, batch)
        outputs += [cells.visible(rig, each, batch) for each in (selection.rows, selection.sources)]
    return outputs


def check_fetch(rig: Rig) -> list[Tensor]:
    return [plane.contiguous().view(torch.uint8) for plane in _resolved(rig, rig.batch(rig.shapes.runs))[0].planes]


def check_attend_selected(rig: Rig) -> list[Tensor]:
    batch, out = rig.batch(rig.shapes.runs), rig.buffer(rig.shapes.heads, rig.shapes.head_size)
    scratch = _scratch(rig, rig.shapes.head_size)
    rig.kernels.attend_selected(out, rig.queries(), *_resolved(rig, batch), batch, rig.scale, scratch)
    return rig.by_sequence(out)


def _resolved(rig: Rig, batch: Batch) -> tuple[PagedKV, Selection]:
    """With rows in every place: resident, hot, in a window that is too small, and on the host."""
    hot = cells.hot_buffers(rig, 2 * rig.shapes.selected)
    kv = cells.cache(rig, hot.size)
    selection = cells.selection(rig, kv, window=-(-30 // rig.shapes.page_size))
    cells.resolve(rig, selection, kv, hot, batch)
    return kv, selection


def _scratch(rig: Rig, value_size: int = 0) -> Tensor:
    return rig.scratch(rig.kernels.parts_scratch(value_size))


def _scores(rig: Rig, planes: int) -> Tensor:
    return rig.floats(rig.size - _FIRST, planes, rig.context + 1, dtype=torch.float32)


def _index(rig: Rig) -> PagedIndex:
    assert rig.shapes.indexer
    page_starts, pages = _tables(rig)
    keys = rig.floats(len(pages), 2, 1, rig.shapes.page_size, rig.shapes.indexer.size, dtype=rig.shapes.dtype)
    return PagedIndex(keys[:, 1], page_starts, pages)


def _summaries(rig: Rig) -> PagedIndex:
    shapes, (page_starts, pages) = rig.shapes, _tables(rig)
    rows = rig.floats(len(pages), 2, shapes.kv_heads, shapes.page_size, shapes.head_size, dtype=torch.float32)
    words, scales = summarize(rows)
    centers = rig.floats(shapes.kv_heads, shapes.head_size, dtype=torch.float32)
    return PagedIndex(words.mT.contiguous()[:, 1], page_starts, pages, scales[:, 1], centers)


def _tables(rig: Rig) -> tuple[Tensor, Tensor]:
    starts = rig.page_starts(rig.shapes.runs)
    return rig.ints([*starts, 0]), rig.ints(rig.random.permutation(starts[-1] + 2))
