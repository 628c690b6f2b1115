"""Tries a tiny version of every causal LM in the installed transformers, and writes docs/model-list.md.

    make bench NAME=survey                        # all that have no result yet, so it can be stopped and resumed
    make bench NAME=survey ARGS="gpt2 org/model"  # these again: model types, or published models

Delete build/survey.json to start afresh. The exit code is 1 if any model is wrong.
"""

import argparse
import dataclasses
import gc
import json
import logging
import multiprocessing
import resource
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_LMS
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as MULTIMODAL

from spillgate.engine import Engine, EngineConfig, Request, SamplingParams, StartupError
from spillgate.engine.models.hf import checkpoint  # noqa: F401 (these two once, before the forks)
from spillgate.engine.startup import hf_check  # noqa: F401
from spillgate.engine.startup.model import describe_target
from tiny import DELTA, MAMBA, SPREADS, VOCAB, logprobs_of, random_prompt, run, tokens_in

ROOT = Path(__file__).parents[2]
PAGE, RESULTS = ROOT / "docs/model-list.md", ROOT / "build/survey.json"
MARK = "<!-- The survey writes the rest. -->\n"
PUBLISHED = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]
WRAPPED = ["llava", "mistral3", "qwen3_vl"]  # a few of the models that transformers lists only as multimodal
SECONDS, MEMORY = 170, 16 << 30  # for each model

LAYERS, HEADS, WIDTH, HEAD = 3, 4, 64, 16
# Any of these fields that a config has. Every length at which a model changes its ways is well inside the prompts.
SIZES = {
    LAYERS: "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers depth",
    HEADS: "num_attention_heads num_heads n_head n_heads decoder_attention_heads "
    "encoder_attention_heads attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts sliding_window_pattern n_group",
    WIDTH: "hidden_size d_model n_embd embed_dim word_embed_proj_dim embedding_size",
    HEAD: "head_dim v_head_dim qk_rope_head_dim rotary_dim hidden_size_per_layer_input kv_channels",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank "
    "global_head_dim qk_nope_head_dim expert_ffn_hidden_size original_max_position_embeddings",
    96: "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size intermediate_size_mlp dff",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts",
    1: "topk_group first_k_dense_replace bos_token_id eos_token_id decoder_start_token_id num_dense_layers",
    0: "pad_token_id num_nextn_predict_layers",
    VOCAB: "vocab_size vocab_size_per_layer_input output_vocab_size",
    128: "max_position_embeddings n_positions max_target_positions max_seq_len",
    21: "sliding_window attention_chunk_size window_size floor_scale",
}
# What the usual config lacks or gets wrong, and the kinds of layer that published models have.
SHARED_KV = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
SHARED_KV |= {"num_hidden_layers": 4, "global_head_dim": 32}
CONVOLVED = {"layer_types": ["conv", "full_attention", "conv"]}
SPECIAL = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_theta": 1e4, "mrope_section": [4, 2, 2]}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": {"num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 32, "index_topk": 4},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "emu3": {"vocabulary_map": {"<|visual token 000000|>": 4, "<|extra_200|>": 5, "<image>": 6}},
    "emu3_vqgan": {"base_channels": 32, "codebook_size": 16, "embed_dim": 4},
    "gemma3n_text": SHARED_KV | {"intermediate_size": 96, "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]},
    "gemma4_text": SHARED_KV | {"enable_moe_block": True},
    "gemma4_unified_text": SHARED_KV,
    "granitemoehybrid": MAMBA,
    "lfm2": CONVOLVED,
    "lfm2_moe": CONVOLVED,
    "llama4_text": {"num_experts_per_tok": 1},
    "minimax_m3_vl_text": {"layer_types": ["indexed_attention"] * LAYERS, "index_n_heads": 2},
    "qwen3_5_moe_text": DELTA,
    "qwen3_5_text": DELTA,
    "qwen3_next": DELTA,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"]},
    "xmod": {"default_language": "en_XX"},
}


def tiny_config(usual, extra):
    """A small likeness of a config, with every kind of layer that it has."""
    stated, extra = vars(usual), SPECIAL.get(usual.model_type, {}) | extra
    fields = {field.name for field in dataclasses.fields(usual)} & stated.keys()
    given = {name: size for size, names in SIZES.items() for name in names.split() if name in fields}
    given |= {name: True for name in ("is_decoder", "use_sliding_window") if name in fields}
    if "qk_rope_head_dim" in given:
        given["num_key_value_heads"] = HEADS
    for name in fields:
        value = stated[name]
        if isinstance(value, transformers.PreTrainedConfig):
            given[name] = tiny_config(value, extra.get(name, {}))
        elif isinstance(value, list) and len(value) == getattr(usual, "num_hidden_layers", None) != LAYERS:
            kinds = list(dict.fromkeys(map(json.dumps, value)))
            given[name] = [given.get(name) or json.loads(kinds[at % len(kinds)]) for at in range(LAYERS)]
    return type(usual)(**given | {name: value for name, value in extra.items() if name not in usual.sub_configs})


def save_tiny(model_type, folder, **changes):
    config = tiny_config(transformers.AutoConfig.for_model(model_type), changes)
    loader = transformers.AutoModelForImageTextToText if model_type in MULTIMODAL else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if (size := loader.from_config(config).num_parameters()) > 5e7:
            raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = loader.from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            mean = float(tensor.numel() > 0 and bool((tensor == 1).all()))
            tensor.normal_(*SPREADS.get(name.rpartition(".")[2], (mean, 0.15)))
    model.save_pretrained(folder)
    if not isinstance(config, model.config_class):  # it borrows a family's classes, but is published under its own name
        model.config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
        model.config.save_pretrained(folder)
    return load(folder, loader)


def load(name, loader=transformers.AutoModelForCausalLM):
    return loader.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def start(model, **settings):
    small = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 64, "max_model_len": 96}
    defaults = small | {"device": "cpu", "dtype": "float32", "speculative_config": {"method": "ngram"}}
    defaults["generation_config"] = "vllm"  # its settings are no part of the model
    return Engine(EngineConfig(model=str(model), **defaults | settings))


