"""Architectures that our decoder lacks, on transformers' modules. tests/benchmarks/survey.py tries all of them."""

import json
import logging
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from layouts import WIDE, as_mxfp4, write
from schemes import by_channel, encoded, packed
from spillgate.engine import Engine, EngineConfig, Request, SamplingParams, StartupError
from spillgate.engine.models.hf.inspection import inspect_model
from spillgate.engine.startup.model import describe_target
from survey import largest_error, save_tiny
from tiny import greedy_tokens, prompt_errors, random_prompt, run, save_tiny_model, tokens_in

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """It has windows, two sizes of head, layers that share their KV, experts and capped logits."""
    folder = tmp_path_factory.mktemp("gemma4")
    return folder, save_tiny("gemma4_text", folder, final_logit_softcapping=3.0)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """It has learned positions, transposed weights, a tied head, and a scale for each layer."""
    folder = tmp_path_factory.mktemp("gpt2")
    return folder, save_tiny("gpt2", folder, scale_attn_by_inverse_layer_idx=True)


def describe(folder, **settings):
    return describe_target(folder, EngineConfig(model=str(folder), **settings))


def save_config(folder, model_type, **fields):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    transformers.AutoConfig.for_model(model_type, **sizes | fields).save_pretrained(folder)


def test_chunks_hits_preemption_spill_and_drafts_give_transformers_tokens(start, gemma, always_load):
    folder, model = gemma
    drafts = {"method": "ngram", "num_speculative_tokens": 3}
    cache = {"block_size": 4, "num_gpu_blocks_override": 30, "kv_offloading_size": 0.01}
    engine = start(folder, **cache, speculative_config=drafts, model_impl="transformers")
    prompts = [random_prompt(seed, 9) * 4 for seed in range(4)]
    expected = [greedy_tokens(model, prompt, GREEDY.max_tokens) for prompt in prompts]
    for _ in range(2):
        results = run(engine, *(Request(id=str(at), prompt=each, sampling=GREEDY) for at, each in enumerate(prompts)))
        assert [tokens_in(results[str(at), 0]) for at in range(4)] == expected
    stats = engine.stats()
    assert min(outputs[0].prefill.cached_tokens for outputs in results.values()) == 32
    assert stats.preemptions and not stats.eager_steps
    assert stats.tiers["host"].hit_tokens
    assert 0 < stats.speculation.accepted_tokens < stats.speculation.draft_tokens


def test_layers_that_share_keys_and_values_store_them_once(gemma):
    groups = describe(gemma[0], model_impl="transformers").attention_groups
    assert [(group.window, group.layers) for group in groups] == [(0, (1,)), (21, (0,))]


def test_gpt2_scores_as_in_transformers_with_a_native_draft_model(start, gpt2, llama, caplog):
    caplog.set_level(logging.INFO)
    drafts = {"method": "draft_model", "model": str(llama[0]), "num_speculative_tokens": 2}
    engine = start(gpt2[0], speculative_config=drafts)
    assert largest_error(engine, gpt2[1]) < 1e-4
    assert engine.stats().speculation.draft_tokens
    assert (engine.info.model_impl, engine.info.max_model_len) == ("transformers", 128)
    assert "GPT2LMHeadModel runs on transformers' modules" in caplog.text


def test_quantized_weights_and_kv_stay_close(start, gpt2):
    engine = start(gpt2[0], dtype="bfloat16", quantization="int8", kv_cache_dtype="fp8")
    assert "int8" in engine.info.quantization
    assert 1e-3 < largest_error(engine, gpt2[1]) < 0.3


def test_weights_that_a_model_transposes_itself_are_packed(start, tmp_path):
    model = save_tiny("falcon", tmp_path)
    assert describe(tmp_path).packed["transformer.h.0.mlp.dense_h_to_4h.weight"] is False
    assert largest_error(start(tmp_path), model) < 1e-4


def test_a_sleep_reloads_the_weights(start, gpt2):
    engine, prompts = start(gpt2[0]), [random_prompt(0, 20)]
    expected = engine.generate(prompts, GREEDY)
    engine.sleep()
    engine.wake_up()
    assert engine.generate(prompts, GREEDY) == expected


