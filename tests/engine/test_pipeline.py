"""Pipeline parallelism, and the tiers below the host on several machines. Ranks are threads."""

import threading
from array import array
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from lockstep import in_lockstep, save_with_mtp
from ranks import PRESSED, assert_alike, compare, workload
from spillgate.engine import EngineConfig, Request, SamplingParams, StartupError
from spillgate.engine.batch import ScheduledSeq
from spillgate.engine.models.pipeline import stage_layers
from spillgate.engine.models.sharding import Mesh
from spillgate.engine.models.spec import load_spec
from spillgate.engine.parallel import group, microbatches
from spillgate.engine.parallel.collectives import GlooGroup
from spillgate.engine.parallel_layout import ParallelLayout
from spillgate.engine.startup.capacity import meta_device
from spillgate.engine.startup.layouts import plan_ranks
from spillgate.engine.startup.resolve import ResolvedConfig
from tiny import random_prompt, save_tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
TWO = {"pipeline_parallel_size": 2}

pytestmark = pytest.mark.usefixtures("followers", "unchecked")


@pytest.mark.parametrize(
    ("family", "stages", "shape"),
    [
        ("llama", 3, {"num_hidden_layers": 4, "tie_word_embeddings": False}),
        ("glm_moe_dsa", 2, {}),  # layers that share a selection
        ("qwen3_next", 2, {}),  # states, which a cut chunk hands on
        ("gemma4", 2, {}),  # windows, and scaled embeddings
    ],
)
def test_stages_give_one_ranks_logits_to_the_bit(start, tmp_path, caplog, family, stages, shape):
    save_tiny_model(tmp_path, family, **shape)
    stats, _ = compare(start, tmp_path, {"pipeline_parallel_size": stages}, tolerance=0)
    assert stats["tiers"]["host"]["hit_tokens"] and stats["speculation"]["accepted_tokens"]
    assert not stats["eager_steps"] and "has no place" not in caplog.text


def test_steps_overlap_in_stages_of_two_ranks(start, llama):
    settings = {"speculative_config": {"method": "none"}}
    compare(start, llama[0], TWO | {"tensor_parallel_size": 2}, **settings)


def test_stages_divide_contexts_prompts_and_experts_too(start, tmp_path):
    save_tiny_model(tmp_path, "deepseek_v3")
    divided = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, "enable_expert_parallel": True}
    with start(tmp_path, **PRESSED) as engine:
        right = workload(engine)
    for layout in divided, {"prefill_context_parallel_size": 2}:
        with start(tmp_path, **PRESSED | TWO | layout | {"max_num_batched_tokens": 64}) as engine:
            assert_alike(workload(engine), right)
    with in_lockstep(tmp_path, **TWO) as engines:
        _, results = engines.run(lambda engine: engine.generate([[5]], GREEDY), workload)  # the first is soon idle
    assert_alike(results, right)


@pytest.mark.parametrize("method", ["draft_model", "eagle3", "mtp", "dspark"])
def test_the_last_stage_drafts_as_well_as_one_rank(start, drafters, method):
    two, one = compare(start, layout=TWO, tolerance=0, **drafters.settings(method), num_gpu_blocks_override=64)
    assert two["speculation"]["accepted_tokens"] == one["speculation"]["accepted_tokens"] > 0


