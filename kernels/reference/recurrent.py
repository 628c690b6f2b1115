"""The kernels of a recurrent layer, a row at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from spillgate.kernels.interface import Kernels
from spillgate.kernels.types import Batch, Norm, PagedState, Recurrence, Signals


class ReferenceRecurrent(Kernels):
    def convolve(
        self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, paged: PagedState, batch: Batch
    ) -> None:
        for rows, past in _runs(paged.conv, paged, batch):
            for row, target in rows:
                recent = torch.cat([past, x[row, None].float()])
                out[row] = functional.silu((recent * weight).sum(0) + (0 if bias is None else bias))
                past = recent[1:]
                if target >= 0:
                    paged.conv[target] = past

    def recur(
        self, out: Tensor, signals: Signals, recurrence: Recurrence, paged: PagedState, batch: Batch, scratch: Tensor
    ) -> None:
        live, (_, key_heads, key_size) = slice(int(batch.rows.live)), signals.keys.shape
        queries, keys = (
            each[live].float().repeat_interleave(out.shape[1] // key_heads, 1)
            for each in (signals.queries, signals.keys)
        )
        steps = functional.softplus(signals.steps[live].float() + recurrence.step_bias)
        if signals.strengths is not None:
            queries, keys = _unit(queries) * key_size**-0.5, _unit(keys)
        for rows, state in _runs(paged.state, paged, batch):
            for row, target in rows:
                key, value = keys[row, :, :, None], signals.values[row].float()
                state = state * (steps[row] * recurrence.rates).exp()[:, None, None]
                if signals.strengths is None:
                    change = value * steps[row, :, None]
                else:
                    change = (value - (state * key).sum(1)) * signals.strengths[row, :, None].float().sigmoid()
                state = state + key * change[:, None]
                result = (state * queries[row, :, :, None]).sum(1)
                out[row] = result if recurrence.skips is None else result + value * recurrence.skips[:, None]
                if target >= 0:
                    paged.state[target] = state

    def gated_norm(self, x: Tensor, gates: Tensor | None, norm: Norm, gate_first: bool, live: Tensor) -> None:
        rows = slice(int(live))
        gate = 1.0 if gates is None else functional.silu(gates[rows].float()).unflatten(1, x.shape[1:])
        values = x[rows].float() * gate if gate_first else x[rows].float()
        normed = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + norm.eps)
        x[rows] = normed * norm.weight.view(-1, x.shape[2]) * (1 if gate_first else gate)


def _runs(pool: Tensor, paged: PagedState, batch: Batch) -> Iterator[tuple[Iterator[tuple[int, int]], Tensor]]:
    """Each sequence's rows with their targets, and a copy of what it starts from."""
    for sequence in batch.sequences[: int(batch.rows.live)].unique().tolist():
        (first, end), source = batch.row_starts[sequence : sequence + 2].tolist(), int(paged.sources[sequence])
        start = pool[source].clone() if source >= 0 else pool.new_zeros(pool.shape[1:])
        yield enumerate(paged.targets[first:end].tolist(), first), start


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
