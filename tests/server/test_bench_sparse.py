import json

import pytest

from spillgate.engine.errors import StartupError
from spillgate.server.cli.bench import command


@pytest.fixture
def bench(model_folder):
    given = [model_folder, "--context", 2048, "--keys", 2, "--device", "cpu", "--json"]
    return lambda *flags: command.main(["sparse", *map(str, [*given, *flags])])


def test_sparse_attention_fits_more_requests_in_no_more_memory(bench, capsys, monkeypatch):
    monkeypatch.setattr("spillgate.server.cli.bench.sparse._BURST", 3)
    assert bench("--sparse-attention-tokens", 16, "--device-buffer-size", 64) == 0
    dense, sparse = json.loads(capsys.readouterr().out)
    assert sparse["device_bytes"] <= dense["device_bytes"]
    assert sparse["requests_at_once"] > dense["requests_at_once"] == 1
    assert sparse["perplexity"] != dense["perplexity"]
    assert 0 < sparse["hot_hit_rate"] < 1 and sparse["fetched_bytes_per_token"] > dense["fetched_bytes_per_token"] == 0


def test_a_text_that_is_too_short_is_refused(bench, tmp_path):
    (tmp_path / "text").write_text("Hello")
    with pytest.raises(StartupError, match="needs a text of 1920 tokens"):
        bench("--text", tmp_path / "text")
