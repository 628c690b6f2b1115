"""LoRA adapters, held to PEFT, and their life in the pool."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

pytest.importorskip("peft")

from deepseek_v4 import save_v4, save_v41
from lora import save_adapter, worst_errors, write_adapter
from spillgate.engine import Request, SamplingParams
from spillgate.engine.api import Adapter
from spillgate.engine.errors import RequestError, StartupError
from tiny import GREEDY, ask, greedy_tokens, random_prompt, run, save_tiny_model, tokens_in

pytestmark = pytest.mark.usefixtures("unchecked")

PROMPT = random_prompt(0, 37)
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
KINDS = {
    "all": {"r": 12, "use_rslora": True},
    "some": {
        "target_modules": ["q_proj", "v_proj", "up_proj"],
        "rank_pattern": {"1.self_attn.v_proj": 17},
        "alpha_pattern": {"q_proj": 20},
    },
    "tables": {"target_modules": ["embed_tokens", "lm_head"], "r": 9},
}
STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "alpha_pattern": {"down_proj": 3}}


@pytest.fixture(scope="module")
def tuned(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {name: save_adapter(root / name, llama[1], at, **KINDS[name]) for at, name in enumerate(KINDS)}


def copy_of(adapter, folder, scale=None):
    shutil.copytree(adapter.path, folder, dirs_exist_ok=True)
    if scale:
        save_file({name: each * scale for name, each in load_file(folder / WEIGHTS).items()}, folder / WEIGHTS)
    return Adapter(folder.name, str(folder))


def failure(engine, adapter):
    (output,) = run(engine, Request(id="", prompt=PROMPT, sampling=GREEDY, adapter=adapter))["", 0]
    return output.error


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_any_mix_equals_peft_in_recorded_steps(start, llama, tuned, backend):
    engine = start(enable_lora=True, attention_backend=backend, block_size=4, num_gpu_blocks_override=256)
    assert max(worst_errors(engine, PROMPT, [*tuned.values(), (None, llama[1])])) < 1e-4
    assert min(worst_errors(engine, PROMPT, [(each, llama[1]) for each, _ in tuned.values()])) > 0.1
    assert not engine.stats().eager_steps


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("phi3", {}),  # fused modules
        ("deepseek_v3", STACKS),  # latent attention, and stacks of experts
        ("qwen3_next", {}),  # a delta net's interleaved projections, and a pool of slabs
        ("gpt_oss", STACKS),  # transposed stacks
    ],
)
def test_other_kinds_of_layer_equal_peft(start, tmp_path, family, options):
    base = save_tiny_model(tmp_path, family)
    case = save_adapter(tmp_path / "adapter", base, **options)
    assert max(worst_errors(start(tmp_path, enable_lora=True), PROMPT, [case, (None, base)])) < 2e-4


def test_offloaded_experts_are_adapted_in_their_own_waves(start, tmp_path):
    base = save_tiny_model(tmp_path, "qwen3_moe")
    case = save_adapter(tmp_path / "adapter", base, **STACKS)
    engine = start(tmp_path, enable_lora=True, cpu_offload_gb=1.0, expert_disk_dir=str(tmp_path / "experts"))
    assert max(worst_errors(engine, PROMPT, [case, (None, base)])) < 2e-4


def test_an_embedder_equals_peft(start, llama, tuned, tmp_path):
    adapter, model = save_adapter(tmp_path, llama[1].model)
    engine = start(enable_lora=True, runner="pooling", pooler_config={"pooling_type": "LAST"})
    request = Request(id="", prompt=PROMPT, sampling=SamplingParams(max_tokens=0), adapter=adapter)
    (output,), right = run(engine, request)["", 0], model(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    assert torch.allclose(torch.frombuffer(bytearray(output.pooled), dtype=torch.float32), right, atol=1e-4)
    assert "lm_head" in run(engine, replace(request, adapter=tuned["tables"][0]))["", 0][0].error


def test_compressed_attention_equals_peft(start, tmp_path):
    base = save_v4(tmp_path).model
    linear = [name for name, module in base.named_modules() if type(module) is torch.nn.Linear]
    case = save_adapter(tmp_path / "adapter", base, target_modules=linear)
    assert max(worst_errors(start(tmp_path, enable_lora=True), PROMPT, [case, (None, base)])) < 5e-4


def test_the_rows_of_a_tail_keep_their_adapters(start, tmp_path):
    save_v41(tmp_path)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        modules = {name[:-7]: file.get_slice(name).get_shape() for name in file.keys() if name.endswith("wo_b.weight")}  # noqa: SIM118
    adapters = [None, *(write_adapter(tmp_path / str(at), modules, 2, at, std=0.3) for at in range(2))]
    requests = [
        Request(id=str(at), prompt=PROMPT * 2, sampling=GREEDY, adapter=each) for at, each in enumerate(adapters)
    ]
    engines = (start(tmp_path, enable_lora=True, kv_sharing_fast_prefill=skips) for skips in (True, False))
    tails, whole = ({key: tokens_in(outputs) for key, outputs in run(each, *requests).items()} for each in engines)
    assert tails == whole and len(set(map(tuple, whole.values()))) == 3


@pytest.mark.parametrize("axis", ["tensor", "pipeline"])
def test_ranks_each_take_their_share(start, followers, llama, tuned, tmp_path, axis):
    cases = [*tuned.values(), save_adapter(tmp_path, llama[1], r=40, layers_to_transform=0, target_modules=["up_proj"])]
    with start(enable_lora=True, kv_offloading_size=0.01, max_loras=2, **{f"{axis}_parallel_size": 2}) as engine:
        for _ in range(2):
            assert max(worst_errors(engine, PROMPT, [*cases, (None, llama[1])])) < 1e-4
        assert engine.stats().adapters.loads["host"]
        wrong = write_adapter(tmp_path / "wrong", {"model.layers.0.mlp.w_pack": (2, 2)}, 2)
        assert "w_pack" in failure(engine, wrong)


def test_divided_experts_and_contexts(start, followers, tmp_path):
    base = save_tiny_model(tmp_path, "deepseek_v3")
    case = save_adapter(tmp_path / "adapter", base, **STACKS)
    layout = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "decode_context_parallel_size": 2}
    with start(tmp_path, enable_lora=True, **layout) as engine:
        assert max(worst_errors(engine, PROMPT, [case, (None, base)])) < 2e-4


def test_ranks_each_adapt_their_own_rows(start, llama, tuned, followers):
    engine = start(enable_lora=True, prefill_context_parallel_size=2, max_num_batched_tokens=256)
    assert max(worst_errors(engine, PROMPT, [(None, llama[1]), *tuned.values()])) < 1e-4
    assert engine.stats().eager_steps


def test_kv_is_keyed_by_content(start, tuned, tmp_path):
    engine, (adapter, model) = start(enable_lora=True), tuned["all"]
    right, twin = greedy_tokens(model, PROMPT, 6), copy_of(adapter, tmp_path / "twin")
    assert ask(engine, PROMPT)[0] != right
    assert ask(engine, PROMPT, adapter=adapter) == (right, {})
    assert ask(engine, PROMPT, adapter=twin) == (right, {"device": 32})
    assert engine.stats().adapters.loads == {"file": 1}
    copy_of(adapter, tmp_path / "twin", scale=2)
    tokens, hits = ask(engine, PROMPT, adapter=replace(twin, version="2"))
    assert tokens != right
    assert not hits


def test_adapters_come_back_from_every_tier(start, tuned, tmp_path, always_load):
    adapter = copy_of(tuned["some"][0], tmp_path / "adapter")
    settings = {"enable_lora": True, "kv_offloading_size": 0.01, "kv_disk_dir": str(tmp_path / "disk")}
    engine = start(**settings, kv_disk_size=0.01)
    right = ask(engine, PROMPT, adapter=adapter)[0]
    engine.sleep()
    assert not engine.stats().adapters.resident
    assert ask(engine, PROMPT, adapter=adapter) == (right, {"host": 32})
    assert engine.stats().adapters.loads == {"file": 1, "host": 1}
    engine.close()
    engine = start(**settings, kv_disk_size=0.01)
    assert ask(engine, PROMPT, adapter=adapter) == (right, {"disk": 32})
    assert engine.stats().adapters.loads == {"disk": 1}


@pytest.mark.parametrize("room", [{"max_loras": 2}, {"num_gpu_blocks_override": 30}], ids=["capped", "small_pool"])
def test_more_adapters_than_there_is_room_for(start, tuned, tmp_path, room):
    adapters = [copy_of(tuned["some"][0], tmp_path / str(at), 1 + at / 2) for at in range(6)]
    sampling, roomy = replace(GREEDY, max_tokens=30), start(enable_lora=True)
    requests = [Request(id=str(at), prompt=PROMPT, sampling=sampling, adapter=adapters[at % 6]) for at in range(12)]
    right = {key: tokens_in(outputs) for key, outputs in run(roomy, *requests).items()}
    engine = start(enable_lora=True, **room)
    assert {key: tokens_in(outputs) for key, outputs in run(engine, *requests).items()} == right
    stats = engine.stats()
    assert stats.adapters.loads["file"] >= 6 > room.get("max_loras", 5) >= stats.adapters.resident
    assert (stats.kv_usage, stats.adapters.running, stats.adapters.waiting) == (0, [], [])


def test_a_popular_adapter_starves_no_other(start, tuned):
    engine, now, finished = start(enable_lora=True, max_loras=1), [0.0], []
    engine._tiers.copies.clock = lambda: now[0]
    popular, rare = tuned["all"][0], tuned["some"][0]
    for each in rare, popular:
        ask(engine, PROMPT, adapter=each)
    for step in range(2000):
        engine.add(Request(id=str(step), prompt=[5], sampling=GREEDY, adapter=rare if step == 3 else popular))
        finished += [output.request_id for output in engine.step() if output.finish_reason]
        now[0] += 0.1
        if "3" in finished:
            break
    assert 10 < finished.index("3") < 30  # others overtake it, but only for a while


def test_a_waiting_requests_adapter_is_loaded_ahead(start, tuned):
    engine = start(enable_lora=True, max_num_seqs=1)
    engine.add(Request(id="first", prompt=PROMPT, sampling=replace(GREEDY, max_tokens=400)))
    engine.add(Request(id="second", prompt=PROMPT, sampling=GREEDY, adapter=tuned["all"][0]))
    while not engine.stats().adapters.loads:
        assert not any(output.finish_reason for output in engine.step())
        engine._tiers.copies.wait(0.01)


def test_a_reply_ends_where_its_adapter_leaves_no_room(start, tuned):
    engine = start(enable_lora=True, num_gpu_blocks_override=14)
    sampling = SamplingParams(max_tokens=150, ignore_eos=True)
    outputs = run(engine, Request(id="", prompt=PROMPT, sampling=sampling, adapter=tuned["some"][0]))["", 0]
    pages = engine.stats().adapters.resident_bytes * 14 // engine.info.memory["kv_cache"]
    assert (len(PROMPT + tokens_in(outputs)), outputs[-1].finish_reason) == (16 * (14 - pages), "length")
    assert "--kv-cache-memory-bytes" in failure(engine, tuned["all"][0])


def test_a_bad_file_fails_only_its_own_requests(start, tuned, tmp_path):
    engine, (good, model) = start(enable_lora=True), tuned["all"]
    bad, file = copy_of(tuned["some"][0], tmp_path), tmp_path / WEIGHTS
    right, content = ask(engine, PROMPT, adapter=bad)[0], file.read_bytes()
    damages = {"changed": content[:-1] + b"\1", "truncated": content[:5], "missing": None}
    for word, damaged in damages.items():
        engine.reset_prefix_cache()
        file.write_bytes(damaged) if damaged else file.unlink()
        requests = [Request(id=each.name, prompt=PROMPT, sampling=GREEDY, adapter=each, n=2) for each in (bad, good)]
        outputs = run(engine, *requests)
        assert word in outputs[bad.name, 1][-1].error
        assert tokens_in(outputs[good.name, 0]) == greedy_tokens(model, PROMPT, 6)
        assert engine.stats().kv_usage == 0
    file.write_bytes(content)
    assert ask(engine, PROMPT, adapter=bad)[0] == right


def test_what_is_lacking_is_refused_by_name(start, tuned, tmp_path):
    engine = start(enable_lora=True, max_lora_rank=12)
    q, table = "base_model.model.model.layers.0.self_attn.q_proj", "base_model.model.lm_head.base_layer.weight"
    for at, (word, settings, edit) in enumerate(
        [
            ("use_dora", {"use_dora": True}, {}),
            ("modules_to_save", {"modules_to_save": ["norm"]}, {}),
            ("bias", {"bias": "all"}, {}),
            ("alora_invocation_tokens", {"alora_invocation_tokens": [1]}, {}),
            ("pissa", {"init_lora_weights": "pissa"}, {}),
            ("IA3", {"peft_type": "IA3"}, {}),
            ("w_pack", {}, {f"w_pack.lora_{each}.weight": torch.ones(2, 2) for each in "AB"}),
            ("does not fit", {}, {f"{q}.lora_A.weight": torch.ones(12, 65)}),
            ("lora_magnitude_vector", {}, {f"{q}.lora_magnitude_vector": torch.ones(64)}),
            (
                "--max-lora-rank",
                {},
                {f"{q}.lora_A.weight": torch.ones(13, 64), f"{q}.lora_B.weight": torch.ones(64, 13)},
            ),
            ("another vocabulary", {}, {table: torch.ones(212, 64)}),
            ("its own weights for lm_head", {}, {table: torch.ones(211, 64)}),
        ]
    ):
        adapter = copy_of(tuned["all"][0], folder := tmp_path / str(at))
        (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | settings))
        save_file(load_file(folder / WEIGHTS) | edit, folder / WEIGHTS)
        assert word in failure(engine, adapter)
    with pytest.raises(StartupError, match=r"adapter x .* w_pack"):
        start(lora_modules=(f"x={tmp_path}/6",))
    with pytest.raises(StartupError, match="LoRA needs"):
        start(enable_lora=True, model_impl="transformers")


def test_a_folder_with_an_adapter_is_the_fine_tune(start, llama, tuned, tmp_path):
    adapter, model = tuned["all"]
    copy_of(adapter, alone := tmp_path / "alone")
    base = {"base_model_name_or_path": str(llama[0])}
    (alone / CONFIG).write_text(json.dumps(json.loads((alone / CONFIG).read_text()) | base))
    copy_of(adapter, shutil.copytree(llama[0], tmp_path / "beside"))
    for folder in alone, tmp_path / "beside":
        assert ask(start(folder), PROMPT)[0] == greedy_tokens(model, PROMPT, 6)


def test_a_pause_loses_no_request_that_waits_for_its_adapter(start, tuned):
    engine = start(enable_lora=True)
    for name, (adapter, _) in tuned.items():
        engine.add(Request(id=name, prompt=PROMPT, sampling=GREEDY, adapter=adapter))
    tokens = {name: [] for name in tuned}
    for _ in range(2000):
        for output in engine.step() + engine.pause() if engine.busy else ():
            tokens[output.request_id] += output.token_ids
        assert not engine.stats().kv_usage
    assert tokens == {name: greedy_tokens(model, PROMPT, 6) for name, (_, model) in tuned.items()}


def test_an_engine_without_adapters_takes_none(start, tuned):
    with pytest.raises(RequestError, match="--enable-lora"):
        ask(start(), PROMPT, adapter=tuned["all"][0])
