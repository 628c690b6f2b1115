"""From scores to the rows that sparse attention reads, in Triton: select, resolve and fetch.

A prompt's rows want more than a hot buffer holds, and would each pull their picks over the bus. So their host pages
are copied once a layer into the selection's window, whose rows are numbered on from the pool's last. What does not
fit there either is read from the host in place.
"""

import triton
import triton.language as tl

from spillgate.kernels.cuda.fields import INF


@triton.jit
def part_size(count, parts, UNIT: tl.constexpr):
    """Of each of at most so many parts of `count` rows, in whole units. The last parts may be short or empty."""
    return tl.maximum(tl.cdiv(count, parts * UNIT), 1) * UNIT


@triton.jit(do_not_specialize=["first", "context", "leading", "recent"])
def select(
    picked, scores, tallies, context, leading, recent, live, positions, first,
    PICKS: tl.constexpr, PLANES: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, KNOWN: tl.constexpr,
):  # fmt: skip
    """A radix search for the cut, over the parts of each context. A launch that knows so many of its bytes tallies the
    next, and the fifth writes the picks. The ranks are kept in place of the first plane's scores.
    """
    row, part, parts = first + tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    if row < tl.load(live):
        length, lanes = tl.load(positions + row) + 1, tl.arange(0, BLOCK)
        planes = scores + (row - first) * PLANES * context
        ranks, size = planes.to(tl.pointer_type(tl.uint32)), part_size(length, parts, BLOCK)
        tallies += (row - first) * 4 * parts * 256

        each, digits = tl.arange(0, PARTS)[:, None], tl.arange(0, 256)
        cut, ties = tl.zeros([], tl.uint32), tl.minimum(length, PICKS)
        kept, tied_before = 0, 0  # by the parts before this one
        for byte in tl.static_range(KNOWN):
            by_part = tl.load(tallies + (byte * parts + each) * 256 + digits[None, :], each < parts, 0)
            counts, before = tl.sum(by_part, 0), tl.sum(tl.where(each < part, by_part, 0), 0)
            digit = tl.sum((tl.cumsum(counts, 0, reverse=True) >= ties).to(tl.int32)) - 1
            ties -= tl.sum(tl.where(digits > digit, counts, 0))
            kept += tl.sum(tl.where(digits > digit, before, 0))
            tied_before = tl.sum(tl.where(digits == digit, before, 0))
            cut = cut << 8 | digit.to(tl.uint32)
        kept += tl.minimum(tied_before, ties)
        ties -= tied_before

        tally = tl.zeros([256], tl.int32)
        for start in range(part * size, tl.minimum((part + 1) * size, length), BLOCK):
            at = start + lanes
            if KNOWN == 0:
                merits = tl.zeros([BLOCK], tl.float32)
                for plane in range(PLANES):
                    merits += tl.load(planes + plane * context + at, at < length, 0.0)
                bits = tl.where((at < leading) | (at >= length - recent), INF, merits).to(tl.int32, bitcast=True)
                rank = (bits ^ (bits >> 31 | -(2**31))).to(tl.uint32, bitcast=True)
                tl.store(ranks + at, rank, at < length)
            else:
                rank = tl.load(ranks + at, at < length, 0)
            if KNOWN < 4:
                leads = rank >> 8 * (3 - KNOWN)
                tally += tl.histogram((leads & 255).to(tl.int32), 256, (leads >> 8 == cut) & (at < length))
            else:
                tied = ((rank == cut) & (at < length)).to(tl.int32)
                keep = (((rank > cut) & (at < length)) | ((tied > 0) & (tl.cumsum(tied, 0) <= ties))).to(tl.int32)
                tl.store(picked + row * PICKS + kept + tl.cumsum(keep, 0) - 1, at, keep > 0)
                kept += tl.sum(keep)
                ties -= tl.sum(tied)
        if KNOWN < 4:
            tl.store(tallies + (KNOWN * parts + part) * 256 + digits, tally)


