"""Servers of two ranks, as real processes, and the commands that lay ranks out."""

import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import partial

import psutil
import pytest

from serving import has_exited, launch, parse_events, serve, wait_until
from spillgate.engine.errors import StartupError
from spillgate.server.cli import flags, plan
from spillgate.server.cli.models import ServeConfig
from spillgate.server.cli.vllm_flags import VLLM_FLAGS
from spillgate.server.ipc import guard
from tiny import save_tiny_model

FLAGS = ["-tp", 2, "--dtype", "float32", "--num-gpu-blocks-override", 2048, "--kv-offloading-size", 0.125]
QUESTION = {"prompt": "Hello world, one cat", "max_tokens": 12, "ignore_eos": True}


def test_a_rank_that_dies_ends_the_server_and_leaves_nothing(server, model_folder, tmp_path):
    with serve(model_folder, *FLAGS, env={"TMPDIR": str(tmp_path)}) as two:
        assert two.choice(**QUESTION) == server.choice(**QUESTION)
        engine = two.engine_process()
        (rank,) = (each for each in engine.children() if "spillgate.engine.worker" in each.cmdline())
        for process in engine, rank:
            assert not any(region.path.startswith("/dev/shm") for region in process.memory_maps())
            assert {each.laddr.ip for each in process.net_connections()} == {"127.0.0.1"}

        with two.open_stream(**QUESTION | {"max_tokens": 30000}) as reply:
            first = next(pieces := reply.iter_text())
            rank.kill()
            assert "error" in parse_events(first + "".join(pieces))[-1]
        assert two.process.wait(60) == 1
        assert two.log.count("rank 1 has died") == 1 and "Traceback" not in two.log
        assert not list(tmp_path.glob("spillgate-*"))


def test_on_two_machines_rank_0_serves_and_then_stops_the_others(server, model_folder):
    """Each command becomes a torchrun."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]]
    machine = partial(launch, model_folder, "-pp", *FLAGS[1:], *meeting, env={"GLOO_SOCKET_IFNAME": "lo"})
    with machine() as first, machine("--node-rank", 1, "--headless") as second, ExitStack() as ending:
        agents = [psutil.Process(each.process.pid) for each in (first, second)]
        for each in first, second:
            ending.callback(each.process.wait)
            ending.callback(each.process.terminate)  # torchrun passes that on
        first.wait_until_ready()
        assert first.choice(**QUESTION) == server.choice(**QUESTION)
        processes = [process for agent in agents for process in agent.children(recursive=True)]
        assert sum(guard.__file__ in process.cmdline() for process in processes) == 2
        for process in (process for agent in agents for process in agent.children()):
            process.terminate()
        assert first.process.wait(60) == second.process.wait(60) == 0 and "ERROR" not in first.log + second.log
        wait_until(lambda: all(map(has_exited, processes)))


def test_a_frozen_rank_is_killed_and_its_guard_ends_too():
    rank = """if True:
        import datetime, sys, types
        sys.modules["spillgate.engine.parallel.heartbeat"] = types.SimpleNamespace(SILENCE=datetime.timedelta())
        from spillgate.engine.config import EngineConfig
        from spillgate.server.ipc.guard import guard
        guard(EngineConfig(model="m", pipeline_parallel_size=2))
        input()
    """
    start = partial(psutil.Popen, [sys.executable, "-c", rank], stdin=subprocess.PIPE, stderr=subprocess.PIPE)
    with start() as idle, start() as frozen:
        _, (watching,) = (wait_until(each.children) for each in (idle, frozen))
        frozen.suspend()
        try:
            assert frozen.wait(60) == -signal.SIGKILL and b"Rank 0 has been frozen" in frozen.stderr.read()
        finally:
            with suppress(psutil.NoSuchProcess):
                frozen.kill()
        wait_until(lambda: has_exited(watching))
        assert idle.communicate(b"\n") == (None, b"") and idle.returncode == 0


@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        ("-tp 4 -pp 2 --nnodes 2 -r 1 --master-addr a --headless", (2, 1)),
        ("-dp 8 -dpl 2 -dpr 6 -dpa a", (4, 3)),
        ("-tp 3 --nnodes 2 --master-addr a", "--nnodes must be a divisor of the 3 ranks"),
        ("-tp 2 --nnodes 2", "--master-addr must give the address"),
        ("-tp 2 --nnodes 2 --node-rank 2 --master-addr a", "--node-rank must be from 0 to 1"),
        ("-dp 4 -dpl 2 -dpr 1 -dpa a", "--data-parallel-start-rank must be a multiple of 2 below 4"),
        ("--headless", "--headless is for the machines after the first"),
    ],
)
def test_vllms_flags_for_several_machines(line, outcome):
    parse = partial(flags.parse, ServeConfig, ["m", *line.split()], command="serve", foreign=VLLM_FLAGS)
    if isinstance(outcome, tuple):
        assert parse().machine == outcome
    else:
        with pytest.raises(StartupError, match=outcome):
            parse()


def test_plan_lists_the_layouts_of_some_gpus(tmp_path, capsys):
    save_tiny_model(tmp_path, "deepseek_v3")
    settings = [str(tmp_path), "--device", "cpu", "--device-memory", "1GiB", "--kv-cache-memory-bytes", "1MiB"]
    assert plan.main([*settings, "--gpus", "2"]) == 0
    rows = (re.split(r"  +", line) for line in capsys.readouterr().out.splitlines() if line.startswith("-"))
    tokens = {row[0]: int(row[2].replace(",", "")) for row in rows}
    gains = {layout: round(count / tokens["-tp 2"]) for layout, count in tokens.items()}
    assert gains == {"-tp 2": 1} | dict.fromkeys(["-tp 2 -dcp 2", "-pp 2", "-dp 2", "-dp 2 -ep"], 2)

    assert plan.main([*settings, "--gpus", "8", "-pp", "8"]) == 1
    assert "-pp 8: --pipeline-parallel-size is 8, but" in capsys.readouterr().out
    with pytest.raises(StartupError, match="no layout with -tp 2 has the 3 ranks"):
        plan.main([*settings, "--gpus", "3", "-tp", "2"])
