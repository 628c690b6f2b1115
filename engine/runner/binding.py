"""Ties a model to a buffer of inputs and to its KV pools."""

from torch import Tensor

from spillgate.engine.arena import Arena
from spillgate.engine.kv.layout import PageLayout
from spillgate.engine.models.blocks import Step
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.runner.graphs import GraphPool, Stage
from spillgate.engine.runner.inputs import HostBatch, Inputs
from spillgate.kernels.interface import AttentionPlan, Kernels


class Binding:
    def __init__(
        self, spec: ModelSpec, inputs: Inputs, slot_table: Tensor, pools: dict[int, tuple[PageLayout, Tensor]]
    ) -> None:
        """`pools` has the model's own cache groups, by their numbers among all groups."""
        self._spec, self._inputs, self._slot_table = spec, inputs, slot_table
        self.caches = {
            group: layout.layer_views(pool, inputs.page_starts(group), inputs.pages)
            for group, (layout, pool) in pools.items()
        }

    def step(self, kernels: Kernels, arena: Arena, rows: int) -> Step:
        inputs = self._inputs
        return Step(
            kernels,
            arena,
            inputs.batch(rows),
            self._slot_table,
            list(self.caches.values()),
            drafts=inputs["drafts"][:rows],
            order=inputs.order[:rows],
            past_first=inputs["past_first"][:rows],
            places=inputs.samples(rows)[1],
        )

    def record(self, graphs: GraphPool, kernels: Kernels, stage: Stage, batch: HostBatch, sizes: list[int]) -> None:
        """`batch`, of one token, must be on the device."""
        for rows in sizes:
            self.prepare_attention(kernels, batch, rows, recorded=True)
            graphs.record(kernels, stage, rows)

    def run(self, graphs: GraphPool, kernels: Kernels, stage: Stage, batch: HostBatch) -> int | None:
        """Returns the size of the recording that ran, if one did."""
        bucket = graphs.bucket(stage, batch.tokens)
        self.prepare_attention(kernels, batch, bucket or batch.tokens, recorded=bool(bucket))
        graphs.run(kernels, stage, batch.tokens)
        return bucket

    def prepare_attention(self, kernels: Kernels, batch: HostBatch, rows: int, recorded: bool) -> None:
        heads, scale = self._spec.heads, self._spec.attention_scale
        for group, layers in self.caches.items():
            tables = batch.row_starts, batch.page_starts[group], batch.lengths
            kernels.prepare_attention(AttentionPlan(rows, recorded, heads, scale, layers[0], *tables))
