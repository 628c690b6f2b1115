"""Experts in a cache over the disk give the resident model's bits, whatever is in the cache and whatever befalls it."""

import logging
import os
import shutil
from pathlib import Path

import pytest

from ranks import PRESSED, workload
from spillgate.engine import EngineConfig, Request, SamplingParams, StartupError
from spillgate.engine.devices import machine
from spillgate.engine.offload import direct_io
from spillgate.engine.startup.capacity import MetaCpu, MetaGpu, Planner
from tiny import ask, prompt_scores, random_prompt, run, save_tiny_model

pytestmark = pytest.mark.usefixtures("unchecked")

PROMPT, EVERYTHING = random_prompt(0, 40), 1.0  # in GiB: it leaves the fewest slots, so prompts run in waves
GGUF = Path(__file__).parent / "published" / "gguf"


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Two layers of 20 experts, of which a token picks 3."""
    folder = tmp_path_factory.mktemp("mixture")
    save_tiny_model(folder, "qwen3_moe", moe_intermediate_size=64)
    return folder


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
    done = workload(engine, tokens=6)
    return done["exact"], done["scores"]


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
    experts = Planner(config, MetaGpu(2**32, 128, 89), host).plan(None, "auto").formats[0].experts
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
    assert not [
        record for record in caplog.records if record.levelno >= logging.WARNING and "tensors" in record.message
    ]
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
    expected = ask(engine, PROMPT)
    engine.sleep()
    assert engine.stats().experts.on_device == 0
    assert ask(engine, PROMPT) == expected


def test_a_dense_model_is_refused(start):
    with pytest.raises(StartupError, match="moves only experts, and LlamaForCausalLM has none"):
        start(cpu_offload_gb=1)
