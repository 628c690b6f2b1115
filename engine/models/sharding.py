"""A rank's share of a model. A spec's sizes say what is cut, so blocks need not know that there are ranks.

All ranks have shares of one size, and so the same buffers, pages and kernels. Where the count of ranks does not divide
a size, a share overlaps the one before it, and the product that sums over it ignores the overlap.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from spillgate.engine.checkpoints.naming import Renamed
from spillgate.engine.checkpoints.unpacking import Weight, rows_of
from spillgate.engine.parallel_layout import ParallelLayout
from spillgate.kernels.blocks import BlockFormat, Blocks
from spillgate.kernels.quantized import RUN


class RankInfo:
    """One rank's place on an axis. This base has nobody to talk to: it can lay a model out, but not run it."""

    sends_padding = True  # whether a recorded collective moves all its rows, or only the live ones

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.machines: list[Sequence[int]] = [range(size)]  # the ranks on each

    def __str__(self) -> str:
        return f"{self.rank} of {self.size}"

    @cached_property
    def mesh(self) -> "Mesh":
        """A mesh sets this. A place that is made without one is on the tensor axis of its own."""
        return Mesh(ParallelLayout(tensor=self.size), self.rank)

    @property
    def neighbours(self) -> Sequence[int]:
        """The ranks on this one's machine."""
        return next(machine for machine in self.machines if self.rank in machine)

    def cut(self, whole: int, unit: int = 1) -> int:
        if self.size == 1:
            return whole
        size = -(-whole // (unit * self.size)) * unit
        return ShardedDim(size, whole, [min(rank * size, whole - size) for rank in range(self.size)], self.rank)

    def least(self, ours: int) -> int:
        """Of every rank's figure. For start-up."""
        return ours

    # The rest are parts of a step, and every rank calls them in the same order. Their tensors are contiguous.
    def rows(self, x: Tensor, live: Tensor) -> int:
        """How many of a buffer's rows to send."""
        raise NotImplementedError

    def all_reduce(self, x: Tensor, live: Tensor | None = None) -> None:
        raise NotImplementedError

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        """out[r] = x, as rank r has it."""
        raise NotImplementedError

    def all_to_all(self, out: Tensor, x: Tensor) -> None:
        """out[r] = x[this rank], as rank r has it."""
        raise NotImplementedError

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None:
        """out = the sum of x[this rank], as all ranks have it."""
        raise NotImplementedError

    def trade(self, received: Sequence[Tensor], sent: Sequence[Tensor]) -> None:
        """With every other rank, tensors of any sizes. Only where padding is not sent."""
        raise NotImplementedError

    def send_to(self, x: Tensor, rank: int, live: Tensor | None = None) -> None:
        """That rank calls `receive_from`, and no other takes part."""
        raise NotImplementedError

    def receive_from(self, x: Tensor, rank: int, live: Tensor | None = None) -> None:
        raise NotImplementedError

    def broadcast(self, x: Tensor) -> None:
        """x = x, as rank 0 has it."""
        raise NotImplementedError


class Mesh:
    """One rank's place on every axis of a layout. Axes that have the same ranks are one object."""

    def __init__(
        self, layout: ParallelLayout, rank: int = 0, join: Callable[[Sequence[int]], RankInfo] | None = None
    ) -> None:
        """`join` connects this rank to the others on an axis."""
        self.layout, self.rank = layout, rank
        grid, places = _device_mesh(layout, rank), dict[tuple[int, ...], RankInfo]()

        def along(*names: str) -> RankInfo:
            members = tuple(grid(names))
            if members not in places:
                places[members] = join(members) if join else RankInfo(members.index(rank), len(members))
                places[members].mesh = self
            return places[members]

        self.decode_context = along("decode_context")
        self.tensor = along("tensor", "decode_context")
        self.prefill_context = along("prefill_context")
        self.pipeline = along("pipeline")
        self.data = along("data")
        stage = "prefill_context", "tensor", "decode_context"
        self.expert = along("data", *stage) if layout.expert_parallel else along()
        # Of those, the ranks that have other rows than this one.
        self.exchange = along("data", "prefill_context") if layout.expert_parallel else along()
        self.engine = along("pipeline", *stage)  # the ranks that one scheduler leads
        self.world = along("data", "pipeline", *stage)

    def __str__(self) -> str:
        is_plain = self.layout == ParallelLayout(tensor=self.layout.tensor)
        return str(self.world) if is_plain else f"{self.world} with {self.layout}"

    def at(self, rank: int) -> "Mesh":
        """The place of another of this engine's ranks."""
        return Mesh(self.layout, self.rank - self.engine.rank + rank)


def _device_mesh(layout: ParallelLayout, rank: int) -> Callable[[Sequence[str]], list[int]]:
    """What gives the ranks that differ from this one only on some axes."""
    if layout.size == 1:  # which a torch that is built without `distributed` can run
        return lambda names: [0]
    sizes = {name: getattr(layout, name) for name in ("data", "pipeline", "prefill_context")}
    sizes |= {"tensor": layout.tensor // layout.decode_context, "decode_context": layout.decode_context}
    numbers = torch.arange(layout.size, device="cpu").view(*sizes.values())
    # Its own groups would need torch's default one, and could not be woken when a rank is lost.
    mesh = torch.distributed.device_mesh.DeviceMesh(
        "cpu", numbers, mesh_dim_names=tuple(sizes), _init_backend=False, _rank=rank
    )
    ours = list(zip(sizes, mesh.get_coordinate() or (), strict=True))
    return lambda names: mesh.mesh[tuple(slice(None) if name in names else at for name, at in ours)].flatten().tolist()


WHOLE = Mesh(ParallelLayout()).tensor


class ShardedDim(int):
    """A size that stands for a run of a larger one. A weight that is read with it in its shape is cut to that run.

    `heads * head_size` is a share again. Any other arithmetic gives a plain number, which no stored tensor will fit.
    """

    whole: int
    starts: list[int]  # of every rank's run
    rank: int

    def __new__(cls, size: int, whole: int, starts: list[int], rank: int) -> Self:
        share = super().__new__(cls, size)
        share.whole, share.starts, share.rank = whole, starts, rank
        return share

    def __mul__(self, width: Any) -> Any:
        if not isinstance(width, int):
            return NotImplemented
        return ShardedDim(int(self) * width, self.whole * width, [start * width for start in self.starts], self.rank)

    def __reduce__(self) -> Any:
        return ShardedDim, (int(self), self.whole, self.starts, self.rank)

    @property
    def start(self) -> int:
        return self.starts[self.rank]

    def overlap(self, rank: int) -> int:
        """How much of the beginning of a rank's run is in the run before it too."""
        return max(0, self.starts[rank - 1] + self - self.starts[rank]) if rank else 0


def adds_bias(inputs: int) -> bool:
    """Of the ranks whose products are summed, only the first does."""
    return not (isinstance(inputs, ShardedDim) and inputs.rank)


class CutCheckpoint(Renamed):
    """Files are mapped, so rows outside a share are never read from the disk."""

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return super().read(name, tuple(map(whole_size, shape)))[tuple(map(_run, shape))]

    def read_matrix(self, module: str, shape: tuple[int, int]) -> Weight:
        outputs, inputs = shape
        weight = rows_of(super().read_matrix(module, (whole_size(outputs), whole_size(inputs))), _run(outputs))
        return _columns_of(weight, inputs) if isinstance(inputs, ShardedDim) else weight


def share_format(form: BlockFormat, inputs: int) -> BlockFormat | None:
    """Of every rank's share of a weight's columns, if they can all stay codes."""
    return form.cut_at(inputs, *inputs.starts) if isinstance(inputs, ShardedDim) else form


def _columns_of(weight: Weight, inputs: ShardedDim) -> Weight:
    """With zeros in the overlap."""
    columns, overlap = _run(inputs), inputs.overlap(inputs.rank)
    if isinstance(weight, Blocks):
        if form := share_format(weight.form, inputs):
            return weight.columns(form, columns.start, columns.stop, overlap)
        weight = weight.dequantize()
    if isinstance(weight, Tensor):
        return _blank(weight[:, columns], overlap)
    if (group := math.gcd(weight.form.group, columns.start, inputs, overlap)) % RUN or weight.order is not None:
        return _blank(weight.dequantize()[:, columns], overlap)
    weight, groups = (
        weight.restate(replace(weight.form, group=group)),
        slice(columns.start // group, columns.stop // group),
    )
    scales = _blank(weight.scales[:, groups], overlap // group)
    return replace(weight, codes=weight.codes[:, columns], scales=scales, zeros=weight.zeros[:, groups])


def _blank(x: Tensor, columns: int) -> Tensor:
    if columns:
        x = x.clone()
        x[:, :columns] = 0
    return x


def whole_size(size: int) -> int:
    return size.whole if isinstance(size, ShardedDim) else size


def _run(size: int) -> slice:
    return slice(size.start, size.start + size) if isinstance(size, ShardedDim) else slice(None)
