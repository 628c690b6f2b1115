"""Holds a back end to the reference on seeded inputs: at start-up, in `spillgate doctor`, and in the tests."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from spillgate.kernels.interface import AttentionPlan, Batch, Kernels, Matrix, Norm, PagedKV, Replay, Rotary, Rows
from spillgate.kernels.reference import ReferenceKernels
from spillgate.kernels.slots import HEADER, HEADER_WORDS, NO_TOKEN, SCORE, SCORE_WORDS

# The largest error allowed, relative to an output's largest value: a few roundings in the coarsest type involved.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}

Runs = tuple[tuple[int, int], ...]  # each sequence's first position and number of rows
Recorder = Callable[[Kernels, Callable[[Kernels], None]], Replay]


class MismatchError(Exception):
    """A kernel disagrees with the reference."""


@dataclass(frozen=True, kw_only=True)
class Shapes:
    dtype: torch.dtype
    inputs: int  # of a matrix; also the width of the residual stream
    outputs: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    page_size: int
    qk_norm: bool = True
    runs: Runs = ((0, 1), (150, 1), (60, 9), (0, 5))
    padding: int = 3


class Rig:
    """Makes a check's inputs. Rigs of the same shapes make the same values, whichever kernels they are for."""

    def __init__(
        self, kernels: Kernels, shapes: Shapes, activations: torch.dtype, device: torch.device, record: Recorder
    ) -> None:
        self.kernels, self.shapes, self.activations, self.device, self.record = (
            kernels,
            shapes,
            activations,
            device,
            record,
        )
        self.count = sum(length for _, length in shapes.runs)
        self.size = self.count + shapes.padding
        self.context = max(start + length for start, length in shapes.runs)
        self.live = self.ints([self.count])
        self._random = np.random.default_rng(0)

    def ints(self, values: object) -> Tensor:
        return torch.from_numpy(np.array(values, np.int32)).to(self.device)

    def floats(self, *shape: int, scale: float = 1, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.from_numpy(self._random.standard_normal(shape, np.float32) * scale)
        return values.to(dtype or self.activations).to(self.device)

    def buffer(self, *shape: int) -> Tensor:
        """A row for each token, then padding rows of NaN that must not spread."""
        values = self.floats(self.size, *shape)
        values[self.count :] = torch.nan
        return values

    def scratch(self, size: int) -> Tensor:
        return torch.full((size,), 0xFF, dtype=torch.uint8, device=self.device)

    def matrix(self, outputs: int, inputs: int) -> Matrix:
        dtype = self.shapes.dtype
        matrix = Matrix(
            torch.empty(self.kernels.packed_shape(outputs, inputs), dtype=dtype, device=self.device), outputs
        )
        self.kernels.pack(matrix, self.floats(outputs, inputs, scale=inputs**-0.5, dtype=dtype))
        return matrix

    def norm(self, size: int) -> Norm:
        return Norm(self.floats(size), 1e-5)

    def batch(self, runs: Runs) -> Batch:
        """Padding rows repeat the first token, as stale inputs might, so that a stray write shows."""
        rows = [(sequence, start + at) for sequence, (start, length) in enumerate(runs) for at in range(length)]
        sequences, positions = zip(*rows, *rows[:1] * (self.size - len(rows)), strict=True)
        slots = [len(self.shapes.runs) - 1 - sequence for sequence in sequences]
        row_starts = list(accumulate((length for _, length in runs), initial=0))
        unused = [0] * (len(self.shapes.runs) + 1 - len(runs))
        tokens = Rows(self.ints([len(rows)]), self.ints(slots), self.ints(positions))
        return Batch(tokens, self.ints(sequences), self.ints(row_starts + unused))

    def cache(self) -> PagedKV:
        """The second of two layers, in pages that are out of order."""
        shapes, page_starts = self.shapes, self.page_starts(self.shapes.runs)
        pages = page_starts[-1] + 2
        pool = self.floats(pages, 2, 2, shapes.kv_heads, shapes.page_size, shapes.head_size, dtype=shapes.dtype)
        return PagedKV(
            pool[:, 1, 0], pool[:, 1, 1], self.ints([*page_starts, 0]), self.ints(self._random.permutation(pages))
        )

    def page_starts(self, runs: Runs) -> list[int]:
        return list(accumulate((-(-sum(run) // self.shapes.page_size) for run in runs), initial=0))

    def prepare_attention(self, kv: PagedKV, runs: Runs, recorded: bool) -> None:
        starts, lengths = np.array(runs, np.int32).T
        row_starts, page_starts = np.cumsum([0, *lengths], dtype=np.int32), np.array(self.page_starts(runs), np.int32)
        plan = AttentionPlan(
            self.size, recorded, self.shapes.heads, self.scale, kv, row_starts, page_starts, starts + lengths
        )
        self.kernels.prepare_attention(plan)

    @property
    def scale(self) -> float:
        return float(self.shapes.head_size**-0.5)

    def slot_table(self, headers: list[dict[str, object]], tokens_below: int) -> Tensor:
        table = self._random.integers(
            tokens_below, size=(len(headers), HEADER_WORDS + self.context + 1), dtype=np.int32
        )
        for slot, settings in enumerate(headers):
            table[slot, :HEADER_WORDS] = slot_header(**{"seed_low": slot, "seed_high": 2**32 - 1 - slot} | settings)
        return self.ints(table)


def slot_header(**settings: object) -> np.typing.NDArray[np.int32]:
    """Neutral settings but for those given. A list fills the start of its field."""
    header = np.zeros(1, HEADER)
    neutral = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "logprobs": -1, "prompt_logprobs": -1}
    for name, value in (neutral | settings).items():
        if isinstance(value, list):
            header[name][0, : len(value)] = value
        else:
            header[name] = value
    return header.view(np.int32)


def _embed(rig: Rig) -> list[Tensor]:
    out, table = rig.buffer(rig.shapes.inputs), rig.matrix(rig.shapes.outputs, rig.shapes.inputs)
    slot_table = rig.slot_table([{}] * len(rig.shapes.runs), rig.shapes.outputs)
    rig.kernels.embed(out, table, slot_table, rig.batch(rig.shapes.runs).rows)
    return [out[: rig.count]]


def _gather(rig: Rig) -> list[Tensor]:
    out, x, wide = rig.buffer(rig.shapes.inputs), rig.buffer(rig.shapes.inputs), rig.buffer(3, rig.shapes.inputs)
    index = rig.ints([(7 * row + 2) % rig.count for row in range(rig.size)])
    rig.kernels.gather(out, x, index, rig.live)
    rig.kernels.gather(wide[:, 1], x, index, rig.live)
    return [out[: rig.count], wide[: rig.count]]


def _put_tokens(rig: Rig) -> list[Tensor]:
    slot_table = rig.slot_table([{}] * len(rig.shapes.runs), 5)
    tokens = rig.ints([NO_TOKEN if row % 3 == 1 else 5 + row for row in range(rig.size)])
    rig.kernels.put_tokens(slot_table, tokens, rig.batch(rig.shapes.runs).rows)
    return [slot_table]


def _spread(rig: Rig) -> list[Tensor]:
    few, many = rig.shapes.outputs, 2 * rig.shapes.outputs + 1
    x, extra, added, placed = (rig.buffer(size) for size in (few, few, few, many))
    rig.kernels.spread(added, x, extra, None, rig.live)
    rig.kernels.spread(placed, x, None, rig.ints([t * 7 % few if t % 3 else -1 for t in range(many)]), rig.live)
    return [added[: rig.count], placed[: rig.count].cpu().nan_to_num(torch.nan, neginf=-9)]


def _restrict(rig: Rig) -> list[Tensor]:
    logits, words = rig.buffer(rig.shapes.outputs), -(-rig.shapes.outputs // 32)
    masks = rig.ints(np.random.default_rng(1).integers(-(2**31), 2**31, (rig.size, words)))
    rig.kernels.restrict(logits, masks, rig.ints([row % 3 for row in range(rig.size)]), rig.live)
    return [logits[: rig.count].cpu().nan_to_num(torch.nan, neginf=-9)]


def _linear(rig: Rig) -> list[Tensor]:
    x, weight = rig.buffer(rig.shapes.inputs), rig.matrix(rig.shapes.outputs, rig.shapes.inputs)
    plain, biased = rig.buffer(weight.outputs), rig.buffer(weight.outputs)
    rig.kernels.linear(plain, x, weight, None, rig.live)
    rig.kernels.linear(biased, x, weight, rig.floats(weight.outputs), rig.live)
    return [plain[: rig.count], biased[: rig.count]]


def _add_norm(rig: Rig) -> list[Tensor]:
    first, second, residual = (rig.buffer(rig.shapes.inputs) for _ in range(3))
    rig.kernels.add_norm(first, residual, None, rig.norm(rig.shapes.inputs), rig.live)
    rig.kernels.add_norm(second, residual, second, rig.norm(rig.shapes.inputs), rig.live)
    return [each[: rig.count] for each in (first, second, residual)]


def _gated_silu(rig: Rig) -> list[Tensor]:
    out = rig.buffer(rig.shapes.outputs)
    rig.kernels.gated_silu(out, rig.buffer(2 * rig.shapes.outputs) * 4, rig.live)
    return [out[: rig.count]]


def _rotation(rig: Rig) -> tuple[Tensor, Norm | None, Norm | None, Rotary]:
    shapes, size = rig.shapes, rig.shapes.head_size
    q_norm, k_norm = (rig.norm(size) if shapes.qk_norm else None for _ in range(2))
    rotary = Rotary((1e4 ** -(torch.arange(0, size, 2) / size)).to(rig.device), 1.1)
    return rig.buffer(shapes.heads + 2 * shapes.kv_heads, size), q_norm, k_norm, rotary


def _rotate_and_store(rig: Rig) -> list[Tensor]:
    rotation, kv = _rotation(rig), rig.cache()
    rig.kernels.rotate_and_store(*rotation, kv, rig.batch(rig.shapes.runs))
    return [rotation[0][: rig.count, : rig.shapes.heads], kv.keys, kv.values]


def _attention(rig: Rig, kv: PagedKV, batch: Batch) -> tuple[Tensor, Callable[[Kernels], None]]:
    shapes = rig.shapes
    queries = rig.buffer(shapes.heads + 2 * shapes.kv_heads, shapes.head_size)[:, : shapes.heads]
    out = rig.buffer(shapes.heads, shapes.head_size)
    scratch = rig.scratch(rig.kernels.attention_scratch(*out.shape))
    return out, lambda kernels: kernels.attend(out, queries, kv, batch, rig.scale, scratch)


def _attend(rig: Rig) -> list[Tensor]:
    kv = rig.cache()
    out, attend = _attention(rig, kv, rig.batch(rig.shapes.runs))
    rig.prepare_attention(kv, rig.shapes.runs, recorded=False)
    attend(rig.kernels)
    # A sequence at a time: a long context's averages are small beside a short one's.
    return [out[a:b] for a, b in pairwise(accumulate((length for _, length in rig.shapes.runs), initial=0))]


def _sampler_inputs(rig: Rig) -> tuple[Tensor, Tensor, Rows, Tensor]:
    """A row for each of several settings, then one row of padding."""
    vocab = rig.shapes.vocab_size
    biases = {"bias_count": 2, "bias_tokens": [3, vocab - 1], "bias_values": [90.0, 60.0]}
    headers: list[dict[str, object]] = [
        {"temperature": 0, "logprobs": 0},
        {"temperature": 1.5, "logprobs": 5},
        {"temperature": 2, "top_k": 7, "logprobs": 20},
        {"temperature": 2, "top_p": 0.3, "prompt_length": rig.context + 1, "prompt_logprobs": 2},
        {"temperature": 2, "min_p": 0.2, "top_k": 50, "top_p": 0.9},
        {**biases, "ban_count": 1, "ban_tokens": [3], "ban_before": rig.context + 1},
        {
            "temperature": 0,
            "repetition_penalty": 1.5,
            "frequency_penalty": -2,
            "presence_penalty": 1,
            "prompt_length": 1,
        },
    ]
    slot_table, count = rig.slot_table(headers, min(vocab, 40)), len(headers)
    rows = Rows(rig.ints([count]), rig.ints([*range(count), 0]), rig.ints([rig.context - 1] * count + [0]))
    scratch = rig.scratch(rig.kernels.sampling_scratch(count + 1, vocab))
    return rig.floats(count + 1, vocab, scale=3), slot_table, rows, scratch


def _sample(rig: Rig) -> list[Tensor]:
    logits, slot_table, rows, scratch = _sampler_inputs(rig)
    tokens = rig.ints([0] * len(logits))
    rig.kernels.sample(tokens, logits, slot_table, rows, scratch)
    return [tokens[:-1], slot_table, logits]


def _score(rig: Rig) -> list[Tensor]:
    logits, slot_table, rows, scratch = _sampler_inputs(rig)
    scores = rig.ints(np.zeros((len(logits), SCORE_WORDS)))
    rig.kernels.score(scores, logits, slot_table, rows, scratch)
    records, outputs = scores.cpu().numpy().view(SCORE)[:, 0], []
    for row, wanted in enumerate([0, 5, 20, 2]):
        record = records[row]
        outputs += [
            [record["logprob"], *record["top_logprobs"][:wanted]],
            [record["rank"], *record["top_ids"][:wanted]],
        ]
    return [torch.from_numpy(np.array(output)) for output in outputs]


def _replay(rig: Rig) -> list[Tensor]:
    """At two sizes, as a back end may record other kernels for a step of more rows than a few decodes have."""
    longer = replace(rig.shapes, runs=(*rig.shapes.runs, (7, 24)))
    return _replay_layer(rig) + _replay_layer(Rig(rig.kernels, longer, rig.activations, rig.device, rig.record))


def _replay_layer(rig: Rig) -> list[Tensor]:
    """Record a layer on one token, then replay it on a whole batch."""
    shapes, first = rig.shapes, ((0, 1),)
    kv, rotation, batch = rig.cache(), _rotation(rig), rig.batch(first)
    attended, attend = _attention(rig, kv, batch)
    weight, out = rig.matrix(shapes.outputs, shapes.heads * shapes.head_size), rig.buffer(shapes.outputs)
    changing = [rotation[0], kv.keys, kv.values, kv.page_starts]
    wanted = [tensor.clone() for tensor in changing]

    def step(kernels: Kernels) -> None:
        kernels.rotate_and_store(*rotation, kv, batch)
        attend(kernels)
        kernels.linear(out, attended.flatten(1), weight, None, batch.rows.live)

    rig.prepare_attention(kv, first, recorded=True)
    replay = rig.record(rig.kernels, step)
    for tensor, value in zip(changing + _tensors(batch), wanted + _tensors(rig.batch(shapes.runs)), strict=True):
        tensor.copy_(value)
    rig.prepare_attention(kv, shapes.runs, recorded=True)
    replay()
    return [out[: rig.count].to(shapes.dtype)]  # it has passed through the cache, so it is no finer than that


def _tensors(batch: Batch) -> list[Tensor]:
    return [batch.rows.live, batch.rows.slots, batch.rows.positions, batch.sequences, batch.row_starts]


CHECKS = {
    case.__name__[1:]: case
    for case in (
        _embed,
        _gather,
        _linear,
        _add_norm,
        _gated_silu,
        _rotate_and_store,
        _attend,
        _put_tokens,
        _spread,
        _restrict,
        _sample,
        _score,
        _replay,
    )
}


def check(name: str, kernels: Kernels, shapes: Shapes, device: torch.device, record: Recorder) -> float:
    """Run one of CHECKS. Returns its largest relative error, or raises MismatchError if that is too large."""
    activations = kernels.activation_dtype(shapes.dtype)
    got, expected = (
        [output.cpu() for output in CHECKS[name](Rig(each, shapes, activations, device, record))]
        for each in (kernels, ReferenceKernels())
    )
    worst = 0.0
    for index, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        error = float((ours.double() - theirs.double()).abs().max() / theirs.double().abs().max().clamp(min=1e-30))
        if not error <= (allowed := TOLERANCES.get(theirs.dtype, 0)):  # a NaN fails too
            raise MismatchError(f"{name}: output {index} is off by {error:.1e} of its range; {allowed:.0e} is allowed")
        worst = max(worst, error)
    return worst
