"""A check for each kernel of a mixture of experts. A model with no experts has nothing to check."""

from dataclasses import replace

import torch
from torch import Tensor

from spillgate.kernels.checks.rig import Rig
from spillgate.kernels.reference import ReferenceKernels
from spillgate.kernels.types import Router, Routes


def _empty_routes(rig: Rig) -> Routes:
    def take(*shape: int, dtype: torch.dtype) -> Tensor:
        return torch.full(shape, 2**20, dtype=dtype, device=rig.device)

    return Routes.take(take, rig.size, rig.shapes.picks, rig.shapes.experts)


def _logits(rig: Rig) -> Tensor:
    """Nobody wants the second expert, and everybody the last."""
    logits = rig.floats(rig.size, rig.shapes.experts, dtype=torch.float32)
    logits[:, 1] -= 9
    logits[:, -1] += 3
    logits[rig.count :] = torch.nan
    return logits


def _routes(rig: Rig, grouped: bool) -> Routes:
    host = Rig(ReferenceKernels(), rig.shapes, torch.float32, torch.device("cpu"), rig.record)
    routes = _empty_routes(host)
    host.kernels.pick_experts(routes, _logits(host), Router(), host.live)
    routes.picks[1::3, 0] = rig.shapes.experts  # another rank's
    if grouped:
        host.kernels.group_by_expert(routes, host.live)
    return Routes(*(tensor.to(rig.device) for tensor in vars(routes).values()))


def check_pick_experts(rig: Rig) -> list[Tensor]:
    experts, outputs = rig.shapes.experts, []
    if not experts:
        return []
    biased = Router(sigmoid=True, bias=rig.floats(experts, scale=0.3, dtype=torch.float32), normalize=True, scale=2.5)
    routers = [Router(), biased]
    if experts % 3 == 0 or experts % 4 == 0:
        groups = 4 if experts % 3 else 3
        if experts // groups >= max(2, rig.shapes.picks / 2):
            routers.append(replace(biased, groups=groups, open_groups=2))
    for router in routers:
        routes = _empty_routes(rig)
        rig.kernels.pick_experts(routes, _logits(rig), router, rig.live)
        outputs += [routes.picks[: rig.count], routes.shares[: rig.count]]
    return outputs


def check_group_by_expert(rig: Rig) -> list[Tensor]:
    if not rig.shapes.experts:
        return []
    routes = _routes(rig, grouped=False)
    rig.kernels.group_by_expert(routes, rig.live)
    return [routes.starts, routes.sources[: rig.count * rig.shapes.picks], routes.places[: rig.count]]


def check_grouped_linear(rig: Rig) -> list[Tensor]:
    if not rig.shapes.experts:
        return []
    starts = rig.ints([0, 0, 1, 1, rig.count - rig.count // 3, rig.count])
    outputs = []
    for x, weights in rig.operands(stacked=len(starts) - 1):
        outputs.append(rig.buffer(weights.outputs))
        rig.kernels.grouped_linear(outputs[-1], x, weights, starts)
    return [out[: rig.count] for out in outputs]


def check_combine_experts(rig: Rig) -> list[Tensor]:
    if not rig.shapes.experts:
        return []
    routes, x = _routes(rig, grouped=True), rig.floats(rig.size * rig.shapes.picks, rig.shapes.inputs)
    alone, beside = rig.buffer(rig.shapes.inputs), rig.buffer(rig.shapes.inputs)
    rig.kernels.combine_experts(alone, x, None, routes, rig.live)
    rig.kernels.combine_experts(beside, x, beside, routes, rig.live)
    return [alone[: rig.count], beside[: rig.count]]
