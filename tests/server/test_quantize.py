"""`spillgate quantize`: better than plain rounding, and in a folder that serves."""

import json
import shutil

import pytest
import torch
import transformers

from serving import save_byte_level_tokenizer
from spillgate.engine import Engine, EngineConfig, StartupError
from spillgate.engine.checkpoints.error_feedback import round_matrix
from spillgate.kernels.quantized import QuantFormat, quantize
from spillgate.server.cli import quantize as command
from tiny import prompt_errors, random_prompt, save_tiny_model


def test_outputs_change_less_than_by_plain_rounding_and_earlier_errors_are_mended():
    torch.manual_seed(0)
    weight, mixing = torch.randn(40, 160), torch.randn(160, 160) * torch.rand(160, 1) ** 3
    original = torch.randn(4000, 160) @ mixing
    shifted = original @ (torch.eye(160) + 0.01 * torch.randn(160, 160))  # as rounded layers before it leave them

    def error(rounded):
        return (shifted @ rounded.dequantize().T - original @ weight.T).square().mean()

    hessian = shifted.T @ shifted
    alone, mending = (round_matrix(weight, hessian, each.T @ shifted, torch.bfloat16) for each in (shifted, original))
    assert error(mending) < 0.6 * error(alone) and error(alone) < error(quantize(weight, QuantFormat(4, 32)))
    assert mending.codes.max() == 15 and torch.equal(mending.scales, mending.scales.bfloat16().float())


def test_inputs_that_never_fire_and_weights_of_zero_are_harmless():
    nothing = torch.zeros(32, 32)
    assert not round_matrix(torch.zeros(8, 32), nothing, nothing, torch.float16).dequantize().any()


@pytest.mark.parametrize(("family", "shard_size"), [("llama", "100KB"), ("gemma3", "1GB"), ("phi3", "1GB")])
def test_the_folder_serves_and_is_closer_to_the_original_than_int4(tmp_path, family, shard_size):
    source, out = tmp_path / "source", tmp_path / "out"
    calm = {"query_pre_attn_scalar": 4800} if family == "gemma3" else {}  # or any rounding scrambles its attention
    model = save_tiny_model(source, family, intermediate_size=96, vocab_size=384, **calm).bfloat16()
    for path in source.glob("model*"):
        path.unlink()
    model.save_pretrained(source, max_shard_size=shard_size)
    model.float()
    save_byte_level_tokenizer(source)
    assert command.main([str(source), "--output", str(out), "--tokens", "2K", "--device", "cpu"]) == 0
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template
    assert json.loads((out / "config.json").read_text())["quantization_config"]["ignore"] == ["lm_head"]

    def error(folder):
        with Engine(EngineConfig(model=str(folder), quantization="int4", num_gpu_blocks_override=64)) as engine:
            errors = [prompt_errors(engine, model, random_prompt(seed, 200)) for seed in range(8)]
            return torch.cat(errors).square().mean(), engine.info.memory["weights"]

    (ours, our_size), (plain, plain_size) = error(out), error(source)
    assert ours < 0.9 * plain and our_size == plain_size
    with pytest.raises(StartupError, match="quantized already"):
        command.main([str(out), "--output", str(tmp_path / "again")])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source"], "a failure leaves nothing"


def test_what_cannot_be_done_is_refused_before_the_work(model_folder, tmp_path):
    with pytest.raises(StartupError, match="is not empty"):
        command.main([str(model_folder), "--output", str(shutil.copytree(model_folder, tmp_path / "taken"))])
    save_tiny_model(tmp_path / "mixture", "mixtral")
    with pytest.raises(StartupError, match="with experts"):
        command.main([str(tmp_path / "mixture"), "--output", str(tmp_path / "out")])
    save_tiny_model(tmp_path / "gemma", "gemma4_small")
    with pytest.raises(StartupError, match="with per-layer embeddings"):
        command.main([str(tmp_path / "gemma"), "--output", str(tmp_path / "out")])
