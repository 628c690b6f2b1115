"""Sparse attention, and running requests whose pages are on the host."""

import json
import re
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from spillgate.engine import Request, SamplingParams, StartupError
from spillgate.engine.devices.cpu import CpuDevice
from spillgate.engine.scheduler.sequence import Sequence
from tiny import random_prompt, run, save_tiny_model, tokens_in

SAMPLED = SamplingParams(max_tokens=24, seed=1, logprobs=0, ignore_eos=True)
MODELS = {
    "llama": ({}, {"sparse_attention_tokens": 8}),
    "deepseek_v32": ({}, {}),
    "glm_moe_dsa": ({"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}, {}),
}
PAGED = {"block_size": 4, "kv_offloading_size": 0.01, "hisparse_config": {"device_buffer_size": 16}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    settings = {}
    for family, (shape, flags) in MODELS.items():
        settings[family] = {"model": tmp_path_factory.mktemp(family), **flags}
        save_tiny_model(settings[family]["model"], family, **shape)
    return settings


def answers(engine, prompts, sampling=SAMPLED):
    """Each one's tokens and their logprobs."""
    outputs = run(engine, *(Request(id=str(at), prompt=each, sampling=sampling) for at, each in enumerate(prompts)))
    return {
        key: (tokens_in(each), [score.logprob for output in each for score in output.logprobs])
        for key, each in outputs.items()
    }


@pytest.mark.parametrize(("eager", "format"), [(True, "auto"), (False, "auto"), (False, "k8v4")])
@pytest.mark.parametrize("family", MODELS)
def test_a_pool_an_eighth_of_the_live_contexts_changes_nothing(start, models, family, eager, format):
    prompts = [random_prompt(seed, 440 + seed) for seed in range(2)]
    settings = models[family] | {"kv_cache_dtype": format, "max_num_batched_tokens": 64}
    right, together = answers(start(**settings), prompts), []
    engine = start(**settings, **PAGED, enforce_eager=eager, num_gpu_blocks_override=2 * 440 // 4 // 8)
    step = engine.step
    engine.step = lambda: together.append(engine.stats().running) or step()
    assert answers(engine, prompts) == right

    stats = engine.stats()
    assert max(together) == 2
    assert bool(stats.eager_steps) == eager and stats.preemptions == 0
    found = stats.hisparse
    assert min(found.resident_hits, found.cache_hits, found.cache_misses) > 0
    assert found.host_usage == stats.kv_usage == found.pending_page_transfers == 0


def test_fetched_bytes_are_the_missed_rows_in_every_layer_that_shares_them(start, tmp_path):
    save_tiny_model(tmp_path, "glm_moe_dsa", num_hidden_layers=3, indexer_types=["full", "shared", "shared"])
    engine = start(tmp_path, **PAGED, num_gpu_blocks_override=10)
    answers(engine, [random_prompt(0, 64)])
    found = engine.stats().hisparse
    assert found.host_to_device_bytes == found.cache_misses * 3 * (32 + 16) * 4 > 0
    assert found.resident_hits + found.cache_hits + found.cache_misses >= 8 * (SAMPLED.max_tokens - 1)


def test_nothing_is_fetched_while_there_is_room(start, models):
    engine = start(**models["llama"], **PAGED)
    answers(engine, [random_prompt(0, 200)])
    found = engine.stats().hisparse
    assert found.resident_hits > 0 == found.cache_hits == found.cache_misses


@pytest.mark.parametrize("family", ["llama", "glm_moe_dsa"])
def test_a_prefix_larger_than_the_pool_is_hit_on_the_host_and_after_a_restart(start, models, family, tmp_path):
    prompt, disk = random_prompt(0, 301), {"kv_disk_dir": str(tmp_path), "kv_disk_size": 0.1}
    settings = models[family] | PAGED | disk | {"num_gpu_blocks_override": 12}
    engine = start(**settings)
    right = answers(engine, [prompt])
    for tier in "host", "disk":
        before = engine.stats().tiers[tier].hit_tokens
        assert answers(engine, [prompt]) == right
        assert engine.stats().tiers[tier].hit_tokens - before == 300
        engine.close()
        engine = start(**settings)
    if family == "llama":  # its later layers' rows depend on how many tokens were selected
        engine.close()
        engine = start(**settings | {"sparse_attention_tokens": 9})
        answers(engine, [prompt])
        assert engine.stats().prefix_hit_tokens == 0


def test_requests_queue_when_the_host_pool_is_full(start, models):
    prompts = [random_prompt(seed, 200) for seed in range(5)]
    settings = PAGED | {"max_model_len": 224, "kv_offloading_size": 3e-4, "num_gpu_blocks_override": 60}
    engine = start(**models["llama"], **settings)
    for at, prompt in enumerate(prompts):
        engine.add(Request(id=str(at), prompt=prompt, sampling=SAMPLED))
    for _ in range(20):
        engine.step()
    assert (engine.stats().running, engine.stats().waiting) == (2, 3)
    assert [outputs[-1].finish_reason for outputs in run(engine).values()] == ["length"] * 5


@pytest.mark.parametrize("format", ["auto", "fp8"])
def test_summaries_are_exact_within_their_budget_and_approximate_beyond(start, format):
    prompt = [random_prompt(0, 30)]
    dense, sparse = (
        answers(start(kv_cache_dtype=format, sparse_attention_tokens=tokens), prompt)["0", 0] for tokens in (None, 40)
    )
    if format == "auto":  # quantized keys are centered by a calibration, which is sparse too
        assert dense[1][:11] == sparse[1][:11]
    assert dense[1][:11] == pytest.approx(sparse[1][:11], abs=0.1)
    assert dense[1][11:] != sparse[1][11:]


def test_summaries_select_better_than_a_recent_window(start, tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path)
    with torch.no_grad():  # so that attention has favourites
        for layer in model.model.layers:
            layer.self_attn.q_proj.weight *= 4
    model.save_pretrained(tmp_path)

    def scores(**settings):
        sampling = SamplingParams(max_tokens=0, prompt_logprobs=0)
        outputs = run(start(tmp_path, **settings), Request(id="", prompt=random_prompt(0, 200), sampling=sampling))
        return torch.tensor([score.logprob for score in outputs["", 0][0].prefill.logprobs])

    dense, selected = scores(), scores(sparse_attention_tokens=64)
    monkeypatch.setattr("spillgate.engine.models.layers.sparse._RECENT_SHARE", 3 / 4)
    assert (selected - dense).abs().mean() < (scores(sparse_attention_tokens=64) - dense).abs().mean() / 4


def test_a_prompt_is_scored_as_decoding_would_score_it(start, models):
    engine, prompt = start(**models["llama"]), random_prompt(0, 50)
    tokens, logprobs = answers(engine, [prompt])["0", 0]
    scoring = Request(id="", prompt=prompt + tokens, sampling=SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert [score.logprob for score in run(engine, scoring)["", 0][0].prefill.logprobs[49:]] == logprobs


def save_with_mtp(folder, family):
    """The model, and a function from its context to its MTP layer's first draft, by transformers' modules."""
    head = save_tiny_model(folder, family, num_hidden_layers=1, first_k_dense_replace=0)
    stored, name = load_file(folder / "model.safetensors"), "model.layers.2"
    extra = {key.replace("model.layers.0", name): each.clone() for key, each in stored.items() if ".layers.0." in key}
    extra[f"{name}.shared_head.norm.weight"] = stored["model.norm.weight"].clone()
    own = {"enorm": 1 + torch.randn(64) / 5, "hnorm": 1 + torch.randn(64) / 5, "eh_proj": torch.randn(64, 128) / 8}
    model = save_tiny_model(folder, family)
    extra |= {f"{name}.{key}.weight": each for key, each in own.items()}
    save_file(
        {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()} | extra,
        folder / "model.safetensors",
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))

    @torch.no_grad()
    def draft(tokens):
        tokens = torch.tensor([tokens])
        states, embedded = model.model(tokens[:, :-1]).last_hidden_state, model.model.embed_tokens(tokens[:, 1:])
        embedded[:, 0] = 0
        pair = [torch.rms_norm(x, [64], own[norm], 1e-6) for x, norm in [(embedded, "enorm"), (states, "hnorm")]]
        final = head.model(inputs_embeds=torch.cat(pair, -1) @ own["eh_proj"].T).last_hidden_state
        return int(model.lm_head(final)[0, -1].argmax())

    return draft


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_deepseeks_mtp_layer_drafts_what_its_modules_would(start, tmp_path, family, monkeypatch):
    draft, seen, propose = save_with_mtp(tmp_path, family), [], Sequence.propose

    def watch(sequence, drafts, longest):
        seen.append((list(sequence.tokens), drafts))
        propose(sequence, drafts, longest)

    monkeypatch.setattr(Sequence, "propose", watch)
    prompts, greedy = [random_prompt(0, 90)], replace(SAMPLED, temperature=0, max_tokens=12)
    paged = PAGED | {"hisparse_config": {}, "num_gpu_blocks_override": 16} if family == "deepseek_v32" else {}
    engine = start(tmp_path, speculative_config={"method": "mtp", "num_speculative_tokens": 2}, **paged)
    assert answers(engine, prompts, greedy) == answers(start(tmp_path), prompts, greedy)
    assert len(seen) > 5 and [drafts[0] for _, drafts in seen] == [draft(tokens) for tokens, _ in seen]
    assert bool(engine.stats().hisparse.cache_misses) == bool(paged)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"hisparse_config": {"device_buffer_size": 7}}, "at least 8, not 7"),
        ("llama", {"hisparse_config": {"device_buffer_size": "nine"}}, "a whole number, not 'nine'"),
        ("llama", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "at least 24, not 16"),
        ("llama", {"hisparse_config": {"top_k": 7}}, "top_k is unknown"),
        ("llama", {"sparse_attention_tokens": None}, "is dense; add --sparse-attention-tokens"),
        ("llama", {"sparse_attention_tokens": 0}, "--sparse-attention-tokens must be positive"),
        ("llama", {"num_gpu_blocks_override": 6}, "it needs 7 pages"),
        ("deepseek_v32", {"sparse_attention_tokens": 8}, "selects its own tokens"),
        ("deepseek_v32", {"kv_cache_dtype": "mxfp8"}, "a multiple of 32"),
    ],
)
def test_what_cannot_work_is_refused(start, models, family, settings, message):
    with pytest.raises(StartupError, match=message):
        start(**models[family] | PAGED | settings)


