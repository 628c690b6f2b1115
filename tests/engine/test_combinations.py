"""Features compose: seeded draws of them all give, to the bit, what a plain engine gives each request alone."""

import random
from dataclasses import replace
from functools import partial

import pytest

from counting import Counting
from deepseek_v4 import save_v4, save_v41
from deepseek_v4_parts import save_whole_v4, save_whole_v41
from heads import VOCAB
from lora import projections, write_adapter
from spillgate.engine import Request, SamplingParams
from spillgate.engine.models.spec import load_spec
from tiny import FAMILIES, run, save_tiny_model, tokens_in

METHODS = ["none", "ngram", "draft_model", "eagle3", "eagle3-speculators", "mtp", "dflash", "dspark"]
# With four layers, they take the heads that were trained for another target.
LAYERS = {"gemma3": "sliding", "gpt_oss": "sliding", "granite_hybrid": "linear", "qwen3_5": "linear"}
CHECKPOINTED = [("gemma3", "eagle3"), ("gpt_oss", "draft_model"), ("granite_hybrid", "dflash"), ("qwen3_5", "ngram")]
# The first two draft with layers of their own, and the second has Engram.
COMPRESSED = {
    ("v4", "mtp"): partial(save_whole_v4, method="mtp"),
    ("v41", "dspark"): save_whole_v41,
    ("v4", "eagle3"): partial(save_v4, vocab_size=VOCAB),
    ("v41", "ngram"): partial(save_v41, vocab_size=VOCAB),
}
CHECKPOINTED += COMPRESSED


def draw_request(rng, name, vocab_size=VOCAB):
    stem = random.Random(rng.randrange(2)).choices(range(VOCAB), k=rng.randint(0, 30))
    optional = {
        "temperature": rng.choice([0, 0.3]),
        "top_k": 5,
        "top_p": 0.8,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.2,
        "logit_bias": {4: 1.5},
        "min_tokens": 6,
        "stop_token_ids": (rng.randrange(VOCAB),),
        "logprobs": 2,
        "prompt_logprobs": 1,
    }
    chosen = {key: value for key, value in optional.items() if rng.random() < 0.4}
    chosen |= {"return_sampling_mask": "top_k" in chosen, "watermarking": "min_tokens" not in chosen}
    if int(name) % 3 == 0:
        chosen["allowed_token_ids"] = tuple(token for token in range(VOCAB) if token % 4)
        chosen["bad_words_ids"] = tuple((token, (token + step) % VOCAB) for token in range(VOCAB) for step in (0, 1))
    sampling = SamplingParams(
        seed=rng.randrange(99), max_tokens=rng.randint(6, 30), ignore_eos=rng.random() < 0.7, **chosen
    )
    prompt = stem + rng.choices(range(VOCAB), k=rng.randint(1, 6))
    request = Request(id=name, prompt=prompt, sampling=sampling, n=rng.choice([1, 1, 2]), priority=rng.randrange(2))
    return request, Counting(0, vocab_size=vocab_size, choices=12) if rng.random() < 0.3 else None


def replies(engine, requests):
    for each in requests:
        engine.add(*each)
    return {
        key: (
            tokens_in(outputs),
            [score for output in outputs for score in output.logprobs or ()],
            [mask for output in outputs for mask in output.sampling_masks or ()],
            outputs[0].prefill.logprobs,
            outputs[-1].finish_reason,
        )
        for key, outputs in run(engine).items()
    }


