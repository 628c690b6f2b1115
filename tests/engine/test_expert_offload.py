"""Experts in a cache over the disk give the resident model's bits, whatever is in the cache and whatever befalls it."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from deepseek_v4 import publish, save_v4
from lockstep import in_lockstep
from ranks import PRESSED, assert_alike, workload
from spillgate.engine import Engine, EngineConfig, Request, SamplingParams, StartupError
from spillgate.engine.devices import machine
from spillgate.engine.devices.base import Device
from spillgate.engine.offload import direct_io
from spillgate.engine.startup.capacity import MetaCpu, MetaGpu, Planner
from spillgate.engine.startup.expert_sizing import ExpertSizing
from spillgate.engine.tenants import open_engines
from tiny import GREEDY, ask, prompt_scores, random_prompt, run, save_tiny_model

pytestmark = pytest.mark.usefixtures("unchecked")

PROMPT, EVERYTHING = random_prompt(0, 40), 1.0  # in GiB: it leaves the fewest slots, so prompts run in waves
GGUF = Path(__file__).parent / "published" / "gguf"


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Two layers of 20 experts, of which a token picks 3."""
    folder = tmp_path_factory.mktemp("mixture")
    save_tiny_model(folder, "qwen3_moe", moe_intermediate_size=64)
    return folder


@pytest.fixture(scope="module")
def expected(mixture):
    with Engine(EngineConfig(model=str(mixture), device="cpu", **PRESSED)) as resident:
        return results(resident)


@pytest.fixture
def offloaded(start, mixture, tmp_path):
    def offloaded(model=mixture, cpu_offload_gb=EVERYTHING, **settings):
        return start(model, cpu_offload_gb=cpu_offload_gb, expert_disk_dir=str(tmp_path / "disk"), **settings)

    return offloaded


def files_in(tmp_path):
    return sorted(tmp_path.glob("disk/*/*/model.layers.*"))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[300] ^= 1
    path.write_bytes(data)


def results(engine):
    return workload(engine, tokens=6) | {"stats": None}


@pytest.mark.parametrize(
    ("gib", "settings"),
    [
        (EVERYTHING, {"dtype": "bfloat16"}),
        (20 * 8192 / 2**30, {"quantization": "int4"}),
        (EVERYTHING, {"quantization": "int8", "enforce_eager": True, "kv_cache_dtype": "fp8"}),
    ],
)
def test_the_bits_are_the_resident_models_with_drafts_and_spill(start, offloaded, mixture, gib, settings):
    resident, engine = start(mixture, **PRESSED | settings), offloaded(cpu_offload_gb=gib, **PRESSED | settings)
    assert results(engine) == results(resident)
    stats = engine.stats().experts
    assert stats.slots == stats.on_device == (6 if gib == EVERYTHING else 20)
    assert stats.misses and stats.guessed and stats.reads == stats.loads and not stats.damaged
    assert engine.info.memory["weights"] < resident.info.memory["weights"] / 2
    assert resident.stats().experts.experts == 0


@pytest.mark.parametrize("on_host", [40, 9, 1])
def test_a_gpus_tiers_on_a_cpu(offloaded, expected, tmp_path, monkeypatch, on_host):
    monkeypatch.setattr(ExpertSizing, "count_on_host", lambda *_: on_host)
    engine = offloaded(**PRESSED)
    assert results(engine) == expected
    engine.sleep()
    assert results(engine) == expected
    stats = engine.stats()
    assert stats.experts.on_host == on_host and stats.experts.guessed
    assert bool(files_in(tmp_path)) == bool(stats.experts.reads) == bool(stats.eager_steps) == (on_host < 40)


@pytest.mark.parametrize(
    "layout",
    [
        {"tensor_parallel_size": 2, "enable_expert_parallel": True},
        {"prefill_context_parallel_size": 2, "enable_expert_parallel": True},
        {"pipeline_parallel_size": 2},
    ],
    ids=lambda layout: next(iter(layout)),
)
def test_each_rank_caches_its_own_experts(offloaded, expected, tmp_path, followers, layout):
    assert_alike(results(engine := offloaded(**PRESSED | layout)), expected)
    assert engine.stats().experts.experts == 20 and len(files_in(tmp_path)) == 40


