"""Decode and prefill context parallelism and sequence-parallel norms, with ranks that are processes.

    make bench NAME=context_parallel ARGS='PROOF [ARGUMENTS]'

Each proof raises if a promise of docs/parallelism.md is broken, and else gives its figures.
"""

import argparse
import json
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import transformers

import ranks
from serving import has_exited, save_byte_level_tokenizer, wait_until
from spillgate.engine import Engine, EngineConfig, SamplingParams
from spillgate.engine.models import sequence_parallel
from spillgate.engine.runner import zigzag
from spillgate.engine.startup import backends
from spillgate.engine.startup.capacity import Planner, meta_device
from tensor_parallel import processes_of, ranks_of, server_of
from tiny import save_tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
PLAIN = {"device": "cpu", "dtype": "float32", "speculative_config": {"method": "none"}}
AXES = {"-tp": "tensor", "-dcp": "decode_context", "-pcp": "prefill_context", "-pp": "pipeline"}
LAYOUTS = {
    "llama": ["-tp 2 -dcp 2", "-pcp 2", "-pcp 3", "-tp 3", "-tp 2 -dcp 2 -pp 2", "-pcp 2 -pp 2"],
    "deepseek_v3": ["-tp 4 -dcp 4", "-tp 4 -dcp 2 -ep", "-pcp 2 -ep"],
    "glm_moe_dsa": ["-tp 2 -dcp 2", "-tp 2 -dcp 2 -pcp 2 -ep"],
    "qwen3_next": ["-tp 2 -dcp 2 -pcp 2"],
}


def tune():
    """Ranks read the environment as they import this module."""
    if os.environ.get("WHOLE_NORMS"):
        sequence_parallel.LEAST_SPARED["cpu"] = 2**60
    if os.environ.get("DIVIDE_ALL"):
        sequence_parallel.LEAST_SPARED["cpu"], zigzag.LEAST_ROWS["cpu"] = 0, 2
        backends._checked = lambda kernels, device, shapes: kernels  # which would take most of the time


tune()


def settings_of(flags):
    words = flags.replace("-ep", "").split()
    sizes = {f"{AXES[flag]}_parallel_size": int(size) for flag, size in zip(words[::2], words[1::2], strict=True)}
    return sizes | {"enable_expert_parallel": "-ep" in flags}


def start(model, flags="", **settings):
    return Engine(EngineConfig(model=str(model), **PLAIN | settings | settings_of(flags)))


def tokens(folder, *cases):
    """Every layout gives one rank's tokens, with spill and drafts, and for prompts of fewer tokens than ranks.

    Steps of any size are divided. A case is FAMILY:FLAGS.
    """

    def results(model, flags):
        block_size = 8 // settings_of(flags).get("decode_context_parallel_size", 1)
        with start(model, flags, **ranks.PRESSED | {"block_size": block_size}) as engine:
            return engine.generate([[5]], GREEDY) + engine.generate([[6, 7]], GREEDY), ranks.workload(engine)

    os.environ["DIVIDE_ALL"] = "1"
    tune()
    errors, right = {}, {}
    for case in cases or [f"{family}:{flags}" for family, layouts in LAYOUTS.items() for flags in layouts]:
        family, flags = case.split(":")
        if family not in right:
            is_latent = family in ("deepseek_v3", "glm_moe_dsa", "glm4_moe_lite")
            save_tiny_model(folder / family, family, **{} if is_latent else {"num_key_value_heads": 1})
            right[family] = results(folder / family, "")
        (short, ours), (right_short, theirs) = results(folder / family, flags), right[family]
        assert short == right_short, case
        ranks.assert_alike(ours, theirs)
        pairs = (
            pair for name in ours["scores"] for pair in zip(ours["scores"][name], theirs["scores"][name], strict=True)
        )
        errors[case] = max(abs(a - b) for a, b in pairs)
    return {"worst logprob error": errors}


