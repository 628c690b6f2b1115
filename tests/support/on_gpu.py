"""Small engines on a real GPU."""

import gc
from contextlib import contextmanager

import torch

from backends import open_backend
from spillgate.engine import Engine, EngineConfig
from spillgate.engine.models.spec import load_spec
from spillgate.engine.startup.backends import model_shapes

# How far a log-probability may be from transformers' in float32.
TOLERANCES = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.25}


@contextmanager
def started(folder, backend, dtype, **settings):
    open_backend(f"{backend}-cuda", model_shapes(load_spec(folder), getattr(torch, dtype), 16))  # or skip
    limits = {"max_num_seqs": 8, "max_num_batched_tokens": 128, "num_gpu_blocks_override": 256}
    limits |= {"kv_offloading_size": 0, "attention_backend": backend}
    config = EngineConfig(model=str(folder), device="cuda", dtype=dtype, **limits | settings)
    with Engine(config) as engine:
        yield engine
    gc.collect()
