"""The quantized KV formats: every back end against the reference, and the encodings against known answers."""

from dataclasses import replace

import pytest
import torch

from backends import BACKENDS, NATIVE, open_backend
from spillgate.engine.startup.backends import run_check
from spillgate.kernels.checks import MismatchError, Rig
from spillgate.kernels.formats import QUANTIZED
from spillgate.kernels.reference import encodings, layers
from spillgate.kernels.shapes import Shapes
from spillgate.kernels.types import Rotary

SHAPES = Shapes(
    dtype=torch.float32, inputs=16, outputs=16, heads=1, kv_heads=1, head_size=32, vocab_size=9, page_size=16
)
E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()  # every magnitude


def store_values(backend, name, values):
    """The codes and scales that a back end makes of [rows, 32] values, and what its attention reads back."""
    shapes = replace(SHAPES, kv_format=QUANTIZED[name], runs=((0, 1),) * len(values), padding=0)
    kernels, device = open_backend(backend, replace(shapes, dtype=torch.float16))
    rig = Rig(kernels, shapes, torch.float32, device.torch_device, None)
    kv, batch, qkv, out = rig.cache(), rig.batch(shapes.runs), rig.buffer(3, 32), rig.buffer(1, 32)
    qkv[:, 2] = values
    kernels.rope_and_cache(qkv, None, None, Rotary(rig.floats(16), 1), kv, batch)
    kernels.attend(out, qkv[:, :1], kv, batch, 1, rig.scratch(kernels.attention_scratch(*out.shape)))
    pages = kv.pages[: len(values)]
    return kv.values[pages, 0, 0].cpu(), kv.value_scales[pages, 0, 0].cpu(), out[:, 0].cpu()


@pytest.mark.parametrize(("name", "scale"), [("fp8", [0, 0, 0, 0x3E]), ("mxfp8", [124])])
@pytest.mark.parametrize("backend", ["reference", *BACKENDS])
def test_eight_bits_round_as_torch_does(backend, name, scale):
    """At every code, every tie, and the floats on both sides of a tie. Each row's 448 makes its scale 1/8."""
    ties = (E4M3[1:] + E4M3[:-1]) / 2
    numbers = torch.cat([E4M3, -ties, ties.nextafter(E4M3[1:]), -ties.nextafter(E4M3[:-1]), -E4M3[-22:]])
    rows = torch.cat([numbers.view(-1, 31), torch.full((17, 1), 448)], 1)
    codes, scales, read = store_values(backend, name, rows / 8)
    wanted = rows.to(torch.float8_e4m3fn)
    assert torch.equal(codes, wanted.view(torch.uint8))
    assert scales.tolist() == [scale] * 17
    assert torch.equal(read, wanted.float() / 8)


@pytest.mark.parametrize("backend", ["reference", *BACKENDS])
def test_four_bits_round_ties_to_even_and_choose_the_best_scale(backend):
    """Values on the grid hold a block's scale at 1, so that one tie beside them stays a tie."""
    grid, grid_codes = (
        [6, -6, 6, 6, 6, 4, -4, 3, -3, 2, 1.5, 1, -0.5, 0.5, 0],
        [7, 15, 7, 7, 7, 6, 14, 5, 13, 4, 3, 2, 9, 1, 0],
    )
    ties = {0.25: 0, -0.75: 10, 1.25: 2, 1.75: 4, -2.5: 12, 3.5: 6, 5: 6}
    blocks = [[*grid, tie] for tie in ties] + [[4, 3] * 8, [0] * 16, [1e6] * 16]
    wanted = [[*grid_codes, code] for code in ties.values()] + [[6, 5] * 8, [0] * 16, [7] * 16]
    codes, scales, read = store_values(backend, "nvfp4", torch.tensor(blocks).view(-1, 32))
    assert scales.flatten().tolist() == [0x38] * 8 + [1, 126]
    assert torch.stack([codes & 15, codes >> 4], -1).view(-1, 16).tolist() == wanted
    assert read.view(-1, 16)[:, -1].tolist() == [0, -1, 1, 2, -2, 4, 4, 3, 0, 6 * 448]


@pytest.mark.parametrize("name", ["fp8", "mxfp8"])
@pytest.mark.parametrize("backend", ["reference", *BACKENDS])
def test_eight_bits_keep_zeros_and_saturate(backend, name):
    read = store_values(backend, name, torch.tensor([[0.0] * 32, [-1e30] * 32]))[2]
    assert read.tolist() == [[0] * 32, [-57344] * 32]


def test_sizes():
    sizes = {name: each.page_bytes((16,), 256) // 16 for name, each in QUANTIZED.items()}  # of 512 values
    assert sizes == {"fp8": 520, "mxfp8": 528, "k8v4": 404, "nvfp4": 288}


@pytest.mark.parametrize(("size", "spread"), [(16, 16), (128, 128), (80, 16), (96, 32)])
def test_mixing_keeps_products_and_spreads_a_channel_evenly(size, spread):
    matrix = encodings.hadamard(torch.eye(size))
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(size))
    assert matrix.count_nonzero(1).tolist() == [spread] * size


def check_store_with(monkeypatch, name, encode):
    """Hold the C++ kernel to a reference that encodes in another way."""
    shapes = replace(SHAPES, kv_format=QUANTIZED[name])
    monkeypatch.setattr(layers, "encode", encode)
    run_check("rope_and_cache", *open_backend(NATIVE[0], shapes), shapes)


@pytest.mark.parametrize("name", QUANTIZED)
def test_the_check_allows_roundings_that_fall_the_other_way(monkeypatch, name):
    tipped = []

    def jittered(encoding, rows):
        noise = torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))
        codes, scales = encodings.encode(encoding, rows * (1 + 1e-3 * noise))
        tipped.append(not torch.equal(codes, encodings.encode(encoding, rows)[0]))
        return codes, scales

    check_store_with(monkeypatch, name, jittered)
    assert any(tipped)


def one_wrong_row(codes, scales):
    codes[3] = codes[4]
    return codes, scales


def one_wrong_scale(codes, scales):
    scales[3, 0, -1] += 4
    return codes, scales


@pytest.mark.parametrize("fault", [one_wrong_row, one_wrong_scale, lambda codes, scales: (codes & 0xFE, scales)])
@pytest.mark.parametrize("name", QUANTIZED)
def test_the_check_catches_a_wrong_encoder(monkeypatch, name, fault):
    with pytest.raises(MismatchError):
        check_store_with(monkeypatch, name, lambda *given: fault(*encodings.encode(*given)))
