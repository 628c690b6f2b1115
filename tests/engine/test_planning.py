"""A plan says what a started engine then does."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import gpu_speed
from spillgate.engine import EngineConfig, SamplingParams, StartupError
from spillgate.engine.checkpoints.writing import write_compressed
from spillgate.engine.devices import machine
from spillgate.engine.startup.capacity import Planner, meta_device
from spillgate.kernels.quantized import QuantFormat, quantize
from tiny import random_prompt, save_tiny_model

MIB, GIB = 2**20, 2**30
MEMORY = 24 * MIB
SMALL = {"device": "cpu", "dtype": "float32", "max_num_seqs": 8, "max_num_batched_tokens": 32}
SMALL |= {"speculative_config": {"method": "none"}, "gpu_memory_utilization": None}


def plan_for(model, context=None, **settings):
    config = EngineConfig(model=str(model), **SMALL | settings)
    return Planner(config, meta_device("cpu", MEMORY), host_memory=0).plan(context)


@pytest.fixture
def agree(start, monkeypatch):
    """Plans, starts an engine on a machine that has the memory planned for, and compares the two."""

    def agree(model, **settings):
        plan = plan_for(model, **settings)
        monkeypatch.setattr(machine, "available_memory", lambda: MEMORY - plan.weights)
        engine = start(model, **SMALL | settings)
        info, tiers = engine.info, engine.stats().tiers
        [row] = [each for each in plan.formats if each.kv_cache_dtype == info.kv_cache_dtype]
        assert row.memory == info.memory
        assert row.max_model_len == info.max_model_len
        assert row.bytes_per_context == info.bytes_per_context
        if not (info.hot_rows or info.bytes_per_context):
            assert row.tiers["device"].tokens == info.num_blocks * info.block_size
            assert row.bytes_per_token * row.tiers["device"].tokens == info.memory["kv_cache"]
        for name in "architecture", "backend", "dtype", "max_num_seqs", "max_num_batched_tokens":
            assert getattr(plan, name) == getattr(info, name)
        assert row.tiers.keys() == tiers.keys()
        if "host" in tiers and not info.bytes_per_context:
            assert row.tiers["host"].tokens * row.bytes_per_token == tiers["host"].capacity_bytes
        return row, engine

    return agree


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": "bfloat16", "kv_cache_dtype": "k8v4", "block_size": 32, "kv_offloading_size": 0.004},
        {"max_num_seqs": None, "max_num_batched_tokens": None, "speculative_config": None},
        {"gpu_memory_utilization": 0.2, "max_model_len": 100, "attention_backend": "reference"},
        {"kv_cache_memory_bytes": 100_000, "quantization": "int4"},
    ],
)
def test_a_plan_agrees_with_a_started_engine(settings, llama, agree):
    agree(llama[0], **settings)


def test_the_plan_agrees_with_the_engine_for_experts_with_latent_and_sparse_attention(tmp_path, agree):
    save_tiny_model(tmp_path, "deepseek_v32")
    agree(tmp_path)


def test_the_plan_knows_that_int4_in_a_bfloat16_model_has_short_scales(tmp_path, agree):
    save_tiny_model(tmp_path, num_hidden_layers=1).bfloat16().save_pretrained(tmp_path)
    modules = [f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up")]
    rounded = {module: quantize(torch.randn(88, 64), QuantFormat(4, 32)) for module in modules}
    files, others = [tmp_path / "model.safetensors"], ["re:.*(attn|down|head)"]
    write_compressed(tmp_path, tmp_path / "config.json", files, rounded, others)
    agree(tmp_path)


def test_the_plan_agrees_with_the_engine_for_a_published_scheme_whose_tensors_it_never_sees(tmp_path, agree):
    save_tiny_model(tmp_path, hidden_size=256)
    plain, weights = plan_for(tmp_path), load_file(tmp_path / "model.safetensors")
    for module in [
        name.removesuffix(".weight") for name in weights if name.endswith(("gate_proj.weight", "up_proj.weight"))
    ]:
        del weights[f"{module}.weight"]
        weights[f"{module}.qweight"] = torch.zeros(256, 11, dtype=torch.int32)
        weights[f"{module}.qzeros"], weights[f"{module}.scales"] = (
            torch.zeros(2, 11, dtype=torch.int32),
            torch.ones(2, 88),
        )
    save_file(weights, tmp_path / "model.safetensors")
    scheme = {"quant_method": "awq", "group_size": 128, "modules_to_not_convert": ["self_attn", "down_proj"]}
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": scheme}
    (tmp_path / "config.json").write_text(json.dumps(config))
    row, _ = agree(tmp_path)
    assert row.memory["weights"] < plain.weights


def test_as_many_paged_out_contexts_run_at_once_as_planned(llama, agree):
    sparse = {"sparse_attention_tokens": 32, "max_model_len": 256, "kv_cache_memory_bytes": 400_000}
    row, engine = agree(llama[0], **sparse, hisparse_config={}, kv_offloading_size=0.01)
    planned = row.tiers["device"].contexts
    assert planned > plan_for(llama[0], **sparse).formats[0].tiers["device"].contexts
    sampling = SamplingParams(max_tokens=250, ignore_eos=True)
    engine.generate([random_prompt(seed, 6) for seed in range(planned)], sampling)
    assert engine.stats().preemptions == 0


@pytest.mark.parametrize(("family", "fixed"), [("gemma3", 3 * 16384), ("qwen3_5", 2 * 20992)])
def test_as_many_windowed_or_recurrent_contexts_run_as_planned(tmp_path, agree, family, fixed):
    save_tiny_model(tmp_path, family)
    row, engine = agree(tmp_path, max_model_len=256, kv_cache_memory_bytes=1_200_000)
    assert (row.bytes_per_token, row.bytes_per_context) == (512, fixed)
    planned = row.tiers["device"].contexts
    for count, preempted in (planned, False), (planned + 3, True):
        engine.generate(
            [random_prompt(seed, 6) for seed in range(count)], SamplingParams(max_tokens=250, ignore_eos=True)
        )
        assert bool(engine.stats().preemptions) == preempted


@pytest.mark.parametrize(("method", "quantization"), [("draft_model", "int8"), ("mtp", None)])
def test_the_plan_agrees_with_the_engine_with_a_drafter(method, quantization, drafters, agree):
    settings = drafters.settings(method)
    row, _ = agree(**settings | {"speculative_config": settings["speculative_config"] | {"quantization": quantization}})
    assert row.memory["drafter"] > 0


def test_the_disk_keeps_as_many_pages_as_planned(llama, agree, tmp_path):
    row, engine = agree(llama[0], kv_disk_dir=str(tmp_path), kv_disk_size=130_000 / GIB)
    engine.generate([random_prompt(0, 400)], SamplingParams(max_tokens=1))
    engine.close()
    pages = [path for path in tmp_path.glob("*/*") if len(path.name) == 64]
    assert len(pages) * 16 == row.tiers["disk"].tokens == 160


def test_a_context_takes_whole_pages_and_must_fit_the_device(llama):
    row = plan_for(llama[0], context=17, num_gpu_blocks_override=7, kv_offloading_size=0.001).formats[0]
    assert (row.tiers["device"].contexts, row.tiers["host"].contexts) == (3, 65)
    row = plan_for(llama[0], context=113, num_gpu_blocks_override=7, kv_offloading_size=0.001).formats[0]
    assert (row.max_model_len, row.tiers["host"].contexts) == (112, 0)


def test_a_format_that_the_engine_refuses_is_a_row_with_its_words(llama, start):
    refusals = {each.kv_cache_dtype: each.refusal for each in plan_for(llama[0]).formats}
    with pytest.raises(StartupError) as refused:
        start(kv_cache_dtype="mxfp8")
    assert refusals == dict.fromkeys(["auto", "fp8", "k8v4", "nvfp4"]) | {"mxfp8": str(refused.value)}


@pytest.fixture
def command(tmp_path, capsys):
    """Runs `spillgate plan` on two layers of Qwen3-4B's config.json, and nothing else of it."""
    (tmp_path / "config.json").write_text(json.dumps(gpu_speed.QWEN3_4B | {"num_hidden_layers": 2}))

    planning = pytest.importorskip("spillgate.server.cli.plan")

    def command(flags):
        return planning.main([str(tmp_path), *flags.split()]), capsys.readouterr().out

    return command