def test_requests_come_and_go_while_microbatches_are_in_flight(start, followers):
    prompts, sampling = [random_prompt(seed, 5 + 9 * seed) for seed in range(6)], replace(GREEDY, max_tokens=12)
    right, engine, tokens = start().generate(prompts, sampling), start(**TWO, num_gpu_blocks_override=8), {}
    for step in range(60):
        if step % 4 == 0:
            engine.add(Request(id=str(step // 4), prompt=prompts[step // 4 % 6], sampling=sampling))
        if step % 12 == 7:
            engine.abort(str(step // 4))
        for output in engine.step():
            tokens.setdefault(int(output.request_id), []).extend(output.token_ids)
    assert all(ours == right[number % 6][: len(ours)] for number, ours in tokens.items())
    assert sum(len(ours) == 12 for ours in tokens.values()) > 3 and engine.busy
    engine.close()
    assert followers[0].exception(60) is None


def test_quantized_kv_and_sleep(start):
    settings = PRESSED | {"kv_cache_dtype": "fp8"}
    engine = start(**settings | TWO)
    engine.sleep()
    assert_alike(workload(engine), workload(start(**settings)), tolerance=0)


def test_a_plan_has_each_stages_memory_and_the_bytes_that_a_step_sends(start, tmp_path, monkeypatch):
    save_tiny_model(tmp_path, "deepseek_v3")
    settings = PRESSED | TWO | {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, "enforce_eager": True}
    settings |= {"speculative_config": {"method": "none"}}
    config, device = EngineConfig(model=str(tmp_path), **settings), partial(meta_device, "cpu", 2**32, 4)
    (plan,), engine = plan_ranks(config, device, 0, None, "auto").formats, start(tmp_path, **settings)
    assert plan.stages[0] == engine.info.memory and plan.stages[0]["weights"] != plan.stages[1]["weights"]

    sent, trade, send_to = Counter(), GlooGroup.trade, GlooGroup.send_to

    def counting(method, size):
        def counted(group, *arguments):
            sent[group.links.rank] += size(group, *arguments)
            method(group, *arguments)

        return counted

    monkeypatch.setattr(GlooGroup, "trade", counting(trade, lambda group, _, parts: parts[1 - group.rank].nbytes))
    monkeypatch.setattr(GlooGroup, "send_to", counting(send_to, lambda _, x, *rest: x.nbytes))
    engine.generate([[token] for token in range(config.max_num_seqs)], SamplingParams(max_tokens=1))
    assert max(sent.values()) == plan.sent_bytes


def test_microbatches_cover_every_row_once_and_sample_last():
    pages = [array("i", range(8))]
    step = [ScheduledSeq(0, 9, 1, pages, 1), ScheduledSeq(1, 4, 47, pages, 1, scored=range(10, 50))]
    parts = microbatches.split(step, count=3, fewest=8, page_size=8)
    assert [sum(seq.length for seq in part) for part in parts] == [16, 16, 16]
    prompt = [seq for part in parts for seq in part if seq.slot]
    assert [(seq.start, seq.samples, len(seq.pages[0])) for seq in prompt] == [(4, 0, 3), (19, 0, 5), (35, 1, 8)]
    assert [position for seq in prompt for position in seq.scored] == list(range(10, 50))


def test_layers_are_shared_out_evenly_but_stay_with_the_kv_that_they_read(llama):
    def stages(count, **fields):
        shard = Mesh(ParallelLayout(pipeline=count)).tensor
        return [len(each) for each in stage_layers(replace(load_spec(llama[0]), shard=shard, **fields))]

    assert stages(4, layers=61) == [15, 15, 15, 16]
    assert stages(2, layers=8, kv_sources={5: 2, 7: 3}) == [6, 2]
    with pytest.raises(StartupError, match=r"--pipeline-parallel-size is 4, but .* layers make 3 at most"):
        stages(4, layers=8, kv_sources={7: 2})


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("mtp", {"data_parallel_size": 2, "enable_expert_parallel": True}, "with a drafter that has experts"),
        ("gemma4_small", {}, "has an embedding for each layer"),
        ("llama", {"model_impl": "transformers"}, "would run on transformers' modules"),
        ("glm_moe_dsa", {"hisparse_config": {}}, "--hisparse-config cannot be combined"),
    ],
)
def test_what_cannot_be_staged_is_refused(tmp_path, family, settings, message):
    if family == "mtp":
        save_with_mtp(tmp_path)
        settings = settings | {"speculative_config": {"method": "mtp"}}
    else:
        save_tiny_model(tmp_path, family)
    config = EngineConfig(model=str(tmp_path), **TWO, **settings)
    with pytest.raises(StartupError, match=message):
        ResolvedConfig(config, meta_device("cpu", 2**32), Mesh(config.layout).tensor)


@pytest.mark.parametrize(("family", "layout"), [("llama", TWO), ("glm_moe_dsa", {})])
def test_pages_of_several_machines_come_back_from_the_disk(start, tmp_path, monkeypatch, always_load, family, layout):
    """A latent page is whole on the first machine, and must still reach the other."""
    save_tiny_model(tmp_path / "model", family)
    disk = {"kv_disk_dir": str(tmp_path / "kv"), "kv_disk_size": 0.01, "kv_offloading_size": 0.01}

    def run(machine):
        monkeypatch.setattr(group, "_machine", machine)
        with start(tmp_path / "model", tensor_parallel_size=2, **layout, **disk) as engine:
            return engine.generate([random_prompt(0, 40)], GREEDY), engine.stats().tiers["disk"].hit_tokens

    tokens, _ = run(apart := lambda: threading.current_thread().name)
    assert [run(apart), run(lambda: "one")] == [(tokens, 32)] * 2
