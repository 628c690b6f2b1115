"""How many prompt tokens a step takes on beside running streams, whose clients wait for each step to end."""

import math
from dataclasses import dataclass
from operator import mul

from spillgate.engine.scheduler.scheduler import DecodeLoad

_READABLE = 0.1  # seconds between tokens that a reader does not notice
_SLOWDOWN = 4  # where streams are slow by themselves, prompts may still have three quarters of the time

# Variances, in log-seconds. The machine's speed moves all five costs at once; each also wanders by itself.
_NOISE = 0.1**2
_COSTS = range(5)
_FIRST_DOUBT = [[25.0 + (i == j) for j in _COSTS] for i in _COSTS]
_DRIFT = [[1e-3 + 5e-4 * (i == j) for j in _COSTS] for i in _COSTS]
_MEMORY = 0.998  # bounds the doubt about a cost that no step pays


@dataclass(frozen=True)
class FixedPacer:
    tokens: int

    def budget(self, decodes: DecodeLoad, prompts: list[range]) -> int:
        return self.tokens

    def observe(self, decodes: DecodeLoad, chunks: list[range], seconds: float) -> None:
        pass


class TimedPacer:
    """Fills a step up to `target` seconds, or to a default that follows from what the streams cost."""

    def __init__(self, target: float | None, first_guess: int) -> None:
        self._target, self._first_guess = target, first_guess
        self._floor = max(1, first_guess // 4)
        # Once, for each row and each key of its streams, and for each token and each query-key pair of its prompts.
        self._costs = StepCosts([1e-2, 3e-4, 3e-7, 3e-4, 1e-7])
        self._has_timed_a_prompt = False

    def budget(self, decodes: DecodeLoad, prompts: list[range]) -> int:
        if not self._has_timed_a_prompt:
            return self._first_guess
        per_step, per_row, per_key, per_token, per_pair = self._costs.seconds
        alone = per_step + per_row * decodes.rows + per_key * decodes.context
        left, tokens = (self._target or max(_READABLE, _SLOWDOWN * alone)) - alone, 0
        for prompt in [*prompts, range(2**31)]:  # what they leave would go to a new one
            # n tokens take first * n + per_pair * n² / 2 seconds.
            first = per_token + per_pair * prompt.start
            fitting = int(2 * left / (first + math.sqrt(first**2 + 2 * per_pair * left))) if left > 0 else 0
            tokens += min(fitting, len(prompt))
            if fitting <= len(prompt):
                break
            left -= per_token * len(prompt) + per_pair * _pairs(prompt)
        return max(self._floor, tokens)

    def observe(self, decodes: DecodeLoad, chunks: list[range], seconds: float) -> None:
        tokens, pairs = sum(map(len, chunks)), sum(map(_pairs, chunks))
        self._costs.observe([1, decodes.rows, decodes.context, tokens, pairs], seconds)
        self._has_timed_a_prompt |= tokens >= self._floor


class StepCosts:
    """The seconds that a step pays for each of five things that it has counts of.

    A Kalman filter follows their logarithms. So they stay positive, a first guess may be wrong by orders of magnitude,
    and a cost keeps its size relative to the others through any number of steps that do not pay it.
    """

    def __init__(self, first_guess: list[float]) -> None:
        self.seconds = first_guess
        self._doubt = _FIRST_DOUBT

    def observe(self, counts: list[float], seconds: float) -> None:
        parts = list(map(mul, self.seconds, counts))
        expected = sum(parts)
        shares = [part / expected for part in parts]
        pulls = [sum(map(mul, row, shares)) for row in self._doubt]
        variance = sum(map(mul, pulls, shares)) + _NOISE
        # A step that was interrupted, or collected late, says little; so does the short one that follows it.
        limit = 2 * math.sqrt(variance)
        surprise = max(-limit, min(math.log(max(seconds, 1e-9) / expected), limit))
        gains = [pull / variance for pull in pulls]
        self.seconds = [cost * math.exp(gain * surprise) for cost, gain in zip(self.seconds, gains, strict=True)]
        self._doubt = [
            [_MEMORY * (self._doubt[i][j] - gains[i] * pulls[j]) + _DRIFT[i][j] for j in _COSTS] for i in _COSTS
        ]


def _pairs(chunk: range) -> int:
    return len(chunk) * (chunk.start + chunk.stop) // 2
