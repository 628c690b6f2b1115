"""--uds and --root-path."""

import socket

import httpx
import pytest

from serving import launch, wait_until
from spillgate.engine.errors import StartupError
from spillgate.server.cli.serve import listen_at_path


@pytest.fixture
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("s") / "api"  # short, as a socket's path must be


def test_a_server_behind_a_proxy(model_folder, path):
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind(str(path))
    with launch(model_folder, "--uds", path, "--root-path", "llm/", "--api-key", "k", "--max-model-len", 64) as server:
        wait_until(lambda: "Ready at" in server.log or server.process.poll() is not None)
        assert f"Ready at http://localhost/llm/v1 on the socket {path}" in server.log
        server.http = http = httpx.Client(transport=httpx.HTTPTransport(uds=str(path)), base_url="http://example.org")
        assert [http.get(each).status_code for each in ("/llm/health", "/health", "/llm/v1/models")] == [200, 200, 401]
        http.headers["Authorization"] = "Bearer k"
        body = {"prompt": "Hello", "max_tokens": 1}
        statuses = [http.post(f"{each}/v1/completions", json=body).status_code for each in ("/llm", "", "/llmx")]
        assert statuses == [200, 200, 404]
        assert server.metric("http_requests_total", handler="/v1/completions") == 2
        assert http.get("/llm").headers["location"] == "/llm/"
        server.process.terminate()
        assert (server.process.wait(), path.exists()) == (0, False)


def test_a_socket_takes_the_place_of_no_server_and_no_file(path):
    with listen_at_path(path), pytest.raises(StartupError, match="there already"), listen_at_path(path):
        pass
    path.write_text("kept")
    with pytest.raises(StartupError, match="there already"), listen_at_path(path):
        pass
    assert path.read_text() == "kept"
    with pytest.raises(StartupError, match="No such file"), listen_at_path(path.parent / "absent" / "api"):
        pass
