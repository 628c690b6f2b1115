"""Recorded steps, and the arena that they share with each other and with eager work."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import dlpack

from spillgate.engine.devices.arena import Arena, ArenaError
from spillgate.engine.devices.base import Device, Tuning, collect_frozen_too
from spillgate.kernels.interface import Kernels, Replay
from spillgate.kernels.types import Launch

# Launches kernels for so many rows, taking its temporaries from the arena.
Stage = Callable[[Kernels, Arena, int], None]


def buckets(most: int, tuning: Tuning) -> list[int]:
    """The row counts to record, largest first. Few, as each graph costs memory and start-up time."""
    largest = min(most, tuning.largest_recording or most)
    sizes = {1 << power for power in range(largest.bit_length())}
    if not tuning.padding_is_free:  # with the halfway sizes, padding is at most a third of a step of 16 rows or more
        sizes |= {size * 3 // 2 for size in sizes if size >= 16}
    return sorted({min(size, largest) for size in sizes} | {largest}, reverse=True)


@contextmanager
def frozen_garbage() -> Iterator[None]:
    """A finalizer that ran during a capture could free or unload something on the device, which breaks the graph."""
    was_enabled = gc.isenabled()
    gc.freeze()  # torch's own collections between captures then have next to nothing to visit
    gc.disable()
    try:
        yield
    finally:
        gc.unfreeze()
        if was_enabled:
            gc.enable()


class GraphPool:
    """Every recording uses the arena from its start, so nothing in it outlives a replay or a borrow."""

    def __init__(self, device: Device, memory: Tensor) -> None:
        self.peak_borrowed = 0
        self._device, self.memory = device, memory
        self._recordings: dict[tuple[Stage, Launch], dict[int, Replay]] = {}  # by rows, smallest first
        # Of engines that step together: it waits for a stage's turn, and gives the rows that all are to run it on.
        self.agree: Callable[[Stage, int], int | None] | None = None
        self._stream: Hashable | None = None
        self._loan: StorageWeakRef | None = None

    def __len__(self) -> int:
        return sum(map(len, self._recordings.values()))

    def record(self, kernels: Kernels, stage: Stage, rows: int, launch: Launch = Launch.RECORDED) -> None:
        self._claim("record")
        replay = record(self._device, kernels, lambda tracer: stage(tracer, Arena(self.memory), rows))
        recordings = self._recordings.get((stage, launch), {}) | {rows: replay}
        self._recordings[stage, launch] = dict(sorted(recordings.items()))

    def clear(self) -> None:
        """Never drop only some: a CUDA Graph that goes frees the cuBLAS workspace that all of them use."""
        self._recordings.clear()

    def sizes(self, stage: Stage) -> list[int]:
        return list(self._recordings.get((stage, Launch.RECORDED), ()))

    def bucket(self, stage: Stage, rows: int, launch: Launch = Launch.RECORDED) -> int | None:
        """The size of the smallest recording that holds `rows`."""
        for size in self._recordings.get((stage, launch), ()):
            if size >= rows:
                return size
        return None

    def run(self, kernels: Kernels, stage: Stage, rows: int, launch: Launch = Launch.RECORDED) -> None:
        self.prepare(kernels, stage, rows, launch)()

    def prepare(self, kernels: Kernels, stage: Stage, rows: int, launch: Launch = Launch.RECORDED) -> Replay:
        """`run`, for later. Any thread may call this, so that the stream need not look things up between kernels."""
        if bucket := self.bucket(stage, rows, launch):
            return partial(self._replay, self._recordings[stage, launch][bucket])
        return partial(self.borrow, lambda arena: stage(kernels, arena, rows))

    def borrow(self, use: Callable[[Arena], None]) -> None:
        """Lend the whole arena to eager work. It must keep none of the tensors that it takes."""
        self._claim("borrow")
        # A second storage object over the same bytes: it lives exactly as long as some view of the loan does.
        memory = dlpack.from_dlpack(dlpack.to_dlpack(self.memory))  # type: ignore[attr-defined]
        self._loan = StorageWeakRef(memory.untyped_storage())
        arena = Arena(memory)
        try:
            use(arena)
        except BaseException:
            self._loan = None  # the traceback holds its tensors, but nothing will use them
            raise
        self.peak_borrowed = max(self.peak_borrowed, arena.peak)

    def _replay(self, replay: Replay) -> None:
        self._claim("replay")
        replay()

    def _claim(self, action: str) -> None:
        if self._loan and not self._loan.expired():
            collect_frozen_too()  # a library may have left the loan in a dead cycle
        if self._loan and not self._loan.expired():
            raise ArenaError(f"cannot {action}: a tensor borrowed from the arena is still alive")
        self._loan = None
        stream = self._device.current_stream()
        if self._stream is None:
            self._stream = stream
        if stream != self._stream:  # only the order of one stream keeps the arena's users apart
            raise ArenaError(f"cannot {action} from a stream other than the arena's own")


def record(device: Device, kernels: Kernels, step: Callable[[Kernels], None]) -> Replay:
    """The device may run `step` once while it captures it."""
    replay = kernels.record(step)
    return device.capture(replay) if kernels.capturable else replay
