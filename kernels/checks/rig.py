"""Seeded inputs for the checks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spillgate.kernels.blocks import BlockFormat, Blocks
from spillgate.kernels.interface import Kernels, Replay
from spillgate.kernels.quantized import RUN, QuantFormat, Quantized
from spillgate.kernels.reference.encodings import encode
from spillgate.kernels.shapes import Runs, Shapes
from spillgate.kernels.slots import HEADER, HEADER_WORDS
from spillgate.kernels.types import (
    AttentionPlan,
    Batch,
    Launch,
    Matrix,
    Norm,
    PagedKV,
    Rotary,
    Rows,
)

Recorder = Callable[[Kernels, Callable[[Kernels], None]], Replay]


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
        self.random = np.random.default_rng(0)

    def but(self, **changes: Any) -> "Rig":
        return Rig(self.kernels, replace(self.shapes, **changes), self.activations, self.device, self.record)

    def ints(self, values: object) -> Tensor:
        return torch.from_numpy(np.array(values, np.int32)).to(self.device)

    def floats(self, *shape: int, scale: float = 1, dtype: torch.dtype | None = None) -> Tensor:
        # Drawing is slow, so a large tensor repeats. The period is prime, so no two rows or pages are alike.
        drawn = self.random.standard_normal(min(math.prod(shape), 65521), np.float32) * scale
        values = torch.from_numpy(np.resize(drawn, shape))
        return values.to(dtype or self.activations).to(self.device)

    def buffer(self, *shape: int) -> Tensor:
        """A row for each token, then padding rows of NaN that must not spread."""
        values = self.floats(self.size, *shape)
        values[self.count :] = torch.nan
        return values

    def exact(self, *shape: int) -> Tensor:
        """A buffer that loses nothing when it is rounded to bfloat16 for a product, so that a check can stay strict."""
        values = self.buffer(*shape)
        return values.bfloat16().to(values.dtype) if self.shapes.dtype == torch.bfloat16 else values

    def scratch(self, size: int) -> Tensor:
        return torch.full((size,), 0xFF, dtype=torch.uint8, device=self.device)

    def matrix(
        self, outputs: int, inputs: int, stacked: int = 0, form: QuantFormat | BlockFormat | None = None
    ) -> Matrix:
        dtype, take = self.shapes.dtype, partial(torch.empty, device=self.device)
        stack = self.kernels.take_stack(take, stacked or 1, outputs, inputs, form or dtype)
        for matrix in (stack[index] for index in range(stacked or 1)):
            if isinstance(form, BlockFormat):
                generator = torch.Generator().manual_seed(int(self.random.integers(2**31)))
                self.kernels.pack_blocks(matrix, Blocks.random(form, (outputs, inputs), 3 * inputs**-0.5, generator))
            elif form:
                self.kernels.pack_quantized(matrix, self._quantized(outputs, inputs, form))
            else:
                self.kernels.pack(matrix, self.floats(outputs, inputs, scale=inputs**-0.5, dtype=dtype))
        return stack if stacked else stack[0]

    def _quantized(self, outputs: int, inputs: int, form: QuantFormat) -> Quantized:
        groups = outputs, inputs // form.group
        codes, zeros = (
            self.random.integers(2**form.bits, size=size, dtype=np.uint8) for size in ((outputs, inputs), groups)
        )
        scales = self.floats(*groups, scale=inputs**-0.5 / 2**form.bits, dtype=torch.float32)
        weight = Quantized(form.bits, torch.from_numpy(codes), scales, torch.from_numpy(zeros)).to(self.device)
        if not form.reordered:
            return weight
        # Each run gets one input from the start of a run, where `lossless_rows` puts the largest.
        order = self.random.permuted(np.arange(inputs).reshape(-1, RUN), axis=0)
        return replace(weight, order=self.ints(self.random.permuted(order, axis=1).ravel()))

    def scratch_for(self, x: Tensor, weight: Matrix) -> Tensor:
        return self.scratch(self.kernels.product_scratch(len(x), x.shape[1], weight, x.dtype))

    def lossless_rows(self, inputs: int, reordered: bool = False) -> Tensor:
        """Whole runs that lose nothing when each is rounded, so that a check can be as strict as ever."""
        steps = self.random.integers(-127, 128, size=(self.size, -(-inputs // RUN), RUN))
        runs = self.size, 1 if reordered else steps.shape[1], 1
        np.put_along_axis(steps, self.random.integers(1 if reordered else RUN, size=runs), -127, axis=2)
        rows = steps * 2.0 ** self.random.integers(-8, -4, size=runs)
        rows[self.count :] = np.nan
        return torch.from_numpy(rows).flatten(1).to(self.activations).to(self.device)

    def operands(self, stacked: int = 0) -> Iterator[tuple[Tensor, Matrix]]:
        """Rows and a matrix to multiply them by, for each of the weights' forms."""
        for bits in self.shapes.weight_bits:
            if bits == 16:
                yield self.exact(self.shapes.inputs), self.matrix(self.shapes.outputs, self.shapes.inputs, stacked)
                continue
            x = self.lossless_rows(self.shapes.inputs)
            form = QuantFormat(4, RUN, torch.bfloat16) if bits == 4 else QuantFormat(8, math.gcd(x.shape[1], 128))
            yield x, self.matrix(self.shapes.outputs, x.shape[1], stacked, form)

    def norm(self, size: int) -> Norm:
        return Norm(self.floats(size), 1e-5)

    def rotary(self, interleaved: bool = False, size: int = 0) -> Rotary:
        size = size or self.shapes.head_size
        return Rotary((1e4 ** -(torch.arange(0, size, 2) / size)).to(self.device), 1.1, interleaved)

    def queries(self) -> Tensor:
        """With gaps, as they stand beside their keys and values."""
        shapes = self.shapes
        return self.buffer(shapes.heads + 2 * shapes.kv_heads, shapes.head_size)[:, : shapes.heads]

    def by_sequence(self, out: Tensor) -> list[Tensor]:
        """A long context's averages are small beside a short one's, so each is judged alone."""
        return [out[a:b] for a, b in pairwise(accumulate((length for _, length in self.shapes.runs), initial=0))]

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
        rows, size, format = (2, shapes.kv_heads, shapes.page_size), shapes.head_size, shapes.kv_format
        pool = self.floats(pages, 2, *rows, size, dtype=shapes.dtype)
        tables = self.ints([*page_starts, 0]), self.ints(self.random.permutation(pages))
        if not format.quantized:
            return PagedKV(pool[:, 1, 0], pool[:, 1, 1], *tables)
        memory = self.scratch(pages * format.page_bytes(rows, size))
        keys, values, key_scales, value_scales = (plane[:, 1] for plane in format.planes(memory, rows, size))
        keys[:], key_scales[:] = encode(format.keys, pool[:, 1, 0])
        values[:], value_scales[:] = encode(format.values, pool[:, 1, 1])
        centers = self.floats(shapes.kv_heads, size, dtype=torch.float32)
        return PagedKV(keys, values, *tables, format, key_scales, value_scales, centers)

    def page_starts(self, runs: Runs) -> list[int]:
        return list(accumulate((-(-sum(run) // self.shapes.page_size) for run in runs), initial=0))

    def prepare_attention(self, kv: PagedKV, runs: Runs, launch: Launch, **changes: Any) -> None:
        (row_starts, lengths), page_starts = tables_of(runs), np.array(self.page_starts(runs), np.int32)
        plan = AttentionPlan(
            self.size, launch, self.shapes.heads, self.scale, 0.0, kv, row_starts, page_starts, lengths
        )
        self.kernels.prepare_attention(replace(plan, **changes))

    @property
    def scale(self) -> float:
        return float(self.shapes.head_size**-0.5)

    def slot_table(self, headers: list[dict[str, object]], tokens_below: int) -> Tensor:
        table = self.random.integers(tokens_below, size=(len(headers), HEADER_WORDS + self.context + 1), dtype=np.int32)
        for slot, settings in enumerate(headers):
            table[slot, :HEADER_WORDS] = slot_header(**{"seed_low": slot, "seed_high": 2**32 - 1 - slot} | settings)
        return self.ints(table)


def tables_of(runs: Runs) -> tuple[np.typing.NDArray[np.int32], np.typing.NDArray[np.int32]]:
    """Where each run's rows begin, and each context's length."""
    starts, rows = np.array(runs, np.int32).T
    return np.cumsum([0, *rows], dtype=np.int32), starts + rows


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
