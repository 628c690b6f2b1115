"""The Triton back end, with FlashInfer's attention.

Decodes go through FlashInfer's paged prefill wrapper too. It runs the same tensor-core kernel as the decode wrapper,
so there is one module to compile; it lets one recording serve both decodes and mixed steps; and it alternates two
pinned buffers under events, where the decode wrapper would overwrite its only one during a step in flight.
"""

from typing import Any

import numpy as np
import torch
from flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from spillgate.kernels.checks import Shapes
from spillgate.kernels.cuda.attention import Card
from spillgate.kernels.cuda.triton_backend import TritonKernels, describe_card
from spillgate.kernels.interface import AttentionPlan, Batch, Kernels, PagedKV, Softmax, UnavailableError

_HEAD_SIZES = (64, 128, 256)
_RECORDED_ROWS = 32, 512  # the bounds on FlashInfer's largest recording; between them, it is the most sequences


class FlashInferKernels(TritonKernels):
    name = "flashinfer"

    def __init__(self, kv_heads: int, card: Card) -> None:
        super().__init__(kv_heads, card)
        # By each cache group's `page_starts`, and weakly: a planner's memory goes when the group's buffers do.
        self._planners = WeakTensorKeyDictionary()

    def prepare_attention(self, plan: AttentionPlan) -> None:
        if not _can_read(plan.kv):
            return
        if plan.kv.page_starts not in self._planners:
            self._planners[plan.kv.page_starts] = _Planner(plan, self._card.processors)
        self._planners[plan.kv.page_starts].prepare(plan)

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
        usual = _can_read(kv) and softmax is None and queries.stride(0) % 8 == 0  # it loads 16 aligned bytes at a time
        if not usual or (planner := self._planners[kv.page_starts]).wrapper is None:
            super().attend(out, queries, kv, batch, scale, scratch, softmax)
        else:
            # Only FlashInfer's Python checks see the row count. A replay takes it from the latest plan.
            planner.wrapper.run(queries[: planner.live], (kv.keys, kv.values), out=out[: planner.live])


def _can_read(kv: PagedKV) -> bool:
    """Quantized rows and cells are our own layouts, and it has no bound on a context's start but the window."""
    return not (kv.format.quantized or kv.cell_bytes) and kv.seen_from is None


class _Planner:
    """One cache group's wrappers: one for each recorded row count, and one for eager steps."""

    def __init__(self, plan: AttentionPlan, processors: int) -> None:
        self.wrapper: Any = None  # the one that was planned last, or None if Triton takes this step
        self.live = 0
        self._wrappers: dict[int | None, Any] = {}
        self._pages = plan.kv.pages.detach()  # the same memory, without keeping the group's tensors alive
        _, self._kv_heads, self._page_size, self._head_size = plan.kv.keys.shape
        self._group = plan.heads // self._kv_heads
        self._split_jobs = 2 * processors // self._kv_heads  # FlashInfer splits contexts until it has this many
        # A recording's tile is fixed, and here it suits decodes. A step with more rows than there can be sequences
        # holds a prefill, and a tile for that would need hundreds of MiB of workspace. Triton takes those.
        self._most_recorded = int(np.clip(len(plan.kv.page_starts) - 1, *_RECORDED_ROWS))
        partial_rows = max(self._jobs(self._most_recorded) * self._tile, self._split_jobs * 128) + self._group
        self._workspace = self._bytes(4 * partial_rows * self._kv_heads * (self._head_size + 1) + 256)

    def prepare(self, plan: AttentionPlan) -> None:
        if plan.recorded and plan.rows > self._most_recorded:
            self.wrapper = None
            return
        bucket = plan.rows if plan.recorded else None
        if bucket not in self._wrappers:
            self._wrappers[bucket] = self._new_wrapper(bucket)
        self.wrapper, self.live = self._wrappers[bucket], int(plan.row_starts[-1])

        # A recording has a sequence for each row, of which the last are empty. Pinned tables are uploaded without
        # waiting, and new ones each step are safe: torch reuses a pinned block only once its copies have run.
        count, size = len(plan.lengths), bucket or len(plan.lengths)
        tables = torch.empty(4, size + 1, dtype=torch.int32, pin_memory=True)
        row_starts, page_starts, last_page_lengths, lengths = tables.numpy()
        row_starts[:count], row_starts[count:] = plan.row_starts[:-1], plan.row_starts[-1]
        page_starts[:count], page_starts[count:] = plan.page_starts[:-1], plan.page_starts[-1]
        last_page_lengths[:count], last_page_lengths[count:] = (plan.lengths - 1) % self._page_size + 1, 1
        lengths[:count], lengths[count:] = plan.lengths, 0
        self.wrapper.plan(
            tables[0],
            tables[1],
            self._pages,  # already on the device, and the wrapper's own buffer, so nothing is copied
            tables[2, :size],
            plan.heads,
            self._kv_heads,
            self._head_size,
            self._page_size,
            causal=True,
            window_left=plan.kv.window - 1,  # it reads no key before the window, so those pages may hold anything
            sm_scale=plan.scale,
            q_data_type=plan.kv.keys.dtype,
            kv_data_type=plan.kv.keys.dtype,
            seq_lens=tables[3, :size],
            non_blocking=True,
        )

    def _new_wrapper(self, bucket: int | None) -> Any:
        if bucket is None:
            return BatchPrefillWithPagedKVCacheWrapper(self._workspace, "HND", backend="fa2")
        wrapper = BatchPrefillWithPagedKVCacheWrapper(
            self._workspace,
            "HND",
            backend="fa2",
            use_cuda_graph=True,
            qo_indptr_buf=self._pages.new_zeros(bucket + 1),
            paged_kv_indptr_buf=self._pages.new_zeros(bucket + 1),
            paged_kv_indices_buf=self._pages,
            paged_kv_last_page_len_buf=self._pages.new_zeros(bucket),
            max_total_num_rows=bucket,
        )
        # A schedule has 13 bytes a job and 8 a row. The default for it is 8 MiB, and twice that pinned.
        wrapper.reset_workspace_buffer(self._workspace, self._bytes(16 * (self._jobs(bucket) + bucket) + 256))
        return wrapper

    @property
    def _tile(self) -> int:
        """The query rows that FlashInfer gives each job of a recording that has a sequence for each row."""
        return 16 if self._group <= 16 else 64 if self._group <= 64 else 128

    def _jobs(self, bucket: int) -> int:
        """How many it launches for each KV head."""
        return max(self._split_jobs, -(-bucket * self._group // self._tile) + bucket - 1)

    def _bytes(self, size: int) -> Tensor:
        return self._pages.new_zeros(size, dtype=torch.uint8)


def load(device: torch.device, shapes: Shapes) -> Kernels:
    if shapes.latent:
        raise UnavailableError("latent attention runs on Triton's kernels")
    if shapes.dtype not in (torch.bfloat16, torch.float16):
        raise UnavailableError("FlashInfer takes only bfloat16 and float16")
    if any(kind.sinks or kind.cap for kind in shapes.attentions):
        raise UnavailableError("attention with sinks or a soft cap runs on Triton's kernels")
    for size in set(shapes.head_sizes).difference(_HEAD_SIZES):
        raise UnavailableError(f"FlashInfer has no kernel for heads of size {size}")
    if device.type != "cuda" or describe_card(device).capability < 80:
        raise UnavailableError("FlashInfer needs an NVIDIA GPU from Ampere on")
    return FlashInferKernels(shapes.kv_heads, describe_card(device))
