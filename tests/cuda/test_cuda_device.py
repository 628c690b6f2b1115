"""CudaDevice over a torch.cuda that has the real signatures and does nothing."""

import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from spillgate.engine import EngineConfig, StartupError
from spillgate.engine.devices import host_memory, machine, open_device
from spillgate.engine.devices.cuda import CudaDevice, tune_for
from spillgate.engine.startup import backends, sizing
from spillgate.kernels.interface import UnavailableError
from spillgate.kernels.shapes import Shapes


@pytest.fixture
def cuda(monkeypatch):
    cuda = mock.Mock()
    for name in "current_stream", "stream", "graph", "synchronize", "empty_cache", "mem_get_info":
        cuda.attach_mock(mock.create_autospec(getattr(torch.cuda, name)), name)
    cuda.mem_get_info.return_value = 70 << 30, 80 << 30
    cuda.current_device.return_value, cuda.device_count.return_value = 0, 1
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


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_a_gpu_that_cuda_cannot_use_stops_the_start_and_names_the_driver(cuda, monkeypatch, name):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    cuda.is_available.return_value = False
    with pytest.raises(StartupError, match="driver 580 or later"):
        open_device(name)
    cuda.device_count.return_value = 0
    assert open_device("auto").torch_device.type == "cpu"


def test_the_reference_serves_on_a_gpu_only_by_name(cuda, monkeypatch):
    def load(name, *_, real=backends.load_backend):
        if name == "flashinfer":
            raise UnavailableError("it is not installed")
        if name == "triton":
            raise RuntimeError("Failed to find C compiler")
        return real(name, *_)

    monkeypatch.setattr(backends, "load_backend", load)
    shapes = Shapes(dtype=torch.half, inputs=8, outputs=8, heads=1, kv_heads=1, head_size=8, vocab_size=8, page_size=1)
    with pytest.raises(StartupError, match=r"not installed.*C compiler.*--attention-backend reference"):
        backends.choose_backend(EngineConfig(model=""), CudaDevice(), shapes)
    named = EngineConfig(model="", attention_backend="reference")
    assert backends.choose_backend(named, CudaDevice(), shapes)[0].name == "reference"


@pytest.mark.parametrize(
    ("gpus", "ranks", "available", "taken"), [(4, 1, 240, 20), (4, 2, 240, 40), (4, 1, 30, 10), (1, 1, 240, 64)]
)
def test_replicas_share_the_hosts_memory_by_its_gpus_even_if_each_sees_one(tmp_path, gpus, ranks, available, taken):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text(f"MemTotal: {240 << 20} kB\n")
    others = [("0x10de", "0x068000"), ("0x1a03", "0x030000")]  # an NVSwitch, and the board's own display
    for number, (vendor, kind) in enumerate([("0x10de", "0x030200")] * gpus + others):
        (folder := tmp_path / f"sys/bus/pci/devices/{number}").mkdir(parents=True)
        (folder / "vendor").write_text(f"{vendor}\n")
        (folder / "class").write_text(f"{kind}\n")
    tuning = tune_for(80 << 30, 9, machine.memory_for_each_gpu(1, tmp_path))
    config = EngineConfig(model="", tensor_parallel_size=ranks)
    assert sizing.host_bytes(config, tuning, available << 30, 1 << 30) == taken << 30


@pytest.mark.parametrize("limit", [99, 1])
def test_the_host_pool_is_pinned_as_copies_need_it_and_none_spans_two_pieces(cuda, monkeypatch, limit):
    monkeypatch.setattr(host_memory, "PIECE", 100)
    monkeypatch.setattr(torch, "zeros", lambda *size, device=None: torch.full(size, 0))
    host, on_device, pinned, copies = torch.full((950,), 0).byte(), torch.arange(240).byte().view(4, 60), {}, []
    runtime, copy = cuda.cudart.return_value, torch.Tensor.copy_
    runtime.cudaHostRegister = lambda at, size, _: (
        len(pinned) >= limit or pinned.update({at - host.data_ptr(): size}) or 0
    )
    runtime.cudaHostUnregister = lambda at: pinned.pop(at - host.data_ptr())
    monkeypatch.setattr(torch.Tensor, "copy_", lambda to, of, **_: copies.append(to.numel()) or copy(to, of))
    device = CudaDevice()
    with device.pinned_as_used(host):
        assert not pinned
        device.copy_aside([(host[130:370].view(4, 60), on_device)])
        device.copy_aside([(on_device[0], host[890:])])
        assert copies == [70, 100, 70, 10, 50]
        assert pinned == ({100: 100, 200: 100, 300: 100, 800: 100, 900: 50} if limit > 1 else {100: 100})
    assert host[130:370].tolist() == list(range(240)) and not on_device[0].any() and not pinned
