"""Starting, stopping and dying."""

import os
import re
import shutil
import signal
import socket
import sys

import psutil
import pytest

from mirror import NAME, run_mirror
from serving import has_exited, launch, parse_events, run_spillgate, save_byte_level_tokenizer, serve, wait_until
from tiny import save_tiny_model

ENDLESS = {"prompt": "Hello", "max_tokens": 32000, "ignore_eos": True}


def assert_one_line(result, cause):
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert cause in result.stderr


def end_during_a_stream(server, end):
    """The stream's last event."""
    with server.open_stream(**ENDLESS) as reply:
        pieces = reply.iter_text()
        first = next(pieces)
        end()
        return parse_events(first + "".join(pieces))[-1]


def test_a_busy_port_is_found_before_the_model_is():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_line(run_spillgate("serve", "/no/model", "--port", taken.getsockname()[1]), "already in use")


def test_a_wrong_model():
    assert_one_line(run_spillgate("serve", "/no/model", "--port", 0), "/no/model is not a folder")


def test_a_mistake_that_only_the_engine_sees(model_folder, tmp_path):
    shutil.copytree(model_folder, tmp_path, dirs_exist_ok=True)
    weights = next(tmp_path.glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-100])
    result = run_spillgate("serve", tmp_path, "--port", 0)
    path_taken, error = result.stderr.splitlines()
    assert result.returncode == 1 and "runs on" in path_taken and weights.name in error


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_the_engine_loads_torch(server):
    def has_torch(process):
        return any("libtorch" in region.path for region in process.memory_maps())

    assert has_torch(server.engine_process())
    assert not has_torch(psutil.Process(server.process.pid))


def test_a_guarded_server_in_awkward_surroundings_until_sigterm(model_folder, tmp_path):
    (tmp_path / "zmq.py").write_text("raise SystemExit('imported from the working directory')")
    deep = tmp_path / ("x" * 120)
    deep.mkdir()
    with serve(
        model_folder, "--api-key", "sesame", "clé", "--shutdown-timeout", 0, env={"TMPDIR": str(deep)}, cwd=tmp_path
    ) as server:
        attempts = [b"", b"Bearer sesam", b"Basic sesame", b"Bearer \xff", b"bearer sesame", "Bearer clé".encode()]
        assert [server.post(headers={"Authorization": key}).status_code for key in attempts] == [401] * 4 + [200] * 2
        paths = ["/health", "/metrics", "/v1/models", "/openapi.json", "/nothing"]
        assert [server.http.get(path).status_code for path in paths] == [200, 200, 401, 401, 401]

        server.http.headers["Authorization"] = "Bearer sesame"
        engine = server.engine_process()
        assert "shutting down" in end_during_a_stream(server, server.process.terminate)["error"]["message"]
        assert server.process.wait(60) == 0
        assert has_exited(engine)
        assert not re.search("sesame|Hello|Traceback", server.log)


def test_a_dead_engine_fails_open_requests_and_ends_the_server(model_folder):
    with serve(model_folder) as server:
        assert end_during_a_stream(server, server.engine_process().kill)["error"]["message"] == "The engine has died."
        assert server.process.wait(60) == 1
        assert "Traceback" not in server.log


def test_ctrl_c(model_folder):
    with serve(model_folder) as server:
        os.killpg(server.process.pid, signal.SIGINT)  # as a terminal does
        assert server.process.wait(60) == 0
        assert server.log.splitlines()[-1].startswith("Ready at")


def test_a_plain_model_starts_without_slow_imports(model_folder):
    with serve(model_folder, env={"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        assert server.choice(prompt="the")
        imported = set(re.findall(r"^import time:.*\| +(\w+)", server.log, re.MULTILINE))
    assert "torch" in imported and not imported & {"transformers", "sympy"}


@pytest.mark.parametrize("ending", ["ctrl-c", "sigterm", "kill the frontend", "kill the engine"])
def test_an_end_during_start_up_leaves_nothing(model_folder, tmp_path_factory, ending):
    temp = tmp_path_factory.mktemp("t")
    with launch(model_folder, env={"TMPDIR": str(temp)}) as server:
        engine = server.engine_process()
        wait_until(lambda: engine.num_threads() > 1)
        action, code = {
            "ctrl-c": (lambda: os.killpg(server.process.pid, signal.SIGINT), 0),
            "sigterm": (server.process.terminate, 0),
            "kill the frontend": (server.process.kill, -signal.SIGKILL),
            "kill the engine": (engine.kill, 1),
        }[ending]
        action()
        assert server.process.wait(60) == code
        wait_until(lambda: has_exited(engine))
        assert "Traceback" not in server.log
    assert not list(temp.glob("spillgate-*"))


def test_probes_fail_until_the_engine_is_ready(model_folder):
    with launch(model_folder) as server:
        server.engine_process().suspend()
        try:
            sockets = psutil.Process(server.process.pid).net_connections("tcp")
            server.http.base_url = f"http://127.0.0.1:{sockets[0].laddr.port}"
            replies = [server.http.get("/health"), server.http.get("/v1/models"), server.post()]
        finally:
            server.engine_process().resume()
        assert [reply.status_code for reply in replies] == [503] * 3


def test_both_processes_read_a_model_by_name_at_one_commit(tmp_path):
    save_tiny_model(folder := tmp_path / "model", shard_size="100KB", vocab_size=384)
    save_byte_level_tokenizer(folder)
    with run_mirror() as mirror:
        commit = mirror.publish(folder)
        env = {"HF_ENDPOINT": mirror.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
        with serve(NAME, env=env | {"HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}) as server:
            assert [revision for revision, _ in mirror.asked if revision != commit] == ["main"]
            assert mirror.asked.count((commit, "chat_template.jinja")) == 1
            mirror.asked.clear()
            assert server.choice(prompt="the", structured_outputs={"choice": ["cat"]})["text"] == "cat"
            assert not mirror.asked
