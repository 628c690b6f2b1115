"""A plan as the kernels read it: one int32 buffer, so that a step needs one upload, always to the same addresses."""

from array import array
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spillgate.engine.api import SamplingParams
from spillgate.engine.arena import Arena
from spillgate.engine.plan import Arrival, Plan, Work
from spillgate.kernels.interface import Batch, Rows
from spillgate.kernels.slots import HEADER, HEADER_WORDS, NO_TOKEN


@dataclass(frozen=True)
class Capacity:
    tokens: int
    sequences: int
    samples: int  # rows that yield a token; with drafts, a sequence has several
    context: int
    page_size: int
    groups: int
    hot_rows: int = 0  # of each sequence's hot buffer
    replays: bool = False  # whether windows are rebuilt after a hit


class Sample(NamedTuple):
    row: int
    slot: int
    position: int  # of the token that the sampled one follows


@dataclass(frozen=True)
class HostBatch:
    """What the host keeps of an encoded plan. The arrays are its own, not views of the staging buffer."""

    words: int  # how much of the buffer must be uploaded
    samples: int
    row_starts: NDArray[np.int32]
    lengths: NDArray[np.int32]
    page_starts: list[NDArray[np.int32]]  # for each cache group

    @property
    def tokens(self) -> int:
        return int(self.row_starts[-1])


