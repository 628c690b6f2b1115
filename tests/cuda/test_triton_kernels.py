"""The paths that only the GPU kernels have: split contexts, rows spread over blocks, and rows taken in turns."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from backends import open_backend
from spillgate.engine.startup.backends import run_check
from spillgate.kernels.checks import Rig, slot_header
from spillgate.kernels.formats import QUANTIZED
from spillgate.kernels.interface import UnavailableError
from spillgate.kernels.philox import as_uniform, keyed_bits
from spillgate.kernels.reference import ReferenceKernels
from spillgate.kernels.reference.sampling import gumbel_noise
from spillgate.kernels.shapes import Shapes
from spillgate.kernels.slots import SCORE, SCORE_WORDS
from spillgate.kernels.types import PagedKV, Rotary, Rows

pytest.importorskip("triton")

import triton
import triton.language as tl

from spillgate.kernels.cuda import attention, fields, noise, sampling, triton_backend

SHAPES = Shapes(
    dtype=torch.float32, inputs=64, outputs=64, heads=3, kv_heads=1, head_size=32, vocab_size=9001, page_size=16
)


@pytest.fixture(params=["triton-cpu", pytest.param("triton-cuda", marks=pytest.mark.gpu)])
def backend(request):
    return open_backend(request.param, SHAPES)


@pytest.mark.parametrize(
    ("processors", "runs"),
    [(20, ((2300, 1), (5, 1))), (20, ((100, 170),)), (2, ((300, 1), (0, 1), (310, 1), (320, 1)))],
    ids=["many-parts", "parts-in-the-future", "most-partials"],
)
def test_split_contexts(backend, processors, runs):
    run_check(
        "attend",
        triton_backend.TritonKernels(1, attention.Card(processors, 90)),
        backend[1],
        replace(SHAPES, runs=runs),
    )


def test_eight_bits_are_read_on_a_card_with_no_such_type(backend):
    kernels = triton_backend.TritonKernels(1, attention.Card(4, 80))
    run_check("attend", kernels, backend[1], replace(SHAPES, kv_format=QUANTIZED["k8v4"], runs=((30, 2),)))


def test_attention_reaches_far_pages_and_ignores_what_follows_a_context(backend):
    """The last page is more than 2**31 elements into the pool. On the CPU, memory that is not touched costs nothing."""
    kernels, device = backend
    shapes = replace(SHAPES, dtype=torch.float16, runs=((0, 3),), padding=0)
    rig = Rig(kernels, shapes, shapes.dtype, device.torch_device, None)
    stride = 2**29 + 1024
    pool = (
        device.allocate(2 * (4 * stride + 1024))
        .view(shapes.dtype)
        .as_strided((5, 2, 1, 16, 32), (stride, 512, 512, 32, 1))
    )
    pool[4] = torch.nan
    kv, batch = PagedKV(pool[:, 0], pool[:, 1], rig.ints([0, 1, 0]), rig.ints([4])), rig.batch(shapes.runs)
    qkv, got, wanted = rig.buffer(5, 32), rig.buffer(3, 32), rig.buffer(3, 32)
    kernels.rope_and_cache(qkv, None, None, Rotary(rig.floats(16, dtype=torch.float32), 1), kv, batch)
    assert torch.equal(kv.values[4, 0, :3], qkv[:, 4])
    for each, out in (kernels, got), (ReferenceKernels(), wanted):
        each.attend(out, qkv[:, :3], kv, batch, 0.2, rig.scratch(kernels.attention_scratch(3, 3, 32)))
    torch.testing.assert_close(got, wanted, atol=3e-3, rtol=3e-3)


def test_sampling_and_scoring_agree_with_the_reference_across_blocks_and_turns(backend, monkeypatch):
    monkeypatch.setattr(sampling, "_ROWS_AT_ONCE", 5)
    kernels, device = backend
    random, vocab = np.random.default_rng(1), SHAPES.vocab_size
    filters = [
        {"temperature": 0},
        {},
        {"top_k": 40, "top_p": 0.5},
        {"top_k": 700},  # more than there are groups
        {"top_k": vocab + 1, "top_p": 0.9},
        {"top_p": 0.02},  # many tries
        {"min_p": 0.05, "top_k": 3000},
        {"min_p": 0.001, "top_p": 0.3},
    ]
    history = random.integers(vocab, size=1300)
    extras = {
        "prompt_length": 200,
        "repetition_penalty": 1.4,
        "frequency_penalty": -3,
        "bias_count": 300,
        "bias_tokens": random.permutation(vocab)[:300].tolist(),
        "bias_values": [4.0] * 300,
        "mark_width": 3,
        "mark_history": 2000,
        "mark_share": 0.5,
        "mark_keys": [5, 6, 7, 8],
    }
    headers = [
        slot_header(
            **each | more, seed_low=row, seed_high=2**32 - 1, logprobs=[-1, 3, 0][row % 3], reports_kept=row % 2 == turn
        )
        for turn, more in enumerate([{}, extras])
        for row, each in enumerate(filters)
    ]
    logits = torch.from_numpy(random.standard_normal((len(headers), vocab)) * 2).bfloat16()  # with many ties
    logits[1, :4096] = -torch.inf
    logits[2] -= 30
    rig = Rig(kernels, SHAPES, torch.bfloat16, device.torch_device, None)
    rows = Rows(rig.ints([len(headers)]), rig.ints(range(len(headers))), rig.ints([len(history) - 1] * len(headers)))
    results = []
    for each in kernels, ReferenceKernels():
        table = rig.ints([[*header, *history, 0] for header in headers])
        tokens, scores = rig.ints([0] * len(headers)), rig.ints(np.zeros((len(headers), SCORE_WORDS)))
        shared = logits.to(rig.device), table, rows, rig.scratch(kernels.sampling_scratch(*logits.shape))
        kept = rig.ints(np.full((len(headers), -(-vocab // 32)), 7))
        each.sample(tokens, kept, *shared)
        each.score(scores, *shared)
        results.append(((tokens.tolist(), kept.tolist()), scores.cpu().numpy().view(SCORE)))
    (picks, scores), (wanted_picks, wanted_scores) = results
    assert picks == wanted_picks
    for field in SCORE.names:
        np.testing.assert_allclose(scores[field], wanted_scores[field], atol=1e-4, err_msg=field)


@triton.jit
def write_noise(out, slot):
    ids = tl.arange(0, 4096) + 4096 * tl.program_id(0)
    tl.store(out + ids, noise.gumbel(noise.find_source(slot, tl.load(slot + fields.BAN_BEFORE)), ids))


def test_the_noise_is_the_references_even_in_its_tail(backend):
    device = backend[1].torch_device
    header = slot_header(seed_low=2**32 - 5, seed_high=2**31 + 7, ban_before=77)
    out = torch.empty(40 * 4096, device=device)
    write_noise[(40,)](out, torch.from_numpy(header).to(device))
    torch.testing.assert_close(out.cpu(), gumbel_noise(2**32 - 5, 2**31 + 7, 77, len(out)), atol=1e-5, rtol=0)


def test_the_watermarks_noise_is_the_references_even_in_its_tail(backend):
    device, context = backend[1].torch_device, [9, 150000, 0, 4, 4]
    header = slot_header(mark_width=5, mark_keys=[2**32 - 1, 2**31], ban_before=5)
    out = torch.empty(10 * 4096, device=device)
    write_noise[(10,)](out, torch.tensor([*header, *context], dtype=torch.int32).to(device))
    uniform = torch.from_numpy(as_uniform(keyed_bits(2**63 + 2**32 - 1, context, np.arange(len(out)))))
    torch.testing.assert_close(out.cpu(), -(-uniform.log()).log(), atol=1e-5, rtol=0)


def test_the_cpu_is_refused_unless_triton_is_interpreted(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(UnavailableError, match="TRITON_INTERPRET"):
        triton_backend.load(torch.device("cpu"), SHAPES)
