"""The stack of a model whose residual is several streams (mHC), and whose attention is compressed."""

from dataclasses import replace

import torch
from torch import Tensor

from spillgate.engine.models.layers.compressed import Chosen, CompressedAttention
from spillgate.engine.models.layers.dense import load_norm
from spillgate.engine.models.layers.engram import Engram
from spillgate.engine.models.layers.moe import Experts
from spillgate.engine.models.model import AuxOutputs, ForwardBatch, TailRows
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.streams import Mixer
from spillgate.kernels.types import Norm


def load_mixer(spec: ModelSpec, weights: Weights, name: str, *, is_head: bool = False) -> Mixer:
    streams = spec.streams
    assert streams
    count = streams.count if is_head else streams.count * (2 + streams.count)
    shapes = {"fn": (count, streams.count * spec.hidden_size), "base": (count,), "scale": (1 if is_head else 3,)}
    weight, bias, scales = (weights.table(f"{name}_{part}", shape, torch.float32) for part, shape in shapes.items())
    return Mixer(weight, bias, scales, spec.norm_eps, streams.eps, streams.rounds)


class HyperLayer:
    def __init__(self, spec: ModelSpec, weights: Weights, name: str, number: int) -> None:
        assert spec.experts
        self.number = number
        has_engram = spec.engram and number in spec.engram.layers
        self.engram = Engram(spec, weights, f"{name}.engram", number) if has_engram else None
        self.before_attention = (
            load_mixer(spec, weights, f"{name}.hc_attn"),
            load_norm(spec, weights, f"{name}.attn_norm"),
        )
        self.attention = CompressedAttention(spec, weights, f"{name}.attn", number)
        self.before_mlp = load_mixer(spec, weights, f"{name}.hc_ffn"), load_norm(spec, weights, f"{name}.ffn_norm")
        self.mlp = Experts(spec, spec.experts, weights, f"{name}.mlp", number)


