"""The thread that stands in for a GPU's stream."""

import gc
import threading
import weakref
from functools import partial

import pytest
import torch

from spillgate.engine.devices.base import Device
from spillgate.engine.devices.cpu import CpuDevice
from spillgate.engine.devices.stream import Stream


def test_jobs_run_in_order_and_a_failure_reaches_only_those_who_wait_for_it():
    stream, gate, done = Stream(), threading.Event(), []
    jobs = gate.wait, partial(done.append, 1), lambda: 1 / 0, partial(done.append, 2)
    *_, failing, last = map(stream.submit, jobs)  # a busy stream holds nobody up
    assert not done
    gate.set()
    last()
    assert done == [1, 2]
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            failing()


def test_an_idle_stream_has_begun_a_job_when_submit_returns():
    stream, done = Stream(), []
    for number in range(100):
        wait = stream.submit(partial(done.append, number))
        assert done[-1:] == [number]
        wait()


def test_a_finished_job_keeps_nothing_alive():
    stream, tensor = Stream(), torch.zeros(1)
    wait, alive = stream.submit(tensor.zero_), weakref.ref(tensor)
    wait()
    del tensor
    assert not alive()


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_the_thread_ends_with_its_stream(closed):
    stream, threads = Stream(), []
    stream.submit(lambda: threads.append(threading.current_thread()))()
    if closed:
        stream.close()
        with pytest.raises(RuntimeError, match="closed"):
            stream.submit(print)
    else:
        del stream
        gc.collect()
    assert not threads[0].is_alive()


@pytest.mark.parametrize("copier", [CpuDevice.copier, Device.copier])
def test_a_copier_copies_only_the_leading_elements(copier):
    target, source = torch.zeros(4, dtype=torch.int32), torch.zeros(4, dtype=torch.int32)
    copy = copier(None, target, source)
    source += 7
    copy(3)
    assert target.tolist() == [7, 7, 7, 0]
