"""Three models and 200 adapters in 60% of their summed size: `make bench NAME=several_models`.

With `--seconds 600` it is a mixed load instead, which adds a mixture with experts on disk, and loads and unloads.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download
from prometheus_client.parser import text_string_to_metric_families

from lora import projections, write_adapter
from serving import parse_events, serve, wait_until

MODELS = {
    "small": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "medium": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
ADAPTERS = [f"{base}-{number}" for number in range(100) for base in ("small", "medium")]
GAUGES = "vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"
MIB = 2**20


@contextmanager
def server_of(folder, *more):
    """And the summed size of its models and adapters."""
    import torch

    items, size = [], 0
    for name, model in MODELS.items():
        files = Path(snapshot_download(model, allow_patterns=["model*.safetensors", "*.json"]))
        own = [folder / each for each in ADAPTERS if each.startswith(name)]
        modules = own and projections(files)
        for seed, each in enumerate(own):
            if not each.exists():
                write_adapter(each, modules, rank=16, seed=seed, std=0.01, dtype=torch.bfloat16)
        size += sum(file.stat().st_size for each in (files, *own) for file in each.glob("*.safetensors"))
        items.append({"model": model, "served-model-name": name, "lora-modules": [f"{e.name}={e}" for e in own]})
    flags = ["--memory-budget", int(0.6 * size), "--max-num-seqs", 8, "--max-model-len", 2048]
    flags += ["--allow-runtime-lora-updating", "--expert-disk-dir", folder / "experts"]
    with serve("--models", *map(json.dumps, [*items, *more]), *flags, env={"XDG_CACHE_HOME": str(folder)}) as server:
        server.http.timeout = 600
        yield server, size


def total(server, name, **labels):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def forget_parked_weights(server):
    """Take them out of the OS's cache, so that they come from the disk."""
    for link in Path(f"/proc/{server.engine_process().pid}/fd").iterdir():
        if "/spillgate/" in (target := str(link.readlink())) and target.endswith("(deleted)"):
            with link.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def table(folder):
    rng, figures = random.Random(0), {}
    with server_of(folder) as (server, size):
        figures |= {"summed_mib": size // MIB, "budget_mib": int(0.6 * size) // MIB}
        prompts = {name: rng.choices(range(100, 40_000), k=257) for name in MODELS}
        firsts = {name: server.choice(model=name, prompt=each, max_tokens=1)["text"] for name, each in prompts.items()}

        def come_back(name, how):
            loaded, began = total(server, "spillgate:model_loaded_bytes_total"), time.perf_counter()
            reply = server.ask(model=name, prompt=prompts[name], max_tokens=1)
            seconds = time.perf_counter() - began
            assert reply["choices"][0]["text"] == firsts[name]
            figures.setdefault(f"{name}, {how}", []).append(
                f"{seconds:.2f} s, {(total(server, 'spillgate:model_loaded_bytes_total') - loaded) / MIB:.0f} MiB, "
                f"{reply['usage']['prompt_tokens_details']['cached_tokens']} of 257 cached"
            )

        for name in [*MODELS] * 3:
            come_back(name, "in turn")
        for how in "wholly evicted", "wholly evicted, not in the OS's cache":
            for name in [*MODELS] * 2:
                server.http.post("/sleep").raise_for_status()
                if "OS" in how:
                    forget_parked_weights(server)
                come_back(name, how)

        asked, peak = [*ADAPTERS, *["granite"] * 20], 0
        rng.shuffle(asked)
        with ThreadPoolExecutor(8) as clients:
            replies = [clients.submit(server.post, model=name, prompt="Hello", max_tokens=2) for name in asked]
            while not all(each.done() for each in replies):
                peak = max(peak, server.engine_process().memory_info().rss)
                time.sleep(0.05)
        figures["answered"] = f"{sum(each.result().status_code == 200 for each in replies)} of {len(asked)}"
        figures["engine_peak_mib"] = peak // MIB
        server.http.post("/sleep").raise_for_status()
        figures["engine_asleep_mib"] = server.engine_process().memory_info().rss // MIB
    return figures


def put_load(server, folder, deadline, seed):
    rng, outcomes = random.Random(seed), Counter()

    def body(model=None):
        model = model or rng.choice([rng.choice([*MODELS, "offloaded"]), rng.choice(ADAPTERS)])
        prompt = [rng.randrange(100, 110)] * rng.randrange(1, 40) + rng.choices(range(100, 9000), k=rng.randrange(9))
        return {"model": model, "prompt": prompt, "max_tokens": rng.randint(1, 12), "ignore_eos": True}

    def whole(model=None):
        assert server.ask(**(asked := body(model)))["usage"]["completion_tokens"] == asked["max_tokens"]

    def stream():
        assert parse_events(server.post(stream=True, **body()).text)[-1]["choices"][0]["finish_reason"] == "length"

    def hang_up():
        with server.open_stream(**body() | {"max_tokens": 200}) as reply:
            next(reply.iter_lines())

    def load_and_unload():
        name, adapter = f"new-{rng.random()}", rng.choice(ADAPTERS)
        where = {"lora_name": name, "base_model_name": adapter.split("-")[0]}
        server.http.post("/v1/load_lora_adapter", json=where | {"lora_path": str(folder / adapter)}).raise_for_status()
        whole(name)
        server.http.post("/v1/unload_lora_adapter", json=where).raise_for_status()
        assert server.post(**body(name)).status_code == 404

    while time.monotonic() < deadline:
        action = rng.choice([whole, whole, stream, stream, hang_up, load_and_unload])
        try:
            action()
            outcomes[action.__name__] += 1
        except Exception as error:
            outcomes[f"FAILED {action.__name__}: {error!r}"] += 1
    return outcomes


def soak(folder, seconds, clients=12):
    mixture = {"model": MODELS["granite"], "served-model-name": "offloaded", "quantization": "int4"}
    with server_of(folder, mixture | {"cpu-offload-gb": 0.33}) as (server, size), ThreadPoolExecutor(clients) as pool:
        deadline, processes = time.monotonic() + seconds, (psutil.Process(server.process.pid), server.engine_process())
        loads, sizes = [pool.submit(put_load, server, folder, deadline, seed) for seed in range(clients)], []
        while not all(each.done() for each in loads):
            frontend, engine = (each.memory_info().rss / MIB for each in processes)
            held = total(server, "spillgate:model_resident_bytes") / MIB
            spilled = total(server, "spillgate:kv_tier_used_bytes", tier="host") / MIB
            sizes.append((frontend, engine, engine - held - spilled, spilled))
            time.sleep(1)
        with suppress(AssertionError):
            wait_until(lambda: not any(total(server, name) for name in GAUGES), 30)
        fifths = [sizes[len(sizes) * at // 5 : len(sizes) * (at + 1) // 5] for at in range(5)]
        counters = "model_loads", "adapter_loads", "expert_reads"
        return {
            "outcomes": dict(sum((each.result() for each in loads), Counter())),
            "budget_mib": int(0.6 * size) // MIB,
            **{name: total(server, f"spillgate:{name}_total") for name in counters},
            **{f"{name} at the end": total(server, name) for name in GAUGES},
            "tracebacks": server.log.count("Traceback"),
            "frontend_mib_by_fifth": [round(max(size[0] for size in each)) for each in fifths],
            "engine_peak_mib_by_fifth": [round(max(size[1] for size in each)) for each in fifths],
            "host_tiers_mib_by_fifth": [round(statistics.median(size[3] for size in each)) for each in fifths],
            "all_else_mib_by_fifth": [round(statistics.median(size[2] for size in each)) for each in fifths],
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int)
    parser.add_argument("--folder", type=Path, help="keeps the adapters and experts between runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.folder or Path(temporary)
        figures = soak(folder, arguments.seconds) if arguments.seconds else table(folder)
    print(json.dumps(figures, indent=2))
    return any("FAILED" in outcome for outcome in figures.get("outcomes", ()))


if __name__ == "__main__":
    sys.exit(main())
