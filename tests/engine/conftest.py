from contextlib import ExitStack

import pytest

from spillgate.engine import Engine, EngineConfig
from tiny import save_tiny_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny model's folder, and the same model in transformers."""
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny_model(folder)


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
