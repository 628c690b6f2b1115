"""Engram: rows of a huge table, found by a token's n-grams. Each residual stream lets them in as far as they match."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spillgate.engine.checkpoints.mapped import MappedRows
from spillgate.engine.errors import StartupError
from spillgate.engine.models.layers.dense import Linear
from spillgate.engine.models.model import ForwardBatch
from spillgate.engine.models.spec import ModelSpec
from spillgate.engine.models.weights import Weights

_DTYPES = {"F8_E4M3": torch.float8_e4m3fn, "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_GROUP = 32  # values that share a scale
_RANDOM_ROWS = 4099  # a random table repeats so many


class Engram:
    """The runner fetches its rows, and hands them over as the step's `layer_inputs`."""

    def __init__(self, spec: ModelSpec, weights: Weights, name: str, number: int) -> None:
        engram = spec.engram
        assert engram and spec.streams
        self.index, self._eps, width = engram.layers.index(number), spec.norm_eps, spec.hidden_size
        self.table = Table(weights, f"{name}.embed", (engram.table_rows[self.index], engram.head_size))
        outputs, inputs = (spec.streams.count + 1) * width, engram.lookups * engram.head_size
        self._project = Linear(weights, {f"{name}.wkv": outputs}, inputs, bias=False)
        self._weight = weights.product([f"{name}.q_weight", f"{name}.k_weight"], (spec.streams.count, width))

    def __call__(self, step: ForwardBatch, streams: Tensor) -> None:
        assert step.layer_inputs is not None
        with step.arena.frame():
            projected = self._project(step, step.layer_inputs[:, self.index])
            step.kernels.add_engram(streams, projected, self._weight, self._eps, step.batch.rows.live)


class Table:
    """Its planes are its values, and for FP8 their exponents. None of it is on the device."""

    def __init__(self, weights: Weights, module: str, shape: tuple[int, int]) -> None:
        if not (values := weights.mapped(f"{module}.weight")):
            random = torch.rand(_RANDOM_ROWS, shape[1], generator=torch.Generator().manual_seed(0)) - 0.5
            self.dtype, self.files, self.planes = torch.float32, list[MappedRows](), [random.numpy().view(np.uint8)]
            return
        if values.dtype not in _DTYPES or values.shape != shape:
            raise StartupError(
                f"{module} is {values.dtype} {list(values.shape)}, but config.json calls for {list(shape)}, "
                "in FP8 or unquantized"
            )
        self.dtype, self.files = _DTYPES[values.dtype], [values]
        if self.dtype.itemsize == 1:
            scales = weights.mapped(f"{module}.scale")
            if not scales or scales.dtype not in ("F8_E8M0", "U8") or scales.shape != (shape[0], shape[1] / _GROUP):
                raise StartupError(f"{module} must have a ue8m0 scale for each {_GROUP} values")
            self.files.append(scales)
        self.planes = [file.rows for file in self.files]

    def read(self, out: list[NDArray[np.uint8]], places: NDArray[np.int64], rows: NDArray[np.int64]) -> None:
        """out[plane][places] = those rows. Other threads run while it waits for the disk."""
        for each, plane in zip(out, self.planes, strict=True):
            each[places] = plane.take(rows % len(plane), axis=0)

    def decode(self, out: Tensor, stored: list[Tensor]) -> None:
        """`stored` is what `read` gave, on the host. It crosses to a device as those bytes."""
        values, *scales = (plane.to(out.device, non_blocking=True).flatten(1) for plane in stored)
        out.copy_(values.view(self.dtype))
        for exponents in scales:
            out.unflatten(1, (-1, _GROUP)).mul_((exponents.float() - 127).exp2_()[..., None])