def test_engines_in_lockstep_and_a_lost_expert_of_theirs(mixture, expected, tmp_path):
    model = shutil.copytree(mixture, tmp_path / "model")
    settings = {"cpu_offload_gb": EVERYTHING, "expert_disk_dir": str(tmp_path / "disk")}
    with pytest.raises(Exception, match="cannot be made again"), in_lockstep(model, **settings) as engines:
        assert engines.run(results, None)[0] == expected
        for path in model / "model.safetensors", *tmp_path.glob("disk/*/*/model.layers.*.experts.?"):
            path.unlink()
        engines.run(results, None)


def test_deepseek_v4s_fp4_experts_and_its_routing_by_token(start, offloaded, tmp_path):
    wide = dict.fromkeys(["hidden_size", "q_lora_rank", "head_dim", "o_lora_rank", "moe_intermediate_size"], 128)
    save_v4(tmp_path, **wide, num_hidden_layers=3)
    publish(tmp_path, tmp_path, 128)
    engine = offloaded(tmp_path)
    assert prompt_scores(engine, PROMPT).equal(prompt_scores(start(tmp_path), PROMPT))
    assert "mxfp4" in engine.info.quantization and engine.stats().experts.guessed


@pytest.mark.parametrize("family", ["gpt_oss", "nemotron_h", "llama4"])
def test_biases_ungated_experts_and_weighed_inputs(start, offloaded, tmp_path, family):
    save_tiny_model(tmp_path, family)
    assert prompt_scores(offloaded(tmp_path), PROMPT).equal(prompt_scores(start(tmp_path), PROMPT))


def test_block_formats_on_the_reference(start, offloaded, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    for backend in "auto", "reference":
        engines = [each(GGUF / "gpt_oss.gguf", attention_backend=backend) for each in (start, offloaded)]
        assert "mxfp4" in engines[1].info.quantization
        assert prompt_scores(engines[0], list(range(9))).equal(prompt_scores(engines[1], list(range(9))))


def test_a_model_that_does_not_fit_needs_no_flag_and_plan_agrees(start, offloaded, mixture, monkeypatch):
    resident = start(mixture)
    room, expected = resident.info.memory["weights"], ask(resident, PROMPT)
    monkeypatch.setattr(machine, "available_memory", lambda: room)
    engine = offloaded(cpu_offload_gb=None)
    assert 6 < engine.stats().experts.slots < 40
    assert ask(engine, PROMPT) == expected
    plan = Planner(engine._config, MetaCpu(room), room).plan(None, "auto").formats[0]
    assert plan.experts.on_device == engine.stats().experts.slots
    assert plan.memory["experts"] == engine.info.memory["experts"]


@pytest.mark.parametrize(("host", "tier"), [(2**30, "host"), (2**20, "disk")])
def test_plan_names_the_tier_below_a_gpu(mixture, host, tier):
    config = EngineConfig(model=str(mixture), cpu_offload_gb=20 * 28672 / 2**30, attention_backend="reference")
    plan, resident = (
        Planner(each, MetaGpu(2**32, 128, 89), host).plan(None, "auto").formats[0]
        for each in (config, replace(config, cpu_offload_gb=None))
    )
    experts = plan.experts
    assert plan.tiers["host"].tokens < resident.tiers["host"].tokens and not resident.experts
    assert (experts.on_device, experts.total, experts.below) == (20, 40, tier)
    assert (experts.on_host == 40) == (tier == "host")
    assert experts.hit_rates[0] == 0.5 < experts.hit_rates[1] and experts.speeds[0] < experts.speeds[1]


def test_a_second_start_reuses_the_files_and_other_weights_do_not(offloaded, mixture, tmp_path, caplog):
    expected = ask(offloaded(), PROMPT)
    first, *others = files_in(tmp_path)
    inodes = [path.stat().st_ino for path in others]
    first.write_bytes(b"cut short")
    assert ask(offloaded(), PROMPT) == expected
    assert [path.stat().st_ino for path in others] == inodes and len(others) == 39
    assert "has no place" not in caplog.text
    offloaded(quantization="int8")
    assert len(files_in(tmp_path)) == 80


def test_folders_that_nobody_uses_give_way_and_a_full_disk_is_named(offloaded, tmp_path, monkeypatch):
    offloaded().close()
    offloaded(quantization="int8")
    for lock in tmp_path.glob("disk/*/*/lock"):
        os.utime(lock, (0, 0))
    offloaded(quantization="int4")
    assert len(files_in(tmp_path)) == 80
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 0))
    with pytest.raises(StartupError, match=r"the experts need .* of disk"):
        offloaded()


