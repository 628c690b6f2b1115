"""Finds how far positions can go before one token's begins to change how the others are computed.

LongRoPE, for one, picks its frequencies by the last position in a batch. From there on, cached keys would be out of
date, and a long request would change the answers of short ones.
"""

from bisect import bisect_left
from typing import Any

import torch
from torch import Tensor, nn

from spillgate.engine.plugged.screening import UnfitError
from spillgate.engine.plugged.sockets import run_rows


def steady_context(model: nn.Module, context: int) -> int:
    """At most `context`. The model's weights may be zeros, since what is made from positions alone still shows."""
    usual = _beside(model, 1)

    def disturbs(position: int) -> bool:
        seen = _beside(model, position)
        return len(seen) != len(usual) or not all(map(torch.equal, seen, usual))

    if not disturbs(context - 1):
        return context
    if disturbs(2):
        raise UnfitError("what it makes of a token depends on the positions of other tokens")
    return bisect_left(range(context), True, lo=3, key=disturbs)


def _beside(model: nn.Module, position: int) -> list[Tensor]:
    """What each module gives for a token at position 1, in a batch with one at `position`."""
    seen: list[Tensor] = []
    positions = torch.tensor([0, 1, position])

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        for each in torch.utils._pytree.tree_leaves(output):
            if type(each) is Tensor and each.shape[:1] == positions.shape:
                seen.append(each[1].nan_to_num())

    hooks = [module.register_forward_hook(note) for module in model.modules()]
    try:
        run_rows(model, torch.zeros_like(positions), positions)
    finally:
        for hook in hooks:
            hook.remove()
    return seen
