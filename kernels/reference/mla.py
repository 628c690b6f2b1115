"""Latent attention, whose one cached row serves every head, and the indexer that makes it sparse."""

from torch import Tensor
from torch.nn import functional

from spillgate.kernels.formats import Encoding
from spillgate.kernels.interface import Kernels
from spillgate.kernels.reference.encodings import decode, encode
from spillgate.kernels.reference.layers import normalize, rotate, weigh
from spillgate.kernels.reference.sparse import contexts, read_context, stored_places, striped_places
from spillgate.kernels.types import Batch, Matrix, Norm, PagedIndex, PagedKV, Rotary, Selection


class ReferenceLatent(Kernels):
    def linear_heads(self, out: Tensor, x: Tensor, weights: Matrix, live: Tensor, scales: Tensor | None = None) -> None:
        x = decode(Encoding.MXFP8, x, scales)
        for head in range(x.shape[1]):
            self.linear(out[:, head], x[:, head], weights[head], None, live)

    def store_latent(self, compressed: Tensor, norm: Norm, rotary: Rotary, kv: PagedKV, batch: Batch) -> None:
        live, rank = slice(int(batch.rows.live)), len(norm.weight)
        latents = normalize(compressed[live, None, :rank], norm)
        keys = rotate(compressed[live, None, rank:], batch.rows.positions[live], rotary)
        ours, pages, places = striped_places(kv, batch)
        keys, latents, at = keys[ours], latents[ours], (pages, slice(None), places)
        if kv.key_scales is None or kv.value_scales is None:
            kv.keys[at], kv.values[at] = keys.to(kv.keys.dtype), latents.to(kv.values.dtype)
        else:
            kv.keys[at], kv.key_scales[at] = encode(kv.format.keys, keys)
            kv.values[at], kv.value_scales[at] = encode(kv.format.values, latents)

    def attend_latent(
        self,
        latents: Tensor,
        queries: Tensor,
        rotary: Rotary,
        kv: PagedKV,
        selection: Selection | None,
        batch: Batch,
        scale: float,
        scratch: Tensor,
        sums: Tensor | None = None,
    ) -> None:
        live = slice(int(batch.rows.live))
        for row, query in enumerate(rotate(queries[live], batch.rows.positions[live], rotary)):
            keys, values = (part[:, 0] for part in read_context(kv, selection, batch, row))
            logits = (query @ keys.T + latents[row].float() @ values.T) * scale
            latents[row] = weigh(logits, None if sums is None else sums[row]) @ values

    def store_index(
        self, keys: Tensor, norm: Norm, bias: Tensor, rotary: Rotary, index: PagedIndex, batch: Batch
    ) -> None:
        live = slice(int(batch.rows.live))
        normed = functional.layer_norm(keys[live].float(), keys.shape[1:], norm.weight.float(), bias.float(), norm.eps)
        rotated = rotate(normed[:, None], batch.rows.positions[live], rotary)[:, 0]
        pages, places = stored_places(index, batch, index.keys.shape[2])
        index.keys[pages, 0, places] = rotated.to(index.keys.dtype)

    def score_index(
        self,
        scores: Tensor,
        queries: Tensor,
        weights: Tensor,
        rotary: Rotary,
        index: PagedIndex,
        batch: Batch,
        first: int,
    ) -> None:
        for row, length, pages in contexts(index, batch, first, len(scores)):
            keys = index.keys[pages, 0].flatten(0, 1)[:length].float()
            query = rotate(queries[row, None], batch.rows.positions[row, None], rotary)[0]
            scores[row - first, 0, :length] = weights[row].float() @ (query @ keys.T).relu()