def test_a_gpu_is_planned_for_without_one(command):
    status, out = command("--device-memory 2GiB --host-memory 3GiB --kv-disk-size 10 --context 8K --json --port 1")
    plan = json.loads(out)
    assert (status, plan["max_num_batched_tokens"], plan["context"]) == (0, 2048, 8192)
    assert [each["bytes_per_token"] for each in plan["formats"]] == [32 * row for row in (256, 132, 132, 102, 72)]
    row = plan["formats"][0]
    assert 0 <= int(0.92 * 2 * GIB) - sum(row["memory"].values()) < 16 * 8192
    assert [tier["contexts"] for tier in row["tiers"].values()] == [row["memory"]["kv_cache"] >> 26, 16, 155]


def test_generation_settings_that_would_not_start_are_refused(command, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"num_beams": 4}')
    with pytest.raises(StartupError, match="num_beams is not supported"):
        command("--device-memory 24GiB")
    assert command("--device-memory 24GiB --generation-config vllm")[0] == 0


def test_the_table_has_a_row_for_each_format_and_says_why_one_would_not_start(command):
    status, out = command("--device-memory 24GiB --kv-cache-memory-bytes 200MiB --max-model-len 32K")
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line.strip()}
    assert status == 0
    assert rows["auto"] == ["8.0", "KiB", "would", "not", "start"]
    assert rows["nvfp4"][:4] == ["2.2", "KiB", "32,768", "2"]
    assert "auto: --max-model-len 32768 does not fit" in out

    status, out = command("--device-memory 1GiB")
    assert status == 1
    assert "nvfp4: the weights alone need 1.10 GiB" in out


