"""How fast the disk tier loads a returning prompt, against the disk itself: make bench NAME=disk_speed ARGS='[MODEL]'

Each load is followed by reads of one file of the same size. Weights are random, as no figure depends on them.
"""

import argparse
import os
import random
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from spillgate.engine import Engine, EngineConfig, Request, SamplingParams
from spillgate.engine.devices.host_memory import map_memory
from tiny import drop_from_cache, run

PROMPTS = 5  # they take turns, and are more than the device and the host hold
PAGE = 16


def load(engine, prompt):
    """The disk tier's rate, and the seconds to a one-token reply."""
    before, began = engine.stats().tiers["disk"], time.perf_counter()
    engine.add(Request(id="", prompt=prompt, sampling=SamplingParams(max_tokens=1)))
    while not (outputs := engine.step()):
        pass
    wait = time.perf_counter() - began
    run(engine)
    after = engine.stats().tiers["disk"]
    assert outputs[0].prefill.cached_by_tier["disk"] == len(prompt) - 1
    return (after.read_bytes - before.read_bytes) / (after.read_seconds - before.read_seconds), wait


def read_rate(path, memory, flags):
    drop_from_cache([path])
    began, descriptor = time.perf_counter(), os.open(path, flags)
    size = os.readv(descriptor, [memory])
    os.close(descriptor)
    return size / (time.perf_counter() - began)


def measure(engine, folder, tokens, rounds):
    prompts = [random.Random(seed).choices(range(engine.info.vocab_size), k=tokens + 1) for seed in range(PROMPTS)]
    began = time.perf_counter()
    for prompt in prompts:
        run(engine, Request(id="", prompt=prompt, sampling=SamplingParams(max_tokens=1)))
    figures = defaultdict(list, {"Recomputed: first token, ms": [(time.perf_counter() - began) / PROMPTS * 1000]})
    for prompt in prompts * rounds:
        figures["In the OS's cache: first token, ms"].append(load(engine, prompt)[1] * 1000)
    large, memory = folder / "large", map_memory(engine.stats().tiers["disk"].written_bytes // PROMPTS).numpy()
    memory[:] = memoryview(os.urandom(len(memory)))
    large.write_bytes(memory)
    for prompt in prompts * rounds:
        drop_from_cache(folder.glob("spillgate-kv-*/*"))
        rate, wait = load(engine, prompt)
        plain, direct = (read_rate(large, memory, flags) for flags in (os.O_RDONLY, os.O_DIRECT))
        figures["Cold: first token, ms"].append(wait * 1000)
        figures["Cold: load rate, GB/s"].append(rate / 1e9)
        figures["One large file, GB/s"].append(plain / 1e9)
        figures["The same by direct I/O, GB/s"].append(direct / 1e9)
        figures["Share of the faster, %"].append(100 * rate / max(plain, direct))
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--pages", type=int, default=128, help="in a prompt")
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    settings = {"model": options.model, "load_format": "dummy", "num_gpu_blocks_override": options.pages + 1}
    with Engine(EngineConfig(**settings)) as engine:
        prompt_gib = engine.info.memory["kv_cache"] / 2**30
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        tiers = {"kv_offloading_size": 2 * prompt_gib, "kv_disk_dir": folder, "kv_disk_size": 2 * PROMPTS * prompt_gib}
        with Engine(EngineConfig(**settings, **tiers)) as engine:
            figures = measure(engine, Path(folder), options.pages * PAGE, options.rounds)
    for name, values in figures.items():
        print(f"{name:36} {median(values):8.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
