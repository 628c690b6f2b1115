"""Tensor parallelism. The ranks talk over gloo as ever, but are threads, as a process takes seconds to start."""

import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("psutil")

import psutil

from layouts import WIDE, as_mxfp4, write
from ranks import PRESSED, assert_alike, compare, workload
from serving import has_exited, wait_until
from spillgate.engine import EngineConfig, SamplingParams, StartupError, WakeError
from spillgate.engine.devices.base import OwnMemory
from spillgate.engine.errors import RankLostError
from spillgate.engine.models.sharded_spec import sharded
from spillgate.engine.models.sharding import CutCheckpoint, RankInfo
from spillgate.engine.models.spec import load_spec
from spillgate.engine.parallel import collectives, links
from spillgate.engine.parallel import group as ranks
from spillgate.engine.runner.runner import Runner
from spillgate.engine.startup import follower, launch
from spillgate.engine.startup.capacity import Planner, meta_device
from spillgate.kernels.quantized import QuantFormat, quantize
from tiny import random_prompt, save_tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
THREE_KV_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}
HOT = {"hisparse_config": {"device_buffer_size": 32}}


pytestmark = pytest.mark.usefixtures("followers")


@pytest.fixture(scope="module")
def latent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("latent")
    save_tiny_model(folder, "glm_moe_dsa")
    return folder


@pytest.fixture
def apart(monkeypatch):
    """Call it to put each rank on a machine of its own."""
    return partial(monkeypatch.setattr, ranks, "_machine", lambda: threading.current_thread().name)


def on_rank_1():
    return threading.current_thread().name.startswith("rank 1")


@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [
        ("llama", THREE_KV_HEADS, {}),
        ("qwen3_moe", {}, {}),
        ("glm_moe_dsa", {}, HOT),
        ("gpt_oss", {}, {}),  # windows, sinks and biases
        ("step", {}, {}),  # windows that have other heads
        ("qwen3_next", {}, {}),
        ("granite_hybrid", {}, {}),
        ("minimax_m2", THREE_KV_HEADS, {}),  # norms over heads that both ranks have some of
        ("gemma4", {}, {}),
        ("gemma4_small", {}, {}),
        ("llama4", {}, {}),
        ("mimo_v2", {}, {}),
        ("nemotron_h", {}, {}),
    ],
)
@pytest.mark.usefixtures("unchecked")
def test_two_ranks_give_the_tokens_of_one_with_graphs_spill_and_drafts(start, tmp_path, family, shape, settings):
    save_tiny_model(tmp_path, family, **shape)
    stats, _ = compare(start, tmp_path, **settings, model_impl="native")
    assert stats["replayed_steps"] and not stats["eager_steps"]
    assert stats["tiers"]["host"]["hit_tokens"] and stats["speculation"]["accepted_tokens"]
    assert bool(stats["hisparse"]["cache_misses"]) == bool(settings)


@pytest.mark.usefixtures("unchecked")
def test_transformers_modules_run_on_ranks_too(start, tmp_path):
    """With sinks, biases, experts, and heads and a vocabulary that two ranks do not divide."""
    save_tiny_model(tmp_path, "gpt_oss", **THREE_KV_HEADS, layer_types=["sliding_attention", "full_attention"])
    stats, _ = compare(start, tmp_path, model_impl="transformers", max_num_batched_tokens=16)
    assert stats["replayed_steps"] and stats["tiers"]["host"]["hit_tokens"]
    whole, share = (
        Planner(
            EngineConfig(model=str(tmp_path), model_impl="transformers", tensor_parallel_size=size),
            meta_device("cpu", 2**34),
            0,
        )
        for size in (1, 2)
    )
    assert share.plan(None, "auto").weights < 0.65 * whole.plan(None, "auto").weights


@pytest.mark.parametrize("method", ["draft_model", "eagle3", "mtp", "dspark"])
def test_drafters_are_cut_too_and_draft_as_well(start, drafters, method):
    two, one = (each["speculation"] for each in compare(start, **drafters.settings(method), num_gpu_blocks_override=64))
    assert two["accepted_tokens"] == one["accepted_tokens"] > 0


def test_more_ranks_than_kv_heads_in_eager_steps(start, tmp_path):
    save_tiny_model(tmp_path, "qwen2", num_key_value_heads=1, num_hidden_layers=1)
    three, one = compare(
        start, tmp_path, {"tensor_parallel_size": 3}, enforce_eager=True, max_num_seqs=32, max_num_batched_tokens=96
    )
    assert three["tiers"]["host"]["capacity_bytes"] == one["tiers"]["host"]["capacity_bytes"]


def test_the_gpus_collectives_with_gloo_in_the_place_of_nccl(start, drafters, gloo_as_nccl):
    compare(start, **drafters.settings("draft_model"))


