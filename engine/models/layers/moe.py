"""A dropless mixture of experts: each row is copied once for each of its picks, and the copies are sorted by expert."""

from dataclasses import replace

import torch
from torch import Tensor

from spillgate.engine.models.layers.dense import Linear, Mlp, load_norm, unit_norm
from spillgate.engine.models.layers.divided import divide
from spillgate.engine.models.layers.routed import RoutedExperts
from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.parts import ExpertsSpec
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.types import Router, Routes


class Experts:
    def __init__(self, spec: ModelSpec, experts: ExpertsSpec, weights: Weights, name: str, layer: int) -> None:
        self.count, self.picks, router = experts.count, experts.picks, f"{name}.gate"
        self.scorer = Linear(weights, {router: self.count}, spec.hidden_size, experts.linear_bias, least_bits=16)
        bias = self.picks_by_token = None
        if layer in experts.hashed_layers:
            self.picks_by_token = weights.indices(f"{router}.tid2eid", (spec.vocab_size, self.picks), self.count)
        elif experts.biased:
            bias = weights.vector({router: self.count}, "e_score_correction_bias", torch.float32)
        gains = weights.vector({router: self.count}, "per_expert_scale", torch.float32) if experts.gains else None
        self.router = Router(
            experts.sigmoid, bias, experts.groups, experts.open_groups, experts.normalize, experts.scale, gains
        )
        self.router = replace(self.router, root_softplus=experts.root_softplus, given=layer in experts.hashed_layers)
        self.weighs_inputs, width = experts.weighs_inputs, experts.latent_size or spec.hidden_size
        self.divided = divide(spec, experts, weights, name, layer)
        self.routed = self.divided.routed if self.divided else RoutedExperts(spec, experts, weights, name, layer)
        self._next: Experts | None = None  # with a cache, the next layer's
        if cache := weights.expert_cache:
            if isinstance(cache.last_block, Experts):
                cache.last_block._next = self
            cache.last_block = self
        self.shared = self.shared_gate = None
        if experts.shared_size:
            shared = f"{name}.shared_experts"
            self.shared = Mlp(spec, weights, shared, experts.shared_size, spec.activations.get(layer))
        if experts.shared_gate:
            gate = {f"{name}.shared_expert_gate": 1}
            self.shared_gate = Linear(weights, gate, spec.hidden_size, bias=False, least_bits=16)
        self.narrow = self.widen = None
        if experts.latent_size:
            self.narrow = Linear(weights, {f"{name}.fc1_latent_proj": width}, spec.hidden_size, bias=False)
            self.widen = Linear(weights, {f"{name}.fc2_latent_proj": spec.hidden_size}, width, bias=False)
            self._any_norm = unit_norm(spec, weights, spec.hidden_size)

    def __call__(self, step: ForwardBatch, x: Tensor, scored: Tensor | None = None) -> None:
        """`scored` is what the router sees, if that is not `x`."""
        kernels, take, live = step.kernels, step.arena.take, step.batch.rows.live
        logits, routes = self._route(step, x if scored is None else scored, self.picks)
        guess = self._next._guess(step, x if scored is None else scored) if self._next else None
        given = self.narrow(step, x) if self.narrow else x
        if self.weighs_inputs:  # each row is combined with nothing but itself; then its one share becomes the whole
            given = take(*x.shape, dtype=x.dtype)
            kernels.combine_experts(given, x, None, replace(routes, places=step.order[: len(x)].unsqueeze(1)), live)
            kernels.pick_experts(routes, logits, replace(self.router, normalize=True), live)
        if self.divided:
            copies, routes = self.divided(step, given, routes, guess)
        else:
            copies = self.routed(step, given, routes, guess)
        if self.shared:
            gates = self.shared_gate(step, x) if self.shared_gate else None
            self.shared(step, x)
            if gates is not None:
                kernels.gate(x, gates, live)
        if self.widen:
            kernels.combine_experts(given, copies, None, routes, live)
            routed = self.widen(step, given)
            kernels.add_rms_norm(routed, x, routed, self._any_norm, live)  # for its sum alone
        else:
            kernels.combine_experts(x, copies, x if self.shared else None, routes, live)

    def _route(self, step: ForwardBatch, x: Tensor, picks: int) -> tuple[Tensor, Routes]:
        logits = self.scorer(step, x, out=step.arena.take(len(x), self.count, dtype=torch.float32))
        routes = Routes.take(step.arena.take, len(x), picks, self.count)
        if self.picks_by_token is not None:
            step.kernels.look_up_tokens(routes.picks, self.picks_by_token, step.slot_table, step.batch.rows)
        step.kernels.pick_experts(routes, logits, self.router, step.batch.rows.live)
        return logits, routes

    def _guess(self, step: ForwardBatch, earlier: Tensor) -> Tensor:
        """The held experts' `starts`, from the layer before's rows. The last picks are too often wrong to load for."""
        _, routes = self._route(step, earlier, self.picks - (0 if self.router.given else self.picks // 4))
        step.kernels.group_by_expert(routes, step.batch.rows.live)
        return routes.starts[self.routed.held.start : self.routed.held.stop + 1]


class MlpAndExperts:
    """Gemma 4's two feed-forward blocks, side by side. Both read the residual stream, through norms of their own."""

    def __init__(self, spec: ModelSpec, weights: Weights, name: str, mlp: Mlp, experts: Experts) -> None:
        self._mlp, self._experts, self._shard = mlp, experts, spec.shard
        self._router_norm = load_norm(spec, weights, f"{name}.router_norm", scale=spec.hidden_size**-0.5)
        self._before_experts, self._after_mlp, self._after_experts, self._after_both = (
            load_norm(spec, weights, f"{name}.{side}_feedforward_layernorm{number}")
            for side, number in (("pre", "_2"), ("post", "_1"), ("post", "_2"), ("post", ""))
        )

    def __call__(self, step: ForwardBatch, residual: Tensor, hidden: Tensor) -> None:
        norm, live = step.kernels.add_rms_norm, step.batch.rows.live
        scored, routed = (step.arena.take(*hidden.shape, dtype=hidden.dtype) for _ in range(2))
        norm(scored, residual, None, self._router_norm, live)
        norm(routed, residual, None, self._before_experts, live)
        with step.arena.frame():
            self._mlp(step, hidden)
        self._experts(step, routed, scored)
        for update, after in (hidden, self._after_mlp), (routed, self._after_experts):
            step.all_reduce(update, self._shard)
            norm(update, update, None, after, live)
        norm(hidden, routed, hidden, self._after_both, live)