def test_a_native_family_with_sinks_runs_both_ways(start, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    model = save_tiny_model(tmp_path, "gpt_oss")
    assert describe(tmp_path).native
    assert "runs on Spillgate's own modules" in caplog.text
    engine = start(tmp_path, model_impl="transformers")
    assert engine.info.model_impl == "transformers"
    assert largest_error(engine, model) < 1e-4


def test_a_variant_that_our_decoder_lacks_falls_back(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    save_config(tmp_path, "llama", hidden_act="gelu")
    assert not describe(tmp_path).native
    assert "the activation gelu is not supported" in caplog.text
    with pytest.raises(StartupError, match="the activation gelu is not supported"):
        describe(tmp_path, model_impl="native")


@pytest.mark.parametrize(
    ("model_type", "rope", "context"),
    [
        ("llama", {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}, 64),
        ("phimoe", {"rope_type": "yarn", "short_mscale": 1.0, "long_mscale": 1.2}, 64),
        ("llama", {"rope_type": "dynamic"}, 200),
    ],
)
def test_the_context_ends_where_a_long_request_would_change_short_ones(tmp_path, caplog, model_type, rope, context):
    rope = rope | {"original_max_position_embeddings": 64, "factor": 2.0, "rope_theta": 1e4}
    save_config(tmp_path, model_type, rope_parameters=rope, max_position_embeddings=200, num_key_value_heads=2)
    assert describe(tmp_path, model_impl="transformers").context_length == context
    assert ("context is limited to 64" in caplog.text) == (context == 64)


@pytest.mark.parametrize(
    ("model_type", "fields", "message"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of type conv; and on Spillgate's own, the arch"),
        ("llama4_text", {"no_rope_layers": [0, 0]}, "attn_temperature_tuning"),
        ("bloom", {}, "do not use transformers' attention interface"),
        ("t5", {}, "an encoder and a decoder"),
    ],
)
def test_what_cannot_be_honoured_is_named_before_any_weights_are_read(tmp_path, model_type, fields, message):
    save_config(tmp_path, model_type, **fields)
    with pytest.raises(StartupError, match=message):
        describe(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "fields", "message"),
    [
        ("bert", {}, "its attention is not causal"),
        ("gpt2", {"architectures": ["GPT2ForSequenceClassification"]}, "model of type gpt2 is GPT2LMHeadModel"),
    ],
)
def test_encoders_and_classifiers_are_no_language_models(tmp_path, model_type, fields, message):
    save_config(tmp_path, model_type, **fields)
    with pytest.raises(StartupError, match=message):
        inspect_model(tmp_path)


def test_an_unknown_model_type_is_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(StartupError, match="does not know the model type novel"):
        describe(tmp_path, trust_remote_code=True)


def test_an_unknown_argument_of_attention_is_named(gpt2, monkeypatch):
    attention = transformers.models.gpt2.modeling_gpt2.GPT2Attention
    forward = attention.forward
    monkeypatch.setattr(attention, "forward", lambda *args, **given: forward(*args, **given, alibi=torch.ones(4)))
    with pytest.raises(StartupError, match="its attention takes alibi"):
        describe(gpt2[0])


def test_tokens_that_meet_outside_attention_are_caught(start, gpt2, monkeypatch):
    mlp = transformers.models.gpt2.modeling_gpt2.GPT2MLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x + 0.01 * (x.roll(1, dims=1) - x)))
    with pytest.raises(StartupError, match=r"mixes tokens .* reaches transformer.h.0.mlp.c_fc"):
        start(gpt2[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sparse_attention_tokens": 64}, "--sparse-attention-tokens"),
        ({"speculative_config": {"method": "mtp"}}, "a drafter for mtp"),
    ],
)
def test_features_of_our_own_layers_are_refused(start, gpt2, settings, message):
    with pytest.raises(StartupError, match=f"{message} .*transformers' modules"):
        start(gpt2[0], **settings)


