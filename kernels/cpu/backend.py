"""The C++ kernels, for the best instruction set that this CPU has."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from spillgate.kernels.checks import Shapes
from spillgate.kernels.interface import (
    Activation,
    Batch,
    HotBuffers,
    Kernels,
    Matrix,
    Norm,
    PagedIndex,
    PagedKV,
    PagedState,
    Recurrence,
    Replay,
    Rotary,
    Router,
    Routes,
    Rows,
    Selection,
    Signals,
    Softmax,
    UnavailableError,
)
from spillgate.kernels.quantized import Form, Quantized
from spillgate.kernels.slots import HEADER, SCORE
from spillgate.kernels.tracing import Call, trace


def instruction_sets() -> list[str]:
    """Those that this CPU can run, best first."""
    try:
        return list(_native("portable").runnable())
    except ImportError as error:
        raise UnavailableError(f"the C++ kernels are not built ({error}); install the package with pip") from error


def _native(instruction_set: str) -> ModuleType:
    # torch is already loaded, so the module binds to torch's OpenMP runtime rather than starting a second one.
    module = importlib.import_module(f"spillgate.kernels.cpu._{instruction_set}")
    if (HEADER.itemsize, SCORE.itemsize) != module.RECORD_SIZES:
        raise ImportError("the compiled kernels do not match this source")
    return module


class CpuKernels(Kernels):
    def __init__(self, instruction_set: str | None = None) -> None:
        super().__init__()
        instruction_set = instruction_set or instruction_sets()[0]
        self._native = _native(instruction_set)
        self._threads = torch.get_num_threads()
        self.name = f"cpu-{instruction_set}"

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def packed_shape(self, outputs: int, inputs: int) -> tuple[int, ...]:
        return -(-outputs // self._native.PANEL), inputs, self._native.PANEL

    def pack(self, matrix: Matrix, weight: Tensor) -> None:
        self._run("pack", matrix, weight.to(matrix.data.dtype).contiguous())

    def quantize(self, weight: Tensor, form: Form) -> Quantized:
        scales = torch.empty(len(weight), weight.shape[1] // form.group)
        codes, zeros = (torch.empty(like.shape, dtype=torch.uint8) for like in (weight, scales))
        quantized = Quantized(form.bits, codes, scales, zeros)
        self._run("quantize", quantized, weight.contiguous())
        return quantized

    def record(self, step: Callable[[Kernels], None]) -> Replay:
        parts: list[Replay] = []
        for in_python, run in groupby(trace(self, step), lambda call: call.kernel == "call"):
            calls = list(run)
            parts += (
                [partial(each.args[0], *each.args[1:]) for each in calls]
                if in_python
                else [_Program(self._native, calls, self._threads)]
            )

        def replay() -> None:
            for part in parts:
                part()

        return replay

    def embed(self, out: Tensor, table: Matrix, slot_table: Tensor, rows: Rows) -> None:
        self._run("embed", out, table, slot_table, rows)

    def gather(self, out: Tensor, x: Tensor, index: Tensor, live: Tensor) -> None:
        self._run("gather", out, x, index, live)

    def linear(
        self, out: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None, live: Tensor, scratch: Tensor | None = None
    ) -> None:
        self._run("linear", out, x, weight, bias, live)

    def grouped_linear(
        self,
        out: Tensor,
        x: Tensor,
        weights: Matrix,
        starts: Tensor,
        bias: Tensor | None = None,
        scratch: Tensor | None = None,
    ) -> None:
        self._run("grouped_linear", out, x, weights, starts, bias)

    def pick_experts(self, routes: Routes, logits: Tensor, router: Router, live: Tensor) -> None:
        self._run("pick_experts", routes, logits, router, live)

    def group_by_expert(self, routes: Routes, live: Tensor) -> None:
        self._run("group_by_expert", routes, live)

    def combine_experts(self, out: Tensor, x: Tensor, shared: Tensor | None, routes: Routes, live: Tensor) -> None:
        self._run("combine_experts", out, x, shared, routes, live)

    def add_norm(self, out: Tensor, residual: Tensor, update: Tensor | None, norm: Norm, live: Tensor) -> None:
        self._run("add_norm", out, residual, update, norm, live)

    def gated_silu(self, out: Tensor, gate_up: Tensor, live: Tensor, activation: Activation | None = None) -> None:
        self._run("gated_silu", out, gate_up, live, activation)

    def gate(self, x: Tensor, gates: Tensor, live: Tensor) -> None:
        self._run("gate", x, gates, live)

    def convolve(
        self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, paged: PagedState, batch: Batch
    ) -> None:
        self._run("convolve", out, x, weight, bias, paged, batch)

    def recur(
        self, out: Tensor, signals: Signals, recurrence: Recurrence, paged: PagedState, batch: Batch, scratch: Tensor
    ) -> None:
        self._run("recur", out, signals, recurrence, paged, batch, scratch)

    def gated_norm(self, x: Tensor, gates: Tensor, norm: Norm, gate_first: bool, live: Tensor) -> None:
        self._run("gated_norm", x, gates, norm, gate_first, live)

    def rotate_and_store(
        self, qkv: Tensor, q_norm: Norm | None, k_norm: Norm | None, rotary: Rotary | None, kv: PagedKV, batch: Batch
    ) -> None:
        self._run("rotate_and_store", qkv, q_norm, k_norm, rotary, kv, batch)

    def attend(
        self,
        out: Tensor,
        queries: Tensor,
        kv: PagedKV,
        batch: Batch,
        scale: float,
        scratch: Tensor,
        softmax: Softmax | None = None,
    ) -> None:
        self._run("attend", out, queries, kv, batch, scale, scratch, softmax)

    def linear_heads(self, out: Tensor, x: Tensor, weights: Matrix, live: Tensor) -> None:
        self._run("linear_heads", out, x, weights, live)

    def store_latent(self, compressed: Tensor, norm: Norm, rotary: Rotary, kv: PagedKV, batch: Batch) -> None:
        self._run("store_latent", compressed, norm, rotary, kv, batch)

    def attend_latent(
        self,
        latents: Tensor,
        queries: Tensor,
        rotary: Rotary,
        kv: PagedKV,
        selection: Selection | None,
        batch: Batch,
        scale: float,
        scratch: Tensor,
    ) -> None:
        self._run("attend_latent", latents, queries, rotary, kv, selection, batch, scale)

    def store_index(
        self, keys: Tensor, norm: Norm, bias: Tensor, rotary: Rotary, index: PagedIndex, batch: Batch
    ) -> None:
        self._run("store_index", keys, norm, bias, rotary, index, batch)

    def score_index(
        self,
        scores: Tensor,
        queries: Tensor,
        weights: Tensor,
        rotary: Rotary,
        index: PagedIndex,
        batch: Batch,
        first: int,
    ) -> None:
        self._run("score_index", scores, queries, weights, rotary, index, batch, first)

    def store_summaries(self, index: PagedIndex, kv: PagedKV, batch: Batch) -> None:
        self._run("store_summaries", index, kv, batch)

    def score_summaries(
        self,
        scores: Tensor,
        queries: Tensor,
        mixed: bool,
        index: PagedIndex,
        batch: Batch,
        scale: float,
        first: int,
        scratch: Tensor,
    ) -> None:
        self._run("score_summaries", scores, queries, mixed, index, batch, scale, first)

    def select(
        self, selection: Selection, scores: Tensor, leading: int, recent: int, batch: Batch, first: int, scratch: Tensor
    ) -> None:
        self._run("select", selection, scores, leading, recent, batch, first)

    def resolve(self, selection: Selection, kv: PagedKV, hot: HotBuffers | None, batch: Batch, scratch: Tensor) -> None:
        self._run("resolve", selection, kv, hot, batch, scratch)

    def fetch(self, selection: Selection, kv: PagedKV, hot: HotBuffers, batch: Batch) -> None:
        self._run("fetch", selection, kv, hot, batch)

    def attend_selected(
        self,
        out: Tensor,
        queries: Tensor,
        kv: PagedKV,
        selection: Selection,
        batch: Batch,
        scale: float,
        scratch: Tensor,
    ) -> None:
        self._run("attend_selected", out, queries, kv, selection, batch, scale)

    def put_tokens(self, slot_table: Tensor, tokens: Tensor, rows: Rows) -> None:
        self._run("put_tokens", slot_table, tokens, rows)

    def spread(self, out: Tensor, x: Tensor, extra: Tensor | None, columns: Tensor | None, live: Tensor) -> None:
        self._run("spread", out, x, extra, columns, live)

    def restrict(self, logits: Tensor, masks: Tensor, masked: Tensor, live: Tensor) -> None:
        self._run("restrict", logits, masks, masked, live)

    def sample(
        self, tokens: Tensor, kept: Tensor | None, logits: Tensor, slot_table: Tensor, rows: Rows, scratch: Tensor
    ) -> None:
        self._run("sample", tokens, kept, logits, slot_table, rows, scratch)

    def score(self, scores: Tensor, logits: Tensor, slot_table: Tensor, rows: Rows, scratch: Tensor) -> None:
        self._run("score", scores, logits, slot_table, rows, scratch)

    def _run(self, kernel: str, *args: Any) -> None:
        _Program(self._native, [Call(kernel, args)], self._threads)()


# How many arguments those kernels have in C++ whose last, a scratch, serves only a GPU.
_BEFORE_SCRATCH = {"linear": 5, "grouped_linear": 5, "attend_latent": 7, "score_summaries": 7}
_BEFORE_SCRATCH |= {"select": 6, "attend_selected": 6}


class _Program:
    """Runs its calls in one parallel region, without the GIL."""

    def __init__(self, native: ModuleType, calls: Sequence[Call], threads: int) -> None:
        self._calls = calls  # the native program only borrows their tensors
        self._threads = threads
        self._program = native.Program()
        for call in calls:
            getattr(self._program, call.kernel)(*call.args[: _BEFORE_SCRATCH.get(call.kernel)])

    def __call__(self) -> None:
        self._program.run(self._threads)


def load(device: torch.device, shapes: Shapes) -> Kernels:
    return CpuKernels()
