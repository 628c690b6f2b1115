"""Picks each sequence's draft length, for the most tokens a second."""

from collections.abc import Callable
from itertools import accumulate
from operator import mul

_MARGIN = 1.04  # estimates are noisy: drafting must promise this much over a plain step
_HOPELESS = 0.1


def choose_lengths(
    chances: list[list[float]], useful_rows: int, spare_rows: int, cost: Callable[[int, int, int], float]
) -> list[int]:
    """`chances` has each offered token's chance given those before it. A plain step would have `useful_rows`.

    `cost(tokens, sequences, longest)` is the seconds for drafting and a step, with that many drafted.
    """
    # A token's chance of surviving falls along its draft, so the likeliest tokens overall are prefixes of drafts.
    ranked = sorted(
        (-survival, at, owner)
        for owner, each in enumerate(chances)
        for at, survival in enumerate(accumulate(each, mul))
        if survival > _HOPELESS
    )[:spare_rows]
    best, best_rate = 0, _MARGIN * useful_rows / cost(0, 0, 0)
    expected, sequences, longest, next_look = float(useful_rows), 0, 0, 1
    for count, (negated, at, _) in enumerate(ranked, 1):
        expected, sequences, longest = expected - negated, sequences + (at == 0), max(longest, at + 1)
        if count in (next_look, len(ranked)):
            next_look = count + 1 + count // 16
            if (rate := expected / cost(count, sequences, longest)) > best_rate:
                best, best_rate = count, rate
    lengths = [0] * len(chances)
    for _, _, owner in ranked[:best]:
        lengths[owner] += 1
    return lengths
