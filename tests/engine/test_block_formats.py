"""Block formats and reordered inputs: how they are fused, cut for ranks and sized."""

from dataclasses import replace

import pytest
import torch

from given_weights import Published
from spillgate.engine import EngineConfig, StartupError
from spillgate.engine.devices import open_device
from spillgate.engine.devices.arena import Arena, measure
from spillgate.engine.models.sharding import RankInfo
from spillgate.engine.models.weights import Weights
from spillgate.engine.startup.loading import load
from spillgate.kernels.blocks import BLOCK_FORMATS, GGUF_FORMATS, MXFP4, MXFP8, NVFP4, Blocks
from spillgate.kernels.cpu.backend import CpuKernels
from spillgate.kernels.quantized import Quantized
from spillgate.kernels.reference import ReferenceKernels
from spillgate.kernels.reference.layers import read_rows

Q4_K, Q6_K = GGUF_FORMATS["Q4_K"], GGUF_FORMATS["Q6_K"]
WIDTH = 768


def published(modules):
    bits = {name: w.form if isinstance(w, Blocks) else getattr(w, "bits", None) for name, w in modules.items()}
    return Published(**{name: (bits[name], weight) for name, weight in modules.items()})


def blocks(form, rows=32, seed=0):
    return Blocks.random(form, (rows, WIDTH), 0.1, torch.Generator().manual_seed(seed))


