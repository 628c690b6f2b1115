"""Real servers of one and two ranks, put through what docs/parallelism.md promises.

    make bench NAME=tensor_parallel ARGS='PROOF [MODEL] [--cut pp] [FLAGS]'

Each proof raises if a promise is broken, and else gives its figures. MODEL may be a family of tiny.py.
"""

import argparse
import json
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from ranks import torchrun
from serving import SPILLGATE, Server, has_exited, launch, parse_events, save_byte_level_tokenizer, serve, wait_until

MIB = 2**20
# Contexts outgrow the pool, so pages spill.
PRESSED = ["--dtype", "float32", "--num-gpu-blocks-override", 24, "--kv-offloading-size", 0.25]
PRESSED += ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}']
TOPICS = ["rivers", "bread", "chess", "comets", "bridges", "bees"]
SAMPLINGS = [
    {},
    {"logit_bias": dict.fromkeys([5, 6, 23], 30)},  # it repeats itself, so some drafts are right
    {"temperature": 1, "top_p": 0.9, "n": 2},
    {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.2},
    {"prompt_logprobs": 1},
    {"guided_regex": "([a-z]+ ){200}", "ignore_eos": False},
]


@contextmanager
def server_of(ranks, machines, model, *flags, cut):
    """With several machines, torchrun starts a rank on each. They are all this one."""
    if machines == 1:
        with serve(model, f"-{cut}", ranks, *flags) as server:
            server.roots = [psutil.Process(server.process.pid)]
            yield server
        return
    command = ["--no-python", SPILLGATE, "serve", model, "--port", 0, f"-{cut}", ranks, *flags]
    with tempfile.NamedTemporaryFile("w") as log, torchrun(machines, 1, command, log) as agents:
        server = Server(agents[0], Path(log.name))
        server.roots = [psutil.Process(agent.pid) for agent in agents]
        server.wait_until_ready()
        with server.http:
            yield server


def processes_of(server):
    return [each for root in server.roots for each in (root, *root.children(recursive=True))]


def started_by(engine):
    return [each for each in engine.children() if "spillgate.engine.worker" in each.cmdline()]


def ranks_of(server):
    """In order: all that run a model."""
    first, *others = server.roots
    engine = next(each for each in first.children(recursive=True) if "spillgate.server.ipc.worker" in each.cmdline())
    return [engine, *started_by(engine), *(agent.children()[0] for agent in others)]


def replies(server):
    def ask(seed, topic, sampling):
        prompt = f"Some facts about {topic}. " + f"People like {topic}, and write about {topic}. " * 6
        fields = {"max_tokens": 32, "ignore_eos": True, "seed": seed, "logprobs": 1, "return_token_ids": True}
        return server.ask(prompt=prompt, **fields | sampling)["choices"]

    with ThreadPoolExecutor(len(TOPICS)) as clients:
        turns = [list(clients.map(ask, range(len(TOPICS)), TOPICS, SAMPLINGS)) for _ in range(2)]
    choices = [choice for turn in turns for reply in turn for choice in reply]
    scores = [score for choice in choices for score in choice["logprobs"]["token_logprobs"]]
    return [choice["token_ids"] for choice in choices], scores


def host_pools(server):
    """The MiB that the kernel has given to all the ranks' host pools."""
    files = [path for rank in ranks_of(server) for path in Path(f"/proc/{rank.pid}/fd").iterdir()]
    pools = [path.stat() for path in files if "memfd:spillgate" in os.path.realpath(path)]
    return round(sum({about.st_ino: about.st_blocks for about in pools}.values()) * 512 / MIB, 2)


def tokens(model, *flags, cut):
    """Two ranks give the tokens of one, with graphs, spill and drafts, on one machine and on two."""
    figures, right = {}, None
    for ranks, machines in (1, 1), (2, 1), (2, 2):
        with server_of(ranks, machines, model, *PRESSED, *flags, cut=cut) as server:
            ours, scores = replies(server)
            right = right or (ours, scores)
            assert ours == right[0]
            counts = {
                "tokens": sum(map(len, ours)),
                "replayed_steps": server.metric("spillgate:replayed_steps_total"),
                "host_hit_tokens": server.metric("spillgate:kv_tier_hit_tokens_total", tier="host"),
                "accepted_drafts": server.metric("vllm:spec_decode_num_accepted_tokens_total"),
            }
            assert all(counts.values()) and not server.metric("spillgate:eager_steps_total"), counts
            maps = [region.path for each in processes_of(server) for region in each.memory_maps()]
            assert not any(path.startswith("/dev/shm") for path in maps)
            figures[f"{ranks} on {machines}"] = counts | {
                "worst_logprob_error": max(abs(a - b) for a, b in zip(scores, right[1], strict=True)),
                "host_pools_mib": host_pools(server),
            }
    return figures


