"""Tensor parallelism. The ranks talk over gloo as ever, but are threads, as a process takes seconds to start."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from ranks import PRESSED, assert_alike, workload
from spillgate.engine.parallel import follower, launch
from tiny import save_tiny_model


@pytest.fixture(autouse=True)
def followers(monkeypatch):
    """Each follower's future."""
    futures, threads = [], torch.get_num_threads()

    @contextmanager
    def child(config, folder, rank):
        with ThreadPoolExecutor(1, f"rank {rank}") as thread:
            futures.append(future := thread.submit(follower.follow, config, partial(launch.join_parent, folder, rank)))
            yield SimpleNamespace(poll=lambda: future.exception() if future.done() else None, kill=lambda: None)

    monkeypatch.setattr(launch, "_child", child)
    monkeypatch.setattr(follower, "calm_collector", lambda: None)
    yield futures
    torch.set_num_threads(threads)


def compare(start, model, ranks=2, tolerance=1e-4, **settings):
    with start(model, **PRESSED | settings) as alone:
        right = workload(alone)
    with start(model, tensor_parallel_size=ranks, **PRESSED | settings) as engine:
        results = workload(engine)
    assert_alike(results, right, tolerance)
    return results["stats"]


MODELS = {
    "three KV heads": ("llama", {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}, {}),
    "experts": ("qwen3_moe", {}, {}),
    "sparse latent": ("glm_moe_dsa", {}, {"hisparse_config": {"device_buffer_size": 32}}),
    "windows, sinks and biases": ("gpt_oss", {}, {}),
    "windows with heads of their own": ("step", {}, {}),
    "delta net": ("qwen3_next", {}, {}),
    "mamba": ("granite_hybrid", {}, {}),
}


@pytest.mark.parametrize("name", MODELS)
def test_two_ranks_give_the_tokens_of_one_with_graphs_spill_and_drafts(start, tmp_path, name):
    family, shape, settings = MODELS[name]
    save_tiny_model(tmp_path, family, **shape)
    stats = compare(start, tmp_path, **settings)
    assert stats["replayed_steps"] and not stats["eager_steps"]
    assert stats["tiers"]["host"]["hit_tokens"] and stats["speculation"]["accepted_tokens"]
    assert bool(stats["hisparse"]["cache_misses"]) == bool(settings)


@pytest.mark.parametrize("method", ["draft_model", "eagle3", "mtp", "dspark"])
def test_drafters_are_cut_too_and_draft_the_same(start, drafters, method):
    stats = compare(start, **drafters.settings(method))
    assert stats["speculation"]["accepted_tokens"]
