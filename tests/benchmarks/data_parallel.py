"""Real servers of several engines, and of whole experts on each rank, put through what docs/parallelism.md promises.

    make bench NAME=data_parallel ARGS='PROOF [...]'

Each proof raises if a promise is broken, and else gives its figures. `speed` takes flags of `spillgate bench`.
`tokens`, `kill` and `freeze` take layouts, each in quotes, if not all are wanted.
"""

import argparse
import json
import signal
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
from safetensors.torch import load_file

from ranks import torchrun
from serving import (
    SPILLGATE,
    Server,
    has_exited,
    run_spillgate,
    save_byte_level_tokenizer,
    serve,
    wait_until,
)
from tensor_parallel import PRESSED, processes_of, replies
from tiny import save_tiny_model

MIB = 2**20
NO_DRAFTS = "--speculative-config", '{"method": "none"}'
LAYOUTS = "-dp 2", "-tp 4 -ep", "-dp 4 -ep", "-dp 2 -tp 2 -ep", "-dp 2 -ep torchrun"
VICTIMS = {"-dp 2": 1, "-dp 2 -tp 2": 1, "-dp 2 torchrun": 1}
VICTIMS |= {"-dp 2 -ep": 0, "-dp 2 -tp 2 -ep": 3, "-dp 2 -ep torchrun": 1}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
LOAD = "--concurrency 32 --conversations 48 --prompt-tokens 96 --follow-up-tokens 16 --output-tokens 16 --seed 0"
# DeepSeek-V2-Lite's attention and count of experts, in narrower and fewer layers.
LITE = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 16, "kv_lora_rank": 512}
LITE |= {"qk_rope_head_dim": 64, "n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 256}
RANK_BYTES = 1024 * MIB


@contextmanager
def mixture(**shape):
    """A random DeepSeek-V3. A token picks within one half of the experts, so the other's ranks get no row of it."""
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder, "deepseek_v3", vocab_size=384, max_position_embeddings=8192, **shape)
        save_byte_level_tokenizer(Path(folder))
        yield folder


@contextmanager
def server_of(model, layout, *flags):
    """A layout that ends in "torchrun" has a rank on each of two machines. Both are this one."""
    layout, is_apart, _ = layout.partition(" torchrun")
    if not is_apart:
        with serve(model, *layout.split(), *flags) as server:
            server.roots = [psutil.Process(server.process.pid)]
            yield server
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        ports = "--port", 0, "--data-parallel-rpc-port", probe.getsockname()[1] - 1
    command = ["--no-python", SPILLGATE, "serve", model, *ports, *layout.split(), *flags]
    with tempfile.NamedTemporaryFile("w") as log, torchrun(2, 1, command, log) as agents:
        server = Server(agents[0], Path(log.name))
        server.roots = [psutil.Process(agent.pid) for agent in agents]
        server.wait_until_ready()
        with server.http:
            yield server


def ranks_of(server):
    """In order: all that run a model."""

    def running(module, processes):
        return sorted((each for each in processes if module in each.cmdline()), key=lambda each: each.pid)

    everybody = [each for root in server.roots for each in running("spillgate.server.ipc.worker", root.children(True))]
    return [rank for first in everybody for rank in (first, *running("spillgate.engine.worker", first.children()))]


def by_engine(server, name, **labels):
    count = server.http.get("/metrics").text.count("\nspillgate:engine_up{")
    return [server.metric(name, engine=str(number), **labels) for number in range(count)]


def tokens(*layouts):
    """Each layout gives the tokens of one rank: with spill and drafts, and for one token while other engines idle."""
    figures, right = {}, None
    with mixture() as model:
        for layout in "-tp 1", *(layouts or LAYOUTS):
            with server_of(model, layout, *PRESSED) as server:
                ours, scores = replies(server)
                ours.append(server.choice(prompt=[5], ignore_eos=True, return_token_ids=True)["token_ids"])
                right = right or (ours, scores)
                assert ours == right[0], layout
                generated = by_engine(server, "vllm:generation_tokens_total")
                assert all(generated) and not any(by_engine(server, "spillgate:eager_steps_total"))
                worst = max(abs(a - b) for a, b in zip(scores, right[1], strict=True))
                figures[layout] = {"tokens_by_engine": generated, "worst_logprob_error": worst}
    return figures


def memory():
    """The tokens of KV that four ranks hold if each has RANK_BYTES for everything, and their part of the experts."""
    figures = {}
    with mixture(**LITE) as model:
        tensors = load_file(Path(model, "model.safetensors"))
        experts = sum(2 * tensor.numel() for name, tensor in tensors.items() if ".experts." in name)

        def start(layout, kv_bytes):
            return server_of(model, layout, "--dtype", "bfloat16", "--kv-cache-memory-bytes", int(kv_bytes), *NO_DRAFTS)

        def held(server, *parts):
            return sum(max(by_engine(server, "spillgate:memory_bytes", part=part)) for part in parts)

        with start("-tp 1", 64 * MIB) as server:
            whole = held(server, "weights")
        for layout in "-tp 4", "-dp 4 -ep":
            with start(layout, 64 * MIB) as server:
                taken = held(server, "weights", "buffers", "arena")
            with start(layout, RANK_BYTES - taken) as server:
                server.ask(prompt="Hello")
                assert held(server, "weights", "buffers", "arena", "kv_cache") <= RANK_BYTES
                pools = [each for each in server.http.get("/metrics").text.split(",") if "num_gpu_blocks=" in each]
                figures[layout] = {
                    "kv_tokens": 16 * sum(int(each.split('"')[1]) for each in pools),
                    "weights_mib": round((weights := held(server, "weights")) / MIB, 1),
                    "all_but_kv_mib": round(taken / MIB, 1),
                }
    ratio = figures["-dp 4 -ep"]["kv_tokens"] / figures["-tp 4"]["kv_tokens"]
    return figures | {"kv_ratio": round(ratio, 2), "share_of_experts": round(1 - (whole - weights) / experts, 4)}


