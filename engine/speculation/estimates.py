"""How likely drafts are to be accepted, what they cost, and so how long each should be."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

_PRIOR_WEIGHT = 6  # in observations
_MEMORY = 0.995  # what each round keeps of the evidence; as it fades, a drafter that was given up on is tried again

_MARGIN = 1.04  # estimates are noisy: drafting must promise this much over a plain step
_HOPELESS = 0.1


@dataclass
class Bias:
    """How much more predictable one sequence is than most, in log-odds."""

    value: float = 0.0

    def fade(self) -> None:
        self.value *= 0.98


class Acceptance:
    """The chance that a token is accepted, given that those before it were: by its kind, and by its sequence."""

    def __init__(self, prior: Callable[[int], float]) -> None:
        self._prior = prior
        self._evidence: dict[int, list[float]] = {}  # accepted, tried

    def chance(self, kind: int, bias: Bias) -> float:
        accepted, tried = self._evidence.get(kind, (0, 0))
        usual = (accepted + _PRIOR_WEIGHT * self._prior(kind)) / (tried + _PRIOR_WEIGHT)
        odds = usual / (1 - usual) * math.exp(bias.value)
        return odds / (1 + odds)

    def observe(self, kind: int, bias: Bias, accepted: bool) -> None:
        bias.value += 0.15 * (accepted - self.chance(kind, bias))
        evidence = self._evidence.setdefault(kind, [0, 0])
        evidence[0] += accepted
        evidence[1] += 1

    def fade(self) -> None:
        for evidence in self._evidence.values():
            evidence[:] = evidence[0] * _MEMORY, evidence[1] * _MEMORY


class CostCurve:
    """Seconds against rows, as straight lines between measured points on log-log paper.

    A machine's speed and the contexts' lengths drift, and move all sizes alike. So the curve is a shape, which learns
    slowly, on a level that follows every step.
    """

    def __init__(self) -> None:
        self._level = 0.0
        self._knots: dict[int, tuple[float, float, int]] = {}  # log rows, log seconds above the level, observations
        self._points: list[tuple[float, float, int]] = []

    def __bool__(self) -> bool:
        return bool(self._points)

    def estimate(self, rows: int) -> float:
        return math.exp(self._level + self._shape(math.log(rows))) if self else 0.0

    def observe(self, rows: int, seconds: float) -> None:
        x, y = math.log(rows), math.log(max(seconds, 1e-9))
        if not self:
            self._level = y
        knot = round(3 * math.log2(rows))
        at, height, seen = self._knots.get(knot) or (x, self._shape(x), 0)
        error = y - self._level - self._shape(x)
        if seen:  # a step that the OS interrupted says little
            error = max(-0.3, min(error, 0.3))
        share = max(0.05, 1 / (seen + 1))
        self._knots[knot] = at, height + share * error, seen + 1
        self._level += 0.3 * (1 - share) * error
        self._points = sorted(self._knots.values())

    def relent(self, factor: float) -> None:
        self._level += math.log(factor)

    def _shape(self, x: float) -> float:
        points = self._points
        if not points:
            return 0.0
        # Beyond what was measured, guess on the side that makes the size worth a try, and so gets it measured.
        at = bisect_left(points, (x,))
        if at in (0, len(points)):
            edge = points[min(at, len(points) - 1)]
            return edge[1] + (x - edge[0]) * (0.3 if at else 0.6)
        (x0, y0, _), (x1, y1, _) = points[at - 1], points[at]
        return y0 + (y1 - y0) * (x - x0) / (x1 - x0)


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
