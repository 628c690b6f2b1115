"""A dropless mixture of experts: each row is copied once for each of its picks, and the copies are sorted by expert."""

import torch
from torch import Tensor

from spillgate.engine.models.blocks import GatedMlp, Step
from spillgate.engine.models.spec import ExpertsSpec, ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.interface import Matrix, Router, Routes


def load_feed_forward(spec: ModelSpec, weights: Weights, layer: str) -> "GatedMlp | Experts":
    """`layer` is a name that ends in the layer's number, which for an MTP layer is past the model's last."""
    if spec.experts and int(layer.rpartition(".")[2]) not in spec.experts.dense_layers:
        return Experts(spec, spec.experts, weights, f"{layer}.{spec.experts.names.block}")
    return GatedMlp(spec, weights, f"{layer}.mlp")


class Experts:
    def __init__(self, spec: ModelSpec, experts: ExpertsSpec, weights: Weights, name: str) -> None:
        self.count, self.picks, self.size = experts.count, experts.picks, experts.size
        router = f"{name}.{experts.names.router}"
        self.scorer = weights.matrix({router: self.count}, spec.hidden_size, least_bits=16)
        bias = None
        if experts.biased:
            bias = weights.vector({router: self.count}, "e_score_correction_bias", torch.float32)
        self.router = Router(
            experts.sigmoid, bias, experts.groups, experts.open_groups, experts.normalize, experts.scale
        )

        def stack(modules: tuple[str, ...], outputs: int, inputs: int) -> Matrix:
            if experts.names.stacked:
                return weights.stored_stack(f"{name}.{modules[0]}", self.count, outputs, inputs)
            each = [f"{name}.experts.{expert}" for expert in range(self.count)]
            parts = [{f"{expert}.{module}": outputs // len(modules) for module in modules} for expert in each]
            return weights.stack(parts, inputs)

        self.gate_up = stack(experts.names.gate_up, 2 * self.size, spec.hidden_size)
        self.down = stack((experts.names.down,), spec.hidden_size, self.size)
        self.shared = None
        if experts.shared_size:
            self.shared = GatedMlp(spec, weights, f"{name}.shared_experts", experts.shared_size)

    def __call__(self, step: Step, x: Tensor) -> None:
        kernels, take, live = step.kernels, step.arena.take, step.batch.rows.live
        logits, routes = (
            take(len(x), self.count, dtype=torch.float32),
            Routes.take(take, len(x), self.picks, self.count),
        )
        kernels.linear(logits, x, self.scorer, None, live)
        kernels.pick_experts(routes, logits, self.router, live)
        kernels.group_by_expert(routes, live)
        copies = take(len(routes.sources), x.shape[1], dtype=x.dtype)
        kernels.gather(copies, x, routes.sources, routes.live)
        with step.arena.frame():
            gate_up, gated = (take(len(copies), size, dtype=x.dtype) for size in (2 * self.size, self.size))
            kernels.grouped_linear(gate_up, copies, self.gate_up, routes.starts)
            kernels.gated_silu(gated, gate_up, routes.live)
            kernels.grouped_linear(copies, gated, self.down, routes.starts)
        if self.shared:
            self.shared(step, x)
        kernels.combine_experts(x, copies, x if self.shared else None, routes, live)
