"""What only the C++ kernels have: matrix units, 12-bit panels and a team of threads."""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from spillgate.engine.devices import open_device
from spillgate.engine.startup.backends import run_check
from spillgate.kernels.blocks import NVFP4
from spillgate.kernels.checks import Rig
from spillgate.kernels.cpu import backend
from spillgate.kernels.cpu.backend import CpuKernels, instruction_sets, units
from spillgate.kernels.cpu.topology import numa_nodes
from spillgate.kernels.quantized import QuantFormat
from spillgate.kernels.shapes import AttentionKind, Shapes
from spillgate.kernels.types import MlaShape

BEST = instruction_sets()[0]
# Nothing here is a multiple of a vector, a panel or a tile.
SMALL = Shapes(
    dtype=torch.bfloat16, inputs=75, outputs=45, heads=3, kv_heads=1, head_size=20, vocab_size=1, page_size=4
)
LATENT = MlaShape(3, 26, 10, 12, interleaved=True)


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    library, source = tmp_path_factory.mktemp("units") / "units.so", Path(__file__).parents[1] / "support/x86_units.c"
    subprocess.run(["cc", "-O2", "-mfma", "-shared", "-fPIC", source, "-o", library, "-lm"], check=True)
    return ctypes.CDLL(library)


@pytest.fixture(params=["amx", "bf16", "mmla"])
def unit(request):
    """On this CPU if it has the unit, or else emulated."""
    if request.param in units(BEST):
        yield CpuKernels(BEST, request.param)
        return
    if BEST != "avx512" or request.param == "mmla":
        pytest.skip(f"this CPU can neither run {request.param} nor emulate it")
    emulator = request.getfixturevalue("emulator")
    emulator.begin()
    yield CpuKernels(BEST, request.param)
    emulator.end()


def holds(kernels, name, **changes):
    return run_check(name, kernels, open_device("cpu"), replace(SMALL, **changes))


def rig_for(kernels, **changes):
    return Rig(kernels, replace(SMALL, **changes), torch.float32, torch.device("cpu"), None)


def packed(kernels, weight):
    matrix = kernels.take_stack(torch.zeros, 1, *weight.shape, torch.bfloat16)[0]
    kernels.pack(matrix, weight)
    return matrix


def product(kernels, x, matrix):
    out = torch.empty(len(x), matrix.outputs)
    kernels.linear(out, x, matrix, None, torch.tensor([len(x)], dtype=torch.int32))
    return out


def test_products_with_every_tile_height(unit):
    for rows in [*range(1, 19), 31, 32, 33, 49, 200]:
        holds(unit, "linear", weight_bits=(16, 8, 4), runs=((0, rows),))


@pytest.mark.parametrize("compresses", [False, True])
def test_products_of_several_pieces(unit, compresses):
    unit.compresses = compresses
    for rows in 2, 17:
        holds(unit, "linear", inputs=1150, outputs=70, weight_bits=(16, 8, 4), runs=((0, rows),))


def test_experts(unit):
    holds(unit, "grouped_linear", weight_bits=(16, 8, 4), experts=5, picks=2, runs=((0, 60),))


@pytest.mark.parametrize("head_size", [20, 64])
def test_attention(unit, head_size):
    assert holds(unit, "attend", head_size=head_size, runs=((130, 1), (55, 13), (0, 2))) > 1e-4  # so it was rounded


def test_windows_and_sinks(unit):
    kind = AttentionKind(heads=3, kv_heads=1, head_size=20, rotated=6, window=40, sinks=True, cap=30)
    holds(unit, "attend_variants", attentions=(kind,), runs=((130, 1), (55, 13)))


@pytest.mark.parametrize("name", ["linear_heads", "attend_latent"])
def test_latent_attention(unit, name):
    holds(unit, name, heads=1, head_size=6, latent=LATENT, runs=((70, 1), (3, 7)))


def test_a_unit_rounds_its_inputs_to_the_nearest(unit):
    x = torch.randn(3, 40, generator=torch.Generator().manual_seed(0))
    assert torch.equal(product(unit, x, packed(unit, torch.eye(40))), x.bfloat16().float())


def test_no_bit_of_a_product_depends_on_the_batch(unit):
    rig = rig_for(unit, weight_bits=(16, 8, 4), runs=((0, 37),), padding=0)
    for exact, matrix in rig.operands():
        x = rig.buffer(exact.shape[1])
        pieces = [product(unit, rows, matrix) for rows in x.split([1, 2, 9, 25])]
        assert torch.equal(torch.cat(pieces), product(unit, x, matrix))


def test_no_bit_of_attention_depends_on_the_steps(unit):
    rig = rig_for(unit, runs=((0, 70),), padding=0)
    kv, queries = rig.cache(), rig.queries()

    def attended(first, end):
        out, runs = torch.empty(end - first, *queries.shape[1:]), ((first, end - first),)
        unit.attend(out, queries[first:end], kv, rig.but(runs=runs).batch(runs), 1, None)
        return out

    assert torch.equal(torch.cat([attended(25, 26), attended(26, 63), attended(63, 70)]), attended(25, 70))


