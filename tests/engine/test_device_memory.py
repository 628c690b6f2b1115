"""Memory that is given back under its addresses, and memory that processes share."""

import os
import subprocess
import sys
from contextlib import closing

import pytest
import torch

from spillgate.engine.devices import open_device

SIZE = 256 << 20
READER = """
import sys, torch
from spillgate.engine.devices import open_device
memory = open_device(sys.argv[1]).map_shared(int(sys.argv[2]), int(sys.argv[3]))
print(int(memory[-1]), flush=True)
memory.zero_()
print(int(memory[-1]))
"""


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with closing(open_device(request.param)) as device:
        yield device


def test_vacated_memory_comes_back_zeroed_at_its_address(device):
    memory = device.allocate(SIZE).fill_(7)
    view = memory[-9:]
    if memory.is_cpu:
        process = pytest.importorskip("psutil").Process()
        resident = process.memory_info().rss
        device.vacate(memory)
        assert process.memory_info().rss < resident - 0.9 * SIZE
    else:
        device.vacate(memory)
        assert not device._spans[memory.data_ptr()].filled
    device.reoccupy(memory)
    assert not view.any()
    memory.fill_(3)
    assert view.tolist() == [3] * 9


def test_shared_memory_outlives_its_maker_and_can_be_mapped_again(device):
    memory, descriptor = device.allocate_shared(SIZE)
    memory.fill_(7)
    device.seal(descriptor)
    del memory
    mapped = device.map_shared(descriptor, SIZE)
    device.vacate(mapped)
    device.remap_shared(mapped, descriptor)
    os.close(descriptor)
    assert torch.equal(mapped[:: 1 << 20].cpu(), torch.full([256], 7, dtype=torch.uint8))


def test_another_process_reads_shared_memory_but_cannot_write_it(device):
    memory, descriptor = device.allocate_shared(4096)
    memory.fill_(7)
    device.seal(descriptor)
    command = [sys.executable, "-P", "-c", READER, device.torch_device.type, str(descriptor), "4096"]
    reader = subprocess.run(command, pass_fds=[descriptor], capture_output=True, text=True)
    os.close(descriptor)
    assert reader.stdout == "7\n" and reader.returncode, reader.stderr
    assert memory.min() == 7
