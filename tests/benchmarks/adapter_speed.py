"""Throughput with LoRA adapters beside the base model's: one for each stream, and a thousand on disk."""

import argparse
import os
import random
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from lora import projections, write_adapter
from spillgate.engine import Engine, EngineConfig, Request, SamplingParams
from spillgate.engine.api import Adapter
from spillgate.engine.checkpoints import hub
from tiny import drop_from_cache

STREAMS, RANK, ON_DISK, ROOM = 16, 16, 1000, 32


def throughput(engine, adapters, prompt, reply):
    """Tokens a second, with a request for each of `adapters`, so many at a time. No two share a page."""
    sampling = SamplingParams(temperature=0, max_tokens=reply, ignore_eos=True)
    queue, began = list(enumerate(adapters))[::-1], time.perf_counter()

    def send():
        number, adapter = queue.pop()
        engine.add(
            Request(id=str(number), prompt=random.sample(range(9999), prompt), sampling=sampling, adapter=adapter)
        )

    for _ in adapters[:STREAMS]:
        send()
    while engine.busy:
        for output in engine.step():
            assert not output.error, output.error
            if output.finish_reason and queue:
                send()
    return len(adapters) * reply / (time.perf_counter() - began)


def first_token_ms(engine, adapter):
    return 1000 / throughput(engine, [adapter], 16, 1)


def write_all(root, modules, used, dtype):
    """Those that no request will draw are links to one file, to spare the disk."""
    made = {at: write_adapter(root / str(at), modules, RANK, at, 0.005, dtype) for at in sorted(used)}
    for at in set(range(ON_DISK)) - used:
        shutil.copytree(made[min(used)].path, root / str(at), copy_function=os.link)
    os.sync()
    return [Adapter(str(at), str(root / str(at))) for at in range(ON_DISK)]


def files_of(adapters):
    return [Path(each.path, hub.ADAPTER_FILES[1]) for each in adapters]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prompt", type=int, default=32)
    parser.add_argument("--reply", type=int, default=48)
    parser.add_argument("--requests", type=int, default=48, help="of the Zipf traffic")
    parser.add_argument("--stored-as", default="bfloat16", choices=["bfloat16", "float32"])
    args = parser.parse_args()
    random.seed(0)
    draw = partial(random.choices, range(ON_DISK), [1 / (at + 1) for at in range(ON_DISK)])
    recent, drawn = list(dict.fromkeys(draw(k=ON_DISK)))[:ROOM], draw(k=args.requests)  # the latest of the past first
    cold = [at for at in range(ON_DISK) if at not in recent + drawn][-10:]
    settings = {"model": args.model, "max_model_len": 512, "kv_cache_memory_bytes": 1 << 30}
    settings["speculative_config"] = {"method": "none"}
    modules = projections(hub.fetch_weights(EngineConfig(**settings).source)[0].parent)

    with tempfile.TemporaryDirectory(dir=Path.home()) as root:  # /tmp may be memory
        adapters = write_all(Path(root), modules, {*recent, *drawn, *cold}, getattr(torch, args.stored_as))
        named = tuple(f"{each.name}={each.path}" for each in adapters)
        with (
            Engine(EngineConfig(**settings)) as plain,
            Engine(EngineConfig(**settings, lora_modules=named, max_loras=ROOM)) as tuned,
        ):
            sizes = args.prompt, args.reply
            throughput(plain, [None] * STREAMS, args.prompt, 2)
            throughput(tuned, [adapters[at] for at in recent[::-1]], 2, 1)
            base, own = [], []
            for _ in range(3):  # by turns, as a machine's speed drifts
                base.append(throughput(plain, [None] * STREAMS, *sizes))
                own.append(throughput(tuned, [adapters[at] for at in recent[:STREAMS]], *sizes))
            shares = ", ".join(f"{ours / theirs:.0%}" for ours, theirs in zip(own, base, strict=True))
            print(f"Base: {statistics.mean(base):.1f} tokens/s")
            print(f"{STREAMS} streams on {STREAMS} adapters: {statistics.mean(own):.1f} tokens/s ({shares})")

            drop_from_cache(files_of(adapters))
            before, zipf = tuned.stats().adapters, throughput(tuned, [adapters[at] for at in drawn], *sizes)
            after, same = tuned.stats().adapters, (base[-1] + throughput(plain, [None] * STREAMS, *sizes)) / 2
            print(
                f"Zipf over {ON_DISK}, room for {ROOM}: {zipf:.1f} tokens/s, {zipf / same:.0%} of {same:.1f}; "
                f"{after.hits - before.hits} hits and {after.loads['file'] - before.loads['file']} loads"
            )

            for where, some in ("the disk", cold[:5]), ("the OS's cache", cold[5:]):
                for file in files_of(adapters[at] for at in some) if where != "the disk" else ():
                    file.read_bytes()
                added = [first_token_ms(tuned, adapters[at]) - first_token_ms(tuned, adapters[at]) for at in some]
                print(f"A cold adapter from {where} adds {statistics.median(added):.0f} ms")


if __name__ == "__main__":
    main()
