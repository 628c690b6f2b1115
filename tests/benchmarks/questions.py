"""Many questions about a few long prefixes, each with a follow-up: make bench NAME=questions ARGS='[MODEL]'

It compares three places to keep a model's windows. Weights are random, as no figure depends on them.
"""

import argparse
import random
import statistics
import tempfile
import time
from contextlib import nullcontext
from unittest.mock import patch

import transformers

from spillgate.engine import Engine, EngineConfig, Request, SamplingParams
from spillgate.engine.kv.groups.bounded import Snapshots
from tiny import run, tokens_in

GEMMA_3_270M = {"num_hidden_layers": 18, "hidden_size": 640, "intermediate_size": 2048, "sliding_window": 512}
GEMMA_3_270M |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "vocab_size": 262144}
QUESTION, REPLY = 48, 16


def only_at_request_ends():
    return patch.multiple(Snapshots, branch=lambda *_: 0, share=lambda *_: None)


def converse(ask, prefixes, prefix_tokens, questions, vocabulary):
    """`ask` turns a prompt into a reply. The prefixes take turns."""
    rng = random.Random(0)

    def words(count):
        return rng.choices(range(1, vocabulary), k=count)

    for prefix in [words(prefix_tokens) for _ in range(prefixes)] * questions:
        question = prefix + words(QUESTION)
        ask(question + ask(question) + words(QUESTION))


def measure(engine, options):
    """The hit rate, the time to the first token of each request, and the bytes that stay cached."""
    waits = []

    def ask(prompt):
        began = time.perf_counter()
        engine.add(Request(id="", prompt=prompt, sampling=SamplingParams(max_tokens=REPLY, ignore_eos=True)))
        while not (first := engine.step()):
            pass
        waits.append(time.perf_counter() - began)
        return tokens_in(first + run(engine)["", 0])

    converse(ask, options.prefixes, options.prefix_tokens, options.questions, engine.info.vocab_size)
    stats = engine.stats()
    return stats.prefix_hit_tokens / stats.prefix_query_tokens, waits, stats.tiers["device"].used_bytes


def compare(model, options):
    print("windows are kept      hit rate  cached MiB  first token, ms: mean  last question  its follow-up")
    for name in "at request ends", "at branch points too", "nowhere (replay)":
        settings = {"swa_bounded_replay": "replay" in name, "speculative_config": {"method": "none"}}
        with (
            only_at_request_ends() if "ends" in name else nullcontext(),
            Engine(EngineConfig(model=model, load_format="dummy", kv_cache_memory_bytes=2**31, **settings)) as engine,
        ):
            rate, waits, cached = measure(engine, options)
        last = waits[-2 * options.prefixes :]
        times = statistics.fmean(waits), statistics.median(last[::2]), statistics.median(last[1::2])
        mean, question, follow_up = (1000 * seconds for seconds in times)
        print(f"{name:20} {rate:9.1%} {cached / 2**20:11.1f} {mean:22.0f} {question:14.0f} {follow_up:14.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="only its config is read (default: Gemma 3 270M's sizes)")
    parser.add_argument("--prefixes", type=int, default=3)
    parser.add_argument("--prefix-tokens", type=int, default=2048)
    parser.add_argument("--questions", type=int, default=6, help="about each prefix")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        transformers.Gemma3TextConfig(architectures=["Gemma3ForCausalLM"], **GEMMA_3_270M).save_pretrained(folder)
        compare(options.model or folder, options)


if __name__ == "__main__":
    main()
