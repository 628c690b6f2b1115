import json
import re

import pytest
import torch

from spillgate.engine import benchmark
from spillgate.engine.models.spec import load_spec


def test_it_reports_each_batch_with_and_without_graphs(qwen, capsys):
    flags = ["--model", str(qwen[0]), "--device", "cpu", "--batches", "1", "5", "--prompt-length", "8", "--steps", "6"]
    assert benchmark.main(flags) == 0
    report = capsys.readouterr().out
    assert re.findall(r"with(?:out)? graphs", report) == ["with graphs", "without graphs"]
    rows = re.findall(r"^ +(\d+) +(\d+) +[\d.]+ +[\d.]+ +\d+%$", report, re.MULTILINE)
    assert rows == [("1", "16"), ("5", "16")] * 2  # the prompt, 5 tokens before the timing, and half of those timed


def test_the_limit_is_memory_for_one_request_and_arithmetic_for_many(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(benchmark.QWEN3_4B))
    spec, limits = load_spec(tmp_path), benchmark.Limits(bandwidth=1e12, matrix_rate=1e14)
    parameters, kv_bytes = 4.022e9, 147456
    assert limits.tokens_per_second(spec, 1, 9000) == pytest.approx(1e12 / (2 * parameters + 9000 * kv_bytes), 1e-3)
    assert limits.tokens_per_second(spec, 256, 10) == pytest.approx(1e14 / (2 * parameters), 1e-3)


def test_it_says_so_when_there_is_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert benchmark.main([]) == 1
    assert "--gpus" in capsys.readouterr().err
