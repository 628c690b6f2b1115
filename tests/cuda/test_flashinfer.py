"""Our calls, through FlashInfer's own Python code."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

import paper_flashinfer
from spillgate.kernels.checks import AttentionKind, Rig, Shapes, check
from spillgate.kernels.formats import QUANTIZED
from spillgate.kernels.interface import UnavailableError

pytestmark = pytest.mark.usefixtures("interpreted")

SHAPES = Shapes(
    dtype=torch.bfloat16, inputs=64, outputs=64, heads=4, kv_heads=1, head_size=64, vocab_size=99, page_size=16
)
CPU = torch.device("cpu")


@pytest.fixture
def module(monkeypatch):
    return paper_flashinfer.install(monkeypatch)


@pytest.fixture
def backend(module):
    from spillgate.kernels.cuda import flashinfer_backend

    return flashinfer_backend


def record(kernels, step):
    return kernels.record(step)


def rig_for(backend, shapes):
    kernels = backend.FlashInferKernels(shapes.kv_heads, backend.Card(paper_flashinfer.PROCESSORS, 90))
    return Rig(kernels, shapes, shapes.dtype, CPU, record)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": torch.float16, "heads": 14, "kv_heads": 2, "head_size": 128},
        {"page_size": 1, "runs": ((3, 1), (0, 4))},
        {"runs": ((15, 1), (16, 1), (0, 32))},
    ],
    ids=["mixed", "odd-group", "tiny-pages", "page-edges"],
)
def test_the_page_tables_give_the_reference_result(backend, module, changes):
    shapes = replace(SHAPES, **changes)
    check("attend", rig_for(backend, shapes).kernels, shapes, CPU, record)
    assert [(plan.graph, plan.batch) for plan in module.plans] == [(False, len(shapes.runs))]


@pytest.mark.parametrize(("changes", "plans"), [({}, 1), ({"bounded": True}, 0), ({"sinks": True}, 1)])
def test_it_takes_a_window_and_leaves_the_rest_to_triton(backend, module, changes, plans):
    kind = AttentionKind(heads=4, kv_heads=2, head_size=64, rotated=64, window=20, **changes)
    shapes = replace(SHAPES, attentions=(kind,), runs=((50, 3), (2, 1)))
    check("attend_variants", rig_for(backend, shapes).kernels, shapes, CPU, record)
    assert len(module.plans) == plans


def test_quantized_kv_goes_to_triton(backend, module):
    shapes = replace(SHAPES, kv_format=QUANTIZED["fp8"], runs=((20, 2),))
    check("attend", rig_for(backend, shapes).kernels, shapes, CPU, record)
    assert module.plans == []


def test_a_recording_is_planned_anew_for_another_batch_and_a_long_one_goes_to_triton(backend, module):
    check("replay", rig_for(backend, SHAPES).kernels, SHAPES, CPU, record)
    first, second = module.plans
    assert first.graph and second.graph and first.batch == second.batch
    # The step in flight may still be reading the first plan's pinned memory.
    assert first.staging.data_ptr() != second.staging.data_ptr()
    assert first.tables.data_ptr() != second.tables.data_ptr()
    assert first.staging.nbytes < 2**16


@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(32, 8, 128), (32, 32, 64), (28, 4, 128), (32, 1, 256)])
def test_the_workspaces_hold_a_full_batch_of_decodes(backend, module, heads, kv_heads, head_size):
    runs = ((0, 1),) * 256
    rig = rig_for(
        backend, replace(SHAPES, heads=heads, kv_heads=kv_heads, head_size=head_size, page_size=1, runs=runs, padding=0)
    )
    kv = rig.cache()
    for recorded in True, False:
        rig.prepare_attention(kv, runs, recorded)
    assert [plan.graph for plan in module.plans] == [True, False]


def test_a_dropped_runner_takes_its_wrappers_with_it(backend):
    rig = rig_for(backend, SHAPES)
    kv = rig.cache()
    rig.prepare_attention(kv, SHAPES.runs, recorded=True)
    wrapper = weakref.ref(rig.kernels._planners[kv.page_starts].wrapper)
    del kv
    gc.collect()
    assert wrapper() is None


@pytest.mark.parametrize(
    ("changes", "reason"), [({"dtype": torch.float32}, "float16"), ({"head_size": 80}, "size 80"), ({}, "NVIDIA GPU")]
)
def test_what_it_does_not_cover_is_refused(backend, changes, reason):
    with pytest.raises(UnavailableError, match=reason):
        backend.load(CPU, replace(SHAPES, **changes))
