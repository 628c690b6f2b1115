"""Each family against transformers, and what start-up makes of a model's files."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from spillgate.engine import SamplingParams, StartupError
from spillgate.engine.api import Source
from spillgate.engine.checkpoints.generation import GenerationDefaults, load_generation_defaults
from tiny import logprobs_of, prompt_errors, random_prompt, save_tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
MODELS = {
    "llama": {},
    "llama-biased-tied": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama-llama3": {
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SCALED
    },
    "llama-yarn": {"rope_parameters": {"rope_type": "yarn"} | SCALED},
    "llama-linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    "mistral": {"sliding_window": None, "head_dim": 24},
    "qwen2": {"num_key_value_heads": 1, "shard_size": "100KB"},
    "qwen3": {"head_dim": 32},
    "deepseek_v3": {"rope_parameters": {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7} | SCALED},
    "deepseek_v3-plain-queries": {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    "deepseek_v32": {},
    "glm_moe_dsa": {
        "num_hidden_layers": 4,
        "indexer_types": ["full", "shared", "full", "shared"],
        "rms_norm_eps": 1e-3,
    },
    "qwen3_moe": {},
    "qwen3_moe-mixed": {
        "norm_topk_prob": True,
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
    },
    "mixtral": {},
    "granitemoe": {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 0.1}
    | {"logits_scaling": 6.0, "tie_word_embeddings": True, "attention_bias": True},
    "granite": {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 0.1}
    | {"logits_scaling": 6.0, "mlp_bias": True},
    "glm4_moe": {"routed_scaling_factor": 2.5},
    "glm4_moe_lite": {},
    "kimi_k25": {"num_key_value_heads": 4, "tie_word_embeddings": False},
    "qwen3_vl": {},
    "qwen3_vl_moe": {},
    "gemma4_vl": {"enable_moe_block": False, "attention_k_eq_v": False},
    "gemma4_unified": {},
    "llama4_vl": {"use_qk_norm": False, "attention_bias": True},
    "minimax_m2": {},
    "nemotron_h": {"moe_latent_size": None, "use_bias": True},
    "nemotron_h-dense": {"hybrid_override_pattern": "M-*M-", "mlp_bias": True},
    "mistral-window": {"sliding_window": 19},
    "qwen2-windows": {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1},
    "phi3": {"sliding_window": 19, "partial_rotary_factor": 0.75},
    "gemma3": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma3_vl": {},
    "gpt_oss": {},
    "step": {"rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SCALED},
    "granite_hybrid": {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0},
    "granite_hybrid-dense": {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True}
    | {"mamba_n_groups": 2, "mamba_conv_bias": False, "mamba_d_conv": 3},
    "qwen3_next": {"mlp_only_layers": [1], "attention_bias": True},
    "qwen3_5_moe": {},
    "qwen3_5_vl": {"tie_word_embeddings": True},
}


@pytest.mark.parametrize("name", MODELS)
def test_float32_equals_transformers(start, tmp_path, name):
    model = save_tiny_model(tmp_path, name.partition("-")[0], **MODELS[name])
    engine = start(tmp_path, model_impl="native")
    prompts = [random_prompt(length, length) for length in (1, 16, 45, 130)]
    assert engine.info.backend.startswith("cpu-")
    for prompt, reply in zip(prompts, engine.generate(prompts, GREEDY), strict=True):
        assert reply == logprobs_of(model, prompt + reply)[-13:-1].argmax(-1).tolist()
    assert prompt_errors(engine, model, prompts[-1]).max() < 1e-4


@pytest.mark.parametrize(("dtype", "name", "error"), [("auto", "bfloat16", 0.03), ("half", "float16", 0.004)])
def test_sixteen_bits_stay_close(start, llama, dtype, name, error):
    engine = start(dtype=dtype)
    assert engine.info.dtype == name
    assert engine.info.memory["kv_cache"] * 2 == start().info.memory["kv_cache"]
    assert 0 < prompt_errors(engine, llama[1], random_prompt(0, 100)).mean() < error


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama[0], tmp_path / "a model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_dummy_weights_need_only_a_config(start, folder):
    (folder / "model.safetensors").unlink()
    replies = [start(folder, load_format="dummy", seed=seed).generate([[5, 6]], GREEDY) for seed in (0, 0, 1)]
    assert replies[0] == replies[1] != replies[2]


def test_generation_config_gives_defaults_and_eos(start, folder):
    edit(folder / "generation_config.json", eos_token_id=[2, 9], top_k=3, max_new_tokens=7, temperature=None)
    info = start(folder, override_generation_config={"top_p": 0.5}).info
    assert (info.eos_token_ids, info.sampling_defaults) == ((2, 9), {"top_k": 3, "top_p": 0.5, "max_tokens": 7})
    info = start(folder, generation_config="vllm").info
    assert (info.eos_token_ids, info.sampling_defaults) == ((2, 9), {})


def test_the_tokenizers_eos_ends_a_reply_too(start, folder):
    added = {"7": {"content": "<|im_end|>"}, "8": {"content": "<|im_start|>"}}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<|im_end|>", "added_tokens_decoder": added})
    )
    assert start(folder).info.eos_token_ids == (2, 7)
    assert start(folder, override_generation_config={"eos_token_id": 3}).info.eos_token_ids == (3,)


def test_the_tokenizers_eos_may_be_listed_only_in_tokenizer_json(start, folder, tmp_path_factory):
    other = tmp_path_factory.mktemp("tokenizer")
    (other / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<|im_end|>"}}))
    (other / "tokenizer.json").write_text(json.dumps({"added_tokens": [{"id": 7, "content": "<|im_end|>"}]}))
    assert start(folder, tokenizer=str(other)).info.eos_token_ids == (2, 7)


def generation_defaults(folder, **overrides):
    return load_generation_defaults(folder, Source(str(folder)), 100, overrides)


def test_other_generation_settings(folder):
    settings = {"do_sample": False, "temperature": 0.6, "min_new_tokens": 40, "stop_strings": "END", "num_beams": 1}
    edit(
        folder / "generation_config.json", **settings, suppress_tokens=[3, 500], bad_words_ids=[[4]], max_new_tokens=50
    )
    sampling = {"temperature": 0, "min_tokens": 40, "max_tokens": 50}
    assert generation_defaults(folder) == GenerationDefaults((2,), sampling, (3, 4), ("END",), None)
    assert generation_defaults(folder, max_new_tokens=60).max_tokens_limit == 60
    assert generation_defaults(folder, temperature=0.9).sampling["temperature"] == 0.9
    assert generation_defaults(folder, do_sample=True).sampling["temperature"] == 0.6
    (folder / "generation_config.json").unlink()
    edit(folder / "config.json", do_sample=False, top_k=50, repetition_penalty=1.1)
    assert generation_defaults(folder).sampling == {"repetition_penalty": 1.1}


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"temprature": 1}, "did you mean temperature"),
        ({"num_beams": 4}, "num_beams is not supported"),
        ({"bad_words_ids": [[1, 2]]}, "words of one token"),
        ({"do_sample": "false"}, "do_sample cannot be"),
        ({"max_new_tokens": 0}, "max_new_tokens cannot be"),
    ],
)
def test_a_generation_setting_that_would_be_ignored_is_refused(folder, overrides, cause):
    with pytest.raises(StartupError, match=cause):
        generation_defaults(folder, **overrides)


def test_a_clone_without_its_large_files_is_named(start, folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(StartupError, match="git lfs pull"):
        start(folder)


def test_a_mistral_that_lists_its_kinds_of_layer_has_windows_in_only_those(start, folder):
    kinds = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 19}
    edit(folder / "config.json", model_type="mistral", architectures=["MistralForCausalLM"], **kinds)
    engine = start(folder, model_impl="native")
    assert prompt_errors(engine, AutoModelForCausalLM.from_pretrained(folder), random_prompt(0, 45)).max() < 1e-4


def test_a_stored_copy_of_a_tied_head_and_an_index_that_was_left_over_do_no_harm(start, folder):
    tensors = load_file(path := folder / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, path, {"format": "pt"})
    edit(folder / "config.json", tie_word_embeddings=True)
    index = {"weight_map": dict.fromkeys(tensors, "model-00001-of-00001.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert prompt_errors(start(folder), AutoModelForCausalLM.from_pretrained(folder), [5, 6, 7]).max() < 1e-4


def test_tensors_that_the_config_ignores_are_reported(start, folder, caplog):
    edit(folder / "config.json", num_hidden_layers=1)
    start(folder)
    assert "model.layers.1." in caplog.text


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def store_as_int8(folder):
    path = folder / "model.safetensors"
    save_file({name: tensor.to(torch.int8) for name, tensor in load_file(path).items()}, path)


def with_config(**changes):
    return lambda folder: edit(folder / "config.json", **changes)


DAMAGE = {
    "truncated or damaged": truncate,
    "stored as torch.int8": store_as_int8,
    "pickled ones are never loaded": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "is not a folder": shutil.rmtree,
    "cannot read .*config.json": lambda folder: (folder / "config.json").unlink(),
    "not valid JSON": lambda folder: (folder / "config.json").write_text("{"),
    "architecture GPT2LMHeadModel is not supported": with_config(architectures=["GPT2LMHeadModel"]),
    "LlamaForCausalLM with the model type granite": with_config(model_type="granite"),
    "is_causal False": with_config(is_causal=False),
    "per-layer setting rms_norm_eps": with_config(per_layer_config={"1": {"rms_norm_eps": 0.1}}),
    "ties lm_head.weight to model.embed_tokens.weight": with_config(tie_word_embeddings=True),
    "method hqq is not supported": with_config(quantization_config={"quant_method": "hqq"}),
    "activation gelu": with_config(hidden_act="gelu"),
    "RoPE type dynamic": with_config(rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}),
    "does not describe a LlamaForCausalLM": with_config(hidden_size="wide"),
    "has no tensor model.layers.2": with_config(num_hidden_layers=3),
    r"has shape \[88, 64\]": with_config(intermediate_size=96),
    "the weights need": with_config(vocab_size=2**36),
    "top_p must be between": lambda folder: edit(folder / "generation_config.json", top_p=7),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_model_is_refused_in_one_line(start, folder, message):
    DAMAGE[message](folder)
    with pytest.raises(StartupError, match=message) as refusal:
        start(folder, model_impl="native")
    assert "\n" not in str(refusal.value)