def test_many_rows_are_sampled_as_if_each_were_alone(start):
    prompts, sampling = [random_prompt(seed, 2) for seed in range(70)], SamplingParams(max_tokens=2, seed=1)
    limits = {"max_num_seqs": 70, "max_num_batched_tokens": 140}
    assert start(tensor_parallel_size=2, **limits).generate(prompts, sampling) == start().generate(prompts, sampling)


def test_mxfp4_experts_and_quantized_kv(start, tmp_path):
    config, tensors, _ = as_mxfp4(tmp_path / "floats")
    assert WIDE["intermediate_size"] // 32 % 2, "the ranks' shares must overlap"
    compare(start, write(tmp_path / "mxfp4", config, tensors), tolerance=0.05, kv_cache_dtype="fp8")


@pytest.mark.parametrize(("group", "unit"), [(128, 32), (96, 32), (32, 48)])
@pytest.mark.parametrize("size", [2, 5])
def test_the_shares_of_published_codes_add_up_to_the_whole(group, unit, size):
    whole = quantize(torch.randn(6, 384), QuantFormat(4, group))
    checkpoint = CutCheckpoint(type("One", (), {"read_matrix": lambda *_: whole, "__contains__": lambda *_: True})())
    total = torch.zeros(6, 384)
    for rank in range(size):
        inputs = RankInfo(rank, size).cut(384, unit)
        part = checkpoint.read_matrix("module", (6, inputs))
        assert not isinstance(part, torch.Tensor) or unit % 32, "codes are kept unless a run is cut"
        total[:, inputs.start :][:, :inputs] += part if isinstance(part, torch.Tensor) else part.dequantize()
    assert torch.equal(total, whole.dequantize())


def test_every_head_is_counted_once_and_meets_its_own_keys(llama):
    spec = load_spec(llama[0])
    for kv_heads, group, size in product(range(1, 10), range(1, 8), range(2, 10)):
        counted = []
        for rank in range(size):
            cut = sharded(replace(spec, kv_heads=kv_heads, heads=kv_heads * group), RankInfo(rank, size))
            for head in range(cut.heads.overlap(rank), cut.heads):
                counted.append(cut.heads.start + head)
                assert counted[-1] // group == cut.kv_heads.start + head // (cut.heads // cut.kv_heads)
        assert counted == list(range(kv_heads * group))


def test_summaries_select_alike_when_rows_are_read_from_a_shared_host_pool(start, llama):
    settings = PRESSED | {"tensor_parallel_size": 2, "sparse_attention_tokens": 8}
    paged, resident = (workload(start(**settings | each)) for each in (HOT, {"num_gpu_blocks_override": 64}))
    assert_alike(paged, resident, tolerance=0)
    assert paged["stats"]["hisparse"]["cache_misses"]


def test_a_shared_latent_pool_takes_half_of_two_private_ones(start, latent, apart):
    def pool_memory():
        """The bytes that the kernel has given to all host pools."""
        with start(latent, tensor_parallel_size=2, **PRESSED) as engine:
            workload(engine)
            pools = [path.stat() for path in set(shared_memory()) - before]
            return sum({about.st_ino: about.st_blocks for about in pools}.values()) * 512

    before = set(shared_memory())
    shared = pool_memory()
    before = set(shared_memory())
    apart()
    assert pool_memory() == pytest.approx(2 * shared, rel=0.05) and shared


def shared_memory():
    return [path for path in Path("/proc/self/fd").iterdir() if "memfd:spillgate" in os.path.realpath(path)]


def test_whole_pages_reach_the_disk_and_only_latent_ones_suit_another_count_of_ranks(start, llama, latent, tmp_path):
    def hits(model, size):
        disk = {"kv_disk_dir": str(tmp_path / model.name), "kv_disk_size": 0.01, "kv_offloading_size": 0.01}
        with start(model, tensor_parallel_size=size, **disk) as engine:
            return engine.generate([random_prompt(0, 40)], GREEDY), engine.stats().prefix_hit_tokens

    tokens, _ = hits(llama[0], 2)
    assert [hits(llama[0], size) for size in (2, 1)] == [(tokens, 32), (tokens, 0)]
    tokens, _ = hits(latent, 2)
    assert hits(latent, 1) == (tokens, 32)


def test_all_ranks_sleep_and_a_rank_that_cannot_wake_is_named(start, monkeypatch):
    engine, prompts, restore = start(tensor_parallel_size=2, **PRESSED), [random_prompt(0, 40)], OwnMemory.restore
    right = engine.generate(prompts, GREEDY)
    engine.sleep()

    def no_room(memory):
        if on_rank_1():
            raise MemoryError
        restore(memory)

    with monkeypatch.context() as patch:
        patch.setattr(OwnMemory, "restore", no_room)
        with pytest.raises(WakeError, match="on rank 1, the device has no room"):
            engine.wake_up()
    assert engine.generate(prompts, GREEDY) == right
    assert engine.stats().tiers["host"].hit_tokens


