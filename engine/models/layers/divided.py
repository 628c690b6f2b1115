"""Expert parallelism: each rank holds some of a layer's routed experts, whole.

Tensor-parallel ranks have the same rows, so each runs its own experts and leaves its part of the sum. Ranks that
have different rows gather them all first, and hand back what their experts made of them.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from spillgate.engine.errors import StartupError
from spillgate.engine.models.layers.routed import RoutedExperts
from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.parts import ExpertsSpec
from spillgate.engine.models.sharding import ShardedDim
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.tracing import Call
from spillgate.kernels.types import Routes

GATHERED_ROWS = 8192  # at a time, since the arena needs room for all of them picking this rank's experts


def divide(spec: ModelSpec, experts: ExpertsSpec, weights: Weights, name: str, layer: int) -> "DividedExperts | None":
    if (ranks := spec.mesh.expert.size) == 1:
        return None
    if experts.count < ranks:
        raise StartupError(f"--enable-expert-parallel cannot give each of {ranks} ranks one of {experts.count} experts")
    kind = ExchangedExperts if spec.mesh.exchange.size > 1 else DividedExperts
    return kind(spec, experts, weights, name, layer)


class DividedExperts:
    def __init__(self, spec: ModelSpec, experts: ExpertsSpec, weights: Weights, name: str, layer: int) -> None:
        share = spec.mesh.expert.cut(experts.count)
        assert isinstance(share, ShardedDim)
        self._share, self._picks = share, experts.picks
        self.routed = RoutedExperts(spec, experts, weights, name, layer, range(share.start, share.start + share))

    def __call__(
        self, step: ForwardBatch, x: Tensor, routes: Routes, guess: Tensor | None = None
    ) -> tuple[Tensor, Routes]:
        """Outputs, and the routes to combine them by. Those of `routes` need only the picks and their shares."""
        ours = replace(Routes.take(step.arena.take, len(x), self._picks, int(self._share)), shares=routes.shares)
        step.kernels.call(self._renumber, ours.picks, routes.picks)
        return self.routed(step, x, ours, guess), ours

    def _renumber(self, out: Tensor, picks: Tensor) -> None:
        """From this rank's first expert. A pick of any other, or of none, becomes the count of those held."""
        share = self._share
        overlap = share.overlap(share.rank)
        torch.sub(picks, share.start + overlap, out=out).remainder_(share.whole + 1)
        (out.add_(overlap) if overlap else out).clamp_(max=int(share))


