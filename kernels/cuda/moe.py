"""Triton kernels that send rows to their experts, and bring the results back."""

import triton
import triton.language as tl

from spillgate.kernels.cuda.fields import INF

_LOWEST = tl.constexpr(-1e38)


@triton.jit
def pick_experts(
    picks, shares, logits, bias, scale, gains, live,
    SIGMOID: tl.constexpr, ROOT_SOFTPLUS: tl.constexpr, GIVEN: tl.constexpr, NORMALIZE: tl.constexpr,
    PICKS: tl.constexpr, OPEN: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr,
    PICK_BLOCK: tl.constexpr, GROUP_BLOCK: tl.constexpr, SIZE_BLOCK: tl.constexpr,
):  # fmt: skip
    """One warp takes a row, held as [groups, experts of a group]."""
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        groups, members = tl.arange(0, GROUP_BLOCK)[:, None], tl.arange(0, SIZE_BLOCK)[None, :]
        experts, present = groups * SIZE + members, (groups < GROUPS) & (members < SIZE)
        scores = tl.load(logits + row * (GROUPS * SIZE) + experts, present, -INF)
        if ROOT_SOFTPLUS:
            small = tl.exp(-tl.abs(scores))  # log(1 + small) would lose its digits, which the root makes count
            series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small / 5))))
            scores = tl.sqrt(tl.maximum(scores, 0.0) + tl.where(small < 0.05, series, tl.log(1 + small)))
        elif SIGMOID:
            scores = 1 / (1 + tl.exp(-scores))
        else:
            scores = tl.exp(scores - tl.max(scores))
            scores /= tl.sum(scores)
        merits = scores
        if bias is not None:
            merits += tl.load(bias + experts, present, 0.0)
        merits = tl.where(present, tl.where(merits > _LOWEST, merits, _LOWEST), -INF)  # NaN still picks real experts
        if OPEN < GROUPS:
            best = tl.max(merits, 1, keep_dims=True)
            leader = tl.min(tl.where(merits == best, members, SIZE), 1, keep_dims=True)
            worth = best + tl.max(tl.where(members == leader, -INF, merits), 1, keep_dims=True)
            for _ in range(OPEN):
                worth = tl.where(groups == _first_best(worth, groups), -INF, worth)
            merits = tl.where(worth == -INF, merits, -INF)

        slots = tl.arange(0, PICK_BLOCK)
        chosen, kept = tl.zeros([PICK_BLOCK], tl.int32), tl.zeros([PICK_BLOCK], tl.float32)
        for slot in range(PICKS):
            expert = tl.load(picks + row * PICKS + slot) if GIVEN else _first_best(merits, experts)
            is_it = present & (experts == expert)
            chosen = tl.where(slots == slot, expert, chosen)
            kept = tl.where(slots == slot, tl.sum(tl.where(is_it, scores, 0.0)), kept)
            merits = tl.where(is_it, -INF, merits)
        if NORMALIZE:
            kept /= tl.sum(kept) + 1e-20
        if gains is not None:
            kept *= tl.load(gains + chosen)
        tl.store(picks + row * PICKS + slots, chosen, slots < PICKS)
        tl.store(shares + row * PICKS + slots, kept * scale, slots < PICKS)


@triton.jit
def _first_best(values, numbers):
    return tl.min(tl.where(values == tl.max(values), numbers, 2**30))


@triton.jit(do_not_specialize=["rows"])
def group_by_expert(sources, places, starts, picks, live, rows, PICKS: tl.constexpr, BLOCK: tl.constexpr):
    """A program for each expert, and one past the last. Each reads all the picks, so none waits for another."""
    expert, pairs = tl.program_id(0), tl.minimum(tl.load(live), rows) * PICKS
    place = 0
    for first in range(0, pairs, BLOCK):
        at = first + tl.arange(0, BLOCK)
        place += tl.sum((tl.load(picks + at, at < pairs, 2**30) < expert).to(tl.int32))
    tl.store(starts + expert, place)
    for first in range(0, pairs, BLOCK):
        at = first + tl.arange(0, BLOCK)
        mine = tl.load(picks + at, at < pairs, -1) == expert
        to = place + tl.cumsum(mine.to(tl.int32)) - 1
        tl.store(places + at, to, mine)
        tl.store(sources + to, at // PICKS, mine)
        place += tl.sum(mine.to(tl.int32))


@triton.jit
def combine_experts(
    out, x, shared, picks, places, shares, live,
    EXPERTS: tl.constexpr, PICKS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        inside = columns < WIDTH
        total = tl.zeros([BLOCK], tl.float32)
        if shared is not None:
            total += tl.load(shared + row * WIDTH + columns, inside, 0.0).to(tl.float32)
        for pick in tl.static_range(PICKS):
            result = x + tl.load(places + row * PICKS + pick).to(tl.int64) * WIDTH
            made = inside & (tl.load(picks + row * PICKS + pick) < EXPERTS)
            total += tl.load(shares + row * PICKS + pick) * tl.load(result + columns, made, 0.0).to(tl.float32)
        tl.store(out + row * WIDTH + columns, total, inside)
