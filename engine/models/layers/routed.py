"""A layer's routed experts: their matrices, and what each makes of its copies of the rows."""

from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from spillgate.engine.devices.arena import endless_arena
from spillgate.engine.models.layers.dense import activate, up_projections
from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.parts import ExpertsSpec
from spillgate.engine.models.sites import Site
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import StackPlan, Weights
from spillgate.kernels.types import Matrix, Routes


@dataclass(frozen=True)
class Projection:
    matrices: Matrix  # if the experts are cached, these have no memory
    bias: Tensor | None
    site: Site | None
    in_slots: tuple[Matrix, Tensor] | None = None  # the cache's, and a wave's table

    def __call__(self, step: ForwardBatch, out: Tensor, x: Tensor, starts: Tensor) -> None:
        with step.arena.frame():
            scratch = step.scratch_for(x, self.matrices)
            if self.in_slots:
                step.kernels.slotted_linear(out, x, self.in_slots[0], starts, self.bias, self.in_slots[1], scratch)
            else:
                step.kernels.grouped_linear(out, x, self.matrices, starts, self.bias, scratch)
        if self.site:
            step.adapt(self.site, out, x)


class RoutedExperts:
    def __init__(
        self, spec: ModelSpec, experts: ExpertsSpec, weights: Weights, name: str, layer: int, held: range | None = None
    ) -> None:
        """`held` are the experts to load, if not all. From here on they are numbered from 0."""
        self.held = range(experts.count) if held is None else held
        self.size, self.activation = experts.size, experts.activations.get(layer)
        width, cache, plans = experts.latent_size or spec.hidden_size, weights.expert_cache, list[StackPlan]()

        def stack(modules: tuple[str, ...], outputs: int, inputs: int) -> Projection:
            parts = [{f"{name}.experts.{expert}.{each}": outputs for each in modules} for expert in self.held]
            if cache:
                plans.append(weights.plan_stack(parts, inputs))
            matrices = plans[-1].take(endless_arena().take, len(parts)) if cache else weights.stack(parts, inputs)
            all_parts = {module: outputs for each in parts for module in each}
            bias = weights.bias(all_parts, inputs).view(len(parts), -1) if experts.linear_bias else None
            any_expert = {f"{name}.experts.*.{each}": outputs for each in modules}
            is_exchanged = spec.mesh.exchange.size > 1  # then they get rows whose adapters other ranks have
            site = None if is_exchanged else weights.sites.new(any_expert, inputs, experts=self.held)
            return Projection(matrices, bias, site)

        self.gate_up = stack(up_projections(spec), self.size, width)
        self.down = stack(("down_proj",), width, self.size)
        self._cached = (cache, cache.add(name, self.held, experts.picks, plans)) if cache else None
        # Otherwise rows are another engine's, or their results are on the way before a fault could be told.
        self._can_fail_alone = spec.mesh.exchange.size == spec.mesh.pipeline.size == 1

    def __call__(self, step: ForwardBatch, x: Tensor, routes: Routes, guess: Tensor | None = None) -> Tensor:
        """The outputs of all copies, at `routes.places`. Only the picks need be filled in.

        `guess` is for a cache: the `starts` that the next layer is expected to have.
        """
        step.kernels.group_by_expert(routes, step.batch.rows.live)
        copies = step.arena.take(len(routes.sources), x.shape[1], dtype=x.dtype)
        step.kernels.gather(copies, x, routes.sources, routes.live)
        if step.adapters:
            step = replace(step, adapters=replace(step.adapters, tokens=routes.sources, starts=routes.starts))
        if not self._cached:
            self._project(step, copies, routes.starts, self.gate_up, self.down)
            return copies
        # A wave writes only its own experts' copies, so the result is the same whatever is in the cache.
        cache, layer = self._cached
        users = partial(_users, routes.sources, step.batch.rows.slots) if self._can_fail_alone else None
        for table in cache.waves(step.kernels, layer, routes.starts, len(copies), guess, users):
            if step.adapters:
                step = replace(step, adapters=replace(step.adapters, wave=table))
            both = zip((self.gate_up, self.down), cache.matrices(layer), strict=True)
            self._project(
                step, copies, routes.starts, *(replace(each, in_slots=(slots, table)) for each, slots in both)
            )
        return copies

    def _project(
        self, step: ForwardBatch, copies: Tensor, starts: Tensor, gate_up: Projection, down: Projection
    ) -> None:
        with step.arena.frame():
            raised = step.arena.take(len(copies), gate_up.matrices.outputs, dtype=copies.dtype)
            gate_up(step, raised, copies, starts)
            down(step, copies, activate(step, raised, self.size, starts[-1:], self.activation), starts)


def _users(sources: Tensor, slots: Tensor, copies: slice) -> list[int]:
    return slots[sources[copies]].tolist()
