"""Servers of two ranks, as real processes."""

import psutil

from ranks import torchrun
from serving import SPILLGATE, Server, has_exited, parse_events, serve, wait_until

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


def test_under_torchrun_rank_0_serves_and_then_stops_the_others(server, model_folder, tmp_path):
    command = ["--no-python", SPILLGATE, "serve", model_folder, "--port", 0, *FLAGS]
    with (tmp_path / "log").open("w") as log, torchrun(1, 2, command, log) as (agent,):
        two = Server(agent, tmp_path / "log")
        two.wait_until_ready()
        with two.http:
            assert two.choice(**QUESTION) == server.choice(**QUESTION)
        processes = psutil.Process(agent.pid).children(recursive=True)
        for process in psutil.Process(agent.pid).children():  # as torchrun does when it is told to stop
            process.terminate()
        assert agent.wait(60) == 0 and "ERROR" not in two.log
        wait_until(lambda: all(map(has_exited, processes)))
