"""How likely drafts are to be accepted, what they cost, and so how long each should be."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import NamedTuple, Self

from spillgate.engine.batch import ScheduledBatch
from spillgate.engine.scheduler.pacing import StepCosts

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


class Load(NamedTuple):
    """What a step's time depends on."""

    rows: int
    samples: int  # the rows that go through the head
    keys: float  # the contexts' lengths, summed: a sequence's KV is read once for all its rows
    pairs: float  # of a row and a key that it attends to

    @classmethod
    def of(cls, batch: ScheduledBatch) -> Self:
        rows = samples = keys = pairs = 0
        for seq in batch:
            rows, samples, keys = rows + seq.length, samples + seq.samples, keys + seq.start + seq.length
            pairs += seq.length * (seq.start + (seq.length + 1) // 2)
        return cls(rows, samples, keys, pairs)


class StepTime:
    """Products take about the longer of reading the weights and multiplying the rows. Attention comes on top.

    So a few steps of any size tell of all sizes and contexts. What tiles and padding add is learned size by size.
    """

    def __init__(self) -> None:
        self._costs = StepCosts([1e-2, 3e-4, 5e-5, 3e-7, 1e-7])  # for the weights, then as in Load
        self._factors: dict[int, float] = {}

    def estimate(self, load: Load) -> float:
        weights, row, sample, key, pair = self._costs.seconds
        products = math.hypot(weights, row * load.rows + sample * load.samples)
        return (products + key * load.keys + pair * load.pairs) * self._factors.get(_size_class(load.rows), 1)

    def observe(self, load: Load, seconds: float) -> None:
        size = _size_class(load.rows)
        factor, error = self._factors.get(size, 1), _clamp(seconds / self.estimate(load), 1.3)
        self._factors[size] = factor**0.98 * error**0.1
        weights, row, sample, *_ = self._costs.seconds
        multiplying = row * load.rows + sample * load.samples
        read, multiplied = (each / math.hypot(weights, multiplying) for each in (weights, multiplying))
        counts = [read, multiplied * load.rows, multiplied * load.samples, load.keys, load.pairs]
        self._costs.observe(counts, seconds / factor)


class DraftingTime:
    """How long a step waits for its drafts, as a share of what the target would take for the drafter's work."""

    def __init__(self, first_guess: float) -> None:
        self.share = self._first_guess = first_guess

    def observe(self, target_seconds: float, seconds: float) -> None:
        self.share *= _clamp(seconds / (self.share * target_seconds), 3) ** 0.4

    def fade(self) -> None:
        """A cost that is not paid is not measured, so a bad reading must not stand."""
        self.share *= (self._first_guess / self.share) ** 0.002


def choose_lengths(
    chances: list[list[float]],
    contexts: list[int],
    useful_rows: int,
    spare_rows: int,
    cost: Callable[[int, int, int, int], float],
) -> list[int]:
    """`chances` has each offered token's chance given those before it. A plain step would have `useful_rows`.

    `cost(tokens, pairs, sequences, longest)` is the seconds for drafting and a step, with that many drafted.
    """
    # A token's chance of surviving falls along its draft, so the likeliest tokens overall are prefixes of drafts.
    ranked = sorted(
        (-survival, at, owner)
        for owner, each in enumerate(chances)
        for at, survival in enumerate(accumulate(each, mul))
        if survival > _HOPELESS
    )[:spare_rows]
    best, best_rate = 0, _MARGIN * useful_rows / cost(0, 0, 0, 0)
    expected, pairs, sequences, longest, next_look = float(useful_rows), 0, 0, 0, 1
    for count, (negated, at, owner) in enumerate(ranked, 1):
        expected, pairs = expected - negated, pairs + contexts[owner]
        sequences, longest = sequences + (at == 0), max(longest, at + 1)
        if count in (next_look, len(ranked)):
            next_look = count + 1 + count // 16
            if (rate := expected / cost(count, pairs, sequences, longest)) > best_rate:
                best, best_rate = count, rate
    lengths = [0] * len(chances)
    for _, _, owner in ranked[:best]:
        lengths[owner] += 1
    return lengths


def _size_class(rows: int) -> int:
    return math.ceil(2 * math.log2(rows))


def _clamp(ratio: float, most: float) -> float:
    """A step that the OS interrupted says little."""
    return max(1 / most, min(ratio, most))