@pytest.mark.parametrize("seed", range(3 * len(METHODS) + len(CHECKPOINTED)))
def test_a_draw_of_features_equals_the_plain_run(start, drafters, followers, tmp_path, seed):
    rng, method = random.Random(seed), METHODS[seed % len(METHODS)]
    family, shape = None, {"vocab_size": VOCAB, "head_dim": 16}
    if seed >= 3 * len(METHODS):
        family, method = CHECKPOINTED[seed % len(CHECKPOINTED)]
    if family in LAYERS:
        shape |= {"layer_types": [f"{LAYERS[family]}_attention", "full_attention"] * 2, "sliding_window": 7}
    settings = drafters.settings(method, length=rng.choice([None, 1, 3]))
    if save := COMPRESSED.get((family, method)):
        settings["model"] = tmp_path / "model"
        save(settings["model"])
        if method in ("mtp", "dspark"):
            settings["speculative_config"] = {"method": method, "num_speculative_tokens": 2}
    elif family or method in ("none", "ngram"):  # the others were made for one target
        settings["model"] = tmp_path / "model"
        family = family or rng.choice(list(FAMILIES))
        shape |= {"v_head_dim": 16} if family == "mimo_v2" else {}  # its values may not be longer than its keys
        save_tiny_model(settings["model"], family, **shape)
    numerics = {"dtype": rng.choice(["float32", "bfloat16", "float16"])}
    numerics["kv_cache_dtype"] = rng.choice(["fp8", "k8v4", "nvfp4"]) if seed >= len(METHODS) else "auto"
    numerics["watermark_config"] = {"key": seed, "context_width": 2} if seed >= len(METHODS) else None
    numerics["quantization"] = [None, "int8", "int4"][seed % 3]
    block_size = rng.choice([2, 4, 16])
    if save:  # its keys are its values, and a page has whole groups of four
        numerics["kv_cache_dtype"], block_size = rng.choice(["fp8", "nvfp4"]), max(4, block_size)
    settings |= {
        "block_size": block_size,
        "num_gpu_blocks_override": rng.choice([80, 112, 512]) // block_size,
        "max_num_batched_tokens": rng.choice([8, 24, 64]),
        "max_num_seqs": rng.choice([2, 8]),
        "enforce_eager": rng.random() < 0.3,
    }
    disk = {"kv_offloading_size": 1e-4, "kv_disk_dir": str(tmp_path), "kv_disk_size": 0.01}
    settings |= rng.choice([{}, {"enable_prefix_caching": False}, {"kv_offloading_size": 0.01}, disk, disk])
    spec = load_spec(settings["model"])
    if seed >= 2 * len(METHODS) and not (spec.window or spec.recurrence):
        numerics["sparse_attention_tokens"] = None if spec.latent else 4
        if spec.sparsity or not spec.latent:
            hot_rows = (1 + (settings["speculative_config"].get("num_speculative_tokens") or 15)) * (
                8 if spec.latent else 4
            )
            settings |= {"hisparse_config": {"device_buffer_size": hot_rows}, "kv_offloading_size": 0.01}
            settings["num_gpu_blocks_override"] = -(-hot_rows // block_size) * 5 // 4 + rng.choice([3, 8])
    elif spec.compression and method in ("dspark", "eagle3"):
        settings |= {"hisparse_config": {"device_buffer_size": 8}, "kv_offloading_size": 0.01, "max_model_len": 72}
        settings |= {"block_size": 4, "num_gpu_blocks_override": 12, "enable_prefix_caching": True}
        settings["speculative_config"]["num_speculative_tokens"] = 1
    elif spec.recurrence:  # one state has the room of many pages of tokens
        settings["num_gpu_blocks_override"] = rng.choice([6, 12, 40])
    if spec.experts and seed % 4:  # the fewest slots
        settings |= {"cpu_offload_gb": 1, "expert_disk_dir": str(tmp_path)}
    requests = [draw_request(rng, str(name), spec.vocab_size) for name in range(8)]
    adapters = []
    if seed % 5 in (0, 3) and "hisparse_config" not in settings and not save:  # its pages are too small for them
        modules = projections(settings["model"], layer="[01]")
        adapters = [write_adapter(tmp_path / f"rank {rank}", modules, rank, rank) for rank in (2, 9)]
        requests = [(replace(each, adapter=rng.choice([None, *adapters])), grammar) for each, grammar in requests]
        numerics |= {"enable_lora": True, "block_size": 16}
        settings["max_loras"] = rng.choice([None, 1])

    plain, right = start(settings["model"], max_num_batched_tokens=64, num_gpu_blocks_override=512, **numerics), {}
    for each in requests:
        plain.reset_prefix_cache()
        right |= replies(plain, [each])
    is_staged = seed % 10 == 1 and not ("hisparse_config" in settings or spec.compression or spec.layer_input_size)
    settings["pipeline_parallel_size"] = 1 + is_staged
    if adapters:  # room for the larger, beside the longest request or a few of them
        pages = max(len(plain._adapters.find(each).keys) for each in adapters)
        settings["num_gpu_blocks_override"] = pages + rng.choice([6, 10])
    engine = start(**settings | numerics)
    assert replies(engine, requests) == right
    assert replies(engine, requests[::-1]) == right
    assert engine.stats().kv_usage == 0
