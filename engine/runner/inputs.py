"""A batch as the kernels read it: one int32 buffer, so that a step needs one upload, always to the same addresses."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spillgate.engine.api import SamplingParams
from spillgate.engine.batch import NewSeqData, ScheduledBatch, ScheduledSeq
from spillgate.engine.devices.arena import Arena
from spillgate.engine.runner import tails
from spillgate.kernels.slots import HEADER, HEADER_WORDS, NO_TOKEN
from spillgate.kernels.types import Batch, Rows

MAX_ADAPTER_PAGES = 2**18  # in a step. No pool has more, unless a flag asks


@dataclass(frozen=True)
class Capacity:
    tokens: int
    sequences: int
    samples: int  # rows that yield a token; with drafts, a sequence has several
    context: int
    page_size: int
    groups: int
    hot_rows: int = 0  # of each sequence's hot buffer,
    hot_pages: int = 0  # and the pages that they take
    recomputes: bool = False  # whether windows are rebuilt after a hit
    skips: bool = False  # whether prompts skip the last layers, but for their tails
    has_axes: bool = False  # whether RoPE turns by three positions, which images set apart
    adapter_rank: int = 0  # the highest, if sequences may have adapters


class Sample(NamedTuple):
    row: int
    slot: int
    position: int  # of the token that the sampled one follows


@dataclass(frozen=True)
class HostBatch:
    """What the host keeps of an encoded batch. The arrays are its own, not views of the staging buffer."""

    words: int  # how much of the buffer must be uploaded
    tokens: int
    samples: int
    row_starts: NDArray[np.int32]
    lengths: NDArray[np.int32]
    page_starts: list[NDArray[np.int32]]  # for each cache group
    first_row: int = 0  # of a pipeline's microbatch, in its step
    skipped: int = 0  # rows that do not go through the last layers


class StepRows(NamedTuple):
    """A batch, as a feature sees it when it fills its columns."""

    scheduled: ScheduledBatch
    ends: list[int]  # the row after each sequence's last
    tokens: int


@dataclass(frozen=True)
class Column:
    """One int32 for each token, sequence or sample of a step. A feature declares its own, and fills it."""

    name: str
    per: Literal["tokens", "sequences", "samples"]
    fill: Callable[[StepRows], Iterable[int]]


def _drafts(rows: StepRows) -> Iterable[int]:
    drafts = array("i", [NO_TOKEN]) * rows.tokens
    for seq, end in zip(rows.scheduled, rows.ends, strict=True):
        if seq.drafts:
            drafts[end - len(seq.drafts) : end] = array("i", seq.drafts)
    return drafts


def _state_targets(rows: StepRows) -> Iterable[int]:
    targets = array("i", [-1]) * rows.tokens
    for seq, end in zip(rows.scheduled, rows.ends, strict=True):
        for row, page in seq.targets:
            targets[end - seq.length + row] = page
    return targets


def _shifts(axis: int, rows: StepRows) -> Iterable[int]:
    shifts = array("i", [0]) * rows.tokens
    for seq, end in zip(rows.scheduled, rows.ends, strict=True):
        if seq.images:
            shifts[end - seq.length : end] = seq.images.shifts(axis, seq.start, seq.start + seq.length)
    return shifts


AXIS_COLUMNS = [Column(f"shifts_{axis}", "tokens", partial(_shifts, axis)) for axis in range(3)]
COLUMNS = [
    Column("drafts", "tokens", _drafts),
    Column("sources", "sequences", lambda rows: [seq.source for seq in rows.scheduled]),
    Column("is_long", "sequences", lambda rows: [seq.is_long for seq in rows.scheduled]),
    Column("targets", "tokens", _state_targets),
    Column(
        "sample_masked", "samples", lambda rows: [bool(s.grammar) for s in rows.scheduled for _ in range(s.samples)]
    ),
]
RECOMPUTE_COLUMNS = [
    Column("recompute_starts", "sequences", lambda rows: [seq.recomputed.start for seq in rows.scheduled]),
    Column("recompute_stops", "sequences", lambda rows: [seq.recomputed.stop for seq in rows.scheduled]),
]


class InputLayout:
    def __init__(self, capacity: Capacity) -> None:
        tokens, sequences, groups, page_size = capacity.tokens, capacity.sequences, capacity.groups, capacity.page_size
        self.columns = COLUMNS + RECOMPUTE_COLUMNS * capacity.recomputes + AXIS_COLUMNS * capacity.has_axes
        sizes = {
            "live_tokens": 1,
            "live_samples": 1,
            **dict.fromkeys(["slots", "positions", "sequences", "past_first"], tokens),
            **dict.fromkeys(["sample_rows", "sample_slots", "sample_positions"], capacity.samples),
            **{column.name: getattr(capacity, column.per) for column in self.columns},
            "row_starts": sequences + 1,
            **({"adapters": tokens, "sample_adapters": capacity.samples} if capacity.adapter_rank else {}),
            **(tails.sizes(tokens, sequences) if capacity.skips else {}),
            **{f"page_starts_{group}": sequences + 1 for group in range(groups)},
            # Last, as it is by far the largest and only its used part is uploaded.
            "pages": sequences * (groups * -(-capacity.context // page_size) + capacity.hot_pages),
        }
        sizes["pages"] += MAX_ADAPTER_PAGES * bool(capacity.adapter_rank)
        self.capacity = capacity
        starts = accumulate((-(-size // 4) * 4 for size in sizes.values()), initial=0)  # 16-byte aligned
        self.fields = {name: slice(at, at + size) for (name, size), at in zip(sizes.items(), starts, strict=False)}
        self.words = self.fields["pages"].stop

    def words_for(self, scheduled: ScheduledBatch) -> int:
        return int(self.fields["pages"].start) + sum(len(pages) for seq in scheduled for pages in seq.pages)

    def used(self, batch: HostBatch) -> list[slice]:
        """The parts of a buffer that hold all of an encoded batch."""
        *parts, pages = self.fields.values()
        most = max(batch.tokens, batch.samples) + 1
        return [
            *(slice(part.start, min(part.stop, part.start + most)) for part in parts),
            slice(pages.start, batch.words),
        ]

    def encode(
        self, scheduled: ScheduledBatch, buffer: NDArray[np.int32], samples: list[Sample] | None = None
    ) -> HostBatch:
        """Write `scheduled` into a host buffer. Without `samples`, each sequence's last rows are sampled.

        The device may be waiting for this, and a step leaves the caches so cold that numpy would take far longer.
        """
        slots, positions, sequences = array("i"), array("i"), array("i")
        row_starts, lengths, sample_rows, row = [0], array("i"), list[int](), 0
        for index, seq in enumerate(scheduled):
            if seq.length == 1:  # as nearly all are
                slots.append(seq.slot)
                positions.append(seq.start)
                sequences.append(index)
            else:
                slots += array("i", [seq.slot]) * seq.length
                positions += _run(seq.start, seq.start + seq.length)
                sequences += array("i", [index]) * seq.length
            row += seq.length
            row_starts.append(row)
            lengths.append(seq.start + seq.length)
            sample_rows += range(row - seq.samples, row)
        past_first = _run(1, row + 1)
        for seq, first in zip(scheduled, row_starts, strict=False):
            if not seq.start:
                past_first[first] = 0
        if samples is None:
            sample_slots, sample_positions = [slots[at] for at in sample_rows], [positions[at] for at in sample_rows]
        else:
            sample_rows, sample_slots, sample_positions = ([each[at] for each in samples] for at in range(3))

        values: dict[str, Iterable[int]] = {
            "live_tokens": [row],
            "live_samples": [len(sample_rows)],
            "slots": slots,
            "positions": positions,
            "sequences": sequences,
            "past_first": past_first,
            "sample_rows": sample_rows,
            "sample_slots": sample_slots,
            "sample_positions": sample_positions,
            "row_starts": row_starts,
        }
        step = StepRows(scheduled, row_starts[1:], row)
        for column in self.columns:
            values[column.name] = column.fill(step)
        pages, page_starts = array("i"), []
        for group in range(self.capacity.groups):
            starts = values[f"page_starts_{group}"] = array("i", [len(pages)])
            for seq in scheduled:
                pages += seq.pages[group]
                starts.append(len(pages))
            page_starts.append(np.asarray(starts))
        if self.capacity.adapter_rank:
            values["adapters"] = lists = _list_adapters(scheduled, pages)
            values["sample_adapters"] = [lists[at] for at in sample_rows]
        if self.capacity.skips:
            values |= tails.encode(scheduled, row_starts, values)
        values["pages"] = pages

        words = buffer.data
        for name, each in values.items():
            each = array("i", each)
            words[self.fields[name]][: len(each)] = each
        used = self.fields["pages"].start + len(pages)
        tables = np.array(row_starts, np.int32), np.asarray(lengths), page_starts
        skipped = sum(seq.skipped for seq in scheduled) if self.capacity.skips else 0
        return HostBatch(used, row, len(sample_rows), *tables, skipped=skipped)


def _list_adapters(scheduled: ScheduledBatch, pages: "array[int]") -> "array[int]":
    """Add each adapter's pages to `pages`. Returns where those of each row begin, or -1."""
    lists, starts = array("i"), {id(None): -1}
    for seq in scheduled:
        if seq.adapter and id(seq.adapter) not in starts:
            starts[id(seq.adapter)] = len(pages)
            pages += seq.adapter
        lists += array("i", [starts[id(seq.adapter)]]) * seq.length
    return lists


