"""What the scheduler tells the runner to do in one step, and what it hears back."""

from array import array
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from spillgate.engine.api import SamplingParams, TokenLogprobs
from spillgate.engine.watermark.config import Watermark

if TYPE_CHECKING:
    from spillgate.engine.constraints import GrammarState
    from spillgate.engine.images import PromptImages


class NewSeqData(NamedTuple):
    """All that a slot must hold before its sequence first runs there."""

    tokens: "array[int]"  # the prompt, and after a preemption what was generated too
    prompt_length: int
    sampling: SamplingParams
    seed: int
    stop_tokens: frozenset[int]
    watermark: Watermark | None = None  # the engine's, whether or not the request takes it


@dataclass(slots=True)  # one for each stream at each step; slots are quicker to fill and to read than a named tuple
class ScheduledSeq:
    """Compute one sequence's positions `start` to `start + length - 1`."""

    slot: int
    start: int
    length: int
    pages: "list[array[int]]"  # for each cache group, a table from position 0 to the last; none for states
    samples: int = 0  # how many of the last rows yield a token
    logprobs: int | None = None  # alternatives to report for each of those
    scored: range = range(0)  # positions whose row scores the prompt token after it
    prompt_logprobs: int | None = None
    new: NewSeqData | None = None  # on its first step in this slot
    grammar: "GrammarState | None" = None  # it has seen the sequence's tokens once the steps before this one have ended
    drafts: tuple[int, ...] = ()  # the tokens of the last rows, which the host supplies
    reports_masks: bool = False
    # Recurrent layers start from the state in page `source`, or from zeros, and save it after some of the rows.
    source: int = -1
    targets: tuple[tuple[int, int], ...] = ()  # one of these rows, and a page
    # Positions that are computed only to rebuild a window. It sees nothing before them, and other layers have their KV.
    recomputed: range = range(0)
    # Tail-only prefill: so many leading rows skip the last layers, whose windows see nothing before `seen_from`.
    skipped: int = 0
    seen_from: int = 0
    is_long: bool = False  # as in `SeqPages`
    images: "PromptImages | None" = None
    adapter: "array[int] | None" = None  # its pages; sequences that have the same share the list


ScheduledBatch = list[ScheduledSeq]


@dataclass(slots=True)
class SeqResult:
    """The result of one ScheduledSeq."""

    tokens: list[int]  # the accepted drafts, and the target's own token after them
    logprobs: list[TokenLogprobs]
    prompt_logprobs: list[TokenLogprobs]
    error: str | None = None  # if set, the KV that it wrote is not to be trusted either
    sampling_masks: list[list[int]] | None = None
    pooled: bytes = b""
