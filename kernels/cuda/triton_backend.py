"""The GPU back end that needs nothing but Triton. Plain matrix products go to cuBLAS.

A kernel is compiled for each set of constants, and for whether each integer and address divides by 16. Row counts
reach the kernels only as grid sizes, so that serving meets no variant that start-up did not.
"""

from dataclasses import astuple

import torch
import triton
from torch import Tensor

from spillgate.kernels.cuda import attention, gating, moe, recurrent, rowwise, sampling, scoring
from spillgate.kernels.cuda.adapters import TritonAdapters
from spillgate.kernels.cuda.attention import Card
from spillgate.kernels.cuda.compressed_backend import TritonCompressed
from spillgate.kernels.cuda.expert_slots import TritonSlots
from spillgate.kernels.cuda.product_backend import TritonProducts
from spillgate.kernels.cuda.streams import TritonStreams
from spillgate.kernels.interface import Kernels, UnavailableError
from spillgate.kernels.shapes import Shapes
from spillgate.kernels.types import (
    Activation,
    Batch,
    Norm,
    PagedKV,
    PagedState,
    Recurrence,
    Recurrent,
    Rotary,
    Router,
    Routes,
    Rows,
    Signals,
    Softmax,
)

_COLUMNS = 1024  # that a program copies or activates: 16 bytes for each of its threads
# Few enough processors to be quick, and enough that long contexts are still split.
_INTERPRETER = Card(4, 90, has_libraries=False)
_UNROTATED = Rotary(torch.empty(0), 1.0)


