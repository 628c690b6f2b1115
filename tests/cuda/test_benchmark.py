import json
import re

import pytest
import torch

import gpu_speed
from spillgate.engine.models.spec import load_spec


def test_it_reports_each_case_of_each_model_beside_its_bounds(monkeypatch, capsys):
    tiny = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 300, "head_dim": 16}
    tiny |= {"num_attention_heads": 8, "num_key_value_heads": 2, "moe_intermediate_size": 32}
    monkeypatch.setattr(gpu_speed, "MODELS", {name: model | tiny for name, model in gpu_speed.MODELS.items()})
    assert gpu_speed.main(["--device", "cpu", "--shrink", "128", "--steps", "4"]) == 0
    report = capsys.readouterr().out
    assert re.findall(r"^(\S+) on cpu", report, re.MULTILINE) == list(gpu_speed.MODELS)
    rows = re.findall(r"^(\w.*?) +[\d.]+ +[\d.]+ +[\d.]+ +\d+%( +[\d.]+x)?$", report, re.MULTILINE)
    decodes = ["decode 1 x 8", "decode 32 x 8", "decode 256 x 8", "decode 32 x 8 beside 781"]
    assert [case for case, _ in rows] == [*decodes, "prompt of 64", "prompt of 200 on 256"] * 4
    assert [bool(ratio) for _, ratio in rows[::6]] == [False, True, True, False]


@pytest.mark.parametrize(
    ("model", "bits", "runs", "gigabytes", "teraflops"),
    [
        ("Qwen3-8B", 16, [(1, 1)], 2 * (6.95 + 0.622), 2e-3 * (6.95 + 0.622)),  # its card: 6.95B beside the embeddings
        ("Qwen3-8B", 16, [(1, 1024)] * 256, 15.14 + 256 * 1024 * 147456e-9, 3.88 + 0.155),
        ("Qwen3-8B", 8, [(8192, 8192)], 8.19 + 1.21, 113.8 / 2 + 19.8),
        ("Qwen3-30B-A3B", 16, [(1, 1)], 2 * (3.35 - 0.311), 2e-3 * (3.35 - 0.311)),  # 3.3B are active
        ("Qwen3-30B-A3B", 16, [(1, 1)] * 256, 2 * (30.5 - 0.311), 0.512 * (3.35 - 0.311)),
    ],
)
def test_the_bounds_count_the_published_parameters(tmp_path, model, bits, runs, gigabytes, teraflops):
    (tmp_path / "config.json").write_text(json.dumps(gpu_speed.MODELS[model]))
    bound = gpu_speed.Limits(1e9, 1e12, 2e12).bound(load_spec(tmp_path), bits, runs)
    assert bound == pytest.approx((gigabytes, teraflops), 0.01)


def test_it_says_so_when_there_is_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_speed.main([]) == 1
    assert "--gpus" in capsys.readouterr().err