class HyperStack:
    """A block reads a weighted sum of the streams. Then they are mixed, and each gets some of its update.

    An aux output that is as wide as one stream gets their mean, and a wider one the streams themselves.
    """

    def __init__(
        self, spec: ModelSpec, weights: Weights, layers: list[str], final_norm: str, head: str = "model.hc_head"
    ) -> None:
        assert spec.streams and spec.compression
        self._shard, self._compression, self._lagged = spec.shard, spec.compression, spec.streams.lagged
        self.layers = [HyperLayer(spec, weights, name, number) for number, name in enumerate(layers, spec.first_layer)]
        self.final_norm = load_norm(spec, weights, final_norm)
        self.head = None if self._lagged else load_mixer(spec, weights, f"{head}.hc", is_head=True)
        self.count = count = spec.streams.count
        self._first_stream = weights.constant(torch.eye(1, count))
        self._mean = weights.constant(torch.full((1, count), 1 / count))

    def _spread(self, step: ForwardBatch, embedded: Tensor) -> Tensor:
        streams = step.arena.take(len(embedded), self.count, embedded.shape[1], dtype=embedded.dtype)
        for stream in streams.unbind(1):
            step.copy(stream, embedded)
        return streams

    def __call__(self, step: ForwardBatch, streams: Tensor, hidden: Tensor, aux: AuxOutputs = ()) -> None:
        """Leave the final, normed states in `hidden`. Rows that skipped the last layers get those of another row.

        `streams` may be one, which they all begin as.
        """
        streams = self._spread(step, streams) if streams.ndim == 2 else streams
        whole, out, tail, chosen = step, hidden, None, Chosen.take(step, self._compression)
        mixes = self._first_stream.expand(len(hidden), -1)

        def tap(index: int) -> None:
            for wanted in (wanted for layer, wanted in aux if layer == index):
                with step.arena.frame():
                    taken = streams.flatten(1)
                    if wanted.shape[1] == hidden.shape[1]:
                        taken, mean = (
                            step.arena.take(*hidden.shape, dtype=hidden.dtype),
                            self._mean.expand(len(hidden), -1),
                        )
                        step.kernels.collapse_streams(taken, streams, mean, None, step.batch.rows.live)
                    whole.kernels.gather(wanted, taken, tail.places if tail else whole.order, whole.batch.rows.live)

        for index, layer in enumerate(self.layers):
            if layer.engram:
                layer.engram(step, streams)
            tap(index)
            mixes = self._read(step, hidden, streams, mixes, *layer.before_attention)
            layer.attention.make_entries(step, hidden)
            if whole.tail and layer.number == self._compression.tail_from:
                tail, step = whole.tail, _on_tail(whole, whole.tail)
                streams, hidden, mixes = (_narrowed(step, tail, each) for each in (streams, hidden, mixes))
                chosen = Chosen.take(step, self._compression)
            with step.arena.frame():
                layer.attention(step, hidden, chosen)
            self._write(step, streams, hidden, mixes)
            mixes = self._read(step, hidden, streams, mixes, *layer.before_mlp)
            with step.arena.frame():
                layer.mlp(step, hidden)
            self._write(step, streams, hidden, mixes)
        tap(len(self.layers))
        self.finish(step, streams, hidden, mixes)
        if tail:
            whole.kernels.gather(out, hidden, tail.places, whole.batch.rows.live)

    def cache_first(self, step: ForwardBatch, streams: Tensor, spare: Tensor) -> None:
        """Only as much as puts the rows in the first layer's window."""
        self._read(step, spare, streams, self._first_stream.expand(len(spare), -1), *self.layers[0].before_attention)
        self.layers[0].attention.project_and_cache(step, spare)

    def finish(self, step: ForwardBatch, streams: Tensor, hidden: Tensor, mixes: Tensor | None = None) -> None:
        """The streams' one, normed sum. Without a head of its own, that takes the last block's `mixes`."""
        mixes = self._weigh(step, streams, self.head) if self.head else mixes
        assert mixes is not None
        step.kernels.collapse_streams(hidden, streams, mixes, self.final_norm, step.batch.rows.live)

    def _read(
        self, step: ForwardBatch, out: Tensor, streams: Tensor, earlier: Tensor, mixer: Mixer, norm: Norm
    ) -> Tensor:
        """Fill in a block's input, and return its mixes."""
        mixes = self._weigh(step, streams, mixer)
        step.kernels.collapse_streams(out, streams, earlier if self._lagged else mixes, norm, step.batch.rows.live)
        return mixes

    def _weigh(self, step: ForwardBatch, streams: Tensor, mixer: Mixer) -> Tensor:
        mixes = step.arena.take(len(streams), len(mixer.bias), dtype=torch.float32)
        with step.arena.frame():
            scratch = step.scratch(step.kernels.mixing_scratch(len(streams)))
            step.kernels.weigh_streams(mixes, streams, mixer, step.batch.rows.live, scratch)
        return mixes

    def _write(self, step: ForwardBatch, streams: Tensor, update: Tensor, mixes: Tensor) -> None:
        step.all_reduce(update, self._shard)
        step.kernels.update_streams(streams, update, mixes, step.batch.rows.live)


def _on_tail(step: ForwardBatch, tail: TailRows) -> ForwardBatch:
    caches = [[replace(kv, seen_from=tail.seen_from) if kv.window else kv for kv in group] for group in step.caches]
    adapters = step.adapters and replace(step.adapters, lists=tail.adapters)
    return replace(step, batch=tail.batch, caches=caches, adapters=adapters)


def _narrowed(step: ForwardBatch, tail: TailRows, x: Tensor) -> Tensor:
    out = step.arena.take(len(tail.rows), *x.shape[1:], dtype=x.dtype)
    step.kernels.gather(out.flatten(1), x.flatten(1), tail.rows, step.batch.rows.live)
    return out
