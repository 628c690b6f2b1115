"""Quantized KV through the whole engine."""

import pytest
import torch

from spillgate.engine import Request, SamplingParams, StartupError
from spillgate.engine.models.cache_layout import PageLayout
from spillgate.engine.startup import calibration
from spillgate.kernels.formats import QUANTIZED, Encoding
from spillgate.kernels.reference.encodings import decode, encode, hadamard
from tiny import logprobs_of, random_prompt, run, save_tiny_model

PROMPT = random_prompt(0, 200)


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    """A model whose keys have a large mean in the channels that RoPE turns slowest, as real ones do."""
    folder = tmp_path_factory.mktemp("biased")
    model = save_tiny_model(folder, "qwen2", head_dim=32, rope_parameters={"rope_type": "default", "rope_theta": 1e8})
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.data.view(2, 2, 16)[..., -3:] += 30
    model.save_pretrained(folder)
    return folder, model


def logprob_error(engine, model):
    request = Request(id="", prompt=PROMPT, sampling=SamplingParams(max_tokens=0, prompt_logprobs=0))
    ours = torch.tensor([score.logprob for score in run(engine, request)["", 0][0].prefill.logprobs])
    return (ours - logprobs_of(model, PROMPT[:-1])[range(len(ours)), PROMPT[1:]]).abs().mean()


def test_fewer_bits_hold_more_tokens_and_stay_near_transformers(start, biased):
    """Against logprobs that spread by about 1. A page of this model holds 64 keys, and as many values."""
    errors = []
    for name, row_bytes in ("fp8_e4m3", 72), ("mxfp8", 66), ("k8v4", 54), ("nvfp4", 36):
        engine = start(biased[0], kv_cache_dtype=name, kv_cache_memory_bytes=2**20)
        assert engine.info.num_blocks == 2**20 // (64 * row_bytes)
        errors.append(logprob_error(engine, biased[1]))
    assert 0 < max(errors[:2]) < errors[2] < errors[3] < 0.25
    assert max(errors[:2]) < 0.07


def test_centering_removes_the_error_that_a_mean_causes(start, biased, monkeypatch):
    centered = logprob_error(start(biased[0], kv_cache_dtype="nvfp4"), biased[1])
    monkeypatch.setattr(calibration, "_mean_key", lambda *_: torch.zeros(2, 2, 32))
    assert logprob_error(start(biased[0], kv_cache_dtype="nvfp4"), biased[1]) > 2 * centered


@pytest.mark.parametrize("encoding", [Encoding.FP8, Encoding.MXFP8, Encoding.NVFP4], ids=lambda each: each.name)
def test_the_center_puts_the_first_key_on_the_grid(encoding):
    centers, first = torch.randn(2, 50, 64, generator=torch.Generator().manual_seed(0))

    def error(centers):
        stored = hadamard(first - centers)
        return (decode(encoding, *encode(encoding, stored)) - stored).norm()

    assert error(calibration._spare_first_key(centers, first, encoding)) < error(centers) / 1000


def test_a_page_is_named_by_its_format_and_its_centers():
    layouts = [PageLayout(1, 1, 16, 32, torch.bfloat16, each) for each in QUANTIZED.values()]
    layouts += [PageLayout(1, 1, 16, 32, torch.bfloat16, QUANTIZED["fp8"], torch.full((1, 1, 32), x)) for x in (0.0, 1)]
    assert len({str(layout.describe()) for layout in layouts}) == len(layouts)


def test_a_head_size_that_does_not_fit_is_refused(start):
    with pytest.raises(StartupError, match=r"mxfp8 needs a head size that is a multiple of 32, .* is 16"):
        start(kv_cache_dtype="mxfp8")