def test_a_failure_in_mid_step_reaches_every_rank_with_its_cause(start, monkeypatch, followers):
    engine, upload = start(tensor_parallel_size=3), Runner._upload

    def failing(runner, *arguments):
        if runner._ranks.rank == 2:
            raise ValueError("a fault")
        upload(runner, *arguments)

    monkeypatch.setattr(Runner, "_upload", failing)
    with pytest.raises(RankLostError, match="rank 2 failed: ValueError: a fault"):
        engine.generate([[5]], GREEDY)
    assert [str(each.exception(60)) for each in followers] == ["rank 2 failed: ValueError: a fault"] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_size": 8}, "--block-size is 16 on rank 0, but 8 on rank 1"),
        ({"model": "/no/model"}, "rank 1 failed: /no/model is not a folder"),
        ({}, "the hash of config.json is .* on rank 0, but .* on rank 1"),
    ],
)
def test_ranks_that_differ_are_refused(start, llama, tmp_path, monkeypatch, change, message):
    shutil.copytree(llama[0], tmp_path, dirs_exist_ok=True)
    (path := tmp_path / "config.json").write_text(json.dumps(json.loads(path.read_text()) | {"rms_norm_eps": 0.1}))
    follow, change = follower.follow, {"model": str(tmp_path)} | change
    monkeypatch.setattr(follower, "follow", lambda config, join: follow(replace(config, **change), join))
    with pytest.raises(StartupError, match=message):
        start(tensor_parallel_size=2)


def test_ranks_with_two_fine_tunes_are_refused(start, llama, tmp_path, monkeypatch):
    tuned, follow = deepcopy(llama[1]), follower.follow
    tuned.model.layers[1].mlp.up_proj.weight.data += 0.01
    tuned.save_pretrained(tmp_path)
    monkeypatch.setattr(follower, "follow", lambda config, join: follow(replace(config, model=str(tmp_path)), join))
    with pytest.raises(StartupError, match=r"the hash of the model's weights is .* on rank 0, but .* on rank 1"):
        start(tensor_parallel_size=2)


def test_a_rank_that_never_comes_is_named(start, monkeypatch):
    monkeypatch.setattr(follower, "follow", lambda config, join: None)
    monkeypatch.setattr(launch, "_CHILD_SECONDS", 0)
    with pytest.raises(StartupError, match="rank 1 has not started within 0 seconds"):
        start(tensor_parallel_size=2)


def test_nobody_waits_for_a_rank_that_fails_as_they_connect(start, monkeypatch):
    gloo = links.Links._gloo

    def failing(self, name, *rest):
        if (self.rank, name) == (1, "steps"):
            raise OSError("no more sockets")
        return gloo(self, name, *rest)

    monkeypatch.setattr(links.Links, "_gloo", failing)
    with pytest.raises(StartupError, match="rank 1 failed: OSError: no more sockets"):
        start(tensor_parallel_size=2)


def test_a_full_dev_shm_is_explained():
    def all_reduce(options):
        raise RuntimeError("Last error:\nError while creating shared memory segment /dev/shm/nccl-x (size 9637888)")

    with pytest.raises(StartupError, match="--shm-size"):
        collectives._launch(all_reduce, SimpleNamespace())


def test_a_stopped_rank_does_not_outlive_rank_0(tmp_path):
    (folder := tmp_path / "meeting").mkdir()
    lead = (
        "import subprocess as s, sys; rank = s.Popen(sys.argv[1:], stdin=s.PIPE, bufsize=0); rank.stdin.write(b'\\n')"
    )
    command = [sys.executable, "-P", "-m", "spillgate.engine.worker", folder, "1"]
    with psutil.Popen([sys.executable, "-c", f"{lead}; sys.stdin.read()", *command], stdin=subprocess.PIPE) as first:
        (rank,) = wait_until(first.children)
        wait_until(lambda: rank.num_threads() > 1)
        rank.suspend()
        wait_until(lambda: rank.status() == psutil.STATUS_STOPPED)
    try:
        wait_until(lambda: has_exited(rank), 30)
    finally:
        with suppress(psutil.NoSuchProcess):
            rank.kill()
    assert not folder.exists()


def test_each_rank_holds_its_part_of_the_weights_and_of_the_logits(start, tmp_path):
    save_tiny_model(tmp_path, vocab_size=32000, hidden_size=32, num_hidden_layers=1)
    settings = {"max_num_seqs": 512, "max_num_batched_tokens": 512, "num_gpu_blocks_override": 64, "dtype": "float32"}

    def planned(size):
        config = EngineConfig(model=str(tmp_path), tensor_parallel_size=size, **settings)
        return Planner(config, meta_device("cpu", 2**32, size), 0).plan(None).formats[0].memory

    one, four = planned(1), planned(4)
    assert four["weights"] < 0.26 * one["weights"] and four["arena"] < 0.33 * one["arena"]
    assert start(
        tmp_path, tensor_parallel_size=2, enforce_eager=True, speculative_config=None, **settings
    ).info.memory == planned(2)
