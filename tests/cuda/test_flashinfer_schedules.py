"""What FlashInfer's own C++ scheduler makes of our plans."""

import ctypes
import random
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import paper_flashinfer
from spillgate.kernels.checks.rig import tables_of
from spillgate.kernels.fast_paths import FastPaths
from spillgate.kernels.types import AttentionPlan, Launch, PagedKV

pytestmark = [pytest.mark.usefixtures("interpreted"), pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    data = Path(pytest.importorskip("flashinfer").__file__).parent / "data"
    includes = [f"-I{data / each}" for each in ("include", "cccl/libcudacxx/include", "cccl/cub", "cccl/thrust")]
    source, built = Path(__file__).parents[1] / "support/fa2_scheduler.cu", tmp_path_factory.mktemp("fa2") / "built.so"
    flags = ["-std=c++17", "-w", "-arch=sm_80", "-shared", "-Xcompiler=-fPIC", *includes]
    subprocess.run(["nvcc", *flags, source, "-o", built], check=True)
    library = ctypes.CDLL(str(built))
    library.schedule.argtypes = [ctypes.c_void_p] * 6 + [ctypes.c_size_t] * 2 + [ctypes.c_int] * 10
    library.schedule.restype = ctypes.c_char_p
    return library


@pytest.fixture
def planning(library, monkeypatch):
    """`planning(...)` gives a function from a step's runs to its plans."""
    module = paper_flashinfer.install(monkeypatch)
    from spillgate.kernels.cuda.attention import Card
    from spillgate.kernels.cuda.flashinfer_plans import Planner

    def planning(heads=32, kv_heads=8, head_size=128, page=16, window=0, card=(132, 90)):
        def scheduler(floats, ints, pinned, row_starts, page_starts, _, rows, batch, *rest):
            fields, graph, window_left, split = torch.zeros(15, dtype=torch.int64), rest[3], rest[7], rest[8]
            memory = [each.data_ptr() for each in (fields, floats, ints, pinned, row_starts, page_starts)]
            sizes = card[0], rows, batch, heads, kv_heads, head_size, page, graph, window_left, split
            assert not library.schedule(*memory, floats.nbytes, ints.nbytes, *sizes)
            layout = fields.tolist()
            jobs = int(ints[layout[12] :][: layout[0]].sum()) if graph else layout[0]
            part = int(ints[layout[9] :][:4].view(torch.int32))
            return SimpleNamespace(layout=layout, tile=layout[3], programs=jobs * kv_heads, part=part)

        keys, planners = torch.empty(1, kv_heads, page, head_size, dtype=torch.bfloat16), []
        kv = PagedKV(keys, keys, torch.zeros(1).int(), torch.zeros(1).int(), window=window)

        def step(runs, recording=None):
            row_starts, lengths = tables_of(runs)
            page_starts = np.cumsum([0, *-(-lengths // page)], dtype=np.int32)
            how = (recording, Launch.DECODES) if recording else (int(row_starts[-1]), Launch.EAGER)
            plan = AttentionPlan(*how, heads, 0.1, 0.0, kv, row_starts, page_starts, lengths)
            planners[:] = planners or [Planner(plan, keys.dtype, Card(*card), FastPaths())]
            module.scheduler, module.plans = scheduler, []
            planners[0].prepare(plan)
            return module.plans

        module.pinned.clear()
        return step

    return planning


@pytest.mark.parametrize(("short", "recording"), [(8, 16), (31, 32), (32, 48), (32, None), (255, 256)])
def test_a_long_context_beside_short_ones_is_split_into_fair_shares(planning, short, recording):
    (plan,) = planning()([(999, 1)] * short + [(99_999, 1)], recording)
    assert plan.schedule.part == pytest.approx((1000 * short + 100_000) / 33, rel=0.02)


@pytest.mark.parametrize("context", [1000, 100_000])
def test_a_lone_decode_has_many_programs(planning, context):
    (plan,) = planning()([(context, 1)], 1)
    assert plan.schedule.programs >= min(132, 8 * context // 128)


def test_decodes_and_prompts_each_get_their_own_tile(planning):
    decodes, prompt = planning()([(999, 1)] * 255 + [(32_000, 200)])
    assert (decodes.schedule.tile, prompt.schedule.tile) == (16, 128) and prompt.schedule.programs >= 132
    decodes, prompt = planning()([(3999, 1)] * 100 + [(0, 2048)])
    assert (decodes.schedule.tile, prompt.backend) == (16, "fa3")


@pytest.mark.parametrize("heads", [(32, 8, 128), (28, 4, 128), (9, 3, 64), (16, 2, 256), (40, 40, 64), (71, 1, 64)])
@pytest.mark.parametrize("card", [(132, 90), (58, 89), (14, 87)], ids=str)
def test_any_step_fits_the_workspaces_and_no_recordings_layout_moves(planning, card, heads):
    pick = random.Random(repr((card, heads)))
    step, layouts = planning(*heads, pick.choice([1, 16, 64]), pick.choice([0, 0, 128]), card), {}
    for _ in range(60):
        count, longest = int(2 ** pick.uniform(0, 8)), pick.choice([1, 1, 4, 16, 900])
        rows = sorted(pick.randint(1, longest if at < 3 or longest <= 16 else 1) for at in range(count))
        runs = [(int(2 ** pick.uniform(0, pick.choice([10, 10, 17]))), each) for each in rows]
        recording = next((size for size in (1, 4, 24, 256) if size >= sum(rows) and longest <= 16), None)
        for plan in step(runs, recording if pick.random() < 0.7 else None):
            if plan.graph:
                assert layouts.setdefault(recording, plan.schedule.layout) == plan.schedule.layout
    assert layouts
