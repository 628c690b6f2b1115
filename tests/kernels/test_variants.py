"""The kernels that only some families need: windows, sinks, gates, MXFP4 and recurrent layers."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from backends import BACKENDS, NATIVE, ON_GPU, open_backend
from spillgate.engine.startup.backends import run_check
from spillgate.kernels.blocks import MXFP4, MXFP8
from spillgate.kernels.checks import VARIANT_CHECKS, MismatchError, Rig, variants
from spillgate.kernels.checks.families import FAMILIES
from spillgate.kernels.formats import QUANTIZED
from spillgate.kernels.shapes import AttentionKind, Shapes
from spillgate.kernels.types import Activation, PagedState, Recurrence, Recurrent, Signals, Softmax

PLAIN = Shapes(
    dtype=torch.bfloat16, inputs=128, outputs=64, heads=2, kv_heads=1, head_size=64, vocab_size=1, page_size=16
)
USUAL = replace(
    PLAIN,
    attentions=(AttentionKind(heads=4, kv_heads=2, head_size=64, rotated=16, window=40),),
    activations=(Activation.tanh_gelu(), Activation.clamped(7), Activation.offset(1.702, 7)),
    gates=True,
    post_norms=True,
    logit_cap=30.0,
    expert_bias=True,
    published=(MXFP4,),
    recurrent=Recurrent(heads=2, key_heads=1, key_size=32, value_size=64, taps=4, delta=False),
    runs=((0, 1), (150, 1), (60, 4), (7, 2)),
)
# Nothing here is a multiple of a vector, a panel or a tile.
RAGGED = replace(
    USUAL,
    dtype=torch.float32,
    inputs=75,
    outputs=45,
    head_size=20,
    page_size=4,
    qk_norm=False,
    weight_bits=(16, 8, 4),
    attentions=(
        AttentionKind(heads=3, kv_heads=1, head_size=20, rotated=6, window=5, sinks=True, cap=30),
        AttentionKind(heads=1, kv_heads=1, head_size=20, rotated=0, sinks=True, bounded=True),
        AttentionKind(heads=1, kv_heads=1, head_size=20, rotated=20, window=33, bounded=True, long=True, shared=True),
        AttentionKind(heads=2, kv_heads=1, head_size=32, rotated=32, axes=True),
        AttentionKind(heads=2, kv_heads=1, head_size=32, rotated=16, axes=True),
        AttentionKind(heads=2, kv_heads=1, head_size=20, rotated=20, interleaved=True, window=8, chunked=True),
        AttentionKind(heads=2, kv_heads=2, head_size=20, value_size=6, rotated=0, ramp=True),
    ),
    recurrent=Recurrent(heads=2, key_heads=2, key_size=10, value_size=21, taps=3, delta=True),
    runs=((63, 2), (0, 19), (128, 1)),
)
SHAPES = {"usual": USUAL, "ragged": RAGGED}
COMPRESSED = variants.needed(FAMILIES["DeepSeek-V4.1-Flash"])  # they have shapes and a file of their own


def holds(backend, name, shapes):
    kernels, device = open_backend(backend, shapes)
    run_check(name, kernels, device, shapes)


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("name", [name for name in VARIANT_CHECKS if name not in COMPRESSED])
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_kernel(backend, name, shapes):
    holds(backend, name, SHAPES[shapes])


def test_start_up_checks_only_what_a_model_needs():
    assert variants.needed(PLAIN) == []
    assert {name for shapes in FAMILIES.values() for name in variants.needed(shapes)} == set(VARIANT_CHECKS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("backend", ON_GPU)
def test_published_sizes(backend, family, dtype):
    shapes = replace(FAMILIES[family], dtype=dtype)
    for name in variants.needed(shapes):
        holds(backend, name, shapes)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("backend", ON_GPU[:1])
def test_a_crowded_step(backend, family):
    """More long runs than a scan has programs for, and one too long to search for its targets at once."""
    runs = (*((100 * each, 17 + each) for each in range(10)), (3000, 1), (5, 16), (40, 700))
    shapes = replace(FAMILIES[family], runs=runs)
    for name in variants.needed(shapes):
        holds(backend, name, shapes)


@pytest.mark.parametrize(("dtype", "common"), [(torch.float16, 0), (torch.bfloat16, 2)], ids=["fine", "alike"])
@pytest.mark.parametrize("backend", [each for each in BACKENDS if each not in NATIVE][:2])
def test_a_chunked_delta_net(backend, dtype, common, monkeypatch):
    """Keys that are alike, as those of a repeated token are, make each row's change depend on all before it."""
    buffer = Rig.buffer
    monkeypatch.setattr(Rig, "buffer", lambda rig, *shape: buffer(rig, *shape) + common * (len(shape) == 1))
    sizes = Recurrent(heads=2, key_heads=1, key_size=20, value_size=21, taps=4, delta=True)
    holds(backend, "recur", replace(PLAIN, dtype=dtype, recurrent=sizes, runs=((0, 1), (3, 140))))