def reordered(seed):
    generator = torch.Generator().manual_seed(seed)
    codes, zeros = (torch.randint(16, (32, size), generator=generator).byte() for size in (WIDTH, WIDTH // 128))
    scales, order = torch.rand(zeros.shape, generator=generator) / 99, torch.randperm(WIDTH, generator=generator)
    return Quantized(4, codes, scales, zeros, order=order.int())


def values(*parts):
    return torch.cat([part if isinstance(part, torch.Tensor) else part.dequantize() for part in parts])


def fused(*parts, inputs=WIDTH, **options):
    """The weights, and the values of the one matrix that they make of the parts."""
    modules = {f"part{at}": part for at, part in enumerate(parts)}
    blob = Arena(torch.empty(2**20, dtype=torch.uint8))
    weights = Weights(blob, ReferenceKernels(), torch.float32, published(modules), **options)
    return weights, read_rows(weights.matrix(dict.fromkeys(modules, 32), inputs), slice(None))


def test_fused_parts_each_keep_their_format_and_their_own_factor():
    parts = [blocks(form, seed=seed) for seed, form in enumerate([Q4_K, Q4_K, Q6_K, NVFP4, NVFP4])]
    weights, found = fused(*parts, plain := torch.randn(32, WIDTH))
    assert torch.equal(found, values(*parts, plain))
    assert weights.forms == {Q4_K: 64 * WIDTH, Q6_K: 32 * WIDTH, NVFP4: 64 * WIDTH, None: 32 * WIDTH}


def test_experts_of_unlike_formats_are_widened():
    modules = {"experts.0.up": blocks(Q4_K), "experts.1.up": blocks(MXFP4)}
    blob = Arena(torch.empty(2**20, dtype=torch.uint8))
    stack = Weights(blob, ReferenceKernels(), torch.float32, published(modules)).stack(
        [{m: 32} for m in modules], WIDTH
    )
    assert torch.equal(stack.data.flatten(0, 1), values(*modules.values()))


def test_only_formats_of_more_bits_than_were_asked_for_are_rounded():
    assert {form.name for form in fused(blocks(Q4_K), blocks(Q6_K), bits=4)[0].forms} == {"Q4_K", "int4"}
    assert set(fused(blocks(Q6_K), blocks(MXFP8), bits=8)[0].forms) == {Q6_K, MXFP8}


# Bits a weight as published. Q2_K and Q3_K take more here.
SIZES = {"nvfp4": 4.5, "mxfp4": 4.25, "mxfp8": 8.25, "Q8_0": 8.5, "Q4_0": 4.5, "Q5_0": 5.5, "Q4_1": 5, "Q5_1": 6}
SIZES |= {"Q4_K": 4.5, "Q5_K": 5.5, "Q6_K": 6.5625, "IQ4_NL": 4.5, "IQ4_XS": 4.25}


def test_a_format_takes_at_most_3_percent_more_than_its_file():
    kernels, forms = CpuKernels(), {form.name: form for form in BLOCK_FORMATS}
    for name, bits in SIZES.items():
        size = measure(lambda blob, name=name: kernels.take_stack(blob.take, 1, 2048, 2048, forms[name]))
        assert 1 <= 8 * size / 2048**2 / bits < 1.03, name


@pytest.mark.parametrize("form", BLOCK_FORMATS, ids=lambda form: form.name)
@pytest.mark.parametrize(
    ("ranks", "unit"), [(3, 32), (2, 32), (5, 32), (5, 1)], ids=["blocks", "runs", "overlap", "widened"]
)
def test_the_ranks_shares_of_the_inputs_add_up_to_the_matrix(form, ranks, unit):
    weight, total, kept = blocks(form), torch.zeros(32, WIDTH), set()
    for rank in range(ranks):
        share = RankInfo(rank, ranks).cut(WIDTH, unit)
        weights, found = fused(weight, inputs=share)
        total[:, share.start : share.start + share] += found
        kept |= set(weights.forms)
    assert torch.equal(total, weight.dequantize())
    assert [each and each.name for each in kept] == [form.name if unit == 32 else None]


def loaded(llama, modules, build, kernels=None, **settings):
    config, checkpoint = EngineConfig(model=str(llama[0]), **settings), published(modules)
    kernels = kernels or ReferenceKernels()
    return load(build, llama[0], config, open_device("cpu"), kernels, torch.float32, convert=lambda _: checkpoint)


@pytest.mark.parametrize("seeds", [(0, 0), (0, 1)], ids=["one order", "two"])
@pytest.mark.parametrize(("asked", "keyed"), [(None, (8, 128)), ("int4", (4, 32))])
def test_reordered_inputs_stay_in_4_bits_under_the_label_that_stored_pages_have(llama, seeds, asked, keyed):
    modules = {"q": reordered(seeds[0]), "k": reordered(seeds[1])}
    found = loaded(llama, modules, lambda weights: Holder(weights, modules), quantization=asked)
    assert torch.equal(read_rows(found.model.matrix, slice(None)), values(*modules.values()))
    assert found.quantization == "int4" and len(found.model.matrix.parts) == 2 * seeds[1]
    assert found.label.endswith(str([(*keyed, 64 * WIDTH)]))


class Holder:
    def __init__(self, weights, modules):
        self.matrix = weights.matrix(dict.fromkeys(modules, 32), WIDTH)


def test_a_ranks_share_of_reordered_inputs_is_rounded_to_8_bits():
    weights, found = fused(weight := reordered(0), inputs=RankInfo(1, 2).cut(WIDTH, 32))
    assert [form.name for form in weights.forms] == ["int8"]
    torch.testing.assert_close(found, weight.dequantize()[:, WIDTH // 2 :], rtol=0, atol=1e-3)


@pytest.mark.parametrize("weight", [blocks(Q6_K), reordered(0)], ids=["Q6_K", "reordered"])
def test_loading_refuses_a_back_end_that_misreads_a_form(llama, weight):
    kernels = CpuKernels()
    linear = kernels.linear

    def misread(out, x, matrix, *rest):
        linear(out, x, replace(matrix, order=None, form=matrix.form and replace(matrix.form, zero=31)), *rest)

    kernels.linear = misread
    with pytest.raises(StartupError, match="failed its check"):
        loaded(llama, {"q": weight}, lambda weights: Holder(weights, ["q"]), kernels)
