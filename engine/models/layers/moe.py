"""A dropless mixture of experts: each row is copied once for each of its picks, and the copies are sorted by expert."""

import torch
from torch import Tensor

from spillgate.engine.models.layers.dense import GatedMlp, Linear
from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.parts import ExpertsSpec
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.types import Matrix, Router, Routes


class Experts:
    def __init__(self, spec: ModelSpec, experts: ExpertsSpec, weights: Weights, name: str, layer: int) -> None:
        self.count, self.picks, self.size = experts.count, experts.picks, experts.size
        self.activation, router = experts.activations.get(layer), f"{name}.gate"
        self.scorer = Linear(weights, {router: self.count}, spec.hidden_size, experts.linear_bias, least_bits=16)
        bias = None
        if experts.biased:
            bias = weights.vector({router: self.count}, "e_score_correction_bias", torch.float32)
        self.router = Router(
            experts.sigmoid, bias, experts.groups, experts.open_groups, experts.normalize, experts.scale
        )

        def stack(modules: tuple[str, ...], outputs: int, inputs: int) -> tuple[Matrix, Tensor | None]:
            parts = [{f"{name}.experts.{expert}.{each}": outputs for each in modules} for expert in range(self.count)]
            matrices, all_parts = weights.stack(parts, inputs), {module: outputs for each in parts for module in each}
            return matrices, weights.bias(all_parts, inputs).view(self.count, -1) if experts.linear_bias else None

        self.gate_up, self.gate_up_bias = stack(("gate_proj", "up_proj"), self.size, spec.hidden_size)
        self.down, self.down_bias = stack(("down_proj",), spec.hidden_size, self.size)
        self.shared = self.shared_gate = None
        if experts.shared_size:
            shared = f"{name}.shared_experts"
            self.shared = GatedMlp(spec, weights, shared, experts.shared_size, spec.activations.get(layer))
        if experts.shared_gate:
            gate = {f"{name}.shared_expert_gate": 1}
            self.shared_gate = Linear(weights, gate, spec.hidden_size, bias=False, least_bits=16)

    def __call__(self, step: ForwardBatch, x: Tensor) -> None:
        kernels, take, live = step.kernels, step.arena.take, step.batch.rows.live
        logits, routes = (
            take(len(x), self.count, dtype=torch.float32),
            Routes.take(take, len(x), self.picks, self.count),
        )
        self.scorer(step, x, out=logits)
        kernels.pick_experts(routes, logits, self.router, live)
        kernels.group_by_expert(routes, live)
        copies = take(len(routes.sources), x.shape[1], dtype=x.dtype)
        kernels.gather(copies, x, routes.sources, routes.live)
        with step.arena.frame():
            gate_up, gated = (take(len(copies), size, dtype=x.dtype) for size in (2 * self.size, self.size))
            _multiply(step, gate_up, copies, self.gate_up, routes, self.gate_up_bias)
            kernels.gated_silu(gated, gate_up, routes.live, self.activation)
            _multiply(step, copies, gated, self.down, routes, self.down_bias)
        if self.shared:
            gates = self.shared_gate(step, x) if self.shared_gate else None
            self.shared(step, x)
            if gates is not None:
                kernels.gate(x, gates, live)
        kernels.combine_experts(x, copies, x if self.shared else None, routes, live)


def _multiply(step: ForwardBatch, out: Tensor, x: Tensor, weights: Matrix, routes: Routes, bias: Tensor | None) -> None:
    with step.arena.frame():
        step.kernels.grouped_linear(out, x, weights, routes.starts, bias, step.scratch_for(x, weights))