def _run(start: int, stop: int) -> "array[int]":
    """A range, copied rather than counted."""
    return _numbers(stop.bit_length())[start:stop]


@cache
def _numbers(bits: int) -> "array[int]":
    return array("i", np.arange(1 << bits, dtype=np.int32).tobytes())


class Inputs:
    """Views of the device's copy of the buffer."""

    def __init__(self, layout: InputLayout, static: Arena) -> None:
        self.buffer = static.take(layout.words, dtype=torch.int32)
        self._fields = {name: self.buffer[part] for name, part in layout.fields.items()}
        self.pages = self._fields["pages"]
        self.skips, self.shifts = layout.capacity.skips, None
        if layout.capacity.has_axes:  # its three columns lie side by side
            first, second = (layout.fields[column.name].start for column in AXIS_COLUMNS[:2])
            self.shifts = self.buffer[first:][: 3 * (second - first)].view(3, -1)
        self.order = static.take(layout.capacity.tokens, dtype=torch.int32)
        if not self.order.is_meta:  # there it may be larger than any memory, and arange would import sympy
            self.order.copy_(torch.arange(len(self.order)))

    def __getitem__(self, name: str) -> Tensor:
        return self._fields[name]

    def batch(self, rows: int) -> Batch:
        fields = self._fields
        tokens = Rows(fields["live_tokens"], fields["slots"], fields["positions"])
        return Batch(tokens[:rows], fields["sequences"][:rows], fields["row_starts"])

    def samples(self, rows: int) -> tuple[Tensor, Rows]:
        """Which of the batch's rows yield a token, and what those stand for."""
        fields = self._fields
        samples = Rows(fields["live_samples"], fields["sample_slots"], fields["sample_positions"])
        return fields["sample_rows"][:rows], samples[:rows]

    def page_starts(self, group: int) -> Tensor:
        return self._fields[f"page_starts_{group}"]


