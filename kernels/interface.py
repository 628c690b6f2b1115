"""The one interface that every back end implements, and the records that its kernels take.

Kernels write into buffers that they are given and return nothing. A recorded step is replayed on fewer rows than
its buffers hold, so every kernel takes the live row count as a tensor. Rows past it are padding: they hold garbage,
their outputs are undefined, and they never reach the KV cache or the slot table. Index tensors are int32.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spillgate.kernels.adapters import AdapterKernels
from spillgate.kernels.blocks import BlockFormat, Blocks
from spillgate.kernels.compressed import CompressedKernels
from spillgate.kernels.expert_slots import ExpertSlots, Wave
from spillgate.kernels.fast_paths import FastPaths
from spillgate.kernels.quantized import QuantFormat, Quantized, quantize
from spillgate.kernels.streams import StreamKernels
from spillgate.kernels.tracing import trace
from spillgate.kernels.types import (
    Activation,
    AttentionPlan,
    Batch,
    HotBuffers,
    Launch,
    Matrix,
    Norm,
    PagedIndex,
    PagedKV,
    PagedState,
    Recurrence,
    Recurrent,
    Rotary,
    Router,
    Routes,
    Rows,
    Selection,
    Signals,
    Softmax,
)

Replay = Callable[[], None]
Form = QuantFormat | BlockFormat | torch.dtype  # of a matrix


class UnavailableError(Exception):
    """A back end is not installed, or does not cover this device or model. That is no fault in it."""


class Kernels(AdapterKernels, CompressedKernels, StreamKernels):
    """A back end. Its abstract methods are the kernels. A recorded step may use only them, and `call`."""

    name: str
    capturable = False  # whether its kernels never wait for the device, as a CUDA Graph demands
    scored_rows = 16  # how many rows' contexts to score at a time, for a selection
    stages_host_pages = False  # whether a selection needs a window
    specializes = False  # whether it compiles kernels for each shape of a matrix, and picks tiles by a step's size
    records_decodes = False  # whether decodes deserve recordings of their own
    row_multiple = 1  # that an eager step is best padded to

    def __init__(self) -> None:
        self.fast_paths = FastPaths()

    @property
    def keeps_fp8(self) -> bool:
        """Whether it takes FP8 weights as they were published."""
        return False

    @property
    def rounds_to_bf16(self) -> bool:
        """Whether wider activations are rounded before they meet bfloat16 weights, keys or values."""
        return False

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type of activations, norm weights and biases for a model whose matrices and KV are `dtype`."""
        return dtype

    def packed_shape(self, outputs: int, inputs: int) -> tuple[int, ...]:
        return outputs, inputs

    def pack(self, matrix: Matrix, weight: Tensor) -> None:
        """Fill `matrix` from a host tensor of shape [outputs, inputs]."""
        matrix.data.copy_(weight)

    def take_stack(self, take: Callable[..., Tensor], count: int, outputs: int, inputs: int, form: Form) -> Matrix:
        """Memory for so many matrices."""

        def plane(columns: int, dtype: torch.dtype) -> Tensor:
            return take(count, *self.packed_shape(outputs, columns), dtype=dtype)

        if isinstance(form, BlockFormat):
            planes: dict[str, Any] = {name: plane(*kind) for name, kind in form.planes(inputs).items()}
            return Matrix(outputs=outputs, form=form, **planes)
        if not isinstance(form, QuantFormat):
            return Matrix(plane(inputs, form), outputs)
        if form.is_float:
            scales = take(count, outputs // form.block_rows, inputs // form.group, dtype=form.scale_dtype)
            return Matrix(plane(inputs, torch.float8_e4m3fn), outputs, scales)
        words, scales = plane(inputs * form.bits // 32, torch.int32), plane(inputs // form.group, form.scale_dtype)
        zeros = plane(inputs // form.group, torch.uint8) if form.bits == 4 else None
        return Matrix(words, outputs, scales, zeros, take(count, inputs, dtype=torch.int32) if form.reordered else None)

    def pack_blocks(self, matrix: Matrix, weight: Blocks) -> None:
        for name, plane in weight.planes.items():
            self.pack(Matrix(matrix.planes[name], matrix.outputs), plane)

    def pack_quantized(self, matrix: Matrix, weight: Quantized) -> None:
        if matrix.fp8:
            assert matrix.scales is not None
            matrix.data.view(torch.uint8).copy_(weight.codes)
            matrix.scales.copy_(weight.scales[:: matrix.outputs // len(matrix.scales)])
            return
        for plane, values in (
            (matrix.data, weight.words()),
            (matrix.scales, weight.scales),
            (matrix.zeros, weight.zeros),
        ):
            if plane is not None:
                self.pack(Matrix(plane, matrix.outputs), values)
        if matrix.order is not None and weight.order is not None:
            matrix.order.copy_(weight.order)

    def quantize(self, weight: Tensor, form: QuantFormat) -> Quantized:
        """Some rows at a time, as the search keeps several float32 copies of them."""
        parts = [quantize(rows, form) for rows in weight.split(max(1, 2**24 // weight.shape[1]))]
        return Quantized.concatenate(parts)

    def attention_scratch(self, rows: int, heads: int, head_size: int, kv_heads: int = 0) -> int:
        """The bytes that `attend` needs. Like the other scratches, it never shrinks as `rows` grows.

        `kv_heads` is for a layer that has another number than the shapes that the back end was loaded for.
        """
        return 0

    def product_scratch(self, rows: int, inputs: int, weight: Matrix, dtype: torch.dtype) -> int:
        """The bytes that let `linear` or `grouped_linear` be as quick as it can, on rows of `dtype`."""
        return 0

    def loose_bytes(self, rows: int, weights: Matrix, dtype: torch.dtype) -> int:
        """What `grouped_linear` may allocate by itself, in an eager step."""
        return 0

    def parts_scratch(self, value_size: int = 0) -> int:
        """The bytes for the latent and sparse kernels that split a context. Those that attend give a value's size."""
        return 0

    def recurrence_scratch(self, rows: int, sizes: Recurrent) -> int:
        """The bytes that `recur` needs."""
        return 0

    def resolve_scratch(self, rows: int, context: int, hot_rows: int) -> int:
        """The bytes that `resolve` needs."""
        return 0

    def sampling_scratch(self, rows: int, vocab_size: int) -> int:
        """The bytes that `sample` and `score` each need."""
        return 0

    def launch_for(self, row_starts: NDArray[np.int32], lengths: NDArray[np.int32]) -> Launch:
        """What suits a step, if there is a recording of its size. The arrays are as in `AttentionPlan`."""
        return Launch.RECORDED

    def prepare_attention(self, plan: AttentionPlan) -> None:
        """Called once a step's inputs are on their way to the device, before it is run, recorded or replayed."""

    def call(self, function: Callable[..., None], *args: object) -> None:
        """A part of a step that is no kernel, such as a collective. It may use torch, but must never wait for a GPU."""
        function(*args)

    def record(self, step: Callable[["Kernels"], None]) -> Replay:
        """Note the kernels that `step` launches, without running them. The result launches them on the same buffers."""
        calls = trace(self, step)

        def replay() -> None:
            for call in calls:
                call.launch(self)

        return replay

    @abstractmethod
    def embed(self, out: Tensor, table: Matrix, slot_table: Tensor, rows: Rows) -> None:
        """out[i] = the row of `table` for the token that row i stands for."""

    @abstractmethod
    def gather(self, out: Tensor, x: Tensor, index: Tensor, live: Tensor) -> None:
        """out[i] = x[index[i]]. `out` may be some columns of a wider buffer."""

    @abstractmethod
    def linear(
        self, out: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None, live: Tensor, scratch: Tensor | None = None
    ) -> None:
        """out = x @ weight.T + bias. `out` may be float32 whatever `x` is.

        For a weight of integers, a back end may round each run of a row to 255 even steps that span its largest size.
        For an FP8 one, it may round a row to e4m3, with a scale for the whole or for each 128 inputs.
        """

    @abstractmethod
    def grouped_linear(
        self,
        out: Tensor,
        x: Tensor,
        weights: Matrix,
        starts: Tensor,
        bias: Tensor | None = None,
        scratch: Tensor | None = None,
    ) -> None:
        """Rows starts[e] up to starts[e + 1] get the stack's matrix e, and bias[e]. Later rows are padding."""

    @abstractmethod
    def slotted_linear(
        self,
        out: Tensor,
        x: Tensor,
        weights: Matrix,
        starts: Tensor,
        bias: Tensor | None,
        table: Tensor,
        scratch: Tensor | None = None,
    ) -> None:
        """`grouped_linear`, to the bit, with matrix e at table[e]. Where that is negative, `out` is left as it is.

        All planes of the stack have the same bytes from one matrix to the next.
        """

    @abstractmethod
    def resolve_experts(self, slots: ExpertSlots, wave: Wave) -> None:
        """Fill in the table and the loads. A first wave makes all experts with copies wait, and updates their heat.

        Those that wait keep their slots or, in order, take those of the coldest others: first the empty ones, and last
        those that were just guessed. Of equals the first is taken. Any that are left wait on, and an earlier wave's are
        unused. The guessed experts then do the same with the slots that remain.
        """

    @abstractmethod
    def fetch_experts(self, slots: ExpertSlots, host: Tensor, has_guesses: bool = False) -> None:
        """Make the loads from pinned memory, [experts, bytes]. Guesses need land only by the next `resolve_experts`."""

    @abstractmethod
    def pick_experts(self, routes: Routes, logits: Tensor, router: Router, live: Tensor) -> None:
        """Fill in `picks` and `shares` from float32 logits. Of equal merits, the first is picked."""

    @abstractmethod
    def group_by_expert(self, routes: Routes, live: Tensor) -> None:
        """Fill in `places`, `sources` and `starts` from `picks`.

        A pick that equals the count of experts is of one that another rank holds. Its copy stands among the padding,
        and `combine_experts` leaves it out.
        """

    @abstractmethod
    def combine_experts(self, out: Tensor, x: Tensor, shared: Tensor | None, routes: Routes, live: Tensor) -> None:
        """out[i] = shared[i] + the sum over k of shares[i, k] * x[places[i, k]]. `out` may be `shared`."""

    @abstractmethod
    def add_rms_norm(self, out: Tensor, residual: Tensor, update: Tensor | None, norm: Norm, live: Tensor) -> None:
        """residual += update * norm.update_scale, then out = norm(residual). `update` may be either of the others.

        With no update, `out` may be `residual`: a norm in place.
        """

    @abstractmethod
    def gated_silu(self, out: Tensor, gate_up: Tensor, live: Tensor, activation: Activation | None = None) -> None:
        """out = silu(first half of a row) * its second half, or the variant of that which `activation` gives."""

    @abstractmethod
    def squared_relu(self, x: Tensor, live: Tensor) -> None:
        """x = max(x, 0) ** 2."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float, live: Tensor) -> None:
        """x = cap * tanh(x / cap)."""

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, live: Tensor) -> None:
        """x *= sigmoid(gates), where each of a row's gates has an equal run of its columns. `gates` may have gaps."""

    @abstractmethod
    def convolve(
        self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, paged: PagedState, batch: Batch
    ) -> None:
        """out = silu(bias + the sum over taps of weight[tap] * the sequence's row of x that is taps - 1 - tap back).

        `weight` is float32 [taps, channels], and `bias` float32. `x` may have gaps, and is not `out`.
        """

    @abstractmethod
    def recur(
        self, out: Tensor, signals: Signals, recurrence: Recurrence, paged: PagedState, batch: Batch, scratch: Tensor
    ) -> None:
        """Run each head's state through its sequence's rows. `out` is [rows, heads, value size].

        With step = softplus(steps + step_bias), a row multiplies the state by exp(step * rate), adds the outer
        product of its key and a change, and puts out query @ state + skip * value. The change is step * value.
        With `strengths` it is sigmoid(strength) * (value - key @ state), keys are first divided by their length, and
        queries by theirs and by the root of their size. A length is sqrt(sum of squares + 1e-6).
        """

    @abstractmethod
    def gated_norm(self, x: Tensor, gates: Tensor | None, norm: Norm, gate_first: bool, live: Tensor) -> None:
        """x = norm(x) * silu(gates), or norm(x * silu(gates)), where x is [rows, groups, size] and groups are normed.

        `gates` is [rows, groups * size], or None for a plain norm. Both may have gaps between rows. The weight is for
        one group, or for all of them.
        """

    @abstractmethod
    def rope_and_cache(
        self,
        qkv: Tensor,
        q_norm: Norm | None,
        k_norm: Norm | None,
        rotary: Rotary | None,
        kv: PagedKV,
        batch: Batch,
        values: Tensor | None = None,
    ) -> None:
        """Norm and rotate queries in place, and put the normed, rotated keys and the values in the cache.

        `qkv` is [rows, query heads + 2 * kv heads, head size], and may have gaps between rows. Its key heads are left
        undefined. Values that are shorter than keys are not in it but in `values`, which may have gaps too.
        For a quantized cache, keys then lose their center, and both they and the queries are mixed by a Hadamard
        transform. Neither changes attention's result, and both leave less to rounding.
        """

    @abstractmethod
    def attend(
        self,
        out: Tensor,
        queries: Tensor,
        kv: PagedKV,
        batch: Batch,
        scale: float,
        scratch: Tensor,
        softmax: Softmax | None = None,
        sums: Tensor | None = None,
    ) -> None:
        """Causal attention over the cache. Both tensors are [rows, query heads, size], and `queries` may have gaps.

        `out` has the size of the cache's values, which is at most that of its keys. `sums`, float32 [rows, heads], gets
        the log-sum-exp of the logits. With it, a row may find nothing in a stripe: it gets zeros, and at most -1e29.
        """

    @abstractmethod
    def merge_attention(self, out: Tensor, parts: Tensor, sums: Tensor, sinks: Tensor | None, live: Tensor) -> None:
        """out = the sum over s of parts[s] * softmax(sums)[s]: attention over all stripes, from that over each.

        `sinks` is as in `Softmax`. `parts` and `sums` may have gaps between stripes and between rows.
        """

    @abstractmethod
    def linear_heads(self, out: Tensor, x: Tensor, weights: Matrix, live: Tensor, scales: Tensor | None = None) -> None:
        """out[:, h] = x[:, h] @ weights[h].T. `x` may have gaps. For FP8 weights, it and `scales` may be MXFP8."""

    @abstractmethod
    def store_latent(self, compressed: Tensor, norm: Norm, rotary: Rotary, kv: PagedKV, batch: Batch) -> None:
        """A row is a latent, which is normed and cached as the value, then the key to rotate. It is left undefined."""

    @abstractmethod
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
        sums: Tensor | None = None,
    ) -> None:
        """Attention whose logit is rotated query . key + latent . value. Each head's result replaces its latent.

        `queries` is left undefined. `sums` is as in `attend`.
        """

    @abstractmethod
    def store_index(
        self, keys: Tensor, norm: Norm, bias: Tensor, rotary: Rotary, index: PagedIndex, batch: Batch
    ) -> None:
        """Cache the keys, after a LayerNorm and RoPE on their leading channels. They are left undefined."""

    @abstractmethod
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
        """scores[row - first, 0, position] = the sum over heads of weight * relu(rotated query . that key).

        `scores` is float32 [rows from `first`, planes, context]. Only positions up to a row's own are written.
        """

    @abstractmethod
    def store_summaries(self, index: PagedIndex, kv: PagedKV, batch: Batch) -> None:
        """Summarize the keys that `rope_and_cache` has just cached, centered and mixed as if they were quantized."""

    @abstractmethod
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
        """Like `score_index`, with a plane for each KV head: the attention that its queries would pay to summaries."""

    @abstractmethod
    def select(
        self, selection: Selection, scores: Tensor, leading: int, recent: int, batch: Batch, first: int, scratch: Tensor
    ) -> None:
        """Fill in `positions`: so many leading and recent ones, and those whose planes have the greatest sums.

        Of equals, the earliest are taken. `scores` is left undefined.
        """

    @abstractmethod
    def resolve(self, selection: Selection, kv: PagedKV, hot: HotBuffers | None, batch: Batch, scratch: Tensor) -> None:
        """Fill in `rows` and `sources`. A position on a device page is read there, and its hot buffer is not touched.

        Any other is a hit in the hot buffer, or takes the oldest entry that none of the sequence's rows hits. Misses
        become newer than all else, and hits newer still. A run of rows too long to be sure of room leaves the buffer
        and the counts alone, and reads host rows.
        """

    @abstractmethod
    def fetch(self, selection: Selection, kv: PagedKV, hot: HotBuffers, batch: Batch) -> None:
        """Copy this layer's missed rows from the host."""

    @abstractmethod
    def attend_selected(
        self,
        out: Tensor,
        queries: Tensor,
        kv: PagedKV,
        selection: Selection,
        batch: Batch,
        scale: float,
        scratch: Tensor,
        sums: Tensor | None = None,
    ) -> None:
        """Like `attend`, over the selection's rows."""

    @abstractmethod
    def put_tokens(self, slot_table: Tensor, tokens: Tensor, rows: Rows) -> None:
        """Make tokens[i] the token that row i stands for, unless it is NO_TOKEN."""

    @abstractmethod
    def spread(self, out: Tensor, x: Tensor, extra: Tensor | None, columns: Tensor | None, live: Tensor) -> None:
        """out[i, t] = (x + extra)[i, columns[t]], or -inf where columns[t] is -1. No `columns` means t itself."""

    @abstractmethod
    def apply_token_mask(self, logits: Tensor, masks: Tensor, masked: Tensor, live: Tensor) -> None:
        """In each row where `masked` is not 0, set logit t to -inf unless bit t % 32 of masks[row, t // 32] is set."""

    @abstractmethod
    def sample(
        self, tokens: Tensor, kept: Tensor | None, logits: Tensor, slot_table: Tensor, rows: Rows, scratch: Tensor
    ) -> None:
        """Pick each row's next token, and append it to its sequence in the slot table. `logits` is left as it is.

        The order is bias, bans, penalties, temperature, min-p, top-k, top-p; ties at a cut are all kept. The pick is
        the argmax of logit + Gumbel noise, and the noise is a hash of (seed, position, token) that every back end
        shares. A row with no valid pick reports NO_TOKEN and appends token 0.

        With a watermark, the noise after a new context of generated tokens is a keyed hash of (context, token). If a
        row's slot asks, its row of `kept` gets the tokens that could have been picked, as the bits of a token mask.
        """

    @abstractmethod
    def score(self, scores: Tensor, logits: Tensor, slot_table: Tensor, rows: Rows, scratch: Tensor) -> None:
        """Write a SCORE record for the token that follows each row, if its slot asks for one."""
