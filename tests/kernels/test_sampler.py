"""What sampling means, checked on every back end against values worked out by hand."""

import math

import numpy as np
import pytest
import torch

from backends import BACKENDS, NATIVE, open_backend
from spillgate.kernels.checks import slot_header
from spillgate.kernels.philox import as_uniform, keyed_bits
from spillgate.kernels.reference.sampling import gumbel_noise
from spillgate.kernels.shapes import Shapes
from spillgate.kernels.slots import HEADER_WORDS, NO_TOKEN
from spillgate.kernels.types import Rows

SHAPES = Shapes(
    dtype=torch.bfloat16, inputs=64, outputs=64, heads=1, kv_heads=1, head_size=64, vocab_size=8, page_size=16
)
LOGITS = [math.log(p) for p in (0.15, 0.4, 0.05, 0.3, 0.1)]


def draw(backend, logits, history=(0,), seeds=1, **settings):
    """The token that each seed picks after `history`."""
    return sample(backend, logits, history, seeds, **settings)[0]


def sample(backend, logits, history=(0,), seeds=1, **settings):
    """Those tokens, and the first seed's mask. A mask that is not written has every bit set."""
    kernels, device = open_backend(backend, SHAPES)

    def put(values, dtype=torch.int32):
        return torch.tensor(np.array(values)).to(dtype).to(device.torch_device)

    table = put([[*slot_header(seed_low=seed, **settings), *history, -7] for seed in range(seeds)])
    rows = Rows(put([seeds]), put(range(seeds)), put([len(history) - 1] * seeds))
    tokens, scratch = put([0] * seeds), put(np.zeros(kernels.sampling_scratch(seeds, len(logits))), torch.uint8)
    kept = put(np.full((seeds, -(-len(logits) // 32)), -1))
    kernels.sample(tokens, kept, put([logits] * seeds, torch.float32), table, rows, scratch)
    assert table[:, HEADER_WORDS + len(history)].tolist() == tokens.clamp(min=0).tolist()
    bits = np.unpackbits(kept[0].cpu().numpy().view(np.uint8), bitorder="little")
    return tokens.tolist(), set(bits.nonzero()[0].tolist())


@pytest.fixture(params=["reference", *BACKENDS])
def backend(request):
    return request.param


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_k": 2}, {1, 3}),
        ({"top_p": 0.75}, {0, 1, 3}),
        ({"top_p": 0}, {1}),
        ({"min_p": 0.5}, {1, 3}),
        ({"min_p": 1}, {1}),
        ({"top_k": 2, "top_p": 0.55}, {1}),  # top-p counts only what top-k left
        ({"temperature": 0.5, "min_p": 0.6}, {1}),  # filters see the tempered distribution
    ],
    ids=str,
)
def test_filters_keep_these_tokens(backend, settings, kept):
    assert set(draw(backend, LOGITS, seeds=12, **settings)) == kept
    assert sample(backend, LOGITS, reports_kept=1, **settings)[1] == kept


@pytest.mark.parametrize(
    ("logits", "settings", "kept"),
    [
        ([0, 1, 1], {"temperature": 0}, {1}),
        ([1, 0, 1, -1], {"top_k": 1}, {0, 2}),
        ([1, 0, 1, -1], {"top_p": 0.1}, {0, 2}),
        ([0, -math.inf, -200, 0], {"ban_count": 1, "ban_tokens": [3], "ban_before": 9}, {0, 2}),
        ([0, -math.inf, 1], {"top_k": 3}, {0, 2}),
        ([0] * 31 + [1, 1] + [0] * 32 + [1], {"top_k": 3}, {31, 32, 65}),
        ([0, math.nan], {}, set()),
        ([0, 1], {"reports_kept": 0}, set(range(32))),
    ],
    ids=["greedy", "top-k-tie", "top-p-tie", "ruled-out", "few", "word-edges", "broken", "not-asked"],
)
def test_masks(backend, logits, settings, kept):
    assert sample(backend, logits, **{"reports_kept": 1} | settings)[1] == kept


def test_ties_at_a_cut_are_kept_and_greedy_takes_the_first(backend):
    assert set(draw(backend, [1, 0, 1, -1], seeds=8, top_k=1)) == {0, 2}
    assert draw(backend, [0, 1, 1, -1], temperature=0) == [1]


@pytest.mark.parametrize(
    ("logits", "settings", "token"),
    [
        ([4, 0, 0, 2.1], {"repetition_penalty": 2}, 3),  # the prompt counts
        ([-1, -9, -9, -1.9], {"repetition_penalty": 2}, 3),  # a negative logit is multiplied
        ([0, 4, 0, 1.5], {"repetition_penalty": 2}, 1),  # once, however often the token came
        ([1, 0, 0, 0.5], {"presence_penalty": 2, "frequency_penalty": 2}, 0),  # these two spare the prompt
        ([0, 3, 2.5, 0], {"frequency_penalty": 1}, 2),
        ([0, 3, 2.5, 1.5], {"presence_penalty": 1}, 1),
        ([1, 0, 0, 0], {"bias_count": 1, "bias_tokens": [2, 3], "bias_values": [1.5, 9.0]}, 2),
        ([2, 1, 0, 0], {"ban_count": 1, "ban_tokens": [0, 1], "ban_before": 5}, 1),
        ([2, 1, 0, 0], {"ban_count": 1, "ban_tokens": [0], "ban_before": 4}, 0),
    ],
)
def test_adjustments(backend, logits, settings, token):
    assert draw(backend, logits, history=(0, 1, 1, 2), prompt_length=1, temperature=0, **settings) == [token]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logits", [[0, math.nan, 1], [0, math.inf, 1], [-math.inf] * 3], ids=["nan", "inf", "none"])
def test_broken_logits_give_no_token(backend, logits, temperature):
    assert draw(backend, logits, temperature=temperature) == [NO_TOKEN]


def chi_square(tokens, probabilities):
    expected = np.array(probabilities) * len(tokens)
    return ((np.bincount(tokens, minlength=len(expected)) - expected) ** 2 / expected).sum()


@pytest.mark.parametrize("native", NATIVE)
def test_samples_follow_the_distribution(native):
    tokens = draw(native, LOGITS, seeds=3000)
    assert chi_square(tokens, np.exp(LOGITS)) < 18.5  # p = 0.001 at 4 degrees of freedom
    assert chi_square(tokens, np.exp(LOGITS) + np.array([0.04, -0.04, 0, 0, 0])) > 18.5


def test_noise_is_gumbel_and_unrelated_across_seeds_positions_and_tokens():
    streams = [gumbel_noise(*key, 50_001) for key in [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 0, 1)]]
    noise = torch.stack([stream[:-1] for stream in streams] + [streams[0][1:]])
    assert (noise.corrcoef() - torch.eye(6)).abs().max() < 0.02
    assert float(noise.mean()) == pytest.approx(0.5772, abs=0.01)
    assert float(noise.var()) == pytest.approx(math.pi**2 / 6, abs=0.03)


FIRST_KEY, SECOND_KEY = 37150756557148556, 15826636237805488045
KEYS = {"mark_keys": np.array([FIRST_KEY, SECOND_KEY], "u8").view("u4").tolist()}
FLAT = [0.0] * 1001


def favourite(key, context):
    """Of equally likely tokens, the watermark picks the one with the highest bits."""
    return int(keyed_bits(key, context, np.arange(len(FLAT))).argmax())


def test_the_keyed_function_gives_the_known_answers():
    assert keyed_bits(42, [1, 2, 3, 4], 5) == 783373644
    assert keyed_bits(FIRST_KEY, [1, 2, 3, 4], 5) == 2198308730
    assert keyed_bits(42, [-1, 7, 8, 9, 10, 11], 1000) == 2680399809


def test_one_float32_product_rounds_every_draw_as_the_float64_quotient_does():
    for draws in np.arange(2**24, dtype=np.uint32).reshape(256, -1):
        assert np.array_equal((draws + 1).astype("f4") * np.float32(2**-24 - 2**-48), as_uniform(draws << 8))
    assert as_uniform(np.array(2**32 - 1)) < 1


@pytest.mark.parametrize(("key", "bits"), [(42, 783373644), (FIRST_KEY, 2198308730)])
def test_the_samplers_noise_is_the_known_answer(backend, key, bits):
    """Against token 0, the winner changes just where those bits say that it should."""
    context, token = [1, 2, 3, 4], 5
    own, rival = (-math.log(-math.log(as_uniform(each))) for each in (np.array(bits), keyed_bits(key, context, 0)))
    settings = {"mark_width": len(context), "mark_keys": [key % 2**32, key >> 32]}
    for margin, winner in (1e-5, token), (-1e-5, 0):
        logits = [0, *[-math.inf] * (token - 1), rival - own + margin]
        assert draw(backend, logits, context, **settings) == [winner]


@pytest.mark.parametrize(("width", "filters"), [(1, {}), (3, {"min_p": 0.5}), (4, {"top_p": 0.5}), (6, {})], ids=str)
def test_a_marked_pick_follows_from_the_context_and_not_the_seed(backend, width, filters):
    history = list(range(20, 32))
    tokens = draw(backend, FLAT, history, seeds=2, mark_width=width, mark_history=99, **KEYS, **filters)
    assert tokens == [favourite(FIRST_KEY, history[-width:])] * 2


@pytest.mark.parametrize(
    ("history", "settings", "marked"),
    [
        ([9, 1, 2], {"prompt_length": 1}, True),
        ([9, 1, 2], {"prompt_length": 2}, False),  # too few tokens have been generated
        ([1, 2, 5, 1, 2], {}, False),
        ([1, 2, 5, 1, 2], {"mark_search_from": 1}, True),
        ([1, 2, 5, 1, 2], {"mark_history": 3}, False),
        ([1, 2, 5, 1, 2], {"mark_history": 2}, True),
        ([1, 3, 2, 1, 2], {}, True),
        ([7, 7, 7], {}, False),
        ([7, 7, 7], {"mark_history": 0}, True),
        ([*[0] * 1500, 1, 2, *[0] * 700, 1, 2], {}, False),
    ],
)
def test_only_new_contexts_are_marked(backend, history, settings, marked):
    tokens = draw(backend, FLAT, history, **{"mark_width": 2, "mark_history": 2**31 - 1} | KEYS | settings)
    assert tokens == ([favourite(FIRST_KEY, history[-2:])] if marked else draw("reference", FLAT, history))


def test_a_seeded_coin_picks_the_key(backend):
    settings = {"mark_width": 1, "mark_share": 0.3, **KEYS}
    tokens = draw(backend, FLAT, seeds=8, **settings)
    assert tokens == draw("reference", FLAT, seeds=8, **settings)
    assert set(tokens) == {favourite(FIRST_KEY, [0]), favourite(SECOND_KEY, [0])}


def test_the_second_key_gets_its_share():
    tokens = draw(NATIVE[0], FLAT, seeds=2000, mark_width=1, mark_share=0.3, **KEYS)
    assert tokens.count(favourite(SECOND_KEY, [0])) / 2000 == pytest.approx(0.3, abs=0.035)