def largest_error(engine, model, new_tokens=8):
    """Of a logprob, over prompts that are chunked and batched, a prefix hit, and greedy replies."""
    long, worst = random_prompt(0, 75), 0.0
    for prompts, scored in ([long, random_prompt(1, 5)], 0), ([[*long[:70], 7, 8, 7, 8]], None):
        sampling = SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=0, prompt_logprobs=scored
        )
        results = run(engine, *(Request(id=str(at), prompt=each, sampling=sampling) for at, each in enumerate(prompts)))
        for at, prompt in enumerate(prompts):
            outputs = results[str(at), 0]
            tokens = prompt + tokens_in(outputs)
            scores = [*(outputs[0].prefill.logprobs or ()), *(score for each in outputs for score in each.logprobs)]
            expected = logprobs_of(model, tokens)[:-1]
            chosen = expected[range(len(expected)), tokens[1:]]
            errors = chosen[-len(scores) :] - torch.tensor([score.logprob for score in scores])
            regrets = (expected.amax(1) - chosen)[-new_tokens:]
            worst = max(worst, float(torch.cat([errors, regrets]).abs().nan_to_num(torch.inf).max()))
    return worst


def try_tiny(model_type, folder):
    """Its verdict, and why."""
    try:
        model = save_tiny(model_type, folder)
        logprobs_of(model, random_prompt(0, 83))
    except Exception as error:  # the usual config may still show that it is refused
        try:
            usual = transformers.AutoConfig.for_model(model_type, architectures=[CAUSAL_LMS[model_type]])
            usual.save_pretrained(folder)
            describe_target(folder, EngineConfig(model=str(folder)))
        except StartupError as refusal:
            if " it fails with " not in str(refusal):
                return "refused", reason(refusal)
        except Exception:
            pass
        return "untried", f"{type(error).__name__}: {reason(error)}"

    try:
        with start(folder) as engine:
            verdict = "native" if engine.info.model_impl == "native" else "fallback"
            error = largest_error(engine, model)
    except StartupError as refusal:
        return "refused", reason(refusal)
    return (verdict, "") if error < 1e-3 else ("wrong", f"as {verdict}, a logprob is off by {error:.2g}")


