"""A check for each kernel of compressed attention and of residual streams."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from spillgate.kernels.checks import cells
from spillgate.kernels.checks.rig import Rig
from spillgate.kernels.compressed import Attending, Candidates, Compressor, PagedRows, Picks, RowCell
from spillgate.kernels.formats import Encoding
from spillgate.kernels.quantized import QuantFormat
from spillgate.kernels.reference import ReferenceKernels
from spillgate.kernels.reference.compressed import turn
from spillgate.kernels.reference.encodings import decode, encode
from spillgate.kernels.shapes import CompressedShape, Shapes
from spillgate.kernels.streams import Mixer
from spillgate.kernels.types import PagedState, Rotary, Router, Routes, Selection

_FIRST = 1  # of the rows that are scored
_FEW_PICKS, _FEW_BLOCKS = 11, 5  # for contexts that the model's own numbers would not cut


def needed(shapes: Shapes) -> list[str]:
    names = [name.removeprefix("check_") for name in globals() if name.startswith("check_")]
    return names if shapes.compressed else []


def check_store_rows(rig: Rig) -> list[Tensor]:
    """Rows that are stored as they come must have the same bytes. Others are judged as caches.py explains."""
    shape, batch, outputs = _shape(rig), rig.batch(rig.shapes.runs), []
    kinds = [(shape.size, 1, shape.encodings[0])]
    kinds += [(shape.size, ratio, shape.encodings[1]) for ratio in (*shape.ratios, *shape.dense_ratios)]
    kinds += [(shape.index_size, ratio, shape.encodings[2]) for ratio in shape.ratios]
    for size, ratio, encoding in kinds:
        cache, x, settings = (
            _cache(rig, size, ratio, encoding),
            rig.buffer(2 * size)[:, size:],
            (rig.norm(size), _rotary(rig)),
        )
        x[1, : size // 2], x[2] = 0, x[2] * 1e3
        stored_from = rig.ints([start + rows // 2 for start, rows in rig.shapes.runs])
        rig.kernels.store_rows(x, None, None, replace(cache, kv=replace(cache.kv, stored_from=stored_from)), batch)
        outputs += [plane.clone() for plane in cache.kv.planes[::2]]
        plain = replace(cache.kv, keys=_decoded(cache).clone(), key_scales=None)
        ReferenceKernels().store_rows(x, *settings, replace(cache, kv=plain), batch)
        rig.kernels.store_rows(x, *settings, cache, batch)
        outputs.append((_decoded(cache) - plain.keys).norm().bfloat16() if encoding else cache.kv.keys)
    return outputs


def check_compress(rig: Rig) -> list[Tensor]:
    """Each run leaves states after its first row, which overwrites its source, its middle one and its last."""
    shape, runs, outputs = _shape(rig), rig.shapes.runs, []
    kinds = [(size, ratio, shape.overlaps) for size in (shape.size, shape.index_size) for ratio in shape.ratios]
    targets = np.full(rig.size, 0)
    targets[: rig.count] = -1
    for number, (end, (_, rows)) in enumerate(zip(accumulate(rows for _, rows in runs), runs, strict=True)):
        targets[[end - 1, end - 1 - rows // 2, end - rows]] = 3 * number + np.array([3, 2, 1])
    sources = [3 * number + 1 if start else -1 for number, (start, _) in enumerate(runs)]
    for size, ratio, overlaps in [*kinds, *((shape.size, ratio, False) for ratio in shape.dense_ratios)]:
        width = (1 + overlaps) * size
        state = rig.floats(3 * len(runs) + 1, 2, 1 + overlaps, 3, size, dtype=torch.float32)[:, 1]
        state[:, :, 1] = state[:, :, 1].abs() + 1
        bias = rig.floats(ratio, width, dtype=torch.float32) if shape.overlaps else None
        out, paged = rig.buffer(size), PagedState(state, state, rig.ints(sources), rig.ints(targets))
        projected = rig.buffer(3 * width)[:, width:]
        rig.kernels.compress(out, projected, Compressor(ratio, bias, overlaps), paged, rig.batch(runs))
        outputs += [out[: rig.count], state.clamp(min=-9)]
    return outputs


def check_score_entries(rig: Rig) -> list[Tensor]:
    """Once rotated, the queries are near numbers that every encoding has, so all back ends round them alike."""
    shape, batch, outputs = _shape(rig), rig.batch(rig.shapes.runs), []
    sizes, rotary = (rig.size, shape.index_heads, shape.index_size), replace(_rotary(rig), scale=1.0)
    near = rig.random.choice([1, 1.5, 2, 3, -1, -1.5, -2, -3], sizes) * rig.random.uniform(0.985, 1.015, sizes)
    queries = turn(torch.from_numpy(near).to(rig.device), -batch.rows.positions, rotary).to(rig.activations)
    for ratio, among in _scans(rig):
        index, weights = _cache(rig, shape.index_size, ratio, shape.encodings[2]), rig.buffer(2 * shape.index_heads)
        scores = torch.zeros(rig.size - _FIRST, rig.context // ratio + 1, device=rig.device)
        rig.kernels.score_entries(scores, queries, weights[:, shape.index_heads :], rotary, index, among, batch, _FIRST)
        outputs.append(scores.to(rig.activations))
    return outputs


def check_pick_entries(rig: Rig) -> list[Tensor]:
    batch, outputs = rig.batch(rig.shapes.runs), []
    for ratio, among in _scans(rig):
        scores = rig.floats(rig.size - _FIRST, rig.context // ratio + 1, dtype=torch.float32)
        scores[::2].round_()  # full of ties
        scores[1::4].clamp_(max=0.5)  # and some that are most of the best
        picks, kept = _picks(rig, ratio), None if among else _candidates(rig, ratio)
        blocks = -(-scores.shape[1] // kept.size) if kept else 0
        scratch = rig.scratch(rig.kernels.picking_scratch(len(scores), blocks))
        picks.lasts[_FIRST:] = 0
        rig.kernels.pick_entries(picks, kept, scores, ratio, among, batch, _FIRST, scratch)
        outputs += [picks.selection.positions, picks.lasts[: rig.count], *([kept.blocks] if kept else [])]
    return outputs


def check_attend_compressed(rig: Rig) -> list[Tensor]:
    """Entries are in every place: resident, hot, staged and on the host. The window alone takes a drafter's bounds."""
    shape, runs, batch, outputs = _shape(rig), rig.shapes.runs, rig.batch(rig.shapes.runs), []
    sinks, queries = rig.floats(shape.heads, scale=2, dtype=torch.float32), rig.buffer(shape.heads + 1, shape.size)
    how = Attending(_rotary(rig), shape.size**-0.5, sinks, shape.window, 1e-6 if shape.overlaps else None)
    window, scratch = _cache(rig, shape.size, 1, shape.encodings[0]), rig.scratch(rig.kernels.parts_scratch(shape.size))
    ends = rig.ints([start + rows - 1 for start, rows in runs])[batch.sequences]
    bounded = replace(window, kv=replace(window.kv, seen_from=rig.ints([start // 2 for start, _ in runs])))
    cases: list[tuple[Attending, PagedRows, PagedRows | None, Selection | None]]
    cases = [(replace(how, up_to=ends), bounded, None, None)]
    for ratio in shape.ratios:
        picks = _picks(rig, ratio)
        hot = cells.hot_buffers(rig, 2 * picks.selection.size)
        entries = _cache(rig, shape.size, ratio, shape.encodings[1], hot.size)
        selection = replace(picks.selection, window=rig.scratch(2 * entries.kv.cell_bytes).view(2, -1))
        cells.resolve(rig, selection, entries.kv, hot, picks.batch(batch))
        cases.append((how, window, entries, selection))
    for ratio in shape.dense_ratios:
        cases.append((how, window, _cache(rig, shape.size, ratio, shape.encodings[1], 1), None))
    for case in cases:
        out = rig.buffer(shape.heads, shape.size)
        rig.kernels.attend_compressed(out, None, queries[:, 1:], *case, batch, scratch)
        outputs += rig.by_sequence(out)
    if shape.size % 32 == 0:
        codes, scales = (rig.scratch(out.numel() // part).view(*out.shape[:2], -1) for part in (1, 32))
        rig.kernels.attend_compressed(codes, scales, queries[:, 1:], *case, batch, scratch)
        # At a tie either code will do, so what counts is how much further they are from `out` than they need be.
        exact = out[: rig.count]
        ours, least = (
            (decode(Encoding.MXFP8, *each)[: rig.count] - exact).abs()
            for each in ((codes, scales), encode(Encoding.MXFP8, exact))
        )
        outputs.append((exact + ours - least).to(exact.dtype))
    return outputs


def check_project_groups(rig: Rig) -> list[Tensor]:
    """`linear_heads`, on the quantized matrices that follow attention. The reference takes what any back end does."""
    x, out, outputs = rig.lossless_rows(3 * 256).view(-1, 3, 256), rig.buffer(3, 128), []
    rig.kernels.linear_heads(out, x, rig.matrix(128, 256, 3, QuantFormat(8, 32)), rig.live)
    outputs.append(out[: rig.count].clone())
    codes, scales = encode(Encoding.MXFP8, x.nan_to_num())
    host = Rig(ReferenceKernels(), rig.shapes, rig.activations, rig.device, rig.record)
    for form in QuantFormat(8, 32, is_float=True), QuantFormat(8, 128, is_float=True, block_rows=128):
        weights = host.kernels.take_stack(lambda *shape, dtype: host.floats(*shape).to(dtype), 3, 128, 256, form)
        (rig if rig.kernels.keeps_fp8 else host).kernels.linear_heads(out, codes, weights, rig.live, scales)
        outputs.append(out[: rig.count].bfloat16())  # tensor cores sum FP8 products in fewer bits
    return outputs


def check_weigh_streams(rig: Rig) -> list[Tensor]:
    streams, count, outputs = _streams(rig), _shape(rig).streams, []
    for mixes in count, (2 + count) * count:
        size, out = count * rig.shapes.inputs, rig.floats(rig.size, mixes, dtype=torch.float32)
        weight = rig.floats(mixes, size, scale=size**-0.5, dtype=torch.float32)
        bias, scales = (rig.floats(each, dtype=torch.float32) for each in (mixes, 3))
        scratch = rig.scratch(rig.kernels.mixing_scratch(rig.size))
        rig.kernels.weigh_streams(out, streams, Mixer(weight, bias, scales, 0.1, 1e-3, 20), rig.live, scratch)
        outputs.append(out[: rig.count])
    return outputs


def check_collapse_streams(rig: Rig) -> list[Tensor]:
    streams, mixes, width = _streams(rig), _mixes(rig), rig.shapes.inputs
    out = rig.buffer(2 * width)
    rig.kernels.collapse_streams(out[:, :width], streams, mixes, rig.norm(width), rig.live)
    rig.kernels.collapse_streams(out[:, width:], streams, mixes[:1].expand(rig.size, -1), None, rig.live)
    return [out[: rig.count]]


def check_update_streams(rig: Rig) -> list[Tensor]:
    rig.kernels.update_streams(streams := _streams(rig), rig.buffer(rig.shapes.inputs), _mixes(rig), rig.live)
    return [streams[: rig.count]]


def check_add_engram(rig: Rig) -> list[Tensor]:
    streams, count, width = _streams(rig), _shape(rig).streams, rig.shapes.inputs
    # The gate is steep near a match of 0, so the keys lean towards their streams or away from them.
    signs = rig.floats(rig.size, count, 1).sign()
    projected = rig.buffer(count + 1, width)
    projected[:, :count] += streams * signs * 6 * width**-0.5
    rig.kernels.add_engram(streams, projected.flatten(1), rig.floats(count, width).float().abs(), 0.1, rig.live)
    return [streams[: rig.count]]


def check_hash_routing(rig: Rig) -> list[Tensor]:
    """`look_up_tokens`, and `pick_experts` with those picks and without them."""
    experts, picks, outputs = rig.shapes.experts, rig.shapes.picks, []
    routes = Routes.take(lambda *shape, dtype: rig.floats(*shape).abs().to(dtype), rig.size, picks, experts)
    table, slot_table = (
        rig.ints(rig.random.integers(experts, size=(50, picks))),
        rig.slot_table([{}] * len(rig.shapes.runs), 50),
    )
    rig.kernels.look_up_tokens(routes.picks, table, slot_table, rig.batch(rig.shapes.runs).rows)
    logits, bias = rig.floats(rig.size, experts, scale=9, dtype=torch.float32), rig.floats(experts).float()
    for given in True, False:
        router = Router(bias=bias, normalize=True, scale=1.5, root_softplus=True, given=given)
        rig.kernels.pick_experts(routes, logits, router, rig.live)
        outputs += [routes.picks[: rig.count].clone(), routes.shares[: rig.count].clone()]
    return outputs


def _shape(rig: Rig) -> CompressedShape:
    assert rig.shapes.compressed
    return rig.shapes.compressed


def _rotary(rig: Rig) -> Rotary:
    return rig.rotary(size=_shape(rig).rotated)


def _streams(rig: Rig) -> Tensor:
    return rig.buffer(_shape(rig).streams + 1, rig.shapes.inputs)[:, 1:]


def _mixes(rig: Rig) -> Tensor:
    return rig.floats(rig.size, (2 + _shape(rig).streams) * _shape(rig).streams, dtype=torch.float32)


def _cache(rig: Rig, size: int, ratio: int, encoding: Encoding, hot_rows: int = 0) -> PagedRows:
    """The second of two layers. With hot buffers, two in three of the pages before each run are on the host."""
    cell = RowCell(size, ratio, rig.shapes.page_size, rig.shapes.dtype, encoding)
    page_starts, pages = cells.tables(rig, -(-hot_rows // cell.places))

    def pool(on_host: bool) -> PagedRows:
        cache = cell.view(cells.memory(rig, len(pages), cell.nbytes, on_host), page_starts, pages)
        rows = rig.floats(len(pages), 1, cell.places, size, dtype=rig.shapes.dtype)
        for plane, part in zip(
            cache.kv.planes[::2], encode(encoding, rows, False) if encoding else [rows], strict=True
        ):
            plane.copy_(part)
        return cache

    cache = pool(on_host=False)
    return replace(cache, kv=replace(cache.kv, host=pool(on_host=True).kv)) if hot_rows else cache


def _decoded(cache: PagedRows) -> Tensor:
    return decode(cache.kv.format.keys, cache.kv.keys, cache.kv.key_scales)


def _seen(rig: Rig, ratio: int) -> list[int]:
    return [(start + at + 1) // ratio for start, rows in rig.shapes.runs for at in range(rows)]


def _some(rig: Rig, counts: list[int], most: int) -> Tensor:
    """For each row, random numbers below its count, ascending, with the greatest among them."""
    lists = np.zeros((rig.size, most))
    for row, count in enumerate(counts):
        some = [*np.sort(rig.random.permutation(max(0, count - 1))[: most - 1]), count - 1][:count]
        lists[row, : len(some)] = some
    return rig.ints(lists)


def _picks(rig: Rig, ratio: int) -> Picks:
    seen, most = _seen(rig, ratio), _shape(rig).picks
    positions = _some(rig, seen, most if max(seen) > most else min(most, _FEW_PICKS))
    selection = Selection(positions, positions * 0, positions * 0, rig.scratch(0)[:, None])
    return Picks(selection, rig.ints(seen + [0] * rig.shapes.padding) - 1)


def _candidates(rig: Rig, ratio: int) -> Candidates | None:
    if not (most := _shape(rig).candidates):
        return None
    counts = [-(-seen // _shape(rig).block_size) for seen in _seen(rig, ratio)]
    enough = max(_FEW_BLOCKS, _picks(rig, ratio).selection.size // _shape(rig).block_size + 2)
    return Candidates(_some(rig, counts, most if max(counts) > most else min(most, enough)), _shape(rig).block_size)


def _scans(rig: Rig) -> Iterator[tuple[int, Candidates | None]]:
    for ratio in _shape(rig).ratios:
        yield ratio, None
        if among := _candidates(rig, ratio):
            yield ratio, among
