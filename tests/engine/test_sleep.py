"""An engine gives its memory back, and wakes to the same weights and its warm pages."""

import os
import shutil

import pytest

pytest.importorskip("psutil")

import psutil

from spillgate.engine import Request, WakeError
from spillgate.engine.devices import machine
from tiny import GREEDY, ask, random_prompt, run, save_tiny_model

pytestmark = pytest.mark.usefixtures("always_load", "unchecked")

PROMPTS = [random_prompt(seed, 67) for seed in range(3)]


def test_the_weights_and_the_pool_leave_memory(start, tmp_path):
    save_tiny_model(tmp_path, num_key_value_heads=4, head_dim=1024, num_hidden_layers=4)
    engine = start(tmp_path, num_gpu_blocks_override=10)
    tokens, _ = ask(engine, random_prompt(0, 150))
    awake = psutil.Process().memory_info().rss
    engine.sleep()
    given_back = awake - psutil.Process().memory_info().rss
    assert given_back > 0.95 * (engine.info.memory["weights"] + engine.info.memory["kv_cache"])
    assert ask(engine, random_prompt(0, 150)) == (tokens, {}), "with no lower tier, the pages are gone"


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_the_next_request_wakes_it_and_hits(start, tmp_path, tier):
    disk = {"kv_offloading_size": 2 * 8192 / 2**30, "kv_disk_dir": str(tmp_path), "kv_disk_size": 0.01}
    engine = start(**disk if tier == "disk" else {"kv_offloading_size": 0.01})
    replies = [ask(engine, prompt)[0] for prompt in PROMPTS]
    for _ in range(2):
        engine.sleep()
        engine.sleep()
        assert engine.stats().is_sleeping and not engine.stats().tiers["device"].used_bytes
        assert ask(engine, PROMPTS[0]) == (replies[0], {tier: 64})
        assert [ask(engine, prompt)[0] for prompt in PROMPTS] == replies
        assert not engine.is_sleeping


def test_it_sleeps_only_between_requests(start):
    engine = start()
    right, _ = ask(engine, PROMPTS[1])
    engine.add(Request(id="open", prompt=PROMPTS[0], sampling=GREEDY))
    engine.step()
    with pytest.raises(RuntimeError, match="unfinished"):
        engine.sleep()
    engine.abort("open")  # with a step in flight
    engine.sleep()
    assert not engine.busy
    assert ask(engine, PROMPTS[1])[0] == right


def test_dummy_weights_come_back_the_same(start):
    engine = start(load_format="dummy")
    before = ask(engine, PROMPTS[0])
    engine.sleep()
    assert ask(engine, PROMPTS[0]) == before


def test_a_wake_that_fails_may_be_tried_again(start, monkeypatch):
    engine = start()
    before = ask(engine, PROMPTS[0])
    engine.sleep()
    with monkeypatch.context() as full, pytest.raises(WakeError, match="the weights need"):
        full.setattr(machine, "available_memory", lambda: 1)
        ask(engine, PROMPTS[0])
    assert engine.is_sleeping and run(engine) == {}
    assert ask(engine, PROMPTS[0]) == before


@pytest.mark.parametrize("change", ["copied", "edited", "deleted"])
def test_it_wakes_only_to_the_same_weights_whatever_the_files_times(start, llama, tmp_path, change):
    engine = start(shutil.copytree(llama[0], tmp_path / "model"))
    before, path = ask(engine, PROMPTS[0]), tmp_path / "model" / "model.safetensors"
    engine.sleep()
    content, about = bytearray(path.read_bytes()), path.stat()
    path.unlink()
    if change == "copied":
        path.write_bytes(content)
        assert ask(engine, PROMPTS[0]) == before
        return
    if change == "edited":
        content[len(content) // 2 + 4097] ^= 1
        path.write_bytes(content)
        os.utime(path, ns=(about.st_atime_ns, about.st_mtime_ns))
    with pytest.raises(WakeError, match="now hold other weights" if change == "edited" else "is missing"):
        engine.wake_up()
