"""Published sizes with random weights, here and in transformers: make bench NAME=family_speed ARGS='MODEL...'"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers.initialization import no_init_weights

import published
from layouts import write
from spillgate.engine import Engine, EngineConfig, SamplingParams
from tiny import random_prompt

STREAMS = 16


def seconds(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def rates(generate, prompt, reply, one_stream_only=False):
    """`generate(prompts, count)` writes so many tokens for each. A reply's first token counts as prefill."""
    generate([random_prompt(0, 8)], 2)
    found = {} if one_stream_only else {"prefill": prompt / seconds(generate, [random_prompt(1, prompt)], 1)}
    for streams in [1] if one_stream_only else [1, STREAMS]:
        prompts = [random_prompt(seed, 4) for seed in range(streams)]
        decoding = seconds(generate, prompts, 1 + reply) - seconds(generate, prompts, 1)
        found[f"decode x{streams}"] = streams * reply / decoding
    return ", ".join(f"{name} {rate:.1f}" for name, rate in found.items())


def ours(model, prompt, reply, **settings):
    settings |= {"device": "cpu", "load_format": "dummy", "max_model_len": 2 * prompt}
    settings |= {"max_num_seqs": STREAMS, "kv_cache_memory_bytes": 2**31, "speculative_config": {"method": "none"}}
    with Engine(EngineConfig(model=model, **settings)) as engine:
        greedy = partial(SamplingParams, temperature=0, ignore_eos=True)
        return rates(lambda prompts, count: engine.generate(prompts, greedy(max_tokens=count)), prompt, reply)


def theirs(name, prompt, reply, dtype):
    config = transformers.AutoConfig.from_pretrained(name).get_text_config()
    with no_init_weights():  # which takes longer than the runs
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.tie_weights()
    for parameter in model.parameters():
        parameter.data.uniform_(-0.03, 0.03)

    def generate(prompts, count):
        model.generate(torch.tensor(prompts), do_sample=False, max_new_tokens=count, min_new_tokens=count)

    # Without 16-bit arithmetic, torch gains from 16 bits only where memory sets the pace, and is very slow elsewhere.
    return rates(generate, prompt, reply, one_stream_only=dtype != torch.float32)


RUNS = {
    "bfloat16": ours,
    "int8": partial(ours, quantization="int8"),
    "fallback": partial(ours, model_impl="transformers"),
    "transformers-float32": partial(theirs, dtype=torch.float32),
    "transformers-float16": partial(theirs, dtype=torch.float16),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="Hugging Face ids, or functions of published.py such as gemma_3_1b")
    parser.add_argument("--runs", nargs="+", default=[run for run in RUNS if run != "fallback"], choices=RUNS)
    parser.add_argument("--prompt", type=int, default=1024, help="tokens to prefill")
    parser.add_argument("--reply", type=int, default=16, help="tokens to decode")
    arguments = parser.parse_args()
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as temporary:
            model = name if "/" in name else str(write(Path(temporary), getattr(published, name)()))
            for run in arguments.runs:
                found = RUNS[run](model, arguments.prompt, arguments.reply)
                print(f"{name}, {run}, in tokens a second: {found}", flush=True)
