"""Latent and sparse attention's kernels against the reference, and the resolvers against a plain model of the LRU."""

import random
from collections import OrderedDict
from dataclasses import replace

import pytest
import torch

from backends import BACKENDS, NATIVE, open_backend
from spillgate.engine.startup.backends import run_check
from spillgate.kernels.checks import SPARSE_CHECKS, MismatchError, Rig, cells
from spillgate.kernels.checks.sparse import needed
from spillgate.kernels.formats import QUANTIZED
from spillgate.kernels.reference.sparse import read_rows
from spillgate.kernels.shapes import Shapes
from spillgate.kernels.types import Indexer, MlaShape

BACKENDS = [each for each in BACKENDS if "flashinfer" not in str(each)]
SUMMARIES = Shapes(
    dtype=torch.bfloat16,
    inputs=1,
    outputs=1,
    heads=5,
    kv_heads=1,
    head_size=64,
    vocab_size=1,
    page_size=16,
    selected=70,
    runs=((0, 1), (150, 2), (68, 3)),
)
INDEXED = replace(
    SUMMARIES,
    dtype=torch.float32,
    head_size=6,
    page_size=2,
    selected=11,
    latent=MlaShape(3, 26, 10, 12, interleaved=True),
    indexer=Indexer(5, 14, interleaved=False),
    runs=((70, 1), (9, 4), (41, 3)),
)
WIDE = replace(INDEXED, dtype=torch.float16, head_size=32, latent=MlaShape(36, 96, 16, 16, False), runs=((70, 2),))
SHAPES = {
    "summaries": SUMMARIES,
    "summaries-k8v4": replace(
        INDEXED, latent=None, indexer=None, heads=4, kv_heads=2, head_size=32, kv_format=QUANTIZED["k8v4"]
    ),
    "indexed": INDEXED,
    "indexed-mxfp8": replace(WIDE, indexer=Indexer(20, 48, interleaved=True), kv_format=QUANTIZED["mxfp8"]),
    "latent": replace(WIDE, selected=0),
    "latent-nvfp4": replace(WIDE, selected=0, kv_format=QUANTIZED["nvfp4"]),
}


@pytest.mark.parametrize(("shapes", "name"), [(key, name) for key in SHAPES for name in needed(SHAPES[key])])
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_kernel(backend, shapes, name):
    kernels, device = open_backend(backend, SHAPES[shapes])
    run_check(name, kernels, device, SHAPES[shapes])


@pytest.mark.parametrize("name", ["score_index", "select"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_context_of_several_blocks(backend, name):
    shapes = replace(INDEXED, selected=1100, runs=((0, 1), (2200, 1)))
    run_check(name, *open_backend(backend, shapes), shapes)


@pytest.mark.parametrize("name", SPARSE_CHECKS)
def test_a_kernel_that_does_nothing_fails_its_check(name):
    shapes = INDEXED if name in needed(INDEXED) else SUMMARIES
    kernels, device = open_backend(NATIVE[0], shapes)
    setattr(kernels, name, lambda *_: None)
    with pytest.raises(MismatchError, match=name):
        run_check(name, kernels, device, shapes)


class Lru:
    """Positions, oldest first."""

    def __init__(self, size):
        self.size, self.held = size, OrderedDict()

    def use(self, wanted):
        """Returns the misses."""
        hits = [position for position in self.held if position in wanted]
        misses = [position for position in dict.fromkeys(wanted) if position not in self.held]
        self.held.update(dict.fromkeys(misses))
        for position in hits:
            self.held.move_to_end(position)
        while len(self.held) > self.size:
            self.held.popitem(last=False)
        return misses


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("backend", BACKENDS)
def test_resolving_follows_a_plain_lru(backend, seed):
    rng = random.Random(seed)
    picks, longest, page_size = rng.randint(3, 7), 1 + seed, rng.choice([2, 4])
    runs = tuple((rng.randint(20, 50), rng.randint(1, longest)) for _ in range(2))
    shapes = replace(INDEXED, selected=picks, page_size=page_size, runs=runs)
    kernels, device = open_backend(backend, shapes)
    rig = Rig(kernels, shapes, torch.float32, device.torch_device, None)
    batch, hot = rig.batch(runs), cells.hot_buffers(rig, longest * picks + rng.randrange(4))
    kv, models, counts = cells.cache(rig, hot.size), [Lru(hot.size) for _ in runs], [0, 0, 0]
    for _ in range(12):
        selection = cells.selection(rig, kv)
        cells.resolve(rig, selection, kv, hot, batch)
        for sequence, model in enumerate(models):
            run = slice(*batch.row_starts[sequence : sequence + 2].tolist())
            positions = selection.positions[run].flatten()
            pages = kv.pages[kv.page_starts[sequence] + positions // page_size]
            misses, away = model.use(positions[pages < 0].tolist()), int((pages < 0).sum())
            counts = [a + b for a, b in zip(counts, [len(pages) - away, away - len(misses), len(misses)], strict=True)]
            assert positions[selection.sources[run].flatten() >= 0].tolist() == misses

            tags, order = hot.state[batch.rows.slots[run.start]].tolist()
            assert [tags[entry + age] - 1 for age, entry in enumerate(order) if tags[entry + age]] == list(model.held)
            homes = torch.where(pages < 0, ~(~pages * page_size + positions % page_size), selection.rows[run].flatten())
            assert (selection.rows[run] >= 0).all()
            assert all(map(torch.equal, read_rows(kv, selection.rows[run].flatten()), read_rows(kv, homes)))
    assert hot.counts.tolist() == counts and all(counts)


@pytest.mark.parametrize("name", ["attend_latent", "attend_selected", "score_summaries", "select"])
@pytest.mark.parametrize("backend", [each for each in BACKENDS if not str(each).startswith("cpu-")])
def test_a_long_context_is_split_while_a_short_one_beside_it_is_not(backend, name):
    latent = MlaShape(20, 32, 16, 16, True) if name == "attend_latent" else None
    sizes = {"inputs": 16, "outputs": 16, "heads": 4, "kv_heads": 2, "head_size": 16, "vocab_size": 9, "page_size": 16}
    runs = ((3, 1), (3300 if name == "select" else 700, 1))
    shapes = Shapes(dtype=torch.float16, **sizes, latent=latent, selected=0 if latent else 300, runs=runs, padding=1)
    run_check(name, *open_backend(backend, shapes), shapes)