def memory(model, *flags, cut):
    """What each rank holds once it has answered a full batch, and once it sleeps."""

    def resident(rank, name):
        sizes = dict(line.split(":") for line in Path(f"/proc/{rank.pid}/status").read_text().splitlines())
        return int(sizes[name].split()[0]) >> 10

    figures = {}
    for count in 1, 2:
        with server_of(count, 1, model, "--num-gpu-blocks-override", 16, *flags, cut=cut) as server:
            server.ask(prompt="Hello")
            ranks, parts = ranks_of(server), ("weights", "arena")
            sizes = {part: round(server.metric("spillgate:memory_bytes", part=part) / MIB, 1) for part in parts}
            sizes |= {name: [resident(rank, name) for rank in ranks] for name in ("RssAnon", "VmHWM")}
            assert server.http.post("/sleep").status_code == 200
            time.sleep(1)
            figures[count] = sizes | {"RssAnon asleep": [resident(rank, "RssAnon") for rank in ranks]}
    return figures


def speed(model, *flags, cut):
    """Tokens a second, for one stream and for 16."""
    figures = {}
    for count in 1, 2:
        with server_of(count, 1, model, "--speculative-config", '{"method": "none"}', *flags, cut=cut) as server:
            for streams in 1, 1, 16:  # the first warms it up
                began = time.perf_counter()
                server.ask(prompt="Hello", n=streams, max_tokens=128, ignore_eos=True)
                figures[f"{count} ranks, {streams} streams"] = round(128 * streams / (time.perf_counter() - began), 1)
    return figures


def loss(model, *flags, cut, how, when, victim, machines):
    """The seconds from the signal until the server and all its ranks have gone, and its first error."""
    with tempfile.TemporaryDirectory() as folder:
        if when in ("importing", "loading"):
            opening = launch(model, f"-{cut}", 2, *flags, env={"TMPDIR": folder})
        else:
            opening = server_of(2, machines, model, "--sse-keep-alive-interval", 0, *flags, cut=cut)
        with opening as server:
            if when in ("importing", "loading"):
                server.roots = [psutil.Process(server.process.pid)]
                wait_until(lambda: started_by(server.engine_process()))
                wait_until(lambda: when == "importing" or "runs on" in server.log)
            ranks, processes = ranks_of(server), processes_of(server)
            try:
                if when == "stepping":
                    with server.open_stream(prompt="Hello", max_tokens=4000, ignore_eos=True) as reply:
                        first = next(pieces := reply.iter_text())
                        ranks[victim].send_signal(how)
                        began = time.monotonic()
                        assert "error" in parse_events(first + "".join(pieces))[-1]
                else:
                    ranks[victim].send_signal(how)
                    began = time.monotonic()
                if when == "leaving":
                    server.process.terminate()
                wait_until(lambda: all(map(has_exited, processes)), 180)
                seconds = round(time.monotonic() - began, 1)
            finally:
                for each in processes:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
            assert (server.process.wait() == 0) == (when == "leaving"), server.log
            assert machines > 1 or "Traceback" not in server.log, server.log  # torchrun prints one of its own
            assert not list(Path(folder).glob("spillgate-*"))
            return [seconds, *(line for line in server.log.splitlines() if "error" in line.lower())][:2]


def losses(model, *flags, cut):
    """Either rank is killed or frozen in mid-step, on one machine and on two."""
    return _each_loss(model, flags, cut, [("stepping", victim, machines) for victim in (0, 1) for machines in (1, 2)])


def other_losses(model, *flags, cut):
    """And rank 1 at the other times of a server's life."""
    return _each_loss(model, flags, cut, [(when, 1, 1) for when in ("importing", "loading", "idle", "leaving")])


def _each_loss(model, flags, cut, cases):
    figures = {}
    with ThreadPoolExecutor(len(cases) + 1) as pool:  # most of the time goes in waiting for a frozen rank
        for how, (when, victim, machines) in product([signal.SIGSTOP, signal.SIGKILL], cases):
            name = f"{how.name} to rank {victim} while {when}" + " under torchrun" * (machines > 1)
            case = {"cut": cut, "how": how, "when": when, "victim": victim, "machines": machines}
            figures[name] = pool.submit(loss, model, *flags, **case)
    return {name: each.result() for name, each in figures.items()}


def model_named(name, folder):
    """A folder that has it."""
    if "/" in name:
        return name if Path(name).is_dir() else snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    from tiny import save_tiny_model

    save_tiny_model(folder, name, vocab_size=384, max_position_embeddings=8192)
    save_byte_level_tokenizer(Path(folder))
    return folder


if __name__ == "__main__":
    proofs = {proof.__name__: proof for proof in (tokens, memory, speed, losses, other_losses)}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("proof", choices=proofs)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cut", choices=["tp", "pp"], default="tp")
    arguments, rest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        figures = proofs[arguments.proof](model_named(arguments.model, folder), *rest, cut=arguments.cut)
        print(json.dumps(figures, indent=2))
