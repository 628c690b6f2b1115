"""The check for the forms that weights are only ever published in: block formats, and reordered inputs."""

from torch import Tensor

from spillgate.kernels.checks.rig import Rig
from spillgate.kernels.quantized import QuantFormat
from spillgate.kernels.types import Matrix

_EXPERTS = 3


def check_published(rig: Rig) -> list[Tensor]:
    """Each form as an embedding, and all of them as the parts of one matrix and of one stack."""
    shapes, kernels, outputs = rig.shapes, rig.kernels, []
    x = rig.lossless_rows(shapes.inputs, reordered=any(isinstance(form, QuantFormat) for form in shapes.published))
    stacks = [rig.matrix(shapes.outputs, x.shape[1], _EXPERTS, form) for form in shapes.published]
    slot_table = rig.slot_table([{}] * len(shapes.runs), shapes.outputs)
    for stack in stacks:
        outputs.append(rig.buffer(x.shape[1]))
        kernels.embed(outputs[-1], stack[1], slot_table, rig.batch(shapes.runs).rows)
    fused = Matrix.fuse(stacks)
    plain, biased, grouped = (rig.buffer(fused.outputs) for _ in range(3))
    bias, starts = rig.floats(_EXPERTS, fused.outputs) / 8, rig.ints([0, rig.count // 3, rig.count // 3, rig.count])
    kernels.linear(plain, x, fused[0], None, rig.live)
    kernels.linear(biased, x, fused[2], bias[2], rig.live, rig.scratch_for(x, fused[2]))
    kernels.grouped_linear(grouped, x, fused, starts, bias, rig.scratch_for(x, fused))
    outputs += [part for out in (plain, biased, grouped) for part in out.split(shapes.outputs, 1)]
    return [out[: rig.count] for out in outputs]
