"""DeepSeek-V4's kernels against the reference, whose steps are unfused, and the rows' bytes against their rules."""

from dataclasses import replace

import pytest
import torch

from backends import BACKENDS, NATIVE, open_backend
from spillgate.engine.startup.backends import run_check
from spillgate.kernels.checks import MismatchError
from spillgate.kernels.checks.compressed import needed
from spillgate.kernels.compressed import Attending, Compressor, RowCell
from spillgate.kernels.formats import Encoding
from spillgate.kernels.reference import ReferenceKernels
from spillgate.kernels.shapes import CompressedShape, Shapes
from spillgate.kernels.types import Batch, PagedState, Rotary, Rows

BACKENDS = [each for each in BACKENDS if "flashinfer" not in str(each)]
V41 = Shapes(
    dtype=torch.bfloat16,
    inputs=72,
    outputs=1,
    heads=1,
    kv_heads=1,
    head_size=16,
    vocab_size=1,
    page_size=16,
    runs=((0, 1), (150, 2)),
    padding=1,
    compressed=CompressedShape(
        heads=5,
        size=96,
        rotated=16,
        window=130,
        ratios=(2,),
        index_heads=3,
        index_size=64,
        picks=20,
        candidates=7,
        block_size=8,
        encodings=(Encoding.MXFP8, Encoding.NVFP4, Encoding.MXFP4),
    ),
)
V4 = replace(
    V41,
    dtype=torch.float32,
    page_size=4,
    runs=((0, 1), (62, 3)),
    compressed=CompressedShape(
        heads=18,
        size=22,
        rotated=6,
        window=5,
        ratios=(4,),
        dense_ratios=(8,),
        overlaps=True,
        index_heads=2,
        index_size=10,
        picks=3,
        streams=3,
    ),
)
CACHED = ["store_rows", "compress", "score_entries", "pick_entries", "attend_compressed"]


def varied(shapes, runs, **changes):
    return replace(shapes, runs=runs, compressed=replace(shapes.compressed, **changes))


@pytest.mark.parametrize("name", needed(V41))
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_kernel(backend, name):
    run_check(name, *open_backend(backend, V41), V41)


@pytest.mark.parametrize("name", ["compress", "score_entries", "attend_compressed", "store_rows", "weigh_streams"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_overlap_plain_rows_and_odd_sizes(backend, name):
    run_check(name, *open_backend(backend, V4), V4)


@pytest.mark.parametrize("name", ["score_entries", "pick_entries"])
@pytest.mark.parametrize("backend", NATIVE)
def test_a_context_of_several_parts(backend, name):
    shapes = varied(V41, ((0, 1), (4202, 2)), candidates=140)
    run_check(name, *open_backend(backend, shapes), shapes)


@pytest.mark.parametrize("name", CACHED)
@pytest.mark.parametrize("backend", NATIVE)
def test_prompts_in_eight_bits(backend, name):
    shapes = varied(V4, ((3, 21), (0, 18)), size=64, index_size=32, ratios=(1, 4), encodings=(Encoding.MXFP8,) * 3)
    run_check(name, *open_backend(backend, shapes), shapes)


@pytest.mark.parametrize("name", needed(V41))
def test_a_kernel_that_does_nothing_fails_its_check(name):
    kernels, device = open_backend(NATIVE[0], V41)
    setattr(
        kernels, {"project_groups": "linear_heads", "hash_routing": "look_up_tokens"}.get(name, name), lambda *_: None
    )
    with pytest.raises(MismatchError, match=name):
        run_check(name, kernels, device, V41)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def run_of(start, end):
    rows = end - start
    return Batch(Rows(ints([rows]), ints([0] * rows), ints(range(start, end))), ints([0] * rows), ints([0, rows]))


def empty_cache(cell, pages):
    return cell.view(torch.zeros(pages, cell.nbytes, dtype=torch.uint8), ints([0, pages]), ints(range(pages)))


def nibbles(x):
    """The nearest e2m1, even codes first so that they win ties; the even channel is the low half of a byte."""
    codes, sizes = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7]), torch.tensor([0, 1, 2, 4, 0.5, 1.5, 3, 6])
    picked = (codes[(x.abs()[..., None] - sizes).abs().argmin(-1)] + 8 * x.signbit()).flatten()
    return (picked[::2] + 16 * picked[1::2]).byte()


@pytest.mark.parametrize(
    ("encoding", "size", "nbytes"), [(Encoding.MXFP8, 512, 528), (Encoding.NVFP4, 512, 288), (Encoding.MXFP4, 128, 68)]
)
def test_a_row_has_the_bytes_that_the_model_was_trained_with(encoding, size, nbytes):
    x = torch.randn(1, size, generator=torch.Generator().manual_seed(0)).bfloat16().float()  # with ties
    x[0, :32], x[0, 32:64] = 0, x[0, 32:64] * 1e4
    blocks = x.view(-1, 16 if encoding is Encoding.NVFP4 else 32)
    peaks = blocks.abs().amax(1, keepdim=True)
    if encoding is Encoding.NVFP4:
        scales = (peaks / 6).clamp(2**-9, 448).to(torch.float8_e4m3fn)
        codes, scales = nibbles(blocks / scales.float()), scales.view(torch.uint8)
    elif encoding is Encoding.MXFP8:
        powers = (peaks.clamp(min=1e-4) / 448).log2().ceil()
        codes, scales = (blocks / 2**powers).to(torch.float8_e4m3fn).view(torch.uint8), powers + 127
    else:
        powers = (peaks.clamp(min=6 * 2**-126) / 6).log2().ceil()
        codes, scales = nibbles(blocks / 2**powers), powers + 127
    cell = RowCell(size, 1, 16, torch.bfloat16, encoding)
    ReferenceKernels().store_rows(x, None, None, cache := empty_cache(cell, 1), run_of(0, 1))
    assert cell.nbytes == 16 * nbytes
    assert cache.kv.keys[0, 0, 0].tolist() == codes.flatten().tolist()
    assert cache.kv.key_scales[0, 0, 0].tolist() == scales.flatten().tolist()


@pytest.mark.parametrize("backend", NATIVE)
def test_results_do_not_depend_on_chunks_to_the_bit(backend):
    kernels, generator, length = open_backend(backend, V4)[0], torch.Generator().manual_seed(0), 70
    shapes = (length, 64), (length, 256), (length, 20, 64), (4, 128), (20,), (8,)
    rows, projected, queries, bias, sinks, frequencies = (torch.randn(each, generator=generator) for each in shapes)
    how = Attending(Rotary(frequencies, 1.0), 0.125, sinks, 60, 1e-6)

    def attended(chunk):
        window = empty_cache(RowCell(64, 1, 16, torch.float32, Encoding.MXFP8), 5)
        entries = empty_cache(RowCell(64, 4, 16, torch.float32), 5)
        state, out = torch.empty(1, 2, 3, 64), torch.empty_like(queries)
        for start in range(0, length, chunk):
            run = slice(start, end := min(start + chunk, length))
            batch, made = run_of(start, end), torch.empty(end - start, 64)
            paged = PagedState(state, state, ints([0 if start else -1]), ints([-1] * (end - start - 1) + [0]))
            kernels.compress(made, projected[run], Compressor(4, bias, overlaps=True), paged, batch)
            kernels.store_rows(made, None, how.rotary, entries, batch)
            kernels.store_rows(rows[run], None, how.rotary, window, batch)
            kernels.attend_compressed(out[run], None, queries[run], how, window, entries, None, batch, None)
        return out

    whole = attended(length)
    assert all(torch.equal(attended(chunk), whole) for chunk in (1, 3, 17))
