import os
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from ranks import ranks_as_threads
from spillgate.engine import Engine, EngineConfig
from spillgate.engine.kv import tiers
from spillgate.engine.parallel import collectives, links
from spillgate.engine.startup import backends, calibration
from tiny import save_tiny_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny model's folder, and the same model in transformers."""
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny_model(folder)


@pytest.fixture
def always_load(monkeypatch):
    """A tiny model computes so fast that a busy machine could make loading look the slower way."""
    monkeypatch.setattr(tiers, "_NEGLIGIBLE", 60)
    monkeypatch.setattr(tiers, "_MIN_PATIENCE", 60)


@pytest.fixture
def unchecked(monkeypatch):
    """For tests that start many engines: checking the kernels is nearly all of a tiny one's start."""
    monkeypatch.setattr(backends, "_checked", lambda kernels, device, shapes: kernels)


@pytest.fixture
def other_machine(monkeypatch):
    """Once it is called, the keys' centers are rounded otherwise."""
    mean_key = calibration._mean_key
    return lambda: monkeypatch.setattr(calibration, "_mean_key", lambda *given: mean_key(*given) * 1.001)


@pytest.fixture
def followers():
    """Makes ranks threads of this process. Gives each follower's future."""
    with ranks_as_threads() as futures:
        yield futures


@pytest.fixture
def gloo_as_nccl(monkeypatch):
    """Ranks make the calls that they would on GPUs, and send their padding too."""

    def gloo(store, rank, size, options):
        return links.dist.ProcessGroupGloo(store, rank, size, options._timeout)

    gloo.Options = SimpleNamespace
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(os, "environ", dict(os.environ))  # it sets NCCL's
    monkeypatch.setattr(links.dist, "ProcessGroupNCCL", gloo, raising=False)
    monkeypatch.setattr(collectives, "_group", collectives.NcclGroup)


@pytest.fixture
def start(llama):
    """Starts engines, on the tiny Llama in float32 unless told otherwise, and closes them after the test."""
    with ExitStack() as engines:

        def start(model=llama[0], **settings):
            defaults = {"device": "cpu", "dtype": "float32", "max_num_seqs": 8, "max_num_batched_tokens": 32}
            defaults["speculative_config"] = {"method": "none"}
            if "kv_cache_memory_bytes" not in settings and "gpu_memory_utilization" not in settings:
                defaults["num_gpu_blocks_override"] = 128
            return engines.enter_context(Engine(EngineConfig(model=str(model), **defaults | settings)))

        yield start
