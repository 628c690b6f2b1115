"""The forward pass's kernels."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from spillgate.kernels.interface import Batch, Kernels, Matrix, Norm, PagedKV, Rotary, Rows
from spillgate.kernels.slots import HEADER_WORDS


class ReferenceLayers(Kernels):
    def embed(self, out: Tensor, table: Matrix, slot_table: Tensor, rows: Rows) -> None:
        live = slice(int(rows.live))
        out[live] = table.data[slot_table[rows.slots[live], HEADER_WORDS + rows.positions[live]]]

    def gather(self, out: Tensor, x: Tensor, index: Tensor, live: Tensor) -> None:
        out[: int(live)] = x[index[: int(live)]]

    def linear(self, out: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None, live: Tensor) -> None:
        product = x[: int(live)].float() @ weight.data.float().T
        out[: int(live)] = product if bias is None else product + bias

    def add_norm(self, out: Tensor, residual: Tensor, update: Tensor | None, norm: Norm, live: Tensor) -> None:
        count = int(live)
        if update is not None:
            residual[:count] += update[:count]
        out[:count] = _normalize(residual[:count], norm)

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
        queries.copy_(_rotate(_normalize(queries, q_norm), positions, rotary))
        pages = kv.pages[kv.page_starts[batch.sequences[live]] + positions // page_size]
        rotated = _rotate(_normalize(keys, k_norm), positions, rotary)
        kv.keys[pages, :, positions % page_size] = rotated.to(kv.keys.dtype)
        kv.values[pages, :, positions % page_size] = values.to(kv.values.dtype)

    def attend(self, out: Tensor, queries: Tensor, kv: PagedKV, batch: Batch, scale: float, scratch: Tensor) -> None:
        group = queries.shape[1] // kv.keys.shape[1]
        for sequence in batch.sequences[: int(batch.rows.live)].unique().tolist():
            run = slice(*batch.row_starts[sequence : sequence + 2].tolist())
            pages = kv.pages[slice(*kv.page_starts[sequence : sequence + 2].tolist())]
            positions = batch.rows.positions[run]
            length = int(positions[-1]) + 1
            keys, values = (
                part[pages].transpose(0, 1).flatten(1, 2)[:, :length].float().repeat_interleave(group, dim=0)
                for part in (kv.keys, kv.values)
            )
            scores = torch.einsum("qhd,hkd->hqk", queries[run].float(), keys) * scale
            future = torch.arange(length, device=out.device) > positions[:, None]
            out[run] = torch.einsum("hqk,hkd->qhd", scores.masked_fill(future, -math.inf).softmax(-1), values)


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    x = x.float()
    return x if norm is None else x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def _rotate(heads: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    angles = positions[:, None, None].float() * rotary.frequencies
    cos, sin = angles.cos() * rotary.scale, angles.sin() * rotary.scale
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
