"""Latent attention: one small cached row a token stands for every head's key and value.

The matrices that would expand it are absorbed instead. The keys' goes into the queries, and the values' is applied
to attention's result, so the cache is read as it is.
"""

from dataclasses import replace
from functools import partial

from torch import Tensor

from spillgate.engine.models.layers.dense import Linear, load_norm
from spillgate.engine.models.layers.sparse import fetch, select
from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights
from spillgate.kernels.types import Rotary

_EPS = 1e-6  # of the norms in here, whatever the config says of the others


class LatentAttention:
    def __init__(self, spec: ModelSpec, weights: Weights, name: str, rotary: Rotary, layer: int) -> None:
        assert spec.latent
        latent = spec.latent
        self.latent, self.layer, self.scale = latent, layer, spec.attention_scale
        self.rotary = replace(rotary, interleaved=latent.interleaved)
        width, queries, inner = (
            spec.hidden_size,
            spec.heads * (latent.unrotated + spec.head_size),
            replace(spec, norm_eps=_EPS),
        )
        self.narrow = self.narrow_norm = None
        if rank := spec.query_rank:
            self.narrow = Linear(weights, {f"{name}.q_a_proj": rank}, width, spec.qkv_bias)
            self.narrow_norm = load_norm(inner, weights, f"{name}.q_a_layernorm", rank)
        self.query = Linear(weights, {f"{name}.{'q_b_proj' if rank else 'q_proj'}": queries}, rank or width, bias=False)
        self.compress = Linear(
            weights, {f"{name}.kv_a_proj_with_mqa": latent.rank + spec.head_size}, width, spec.qkv_bias
        )
        self.norm = load_norm(inner, weights, f"{name}.kv_a_layernorm", latent.rank)
        expander, stored = f"{name}.kv_b_proj", (spec.heads, latent.unrotated + latent.value_size, latent.rank)
        self.append_result = weights.by_head(expander, stored, lambda heads: heads[:, : latent.unrotated].mT)
        self.expand = weights.by_head(expander, stored, lambda heads: heads[:, latent.unrotated :])
        site = partial(weights.sites.new, {expander: spec.heads * stored[1]}, latent.rank, heads=spec.heads)
        self._keys, self._values = (site(kind=kind, key_size=latent.unrotated) for kind in ("keys", "values"))
        self.output = Linear(weights, {f"{name}.o_proj": width}, spec.heads * latent.value_size, spec.output_bias)
        selects = spec.sparsity and spec.first_layer + layer not in spec.sparsity.sharing_layers
        self.indexer = IndexerBlock(inner, weights, f"{name}.indexer", rotary, layer) if selects else None

    def __call__(self, step: ForwardBatch, x: Tensor) -> None:
        kernels, batch, live = step.kernels, step.batch, step.batch.rows.live
        latent, kv, source = self.latent, step.caches[0][self.layer], x
        if self.narrow and self.narrow_norm:
            narrow, source = self.narrow(step, x), step.arena.take(len(x), self.narrow.matrix.outputs, dtype=x.dtype)
            kernels.add_rms_norm(source, narrow, None, self.narrow_norm, live)
        with step.arena.frame():
            kernels.store_latent(self.compress(step, x), self.norm, self.rotary, kv, batch)
            if self.indexer:
                self.indexer(step, x, source)
        fetch(step, kv)
        latents = step.arena.take(len(x), latent.heads, latent.rank, dtype=x.dtype)
        with step.arena.frame():
            queries = self.query(step, source).view(len(x), latent.heads, -1)
            kernels.linear_heads(latents, queries[..., : latent.unrotated], self.append_result, live)
            step.adapt(self._keys, latents, queries[..., : latent.unrotated])
            rotated = queries[..., latent.unrotated :]
            scratch = step.scratch(kernels.parts_scratch(latent.rank))
            kernels.attend_latent(latents, rotated, self.rotary, kv, step.selection, batch, self.scale, scratch)
        values = step.arena.take(len(x), latent.heads, latent.value_size, dtype=x.dtype)
        kernels.linear_heads(values, latents, self.expand, live)
        step.adapt(self._values, values, latents)
        self.output(step, values.view(len(x), -1), out=x)


class IndexerBlock:
    """Selects for its layer, and for those that share. Its scores' constant factors are left out: only order counts."""

    def __init__(self, spec: ModelSpec, weights: Weights, name: str, rotary: Rotary, layer: int) -> None:
        assert spec.sparsity and spec.query_rank and spec.sparsity.indexer
        sizes = spec.sparsity.indexer
        self.sparsity, self.heads, self.rotary = (
            spec.sparsity,
            sizes.heads,
            replace(rotary, interleaved=sizes.interleaved),
        )
        self.number = len(replace(spec, layers=layer).selections)
        self.query = Linear(weights, {f"{name}.wq_b": sizes.heads * sizes.size}, spec.query_rank, bias=False)
        self.key = Linear(weights, {f"{name}.wk": sizes.size}, spec.hidden_size, bias=False)
        self.norm = load_norm(spec, weights, f"{name}.k_norm", sizes.size)
        self.norm_bias = weights.vector({f"{name}.k_norm": sizes.size}, "bias")
        self.gains = Linear(weights, {f"{name}.weights_proj": sizes.heads}, spec.hidden_size, bias=False)

    def __call__(self, step: ForwardBatch, x: Tensor, query_source: Tensor) -> None:
        kernels, batch, index = step.kernels, step.batch, step.indexes[self.number]
        kernels.store_index(self.key(step, x), self.norm, self.norm_bias, self.rotary, index, batch)
        queries, gains = self.query(step, query_source).view(len(x), self.heads, -1), self.gains(step, x)

        def score(scores: Tensor, first: int) -> None:
            kernels.score_index(scores, queries, gains, self.rotary, index, batch, first)

        select(step, self.sparsity, self.number, 1, score)
