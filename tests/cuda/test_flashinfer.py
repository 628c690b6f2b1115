"""Our calls, through FlashInfer's own Python code."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

import paper_flashinfer
from spillgate.kernels.checks import Rig, check, serving
from spillgate.kernels.checks.rig import tables_of
from spillgate.kernels.formats import QUANTIZED
from spillgate.kernels.interface import UnavailableError
from spillgate.kernels.shapes import AttentionKind, Shapes
from spillgate.kernels.types import Launch, MlaShape

pytestmark = pytest.mark.usefixtures("interpreted")

SHAPES = Shapes(
    dtype=torch.bfloat16, inputs=64, outputs=64, heads=4, kv_heads=1, head_size=64, vocab_size=99, page_size=16
)
LATENT = replace(SHAPES, heads=1, latent=MlaShape(4, 512, 32, 32, False))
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
    kernels = backend.FlashInferKernels(shapes, backend.Card(paper_flashinfer.PROCESSORS, 90))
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
    assert [run for plan in module.plans if not plan.graph for run in plan.runs] == [rows for _, rows in shapes.runs]


@pytest.mark.parametrize(
    ("changes", "plans"), [({}, 1), ({"bounded": True}, 0), ({"sinks": True}, 1), ({"cap": 30}, 1)]
)
def test_it_takes_a_window_and_a_cap_and_leaves_the_rest_to_triton(backend, module, changes, plans):
    kind = AttentionKind(heads=4, kv_heads=2, head_size=64, rotated=64, window=20, **changes)
    shapes = replace(SHAPES, attentions=(kind,), runs=((50, 3), (2, 1)))
    check("attend_variants", rig_for(backend, shapes).kernels, shapes, CPU, record)
    assert len(module.plans) == plans


@pytest.mark.parametrize(("name", "plans"), [("fp8", 2), ("k8v4", 0), ("mxfp8", 0)])
def test_of_the_quantized_formats_it_reads_fp8(backend, module, name, plans):
    shapes = replace(SHAPES, kv_heads=2, kv_format=QUANTIZED[name], runs=((20, 2), (3, 17)))
    check("attend", rig_for(backend, shapes).kernels, shapes, CPU, record)
    assert [plan.backend for plan in module.plans] == ["fa2"] * plans


def test_the_start_up_checks_reach_every_path_with_modules_that_the_image_has(backend, module, monkeypatch):
    from spillgate.kernels.cuda import prebuild

    taken = set()
    for model in SHAPES, replace(SHAPES, head_size=128, kv_format=QUANTIZED["fp8"]), LATENT:
        kernels = rig_for(backend, model).kernels
        for name, shapes in serving.steps(model):
            is_tritons = shapes.latent and shapes.runs[-1][1] <= 16
            if name != "replay" and not is_tritons:  # which is slow to interpret
                check(name, kernels, shapes, CPU, record)
        taken |= kernels.fast_paths.taken
    assert taken == {"FA3", "splitting uneven decodes", "FlashInfer on FP8 KV", "FlashInfer's latent attention"}

    for name in "_gen_batch_prefill_primary_module", "gen_batch_prefill_module":
        monkeypatch.setattr(prebuild, name, lambda *arguments: arguments)
    monkeypatch.setattr(prebuild, "gen_batch_mla_module", lambda *arguments: ("latent", *arguments))
    assert len(module.loaded) == 4 and module.loaded <= set(prebuild.modules(hopper=True))


@pytest.mark.parametrize("interleaved", [False, True])
def test_latent_prompts_go_to_flashinfer_and_decodes_to_triton(backend, module, interleaved):
    model = replace(LATENT, latent=replace(LATENT.latent, interleaved=interleaved))
    for runs in ((5, 1), (20, 18)), ((5, 1), (20, 2)):
        check("attend_latent", rig_for(backend, model).kernels, replace(model, runs=runs), CPU, record)
    assert [plan.runs for plan in module.plans] == [[1, 18]]


@pytest.mark.parametrize(
    ("runs", "launch"),
    [
        (((1000, 1),) * 32 + ((100_000, 1),), Launch.DECODES),
        (((1000, 5),) * 8, Launch.DECODES),
        (((1000, 1), (0, 200)), Launch.RECORDED),
        (((32_000, 200),), Launch.EAGER),
        (((1000, 1), (4096, 2047)), Launch.EAGER),
    ],
)
def test_a_step_is_launched_as_suits_its_attention(backend, runs, launch):
    kernels = rig_for(backend, replace(SHAPES, heads=32, kv_heads=8, head_size=128)).kernels
    assert kernels.launch_for(*tables_of(runs)) is launch


def test_a_recording_is_planned_anew_for_another_batch_and_a_long_one_goes_to_triton(backend, module):
    check("replay", rig_for(backend, SHAPES).kernels, SHAPES, CPU, record)
    first, second = module.plans
    assert first.graph and second.graph and first.batch == second.batch
    # The step in flight may still be reading the first plan's pinned memory.
    assert first.staging.data_ptr() != second.staging.data_ptr()
    assert first.tables.data_ptr() != second.tables.data_ptr()
    assert first.staging.nbytes < 2**16


def test_a_dropped_runner_takes_its_wrappers_with_it(backend):
    rig = rig_for(backend, SHAPES)
    kv = rig.cache()
    rig.prepare_attention(kv, SHAPES.runs, Launch.DECODES)
    wrapper = weakref.ref(rig.kernels._planners[kv.page_starts].parts[0].wrapper)
    del kv
    gc.collect()
    assert wrapper() is None


@pytest.mark.parametrize(
    ("changes", "reason"), [({"dtype": torch.float32}, "float16"), ({"head_size": 80}, "size 80"), ({}, "NVIDIA GPU")]
)
def test_what_it_does_not_cover_is_refused(backend, changes, reason):
    with pytest.raises(UnavailableError, match=reason):
        backend.load(CPU, replace(SHAPES, **changes))
