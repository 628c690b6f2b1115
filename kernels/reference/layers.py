"""The forward pass's kernels."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from spillgate.kernels.interface import Batch, Kernels, Matrix, Norm, PagedKV, Rotary, Rows
from spillgate.kernels.quantized import Quantized
from spillgate.kernels.reference.encodings import decode, encode, mix
from spillgate.kernels.slots import HEADER_WORDS


class ReferenceLayers(Kernels):
    def embed(self, out: Tensor, table: Matrix, slot_table: Tensor, rows: Rows) -> None:
        live = slice(int(rows.live))
        out[live] = _read_rows(table, slot_table[rows.slots[live], HEADER_WORDS + rows.positions[live]])

    def gather(self, out: Tensor, x: Tensor, index: Tensor, live: Tensor) -> None:
        out[: int(live)] = x[index[: int(live)]]

    def linear(self, out: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None, live: Tensor) -> None:
        product = x[: int(live)].float() @ _read_rows(weight, slice(None)).T
        out[: int(live)] = product if bias is None else product + bias

    def add_norm(self, out: Tensor, residual: Tensor, update: Tensor | None, norm: Norm, live: Tensor) -> None:
        count = int(live)
        if update is not None:
            residual[:count] += update[:count].float() * norm.update_scale
        out[:count] = normalize(residual[:count], norm)

    def gated_silu(self, out: Tensor, gate_up: Tensor, live: Tensor) -> None:
        gate, up = gate_up[: int(live)].float().chunk(2, dim=-1)
        out[: int(live)] = functional.silu(gate) * up

    def rotate_and_store(
        self, qkv: Tensor, q_norm: Norm | None, k_norm: Norm | None, rotary: Rotary, kv: PagedKV, batch: Batch
    ) -> None:
        live = slice(int(batch.rows.live))
        _, kv_heads, page_size, _ = kv.keys.shape
        queries, keys, values = qkv[live].split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        positions = batch.rows.positions[live]
        rotated = rotate(normalize(queries, q_norm), positions, rotary)
        queries.copy_(mix(rotated) if kv.format.quantized else rotated)
        keys = rotate(normalize(keys, k_norm), positions, rotary)
        pages = kv.pages[kv.page_starts[batch.sequences[live]] + positions // page_size]
        rows = pages, slice(None), positions % page_size
        if kv.key_scales is None or kv.value_scales is None:
            kv.keys[rows], kv.values[rows] = keys.to(kv.keys.dtype), values.to(kv.values.dtype)
        else:
            keys = mix(keys if kv.key_centers is None else keys - kv.key_centers)
            kv.keys[rows], kv.key_scales[rows] = encode(kv.format.keys, keys)
            kv.values[rows], kv.value_scales[rows] = encode(kv.format.values, values)

    def attend(self, out: Tensor, queries: Tensor, kv: PagedKV, batch: Batch, scale: float, scratch: Tensor) -> None:
        group = queries.shape[1] // kv.keys.shape[1]
        for sequence in batch.sequences[: int(batch.rows.live)].unique().tolist():
            run = slice(*batch.row_starts[sequence : sequence + 2].tolist())
            pages = kv.pages[slice(*kv.page_starts[sequence : sequence + 2].tolist())]
            positions = batch.rows.positions[run]
            length = int(positions[-1]) + 1
            keys, values = (
                part.transpose(0, 1).flatten(1, 2)[:, :length].repeat_interleave(group, dim=0)
                for part in read_pages(kv, pages)
            )
            scores = torch.einsum("qhd,hkd->hqk", queries[run].float(), keys) * scale
            future = torch.arange(length, device=out.device) > positions[:, None]
            out[run] = torch.einsum("hqk,hkd->qhd", scores.masked_fill(future, -math.inf).softmax(-1), values)


def read_pages(kv: PagedKV, pages: Tensor) -> list[Tensor]:
    """Their keys and values as stored, in float32."""
    parts = (kv.format.keys, kv.keys, kv.key_scales), (kv.format.values, kv.values, kv.value_scales)
    return [decode(how, codes[pages], None if scales is None else scales[pages]) for how, codes, scales in parts]


def _read_rows(matrix: Matrix, rows: Tensor | slice) -> Tensor:
    if matrix.scales is None:
        return matrix.data[rows].float()
    zeros = None if matrix.zeros is None else matrix.zeros[rows]
    return Quantized.from_words(matrix.data[rows], matrix.scales[rows].float(), zeros).dequantize()


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    x = x.float()
    return x if norm is None else x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def rotate(heads: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    """Turns as many leading channels as there are frequencies for."""
    half, heads = len(rotary.frequencies), heads.float().clone()
    angles = positions[:, None, None].float() * rotary.frequencies
    cos, sin = angles.cos() * rotary.scale, angles.sin() * rotary.scale
    turned = heads[..., : 2 * half]
    first, second = turned.unflatten(-1, (half, 2)).unbind(-1) if rotary.interleaved else turned.chunk(2, -1)
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin
    return heads
