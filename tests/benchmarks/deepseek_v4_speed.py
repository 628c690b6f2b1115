"""V4.1's bytes a token, tail-only prefill and decoding at long contexts: make bench NAME=deepseek_v4_speed"""

import argparse
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from deepseek_v4 import FLASH, save_v41, write_v41_config
from spillgate.engine import Engine, EngineConfig, Request, SamplingParams
from spillgate.engine.startup.capacity import Planner, meta_device
from tiny import VOCAB, random_prompt, run, tokens_in

# All 40 layers, with the real window, ratios, sources, picks and candidates.
NARROW = FLASH | {"vocab_size": VOCAB, "hidden_size": 128, "num_attention_heads": 4, "head_dim": 64}
NARROW |= {"qk_rope_head_dim": 16, "q_lora_rank": 64, "o_groups": 2, "o_lora_rank": 64, "n_routed_experts": 8}
NARROW |= {"num_experts_per_tok": 2, "moe_intermediate_size": 64, "index_n_heads": 2, "index_head_dim": 32}


def bytes_a_token(folder):
    write_v41_config(folder, **FLASH)
    config = EngineConfig(model=str(folder), device="cpu")
    return Planner(config, meta_device("cpu", 2**41), 2**41).plan(None, "auto").formats[0].bytes_per_token


def open_engine(folder, context, **settings):
    settings |= {"device": "cpu", "max_model_len": context + 256, "max_num_seqs": 2, "kv_cache_memory_bytes": 2**30}
    return Engine(EngineConfig(model=str(folder), speculative_config={"method": "none"}, **settings))


def prefill(engine, prompt, clock):
    """The time to the first token, and the best logprobs of that and of some after it."""
    engine.add(
        Request(
            id="", prompt=prompt, sampling=SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=20)
        )
    )
    began, outputs = clock(), []
    while not outputs:
        outputs += engine.step()
    seconds = clock() - began
    return seconds, [score for output in outputs + run(engine).get(("", 0), []) for score in output.logprobs]


def token_seconds(engine, prompt, clock, count=40):
    """The median, after a hit of nearly all the prompt."""
    engine.add(Request(id="", prompt=prompt, sampling=SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)))
    times = []
    while engine.busy:
        times += [clock() for _ in tokens_in(engine.step())]
    return statistics.median(later - earlier for earlier, later in pairwise(times))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=16384, help="tokens to prefill; 0 skips that")
    parser.add_argument("--contexts", type=int, nargs="*", default=[4096, 65536], help="to decode at")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory() as temporary:
        print(f"V4.1-Flash's growing KV: {bytes_a_token(Path(temporary, 'flash')):.0f} bytes a token", flush=True)
        save_v41(folder := Path(temporary, "narrow"), **NARROW)
        if arguments.prompt:
            found = []
            for skips in False, True:
                with open_engine(folder, arguments.prompt, kv_sharing_fast_prefill=skips) as engine:
                    runs = [prefill(engine, random_prompt(seed, arguments.prompt), clock) for seed in range(2)]
                found.append((min(seconds for seconds, _ in runs), [scores for _, scores in runs]))
            (whole, expected), (tail, scores) = found
            print(f"A prompt of {arguments.prompt}: {whole:.1f} s with every row, and {tail:.1f} s with the tail")
            verdict = "are equal to the bit" if scores == expected else "DIFFER"
            print(f"That is {whole / tail:.2f}x, and the logprobs {verdict}", flush=True)
        if contexts := arguments.contexts:
            with open_engine(folder, max(contexts)) as engine:
                text = random_prompt(1, max(contexts))  # the contexts take turns, so that a slow spell meets all
                rounds = [[token_seconds(engine, text[:context], clock) for context in contexts] for _ in range(5)]
            medians = [statistics.median(each) for each in zip(*rounds, strict=True)]
            for context, seconds in zip(contexts, medians, strict=True):
                print(f"A token at {context}: {seconds * 1e3:.2f} ms, {seconds / medians[0]:.2f}x")


if __name__ == "__main__":
    main()
