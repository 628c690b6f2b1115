"""Counts the bytes that a rank sends in a step, by running the step's collectives on tensors that have no memory."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from spillgate.engine.devices.arena import endless_arena
from spillgate.engine.models.sharding import Mesh, RankInfo
from spillgate.engine.parallel_layout import ParallelLayout
from spillgate.engine.runner.workspace import Workspace
from spillgate.kernels.tracing import trace


class CountingMesh(Mesh):
    def __init__(self, layout: ParallelLayout, rank: int) -> None:
        self.sent, self._is_counted = 0, layout.engine_size == 1 and not layout.in_lockstep
        super().__init__(layout, rank, partial(_Axis, rank))

    def count(self, workspace: Workspace, rows: int) -> int:
        """For a step in which so many sequences decode, with no drafts. It is the same for every KV format."""
        if not self._is_counted:
            self._is_counted, (stages, _) = True, workspace.outline(endless_arena())
            for stage in stages.forward, stages.sample:
                calls = trace(workspace.kernels, partial(stage, arena=endless_arena(), rows=rows))
                for call in (call for call in calls if call.kernel == "call"):
                    call.launch(workspace.kernels)
        return self.sent


class _Axis(RankInfo):
    """As NCCL's rings would."""

    mesh: CountingMesh

    def __init__(self, rank: int, members: Sequence[int]) -> None:
        super().__init__(members.index(rank), len(members))

    def rows(self, x: Tensor, live: Tensor) -> int:
        return len(x)

    def all_reduce(self, x: Tensor, live: Tensor | None = None) -> None:
        self.mesh.sent += 2 * x.nbytes * (self.size - 1) // self.size

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        self.mesh.sent += x.nbytes * (self.size - 1)

    def all_to_all(self, out: Tensor, x: Tensor) -> None:
        self.mesh.sent += x.nbytes * (self.size - 1) // self.size

    reduce_scatter = all_to_all

    def send_to(self, x: Tensor, rank: int, live: Tensor | None = None) -> None:
        self.mesh.sent += x.nbytes

    def receive_from(self, x: Tensor, rank: int, live: Tensor | None = None) -> None:
        pass

    def broadcast(self, x: Tensor) -> None:
        self.mesh.sent += x.nbytes
