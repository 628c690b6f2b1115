"""LoRA adapters in Triton. Of neighbouring rows that have the same entry, the first one's program works for all.

A long step has rows enough to fill the card, and one launch takes them through both A and B. A short one shares out
each row's inputs in one launch, and its outputs in a second.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillgate.kernels import adapters as layout
from spillgate.kernels.adapters import Adapters
from spillgate.kernels.cuda.attention import dot
from spillgate.kernels.cuda.fields import TOKENS
from spillgate.kernels.interface import Kernels
from spillgate.kernels.types import Rows

RANKS, COLUMNS, TILE, ENTRY_WORDS = map(tl.constexpr, (layout.RANKS, layout.COLUMNS, layout.TILE, layout.ENTRY_WORDS))
ROWS, CHUNK, BLOCK = tl.constexpr(16), tl.constexpr(16), tl.constexpr(128)  # a product's rows, ranks and columns
_PROGRAMS, _MOST_SHARES = 512, 16  # for each part


class TritonAdapters(Kernels):
    def adapter_scratch(self, rows: int, parts: int, max_rank: int) -> int:
        return 4 * min(rows * _MOST_SHARES, _PROGRAMS) * parts * _whole_chunks(max_rank)

    def adapt(
        self,
        out: Tensor,
        x: Tensor,
        adapters: Adapters,
        entry: int,
        widths: Sequence[int],
        live: Tensor,
        scratch: Tensor,
    ) -> None:
        rows, heads, inputs = x.shape
        shares = max(1, min(_MOST_SHARES, _PROGRAMS // (rows * heads), triton.cdiv(max(inputs, *widths), BLOCK.value)))
        experts = 0 if adapters.starts is None else len(adapters.starts) - 1
        for shrinks, expands in [(True, True)] if shares == 1 else [(True, False), (False, True)]:
            adapt[rows, heads * len(widths), shares](
                out, *out.stride()[:2], x, *x.stride()[:2], *_memory(adapters), adapters.tokens, adapters.starts,
                adapters.wave, experts, entry, live, scratch.view(torch.float32), inputs,
                tuple(accumulate(widths, initial=0)), len(widths), triton.next_power_of_2(experts + 1),
                _whole_chunks(adapters.max_rank), shrinks, expands,
            )  # fmt: skip

    def adapt_embedding(self, out: Tensor, adapters: Adapters, entry: int, slot_table: Tensor, rows: Rows) -> None:
        adapt_embedding[len(out), triton.cdiv(out.shape[1], BLOCK.value)](
            out, out.stride(0), *_memory(adapters), entry, slot_table, slot_table.stride(0), rows.slots,
            rows.positions, rows.live, out.shape[1],
        )  # fmt: skip


def _memory(adapters: Adapters) -> tuple[object, ...]:
    tiles = adapters.tiles
    return tiles, adapters.words, adapters.pages, adapters.lists, tiles.stride(0), tiles.shape[1] // layout.TILE


def _whole_chunks(rank: int) -> int:
    return rank + -rank % int(CHUNK.value)


@triton.jit
def _entry(tiles, words, pages, number, STRIDE: tl.constexpr, IN_PAGE: tl.constexpr):
    BITS: tl.constexpr = tiles.dtype.element_ty.primitive_bitwidth
    WORDS: tl.constexpr = IN_PAGE * TILE * BITS // 32
    at = number * ENTRY_WORDS
    own = words + tl.load(pages + at // WORDS).to(tl.int64) * (STRIDE * BITS // 32) + at % WORDS
    return tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3).to(tl.float32, bitcast=True)


@triton.jit
def _weights(tiles, pages, numbers, ranks, columns, inside, STRIDE: tl.constexpr, IN_PAGE: tl.constexpr):
    """Each from the tile of its number."""
    page = tl.load(pages + numbers // IN_PAGE, inside, 0).to(tl.int64)
    within = numbers % IN_PAGE * TILE + ranks % RANKS * COLUMNS + columns % COLUMNS
    return tl.load(tiles + page * STRIDE + within, inside, 0.0)


@triton.jit
def _list_of(lists, tokens, rows, inside):
    if tokens is not None:
        rows = tl.load(tokens + rows, inside, 0)
    return tl.load(lists + rows, inside, -1)


@triton.jit(do_not_specialize=["experts", "entry"], do_not_specialize_on_alignment=["lists"])
def adapt(
    out, out_stride, out_head_stride, x, x_stride, x_head_stride, tiles, words, pages, lists,
    STRIDE: tl.constexpr, IN_PAGE: tl.constexpr, tokens, starts, wave, experts, entry, live, lows,
    INPUTS: tl.constexpr, EDGES: tl.constexpr, PARTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr,
    MAX_RANK: tl.constexpr, SHRINKS: tl.constexpr, EXPANDS: tl.constexpr,
):  # fmt: skip
    """`lows` is [shares, rows, heads * parts, MAX_RANK]."""
    first, head, part, share = tl.program_id(0), tl.program_id(1) // PARTS, tl.program_id(1) % PARTS, tl.program_id(2)
    shares, expert = tl.num_programs(2), 0
    begin, end = first // ROWS * ROWS, tl.minimum(tl.load(live), tl.num_programs(0))
    rows = begin + tl.arange(0, ROWS)
    if starts is not None:
        numbers = tl.arange(0, EXPERT_BLOCK)
        expert = tl.sum((tl.load(starts + 1 + numbers, numbers < experts - 1, 2**30) <= first).to(tl.int32))
        begin, end = tl.maximum(begin, tl.load(starts + expert)), tl.minimum(end, tl.load(starts + expert + 1))
        if wave is not None:
            end = tl.where(tl.load(wave + expert) < 0, 0, end)
    theirs = _list_of(lists, tokens, rows, (rows >= begin) & (rows < end))
    listed = tl.max(tl.where(rows == first, theirs, -1))
    alike = theirs == listed
    if (listed >= 0) & (tl.min(tl.where(alike, rows, first)) == first):
        pages += listed
        a, b, groups, scale = _entry(tiles, words, pages, entry + (expert + head) * PARTS + part, STRIDE, IN_PAGE)
        edge, outputs = 0, 0
        for each in tl.static_range(PARTS):
            edge = tl.where(part == each, EDGES[each], edge)
            outputs = tl.where(part == each, EDGES[each + 1] - EDGES[each], outputs)
        wide, mine = rows.to(tl.int64)[:, None], alike[:, None]
        x_rows = x + wide * x_stride + head * x_head_stride
        out_rows = out + wide * out_stride + head * out_head_stride + edge
        low_rows = lows + (wide * tl.num_programs(1) + tl.program_id(1)) * MAX_RANK
        between = tl.num_programs(0) * tl.num_programs(1) * MAX_RANK
        for chunk in range(0, groups * RANKS, CHUNK):
            ranks, low = chunk + tl.arange(0, CHUNK), tl.zeros([ROWS, CHUNK], tl.float32)
            held = ranks[:, None] < groups * RANKS
            if SHRINKS:
                for at in range(share * BLOCK, INPUTS, shares * BLOCK):
                    columns = at + tl.arange(0, BLOCK)[None, :]
                    given = tl.load(x_rows + columns, mine & (columns < INPUTS), 0.0)
                    own = a + ranks[:, None] // RANKS * tl.cdiv(INPUTS, COLUMNS) + columns // COLUMNS
                    inside = held & (columns < INPUTS)
                    weights = _weights(tiles, pages, own, ranks[:, None], columns, inside, STRIDE, IN_PAGE)
                    low = dot(given, tl.trans(weights.to(given.dtype)), low)
            else:
                for other in range(shares):
                    low += tl.load(low_rows + other * between + ranks[None, :], mine, 0.0)
            if EXPANDS:
                for at in range(share * BLOCK, outputs, shares * BLOCK):
                    columns = at + tl.arange(0, BLOCK)[None, :]
                    own = b + columns // COLUMNS * groups + ranks[:, None] // RANKS
                    inside = held & (columns < outputs)
                    weights = _weights(tiles, pages, own, ranks[:, None], columns, inside, STRIDE, IN_PAGE)
                    kept = mine & (columns < outputs)
                    added = dot(low.to(out.dtype.element_ty), weights.to(out.dtype.element_ty), None) * scale
                    tl.store(out_rows + columns, tl.load(out_rows + columns, kept, 0.0).to(tl.float32) + added, kept)
                tl.debug_barrier()  # the next chunk reads what this one wrote
            else:
                tl.store(low_rows + share * between + ranks[None, :], low, mine)


@triton.jit(do_not_specialize=["entry", "slot_stride"])
def adapt_embedding(
    out, out_stride, tiles, words, pages, lists, STRIDE: tl.constexpr, IN_PAGE: tl.constexpr, entry,
    slot_table, slot_stride, slots, positions, live, WIDTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    listed = tl.load(lists + row, row < tl.load(live), -1)
    if listed >= 0:
        pages += listed
        a, b, groups, scale = _entry(tiles, words, pages, entry, STRIDE, IN_PAGE)
        token = tl.load(
            slot_table + tl.load(slots + row).to(tl.int64) * slot_stride + TOKENS + tl.load(positions + row)
        )
        columns, ranks = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, RANKS)[:, None]
        inside, total = columns < WIDTH, tl.zeros([BLOCK], tl.float32)
        for group in range(groups):
            own = a + group * ((b - a) // groups) + token // COLUMNS + 0 * ranks
            low = _weights(tiles, pages, own, ranks, token, ranks < RANKS, STRIDE, IN_PAGE).to(tl.float32)
            owns = b + columns[None, :] // COLUMNS * groups + group
            weights = _weights(tiles, pages, owns, ranks, columns[None, :], inside[None, :], STRIDE, IN_PAGE)
            total += tl.sum(low * weights.to(tl.float32), 0)
        to = out + row * out_stride + columns
        tl.store(to, tl.load(to, inside, 0.0).to(tl.float32) + total * scale, inside)
