"""Pipeline parallelism: a stage of the decoder, which holds a run of its layers and passes the residual stream on.

Stages are numbered from the end, so that the ranks which sample and draft are those beside the scheduler.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

from torch import Tensor

from spillgate.engine.errors import StartupError
from spillgate.engine.models.cache_layout import PageLayout
from spillgate.engine.models.decoder import Decoder, Stack
from spillgate.engine.models.layers.embedding import load_vocabulary
from spillgate.engine.models.model import AuxOutputs, ForwardBatch
from spillgate.engine.models.parts import LayerSpec, Role
from spillgate.engine.models.sharding import ShardedDim
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.formats import KVFormat
from spillgate.kernels.types import Matrix

T = TypeVar("T")

_FLAG = "--pipeline-parallel-size"


def stage_layers(spec: ModelSpec) -> list[range]:
    """Those of each stage. The last has the head too, so it is the first to get one fewer."""
    if fault := _unfit(spec):
        raise StartupError(f"{_FLAG} does not apply: {spec.architecture} {fault}")
    count, sharing = spec.mesh.pipeline.size, spec.sparsity.sharing_layers if spec.sparsity else ()
    allowed = [  # a layer stays with those whose KV or selection it reads
        cut
        for cut in range(1, spec.layers)
        if cut not in sharing and not any(source < cut <= reader for reader, source in spec.kv_sources.items())
    ]
    if len(allowed) < count - 1:
        raise StartupError(f"{_FLAG} is {count}, but {spec.architecture}'s layers make {len(allowed) + 1} at most")
    cuts = [0]
    for left in range(count - 1, 0, -1):
        even = cuts[-1] - (spec.layers - cuts[-1]) // -(left + 1)
        candidates = [cut for cut in allowed[: len(allowed) - left + 1] if cut > cuts[-1]]
        cuts.append(min((abs(cut - even), cut) for cut in candidates)[1])
    return [range(*each) for each in pairwise([*cuts, spec.layers])][::-1]


def _unfit(spec: ModelSpec) -> str | None:
    if not spec.native:
        return "would run on transformers' modules"
    if spec.compression:
        return "has compressed attention"
    return "has an embedding for each layer" if spec.layer_input_size else None


def _share(layers: list[LayerSpec], stages: list[range], ours: int) -> ShardedDim:
    """Of a cache group's layers."""
    most = max(sum(layer.number in stage for layer in layers) for stage in stages)
    firsts = [sum(layer.number < stage.start for layer in layers) for stage in stages]
    return ShardedDim(most, len(layers), [min(first, len(layers) - most) for first in firsts], ours)


class StageDecoder(Decoder):
    def _load(self, weights: Weights) -> None:
        spec, self._axis = self.spec, self.spec.mesh.pipeline
        stages = stage_layers(spec)
        self._held, self.is_last = stages[self._axis.rank], not self._axis.rank
        self._shares = {cache: _share(layers, stages, self._axis.rank) for cache, layers in spec.cache_groups.items()}
        names = [f"model.layers.{layer}" for layer in self._held]
        self.stack = Stack(spec, weights, names, "model.norm", first=self._held.start)

        def table(name: str, is_ours: bool) -> Matrix:
            ours = weights if is_ours else weights.elsewhere()
            return load_vocabulary(ours, spec.shard, name, spec.vocab_size, spec.hidden_size)

        is_lent = spec.tied_embeddings or spec.lends_embedding
        self.embedding = table("model.embed_tokens", not self._held.start or (self.is_last and is_lent))
        self.head = self.embedding if spec.tied_embeddings else table("lm_head", self.is_last)

    def cache_groups(self, page_size: int, format: KVFormat) -> list[PageLayout]:
        """Every stage's page is as large as the largest, so that all number their pages alike."""
        layouts = zip(super().cache_groups(page_size, format), self._shares.values(), strict=True)
        return [replace(layout, layers=share) for layout, share in layouts]

    def forward(self, step: ForwardBatch, hidden: Tensor, aux: AuxOutputs = ()) -> None:
        """What a drafter reads of earlier layers travels with the stream."""
        residual, held = step.arena.take(*hidden.shape, dtype=hidden.dtype), self._held
        if held.start:
            earlier = [out for layer, out in aux if layer < held.start]
            step.kernels.call(self._receive, step.batch.rows.live, residual, *earlier)
        else:
            self._embed(step, residual)
        reached = [(layer, out) for layer, out in aux if layer < held.stop or self.is_last]
        self.stack(self._as_whole(step), residual, hidden, [each for each in reached if each[0] >= held.start])
        if not self.is_last:
            step.kernels.call(self._send, step.batch.rows.live, residual, *(out for _, out in reached))

    def _as_whole(self, step: ForwardBatch) -> ForwardBatch:
        """Layers look for their caches by their places in the whole model. Other stages' places hold anything."""

        def placed(role: Role, *groups: Sequence[T]) -> list[list[T]]:
            shares = [share for cache, share in self._shares.items() if cache.role is role]
            return [[ours[0]] * share.start + [*ours] for ours, share in zip(groups, shares, strict=False)] or [[]]

        (indexes,), (states,) = placed(Role.INDEX, step.indexes), placed(Role.STATE, step.states)
        return replace(step, caches=placed(Role.ATTENTION, *step.caches), indexes=indexes, states=states)

    def _send(self, live: Tensor, *streams: Tensor) -> None:
        for each in streams:
            self._axis.send_to(each, self._axis.rank - 1, live)

    def _receive(self, live: Tensor, *streams: Tensor) -> None:
        for each in streams:
            self._axis.receive_from(each, self._axis.rank + 1, live)
