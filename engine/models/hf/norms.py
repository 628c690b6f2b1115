"""Finds the modules that are a plain RMS norm, for which one kernel can stand in. They are half of a layer's steps."""

from copy import copy

import torch
from torch import nn


def plain_norms(model: nn.Module) -> dict[str, float]:
    """The epsilon of each, by its name."""
    found = {}
    for name, module in model.named_modules():
        eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        is_candidate = type(module).__name__.endswith("RMSNorm") and list(module.state_dict()) == ["weight"]
        if is_candidate and isinstance(eps, float) and _is_plain(module, eps):
            found[name] = eps
    return found


def _is_plain(module: nn.Module, eps: float) -> bool:
    """Tried on rows whose squares are far above the epsilon, and near it."""
    shape, generator = module.state_dict()["weight"].shape, torch.Generator().manual_seed(0)
    if len(shape) != 1:
        return False
    x, weight = torch.randn(2, 1, *shape, generator=generator) + 0.5, torch.randn(shape, generator=generator)
    x[1] *= eps**0.5
    stand_in = copy(module)
    stand_in._parameters, stand_in._buffers = {"weight": nn.Parameter(weight)}, {}
    try:
        return torch.allclose(stand_in(x), torch.rms_norm(x, shape, weight, eps), rtol=1e-5, atol=1e-6)
    except (TypeError, RuntimeError):  # it wants a gate, or another shape
        return False