class InputLayout:
    def __init__(self, capacity: Capacity) -> None:
        tokens, sequences, groups, page_size = capacity.tokens, capacity.sequences, capacity.groups, capacity.page_size
        sizes = {
            "live_tokens": 1,
            "live_samples": 1,
            **dict.fromkeys(["slots", "positions", "sequences", "drafts", "past_first", "targets"], tokens),
            **dict.fromkeys(["sources", "replay_starts", "replay_stops"], sequences),
            **dict.fromkeys(["sample_rows", "sample_slots", "sample_positions", "sample_masked"], capacity.samples),
            "row_starts": sequences + 1,
            **{f"page_starts_{group}": sequences + 1 for group in range(groups)},
            # Last, as it is by far the largest and only its used part is uploaded.
            "pages": sequences * (groups * -(-capacity.context // page_size) - capacity.hot_rows // -page_size),
        }
        self.capacity = capacity
        starts = accumulate((-(-size // 4) * 4 for size in sizes.values()), initial=0)  # 16-byte aligned
        self.fields = {name: slice(at, at + size) for (name, size), at in zip(sizes.items(), starts, strict=False)}
        self.words = self.fields["pages"].stop

    def words_for(self, plan: Plan) -> int:
        return int(self.fields["pages"].start) + sum(len(pages) for work in plan for pages in work.pages)

    def used(self, batch: HostBatch) -> list[slice]:
        """The parts of a buffer that hold all of an encoded plan."""
        *parts, pages = self.fields.values()
        most = max(batch.tokens, batch.samples) + 1
        return [
            *(slice(part.start, min(part.stop, part.start + most)) for part in parts),
            slice(pages.start, batch.words),
        ]

    def encode(self, plan: Plan, buffer: NDArray[np.int32], samples: list[Sample] | None = None) -> HostBatch:
        """Write `plan` into a host buffer. Without `samples`, each work's last rows are sampled."""

        def put(name: str, values: Any) -> None:
            buffer[self.fields[name]][: len(values)] = values

        runs = [(work.slot, work.start, work.length) for work in plan]
        slots, starts, lengths = np.array(runs, np.int32).reshape(-1, 3).T
        row_starts = np.concatenate([[0], lengths]).cumsum(dtype=np.int32)
        sequences = np.repeat(np.arange(len(plan)), lengths)
        order = np.arange(len(sequences))
        positions = order + (starts - row_starts[:-1])[sequences]
        ends = list(zip(plan, row_starts[1:].tolist(), strict=True))
        drafts, targets = np.full(len(order), NO_TOKEN), np.full(len(order), -1)
        for work, end in ends:
            if work.drafts:
                drafts[end - len(work.drafts) : end] = work.drafts
            for row, page in work.targets:
                targets[end - work.length + row] = page
        put("live_tokens", [len(order)])
        put("slots", slots[sequences])
        put("positions", positions)
        put("sequences", sequences)
        put("drafts", drafts)
        put("past_first", (order + 1) * (positions > 0))
        put("row_starts", row_starts)
        put("sources", [work.source for work in plan])
        put("targets", targets)
        if self.capacity.replays:
            put("replay_starts", [work.replayed.start for work in plan])
            put("replay_stops", [work.replayed.stop for work in plan])

        if samples is None:
            rows = [row for work, end in ends for row in range(end - work.samples, end)]
            sampled = np.array([rows, slots[sequences[rows]], positions[rows]])
            put("sample_masked", [work.guide is not None for work in plan for _ in range(work.samples)])
        else:
            sampled = np.array(samples).reshape(-1, 3).T
        put("live_samples", [sampled.shape[1]])
        for name, values in zip(("sample_rows", "sample_slots", "sample_positions"), sampled, strict=True):
            put(name, values)

        groups = range(self.capacity.groups)
        tables = [work.pages[group] for group in groups for work in plan]
        table_starts = np.cumsum([0, *map(len, tables)], dtype=np.int32)
        page_starts = [table_starts[group * len(plan) :][: len(plan) + 1] for group in groups]
        for group in groups:
            put(f"page_starts_{group}", page_starts[group])
        put("pages", np.frombuffer(b"".join(tables), np.int32))
        words = self.fields["pages"].start + int(table_starts[-1])
        return HostBatch(words, sampled.shape[1], row_starts, starts + lengths, page_starts)


class Inputs:
    """Views of the device's copy of the buffer."""

    def __init__(self, layout: InputLayout, static: Arena) -> None:
        self.buffer = static.take(layout.words, dtype=torch.int32)
        self._fields = {name: self.buffer[part] for name, part in layout.fields.items()}
        self.pages = self._fields["pages"]
        self.order = static.take(layout.capacity.tokens, dtype=torch.int32)
        self.order.copy_(torch.arange(len(self.order), device=self.order.device))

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


def encode_slot(arrival: Arrival) -> NDArray[np.int32]:
    """The start of a sequence's row in the slot table."""
    sampling = arrival.sampling
    row = np.zeros(HEADER_WORDS + len(arrival.tokens), np.int32)
    row[HEADER_WORDS:] = arrival.tokens
    header = row[:HEADER_WORDS].view(HEADER)[0]
    for name in "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty":
        header[name] = getattr(sampling, name)
    for name in "logprobs", "prompt_logprobs":
        header[name] = -1 if getattr(sampling, name) is None else getattr(sampling, name)
    header["temperature"] = 0 if sampling.is_greedy else sampling.temperature
    header["top_k"] = sampling.top_k if 0 < sampling.top_k < 2**31 else 0
    header["seed_high"], header["seed_low"] = divmod(arrival.seed % 2**64, 2**32)
    header["prompt_length"] = arrival.prompt_length
    header["bias_count"] = biases = len(sampling.logit_bias)
    header["bias_tokens"][:biases] = list(sampling.logit_bias)
    header["bias_values"][:biases] = list(sampling.logit_bias.values())
    header["ban_before"] = arrival.prompt_length + sampling.min_tokens
    header["ban_count"] = bans = len(arrival.stop_tokens)
    header["ban_tokens"][:bans] = list(arrival.stop_tokens)
    header["reports_kept"] = sampling.return_sampling_mask
    if (mark := arrival.watermark) and mark.status(sampling) == "watermarked":
        keys, header["mark_share"] = mark.for_choice(arrival.seed)
        header["mark_width"], header["mark_keys"] = mark.context_width, np.array(keys, "<u8").view("<u4")
        header["mark_search_from"] = 0 if mark.deduplicate_contexts == "all" else arrival.prompt_length
        header["mark_history"] = 0 if mark.deduplicate_contexts == "none" else mark.deduplicate_contexts_max_history
    return row


def filler_plan(capacity: Capacity, tokens: int) -> Plan:
    """For start-up: a step of `tokens` rows over as many sequences as can run, with every feature on, all in page 0."""
    count = min(tokens, capacity.sequences)
    sampling = SamplingParams(top_k=2, top_p=0.9, repetition_penalty=1.1, logprobs=1, prompt_logprobs=1)
    plan = []
    for slot in range(count):
        length = (tokens + slot) // count
        samples = min(length, (capacity.samples + slot) // count)
        pages = [array("i", [0]) * -(-length // capacity.page_size)] * capacity.groups
        arrival = Arrival(array("i", [0]) * length, length, sampling, 0, frozenset())
        plan.append(Work(slot, 0, length, pages, samples, 1, range(0 if slot else length - 1), 1, arrival))
    return plan


def size_classes(most: int) -> list[int]:
    return sorted({most, *(1 << power for power in range(most.bit_length()))})
