"""Sleep on a real GPU, where recorded graphs hold the addresses of the memory that is given back."""

import gc

import pytest
import torch

from spillgate.engine import Engine, EngineConfig, WakeError
from spillgate.engine.kv import tiers
from spillgate.engine.tenants import open_engines
from tiny import ask, random_prompt, run, save_tiny_model

pytestmark = pytest.mark.gpu

POOL = 4 << 30
PROMPTS = [random_prompt(seed, 67) for seed in range(3)]


def free_memory():
    torch.cuda.synchronize()
    return torch.cuda.mem_get_info()[0]


@pytest.fixture
def engine(drafters, monkeypatch):
    monkeypatch.setattr(tiers, "_NEGLIGIBLE", 60)
    settings = drafters.settings("eagle3") | {"device": "cuda", "attention_backend": "triton", "dtype": "float32"}
    settings |= {"max_num_seqs": 8, "max_num_batched_tokens": 128, "kv_offloading_size": 0.01}
    with Engine(EngineConfig(**settings | {"model": str(settings["model"])}, kv_cache_memory_bytes=POOL)) as engine:
        yield engine
    gc.collect()


def test_memory_is_given_back_and_the_graphs_outlive_that(engine, drafters):
    prompts = [[token % drafters.target.config.vocab_size for token in prompt] for prompt in PROMPTS]
    replies = [ask(engine, prompt)[0] for prompt in prompts]
    for _ in range(2):
        awake, replayed = free_memory(), engine.stats().replayed_steps
        engine.sleep()
        assert free_memory() - awake >= sum(
            engine.info.memory[part] for part in ("weights", "drafter", "arena", "kv_cache")
        )
        assert [ask(engine, prompt) for prompt in prompts] == [(tokens, {"host": 64}) for tokens in replies]
        assert engine.stats().replayed_steps > replayed

    engine.sleep()
    squatter = torch.empty(free_memory() - POOL // 2, dtype=torch.uint8, device="cuda")
    with pytest.raises(WakeError, match="no room"):
        engine.wake_up()
    del squatter
    run(engine)
    assert engine.is_sleeping
    assert ask(engine, prompts[0]) == (replies[0], {"host": 64})


def test_models_that_share_a_budget_give_way_by_the_granule(tmp_path, monkeypatch):
    monkeypatch.setattr(tiers, "_NEGLIGIBLE", 60)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    save_tiny_model(tmp_path / "model")
    settings = {"device": "cuda", "dtype": "float32", "max_num_seqs": 8, "kv_offloading_size": 0.01}
    with open_engines([EngineConfig(model=str(tmp_path / "model"), **settings) for _ in range(2)], POOL) as tenants:
        tokens, _ = ask(tenants[0], PROMPTS[0])
        before = free_memory()
        tenants[0].sleep()
        assert free_memory() > before
        assert ask(tenants[1], PROMPTS[0])[0] == tokens
        assert ask(tenants[0], PROMPTS[0]) == (tokens, {"host": 64})