@triton.jit
def keep_stripe(
    picked, kept, live, positions,
    PICKS: tl.constexpr, BLOCK: tl.constexpr, STRIPE: tl.constexpr, STRIPES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        count, ours = _picks(row, positions, None, PICKS), 0
        for start in range(0, count, BLOCK):
            at = start + tl.arange(0, BLOCK)
            position = tl.load(picked + row * PICKS + at, at < count, 0)
            keep = ((at < count) & (position % STRIPES == STRIPE)).to(tl.int32)
            tl.debug_barrier()  # they move to where other threads have read
            tl.store(picked + row * PICKS + ours + tl.cumsum(keep, 0) - 1, position // STRIPES, keep > 0)
            ours += tl.sum(keep)
        tl.store(kept + row, ours)


@triton.jit
def _picks(row, positions, kept, PICKS: tl.constexpr):
    return tl.minimum(tl.load(positions + row) + 1, PICKS) if kept is None else tl.load(kept + row)


@triton.jit
def _staged_pages(
    live, positions, sequences, row_starts, page_starts,
    HOT_RUN: tl.constexpr, SPAN: tl.constexpr, SEQUENCES: tl.constexpr,
):  # fmt: skip
    """For each sequence, how many pages of the window it takes. Only one with a hot buffer has pages on the host."""
    each = tl.arange(0, SEQUENCES)
    running = each <= tl.load(sequences + tl.load(live) - 1)
    ends = tl.load(row_starts + each + 1, running, 0)
    long = ends - tl.load(row_starts + each, running, 0) > HOT_RUN
    needed = tl.load(positions + ends - 1, running, 0) // SPAN + 1
    listed = tl.load(page_starts + each + 1, running, 0) - tl.load(page_starts + each, running, 0)
    return each, tl.where(long & (listed > needed), needed, 0)


@triton.jit(do_not_specialize=["pool_pages", "window_pages"])
def locate(
    rows, sources, picked, kept, pool_pages, window_pages, page_starts, pages, live, positions, sequences, row_starts,
    PICKS: tl.constexpr, BLOCK: tl.constexpr, HOT_RUN: tl.constexpr, PAGE: tl.constexpr, SPAN: tl.constexpr,
    SEQUENCES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        sequence = tl.load(sequences + row)
        each, staged = _staged_pages(live, positions, sequences, row_starts, page_starts, HOT_RUN, SPAN, SEQUENCES)
        before, own = tl.sum(tl.where(each < sequence, staged, 0)), tl.sum(tl.where(each == sequence, staged, 0))
        table, count = pages + tl.load(page_starts + sequence), _picks(row, positions, kept, PICKS)
        for start in range(0, count, BLOCK):
            at, present = row * PICKS + start + tl.arange(0, BLOCK), start + tl.arange(0, BLOCK) < count
            position = tl.load(picked + at, present, 0)
            page, in_window = tl.load(table + position // PAGE), before + position // PAGE
            page = tl.where((page < 0) & (own > 0) & (in_window < window_pages), pool_pages + in_window, page)
            found = tl.where(page < 0, ~(~page * PAGE + position % PAGE), page * PAGE + position % PAGE)
            tl.store(rows + at, found, present)
            tl.store(sources + at, -1, present)


@triton.jit(do_not_specialize=["context"])
def use_hot_buffers(
    rows, sources, picked, kept, states, state_stride, counts, scratch, context,
    page_starts, pages, live, slots, positions, sequences, row_starts,
    PICKS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one sequence at a time. Its phases meet in memory, so barriers part them."""
    entry_of = scratch + tl.program_id(0).to(tl.int64) * (context + 2 * SIZE)
    is_hit, sorted_out, lanes = entry_of + context, entry_of + context + SIZE, tl.arange(0, BLOCK)
    for sequence in range(tl.program_id(0), tl.load(sequences + tl.load(live) - 1) + 1, tl.num_programs(0)):
        first, end = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
        if (end - first) * PICKS <= SIZE:
            tags = states + tl.load(slots + first).to(tl.int64) * state_stride
            order, hot_pages = tags + SIZE, pages + tl.load(page_starts + sequence + 1) - tl.cdiv(SIZE, PAGE)
            for start in range(0, SIZE, BLOCK):
                tag = tl.load(tags + start + lanes, start + lanes < SIZE, 0)
                tl.store(entry_of + tag - 1, start + lanes, (tag > 0) & (tag <= context))
                tl.store(is_hit + start + lanes, 0, start + lanes < SIZE)
            tl.debug_barrier()

            resident, away = 0, 0
            for row in range(first, end):
                count = _picks(row, positions, kept, PICKS)
                for start in range(0, count, BLOCK):
                    at = row * PICKS + start + lanes
                    wanted = tl.load(rows + at, start + lanes < count, 0) < 0
                    entry, held = _look_up(tl.load(picked + at, wanted, 0), wanted, entry_of, tags, SIZE)
                    tl.store(is_hit + entry, 1, held)
                    away += tl.sum(wanted.to(tl.int32))
                resident += count
            tl.debug_barrier()

            colds = 0  # they fill the list from its start, oldest first, and the hits from its end
            for start in range(0, SIZE, BLOCK):
                age = start + lanes
                entry = tl.load(order + age, age < SIZE, 0) + age
                cold = 1 - tl.load(is_hit + entry, age < SIZE, 1)
                older = colds + tl.cumsum(cold, 0) - cold
                tl.store(sorted_out + tl.where(cold > 0, older, SIZE - 1 - (age - older)), entry, age < SIZE)
                colds += tl.sum(cold)
            tl.debug_barrier()

            misses = 0
            for row in range(first, end):
                count = _picks(row, positions, kept, PICKS)
                for start in range(0, count, BLOCK):
                    at = row * PICKS + start + lanes
                    source = ~tl.load(rows + at, start + lanes < count, 0)
                    position = tl.load(picked + at, source >= 0, 0)
                    entry, held = _look_up(position, source >= 0, entry_of, tags, SIZE)
                    missed = (source >= 0) & ~held
                    victim = tl.load(sorted_out + misses + tl.cumsum(missed.to(tl.int32), 0) - 1, missed, 0)
                    entry = tl.where(missed, victim, entry)
                    tl.debug_barrier()
                    tl.store(tags + entry, position + 1, missed)
                    tl.store(entry_of + position, entry, missed)
                    tl.store(sources + at, source, missed)
                    page = tl.load(hot_pages + entry // PAGE, source >= 0, 0)
                    tl.store(rows + at, page * PAGE + entry % PAGE, source >= 0)
                    misses += tl.sum(missed.to(tl.int32))
                    tl.debug_barrier()

            for start in range(0, SIZE, BLOCK):
                age = start + lanes
                was = tl.where(age < colds, (age + misses) % tl.maximum(colds, 1), SIZE - 1 - (age - colds))
                tl.store(order + age, tl.load(sorted_out + was, age < SIZE, 0) - age, age < SIZE)
            tl.atomic_add(counts, resident - away)
            tl.atomic_add(counts + 1, away - misses)
            tl.atomic_add(counts + 2, misses)
            tl.debug_barrier()


@triton.jit
def _look_up(position, wanted, entry_of, tags, SIZE: tl.constexpr):
    """`entry_of` is never cleared: what it says counts only if that entry's tag agrees."""
    entry = tl.load(entry_of + position, wanted, -1)
    return entry, tl.load(tags + entry, (entry >= 0) & (entry < SIZE), 0) == position + 1


@triton.jit(do_not_specialize=["window_pages"])
def fetch(
    rows, sources, kept, keys, values, key_scales, value_scales, host_keys, window, window_pages, page_stride,
    page_starts, pages, live, positions, sequences, row_starts,
    PICKS: tl.constexpr, HOT_RUN: tl.constexpr, PAGE: tl.constexpr, SEQUENCES: tl.constexpr, KV_HEADS: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, KEY_SCALES: tl.constexpr, VALUE_SCALES: tl.constexpr, CELL: tl.constexpr,
    ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """The grid has a fixed size. Its programs take turns at blocks of picks, then at the window's pages."""
    to_host, blocks = distance(host_keys, keys), tl.cdiv(PICKS, ROWS)
    for job in range(tl.program_id(0), tl.load(live) * blocks, tl.num_programs(0)):
        row, picks = job // blocks, job % blocks * ROWS + tl.arange(0, ROWS)
        at = tl.cast(row, tl.int64) * PICKS + picks
        source = tl.load(sources + at, picks < _picks(row, positions, kept, PICKS), -1)
        if tl.max(source) >= 0:
            missed, target = source >= 0, tl.load(rows + at, source >= 0, 0)
            into, out_of = (target // PAGE).to(tl.int64) * page_stride, (source // PAGE).to(tl.int64) * page_stride
            for head in range(KV_HEADS):
                places = into, head * PAGE + target % PAGE, out_of + to_host, head * PAGE + source % PAGE, missed
                _copy_rows(keys, places, KEY)
                _copy_rows(values, places, VALUE)
                if key_scales is not None:
                    _copy_rows(key_scales, places, KEY_SCALES)
                    _copy_rows(value_scales, places, VALUE_SCALES)

    _, staged = _staged_pages(live, positions, sequences, row_starts, page_starts, HOT_RUN, SPAN, SEQUENCES)
    for cell in range(tl.program_id(0), tl.minimum(tl.sum(staged), window_pages), tl.num_programs(0)):
        before = tl.cumsum(staged, 0) <= cell
        table = pages + tl.load(page_starts + tl.sum(before.to(tl.int32)))
        page = tl.load(table + cell - tl.sum(tl.where(before, staged, 0)))
        if page < 0:
            for start in range(0, CELL, 2048):
                part = start + tl.arange(0, 2048)
                stored = tl.load(host_keys + (~page).to(tl.int64) * page_stride + part, part < CELL)
                tl.store(window + tl.cast(cell, tl.int64) * CELL + part, stored, part < CELL)


@triton.jit
def _copy_rows(plane, places, WIDTH: tl.constexpr):
    if WIDTH:
        into, target, out_of, source, missed = places
        columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
        real = missed[:, None] & (columns < WIDTH)
        stored = tl.load((plane + out_of + source * WIDTH)[:, None] + columns, real)
        tl.store((plane + into + target * WIDTH)[:, None] + columns, stored, real)


@triton.jit
def distance(to, start):
    """In elements. Every tier lays a layer's planes out alike, so one distance leads from any plane to its twin."""
    BYTES: tl.constexpr = start.dtype.element_ty.primitive_bitwidth // 8
    return (to.to(tl.int64) - start.to(tl.int64)) // 16 * (16 // BYTES)