def encode_slot(new: NewSeqData) -> NDArray[np.int32]:
    """The start of a sequence's row in the slot table."""
    sampling = new.sampling
    row = np.zeros(HEADER_WORDS + len(new.tokens), np.int32)
    row[HEADER_WORDS:] = new.tokens
    header = row[:HEADER_WORDS].view(HEADER)[0]
    for name in "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty":
        header[name] = getattr(sampling, name)
    for name in "logprobs", "prompt_logprobs":
        header[name] = -1 if getattr(sampling, name) is None else getattr(sampling, name)
    header["temperature"] = 0 if sampling.is_greedy else sampling.temperature
    header["top_k"] = sampling.top_k if 0 < sampling.top_k < 2**31 else 0
    header["seed_high"], header["seed_low"] = divmod(new.seed % 2**64, 2**32)
    header["prompt_length"] = new.prompt_length
    header["bias_count"] = biases = len(sampling.logit_bias)
    header["bias_tokens"][:biases] = list(sampling.logit_bias)
    header["bias_values"][:biases] = list(sampling.logit_bias.values())
    header["ban_before"] = new.prompt_length + sampling.min_tokens
    header["ban_count"] = bans = len(new.stop_tokens)
    header["ban_tokens"][:bans] = list(new.stop_tokens)
    header["reports_kept"] = sampling.return_sampling_mask
    if (mark := new.watermark) and mark.status(sampling) == "watermarked":
        keys, header["mark_share"] = mark.for_choice(new.seed)
        header["mark_width"], header["mark_keys"] = mark.context_width, np.array(keys, "<u8").view("<u4")
        header["mark_search_from"] = 0 if mark.deduplicate_contexts == "all" else new.prompt_length
        header["mark_history"] = 0 if mark.deduplicate_contexts == "none" else mark.deduplicate_contexts_max_history
    return row


def dummy_batch(capacity: Capacity, tokens: int) -> ScheduledBatch:
    """For start-up: a step of `tokens` rows over as many sequences as can run, with every feature on, all in page 0."""
    count = min(tokens, capacity.sequences)
    sampling = SamplingParams(top_k=2, top_p=0.9, repetition_penalty=1.1, logprobs=1, prompt_logprobs=1)
    scheduled = []
    for slot in range(count):
        length = (tokens + slot) // count
        samples = min(length, (capacity.samples + slot) // count)
        pages = [array("i", [0]) * -(-length // capacity.page_size)] * capacity.groups
        new = NewSeqData(array("i", [0]) * length, length, sampling, 0, frozenset())
        scored = range(0 if slot else length - 1)
        scheduled.append(
            ScheduledSeq(slot, 0, length, pages, samples, logprobs=1, scored=scored, prompt_logprobs=1, new=new)
        )
    return scheduled


def size_classes(most: int) -> list[int]:
    return sorted({most, *(1 << power for power in range(most.bit_length()))})
