"""Quantized weights: how they are rounded, what is kept exactly, and how the engine serves them."""

import json
import math
import shutil
from dataclasses import replace

import pytest
import torch

from backends import BACKENDS, NATIVE, open_backend
from given_weights import Published
from spillgate.engine import Request, SamplingParams, StartupError
from spillgate.engine.config import EngineConfig
from spillgate.engine.devices import open_device
from spillgate.engine.devices.arena import Arena
from spillgate.engine.models.weights import Weights
from spillgate.engine.startup.loading import expects_quantized, load
from spillgate.kernels.quantized import QuantFormat, Quantized, quantize
from spillgate.kernels.shapes import Shapes
from spillgate.kernels.slots import HEADER_WORDS
from spillgate.kernels.types import Rows
from tiny import logprobs_of, random_prompt, run, save_tiny_model

SHAPES = Shapes(
    dtype=torch.float32, inputs=64, outputs=64, heads=1, kv_heads=1, head_size=32, vocab_size=9, page_size=4
)
WIDTH = 384


def random_codes(bits, group, rows=21):
    codes = torch.randint(2**bits, (rows, WIDTH), dtype=torch.uint8)
    scales = torch.randn(rows, WIDTH // group) / 2**bits
    zeros = torch.randint_like(scales, 16).byte() if bits == 4 else torch.full_like(scales, 128).byte()
    return Quantized(bits, codes, scales, zeros)


class Bench:
    """Packs modules into one matrix, as a model would."""

    def __init__(self, backend, checkpoint=None, bits=None):
        self.kernels, device = open_backend(backend, SHAPES)
        self.device = device.torch_device
        if checkpoint:
            self.weights = Weights(Arena(device.allocate(2**20)), self.kernels, torch.float32, checkpoint, bits=bits)
            self.matrix = self.weights.matrix(dict.fromkeys(checkpoint.modules, 21), WIDTH)

    def unpacked(self):
        order = torch.arange(self.matrix.outputs, dtype=torch.int32, device=self.device)
        slot_table = torch.cat([order.new_zeros(HEADER_WORDS), order])[None]
        out = torch.empty(len(order), WIDTH, device=self.device)
        self.kernels.embed(out, self.matrix, slot_table, Rows(order[-1:] + 1, order * 0, order))
        return out.cpu()

    def times(self, x):
        out, live = torch.empty(len(x), self.matrix.outputs, device=self.device), torch.tensor([len(x)]).int()
        self.kernels.linear(out, x.to(self.device), self.matrix, None, live.to(self.device))
        return out.cpu()


def relative_error(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("forms", "kept"),
    [
        ([(4, 128)], QuantFormat(4, 128)),
        ([(4, 96), (4, WIDTH)], QuantFormat(4, 96)),
        ([(8, WIDTH)], QuantFormat(8, WIDTH)),
        ([(4, 64), (8, 96)], QuantFormat(8, 32)),
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
def test_published_codes_are_kept_exactly(backend, forms, kept):
    parts = [random_codes(*form) for form in forms]
    bench = Bench(backend, Published(**{f"part{at}": (part.bits, part) for at, part in enumerate(parts)}), bits=8)
    weight, x = torch.cat([part.dequantize() for part in parts]), torch.randn(5, WIDTH)
    assert list(bench.weights.forms) == [kept]
    assert torch.equal(bench.unpacked(), weight)
    assert relative_error(bench.times(x), x @ weight.T) < 0.008  # the inputs may be rounded to 8 bits


@pytest.mark.parametrize(("stored", "asked", "bits"), [(8, None, 8), (4, 8, 4), (8, 4, 4), (None, 4, 4), (None, 8, 8)])
def test_floats_get_the_fewer_of_their_published_bits_and_those_asked_for(stored, asked, bits):
    weight = torch.randn(21, WIDTH)
    bench = Bench(NATIVE[0], Published(module=(stored, weight)), bits=asked)
    assert [form.bits for form in bench.weights.forms] == [bits]
    assert 0 < relative_error(bench.unpacked(), weight) < {4: 0.079, 8: 0.007}[bits]


@pytest.mark.parametrize("backend", [NATIVE[0], *BACKENDS[len(NATIVE) :]])
def test_fp8_at_load_is_fp8_where_the_kernels_have_it_and_then_names_other_pages(llama, backend):
    weight, (kernels, device) = torch.randn(32, 128) * torch.arange(32.0)[:, None], open_backend(backend, SHAPES)

    def loaded(quantization):
        config = EngineConfig(model=str(llama[0]), quantization=quantization)
        build, checkpoint = lambda weights: weights.matrix({"up": 32}, 128), Published(up=(None, weight))
        return load(build, llama[0], config, device, kernels, torch.float32, convert=lambda _: checkpoint)

    fp8, bench = loaded("fp8"), Bench(backend)
    assert fp8.quantization == ("fp8" if kernels.keeps_fp8 else "int8")
    assert (fp8.label == loaded("int8").label) != kernels.keeps_fp8
    bench.matrix, x = fp8.model, torch.randn(2, 128)
    assert 0 < relative_error(bench.times(x), x @ weight.T) < 0.04  # three bits of mantissa


def test_a_later_layer_may_have_a_finer_group(llama):
    parts = {f"layers.{layer}.up": random_codes(4, group) for layer, group in enumerate([128, 64])}
    checkpoint, bench = Published(**{name: (4, part) for name, part in parts.items()}), Bench(NATIVE[0])

    def build(weights):
        return [weights.matrix({name: 21}, WIDTH) for name in parts]

    config, device = EngineConfig(model=str(llama[0])), open_device("cpu")
    loaded = load(build, llama[0], config, device, bench.kernels, torch.float32, convert=lambda _: checkpoint)
    for matrix, part in zip(loaded.model, parts.values(), strict=True):
        bench.matrix = matrix
        assert torch.equal(bench.unpacked(), part.dequantize())


@pytest.mark.parametrize("form", [QuantFormat(4, 32), QuantFormat(4, 96), QuantFormat(8, 128)], ids=str)
@pytest.mark.parametrize("backend", NATIVE)
def test_the_native_quantizer_agrees_with_torchs(backend, form):
    weight = torch.randn(64, WIDTH).pow(3).bfloat16()
    weight[0], weight[1], weight[2] = 0, weight[1].abs(), -0.5
    ours, theirs = open_backend(backend, SHAPES)[0].quantize(weight, form), quantize(weight, form)
    assert torch.equal(ours.zeros, theirs.zeros) and (ours.codes != theirs.codes).float().mean() < 0.01
    errors = [(each.dequantize() - weight).square().sum(1) for each in (ours, theirs)]
    torch.testing.assert_close(*errors, rtol=1e-3, atol=1e-9)
    assert errors[0][0] == 0 and errors[0][2] < 1e-9


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("backend", NATIVE)
def test_a_row_does_not_depend_on_its_batch(backend, bits):
    bench, x = Bench(backend, Published(module=(bits, random_codes(bits, 64)))), torch.randn(203, WIDTH)
    x[7], x[8, 40] = 0, torch.nan
    together = bench.times(x)
    assert not together[7].any() and together[8].isnan().all()
    for size in 1, 2, 3, 7, 50:
        assert torch.equal(torch.cat([bench.times(rows) for rows in x[9:].split(size)]), together[9:])


def prompt_scores(engine, prompt):
    request = Request(id="", prompt=prompt, sampling=SamplingParams(max_tokens=0, prompt_logprobs=0))
    return torch.tensor([score.logprob for score in run(engine, request)["", 0][0].prefill.logprobs])


@torch.no_grad()
def round_weights(model, bits):
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not name.endswith(("gate.weight", "router.weight")):
            wide = bits == 8 or "embed_tokens" in name or "lm_head" in name
            form = QuantFormat(8, math.gcd(weight.shape[-1], 128)) if wide else QuantFormat(4, 32)
            rounded = quantize(weight.flatten(0, -2), form)
            rounded = rounded if wide else replace(rounded, scales=rounded.scales.bfloat16().float())
            weight.copy_(rounded.dequantize().view_as(weight))


@pytest.mark.parametrize(
    ("family", "bits", "shrinks"), [("llama", 8, 3.6), ("llama", 4, 5), ("granitemoe", 4, 5.5), ("qwen3_moe", 8, 3.4)]
)
def test_a_quantized_model_is_transformers_with_rounded_weights(start, tmp_path, family, bits, shrinks):
    sizes = {"intermediate_size": 96, "moe_intermediate_size": 32, "attention_multiplier": 0.25}
    model = save_tiny_model(tmp_path, family, **sizes, tie_word_embeddings=family == "granitemoe")
    exact, native = (
        start(tmp_path, quantization=f"int{bits}", attention_backend=name) for name in ("reference", "auto")
    )
    assert native.info.backend.startswith("cpu-") and f"int{bits}" in native.info.quantization
    assert exact.info.memory["weights"] * shrinks < 4 * model.num_parameters()

    prompt = random_prompt(0, 100)
    unrounded = logprobs_of(model, prompt)[range(len(prompt) - 1), prompt[1:]]
    round_weights(model, bits)
    wanted = logprobs_of(model, prompt)[range(len(prompt) - 1), prompt[1:]]
    assert (prompt_scores(exact, prompt) - wanted).abs().max() < 1e-4
    # The native kernels round their inputs too. That costs about as much as 8-bit weights do, and far less than 4-bit.
    cost = (prompt_scores(native, prompt) - wanted).abs().median() / (unrounded - wanted).abs().median()
    assert cost < {8: 2, 4: 0.25}[bits]


def test_a_width_that_no_group_divides_stays_unquantized(start, caplog):
    assert start(quantization="int8").info.quantization == "87% int8, 13% float32"
    assert "model.layers.0.mlp.down_proj and 1 more" in caplog.text


def test_stored_pages_serve_only_the_same_quantization(start, tmp_path):
    tiers = {"kv_offloading_size": 0.01, "kv_disk_dir": str(tmp_path), "kv_disk_size": 0.01}
    request = Request(id="", prompt=random_prompt(0, 40), sampling=SamplingParams(max_tokens=1))
    cached = []
    for name in None, "int8", "int4", "int8":
        with start(quantization=name, **tiers) as engine:
            cached.append(run(engine, request)["", 0][0].prefill.cached_tokens)
    assert cached == [0, 0, 0, 32]


def test_a_drafters_stored_pages_follow_its_own_quantization(start, drafters, tmp_path):
    tiers = {"kv_offloading_size": 0.01, "kv_disk_dir": str(tmp_path), "kv_disk_size": 0.01}
    settings, stored = drafters.settings("eagle3"), []
    for name in "none", "none", "int8":
        drafting = settings["speculative_config"] | {"quantization": name}
        with start(**settings | tiers | {"speculative_config": drafting}) as engine:
            engine.generate([[5] * 40], SamplingParams(max_tokens=1))
        stored.append(sum(len(path.name) == 64 for path in tmp_path.glob("*/*")))
    assert 0 < stored[0] == stored[1] < stored[2]


def test_vllms_name_must_be_the_checkpoints_scheme(start, llama, tmp_path):
    with pytest.raises(StartupError, match=r"awq is for .* is not quantized; use int8 or int4"):
        start(quantization="awq")
    assert expects_quantized(llama[0], EngineConfig(model="", quantization="fp8"))
    path = shutil.copytree(llama[0], tmp_path / "model") / "config.json"
    scheme = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    path.write_text(json.dumps(json.loads(path.read_text()) | scheme))
    config = EngineConfig(model="")
    assert all(expects_quantized(path.parent, replace(config, quantization=name)) for name in (None, "gptq_marlin"))
    with pytest.raises(StartupError, match="is quantized with gptq"):
        expects_quantized(path.parent, replace(config, quantization="fp8"))