class ExchangedExperts(DividedExperts):
    """All ranks of the exchange must call this together, with buffers of one length."""

    def __init__(self, spec: ModelSpec, experts: ExpertsSpec, weights: Weights, name: str, layer: int) -> None:
        super().__init__(spec, experts, weights, name, layer)
        mesh, share = spec.mesh, self._share
        self._peers, self._width = mesh.exchange, experts.latent_size or spec.hidden_size
        self._dtype = weights.activation_dtype
        self._none, self._all = (weights.constant(torch.tensor([rows], dtype=torch.int32)) for rows in (0, 2**24))
        # The peer that holds each expert. Past the last are those of other tensor-parallel ranks, and a pick of none.
        holders = [divmod(expert // share, mesh.tensor.size) for expert in range(share.whole)]
        nobody = self._peers.size
        self._holders = torch.tensor([peer if at == mesh.tensor.rank else nobody for peer, at in holders] + [nobody])

    def __call__(
        self, step: ForwardBatch, x: Tensor, routes: Routes, guess: Tensor | None = None
    ) -> tuple[Tensor, Routes]:
        """Where sizes may vary, each pick's output comes home, to be summed in the order of routing as on one rank.

        A recording would have to send room for every pick to every rank, so there a rank returns its weighted sum.
        """
        take, peers, is_summed = step.arena.take, self._peers.size, self._peers.sends_padding
        each = 1 if is_summed else self._picks
        outputs, back = take(len(x) * each, self._width, dtype=x.dtype), Routes.take(take, len(x), each, peers)
        is_padding = take(len(x), dtype=torch.bool)
        step.kernels.call(self._begin, routes.picks, is_padding, step.order[: len(x)], step.batch.rows.live)
        everyone, most = _with_live(step, self._all), max(1, GATHERED_ROWS // peers)
        for first in range(0, len(x), most):
            part = slice(first, min(first + most, len(x)))
            with step.arena.frame():
                gathered, ours = self._gather(step, x[part], routes.picks[part], routes.shares[part])
                copies = self.routed(everyone, gathered, ours, guess)
                if is_summed:
                    step.kernels.combine_experts(gathered, copies, None, ours, self._all)
                    step.kernels.call(self._peers.reduce_scatter, outputs[part], gathered.unflatten(0, (peers, -1)))
                else:
                    step.kernels.call(self._hand_back, outputs, back, part, routes.picks, copies, ours)
        if is_summed:
            step.kernels.call(_take_whole, back)
            return outputs, replace(back, places=step.order[: len(x), None])
        return outputs, replace(back, shares=routes.shares)

    def serve(self, step: ForwardBatch, rows: int) -> None:
        """For the others alone."""
        with step.arena.frame():
            x = step.arena.take(rows, self._width, dtype=self._dtype)
            self(_with_live(step, self._none), x, Routes.take(step.arena.take, rows, self._picks, self._share.whole))

    def _begin(self, picks: Tensor, is_padding: Tensor, order: Tensor, live: Tensor) -> None:
        picks.masked_fill_(torch.ge(order, live, out=is_padding)[:, None], self._share.whole)

    def _gather(self, step: ForwardBatch, *ours: Tensor) -> tuple[Tensor, Routes]:
        """Every peer's rows with their picks and shares, in one collective."""
        take, rows, peers = step.arena.take, len(ours[0]), self._peers.size
        x = take(peers * rows, self._width, dtype=self._dtype)
        routes = Routes.take(take, peers * rows, self._picks, int(self._share))
        with step.arena.frame():
            size = sum(each.nbytes for each in ours)
            sent, received = take(size, dtype=torch.uint8), take(peers, size, dtype=torch.uint8)
            step.kernels.call(self._trade_rows, (x, routes.picks, routes.shares), ours, sent, received)
        return x, routes

    def _trade_rows(self, outs: tuple[Tensor, ...], ours: tuple[Tensor, ...], sent: Tensor, received: Tensor) -> None:
        torch.cat([each.view(-1).view(torch.uint8) for each in ours], out=sent)
        self._peers.all_gather(received, sent)
        for out, part in zip(outs, received.split([each.nbytes for each in ours], 1), strict=True):
            out.view(len(part), -1).copy_(part.view(out.dtype))
        self._renumber(outs[1], outs[1])

    def _hand_back(self, out: Tensor, back: Routes, part: slice, picks: Tensor, copies: Tensor, ours: Routes) -> None:
        """Both ends list a peer's copies by row and then by pick, so neither need say how many there are."""
        peers, first = self._peers, part.start * self._picks
        is_ours = (ours.picks < self._share).view(peers.size, -1)
        sent = copies.index_select(0, ours.places.view_as(is_ours)[is_ours]).split(is_ours.sum(1).tolist())
        holders = back.picks[part].copy_(self._holders[picks[part]]).view(-1)
        back.places[part].view(-1).copy_(holders.argsort(stable=True).argsort()).add_(first)
        received = out[first : first + len(holders)].split(holders.bincount(minlength=peers.size + 1).tolist())
        peers.trade(received[:-1], sent)
        received[peers.rank].copy_(sent[peers.rank])


def exchanges_in(calls: Iterable[Call]) -> list[tuple[ExchangedExperts, int]]:
    """The layers that a traced step exchanges rows for, and how many."""
    functions = ((call.args[0], call.args[1:]) for call in calls if call.kernel == "call")
    begun = ((each, args) for each, args in functions if getattr(each, "__func__", None) is ExchangedExperts._begin)
    return [(each.__self__, len(args[0])) for each, args in begun]


def _take_whole(routes: Routes) -> None:
    routes.picks.zero_()
    routes.shares.fill_(1)


def _with_live(step: ForwardBatch, live: Tensor) -> ForwardBatch:
    return replace(step, batch=replace(step.batch, rows=replace(step.batch.rows, live=live)))
