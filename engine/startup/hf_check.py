"""Holds a transformers model to its own forward pass before it serves anything.

That finds what inspection cannot: tokens that meet outside attention, or positions that are counted in other ways.
The two passes are compared at the input of every product, and ours then goes on from theirs. So rounding does not
pile up from layer to layer, and 16 bits are enough to tell a fault from it.
"""

from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from spillgate.engine.devices.base import Device
from spillgate.engine.models.hf.inspection import refusing
from spillgate.engine.models.hf.model import HFModel
from spillgate.engine.models.hf.screening import UnfitError
from spillgate.engine.models.layers.embedding import VocabParallelMatrix
from spillgate.engine.runner.probe import Probe
from spillgate.kernels.formats import PLAIN
from spillgate.kernels.interface import Kernels

_TOKENS = 24
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.03, torch.bfloat16: 0.1}  # of a row's length


def check_model(model: HFModel, kernels: Kernels, device: Device, page_size: int) -> None:
    spec, dtype = model.spec, model.activation_dtype
    tokens = [(at + 1) * 2654435761 % 2**32 % spec.vocab_size for at in range(min(_TOKENS, spec.context_length))]
    inputs: dict[str, list[Tensor]] = defaultdict(list)

    def note(weight: str, x: Tensor) -> Tensor:
        inputs[weight].append(x.clone())
        return x

    def compare(weight: str, x: Tensor) -> Tensor:
        if not inputs[weight] or (theirs := inputs[weight].pop(0)).shape != x.shape:
            return x  # such as an expert that a near tie has given another token
        if not (error := _error(x, theirs)) <= _TOLERANCES[dtype]:
            raise UnfitError(
                "it mixes tokens or counts positions outside the attention interface "
                f"(what reaches {weight.removesuffix('.weight')} is {error:.1%} off)"
            )
        return theirs

    groups = [replace(group, dtype=dtype) for group in model.cache_groups(page_size, PLAIN)]
    with refusing(spec.architecture), model.watched(note):
        logits = model.own_logits(kernels, tokens)
    with refusing(spec.architecture), model.watched(compare):
        ours = Probe(model, kernels, device, groups, len(tokens)).extend(tokens).logits()
        if isinstance(model.head, VocabParallelMatrix):
            logits = logits.narrow(1, model.head.tokens.start, model.head.tokens)
        if not (error := _error(ours, logits)) <= _TOLERANCES[dtype]:
            raise UnfitError(
                f"its logits depend on more than attention and its head's product (they are {error:.1%} off)"
            )


def _error(ours: Tensor, theirs: Tensor) -> float:
    """Of the median row."""
    return float(((ours - theirs).float().norm(dim=1) / theirs.float().norm(dim=1).clamp(min=1e-20)).median())
