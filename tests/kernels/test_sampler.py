"""What sampling means, checked on every back end against values worked out by hand."""

import math

import numpy as np
import pytest
import torch

from backends import BACKENDS, NATIVE, open_backend
from spillgate.kernels.checks import Shapes, slot_header
from spillgate.kernels.interface import Rows
from spillgate.kernels.reference.sampling import gumbel_noise
from spillgate.kernels.slots import HEADER_WORDS, NO_TOKEN

SHAPES = Shapes(
    dtype=torch.bfloat16, inputs=64, outputs=64, heads=1, kv_heads=1, head_size=64, vocab_size=8, page_size=16
)
LOGITS = [math.log(p) for p in (0.15, 0.4, 0.05, 0.3, 0.1)]


def draw(backend, logits, history=(0,), seeds=1, **settings):
    """The token that each seed picks after `history`."""
    kernels, device = open_backend(backend, SHAPES)

    def put(values, dtype=torch.int32):
        return torch.tensor(np.array(values)).to(dtype).to(device.torch_device)

    table = put([[*slot_header(seed_low=seed, **settings), *history, -7] for seed in range(seeds)])
    rows = Rows(put([seeds]), put(range(seeds)), put([len(history) - 1] * seeds))
    tokens, scratch = put([0] * seeds), put(np.zeros(kernels.sampling_scratch(seeds, len(logits))), torch.uint8)
    kernels.sample(tokens, put([logits] * seeds, torch.float32), table, rows, scratch)
    assert table[:, HEADER_WORDS + len(history)].tolist() == tokens.clamp(min=0).tolist()
    return tokens.tolist()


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
