import json
import math

import pytest
import torch
import transformers

from serving import save_byte_level_tokenizer
from spillgate.engine.errors import StartupError
from spillgate.server.cli.bench import command, quality
from tiny import logprobs_of

TEXT = "".join(f"{number} squared is {number**2}. " for number in range(30))


@pytest.fixture
def bench(model_folder, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    given = [model_folder, "--text", tmp_path / "text", "--context", 300, "--steps", 1, "--device", "cpu"]
    return lambda *flags: command.main(["quality", *map(str, given), *flags])


def test_the_baseline_is_transformers_and_fewer_bits_diverge_more(bench, model_folder, vocabulary, capsys):
    assert bench("--tokens", "150", "--formats", "fp8", "nvfp4", "--json") == 0
    plain, eight, four = rows = json.loads(capsys.readouterr().out)
    assert [(row["format"], row["bytes_per_token"]) for row in rows] == [("auto", 256), ("fp8", 160), ("nvfp4", 72)]
    tokens = vocabulary.encode(TEXT).ids[:151]
    logprobs = logprobs_of(transformers.AutoModelForCausalLM.from_pretrained(model_folder), tokens[:-1])
    assert plain["perplexity"] == pytest.approx(math.exp(-logprobs[range(150), tokens[1:]].mean()), rel=0.01)
    assert 0 == plain["kl_divergence"] < eight["kl_divergence"] < four["kl_divergence"]
    assert 1 == plain["top1_agreement"] > four["top1_agreement"]


def test_weights_can_be_quantized_too(bench, capsys):
    perplexities = []
    for flags in [], ["--quantization", "int8"]:
        assert bench("--tokens", "60", "--formats", "fp8", "--json", *flags) == 0
        perplexities.append(json.loads(capsys.readouterr().out)[0]["perplexity"])
    assert perplexities[0] != perplexities[1] == pytest.approx(perplexities[0], rel=0.02)


def test_a_model_on_transformers_modules_is_taken_as_by_serve(tmp_path, capsys):
    config = transformers.GPT2Config(vocab_size=384, n_embd=32, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    save_byte_level_tokenizer(tmp_path)
    flags = "--tokens 40 --context 64 --steps 1 --device cpu --formats fp8 --json"
    assert command.main(["quality", str(tmp_path), *flags.split()]) == 0
    assert [row["format"] for row in json.loads(capsys.readouterr().out)] == ["auto", "fp8"]


def test_divergence_is_weighted_by_the_baseline():
    ours, baseline = torch.tensor([[0.25, 0.75]]).log(), torch.tensor([[0.9, 0.1]]).log()
    wanted = [math.log(4), 0.9 * math.log(0.9 / 0.25) + 0.1 * math.log(0.1 / 0.75), 0]
    assert quality.compare(ours + 3, baseline, torch.tensor([0])).tolist() == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--tokens", "9k"], "needs a text"), (["--formats", "int3"], "unknown format"), (["--text", "."], "cannot read")],
)
def test_bad_input(bench, flags, message):
    with pytest.raises(StartupError, match=message):
        bench(*flags)
