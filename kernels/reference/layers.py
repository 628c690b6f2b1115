"""The forward pass's kernels."""

import math
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from spillgate.kernels.blocks import Blocks
from spillgate.kernels.interface import Kernels
from spillgate.kernels.quantized import Quantized
from spillgate.kernels.reference.encodings import decode, encode, hadamard
from spillgate.kernels.slots import HEADER_WORDS
from spillgate.kernels.types import Activation, Batch, Matrix, Norm, PagedKV, Rotary, Rows, Softmax


class ReferenceLayers(Kernels):
    def embed(self, out: Tensor, table: Matrix, slot_table: Tensor, rows: Rows) -> None:
        live = slice(int(rows.live))
        out[live] = read_rows(table, slot_table[rows.slots[live], HEADER_WORDS + rows.positions[live]])

    def gather(self, out: Tensor, x: Tensor, index: Tensor, live: Tensor) -> None:
        out[: int(live)] = x[index[: int(live)]]

    def linear(
        self, out: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None, live: Tensor, scratch: Tensor | None = None
    ) -> None:
        product = x[: int(live)].float() @ read_rows(weight, slice(None)).T
        out[: int(live)] = product if bias is None else product + bias

    def add_rms_norm(self, out: Tensor, residual: Tensor, update: Tensor | None, norm: Norm, live: Tensor) -> None:
        count = int(live)
        if update is not None:
            residual[:count] += update[:count].float() * norm.update_scale
            if norm.stream_scale is not None:
                residual[:count] *= norm.stream_scale
        out[:count] = normalize(residual[:count], norm)

    def gated_silu(self, out: Tensor, gate_up: Tensor, live: Tensor, activation: Activation | None = None) -> None:
        gate, up = gate_up[: int(live)].float().chunk(2, dim=-1)
        how = activation or Activation()
        gate = (gate * torch.sigmoid(gate * (how.slope + how.cubic * gate * gate))).clamp(max=how.ceiling)
        out[: int(live)] = gate * (up.clamp(-how.up_limit, how.up_limit) + how.up_offset)

    def squared_relu(self, x: Tensor, live: Tensor) -> None:
        x[: int(live)].relu_().square_()

    def soft_cap(self, x: Tensor, cap: float, live: Tensor) -> None:
        x[: int(live)] = (x[: int(live)].float() / cap).tanh() * cap

    def gate(self, x: Tensor, gates: Tensor, live: Tensor) -> None:
        x[: int(live)].unflatten(1, (gates.shape[1], -1)).mul_(gates[: int(live), :, None].float().sigmoid())

    def rope_and_cache(
        self,
        qkv: Tensor,
        q_norm: Norm | None,
        k_norm: Norm | None,
        rotary: Rotary | None,
        kv: PagedKV,
        batch: Batch,
        values: Tensor | None = None,
    ) -> None:
        live = slice(int(batch.rows.live))
        kv_heads, heads = kv.keys.shape[1], kv.query_heads(qkv, values)
        queries, keys, rest = qkv[live].tensor_split([heads, heads + kv_heads], dim=1)
        positions, sequences = batch.rows.positions[live], batch.sequences[live]
        if rotary and rotary.is_long is not None and rotary.long_frequencies is not None:
            is_long = rotary.is_long[sequences, None, None] != 0
            rotary = replace(rotary, frequencies=torch.where(is_long, rotary.long_frequencies, rotary.frequencies))
        places = positions
        if rotary and rotary.axes is not None and rotary.shifts is not None:
            places = positions[:, None] + rotary.shifts[rotary.axes, live].T
        rotated = rotate(normalize(queries, q_norm), places, rotary)
        if rotary:
            rotated = rotated * (1 + rotary.ramp * ((positions + 1) // rotary.ramp_span).log1p())[:, None, None]
        queries.copy_(hadamard(rotated) if kv.format.quantized else rotated)
        if kv.read_only:
            return
        keys, values = rotate(normalize(keys, k_norm), places, rotary), rest if values is None else values[live]
        stored = positions % kv.stripe.count == kv.stripe.rank
        if kv.stored_from is not None:
            stored &= positions >= kv.stored_from[sequences]
        keys, values, positions, sequences = (each[stored] for each in (keys, values, positions, sequences))
        pages = kv.pages[kv.page_starts[sequences] + positions // kv.page_size]
        rows = pages, slice(None), positions % kv.page_size // kv.stripe.count
        if kv.key_scales is None or kv.value_scales is None:
            kv.keys[rows], kv.values[rows] = keys.to(kv.keys.dtype), values.to(kv.values.dtype)
        else:
            keys = hadamard(keys if kv.key_centers is None else keys - kv.key_centers)
            kv.keys[rows], kv.key_scales[rows] = encode(kv.format.keys, keys)
            kv.values[rows], kv.value_scales[rows] = encode(kv.format.values, values)

    def attend(
        self,
        out: Tensor,
        queries: Tensor,
        kv: PagedKV,
        batch: Batch,
        scale: float,
        scratch: Tensor,
        softmax: Softmax | None = None,
        sums: Tensor | None = None,
    ) -> None:
        group = queries.shape[1] // kv.keys.shape[1]
        for sequence in batch.sequences[: int(batch.rows.live)].unique().tolist():
            run = slice(*batch.row_starts[sequence : sequence + 2].tolist())
            pages = kv.pages[slice(*kv.page_starts[sequence : sequence + 2].tolist())]
            positions = batch.rows.positions[run]
            length, window = kv.stripe.held(int(positions[-1]) + 1), kv.window or 2**30
            oldest = positions - positions % window if kv.chunked else positions + 1 - window
            first = max(0 if kv.seen_from is None else int(kv.seen_from[sequence]), int(oldest[0]))
            first = min(first, max(0, length - 1))  # rows before `seen_from` have no defined result
            keys, values = (
                part.transpose(0, 1).flatten(1, 2)[:, first:length].repeat_interleave(group, dim=0)
                for part in read_pages(kv, pages)
            )
            scores = torch.einsum("qhd,hkd->hqk", queries[run].float(), keys) * scale
            if softmax and softmax.cap:
                scores = (scores / softmax.cap).tanh() * softmax.cap
            seen = torch.arange(first, length, device=out.device) * kv.stripe.count + kv.stripe.rank
            scores = scores.masked_fill((seen > positions[:, None]) | (seen < oldest[:, None]), -math.inf)
            if softmax and softmax.sinks is not None:
                scores = torch.cat([scores, softmax.sinks[:, None, None].expand(-1, len(positions), 1)], -1)
            weights = weigh(scores, None if sums is None else sums[run].T)
            out[run] = torch.einsum("hqk,hkd->qhd", weights[..., : length - first], values)

    def merge_attention(self, out: Tensor, parts: Tensor, sums: Tensor, sinks: Tensor | None, live: Tensor) -> None:
        parts, logits = parts[:, : int(live)].float(), sums[:, : int(live)]
        if sinks is not None:
            logits = torch.cat([logits, sinks.expand_as(logits[:1])])
        out[: int(live)] = (parts * logits.softmax(0)[: len(parts), ..., None]).sum(0)


def weigh(logits: Tensor, sums: Tensor | None) -> Tensor:
    """The softmax, whose log-sum-exp goes into `sums`."""
    if sums is None:
        return logits.softmax(-1)
    total = logits.logsumexp(-1).clamp(min=-1e30)
    sums.copy_(total.view(sums.shape))
    return (logits - total[..., None]).exp()


def read_pages(kv: PagedKV, pages: Tensor) -> list[Tensor]:
    """Their keys and values as stored, in float32."""
    parts = (kv.format.keys, kv.keys, kv.key_scales), (kv.format.values, kv.values, kv.value_scales)
    return [decode(how, codes[pages], None if scales is None else scales[pages]) for how, codes, scales in parts]


def read_rows(matrix: Matrix, rows: Tensor | slice) -> Tensor:
    if matrix.parts:
        rows, place = torch.arange(matrix.outputs, device=matrix.data.device)[rows].sort()
        starts = accumulate((part.outputs for part in matrix.parts), initial=0)
        runs = zip(matrix.parts, pairwise(starts), strict=True)
        return torch.cat([read_rows(part, rows[(rows >= a) & (rows < b)] - a) for part, (a, b) in runs])[
            place.argsort()
        ]
    if matrix.form:
        return Blocks(matrix.form, **matrix.planes).rows(rows).dequantize()
    if matrix.scales is None:
        return matrix.data[rows].float()
    if matrix.fp8:
        scales = matrix.scales.repeat_interleave(matrix.outputs // len(matrix.scales), 0)[rows]
        codes = matrix.data.view(torch.uint8)[rows].view(matrix.data.dtype)
        return codes.float() * scales.repeat_interleave(codes.shape[1] // scales.shape[1], 1)
    zeros = None if matrix.zeros is None else matrix.zeros[rows]
    weight = Quantized.from_words(matrix.data[rows], matrix.scales[rows].float(), zeros)
    return replace(weight, order=matrix.order).dequantize()


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    x = x.float()
    return x if norm is None else x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def rotate(heads: Tensor, positions: Tensor, rotary: Rotary | None) -> Tensor:
    """Turns as many leading channels as there are frequencies for. A row may have a position for each."""
    if rotary is None:
        return heads.float()
    half, heads = rotary.frequencies.shape[-1], heads.float().clone()
    angles = (positions[:, None] if positions.ndim > 1 else positions[:, None, None]).float() * rotary.frequencies
    cos, sin = angles.cos() * rotary.scale, angles.sin() * rotary.scale
    turned = heads[..., : 2 * half]
    first, second = turned.unflatten(-1, (half, 2)).unbind(-1) if rotary.interleaved else turned.chunk(2, -1)
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin
    return heads
