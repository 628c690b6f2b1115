"""Plans for FlashInfer's paged attention: one for a step's decodes, and one for its prompts.

A plan has one size of tile. Decodes waste a tall one, and a prompt reads its context once for each low one.

Decodes go through the prefill wrapper too. It runs the same tensor-core kernel as the decode wrapper, so there is one
module to compile; it takes runs of drafts; and it alternates two pinned buffers under events, where the decode wrapper
would overwrite its only one during a step in flight.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper
from numpy.typing import NDArray
from torch import Tensor

from spillgate.kernels.cuda.attention import Card
from spillgate.kernels.fast_paths import FastPaths
from spillgate.kernels.types import AttentionPlan, Launch, PagedKV

LONGEST_DECODE = 16  # rows of a run, drafts included
_SHORTEST_PART = 128  # tokens of a context that is split
_TALLEST_TILE = 128


class Part(NamedTuple):
    wrapper: Any
    rows: slice


class Planner:
    """One cache group's wrappers: one for each recording of decodes, and a few for eager steps."""

    def __init__(self, plan: AttentionPlan, dtype: torch.dtype, card: Card, fast_paths: FastPaths) -> None:
        self.parts: list[Part] = []  # of the step that was planned last
        self._dtype, self._card, self._fast_paths = dtype, card, fast_paths
        self._pages = plan.kv.pages.detach()  # the same memory, without keeping the group's tensors alive
        _, self._kv_heads, self._page_size, self._head_size = plan.kv.keys.shape
        self._group = plan.heads // self._kv_heads
        self._shares = max(1, 2 * card.processors // self._kv_heads)  # the jobs for each KV head that fill the card
        self._workspace = self._new_workspace(self._shares * _TALLEST_TILE)
        self._recorded: dict[int, Any] = {}
        self._decodes, self._prompts = self._new_eager("fa2"), self._new_eager("fa2")
        # It reads whole tiles of keys, and those before a window may be NaN.
        has_fa3 = card.capability == 90 and not (plan.kv.format.quantized or plan.kv.window)
        self._hopper_prompts = self._new_eager("fa3") if has_fa3 else None
        self._recorded_workspace = self._workspace

    def prepare(self, plan: AttentionPlan) -> None:
        runs = np.diff(plan.row_starts)
        if plan.launch is Launch.DECODES:
            size = plan.rows + self._shares  # empty sequences make room in the grid for the parts of long ones
            if size not in self._recorded:
                self._recorded[size] = self._new_recorded(size)
            split = self._split(plan, len(runs), self._tile(1), self._jobs(size))
            self.parts = [self._plan(self._recorded[size], plan, slice(0, len(runs)), size, split)]
            return
        # The scheduler puts decodes first. A short run after a prompt goes with the prompts.
        count, self.parts = int(np.argmax(np.append(runs > LONGEST_DECODE, True))), []
        if count:
            tile = self._tile(plan.row_starts[count] / count)
            split = self._split(plan, count, tile, self._shares * _TALLEST_TILE // tile)
            self.parts.append(self._plan(self._decodes, plan, slice(0, count), count, split))
        if count < len(runs):
            wrapper = self._wrapper_for(runs[count:], plan.lengths[count:])
            self.parts.append(self._plan(wrapper, plan, slice(count, len(runs)), len(runs) - count, None))

    def run(self, out: Tensor, queries: Tensor, kv: PagedKV) -> None:
        cache, scales = (kv.keys, kv.values), None
        if kv.key_scales is not None and kv.value_scales is not None:
            cache = kv.keys.view(torch.float8_e4m3fn), kv.values.view(torch.float8_e4m3fn)
            scales = kv.key_scales.view(torch.float32)[..., 0], kv.value_scales.view(torch.float32)[..., 0]
        for wrapper, rows in self.parts:
            # Only FlashInfer's Python checks see the row count. A replay takes it from the latest plan.
            wrapper.run(queries[rows], cache, out=out[rows], kv_cache_sf=scales)

    def _wrapper_for(self, runs: NDArray[np.int32], lengths: NDArray[np.int32]) -> Any:
        """FA3 never splits a context, so a few rows on a long one would leave most of the card idle."""
        jobs = (-(-runs // _TALLEST_TILE)).sum() * self._group * self._kv_heads
        suits = jobs >= self._card.processors or (lengths <= 2 * runs).all()
        return (
            self._hopper_prompts if self._hopper_prompts and suits and self._fast_paths.take("FA3") else self._prompts
        )

    def _split(self, plan: AttentionPlan, count: int, tile: int, most_jobs: int) -> int | None:
        """The pages in a part, for decodes of uneven contexts: each job gets at most a fair share of all the keys.

        FlashInfer's own choice splits only until the card is full, and so leaves a long context whole in a large batch.
        """
        pages, tiles = (
            np.diff(plan.page_starts[: count + 1]),
            -(-np.diff(plan.row_starts[: count + 1]) * self._group // tile),
        )
        total = int(tiles.astype(np.int64) @ pages)
        share = max(-(-total // self._shares), -(-_SHORTEST_PART // self._page_size))
        # Something must really be split, or the plan would leave out the merge that a recording has.
        uneven = not plan.kv.window and pages.max() > max(share, 2 * total // tiles.sum())
        fits = tiles @ -(-pages // share) <= most_jobs
        return share if uneven and fits and self._fast_paths.take("splitting uneven decodes") else None

    def _plan(self, wrapper: Any, plan: AttentionPlan, sequences: slice, size: int, split: int | None) -> Part:
        """Sequences past those given, up to `size`, are empty."""
        # Pinned tables are uploaded without waiting, and new ones each step are safe: torch reuses a pinned block only
        # once its copies have run.
        count, edges = sequences.stop - sequences.start, slice(sequences.start, sequences.stop + 1)
        rows, pages, contexts = plan.row_starts[edges], plan.page_starts[edges], plan.lengths[sequences]
        tables = torch.empty(4, size + 1, dtype=torch.int32, pin_memory=True)
        row_starts, page_starts, last_page_lengths, lengths = tables.numpy()
        row_starts[:count], row_starts[count:] = rows[:-1] - rows[0], rows[-1] - rows[0]
        page_starts[:count], page_starts[count:] = pages[:-1], pages[-1]
        last_page_lengths[:count], last_page_lengths[count:] = (contexts - 1) % self._page_size + 1, 1
        lengths[:count], lengths[count:] = contexts, 0
        wrapper.plan(
            tables[0],
            tables[1],
            self._pages,  # already on the device, and the wrapper's own buffer, so nothing is copied
            tables[2, :size],
            plan.heads,
            self._kv_heads,
            self._head_size,
            self._page_size,
            causal=True,
            window_left=plan.kv.window - 1,  # FA2 reads no key before the window, so those pages may hold anything
            logits_soft_cap=plan.cap,
            sm_scale=plan.scale,
            q_data_type=self._dtype,
            kv_data_type=torch.float8_e4m3fn if plan.kv.format.quantized else self._dtype,
            use_token_head_sf=plan.kv.format.quantized,
            seq_lens=tables[3, :size],
            fixed_split_size=split,
            non_blocking=True,
        )
        return Part(wrapper, slice(int(rows[0]), int(rows[-1])))

    def _new_eager(self, backend: str) -> Any:
        return BatchPrefillWithPagedKVCacheWrapper(self._workspace, "HND", backend=backend)

    def _new_recorded(self, size: int) -> Any:
        # The largest is recorded first, so all share one workspace.
        if len(self._recorded_workspace) < self._workspace_bytes(self._jobs(size) * self._tile(1)):
            self._recorded_workspace = self._new_workspace(self._jobs(size) * self._tile(1))
        wrapper = BatchPrefillWithPagedKVCacheWrapper(
            self._recorded_workspace,
            "HND",
            backend="fa2",
            use_cuda_graph=True,
            qo_indptr_buf=self._pages.new_zeros(size + 1),
            paged_kv_indptr_buf=self._pages.new_zeros(size + 1),
            paged_kv_indices_buf=self._pages,
            paged_kv_last_page_len_buf=self._pages.new_zeros(size),
            max_total_num_rows=size,  # as many as sequences, which gives the tile for one row
        )
        # A schedule has 13 bytes a job and 8 a row. The default for it is 8 MiB, and twice that pinned.
        schedule = self._pages.new_zeros(16 * (self._jobs(size) + size) + 256, dtype=torch.uint8)
        wrapper.reset_workspace_buffer(self._recorded_workspace, schedule)
        return wrapper

    def _tile(self, rows: float) -> int:
        """The queries that FlashInfer gives each job, when a run has so many rows on average."""
        queries = int(rows * self._group + 1e-6)
        return 16 if queries <= 16 else 64 if queries <= 64 or self._head_size >= 256 else _TALLEST_TILE

    def _jobs(self, size: int) -> int:
        """How many a recording launches for each KV head."""
        return -(-size * self._group // self._tile(1)) + size - 1

    def _workspace_bytes(self, queries: int) -> int:
        """For so many partial results of each KV head."""
        return 4 * (queries + self._group) * self._kv_heads * (self._head_size + 1) + 256

    def _new_workspace(self, queries: int) -> Tensor:
        return self._pages.new_zeros(self._workspace_bytes(queries), dtype=torch.uint8)
