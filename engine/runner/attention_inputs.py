"""Ties a model to a buffer of inputs and to its KV pools."""

from dataclasses import replace
from functools import partial
from typing import cast

from torch import Tensor

from spillgate.engine.devices.arena import Arena
from spillgate.engine.models.cache_layout import PageLayout, StateLayout
from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.stripes import striped
from spillgate.engine.runner import tails
from spillgate.engine.runner.graphs import GraphPool, Stage
from spillgate.engine.runner.inputs import HostBatch, Inputs
from spillgate.kernels.adapters import Adapters
from spillgate.kernels.interface import Kernels, Replay
from spillgate.kernels.types import AttentionPlan, HotBuffers, Launch, PagedIndex, PagedKV, PagedState

_FEWEST_DECODES = 32  # rows; with drafts, even a few sequences have so many


class AttentionInputs:
    def __init__(
        self, spec: ModelSpec, inputs: Inputs, slot_table: Tensor, pools: dict[int, tuple[PageLayout, Tensor]]
    ) -> None:
        """`pools` has the model's own cache groups, by their numbers among all groups."""
        self._kinds, self._inputs, self._slot_table = spec.attention_groups, inputs, slot_table
        self._stripes = spec.mesh.decode_context
        self.caches: dict[int, list[PagedKV]] = {}
        self.adapters: Adapters | None = None
        self._indexes: list[PagedIndex] = []
        self._hot: list[HotBuffers] = []
        self._states: list[PagedState] = []
        self._skipped = 0
        for group, (layout, pool) in pools.items():
            if isinstance(layout, StateLayout):
                self._states = layout.state_views(pool, inputs["sources"], inputs["targets"])
                continue
            for view in layout.layer_views(pool, inputs.page_starts(group), inputs.pages):
                if isinstance(view, PagedKV):
                    self.caches.setdefault(group, []).append(view)
                else:
                    self._indexes.append(view)

    def reach_host(self, group: int, layout: PageLayout, pool: Tensor, hot: list[HotBuffers]) -> None:
        """Let a group's rows be read from its host pool."""
        twins = layout.layer_views(pool, self._inputs.page_starts(group), self._inputs.pages)
        self.caches[group] = [
            replace(kv, host=cast(PagedKV, twin)) for kv, twin in zip(self.caches[group], twins, strict=True)
        ]
        self._hot = hot

    def allow_recomputing(self, *, rebuilds_windows: bool) -> None:
        """Rows that are computed again after a hit fill empty windows. Other groups have them, in shared pages."""
        starts, stops = self._inputs["recompute_starts"], self._inputs["recompute_stops"]
        for layers in self.caches.values():
            rebuilt = rebuilds_windows and layers[0].window
            layers[:] = [replace(kv, seen_from=starts) if rebuilt else replace(kv, stored_from=stops) for kv in layers]

    def step(self, kernels: Kernels, arena: Arena, rows: int) -> ForwardBatch:
        inputs = self._inputs
        return ForwardBatch(
            striped(kernels, arena, self._stripes),
            arena,
            inputs.batch(rows),
            self._slot_table,
            list(self.caches.values()),
            drafts=inputs["drafts"][:rows],
            order=inputs.order[:rows],
            past_first=inputs["past_first"][:rows],
            places=inputs.samples(rows)[1],
            indexes=self._indexes,
            states=self._states,
            hot=self._hot,
            is_long=inputs["is_long"],
            shifts=inputs.shifts,
            tail=tails.view(inputs.__getitem__, rows, self._skipped) if inputs.skips else None,
            adapters=self.adapters,
        )

    def record(self, graphs: GraphPool, kernels: Kernels, stage: Stage, batch: HostBatch, sizes: list[int]) -> None:
        """`batch`, of one token, must be on the device."""
        most_decodes = max(_FEWEST_DECODES, len(self._slot_table))
        last_for_decodes = min((rows for rows in sizes if rows >= most_decodes), default=max(sizes))
        for rows in sizes:
            for launch in [Launch.RECORDED] + [Launch.DECODES] * (kernels.records_decodes and rows <= last_for_decodes):
                self.prepare_attention(kernels, batch, rows, launch)
                graphs.record(kernels, stage, rows, launch)

    def prepare(
        self, graphs: GraphPool, kernels: Kernels, stage: Stage, batch: HostBatch, most: int
    ) -> tuple[Replay, int | None]:
        """What runs the stage once `batch` is uploaded, and the size of its recording if it has one.

        The stage has buffers for `most` rows.
        """
        bind = partial(self._bind, graphs, kernels, stage, batch, most)
        if agree := graphs.agree:
            return lambda: bind(agree(stage, batch.tokens))[0](), graphs.bucket(stage, batch.tokens)
        return bind(None)

    def _bind(
        self, graphs: GraphPool, kernels: Kernels, stage: Stage, batch: HostBatch, most: int, agreed: int | None
    ) -> tuple[Replay, int | None]:
        launch, needed = kernels.launch_for(batch.row_starts, batch.lengths), agreed or batch.tokens
        if launch is Launch.DECODES and not graphs.bucket(stage, needed, launch):
            launch = Launch.RECORDED
        if not (bucket := graphs.bucket(stage, needed, launch)):
            launch = Launch.EAGER
        rows = bucket or agreed or min(most, batch.tokens + -batch.tokens % kernels.row_multiple)
        plans, replay = self._plans(batch, rows, launch), graphs.prepare(kernels, stage, rows, launch)

        # cuBLAS computes padding too, so a tail's buffers are cut to size where no recording or peer has fixed it.
        skipped = 0 if bucket or agreed else batch.skipped - batch.skipped % kernels.row_multiple

        def run() -> None:
            for plan in plans:
                kernels.prepare_attention(plan)
            self._skipped = skipped
            replay()
            self._skipped = 0

        return run, bucket

    def run(self, graphs: GraphPool, kernels: Kernels, stage: Stage, batch: HostBatch, most: int) -> None:
        self.prepare(graphs, kernels, stage, batch, most)[0]()

    def prepare_attention(self, kernels: Kernels, batch: HostBatch, rows: int, launch: Launch) -> None:
        for plan in self._plans(batch, rows, launch):
            kernels.prepare_attention(plan)

    def _plans(self, batch: HostBatch, rows: int, launch: Launch) -> list[AttentionPlan]:
        plans = []
        for (group, layers), kind in zip(self.caches.items(), self._kinds, strict=bool(self._kinds)):
            tables = batch.row_starts, batch.page_starts[group], batch.lengths
            plans.append(AttentionPlan(rows, launch, kind.heads, kind.scale, kind.cap, layers[0], *tables))
        return plans