@pytest.mark.parametrize("backend", BACKENDS)
def test_windows_that_hide_whole_blocks_from_some_rows_of_a_long_run(backend):
    kinds = [AttentionKind(heads=1, kv_heads=1, head_size=64, rotated=64, window=size) for size in (1, 64)]
    holds(backend, "attend_variants", replace(PLAIN, attentions=tuple(kinds), runs=((1000, 1), (120, 140))))


@pytest.mark.parametrize("name", ["rotate_variants", "attend_variants"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_quantized_cache(backend, name):
    holds(backend, name, replace(USUAL, kv_format=QUANTIZED["k8v4"], runs=((150, 2),)))


@pytest.mark.parametrize("backend", NATIVE)
def test_microscaled_floats_with_every_tile_height(backend):
    for rows in [*range(3, 12), *range(24, 36), 130]:
        holds(backend, "published", replace(RAGGED, published=(MXFP4, MXFP8), inputs=17 * 32, runs=((0, rows),)))


@pytest.mark.parametrize(
    ("name", "kernel", "dropped"),
    [
        ("attend_variants", "attend", "option"),
        ("activations", "gated_silu", "option"),
        ("expert_bias", "grouped_linear", "option"),
        ("rotate_variants", "rope_and_cache", "all"),
        ("norm_in_place", "add_rms_norm", "all"),
        ("published", "grouped_linear", "all"),
        *((name, name, "all") for name in ("gate", "convolve", "recur", "gated_norm")),
    ],
)
def test_a_kernel_that_ignores_its_task_fails_its_check(name, kernel, dropped):
    kernels, device = open_backend(NATIVE[0], RAGGED)
    whole = getattr(kernels, kernel)
    setattr(kernels, kernel, lambda *args: whole(*args[:-1]) if dropped == "option" else None)
    with pytest.raises(MismatchError, match=name):
        run_check(name, kernels, device, RAGGED)


def rig_for(backend, shapes):
    return Rig(open_backend(backend, shapes)[0], shapes, torch.float32, torch.device("cpu"), None)


def in_steps(rig, cuts, launch):
    """One sequence's rows, cut into steps: launch(the rows, their batch)."""
    for first, end in pairwise([0, *cuts, rig.count]):
        runs = ((first, end - first),)
        launch(slice(first, end), rig.but(runs=runs).batch(runs))


CUTS = [], [1, 2, 3, 50, 51, 117]


@pytest.mark.parametrize("backend", NATIVE)
def test_on_a_cpu_no_bit_of_a_window_depends_on_the_steps(backend):
    rig = rig_for(backend, replace(PLAIN, runs=((0, 200),), padding=0))
    kv, queries, softmax = replace(rig.cache(), window=30), rig.queries(), Softmax(rig.floats(2), 3.0)

    def attended(cuts):
        out = torch.empty(queries.shape)
        in_steps(
            rig, cuts, lambda rows, batch: rig.kernels.attend(out[rows], queries[rows], kv, batch, 1, None, softmax)
        )
        return out

    assert torch.equal(*map(attended, CUTS))


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("backend", NATIVE)
def test_a_recurrence_does_not_depend_on_its_batch(backend, delta):
    rig = rig_for(backend, replace(PLAIN, runs=((0, 200),), padding=0))
    x, weight, gates = rig.buffer(3 * 70), rig.floats(4, 3 * 70), rig.buffer(2, 1)
    recurrence = Recurrence(torch.tensor([-0.05]), rig.floats(1))

    def run(cuts):
        conv, state, out = torch.zeros(1, 3, 3 * 70), torch.zeros(1, 1, 70, 70), torch.empty(200, 1, 70)

        def launch(rows, batch):
            mixed = torch.empty_like(x[rows])
            paged = PagedState(conv, state, rig.ints([0]), rig.ints([-1] * (len(mixed) - 1) + [0]))
            rig.kernels.convolve(mixed, x[rows], weight, None, paged, batch)
            signals = Signals(*mixed.view(-1, 3, 1, 70).unbind(1), gates[rows, 0], gates[rows, 1] if delta else None)
            rig.kernels.recur(out[rows], signals, recurrence, paged, batch, None)

        in_steps(rig, cuts, launch)
        return torch.cat([out.flatten(), state.flatten()])

    assert torch.equal(*map(run, CUTS))
