"""A workload to compare counts of ranks by, and torchrun on loopback.

As a script under torchrun, it runs the workload with each of some settings, and rank 0 writes down the results.
"""

import faulthandler
import json
import multiprocessing
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from counting import Counting
from spillgate.engine import EngineConfig, Request, SamplingParams

# Contexts outgrow the pool, so pages spill.
PRESSED = {"dtype": "float32", "block_size": 8, "max_num_seqs": 8, "max_num_batched_tokens": 32}
PRESSED |= {"num_gpu_blocks_override": 20, "kv_offloading_size": 0.01}
PRESSED["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0, "logit_bias": dict.fromkeys([5, 6, 23], 30.0)},  # it repeats itself, so some drafts are right
    {"top_k": 5, "repetition_penalty": 1.2, "return_sampling_mask": True},
    {"top_p": 0.8, "prompt_logprobs": 1},
    {"temperature": 0.5},  # under a grammar
]


def workload(engine, tokens=10):
    """Five requests, twice over. The results are plain data."""
    vocab_size, exact, scores = engine.info.vocab_size, {}, {}
    for turn in range(2):
        for at, settings in enumerate(SAMPLINGS):
            prompt = [(7 * place * place + at * (place > 8) * (place + 1)) % vocab_size for place in range(28 + 3 * at)]
            sampling = SamplingParams(max_tokens=tokens, seed=at, logprobs=1, ignore_eos=True, **settings)
            grammar = Counting(0, vocab_size=vocab_size, choices=12) if at == 4 else None
            engine.add(Request(id=f"{turn} {at}", prompt=prompt, sampling=sampling), grammar)
        while engine.busy:
            for output in engine.step():
                assert not output.error
                exact.setdefault(f"{output.request_id} tokens", []).extend(output.token_ids)
                exact.setdefault(f"{output.request_id} masks", []).extend(output.sampling_masks or ())
                scored = [*((output.prefill and output.prefill.logprobs) or ()), *(output.logprobs or ())]
                scores.setdefault(output.request_id, []).extend(each.logprob for each in scored)
    return {"exact": exact, "scores": scores, "stats": asdict(engine.stats())}


def assert_alike(ours, theirs, tolerance=1e-4):
    assert ours["exact"] == theirs["exact"]
    for name, scores in theirs["scores"].items():
        assert ours["scores"][name] == pytest.approx(scores, abs=tolerance)


def compare(start, model, layout=None, tolerance=1e-4, **settings):
    """Hold a layout, which is two tensor-parallel ranks if not given, to one rank. Returns the stats of both."""
    results = []
    for each in layout or {"tensor_parallel_size": 2}, {}:
        with start(model, **PRESSED | settings | each) as engine:
            results.append(workload(engine))
    assert_alike(*results, tolerance)
    return [each["stats"] for each in results]


@contextmanager
def ranks_as_threads():
    """Ranks talk over gloo as ever, but are threads, as a process takes seconds to start. Gives each one's future."""
    import torch

    from spillgate.engine.parallel import heartbeat
    from spillgate.engine.startup import follower, launch

    futures, threads = [], torch.get_num_threads()

    @contextmanager
    def child(config, seat):
        with ThreadPoolExecutor(1, f"rank {seat.rank}") as thread:
            futures.append(future := thread.submit(follower.follow, config, partial(launch.join_parent, seat)))
            yield SimpleNamespace(poll=lambda: future.exception() if future.done() else None, kill=lambda: None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "_child", child)
        patch.setattr(follower, "calm_collector", lambda: None)
        patch.setattr(heartbeat, "BEAT", timedelta(seconds=0.05))
        yield futures
    torch.set_num_threads(threads)


@contextmanager
def forked_ranks():
    """Ranks are processes, forked from one that has imported everything. Gives each one's `Process`."""
    from spillgate.engine.startup import launch

    context, processes = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(
        ["__main__", "spillgate.engine.startup.follower", "transformers.models.auto", "ranks"]
    )

    @contextmanager
    def child(config, seat):
        processes.append(process := context.Process(target=_forked_rank, args=(config, seat), daemon=True))
        process.start()
        try:
            yield SimpleNamespace(poll=lambda: process.exitcode, kill=process.kill, returncode="other than 0")
        finally:
            process.kill()
            process.join()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "_child", child)
        yield processes


def _forked_rank(config, seat):
    from spillgate.engine.errors import RankLostError
    from spillgate.engine.startup import follower, launch

    with suppress(RankLostError):  # rank 0 says why
        follower.follow(config, partial(launch.join_parent, seat))
    os._exit(0)


@contextmanager
def torchrun(machines, ranks_each, command, log, env=lambda machine: {}):
    """The agents' processes. Nothing that they started outlives this."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shape = ["--nnodes", machines, "--nproc-per-node", ranks_each, "--master-addr", "127.0.0.1", "--master-port", port]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    agents = [
        subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *map(str, [*shape, "--node-rank", machine, *command])],
            env=os.environ | loopback | env(machine),
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        for machine in range(machines)
    ]
    try:
        yield agents
    finally:
        for agent in agents:
            agent.terminate()  # it passes that on, and kills a rank that stays
        for agent in agents:
            agent.wait()


def on_two_machines(folder, cases, seconds, env=lambda machine: {}):
    """The workload's results for each of `cases` that got through, and the ranks' log."""
    (folder / "cases.json").write_text(json.dumps(cases, default=str))
    with (folder / "log").open("w") as log, torchrun(2, 1, [__file__, folder, seconds - 5], log, env) as agents:
        for agent in agents:
            with suppress(subprocess.TimeoutExpired):
                agent.wait(seconds)
    results = {name: json.loads(path.read_text()) for name in cases if (path := folder / f"{name}.out").exists()}
    return results, (folder / "log").read_text()


def main(folder, seconds):
    from spillgate.engine import Engine
    from spillgate.engine.models.sequence_parallel import LEAST_SPARED
    from spillgate.engine.runner.zigzag import LEAST_ROWS
    from spillgate.engine.startup.follower import follow

    LEAST_ROWS["cuda"] = LEAST_ROWS["cpu"]  # so that the workload's larger steps are divided
    LEAST_SPARED.update(cpu=4096, cuda=4096)
    faulthandler.dump_traceback_later(seconds - 10, exit=True)  # shows where a rank is stuck
    for name, settings in json.loads((folder / "cases.json").read_text()).items():
        config = EngineConfig(**{"tensor_parallel_size": 2} | settings)
        print(f"Rank {config.torchrun_rank} begins {name}", flush=True)
        if config.torchrun_rank:
            follow(config)
            continue
        with Engine(config) as engine:
            (folder / f"{name}.out").write_text(json.dumps(workload(engine)))
            engine.sleep()
            engine.generate([[5, 6, 7]], SamplingParams(max_tokens=2))
    print("Ended well", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
