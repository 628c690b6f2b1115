"""A mixture with some of its experts on disk, against the resident model: `make bench NAME=expert_speed`.

With `--llama-server PATH --gguf FILE`, llama.cpp then answers the same prompts, with all the memory that it wants. With
`--limit-with 'systemd-run --user --scope -p MemoryMax={}'`, it does so again, less the bytes that we keep on disk.
"""

import argparse
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import httpx
import torch
from transformers import AutoTokenizer

from gguf_race import is_ready
from spillgate.engine import Engine, EngineConfig, Request, SamplingParams
from spillgate.engine.startup.capacity import MetaCpu, Planner

QUESTIONS = [
    "Write the manual of a command-line backup tool: installing it, its options, and what to do when it fails.",
    "Write a Python module with a thread-safe LRU cache, a trie and a priority queue, with docstrings and tests.",
    "Draft a software licence agreement, with clauses on grants, warranties, liability and termination.",
]


def measure(config, prompts, tokens):
    """One stream at a time. Returns the logprobs, and the seconds and experts' figures of decoding alone."""
    scores, seconds, figures = [], 0.0, {}
    sampling = SamplingParams(max_tokens=tokens + 1, temperature=0.8, seed=0, logprobs=0, ignore_eos=True)
    with Engine(config) as engine:
        engine.generate([prompts[0][:8]], replace(sampling, max_tokens=4))
        for prompt in prompts:
            engine.add(Request(id="", prompt=prompt, sampling=sampling))
            while not (outputs := engine.step()):
                pass
            before, began = asdict(engine.stats().experts), time.perf_counter()
            while engine.busy:
                outputs += engine.step()
            seconds += time.perf_counter() - began
            for name, value in asdict(engine.stats().experts).items():
                figures[name] = figures.get(name, 0) + value - before[name]
            scores += [score for output in outputs for score in output.logprobs]
        return scores, seconds, figures, engine.info.experts


def race(server, gguf, prompts, tokens, prefix=""):
    """llama.cpp's tokens a second, and its peak memory. Repacked weights could not be paged, so they are off."""
    with gguf.open("rb") as file:  # or a limit would not count its pages
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, quiet = f"http://127.0.0.1:{port}", dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    flags = f"-t {torch.get_num_threads()} -np 1 -c 1024 --no-repack --cache-ram 0 --host 127.0.0.1 --port {port}"
    with subprocess.Popen([*shlex.split(prefix), server, "-m", gguf, *flags.split()], **quiet) as process:
        try:
            while not is_ready(url):
                if process.poll() is not None:
                    sys.exit(f"{prefix} {server} ended before it was ready")
                time.sleep(0.2)
            body = {"n_predict": tokens, "temperature": 0.8, "seed": 0, "ignore_eos": True}
            asked = (body | {"prompt": prompt} for prompt in prompts)
            replies = [httpx.post(f"{url}/completion", json=each, timeout=600, trust_env=False) for each in asked]
            peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
        finally:
            process.terminate()
    seconds = sum(reply.json()["timings"]["predicted_ms"] for reply in replies) / 1000
    return tokens * len(prompts) / seconds, int(peak[1]) << 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--quantization", default="int4")
    parser.add_argument("--on-disk", type=float, nargs="+", default=[0.5], help="shares of the experts")
    parser.add_argument("--tokens", type=int, default=384, help="of each of three replies")
    parser.add_argument("--expert-disk-dir", help="default: a temporary one")
    parser.add_argument("--llama-server")
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--limit-with", help="a command that runs another within {} bytes")
    arguments = parser.parse_args()
    tokenizer, tokens = AutoTokenizer.from_pretrained(arguments.model), arguments.tokens
    chats = ([{"role": "user", "content": question}] for question in QUESTIONS)
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]
    settings = {"speculative_config": {"method": "none"}, "kv_cache_memory_bytes": 64 << 20, "max_num_seqs": 4}
    config = EngineConfig(model=arguments.model, device="cpu", quantization=arguments.quantization, **settings)
    plan = Planner(replace(config, cpu_offload_gb=1e6), MetaCpu(2**40), 0).plan(None, "auto").formats[0].experts
    expert_bytes, count = plan.total * plan.expert_bytes, tokens * len(prompts)

    expected, resident, *_ = measure(config, prompts, tokens)
    print(f"resident: {count / resident:.1f} tokens a second")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # /tmp may be memory
        for share in arguments.on_disk:
            where = {
                "cpu_offload_gb": share * expert_bytes / 2**30,
                "expert_disk_dir": arguments.expert_disk_dir or folder,
            }
            scores, seconds, figures, slots = measure(replace(config, **where), prompts, tokens)
            uses = figures["hits"] + figures["guessed"] + figures["misses"]
            print(f"{slots}: {count / seconds:.1f} tokens a second, {resident / seconds:.0%} of resident")
            print("  " + ", ".join(f"{figures[name] / uses:.1%} {name}" for name in ("hits", "guessed", "misses")))
            read, waiting = figures["read_bytes"], figures["wait_seconds"] / seconds
            print(
                f"  {read / count / 1e6:.1f} MB a token, {read / seconds / 1e9:.2f} GB/s; {waiting:.0%} spent waiting"
            )
            print(f"  {'the same bits' if scores == expected else 'OTHER BITS'} in {len(scores)} logprobs")
    if arguments.llama_server:
        llama = partial(race, arguments.llama_server, arguments.gguf, prompts, tokens // 8)
        rate, peak = llama()
        print(f"llama.cpp in {peak / 2**20:.0f} MiB: {rate:.1f} tokens a second")
        for limit in (peak - int(share * expert_bytes) for share in arguments.on_disk if arguments.limit_with):
            limited, _ = llama(arguments.limit_with.format(limit))
            print(f"llama.cpp in {limit / 2**20:.0f} MiB: {limited:.1f} tokens a second, {limited / rate:.0%} of that")


if __name__ == "__main__":
    main()