def room(folder):
    """Tokens of KV on 4 ranks that each have the same memory in all: a real engine's, then plans for 80 GiB GPUs."""
    save_tiny_model(folder, "deepseek_v3", max_position_embeddings=4096)
    limits, held, total = {"max_num_seqs": 8, "max_num_batched_tokens": 256}, {}, 256 << 20
    for flags in "-tp 4", "-tp 4 -dcp 4":
        config = EngineConfig(model=str(folder), **PLAIN | limits | settings_of(flags))
        beside = Planner(config, meta_device("cpu", 2**34, 4), 0).plan(None, "auto").formats[0].memory
        kv_bytes = total - sum(beside.values()) + beside["kv_cache"]
        with start(folder, flags, **limits, kv_cache_memory_bytes=kv_bytes) as engine:
            assert sum(engine.info.memory.values()) <= total and engine.generate([[5] * 1000], GREEDY)
            held[flags] = engine.info.num_blocks * engine.info.block_size
    figures = {"a tiny DeepSeek-V3 in 256 MiB": list(held.values())}
    published = {
        "GLM-4.7-Flash": transformers.Glm4MoeLiteConfig(architectures=["Glm4MoeLiteForCausalLM"]),
        "8 layers of DeepSeek-V3.2": transformers.DeepseekV32Config(
            architectures=["DeepseekV32ForCausalLM"], num_hidden_layers=8
        ),
    }
    for name, description in published.items():
        description.save_pretrained(folder / name)
        configs = (EngineConfig(model=str(folder / name), **settings_of(flags)) for flags in held)
        plans = (Planner(each, meta_device("cuda", 80 << 30), 0).plan(None, "auto") for each in configs)
        figures[name] = [each.formats[0].tiers["device"].tokens for each in plans]
    return {name: {"-tp 4": a, "with -dcp 4": b, "times": round(b / a, 2)} for name, (a, b) in figures.items()}


def speed(folder, *layouts):
    """Seconds for a prompt in one step, the best of three. WHOLE_NORMS=1 leaves norms undivided."""

    def seconds(engine, prompt):
        began = time.perf_counter()
        engine.generate([prompt], SamplingParams(max_tokens=1))
        return round(time.perf_counter() - began, 3)

    figures, model = {}, "HuggingFaceTB/SmolLM2-135M-Instruct"
    settings = {"max_num_batched_tokens": 512, "num_gpu_blocks_override": 512, "enable_prefix_caching": False}
    for flags in layouts or ("", "-pcp 2", "-tp 2"):
        with start(model, flags, dtype="auto", **settings) as engine:
            times = {length: min(seconds(engine, [5] * length) for _ in range(3)) for length in (32, 512)}
        figures[flags or "one rank"] = times
    return figures


def loss(folder, how, victim):
    """The seconds until every client has its error and every process has gone, and the server's first error."""
    flags = ["-dcp", 2, "-pcp", 2, "--max-num-batched-tokens", 4096, "--no-enable-prefix-caching"]
    flags += ["--num-gpu-blocks-override", 2048]
    with server_of(2, 1, folder, *flags, cut="tp") as server, ThreadPoolExecutor(3) as clients:
        processes = processes_of(server)

        def ask(length):
            """Long prompts keep divided steps running, beside a stream."""
            while True:
                reply = server.post(
                    prompt=[5] * length, max_tokens=1 if length > 1 else 8000, ignore_eos=True, stream=True
                )
                if reply.status_code != 200 or '"error"' in reply.text:
                    return

        try:
            asking = [clients.submit(ask, length) for length in (1, 8000, 8000)]
            wait_until(lambda: server.metric("spillgate:eager_steps_total") > 2)
            ranks_of(server)[victim].send_signal(how)
            began = time.monotonic()
            for each in asking:
                each.result(110)
            wait_until(lambda: all(map(has_exited, processes)), 30)
        finally:
            for each in processes:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        assert server.process.wait()
        return [
            round(time.monotonic() - began, 1),
            next(line for line in server.log.splitlines() if "error" in line.lower()),
        ]


def losses(folder):
    """One of four ranks, which divide contexts, rows and norms, is stopped or killed in mid-step."""
    save_tiny_model(folder, "deepseek_v3", vocab_size=384, max_position_embeddings=8192)
    save_byte_level_tokenizer(folder)
    with ThreadPoolExecutor(2) as pool:
        cases = {
            f"{how.name} to rank {rank}": pool.submit(loss, folder, how, rank)
            for how, rank in ((signal.SIGSTOP, 3), (signal.SIGKILL, 2))
        }
    return {name: each.result() for name, each in cases.items()}


if __name__ == "__main__":
    proofs = {proof.__name__: proof for proof in (tokens, room, speed, losses)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("proof", choices=proofs)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ranks.forked_ranks():
        print(json.dumps(proofs[options.proof](Path(scratch), *options.arguments), indent=2))
