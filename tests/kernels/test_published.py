"""Block formats and reordered inputs: their products on every back end."""

from dataclasses import replace

import pytest
import torch

from backends import BACKENDS, NATIVE, ON_GPU, open_backend
from spillgate.engine.startup.backends import run_check
from spillgate.kernels.blocks import BLOCK_FORMATS, GGUF_FORMATS, NVFP4, Blocks
from spillgate.kernels.checks import Rig
from spillgate.kernels.quantized import QuantFormat
from spillgate.kernels.shapes import Shapes
from spillgate.kernels.tracing import trace

REORDERED = QuantFormat(4, 128, reordered=True)
Q4_K, Q6_K = GGUF_FORMATS["Q4_K"], GGUF_FORMATS["Q6_K"]
WIDTH = 768
SHAPES = Shapes(
    dtype=torch.float32, inputs=WIDTH, outputs=45, heads=1, kv_heads=1, head_size=32, vocab_size=1, page_size=4
)


def holds(backend, forms, rows, **changes):
    shapes = replace(SHAPES, published=tuple(forms), runs=((0, rows),), **changes)
    run_check("published", *open_backend(backend, shapes), shapes)


@pytest.mark.parametrize(("rows", "outputs"), [(1, 290), (7, 45), (29, 290), (101, 45)])
@pytest.mark.parametrize("backend", NATIVE)
def test_every_format_on_a_cpu(backend, rows, outputs):
    holds(backend, BLOCK_FORMATS, rows, outputs=outputs, inputs=512)
    holds(backend, [REORDERED, Q4_K.cut_at(32), Q6_K.cut_at(128)], rows, outputs=outputs, inputs=384)


@pytest.mark.parametrize("form", [*BLOCK_FORMATS, REORDERED], ids=lambda form: form.name)
def test_every_format_in_triton(form):
    holds("triton-cpu", [form], 3, inputs=256 if form.bits == 4 else 512, padding=1)


@pytest.mark.parametrize("backend", [each for each in BACKENDS if each not in NATIVE])
def test_parts_in_16_bits(backend):
    holds(backend, [NVFP4, replace(REORDERED, group=32), Q6_K.cut_at(32)], 4, inputs=96, dtype=torch.bfloat16)


@pytest.mark.parametrize("rows", [1, 40, 300, 1100])
@pytest.mark.parametrize("backend", ON_GPU[:1])
def test_every_format_on_a_gpu(backend, rows):
    holds(backend, [*BLOCK_FORMATS, REORDERED], rows, inputs=2048, outputs=256, dtype=torch.bfloat16)


def times(kernels, x, matrix):
    out = torch.empty(len(x), matrix.outputs)
    kernels.linear(out, x, matrix, None, torch.tensor([len(x)], dtype=torch.int32))
    return out


@pytest.mark.parametrize("backend", NATIVE)
def test_no_bit_of_a_row_depends_on_its_batch_and_a_nan_stays_in_its_own(backend):
    kernels, device = open_backend(backend, SHAPES)
    rig = Rig(kernels, SHAPES, torch.float32, device.torch_device, None)
    x = rig.floats(41, WIDTH)
    x[7, 300] = torch.nan
    for form in *BLOCK_FORMATS, REORDERED:
        matrix = rig.matrix(45, WIDTH, form=form)
        together = times(kernels, x, matrix)
        assert torch.equal(torch.cat([times(kernels, x[a:b], matrix) for a, b in ((0, 1), (1, 7))]), together[:7])
        assert together[7].isnan().all() and together[8:].isfinite().all()


@pytest.mark.parametrize("backend", NATIVE)
def test_the_largest_sums_do_not_overflow(backend):
    kernels, x = open_backend(backend, SHAPES)[0], torch.tensor([[1.0], [-1.0]]).repeat(1, WIDTH)
    for form in BLOCK_FORMATS:
        top = max(range(16), key=form.table.__getitem__) if form.table else 0x7E if form.is_float else 2**form.bits - 1
        extremes = Blocks.from_codes(
            replace(form, block=0, has_mins=False, group=32, scale_dtype=torch.half),
            torch.tensor([[top], [0]], dtype=torch.uint8).repeat(1, WIDTH),
            torch.ones(2, WIDTH // 32).half(),
        )
        weight = Blocks.random(form, (2, WIDTH), 0.1, torch.Generator())
        weight = replace(weight, data=extremes.data, tops=extremes.tops)
        matrix = kernels.take_stack(torch.empty, 1, 2, WIDTH, form)[0]
        kernels.pack_blocks(matrix, weight)
        torch.testing.assert_close(times(kernels, x, matrix), x @ weight.dequantize().T, rtol=1e-4, atol=1e-4)


def test_scratch_can_be_sized_while_a_step_is_traced():
    kernels, _ = open_backend("triton-cpu", SHAPES)
    form = replace(GGUF_FORMATS["IQ4_XS"], name="never described yet")
    matrix = kernels.take_stack(torch.empty, 1, 64, WIDTH, form)[0]
    assert trace(kernels, lambda traced: traced.product_scratch(5, WIDTH, matrix, torch.half)) == []