@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.float32, 16), (torch.float16, 16), (torch.bfloat16, 8), (torch.bfloat16, 4)]
)
def test_other_forms_give_the_same_bits_with_no_unit(unit, dtype, bits):
    rig = rig_for(unit, dtype=dtype, runs=((0, 37),), padding=0)
    x, matrix = rig.buffer(256), rig.matrix(45, 256, form=QuantFormat(bits, 32 * bits // 4) if bits < 16 else None)
    assert torch.equal(product(unit, x, matrix), product(CpuKernels(BEST, ""), x, matrix))


def test_published_forms_beside_a_unit(unit):
    holds(unit, "published", inputs=256, published=(QuantFormat(4, 128, reordered=True), NVFP4), runs=((0, 29),))


def test_the_same_weights_serve_once_a_unit_is_set_aside(unit):
    """The keys' centers are made so, as they name stored pages to the bit."""
    rig = rig_for(unit, padding=0)
    x, matrix = rig.buffer(75), rig.matrix(45, 75)
    plain = product(CpuKernels(BEST, ""), x, matrix)
    assert not torch.equal(product(unit, x, matrix), plain)
    with unit.fast_paths.suspended():
        assert torch.equal(product(unit, x, matrix), plain)
    unit.fast_paths.failed += unit.fast_paths.taken
    assert torch.equal(product(unit, x, matrix), plain)
    assert unit.name == f"cpu-{BEST}"


def awkward_weights(kind):
    weight = torch.randn(96, 1120, generator=torch.Generator().manual_seed(0)) * 0.02
    flat = weight.view(-1)
    if kind == "outliers":
        flat[::997], flat[5::1201], flat[6::1201], flat[7::1499] = 3e4, 0, -0.0, -1e-30
    elif kind == "pruned":
        flat[::2] = 0
    elif kind != "normal":
        weight *= {"tiny": 1e-33, "huge": 1e38}[kind]
    return weight.bfloat16()


@pytest.mark.parametrize("kind", ["normal", "outliers", "pruned", "tiny", "huge"])
@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_twelve_bits_lose_nothing(instruction_set, kind):
    kernels, weight = CpuKernels(instruction_set, ""), awkward_weights(kind)
    kernels.compresses = True
    matrix, ones = packed(kernels, weight), torch.eye(1120)
    assert torch.equal(product(kernels, ones, matrix), weight.T.float())
    if kind != "pruned":
        assert not matrix.data.flatten(1)[:, -matrix.data[0].numel() // 5 :].any()  # the last fifth is never touched


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_twelve_bits_change_no_bit_of_a_product(instruction_set):
    kernels, x = CpuKernels(instruction_set, ""), torch.randn(50, 1120, generator=torch.Generator().manual_seed(1))
    outputs = []
    for kernels.compresses in False, True:
        matrix = packed(kernels, awkward_weights("outliers"))
        outputs += [
            product(kernels, x, matrix),
            torch.cat([product(kernels, rows, matrix) for rows in x.split([1, 4, 8, 37])]),
        ]
    assert all(map(partial(torch.equal, outputs[0]), outputs))


def test_a_plain_panel_is_never_taken_for_a_compressed_one():
    kernels, weight = CpuKernels(BEST, ""), awkward_weights("pruned")
    weight.view(torch.int16)[0, :2] = -1
    out = product(kernels, torch.eye(1120), packed(kernels, weight))
    assert out[:, 0].isnan().all()
    assert torch.equal(out[:, 1:], weight.T[:, 1:].float())


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", ["linear", "grouped_linear", "attend", "replay"])
def test_a_team_of_64(threads, name):
    kernels = CpuKernels(BEST, "")
    threads(64)
    crowd = CpuKernels(BEST, "")
    threads(1)
    sizes = {"outputs": 700, "experts": 5, "picks": 2, "weight_bits": (16, 8, 4)}
    assert holds(crowd, name, **sizes) == holds(kernels, name, **sizes)


def test_nodes_hold_only_the_cpus_that_we_may_use(tmp_path, monkeypatch):
    for node, names in enumerate([["cpu0", "cpu2", "cpulist"], ["cpu1", "cpu3", "cpu11"], ["cpu4"], []]):
        for name in names:
            (tmp_path / f"sys/devices/system/node/node{node}" / name).mkdir(parents=True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 11}, raising=False)
    assert numa_nodes(tmp_path) == [[0, 2], [1, 11]]
    monkeypatch.setenv("OMP_PLACES", "cores")
    assert numa_nodes(tmp_path) == []


@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="needs two CPUs")
def test_workers_stay_on_their_nodes_and_the_caller_is_set_free(threads, monkeypatch):
    allowed = os.sched_getaffinity(0)
    first, second, *_ = sorted(allowed)
    monkeypatch.setattr(backend, "numa_nodes", lambda: [[first], [second]])
    threads(4)

    def seats():
        known = set(Path("/proc/self/task").iterdir())
        packed(CpuKernels(BEST, ""), awkward_weights("normal"))
        workers = sorted(int(task.name) for task in set(Path("/proc/self/task").iterdir()) - known)
        return [os.sched_getaffinity(thread) for thread in (0, *workers)]

    with ThreadPoolExecutor(1) as caller:  # its workers end with it
        assert caller.submit(seats).result() == [allowed, {first}, {second}, {second}]