@pytest.mark.parametrize(("family", "encode"), [("mixtral", packed), ("gemma3_vl", by_channel), ("gpt_oss", None)])
def test_a_quantized_checkpoint_keeps_its_codes(start, tmp_path, family, encode, caplog):
    """Experts that transformers stacks, a text model that it renames, and stacks that it keeps transposed."""
    if encode:
        kind = type(save_tiny_model(tmp_path, family, **WIDE))
        folder, rounded = encoded(tmp_path, tmp_path, encode)
        model = kind.from_pretrained(rounded)
    else:
        *files, model = as_mxfp4(tmp_path)
        folder = write(tmp_path, *files)
    engine = start(folder, model_impl="transformers", attention_backend="reference")
    assert prompt_errors(engine, model, random_prompt(0, 40)).max() < 1e-4
    assert engine.info.quantization == start(folder, attention_backend="reference").info.quantization
    assert "no place" not in caplog.text


@pytest.mark.parametrize(("model_type", "count"), [("olmo2", 9), ("gemma2", 0)])
def test_only_plain_norms_become_kernels(tmp_path, model_type, count):
    """Gemma's add 1 to their weights."""
    save_config(tmp_path, model_type, num_key_value_heads=2)
    assert len(describe(tmp_path).norms) == count


@pytest.mark.usefixtures("unchecked")
def test_a_replay_runs_none_of_the_modules(start, gpt2, monkeypatch):
    engine, prompts = start(gpt2[0]), [random_prompt(seed, 5 + seed) for seed in range(3)]
    expected = [greedy_tokens(gpt2[1], prompt, GREEDY.max_tokens) for prompt in prompts]
    monkeypatch.setattr(torch.nn.Module, "__call__", None)
    assert engine.generate(prompts, GREEDY) == expected
    assert engine.stats().padding_tokens and not engine.stats().eager_steps


@pytest.mark.parametrize(
    "decide",
    [
        lambda x, positions: bool(x.sum() > 0),
        lambda x, positions: x.sum().tolist() > 0,
        lambda x, positions: x[x > 0].numel(),
        lambda x, positions: int(positions.max()) > 100,
    ],
)
def test_modules_that_decide_by_values_are_not_recorded(gpt2, monkeypatch, decide):
    block = transformers.models.gpt2.modeling_gpt2.GPT2Block
    forward = block.forward

    def deciding(self, x, *args, **given):
        decide(x, given["position_ids"])
        return forward(self, x, *args, **given)

    monkeypatch.setattr(block, "forward", deciding)
    assert not describe(gpt2[0]).recordable


def test_a_missing_tensor_is_not_made_up(start, gpt2, tmp_path):
    path = shutil.copytree(gpt2[0], tmp_path / "model") / "model.safetensors"
    save_file({name: each for name, each in load_file(path).items() if "h.1.ln_2.bias" not in name}, path)
    with pytest.raises(StartupError, match=r"has no tensor transformer.h.1.ln_2.bias"):
        start(path.parent)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model_type", "backend", "dtype", "tolerance"),
    [
        ("gpt2", "triton", "float32", 1e-3),
        ("gemma2", "triton", "float32", 1e-3),
        ("olmoe", "triton", "float32", 1e-3),
        ("deepseek_v2", "triton", "float32", 1e-3),
        ("gpt2", "triton", "bfloat16", 0.25),
        ("gpt2", "auto", "float16", 0.05),
    ],
)
def test_on_a_gpu(tmp_path, model_type, backend, dtype, tolerance):
    sizes = {"n_head": 1} if backend == "auto" else {}  # a head that FlashInfer has a kernel for
    model = save_tiny(model_type, tmp_path, **sizes)
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 64, "kv_offloading_size": 0}
    config = EngineConfig(model=str(tmp_path), device="cuda", attention_backend=backend, dtype=dtype, **limits)
    with Engine(config) as engine:
        assert engine.info.model_impl == "transformers"
        assert not engine.info.failed_backends
        assert largest_error(engine, model) < tolerance
