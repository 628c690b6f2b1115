"""A check for each kernel of the forward pass. Each returns the outputs that are defined."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from spillgate.kernels.checks.caches import Rotation, watch_store
from spillgate.kernels.checks.rig import Rig, tables_of
from spillgate.kernels.interface import Kernels
from spillgate.kernels.types import Batch, Launch, PagedKV


def check_embed(rig: Rig) -> list[Tensor]:
    slot_table, outputs = rig.slot_table([{}] * len(rig.shapes.runs), rig.shapes.outputs), []
    for out, table in rig.operands():
        rig.kernels.embed(out, table, slot_table, rig.batch(rig.shapes.runs).rows)
        outputs.append(out[: rig.count])
    return outputs


def check_gather(rig: Rig) -> list[Tensor]:
    out, x, wide = rig.buffer(rig.shapes.inputs), rig.buffer(rig.shapes.inputs), rig.buffer(3, rig.shapes.inputs)
    index = rig.ints([(7 * row + 2) % rig.count for row in range(rig.size)])
    rig.kernels.gather(out, x, index, rig.live)
    rig.kernels.gather(wide[:, 1], x, index, rig.live)
    return [out[: rig.count], wide[: rig.count]]


def check_linear(rig: Rig) -> list[Tensor]:
    outputs = []
    for x, weight in rig.operands():
        plain, biased = rig.buffer(weight.outputs), rig.buffer(weight.outputs)
        rig.kernels.linear(plain, x, weight, None, rig.live)
        rig.kernels.linear(biased, x, weight, rig.floats(weight.outputs), rig.live, rig.scratch_for(x, weight))
        outputs += [plain, biased]
        if rig.shapes.experts and weight.scales is None:
            logits = rig.buffer(weight.outputs).float()  # as a router's are
            rig.kernels.linear(logits, x, weight, None, rig.live)
            outputs.append(logits.half())  # tensor cores round their sums coarsely
    return [each[: rig.count] for each in outputs]


def check_add_rms_norm(rig: Rig) -> list[Tensor]:
    first, second, residual = (rig.buffer(rig.shapes.inputs) for _ in range(3))
    rig.kernels.add_rms_norm(first, residual, None, rig.norm(rig.shapes.inputs), rig.live)
    rig.kernels.add_rms_norm(second, residual, second, replace(rig.norm(rig.shapes.inputs), update_scale=0.3), rig.live)
    return [each[: rig.count] for each in (first, second, residual)]


def check_gated_silu(rig: Rig) -> list[Tensor]:
    out = rig.buffer(rig.shapes.outputs)
    rig.kernels.gated_silu(out, rig.buffer(2 * rig.shapes.outputs) * 4, rig.live)
    return [out[: rig.count]]


def random_rotation(rig: Rig) -> Rotation:
    shapes, size = rig.shapes, rig.shapes.head_size
    q_norm, k_norm = (rig.norm(size) if shapes.qk_norm else None for _ in range(2))
    rotary = rig.rotary()
    return rig.buffer(shapes.heads + 2 * shapes.kv_heads, size), q_norm, k_norm, rotary


def check_rope_and_cache(rig: Rig) -> list[Tensor]:
    rotation, kv, batch = random_rotation(rig), rig.cache(), rig.batch(rig.shapes.runs)
    stored = watch_store(rotation, kv, batch)
    rig.kernels.rope_and_cache(*rotation, kv, batch)
    return [rotation[0][: rig.count, : rig.shapes.heads], *stored()]


def _attention(rig: Rig, kv: PagedKV, batch: Batch) -> tuple[Tensor, Callable[[Kernels], None]]:
    shapes = rig.shapes
    queries = rig.queries()
    out = rig.buffer(shapes.heads, shapes.head_size)
    scratch = rig.scratch(rig.kernels.attention_scratch(*out.shape))
    return out, lambda kernels: kernels.attend(out, queries, kv, batch, rig.scale, scratch)


def check_attend(rig: Rig) -> list[Tensor]:
    kv = rig.cache()
    out, attend = _attention(rig, kv, rig.batch(rig.shapes.runs))
    rig.prepare_attention(kv, rig.shapes.runs, Launch.EAGER)
    attend(rig.kernels)
    return rig.by_sequence(out)


def check_replay(rig: Rig) -> list[Tensor]:
    """At two sizes, as a back end may record other kernels for a step of more rows than a few decodes have."""
    return _replay_layer(rig) + _replay_layer(rig.but(runs=(*rig.shapes.runs, (7, 24))))


def _replay_layer(rig: Rig) -> list[Tensor]:
    """Record a layer on one token, then replay it on a whole batch."""
    shapes, first = rig.shapes, ((0, 1),)
    kv, rotation, batch = rig.cache(), random_rotation(rig), rig.batch(first)
    # A quantized row that rounds the other way would move the output, so there the two kernels get a cache each.
    read = rig.cache() if kv.format.quantized else kv
    attended, attend = _attention(rig, read, batch)
    weight, out = rig.matrix(shapes.outputs, shapes.heads * shapes.head_size), rig.buffer(shapes.outputs)
    changing = [rotation[0], *kv.planes, kv.page_starts]
    wanted = [tensor.clone() for tensor in changing]

    def step(kernels: Kernels) -> None:
        kernels.rope_and_cache(*rotation, kv, batch)
        attend(kernels)
        kernels.linear(out, attended.flatten(1), weight, None, batch.rows.live)

    decodes = rig.kernels.launch_for(*tables_of(shapes.runs)) is Launch.DECODES
    launch = Launch.DECODES if decodes else Launch.RECORDED
    rig.prepare_attention(read, first, launch)
    replay = rig.record(rig.kernels, step)
    for tensor, value in zip(changing + _tensors(batch), wanted + _tensors(rig.batch(shapes.runs)), strict=True):
        tensor.copy_(value)
    rig.prepare_attention(read, shapes.runs, launch)
    stored = watch_store(rotation, kv, batch)
    replay()
    return [out[: rig.count].to(shapes.dtype), *stored()]  # it has passed through the cache, so it is no finer


def _tensors(batch: Batch) -> list[Tensor]:
    return [batch.rows.live, batch.rows.slots, batch.rows.positions, batch.sequences, batch.row_starts]
