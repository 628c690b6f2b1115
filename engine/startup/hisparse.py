"""From --hisparse-config to the sizes of hot buffers and pools, and to the group that pages out."""

import logging
import math
from collections import Counter
from dataclasses import dataclass

from spillgate.engine.api import HiSparseStats
from spillgate.engine.config import EngineConfig
from spillgate.engine.errors import StartupError, format_bytes
from spillgate.engine.json_flags import read_json_flag
from spillgate.engine.kv.groups.hisparse import HiSparseGroup, host_pages_for
from spillgate.engine.kv.store import TierLink
from spillgate.engine.models.cache_layout import PageLayout
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.runner.stages import HiSparseCounters
from spillgate.engine.startup.sizing import MOST_PAGES

logger = logging.getLogger(__name__)

_TAIL_PAGES = 2  # that a decoding sequence has besides its hot buffer: one being filled, and one being copied


@dataclass(frozen=True)
class _Flag:
    device_buffer_size: int | None = None


class HiSparse:
    def __init__(self, config: EngineConfig, spec: ModelSpec, longest_draft: int, step_tokens: int) -> None:
        """Refuses what it can before any weights are downloaded."""
        rows = read_json_flag("--hisparse-config", _Flag, config.hisparse_config or {}).device_buffer_size
        if not (selected := spec.selected):
            remedy = "" if spec.latent or spec.compression else "; add --sparse-attention-tokens"
            raise StartupError(f"--hisparse-config needs sparse attention, and {spec.architecture}'s is dense{remedy}")
        ratio, turns = 1, 1
        if compression := spec.compression:  # a page has fewer entries than tokens, and indexers share a source's
            ratio = max(compression.ratios[layer] for layer in compression.indexers)
            turns = max(Counter(map(compression.source_of, compression.indexers)).values())
        least = (1 + longest_draft) * selected
        rows = turns * least + selected if rows is None else rows
        if rows < least:
            drafts = f" for each of {1 + longest_draft} rows, drafts included" if longest_draft else ""
            raise StartupError(
                f"--hisparse-config: device_buffer_size must be at least {least}, not {rows}, "
                f"as one step selects {selected} tokens{drafts}"
            )
        self.hot_rows, self._config, self._selections = rows, config, spec.selections
        self.hot_pages = -(-rows * ratio // config.block_size)  # all that a step selects may be in one rank's stripe
        self._lookahead = 2 * self._pages(step_tokens) + 1
        self._window = max(_TAIL_PAGES, min(self._pages(step_tokens), self.hot_pages // 4))

    def check_host(self, context: int, page_bytes: int, host_bytes: int) -> None:
        if host_bytes == MOST_PAGES * page_bytes:
            logger.warning(
                "The host pool has only %s, as its pages are small; raise --block-size", format_bytes(host_bytes)
            )
        if host_bytes < (
            needed := host_pages_for(self._pages(context), self._config.has_tiers_below_host) * page_bytes
        ):
            gib = math.ceil(needed / 2**30 * 1e4) / 1e4
            raise StartupError(
                f"--hisparse-config needs a host pool that holds one context of {context} tokens, "
                f"{format_bytes(needed)}; set --kv-offloading-size to at least {gib}, or lower --max-model-len"
            )

    def split(self, pages: int, paged: int, kept: int, context: int, on_host: int) -> tuple[int, int]:
        """Share out `pages`, each `paged` bytes of rows and `kept` of the rest, so that contexts fill both at once."""
        budget, least, full = pages * (paged + kept), self.hot_pages + self._window + 1, self._pages(context)
        ratio = max(1, full / (self.hot_pages + _TAIL_PAGES))
        # Each page of the index needs a page of rows, on the device or on the host.
        if self._config.num_gpu_blocks_override:
            kept_pages = min(max(full, int(pages * ratio)), pages + on_host, MOST_PAGES)
        else:
            balanced = min(int(budget / (paged / ratio + kept)), pages + on_host * paged // (paged + kept), MOST_PAGES)
            kept_pages = max(1, min(max(full, balanced), (budget - least * paged) // kept))
            pages = min((budget - kept_pages * kept) // paged, MOST_PAGES)
        if pages < least:
            enough = -(-(least * paged + full * kept) // (paged + kept)) * (paged + kept)
            raise StartupError(
                f"the KV pool is too small for a hot buffer of {self.hot_rows} rows: it needs {least} pages of rows; "
                f"give it --kv-cache-memory-bytes {enough} or more, which also holds one context's index"
            )
        return pages, kept_pages

    def pages_to_decode(self, context: int) -> int:
        """How many pages of rows a sequence of `context` tokens keeps on the device when room is short."""
        return min(self._pages(context), self.hot_pages + _TAIL_PAGES)

    def build(self, link: TierLink, layout: PageLayout, hisparse_counters: HiSparseCounters) -> HiSparseGroup:
        self._group = HiSparseGroup(link, layout.page_size, self.hot_pages, self._window, self._lookahead)
        self._tally, self._row_bytes = hisparse_counters, layout.row_bytes
        return self._group

    def stats(self) -> HiSparseStats:
        totals, host = self._tally.totals, self._group.host
        resident, hits, misses = totals.sum(0)[:3].tolist()
        return HiSparseStats(
            resident_hits=resident,
            cache_hits=hits,
            cache_misses=misses,
            host_to_device_bytes=int(totals[:, 2] @ self._selections) * self._row_bytes,
            host_usage=1 - host.available / host.size,
            pending_page_transfers=self._group.link.backlog,
        )

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self._config.page_size)
