"""A daemon in a process of its own, and engines that map what it holds."""

import fcntl
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from spillgate.engine import Engine, EngineConfig, SamplingParams, StartupError
from spillgate.engine.devices import open_device
from spillgate.engine.models.weights import Weights
from spillgate.engine.startup import backends, loading, weight_cache
from spillgate.engine.startup.backends import choose_backend, model_shapes
from spillgate.engine.startup.model import describe_target, load_target
from spillgate.engine.startup.preload import preload
from tiny import random_prompt, save_tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=10, ignore_eos=True)
PROMPTS = [random_prompt(0, 20), random_prompt(1, 3)]
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "kv_offloading_size": 0, "num_gpu_blocks_override": 16}
# Without the server's packages, which a GPU machine may lack.
DAEMON = """
import json, logging, sys
from spillgate.engine import EngineConfig
from spillgate.engine.startup.preload import preload
logging.basicConfig(level=logging.INFO, stream=sys.stdout)
preload(EngineConfig(**json.loads(sys.argv[1])))
"""


@contextmanager
def daemon(settings):
    config = json.dumps(asdict(EngineConfig(**settings)))
    command = [sys.executable, "-P", "-c", DAEMON, config]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("Holding" in line for line in process.stdout), "the daemon ended"
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    """The settings of a quantized model with a drafter, which a daemon holds."""
    folder = tmp_path_factory.mktemp("preloaded")
    save_tiny_model(folder / "model", intermediate_size=96)
    save_tiny_model(folder / "drafter", num_hidden_layers=1, intermediate_size=96)
    settings = SMALL | {
        "model": str(folder / "model"),
        "device": "cpu",
        "quantization": "int8",
        "speculative_config": {"method": "draft_model", "model": str(folder / "drafter"), "num_speculative_tokens": 2},
        "weight_cache_socket_dir": str(folder / ("longer than a socket's path may be" * 3)),
    }
    with daemon(settings):
        yield settings


def replies(settings, **changes):
    with Engine(EngineConfig(**settings | changes)) as engine:
        return engine.generate(PROMPTS, GREEDY)


def load_weights(settings):
    config = EngineConfig(**settings | {"load_format": "ipc_cache"})
    folder, device = Path(config.model), open_device(config.device)
    spec = describe_target(folder, config)
    kernels, _ = choose_backend(config, device, model_shapes(spec, torch.bfloat16, 16))
    return load_target(spec, folder, config, device, kernels, torch.bfloat16)


def mapping_of(memory):
    """Its permissions, inode and name."""
    lines = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    return next((words[1], *words[4:6]) for words in lines if words[0].startswith(f"{memory.data_ptr():x}-"))


def test_mapped_weights_give_the_same_tokens(held, caplog):
    caplog.set_level(logging.INFO)
    assert replies(held, load_format="ipc_cache") == replies(held)
    assert caplog.text.count("Mapped the preloaded weights") == 2
    assert "from disk" not in caplog.text


def test_only_the_check_that_the_daemon_has_passed_is_skipped(held, monkeypatch):
    checked = set()
    monkeypatch.setattr(backends, "run_check", lambda name, kernels, device, shapes: checked.add(shapes.page_size))
    for block_size in 16, 8:
        replies(held, load_format="ipc_cache", block_size=block_size, speculative_config={"method": "none"})
    assert checked == {8}


def test_engines_share_one_copy_that_none_can_change(held):
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    first, second = (load_weights(held).resident.memory for _ in range(2))
    assert mapping_of(first) == mapping_of(second)
    assert mapping_of(first)[::2] == ("r--s", "/memfd:spillgate")
    assert len(list(Path("/proc/self/fd").iterdir())) == descriptors

    folder = Path(held["weight_cache_socket_dir"])
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]


@pytest.fixture
def tuned(held, tmp_path):
    """The weights of a fine-tune, with the size and the time of the original's."""
    original = Path(held["model"], "model.safetensors")
    path = shutil.copytree(original.parent, tmp_path / "model") / original.name
    weights = load_file(original)
    weights["model.layers.1.self_attn.o_proj.weight"] *= -1
    save_file(weights, path, {"format": "pt"})
    shutil.copystat(original, path)
    assert path.stat().st_size == original.stat().st_size
    return path


def test_a_fine_tune_of_the_same_shape_is_not_mistaken(held, tuned, caplog):
    settings = held | {"model": str(tuned.parent), "speculative_config": {"method": "none"}}
    assert replies(settings, load_format="ipc_cache") == replies(settings) != replies(settings, model=held["model"])
    assert "from disk, as the preloaded weights differ in checkpoint\n" in caplog.text


@pytest.mark.parametrize("blind", ["stamp_inodes", "stamp_contents"])
def test_either_stamp_alone_tells_a_fine_tune(held, tuned, caplog, monkeypatch, blind):
    """Files in reproducible images have the same inodes and times, and samples may miss a small change."""
    stamp, original = getattr(loading, blind), Path(held["model"], tuned.name)
    monkeypatch.setattr(loading, blind, lambda *given: stamp(*given[:-1], [original]))
    load_weights(held | {"model": str(tuned.parent)})
    assert "differ in checkpoint\n" in caplog.text


def test_a_file_that_is_replaced_while_it_is_read_is_refused(held, tuned, monkeypatch):
    pack = Weights._pack

    def replace_and_pack(*arguments):
        shutil.copy2(Path(held["model"], tuned.name), tuned.with_suffix(".new")).replace(tuned)
        pack(*arguments)

    monkeypatch.setattr(Weights, "_pack", replace_and_pack)
    with pytest.raises(StartupError, match="changed after loading began"):
        load_weights(held | {"model": str(tuned.parent)})


