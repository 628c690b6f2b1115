"""What proposes drafts, and the proposer that needs no model: it quotes the text so far."""

from abc import ABC, abstractmethod
from array import array
from typing import NamedTuple
from weakref import WeakKeyDictionary

from spillgate.engine.scheduler.sequence import Sequence

_CANDIDATES = 32  # the latest occurrences that are compared
_INDEXED_AT_ONCE = 8192  # tokens; a longer prompt is indexed over several steps, so that no stream stalls
_SURE = 24  # matches of this length and above are one kind


class Offer(NamedTuple):
    """What a proposer could draft for a sequence now."""

    kinds: list[int]  # one for each token; tokens of a kind are accepted about equally often
    known: list[int] | None = None  # the tokens, if finding them cost nothing
    backlog: int = 0  # rows that the drafter must compute first


class Job(NamedTuple):
    sequence: Sequence
    length: int
    offer: Offer
    row: int  # of the target's last step: the one whose sample is the sequence's last token


class Proposer(ABC):
    longest: int

    @abstractmethod
    def prior(self, kind: int) -> float:
        """The chance that a token of this kind is accepted if those before it are, until measured."""

    @abstractmethod
    def offer(self, sequence: Sequence, most: int) -> Offer: ...

    @abstractmethod
    def passes(self, length: int) -> int:
        """How many runs of a model a draft of this length costs."""

    @abstractmethod
    def start(self, jobs: list[Job]) -> int:
        """Begin drafting, with no step in flight, and return how many rows of backlog that takes on."""

    @abstractmethod
    def finish(self) -> list[list[int]]:
        """Each job's tokens. There may be fewer than it asked for."""


class NgramIndex:
    """Chains together the places where each run of `shortest` tokens ends. Each token is indexed once."""

    def __init__(self, tokens: "array[int]", shortest: int, longest: int) -> None:
        self._tokens, self._shortest, self._longest = tokens, shortest, longest
        self._latest: dict[bytes, int] = {}
        self._earlier = array("i", [0]) * shortest  # by end: the same run's previous end, or 0

    def match(self) -> tuple[int, int]:
        """Where the longest earlier occurrence of the suffix ends, the latest of equals, and its length; or zeros."""
        tokens, size = self._tokens, len(self._tokens)
        for end in range(len(self._earlier), min(size + 1, len(self._earlier) + _INDEXED_AT_ONCE)):
            run = tokens[end - self._shortest : end].tobytes()
            self._earlier.append(self._latest.get(run, 0))
            self._latest[run] = end
        best, end = (0, 0), self._earlier[size] if size < len(self._earlier) else 0
        for _ in range(_CANDIDATES):
            if not end or best[1] == self._longest:
                break
            length = self._shortest
            while length < min(end, self._longest) and tokens[end - length - 1] == tokens[size - length - 1]:
                length += 1
            if length > best[1]:
                best = end, length
            end = self._earlier[end]
        return best


class NgramProposer(Proposer):
    """Finds where the sequence's last tokens came before, and proposes what followed them there."""

    def __init__(self, longest: int, match_lengths: tuple[int, int]) -> None:
        self.longest = longest
        self._match_lengths = match_lengths
        self._indexes: WeakKeyDictionary[Sequence, NgramIndex] = WeakKeyDictionary()
        self._drafts: list[list[int]] = []

    def prior(self, kind: int) -> float:
        return kind / (kind + 4)

    def offer(self, sequence: Sequence, most: int) -> Offer:
        tokens = sequence.tokens
        if sequence not in self._indexes:
            self._indexes[sequence] = NgramIndex(tokens, *self._match_lengths)
        end, length = self._indexes[sequence].match()
        if not end:
            return Offer([])
        # A token's kind is the length of the match that it would extend. A match near the end is a loop: go round it.
        period = len(tokens) - end
        return Offer([min(length + at, _SURE) for at in range(most)], [tokens[end + at % period] for at in range(most)])

    def passes(self, length: int) -> int:
        return 0

    def start(self, jobs: list[Job]) -> int:
        self._drafts = [(job.offer.known or [])[: job.length] for job in jobs]
        return 0

    def finish(self) -> list[list[int]]:
        return self._drafts
