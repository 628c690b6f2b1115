"""The spec of one rank's shard: a narrower model, each of whose blocks gives a part of a sum over the ranks."""

from dataclasses import replace

from spillgate.engine.models.parts import Window
from spillgate.engine.models.sharding import RankInfo, ShardedDim
from spillgate.engine.models.spec import ModelSpec
from spillgate.kernels.quantized import RUN
from spillgate.kernels.types import Recurrent


def sharded(spec: ModelSpec, shard: RankInfo) -> ModelSpec:
    if shard.size == 1:
        return spec if shard.mesh.layout.size == 1 else replace(spec, shard=shard)

    def inner(size: int) -> int:
        return size and shard.cut(size, unit=1 if size % RUN else RUN)  # a quantized run stays whole

    def routed_size(size: int) -> int:
        return size if shard.mesh.layout.expert_parallel else inner(size)

    def cut_window(window: Window) -> Window:
        kv_heads, heads = cut_heads(shard, window.kv_heads or spec.kv_heads, window.heads or spec.heads)
        return replace(window, heads=heads, kv_heads=kv_heads)

    kv_heads, heads = cut_heads(shard, spec.kv_heads, spec.heads)
    experts, recurrence, compression = spec.experts, spec.recurrence, spec.compression
    if compression:  # every rank has all the rows, and whole groups of heads
        groups = shard.cut(compression.groups)
        kv_heads, heads, compression = (
            1,
            groups * (spec.heads // compression.groups),
            replace(compression, groups=groups),
        )
    return replace(
        spec,
        shard=shard,
        heads=heads,
        kv_heads=kv_heads,
        compression=compression,
        windows={layer: cut_window(window) for layer, window in spec.windows.items()},
        mlp_sizes={layer: inner(size) for layer, size in spec.mlp_sizes.items()},
        latent=spec.latent and replace(spec.latent, heads=heads),
        intermediate_size=inner(spec.intermediate_size),
        experts=experts and replace(experts, size=routed_size(experts.size), shared_size=inner(experts.shared_size)),
        recurrence=recurrence and replace(recurrence, sizes=_cut_recurrent(shard, recurrence.sizes)),
    )


def cut_heads(shard: RankInfo, key_heads: int, heads: int) -> tuple[int, int]:
    """With fewer heads of keys than ranks, each is replicated, and the heads that read it are shared out."""
    group, copies = heads // key_heads, shard.size // key_heads
    if copies < 2:
        return shard.cut(key_heads), shard.cut(key_heads) * group
    size, owners = -(-group // copies), [min(rank // copies, key_heads - 1) for rank in range(shard.size)]
    starts = [owner * group + min((rank - owner * copies) * size, group - size) for rank, owner in enumerate(owners)]
    return ShardedDim(1, key_heads, owners, shard.rank), ShardedDim(size, heads, starts, shard.rank)


def _cut_recurrent(shard: RankInfo, sizes: Recurrent) -> Recurrent:
    if sizes.delta:
        key_heads, heads = cut_heads(shard, sizes.key_heads, sizes.heads)
    else:  # Mamba norms the heads of a group together
        key_heads = shard.cut(sizes.key_heads)
        heads = key_heads * (sizes.heads // sizes.key_heads)
    return replace(sizes, key_heads=key_heads, heads=heads)