def cpu_seconds(processes):
    """The whole machine's, then each one's."""
    return [times.user + times.system for times in (psutil.cpu_times(), *(each.cpu_times() for each in processes))]


def speed(*load):
    """One engine of one thread and two, under the same conversations."""
    figures, model = {}, "HuggingFaceTB/SmolLM2-135M-Instruct"
    for count in 1, 2:
        with serve(model, "-dp", count, *NO_DRAFTS, "--kv-cache-memory-bytes", 512 * MIB, env=ONE_THREAD) as server:
            server.ask(prompt=["Warm"] * count)
            frontend = psutil.Process(server.process.pid)
            before = cpu_seconds(processes := [frontend, *frontend.children()])
            result = run_spillgate("bench", "multi-turn", "--url", server.url, "--json", *LOAD.split(), *load)
            assert not result.returncode, result.stderr
            spent = [round(now - then, 1) for then, now in zip(before, cpu_seconds(processes), strict=True)]
            hits, queries = (sum(by_engine(server, f"vllm:prefix_cache_{each}_total")) for each in ("hits", "queries"))
            figures[count] = {
                "seconds": round(sum(part["seconds"] for part in json.loads(result.stdout)), 1),
                "hit_rate": round(hits / queries, 4),
                "step_tokens_by_engine": by_engine(server, "spillgate:step_tokens_total"),
                "steps_by_engine": by_engine(server, "spillgate:replayed_steps_total"),
                "cpu_seconds": {"machine": spent[0], "frontend": spent[1], "engines": spent[2:]},
            }
    one, two = figures.values()
    ratios = {"speed": one["seconds"] / two["seconds"], "hit_rate": two["hit_rate"] / one["hit_rate"]}
    return figures | {f"{name}_ratio": round(ratio, 3) for name, ratio in ratios.items()}


def fails(pieces):
    *_, last, done, _ = "".join(pieces).split("\n\n")
    assert done == "data: [DONE]"
    return last.startswith('data: {"error"')


def loss(model, how, layout, victim):
    """Each engine has a stream when the signal comes. Gives the seconds until the server has healed, or has gone."""
    flags = "--num-gpu-blocks-override", 600, "--stall-timeout", 60, *NO_DRAFTS
    with server_of(model, layout, *flags) as server, ExitStack() as streams:
        ranks, processes = ranks_of(server), processes_of(server)
        try:
            ask = partial(server.open_stream, max_tokens=1000, ignore_eos=True)
            pieces = [streams.enter_context(ask(prompt=[token] * 40)).iter_text() for token in (5, 6)]
            for each in pieces:
                next(each)
            ranks[victim].send_signal(how)
            began, doomed = time.monotonic(), 2 * victim // len(ranks)
            assert fails(pieces[doomed])
            figures = {"error_after": round(time.monotonic() - began, 1)}
            assert fails(pieces[1 - doomed]) == ("-ep" in layout)
            if "-ep" not in layout:
                wait_until(lambda: by_engine(server, "spillgate:engine_restarts_total")[doomed])
                figures["replaced_after"] = round(time.monotonic() - began, 1)
                server.ask(prompt=[[7] * 40, [8] * 40])
                assert all(by_engine(server, "spillgate:step_tokens_total"))
                processes += processes_of(server)
                server.process.terminate()
            wait_until(lambda: all(map(has_exited, processes)))
            figures |= {"gone_after": round(time.monotonic() - began, 1)} if "-ep" in layout else {}
        finally:
            for each in processes:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        assert "torchrun" in layout or (server.process.wait() != 0) == ("-ep" in layout), server.log
        assert "torchrun" in layout or "Traceback" not in server.log, server.log  # torchrun prints one of its own
        return figures | {"log": next(line for line in server.log.splitlines() if "ERROR" in line)}


def losses(how, *layouts):
    """Most of the time goes in waiting for a frozen rank, so the cases run side by side."""
    cases = [(layout, VICTIMS[layout]) for layout in layouts or VICTIMS]
    with mixture() as model, ThreadPoolExecutor(len(cases)) as pool:
        figures = {f"rank {rank} of {layout}": pool.submit(loss, model, how, layout, rank) for layout, rank in cases}
    return {name: each.result() for name, each in figures.items()}


if __name__ == "__main__":
    proofs = {proof.__name__: proof for proof in (tokens, memory, speed)}
    proofs |= {"kill": partial(losses, signal.SIGKILL), "freeze": partial(losses, signal.SIGSTOP)}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("proof", choices=proofs)
    arguments, rest = parser.parse_known_args()
    print(json.dumps(proofs[arguments.proof](*rest), indent=2))
