"""Published sizes with random weights, here and in transformers: python tests/support/family_speed.py CONFIG..."""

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

PROMPT, REPLY, STREAMS = 1024, 16, 16


def seconds(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def rates(generate, one_stream_only=False):
    """`generate(prompts, count)` writes so many tokens for each. A reply's first token counts as prefill."""
    generate([random_prompt(0, 8)], 2)
    found = {} if one_stream_only else {"prefill": PROMPT / seconds(generate, [random_prompt(1, PROMPT)], 1)}
    for streams in [1] if one_stream_only else [1, STREAMS]:
        prompts = [random_prompt(seed, 4) for seed in range(streams)]
        decoding = seconds(generate, prompts, 1 + REPLY) - seconds(generate, prompts, 1)
        found[f"decode x{streams}"] = streams * REPLY / decoding
    return ", ".join(f"{name} {rate:.1f}" for name, rate in found.items())


def ours(folder, quantization):
    settings = {"device": "cpu", "load_format": "dummy", "quantization": quantization, "max_model_len": 2 * PROMPT}
    settings |= {"max_num_seqs": STREAMS, "kv_cache_memory_bytes": 2**31, "speculative_config": {"method": "none"}}
    with Engine(EngineConfig(model=str(folder), **settings)) as engine:
        greedy = partial(SamplingParams, temperature=0, ignore_eos=True)
        return rates(lambda prompts, count: engine.generate(prompts, greedy(max_tokens=count)))


def theirs(folder, dtype):
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    with no_init_weights():  # which takes longer than the runs
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.tie_weights()
    for parameter in model.parameters():
        parameter.data.uniform_(-0.03, 0.03)

    def generate(prompts, count):
        model.generate(torch.tensor(prompts), do_sample=False, max_new_tokens=count, min_new_tokens=count)

    # Without 16-bit arithmetic, torch gains from 16 bits only where memory sets the pace, and is very slow elsewhere.
    return rates(generate, one_stream_only=dtype != torch.float32)


RUNS = {
    "bfloat16": partial(ours, quantization=None),
    "int8": partial(ours, quantization="int8"),
    "transformers-float32": partial(theirs, dtype=torch.float32),
    "transformers-float16": partial(theirs, dtype=torch.float16),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", help="functions of published.py, such as gemma_3_1b")
    parser.add_argument("--runs", nargs="+", default=list(RUNS), choices=RUNS)
    arguments = parser.parse_args()
    for name in arguments.configs:
        with tempfile.TemporaryDirectory() as temporary:
            folder = write(Path(temporary), getattr(published, name)())
            for run in arguments.runs:
                print(f"{name}, {run}, in tokens a second: {RUNS[run](folder)}", flush=True)
