"""Every kernel in plain torch and float32: slow, and the definition that the other back ends are held to."""

import torch

from spillgate.kernels.reference.adapters import ReferenceAdapters
from spillgate.kernels.reference.compressed import ReferenceCompressed
from spillgate.kernels.reference.expert_slots import ReferenceSlots
from spillgate.kernels.reference.layers import ReferenceLayers
from spillgate.kernels.reference.mla import ReferenceLatent
from spillgate.kernels.reference.moe import ReferenceExperts
from spillgate.kernels.reference.recurrent import ReferenceRecurrent
from spillgate.kernels.reference.sampling import ReferenceSampling
from spillgate.kernels.reference.sparse import ReferenceSelection
from spillgate.kernels.reference.streams import ReferenceStreams


class ReferenceKernels(
    ReferenceLayers,
    ReferenceExperts,
    ReferenceSlots,
    ReferenceLatent,
    ReferenceRecurrent,
    ReferenceSelection,
    ReferenceSampling,
    ReferenceCompressed,
    ReferenceStreams,
    ReferenceAdapters,
):
    name = "reference"

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32
