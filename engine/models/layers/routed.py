"""A layer's routed experts: their matrices, and what each makes of its copies of the rows."""

from dataclasses import dataclass, replace

from torch import Tensor

from spillgate.engine.models.layers.dense import activate, up_projections
from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.parts import ExpertsSpec
from spillgate.engine.models.sites import Site
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.types import Matrix, Routes


@dataclass(frozen=True)
class Projection:
    matrices: Matrix
    bias: Tensor | None
    site: Site | None

    def __call__(self, step: ForwardBatch, out: Tensor, x: Tensor, starts: Tensor) -> None:
        with step.arena.frame():
            step.kernels.grouped_linear(out, x, self.matrices, starts, self.bias, step.scratch_for(x, self.matrices))
        if self.site:
            step.adapt(self.site, out, x)


class RoutedExperts:
    def __init__(
        self, spec: ModelSpec, experts: ExpertsSpec, weights: Weights, name: str, layer: int, held: range | None = None
    ) -> None:
        """`held` are the experts to load, if not all. From here on they are numbered from 0."""
        self.held = range(experts.count) if held is None else held
        self.size, self.activation = experts.size, experts.activations.get(layer)
        width = experts.latent_size or spec.hidden_size

        def stack(modules: tuple[str, ...], outputs: int, inputs: int) -> Projection:
            parts = [{f"{name}.experts.{expert}.{each}": outputs for each in modules} for expert in self.held]
            matrices, all_parts = weights.stack(parts, inputs), {module: outputs for each in parts for module in each}
            bias = weights.bias(all_parts, inputs).view(len(parts), -1) if experts.linear_bias else None
            any_expert = {f"{name}.experts.*.{each}": outputs for each in modules}
            has_all = len(self.held) == experts.count  # else ranks would lay an adapter out in unlike ways
            site = weights.sites.new(any_expert, inputs, experts=self.held) if has_all else None
            return Projection(matrices, bias, site)

        self.gate_up = stack(up_projections(spec), self.size, width)
        self.down = stack(("down_proj",), width, self.size)

    def __call__(self, step: ForwardBatch, x: Tensor, routes: Routes) -> Tensor:
        """The outputs of all copies, at `routes.places`. Only the picks need be filled in."""
        step.kernels.group_by_expert(routes, step.batch.rows.live)
        copies = step.arena.take(len(routes.sources), x.shape[1], dtype=x.dtype)
        step.kernels.gather(copies, x, routes.sources, routes.live)
        if step.adapters:
            step = replace(step, adapters=replace(step.adapters, tokens=routes.sources, starts=routes.starts))
        self.run(step, copies, routes.starts)
        return copies

    def run(self, step: ForwardBatch, copies: Tensor, starts: Tensor) -> None:
        """In place. `starts` says where each held expert's copies begin, from 0, and last how many are real."""
        with step.arena.frame():
            raised = step.arena.take(len(copies), self.gate_up.matrices.outputs, dtype=copies.dtype)
            self.gate_up(step, raised, copies, starts)
            self.down(step, copies, activate(step, raised, self.size, starts[-1:], self.activation), starts)