class TritonKernels(TritonSlots, TritonProducts, TritonAdapters, TritonCompressed, TritonStreams):
    name = "triton"
    capturable = True
    specializes = True

    def __init__(self, kv_heads: int, card: Card) -> None:
        super().__init__()
        self._kv_heads, self._card = kv_heads, card

    def attention_scratch(self, rows: int, heads: int, head_size: int, kv_heads: int = 0) -> int:
        return attention.scratch_bytes(rows, heads, kv_heads or self._kv_heads, head_size, self._card)

    def recurrence_scratch(self, rows: int, sizes: Recurrent) -> int:
        return recurrent.scratch_bytes(rows, sizes)

    def sampling_scratch(self, rows: int, vocab_size: int) -> int:
        return sampling.scratch_bytes(rows, vocab_size)

    def gather(self, out: Tensor, x: Tensor, index: Tensor, live: Tensor) -> None:
        rowwise.gather[_by_columns(out)](out, out.stride(0), x, x.stride(0), index, live, out.shape[1], _COLUMNS)

    def pick_experts(self, routes: Routes, logits: Tensor, router: Router, live: Tensor) -> None:
        picks, size = routes.picks.shape[1], logits.shape[1] // router.groups
        moe.pick_experts[(len(logits),)](
            routes.picks, routes.shares, logits, router.bias, float(router.scale), router.gains, live,
            router.sigmoid, router.root_softplus, router.given, router.normalize,
            picks, router.open_groups, router.groups, size,
            *map(triton.next_power_of_2, (picks, router.groups, size)), num_warps=1,
        )  # fmt: skip

    def group_by_expert(self, routes: Routes, live: Tensor) -> None:
        moe.group_by_expert[(len(routes.starts),)](
            routes.sources, routes.places, routes.starts, routes.picks, live, *routes.picks.shape, _COLUMNS
        )

    def combine_experts(self, out: Tensor, x: Tensor, shared: Tensor | None, routes: Routes, live: Tensor) -> None:
        sizes = len(routes.starts) - 1, routes.places.shape[1], out.shape[1], _COLUMNS
        moe.combine_experts[_by_columns(out)](out, x, shared, routes.picks, routes.places, routes.shares, live, *sizes)

    def add_rms_norm(self, out: Tensor, residual: Tensor, update: Tensor | None, norm: Norm, live: Tensor) -> None:
        block = triton.next_power_of_2(out.shape[1])
        rowwise.add_rms_norm[(len(out),)](
            out, residual, update, float(norm.update_scale), norm.stream_scale, *_parts(norm), out.shape[1], block,
            num_warps=min(16, max(1, block // 512)),
        )  # fmt: skip

    def gated_silu(self, out: Tensor, gate_up: Tensor, live: Tensor, activation: Activation | None = None) -> None:
        how = map(float, astuple(activation or Activation()))
        rowwise.gated_silu[_by_columns(out)](out, gate_up, *how, activation is None, out.shape[1], _COLUMNS)

    def squared_relu(self, x: Tensor, live: Tensor) -> None:
        rowwise.squared_relu[_by_columns(x)](x, x.shape[1], _COLUMNS)

    def soft_cap(self, x: Tensor, cap: float, live: Tensor) -> None:
        rowwise.soft_cap[_by_columns(x)](x, float(cap), x.shape[1], _COLUMNS)

    def gate(self, x: Tensor, gates: Tensor, live: Tensor) -> None:
        gating.gate[_by_columns(x)](x, gates, gates.stride(0), x.shape[1], x.shape[1] // gates.shape[1], _COLUMNS)

    def convolve(
        self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, paged: PagedState, batch: Batch
    ) -> None:
        rows, block = 1 if len(out) <= 256 else 8, _COLUMNS // 2  # neighbouring rows read the same inputs
        gating.convolve[triton.cdiv(len(out), rows), triton.cdiv(out.shape[1], block)](
            out, x, x.stride(0), weight, bias, paged.conv, paged.conv.stride(0), paged.sources, paged.targets,
            batch.rows.live, batch.sequences, batch.row_starts, rows,
            out.shape[1], len(weight), block,
        )  # fmt: skip

    def recur(
        self, out: Tensor, signals: Signals, recurrence: Recurrence, paged: PagedState, batch: Batch, scratch: Tensor
    ) -> None:
        recurrent.recur(out, signals, recurrence, paged, batch, scratch)

    def gated_norm(self, x: Tensor, gates: Tensor | None, norm: Norm, gate_first: bool, live: Tensor) -> None:
        rows, groups, size = x.shape
        block = triton.next_power_of_2(size)
        together = max(1, _COLUMNS // block)
        gating.gated_norm[rows, triton.cdiv(groups, together)](
            x, x.stride(0), gates, 0 if gates is None else gates.stride(0), *_parts(norm), gate_first,
            groups, size, len(norm.weight), together, block,
            num_warps=min(16, max(4, block // 512)),
        )  # fmt: skip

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
        (_, kv_heads, page_size, _), head_size = kv.keys.shape, qkv.shape[2]
        group, rotary = kv.query_heads(qkv, values) // kv_heads, rotary or _UNROTATED
        values, pairs = qkv[:, -kv_heads:] if values is None else values, len(rotary.frequencies)
        members, half = map(triton.next_power_of_2, (group, head_size // 2))
        rowwise.rope_and_cache[(len(qkv), kv_heads)](
            qkv, qkv.stride(0), None if kv.read_only else values, values.stride(0), *_parts(q_norm), *_parts(k_norm),
            rotary.frequencies if pairs else None, rotary.long_frequencies, rotary.is_long,
            rotary.axes, rotary.shifts, 0 if rotary.shifts is None else rotary.shifts.stride(0), float(rotary.scale),
            float(rotary.ramp) or None, rotary.ramp_span,
            kv.keys, kv.values, kv.key_scales, kv.value_scales, kv.key_centers, kv.keys.stride(0),
            kv.page_starts, kv.pages, kv.stored_from, batch.rows.live, batch.rows.positions, batch.sequences,
            kv_heads, group, head_size, pairs, page_size, members, half, kv.format.keys.value, kv.format.values.value,
            values.shape[2], triton.next_power_of_2(values.shape[2] // 2), rotary.interleaved,
            kv.stripe.rank, kv.stripe.count,
            num_warps=1 if head_size <= 256 else 4,
        )  # fmt: skip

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
        attention.attend(out, queries, kv, batch, scale, scratch, self._card, softmax or Softmax(), sums)

    def merge_attention(self, out: Tensor, parts: Tensor, sums: Tensor, sinks: Tensor | None, live: Tensor) -> None:
        stripes, rows, heads, size = parts.shape
        attention.merge_stripes[rows, heads](
            out, parts, *parts.stride()[:2], sums, *sums.stride()[:2], sinks, live,
            stripes, size, triton.next_power_of_2(size),
        )  # fmt: skip

    def put_tokens(self, slot_table: Tensor, tokens: Tensor, rows: Rows) -> None:
        rowwise.put_tokens[(len(tokens),)](
            slot_table, slot_table.stride(0), tokens, rows.live, rows.slots, rows.positions, num_warps=1
        )

    def spread(self, out: Tensor, x: Tensor, extra: Tensor | None, columns: Tensor | None, live: Tensor) -> None:
        rowwise.spread[_by_columns(out)](out, x, extra, columns, live, out.shape[1], x.shape[1], _COLUMNS)

    def apply_token_mask(self, logits: Tensor, masks: Tensor, masked: Tensor, live: Tensor) -> None:
        rows, blocks = _by_columns(logits)
        rowwise.apply_token_mask[(rows, min(blocks, 32))](
            logits, masks, masks.stride(0), masked, live, logits.shape[1], _COLUMNS
        )

    def sample(
        self, tokens: Tensor, kept: Tensor | None, logits: Tensor, slot_table: Tensor, rows: Rows, scratch: Tensor
    ) -> None:
        sampling.sample(tokens, kept, logits, slot_table, rows, scratch)

    def score(self, scores: Tensor, logits: Tensor, slot_table: Tensor, rows: Rows, scratch: Tensor) -> None:
        scoring.score(scores, logits, slot_table, rows, scratch)


def _by_columns(out: Tensor) -> tuple[int, int]:
    return len(out), -(-out.shape[1] // _COLUMNS)


def _parts(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, float(norm.eps))


def describe_card(device: torch.device) -> Card:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return Card(card.multi_processor_count, 10 * card.major + card.minor)
    if not triton.knobs.runtime.interpret:
        raise UnavailableError("it needs a GPU, or TRITON_INTERPRET=1 to be run slowly on the CPU")
    return _INTERPRETER


def load(device: torch.device, shapes: Shapes) -> Kernels:
    if (size := max(shapes.head_sizes)) > 512:
        raise UnavailableError(f"heads of size {size} do not fit in its attention's tiles")
    return TritonKernels(shapes.kv_heads, describe_card(device))
