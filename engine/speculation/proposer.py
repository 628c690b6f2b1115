"""The one interface of everything that drafts."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from spillgate.engine.sequence import Sequence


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
