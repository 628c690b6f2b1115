"""Rounds a transformers model's layers to 4 bits so that their outputs, and not their weights, change least.

This is GPTQ: inputs are rounded one at a time, and each one's error is made up for by those that are left. Every matrix
sees what the rounded matrices before it give, and aims at what the original one gave, so it mends their errors too.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from spillgate.kernels.quantized import RUN, SHRINKS, Quantized

_DAMPING = 0.05  # of the Hessian's mean diagonal; it keeps a short text from being fitted too closely
_BLOCK = 128  # inputs whose errors are passed on together, as one product
_BATCH = 4  # sequences

Run = Callable[[nn.Module, Tensor], Tensor]  # a layer, on a batch of states


def round_matrix(weight: Tensor, hessian: Tensor, cross: Tensor, scale_dtype: torch.dtype) -> Quantized:
    """With x the rounded model's inputs and y the original's, `hessian` is the sum of x xᵀ, and `cross` of y xᵀ."""
    ridge = torch.eye(len(hessian), device=weight.device) * (_DAMPING * hessian.diagonal().mean() + 1e-8)
    order = hessian.diagonal().argsort(descending=True)  # the largest inputs first, while most are left to mend them
    inverse = torch.cholesky_inverse(torch.linalg.cholesky((hessian + ridge)[order][:, order]))
    wanted = torch.empty_like(weight)
    wanted[:, order] = (weight @ (cross + ridge))[:, order] @ inverse
    spread = torch.linalg.cholesky(inverse, upper=True)

    cost = torch.empty_like(weight[0])
    cost[order] = spread.diagonal() ** -2  # of each input's squared error, once the later ones have made up for it
    # The groups' grids are fixed beforehand, so a group stays a run of neighbours and the weight stays at 4 bits.
    scales, zeros = _choose_grids(wanted, cost, scale_dtype)
    columns, steps, lows = wanted.T[order], scales.T[order // RUN], -zeros.T[order // RUN]
    codes, highs = torch.empty_like(columns), lows + 15
    for start in range(0, len(columns), _BLOCK):
        stop = min(start + _BLOCK, len(columns))
        for at in range(start, stop):
            codes[at] = (columns[at] / steps[at]).round_().clamp_(lows[at], highs[at])
            error = columns[at].sub_(codes[at] * steps[at]).div_(spread[at, at])
            columns[at + 1 : stop].addr_(spread[at, at + 1 : stop], error, alpha=-1)
        columns[stop:].addmm_(spread[start:stop, stop:].T, columns[start:stop], alpha=-1)
    return Quantized(4, (codes - lows)[order.argsort()].T.byte().contiguous(), scales, zeros.byte())


@torch.no_grad()
def round_layers(
    model: nn.Module, layers: nn.ModuleList, tokens: Tensor, device: torch.device
) -> Iterator[dict[nn.Module, Quantized]]:
    """For each of the model's `layers` in turn, its linear modules' weights, calibrated on `tokens`."""
    dtype = next(model.parameters()).dtype
    original, runs = _first_states(model, layers, tokens.split(_BATCH), device)
    rounded = original
    for stored, run in zip(layers, runs, strict=True):
        layer = deepcopy(stored).to(device, torch.float32)
        twin, results = deepcopy(layer), {}  # the twin is rounded as we go
        for names in _sharing_inputs(layer, run, original[0]):
            hessian = cross = torch.zeros((), device=device)
            for ours, theirs in zip(rounded, original, strict=True):
                x, y = _input_of(twin, names[0], run, ours), _input_of(layer, names[0], run, theirs)
                hessian, cross = hessian + x.T @ x, cross + y.T @ x
            weights: list[Tensor] = [twin.get_parameter(f"{name}.weight") for name in names]
            whole, start = round_matrix(torch.cat(weights), hessian, cross, dtype), 0
            for name, weight in zip(names, weights, strict=True):
                part = whole.rows(slice(start, start := start + len(weight)))
                weight.copy_(part.dequantize())
                results[stored.get_submodule(name)] = part.to(torch.device("cpu"))
        original, rounded = [run(layer, each) for each in original], [run(twin, each) for each in rounded]
        yield results


def _choose_grids(weight: Tensor, cost: Tensor, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    groups, cost = weight.unflatten(1, (-1, RUN)), cost.view(-1, RUN)
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    span = (high - low).clamp(min=1e-4)  # float16 must hold a fifteenth of it
    zeros, scales, least = (-15 * low / span).round(), span, torch.full_like(span, torch.inf)
    for shrink in SHRINKS:
        scale = (span * shrink / 15).to(scale_dtype).float()
        error = ((groups / scale).round_().clamp_(-zeros, 15 - zeros).mul_(scale).sub_(groups).square_() * cost).sum(
            -1, True
        )
        scales, least = scale.where(error < least, scales), least.minimum(error)
    return scales[..., 0], zeros[..., 0]


class _Reached(Exception):
    """Ends a forward pass that has shown what it was run for."""


def _first_states(
    model: nn.Module, layers: nn.ModuleList, batches: tuple[Tensor, ...], device: torch.device
) -> tuple[list[Tensor], list[Run]]:
    """What enters the first layer, and how each layer is called: its masks and positions are the same for any batch."""
    states, runs = [], []

    def moved(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(device, torch.float32 if value.is_floating_point() else None)
        return tuple(map(moved, value)) if isinstance(value, tuple) else value

    def note_call(_: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> None:
        rest, options = moved(args[1:]), {name: moved(value) for name, value in named.items()}
        runs.append(lambda layer, hidden: layer(hidden, *rest, **options))

    def note_states(_: nn.Module, args: tuple[Any, ...]) -> None:
        states.append(moved(args[0]))
        raise _Reached

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note_call, with_kwargs=True))
        model(batches[0][:1], use_cache=False, logits_to_keep=1)
    with layers[0].register_forward_pre_hook(note_states):
        for batch in batches:
            with suppress(_Reached):
                model(batch, use_cache=False)
    return states, runs


def _sharing_inputs(layer: nn.Module, run: Run, states: Tensor) -> list[list[str]]:
    """The names of its linear modules in the order of their use. Those that take the same input are together."""
    calls: list[tuple[Tensor, str]] = []
    with ExitStack() as hooks:
        for name, module in layer.named_modules():
            if isinstance(module, nn.Linear) and module.in_features % RUN == module.out_features % 8 == 0:
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda _, args, name=name: calls.append((args[0], name)))
                )
        run(layer, states[:1])
    groups: dict[int, list[str]] = {}
    for x, name in calls:
        groups.setdefault(id(x), []).append(name)
    return list(groups.values())


def _input_of(layer: nn.Module, name: str, run: Run, states: Tensor) -> Tensor:
    seen = []

    def note(_: nn.Module, args: tuple[Any, ...]) -> None:
        seen.append(args[0].flatten(0, -2))
        raise _Reached

    with layer.get_submodule(name).register_forward_pre_hook(note), suppress(_Reached):
        run(layer, states)
    return seen[0]  # type: ignore[no-any-return]