def try_published(name, _folder):
    """Its model type, if it gives transformers' greedy tokens."""
    model, tokenizer = load(name), transformers.AutoTokenizer.from_pretrained(name)
    prompts = [tokenizer.encode(text) for text in ("The capital of France is", "def fibonacci(n):\n", "Once upon a")]
    greedy = {"do_sample": False, "max_new_tokens": 32, "eos_token_id": None, "repetition_penalty": 1.0}
    expected = [model.generate(torch.tensor([each]), **greedy)[0, len(each) :].tolist() for each in prompts]
    model_type = model.config.model_type
    del model
    with start(name) as engine:
        replies = engine.generate(prompts, SamplingParams(temperature=0, max_tokens=32, ignore_eos=True))
    return ("published", model_type) if replies == expected else ("wrong", "its greedy tokens differ")


def reason(error):
    return " ".join(str(error).split()).rpartition("transformers' modules: ")[2].partition("; and on ")[0][:200]


def try_apart(trial):
    """`trial(folder)`, in a process of its own, as a model may exhaust memory, hang or crash."""

    def attempt():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
        with tempfile.TemporaryDirectory() as folder:
            try:
                sender.send(trial(Path(folder)))
            except Exception as error:
                sender.send(("wrong", f"it failed with {type(error).__name__}: {reason(error)}"))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=attempt, daemon=True)
    process.start()
    process.join(SECONDS)
    process.kill()
    return receiver.recv() if receiver.poll() else ("wrong", "it crashed or hung")


def write_page(results):
    published = {found: name for name, (verdict, found) in results.items() if verdict == "published"}
    counts = Counter(results[name][0] for name in CAUSAL_LMS)
    lines = [
        f"Of the {len(CAUSAL_LMS)} causal LMs in transformers {transformers.__version__}, "
        f"**{counts['native'] + counts['fallback']} match**: {counts['native']} natively and {counts['fallback']} "
        f"through the fallback.\n{counts['refused']} are refused at start-up, {counts['untried']} could not be tried, "
        f"and {counts['wrong']} gave a wrong answer.",
        "",
        "| Runs as | Weights tried, or why not | Model types |",
        "|---|---|---|",
    ]
    rows = defaultdict(list)
    for name in sorted([*CAUSAL_LMS, *WRAPPED]):
        verdict, why = results[name]
        tried = f"random, and `{published[name]}`" if name in published else "random only"
        why = "no tiny version of it ran in transformers itself" if verdict == "untried" else why
        label = f"`{name}`" + " (multimodal only; not counted)" * (name in WRAPPED)
        rows[verdict, why.partition(" (")[0].replace("|", "/") or tried].append(label)
    lines += [f"| {verdict} | {why} | {', '.join(labels)} |" for (verdict, why), labels in sorted(rows.items())]
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n")


def prepare():
    """For many forks that print nothing."""
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # a team of threads would not survive a fork
    with tempfile.TemporaryDirectory() as folder:
        save_tiny("gpt2", folder)  # so that all that transformers imports late is imported once
    gc.freeze()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in {*CAUSAL_LMS, *MULTIMODAL} and "/" not in name]:
        parser.error(f"transformers has no causal LM of type {unknown[0]}")
    prepare()
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.parent.mkdir(exist_ok=True)
    for name in names or [name for name in (*CAUSAL_LMS, *WRAPPED, *PUBLISHED) if name not in results]:
        results[name] = try_apart(partial(try_published if "/" in name else try_tiny, name))
        print(name, *results[name], flush=True)
        RESULTS.write_text(json.dumps(results, indent=0))
    if results.keys() >= {*CAUSAL_LMS, *WRAPPED, *PUBLISHED}:
        write_page(results)
    return int(any(verdict == "wrong" for verdict, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
