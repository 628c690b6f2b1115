"""One suite holds every back end to the reference."""

from dataclasses import replace

import pytest
import torch

from backends import BACKENDS, NATIVE, open_backend
from spillgate.engine.startup.backends import run_check
from spillgate.kernels.checks import CHECKS, MismatchError
from spillgate.kernels.formats import QUANTIZED
from spillgate.kernels.shapes import Shapes

USUAL = Shapes(
    dtype=torch.bfloat16, inputs=128, outputs=256, heads=4, kv_heads=2, head_size=64, vocab_size=1024, page_size=16
)
# Nothing here is a multiple of a vector, a panel or a tile.
RAGGED = Shapes(
    dtype=torch.float32,
    inputs=75,
    outputs=141,
    heads=6,
    kv_heads=2,
    head_size=20,
    vocab_size=333,
    page_size=4,
    qk_norm=False,
    runs=((63, 2), (0, 37), (128, 1)),
)
USUAL, RAGGED = (replace(each, weight_bits=(16, 8, 4)) for each in (USUAL, RAGGED))
SHAPES = {"bf16": USUAL, "fp16": replace(USUAL, dtype=torch.float16), "ragged": RAGGED}
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def holds(backend, name, shapes):
    kernels, device = open_backend(backend, shapes)
    run_check(name, kernels, device, shapes)


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_kernel(backend, name, shapes):
    holds(backend, name, SHAPES[shapes])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("backend", NATIVE)
def test_linear_with_every_tile_height_and_several_passes(backend, dtype):
    bits = RAGGED.weight_bits if dtype == torch.float32 else (16,)
    for rows in [*range(1, 27), 97, 200]:
        holds(backend, "linear", replace(RAGGED, dtype=dtype, inputs=1150, weight_bits=bits, runs=((0, rows),)))


@pytest.mark.parametrize("name", ["group_by_expert", "grouped_linear"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_experts_with_many_rows(backend, name):
    holds(backend, name, replace(RAGGED, runs=((0, 350),)))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "page_size", "runs"),
    [
        (2, 2, 128, 32, ((0, 130),)),
        (7, 1, 64, 16, ((1100, 1), (3, 1), (700, 3))),
        (3, 1, 80, 1, ((64, 1), (63, 1), (0, 1))),
        (4, 1, 256, 128, ((250, 20),)),
    ],
    ids=["prefill", "long-decode", "block-edges", "wide"],
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_attention_shapes(backend, heads, kv_heads, head_size, page_size, runs):
    shapes = replace(USUAL, heads=heads, kv_heads=kv_heads, head_size=head_size, page_size=page_size, runs=runs)
    holds(backend, "attend", shapes)


FORMAT_SHAPES = {
    "usual": replace(USUAL, heads=2, kv_heads=1, runs=((150, 1), (60, 5))),
    "ragged": replace(RAGGED, head_size=96, page_size=1, runs=((63, 2), (0, 3))),
    "narrow": replace(RAGGED, dtype=torch.float16, heads=1, kv_heads=1, head_size=80, runs=((30, 4),)),
}


@pytest.mark.parametrize(
    ("format", "shapes"),
    [(name, key) for name in QUANTIZED for key in FORMAT_SHAPES if (name, key) != ("mxfp8", "narrow")],
)
@pytest.mark.parametrize("name", ["rope_and_cache", "attend"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_kv_format(backend, name, format, shapes):
    holds(backend, name, replace(FORMAT_SHAPES[shapes], kv_format=QUANTIZED[format]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_replay_with_quantized_kv(backend):
    holds(backend, "replay", replace(FORMAT_SHAPES["narrow"], kv_format=QUANTIZED["fp8"], head_size=16))


@pytest.mark.parametrize("name", CHECKS)
def test_a_kernel_that_does_nothing_fails_its_check(name):
    kernels, device = open_backend(NATIVE[0], USUAL)
    setattr(kernels, "record" if name == "replay" else name, lambda *_: lambda: None)
    with pytest.raises(MismatchError, match=name):
        run_check(name, kernels, device, USUAL)
