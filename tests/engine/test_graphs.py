"""The rules of the arena and of recording."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from spillgate.engine.devices import open_device
from spillgate.engine.devices.arena import ArenaError
from spillgate.engine.runner.graphs import GraphPool, buckets, frozen_garbage
from spillgate.kernels.reference import ReferenceKernels
from spillgate.kernels.tracing import RecordingError

KERNELS = ReferenceKernels()


class Copier:
    """A stage that moves `source` to `target` through the arena."""

    def __init__(self):
        self.source, self.target = torch.zeros(8, 4), torch.zeros(8, 4)
        self.live, self.index = torch.tensor([8], dtype=torch.int32), torch.arange(8, dtype=torch.int32)

    def __call__(self, kernels, arena, rows):
        between = arena.take(rows, 4, dtype=torch.float32)
        kernels.gather(between, self.source, self.index[:rows], self.live)
        kernels.gather(self.target[:rows], between, self.index[:rows], self.live)


@pytest.fixture
def stage():
    return Copier()


@pytest.fixture
def pool(stage):
    pool = GraphPool(open_device("cpu"), torch.zeros(1024, dtype=torch.uint8))
    for rows in 4, 2:
        pool.record(KERNELS, stage, rows)
    return pool


@pytest.mark.parametrize(("rows", "bucket"), [(1, 2), (3, 4), (4, 4), (5, None)])
def test_a_step_replays_the_next_bucket_or_borrows(pool, stage, rows, bucket):
    stage.source.normal_()
    stage.live.fill_(rows)
    pool.run(KERNELS, stage, rows)
    assert torch.equal(stage.target[:rows], stage.source[:rows])
    assert not stage.target[rows:].any()
    assert (pool.bucket(stage, rows), pool.peak_borrowed) == (bucket, 0 if bucket else 256)


def test_a_borrow_cannot_exceed_the_arena(pool, stage):
    with pytest.raises(ArenaError, match="1028 bytes"):
        pool.borrow(lambda arena: arena.take(257, dtype=torch.float32))
    pool.run(KERNELS, stage, 2)


def test_a_replay_during_a_borrow_raises(pool, stage):
    with pytest.raises(ArenaError, match="cannot replay"):
        pool.borrow(lambda arena: pool.run(KERNELS, stage, 2))


def test_a_view_that_outlives_its_borrow_stops_the_next_replay(pool, stage):
    kept = []
    pool.borrow(lambda arena: kept.append(arena.take(8, dtype=torch.float32)[2:4]))
    with pytest.raises(ArenaError, match="still alive"):
        pool.run(KERNELS, stage, 2)
    kept.clear()
    pool.run(KERNELS, stage, 2)


def test_a_view_in_a_dead_cycle_stops_nothing_though_garbage_is_frozen(pool, stage):
    cycle = []
    pool.borrow(lambda arena: cycle.extend([cycle, arena.take(8, dtype=torch.float32)]))
    with frozen_garbage():
        cycle = None
        pool.record(KERNELS, stage, 1)
        assert gc.get_freeze_count() and pool.bucket(stage, 1) == 1


def test_another_stream_may_not_borrow(pool):
    with ThreadPoolExecutor() as other, pytest.raises(ArenaError, match="stream"):
        other.submit(pool.borrow, lambda arena: None).result()


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x + 1,
        lambda x: x.zero_(),
        lambda x: x[0, 0].item(),
        lambda x: x.T.reshape(-1),
        lambda x: torch.tensor([1]),
    ],
    ids=["arithmetic", "in place", "sync", "hidden copy", "constant"],
)
def test_recording_refuses_what_a_replay_would_skip(pool, stage, work):
    with pytest.raises(RecordingError):
        pool.record(KERNELS, lambda kernels, arena, rows: work(stage.source), 1)


def test_buckets():
    cpu = open_device("cpu").tuning
    assert buckets(24, cpu) == [24, 16, 8, 4, 2, 1]
    gpu = replace(cpu, padding_is_free=False, largest_recording=128)
    assert buckets(8192, gpu) == [128, 96, 64, 48, 32, 24, 16, 8, 4, 2, 1]


def test_garbage_collection_is_off_only_while_recording():
    with frozen_garbage():
        assert not gc.isenabled()
    assert gc.isenabled()