def test_damaged_and_missing_files_are_made_again_also_without_direct_reads(offloaded, tmp_path, monkeypatch):
    monkeypatch.setattr(direct_io, "_SYSCALLS", {})
    engine = offloaded(enable_prefix_caching=False)
    expected = prompt_scores(engine, PROMPT)
    for at, path in enumerate(files_in(tmp_path)):
        flip_a_bit(path) if at % 2 else path.unlink()
    for _ in range(2):
        assert prompt_scores(engine, PROMPT).equal(expected)
        assert 20 < engine.stats().experts.damaged <= 40


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_lost_expert_fails_only_its_requests_and_caches_nothing(offloaded, mixture, tmp_path, followers, ranks):
    model = shutil.copytree(mixture, tmp_path / "model")
    engine = offloaded(model, tensor_parallel_size=ranks, block_size=1)
    sampling = SamplingParams(max_tokens=2, temperature=0, logprobs=0, ignore_eos=True)
    requests = [Request(id=str(at), prompt=random_prompt(at, 3), sampling=sampling) for at in range(8)]

    def replies():
        outputs = [each for _, each in sorted(run(engine, *requests).items())]
        return [each[-1].error or [score for output in each for score in output.logprobs] for each in outputs]

    expected = replies()
    engine.reset_prefix_cache()
    (model / "model.safetensors").unlink()
    for path in tmp_path.glob("disk/*/*/model.layers.0.mlp.experts.7"):  # on each rank in turn
        whole = path.read_bytes()
        flip_a_bit(path)
        failed = [ours for ours in replies() if ours not in expected]
        assert 0 < len(failed) < 8 and all("damaged or missing" in error for error in failed)
        path.write_bytes(whole)
        assert replies() == expected
        engine.reset_prefix_cache()


def test_sleep_empties_the_slots(offloaded):
    engine = offloaded(enable_prefix_caching=False)
    expected, memory = ask(engine, PROMPT), engine._experts.cache.slots.memory
    assert engine.info.memory["experts"] > memory.nbytes and memory.any()
    engine.sleep()
    assert engine.stats().experts.on_device == engine.stats().experts.slots == 0 and not memory.any()
    assert ask(engine, PROMPT) == expected


def test_slots_share_a_budget_with_another_model(start, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(Device, "granule", 4096)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    save_tiny_model(tmp_path, "qwen3_moe", num_experts=8, num_hidden_layers=6, moe_intermediate_size=256)
    settings = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 128}
    settings |= {"device": "cpu", "dtype": "float32", "speculative_config": {"method": "none"}, "kv_offloading_size": 0}
    resident, other = start(tmp_path, **settings), start(**settings)
    request = Request(id="", prompt=PROMPT, sampling=replace(GREEDY, max_tokens=30, logprobs=0))

    def scores(outputs):
        return [score.logprob for output in outputs for score in output.logprobs]

    right = [scores(run(each, request)["", 0]) for each in (resident, other)]
    configs = [EngineConfig(model=str(each), **settings) for each in (tmp_path, llama[0])]
    with open_engines(configs, resident.info.memory["weights"] // 2) as (mixture, dense):
        budget, clock, most = mixture._budget, [0.0], mixture.stats().experts.slots
        budget.clock = lambda: clock[0]
        assert 8 < most < 24
        dense.sleep()
        mixture.add(request)
        ours = [output for _ in range(8) for output in mixture.step()]
        assert mixture.stats().experts.slots == most
        budget.capacity -= budget.free

        dense.add(request)  # it takes slots from the mixture, whose stream goes on
        theirs, fewest = [], most
        while dense.busy or mixture.busy:
            theirs += dense.step()
            fewest = min(fewest, mixture.stats().experts.slots)
            ours += mixture.step()
            assert budget.free >= 0 and (theirs or mixture.busy)
        assert [scores(ours), scores(theirs)] == right and 8 <= fewest < most

        clock[0] += 10
        assert scores(run(mixture, request)["", 0]) == right[0]
        assert mixture.stats().experts.slots > fewest and not dense.stats().residency.is_whole
        mixture.sleep()
        assert not mixture.held and not mixture.stats().experts.slots
        assert scores(run(mixture, request)["", 0]) == right[0]


def test_a_dense_model_is_refused(start):
    with pytest.raises(StartupError, match="moves only experts, and LlamaForCausalLM has none"):
        start(cpu_offload_gb=1)


def test_the_experts_folder_may_begin_with_a_tilde(start, mixture, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    start(mixture, cpu_offload_gb=EVERYTHING, expert_disk_dir="~/disk")
    assert list(tmp_path.glob("home/disk/*/*/model.layers.*")) and not (tmp_path / "~").exists()
