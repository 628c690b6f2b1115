"""FlashInfer's latent attention, for eager steps with a prompt.

Its plan waits for the device, and its grid follows the batch. So recordings and decodes stay on Triton's kernel.
"""

import numpy as np
import torch
from flashinfer.mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata
from torch import Tensor

from spillgate.kernels.cuda import mla
from spillgate.kernels.cuda.attention import Card
from spillgate.kernels.shapes import Shapes
from spillgate.kernels.types import AttentionPlan, Batch, PagedKV, Rotary

_TILE = 64  # queries of a job; a pair of jobs shares its keys
_MOST_JOBS = 16384
_ROTATED_HEADS = 16  # by one program


def covers(shapes: Shapes) -> bool:
    """With other counts of heads, a tile would end inside a token, and some plans are refused for that."""
    sizes = shapes.latent
    plain = not (shapes.selected or shapes.kv_format.quantized)
    return bool(sizes and plain and sizes.rank in (128, 256, 512) and shapes.head_size == 64 and 128 % sizes.heads == 0)


class LatentPlanner:
    def __init__(self, kv: PagedKV, card: Card) -> None:
        self.rows = 0  # of the step that was planned last
        self._processors = card.processors
        size = 4 * card.processors * _TILE * (kv.values.shape[3] + 2) + 256  # two partial results for each processor
        workspace = kv.pages.new_zeros(size, dtype=torch.uint8)
        self._wrapper = BatchMLAPagedAttentionWrapper(workspace, backend="fa3" if card.capability == 90 else "fa2")

    def fits(self, plan: AttentionPlan) -> bool:
        jobs = int(plan.row_starts[-1]) * plan.heads // max(_TILE, plan.heads) + len(plan.lengths)
        return jobs + 2 * self._processors <= _MOST_JOBS

    def prepare(self, plan: AttentionPlan) -> None:
        kv, (first, last) = plan.kv, plan.page_starts[[0, -1]].tolist()
        tables = plan.row_starts, plan.page_starts - first, plan.lengths
        row_starts, page_starts, lengths = (torch.from_numpy(np.array(each, np.int32)) for each in tables)
        self._wrapper.plan(
            metadata=MLAPlanMetadata.csr(row_starts, page_starts, kv.pages[first:last], lengths),
            num_heads=plan.heads,
            head_dim_ckv=kv.values.shape[3],
            head_dim_kpe=kv.keys.shape[3],
            page_size=kv.keys.shape[2],
            causal=True,
            sm_scale=plan.scale,
            q_data_type=kv.keys.dtype,
            kv_data_type=kv.keys.dtype,
            query_layout="split",
            kv_cache_layout="split",
        )
        self.rows = int(plan.row_starts[-1])

    def run(self, latents: Tensor, queries: Tensor, rotary: Rotary, kv: PagedKV, batch: Batch) -> None:
        rows, (_, heads, size) = self.rows, queries.shape
        mla.rotate_queries[rows, -(-heads // _ROTATED_HEADS)](
            queries, queries.stride(0), queries.stride(1), rotary.frequencies, float(rotary.scale),
            batch.rows.live, batch.rows.positions, heads, _ROTATED_HEADS, size, rotary.interleaved,
        )  # fmt: skip
        # In place: a job reads all its queries first, and the parts of a split context are merged after a barrier.
        cache = kv.values[:, 0], kv.keys[:, 0]
        self._wrapper.run(query=(latents[:rows], queries[:rows]), kv_cache=cache, out=latents[:rows])