@pytest.mark.parametrize("size", [None, 1e-5])
def test_a_small_host_pool_is_refused_with_a_size_that_does(start, models, size):
    with pytest.raises(StartupError, match="one context of 512 tokens") as refusal:
        start(**models["llama"] | PAGED | {"kv_offloading_size": size})
    enough = float(re.search(r"at least ([\d.]+),", str(refusal.value))[1])
    assert start(**models["llama"] | PAGED | {"kv_offloading_size": enough}).info.max_model_len == 512


def test_a_device_pool_that_is_too_small_is_refused(start, models):
    with pytest.raises(StartupError, match="too small for a hot buffer") as refusal:
        start(**models["llama"], **PAGED, kv_cache_memory_bytes=5000)
    enough = int(re.search(r"--kv-cache-memory-bytes (\d+)", str(refusal.value))[1])
    assert start(**models["llama"], **PAGED, kv_cache_memory_bytes=enough).info.max_model_len == 512


def test_a_host_pool_that_cannot_be_pinned_is_refused(start, models, monkeypatch):
    monkeypatch.setattr(CpuDevice, "pinned", lambda *_: nullcontext(False))
    with pytest.raises(StartupError, match="could not be pinned"):
        start(**models["llama"], **PAGED)


def test_a_host_pool_smaller_than_the_devices_takes_no_room_away(start, models):
    engine = start(**models["llama"], **PAGED | {"kv_offloading_size": 3e-4}, kv_cache_memory_bytes=900_000)
    for at in range(4):  # the host holds one of these, and the device three
        engine.add(Request(id=str(at), prompt=random_prompt(at, 400), sampling=replace(SAMPLED, max_tokens=100)))
    assert max(engine.stats().running for _ in range(60) if engine.step()) >= 3


def test_a_pool_in_bytes_is_shared_between_rows_and_summaries(start, models):
    info = start(**models["llama"], **PAGED, kv_cache_memory_bytes=60_000).info
    assert 60_000 - 2 * 2300 < info.memory["kv_cache"] <= 60_000  # rounded to whole pages twice
    assert info.num_blocks * 4 < info.max_model_len == 512
