"""The Triton back end, with FlashInfer's attention for the steps that it is better at.

A recording fixes FlashInfer's tile. So it has the recordings of decodes, and eager steps. Triton, which makes its
schedule on the device, has the recordings that take any batch.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from spillgate.kernels.cuda import flashinfer_mla
from spillgate.kernels.cuda.attention import Card
from spillgate.kernels.cuda.flashinfer_mla import LatentPlanner
from spillgate.kernels.cuda.flashinfer_plans import LONGEST_DECODE, Planner
from spillgate.kernels.cuda.triton_backend import TritonKernels, describe_card
from spillgate.kernels.formats import PLAIN, QUANTIZED
from spillgate.kernels.interface import Kernels, UnavailableError
from spillgate.kernels.shapes import Shapes
from spillgate.kernels.types import AttentionPlan, Batch, Launch, PagedKV, Rotary, Selection, Softmax

_HEAD_SIZES = (64, 128, 256)
_FORMATS = PLAIN, QUANTIZED["fp8"]  # the others are our own layouts
# Of a layer's attention for prompts. So much takes about as long as launching the layer does, which it then hides.
_EAGER_OPERATIONS = 30e9


class FlashInferKernels(TritonKernels):
    name = "flashinfer"

    def __init__(self, shapes: Shapes, card: Card) -> None:
        super().__init__(shapes.kv_heads, card)
        self._dtype, self._is_latent = shapes.dtype, shapes.latent is not None
        self.records_decodes = shapes.kv_format in _FORMATS and not (shapes.latent or shapes.selected)
        sizes = (shapes.latent.heads, shapes.latent.rank) if shapes.latent else (shapes.heads, shapes.head_size)
        self._operations = 4 * sizes[0] * sizes[1]  # for a row and a key
        # By each cache group's `page_starts`, and weakly: a planner's memory goes when the group's buffers do.
        self._planners = WeakTensorKeyDictionary()
        self._planned = WeakTensorKeyDictionary()  # those that have a plan for this step

    def launch_for(self, row_starts: NDArray[np.int32], lengths: NDArray[np.int32]) -> Launch:
        runs = np.diff(row_starts)
        prompts = runs > LONGEST_DECODE
        if not prompts.any():
            return Launch.DECODES if self.records_decodes else Launch.RECORDED
        heavy = runs[prompts] @ (lengths - runs / 2)[prompts] * self._operations >= _EAGER_OPERATIONS
        return Launch.EAGER if heavy and (self.records_decodes or self._is_latent) else Launch.RECORDED

    def prepare_attention(self, plan: AttentionPlan) -> None:
        group = plan.kv.page_starts
        self._planned.pop(group, None)
        if plan.launch is Launch.RECORDED or plan.kv.stripe.count > 1:  # its causal mask knows no stripes
            return
        if self._is_latent:
            if group not in self._planners:
                self._planners[group] = LatentPlanner(plan.kv, self._card)
            suits = np.diff(plan.row_starts).max() > LONGEST_DECODE and self._planners[group].fits(plan)
            if not (suits and self.fast_paths.take("FlashInfer's latent attention")):
                return
        elif not self._can_read(plan):
            return
        elif group not in self._planners:
            self._planners[group] = Planner(plan, self._dtype, self._card, self.fast_paths)
        self._planners[group].prepare(plan)
        self._planned[group] = self._planners[group]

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
        planner, has_sinks = self._planned.get(kv.page_starts), softmax and softmax.sinks is not None
        if planner and not has_sinks and sums is None and queries.stride(0) % 8 == 0:  # it loads 16 aligned bytes
            planner.run(out, queries, kv)
        else:
            super().attend(out, queries, kv, batch, scale, scratch, softmax, sums)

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
        if sums is None and (planner := self._planned.get(kv.page_starts)):
            planner.run(latents, queries, rotary, kv, batch)
        else:
            super().attend_latent(latents, queries, rotary, kv, selection, batch, scale, scratch, sums)

    def _can_read(self, plan: AttentionPlan) -> bool:
        """Cells are our own layout, and it has no bound on a context's start but a sliding window."""
        kv, take = plan.kv, self.fast_paths.take
        if kv.format not in _FORMATS or kv.cell_bytes or kv.chunked or kv.seen_from is not None:
            return False
        return (not kv.format.quantized or take("FlashInfer on FP8 KV")) and (
            not plan.cap or take("FlashInfer's soft cap")
        )


def load(device: torch.device, shapes: Shapes) -> Kernels:
    if shapes.latent and not flashinfer_mla.covers(shapes):
        raise UnavailableError("latent attention of this kind runs on Triton's kernels")
    if shapes.compressed:
        raise UnavailableError("compressed attention runs on Triton's kernels")
    if shapes.dtype not in (torch.bfloat16, torch.float16):
        raise UnavailableError("FlashInfer takes only bfloat16 and float16")
    if any(kind.sinks for kind in shapes.attentions):
        raise UnavailableError("attention with sinks runs on Triton's kernels")
    for size in set(shapes.head_sizes).difference(_HEAD_SIZES):
        raise UnavailableError(f"FlashInfer has no kernel for heads of size {size}")
    if device.type != "cuda" or describe_card(device).capability < 80:
        raise UnavailableError("FlashInfer needs an NVIDIA GPU from Ampere on")
    return FlashInferKernels(shapes, describe_card(device))
