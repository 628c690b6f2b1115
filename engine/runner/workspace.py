"""Lays out the buffers of the target and of its drafter, and finds by tracing how much memory they need."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from spillgate.engine.devices.arena import Arena, endless_arena
from spillgate.engine.models.cache_layout import PageLayout, group_of
from spillgate.engine.models.drafters.base import Drafter
from spillgate.engine.models.model import Model
from spillgate.engine.models.parts import Role
from spillgate.engine.pooling.causal import PooledDecoder
from spillgate.engine.runner.drafting import DraftStages
from spillgate.engine.runner.inputs import Capacity
from spillgate.engine.runner.pooled import PooledStages
from spillgate.engine.runner.sharded import ShardedStages
from spillgate.engine.runner.staged import EarlyStages, PipelinedDraftStages
from spillgate.engine.runner.stages import MIN_SCORED_ROWS, Stages
from spillgate.engine.runner.zigzag import ZigzagStages, in_zigzag
from spillgate.kernels.interface import Kernels
from spillgate.kernels.tracing import Call, trace


@dataclass(frozen=True)
class Largest:
    """What the largest step needs, in bytes, and what it launches."""

    buffers: int
    arena: int
    calls: dict[Kernels, list[Call]]

    @property
    def loose(self) -> int:
        """What kernels allocate by themselves. torch keeps a freed block, so two sizes may be held at once."""
        sizes = set()
        for kernels, calls in self.calls.items():
            for x, weights in (call.args[1:3] for call in calls if call.kernel == "grouped_linear"):
                sizes.add(kernels.loose_bytes(len(x), weights, x.dtype))
        return sum(sorted(sizes)[-2:])


@dataclass(frozen=True)
class Workspace:
    model: Model
    kernels: Kernels
    drafter: tuple[Drafter, Kernels] | None
    groups: list[PageLayout]
    capacity: Capacity

    def build(
        self, static: Arena, pools: list[Tensor], host_pool: Tensor | None = None
    ) -> tuple[Stages, DraftStages | None]:
        own = sum(group.role is not Role.DRAFT for group in self.groups)
        aux_layers, aux_size = (self.drafter[0].aux_layers, self.drafter[0].aux_size) if self.drafter else ((), 0)
        kind: type[Stages] = ShardedStages if self.model.spec.shard.size > 1 else Stages
        kind = PooledStages if isinstance(self.model, PooledDecoder) else kind
        pipeline = self.model.spec.mesh.pipeline
        kind = EarlyStages if pipeline.rank else kind
        kind = in_zigzag(kind) if self.model.spec.mesh.prefill_context.size > 1 else kind
        stages = kind(
            self.model, self.capacity, static, self.groups[:own], pools[:own], aux_layers, host_pool, aux_size
        )
        if not self.drafter or pipeline.rank:
            return stages, None
        draft = group_of(self.groups, Role.DRAFT)
        drafting = PipelinedDraftStages if pipeline.size > 1 else DraftStages
        return stages, drafting(*self.drafter, stages, static, self.groups[draft], pools[draft])

    def outline(self, static: Arena) -> tuple[Stages, DraftStages | None]:
        """On pools that have no memory."""
        pools = [endless_arena().take(each.nbytes, dtype=torch.uint8) for each in self.groups]
        host_pool = pools[group_of(self.groups, Role.ATTENTION)] if self.capacity.hot_rows else None
        return self.build(static, pools, host_pool)

    def trace(self) -> Largest:
        static, arena, capacity = endless_arena(), endless_arena(), self.capacity
        stages, drafting = self.outline(static)
        largest = [
            (self.kernels, partial(stages.forward, rows=capacity.tokens)),
            (self.kernels, partial(stages.sample, rows=capacity.samples)),
            (self.kernels, partial(stages.score_prompt, rows=range(min(MIN_SCORED_ROWS, capacity.tokens)))),
        ]
        if isinstance(stages, ZigzagStages):
            largest.append((self.kernels, partial(stages.forward_share, rows=capacity.tokens)))
        if drafting:
            largest += [(drafting.kernels, partial(stage, rows=rows)) for stage, rows in drafting.most_rows.items()]  # type: ignore[call-arg]
        calls: dict[Kernels, list[Call]] = {}
        for kernels, stage in largest:
            with arena.frame():
                calls.setdefault(kernels, []).extend(trace(kernels, partial(stage, arena=arena)))
        return Largest(static.peak, arena.peak, calls)