def test_several_models_get_a_row_each_and_one_refusal_stops_no_other(command, llama, tmp_path):
    others = f"{tmp_path / 'absent'} {llama[0]}"
    status, out = command(f"{others} --device-memory 1GiB --kv-cache-dtype fp8 --max-num-seqs 2 --json")
    large, absent, small = json.loads(out)
    assert status == 1 and "the weights alone need 1.10 GiB" in large["refusal"] and large["plan"]["weights"] > GIB
    assert "is not a folder" in absent["refusal"] and absent["plan"] is None
    assert small["refusal"] is None and [each["kv_cache_dtype"] for each in small["plan"]["formats"]] == ["fp8"]

    status, out = command(f"{llama[0]} --device-memory 24GiB")
    assert status == 0 and out.endswith("2 of 2 would start.\n")
    assert out.splitlines()[1].split() == [str(tmp_path), "native", "1.10", "GiB", "8.0", "KiB", "40,960"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device-memory 24", "give a unit"),
        ("--host-memory 64", "give a unit"),
        ("--quantization awq", "this one is not quantized"),
        ("--context 0", "--context must be positive"),
        ("--device-memory 24GiB --context 64K", "--context 65536 is more than .* 40960"),
    ],
)
def test_bad_flags_are_named(flags, message, command):
    with pytest.raises(StartupError, match=message):
        command(flags)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU would give its size")
def test_an_absent_gpu_needs_a_size(command):
    with pytest.raises(StartupError, match="give --device-memory"):
        command("--device cuda")


def test_every_flag_of_its_own_is_documented():
    planning = pytest.importorskip("spillgate.server.cli.plan")
    from spillgate.server.cli.flags import settings_of
    from spillgate.server.cli.machines import MachinesConfig

    page = (Path(__file__).parents[2] / "docs/kv-cache.md").read_text()
    own = settings_of(planning.PlanConfig).keys() - settings_of(MachinesConfig).keys()
    assert [name for name in own if f"`--{name.replace('_', '-')}`" not in page] == []


@pytest.mark.gpu
def test_on_a_gpu_only_graphs_and_libraries_are_missing_from_a_plan(llama, start):
    settings = SMALL | {"device": "cuda", "dtype": "bfloat16", "num_gpu_blocks_override": 64}
    plan = Planner(EngineConfig(model=str(llama[0]), **settings), meta_device("cuda", None), GIB).plan(None)
    memory = dict(start(**settings).info.memory)
    del memory["graphs"], memory["libraries"]
    assert plan.formats[0].memory == memory
