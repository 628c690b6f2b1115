"""The kernels of a mixture of experts."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from spillgate.kernels.interface import Kernels
from spillgate.kernels.types import Matrix, Router, Routes


class ReferenceExperts(Kernels):
    def pick_experts(self, routes: Routes, logits: Tensor, router: Router, live: Tensor) -> None:
        rows = slice(int(live))
        scores = logits[rows].sigmoid() if router.sigmoid else logits[rows].softmax(-1)
        if router.root_softplus:
            scores = torch.nn.functional.softplus(logits[rows]).sqrt()
        merits = (scores if router.bias is None else scores + router.bias).nan_to_num(torch.finfo().min)
        if router.open_groups < router.groups:
            grouped = merits.unflatten(1, (router.groups, -1))
            closed = _ranked(grouped.topk(2).values.sum(-1))[:, router.open_groups :]
            merits = grouped.scatter(1, closed[..., None].expand(-1, -1, grouped.shape[2]), -math.inf).flatten(1)
        picks = routes.picks[rows].long() if router.given else _ranked(merits)[:, : routes.picks.shape[1]]
        shares = scores.gather(1, picks)
        if router.normalize:
            shares /= shares.sum(-1, keepdim=True) + 1e-20
        if router.gains is not None:
            shares *= router.gains[picks]
        routes.picks[rows], routes.shares[rows] = picks, shares * router.scale

    def group_by_expert(self, routes: Routes, live: Tensor) -> None:
        picks = routes.picks[: int(live)]
        experts, order = picks.flatten().sort(stable=True)
        routes.sources[: len(order)] = order // picks.shape[1]
        routes.places[: len(picks)] = order.argsort().view_as(picks)
        routes.starts[:] = torch.searchsorted(experts, torch.arange(len(routes.starts)).to(experts))

    def grouped_linear(
        self,
        out: Tensor,
        x: Tensor,
        weights: Matrix,
        starts: Tensor,
        bias: Tensor | None = None,
        scratch: Tensor | None = None,
    ) -> None:
        for expert, (start, end) in enumerate(pairwise(starts.tolist())):
            if start < end:
                added, live = None if bias is None else bias[expert], starts.new_tensor([end - start])
                self.linear(out[start:end], x[start:end], weights[expert], added, live)

    def combine_experts(self, out: Tensor, x: Tensor, shared: Tensor | None, routes: Routes, live: Tensor) -> None:
        rows = slice(int(live))
        made = routes.picks[rows, :, None] < len(routes.starts) - 1
        total = (x[routes.places[rows]].where(made, 0) * routes.shares[rows, :, None]).sum(1)
        out[rows] = total if shared is None else total + shared[rows]


def _ranked(values: Tensor) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)