def test_the_folder_is_locked_against_cleaners_of_old_files(held):
    descriptor = os.open(held["weight_cache_socket_dir"], os.O_RDONLY)
    with pytest.raises(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(descriptor)


def test_a_killed_daemons_socket_is_passed_over_and_then_removed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as killed:
        killed.bind("killed.sock")
    with pytest.raises(weight_cache.NotHeldError, match="no `spillgate preload` listens"):
        weight_cache.find({}, str(tmp_path))
    with ExitStack() as resources:
        listener = weight_cache.Listener(str(tmp_path), resources)
        listener.open()
        assert list(tmp_path.iterdir()) == [listener.address]
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"quantization": "int4"}, "differ in --quantization\n"),
        ({"attention_backend": "reference"}, "differ in back end\n"),
        ({"weight_cache_socket_dir": "/nowhere/at/all"}, "no `spillgate preload` listens in /nowhere/at/all"),
    ],
)
def test_a_mismatch_is_named_and_loaded_from_disk(held, caplog, change, warning):
    memory = load_weights(held | change).resident.memory
    assert warning in caplog.text
    assert memory.any()


def test_serving_and_waking_outlive_the_daemon(held, tmp_path, caplog):
    model = shutil.copytree(held["model"], tmp_path / "model")
    settings = held | {"model": str(model), "weight_cache_socket_dir": str(tmp_path / "sockets")}
    with daemon(settings):
        engine = Engine(EngineConfig(**settings, load_format="ipc_cache"))
        resident = load_weights(settings).resident
        mapping, content = mapping_of(resident.memory), resident.memory.clone()
        resident.release()
        assert not resident.memory.any()
        resident.restore()
        assert mapping_of(resident.memory) == mapping
    assert "from disk" not in caplog.text
    with engine:
        assert engine.generate(PROMPTS, GREEDY) == replies(settings)

    resident.release()
    resident.restore()
    assert "from disk, as no `spillgate preload` listens" in caplog.text
    assert torch.equal(resident.memory, content)

    resident.release()
    content = bytearray((model / "model.safetensors").read_bytes())
    content[-1] ^= 1
    (model / "model.safetensors").write_bytes(content)
    with pytest.raises(StartupError, match="now hold other weights"):
        resident.restore()


def test_each_rank_maps_its_own_shard(held, tmp_path, caplog, capfd):
    caplog.set_level(logging.INFO)
    settings = held | {"tensor_parallel_size": 2, "weight_cache_socket_dir": str(tmp_path), "quantization": None}
    settings["dtype"] = "float32"
    with daemon(settings | {"data_parallel_size": 2}):  # engines that share nothing have the shards of one
        mapped = replies(settings, load_format="ipc_cache")
        assert caplog.text.count("Mapped the preloaded weights") == 2
        assert "from disk" not in caplog.text + capfd.readouterr().err  # the other rank's log
        assert mapped == replies(settings, load_format="ipc_cache", tensor_parallel_size=1)
    assert "from disk, as the preloaded weights differ in shard\n" in caplog.text


def test_a_daemon_that_hangs_costs_only_a_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_cache, "_PATIENCE", 0.05)
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as hung:
        hung.bind("hung.sock")
        hung.listen()
        with pytest.raises(weight_cache.NotHeldError, match=r"hung.sock gave no usable answer \(timed out\)"):
            weight_cache.find({}, str(tmp_path))


def test_a_folder_that_others_can_write_to_is_not_trusted(held, tmp_path):
    tmp_path.chmod(0o777)
    with pytest.raises(weight_cache.NotHeldError, match="other users can write"):
        weight_cache.find({}, str(tmp_path))
    with pytest.raises(StartupError, match="other users can write"):
        preload(EngineConfig(**held | {"weight_cache_socket_dir": str(tmp_path)}))


@pytest.mark.gpu
def test_on_a_gpu(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    save_tiny_model(tmp_path / "model", vocab_size=2**19, hidden_size=256, tie_word_embeddings=True)  # 256 MiB
    settings = SMALL | {"model": str(tmp_path / "model"), "device": "cuda", "attention_backend": "triton"}
    settings |= {"weight_cache_socket_dir": str(tmp_path / "sockets")}
    expected = replies(settings)
    with daemon(settings):
        engine = Engine(EngineConfig(**settings, load_format="ipc_cache"))
        assert "Mapped the preloaded weights" in caplog.text

        device = open_device("cuda")
        config, folder = EngineConfig(**settings, load_format="ipc_cache"), tmp_path / "model"
        spec = describe_target(folder, config)
        kernels, _ = choose_backend(config, device, model_shapes(spec, torch.bfloat16, 16))
        allowed, available = device.allowed_memory(1), device.available_memory()
        loaded = load_target(spec, folder, config, device, kernels, torch.bfloat16)
        assert available - device.available_memory() < loaded.nbytes / 4  # it is no copy,
        assert allowed - device.allowed_memory(1) >= loaded.nbytes  # but it counts against the share

        content = loaded.resident.memory.cpu()
        loaded.resident.release()
        loaded.resident.restore()
        assert torch.equal(loaded.resident.memory.cpu(), content)
    with engine:
        assert engine.generate(PROMPTS, GREEDY) == expected
    loaded.resident.release()
    loaded.resident.restore()
    assert torch.equal(loaded.resident.memory.cpu(), content)
