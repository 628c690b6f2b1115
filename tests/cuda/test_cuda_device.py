"""CudaDevice over a torch.cuda that has the real signatures and does nothing."""

import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from spillgate.engine.devices.cuda import CudaDevice


@pytest.fixture
def cuda(monkeypatch):
    cuda = mock.Mock()
    for name in "current_stream", "stream", "graph", "synchronize", "empty_cache", "mem_get_info":
        cuda.attach_mock(mock.create_autospec(getattr(torch.cuda, name)), name)
    cuda.mem_get_info.return_value = 70 << 30, 80 << 30
    cuda.current_device.return_value = 0
    cuda.get_device_properties.return_value = SimpleNamespace(
        name="Card", uuid=1, major=9, minor=0, total_memory=80 << 30
    )
    cuda.stream.return_value, cuda.graph.return_value = mock.MagicMock(), mock.MagicMock()
    monkeypatch.setattr(torch, "cuda", cuda)
    return cuda


def test_a_step_runs_once_on_the_capture_stream_before_it_is_captured_there(cuda):
    seen = []

    def launch():
        seen.append([context.return_value.__enter__.called for context in (cuda.stream, cuda.graph)])

    replay = CudaDevice().capture(launch)
    assert seen == [[True, False], [True, True]]
    stream = cuda.graph.call_args.kwargs["stream"]
    cuda.stream.assert_called_once_with(stream)
    stream.wait_stream.assert_called_once_with(cuda.current_stream.return_value)

    alive = weakref.ref(launch)
    del launch
    replay()
    cuda.CUDAGraph.return_value.replay.assert_called_once_with()
    assert len(seen) == 2 and alive()


def test_running_out_of_memory_is_raised_by_the_wait_after_the_queued_kernels_end(cuda):
    wait = CudaDevice().submit(mock.Mock(side_effect=torch.OutOfMemoryError("full")))
    cuda.Event.return_value.synchronize.assert_not_called()
    with pytest.raises(torch.OutOfMemoryError, match="full"):
        wait()
    cuda.Event.return_value.synchronize.assert_called_once_with()


def test_the_memory_share_counts_only_what_this_process_took(cuda):
    device = CudaDevice()
    cuda.mem_get_info.return_value = 62 << 30, 80 << 30
    assert device.allowed_memory(0.5) == 32 << 30
