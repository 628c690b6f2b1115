"""The watermark, from its settings through generation to detection."""

import math
import random
import traceback

import pytest
import torch

from heads import METHODS
from spillgate.engine import EngineConfig, SamplingParams, StartupError
from spillgate.engine.watermark.config import Watermark, parse_watermark_config
from spillgate.engine.watermark.detection import Detection, detect, gamma_tail
from tiny import random_prompt

KEY = 12345678901234567890
MARKS = {"single": {"key": KEY}, "dual": {"key": KEY, "algorithm": "dual_key_gumbel", "alpha": 0.4, "context_width": 2}}
PROMPTS = [random_prompt(seed, 9) for seed in range(4)]


def replies(engine, prompts=PROMPTS, **sampling):
    return engine.generate(prompts, SamplingParams(**{"max_tokens": 60, "ignore_eos": True, "seed": 1} | sampling))


@pytest.mark.parametrize("mark", MARKS.values(), ids=MARKS)
def test_sampled_text_is_marked_for_its_key_alone(start, mark):
    for reply in replies(start(watermark_config=mark)):
        assert detect(Watermark(**mark), reply).p_value < 1e-9
        assert detect(Watermark(**mark | {"key": KEY + 1}), reply).p_value > 1e-3


def test_opting_out_and_greedy_give_the_plain_text_unless_the_mark_is_enforced(start):
    plain, marking = start(), start(watermark_config={"key": KEY})
    assert replies(marking, watermarking=False) == replies(plain) != replies(marking)
    assert replies(marking, temperature=0) == replies(plain, temperature=0)
    assert replies(start(watermark_config={"key": KEY, "enforce": True}), watermarking=False) == replies(marking)


@pytest.mark.parametrize("method", METHODS)
def test_no_proposer_changes_a_token(start, drafters, method):
    """Few tokens are likely, so contexts repeat, also within a draft."""
    settings = drafters.settings(method) | {"watermark_config": MARKS["dual"]}
    prompts, engine = drafters.texts[:4].tolist(), start(**settings, num_gpu_blocks_override=12)
    assert replies(engine, prompts, top_k=3) == replies(
        start(**settings | {"speculative_config": {"method": "none"}}), prompts, top_k=3
    )
    stats = engine.stats()
    assert stats.preemptions and 0 < stats.speculation.accepted_tokens < stats.speculation.draft_tokens


def test_drafts_meet_the_targets_keyed_noise(start, llama):
    itself = {"method": "draft_model", "model": str(llama[0]), "num_speculative_tokens": 4}
    engine = start(watermark_config=MARKS["dual"], speculative_config=itself)
    replies(engine)
    assert engine.stats().speculation.accepted_tokens == engine.stats().speculation.draft_tokens > 0


def test_a_repeated_context_is_left_unmarked_so_that_text_does_not_loop(start):
    def reply(engine, alphabet, **sampling):
        """The prompt holds every context that the reply can have."""
        return replies(engine, [alphabet], logit_bias=dict.fromkeys(alphabet, 100), temperature=2, **sampling)[0]

    def loops(tokens):
        return tokens[-20:-2] == tokens[-18:]

    never, in_replies, everywhere = (
        start(watermark_config={"key": KEY, "context_width": 1, "deduplicate_contexts": scope})
        for scope in ("none", "single_turn", "all")
    )
    assert loops(reply(never, [5, 6])) and not loops(reply(in_replies, [5, 6]))
    alphabet = list(range(5, 15))
    assert reply(everywhere, alphabet) == reply(never, alphabet, watermarking=False) != reply(in_replies, alphabet)


def test_the_score_is_built_from_the_known_answer():
    before, after = (detect(Watermark(key=42), tokens) for tokens in ([1, 2, 3, 4], [1, 2, 3, 4, 5]))
    assert after.score - before.score == pytest.approx(-math.log(1 - ((783373644 >> 8) + 1) / (2**24 + 1)))
    assert (before.num_scored_tokens, after.num_scored_tokens) == (4, 5)


def test_each_context_is_scored_once():
    mark = Watermark(key=1, context_width=2)
    assert detect(mark, [3, 4] * 500) == detect(mark, [3, 4, 3, 4])
    assert detect(mark, []) == Detection(0, 1, 0, False)


@pytest.mark.parametrize("mark", MARKS.values(), ids=MARKS)
def test_p_values_of_unmarked_text_are_uniform(mark):
    text = random.Random(0).choices(range(6), k=100)  # repetitive, which must not pass for a mark
    found = sorted(detect(Watermark(**mark | {"key": key}), text).p_value for key in range(400))
    assert max(abs(p - rank / 400) for rank, p in enumerate(found)) < 0.08  # Kolmogorov's bound at p = 0.01


@pytest.mark.parametrize("shape", [1, 1.22, 7, 243.9, 1e6])
def test_the_gamma_tail(shape):
    for x in [shape + 0.999, shape + 1, *(max(shape + math.sqrt(shape) * z, 0.01) for z in (-5, -1, 0, 2, 20))]:
        wanted = torch.special.gammaincc(*torch.tensor([shape, x], dtype=torch.float64))
        assert gamma_tail(shape, x) == pytest.approx(float(wanted), rel=1e-6, abs=0)


def test_two_keys_are_derived_from_one():
    assert Watermark(key=42, algorithm="dual_key_gumbel").keys == (37150756557148556, 15826636237805488045)


@pytest.mark.parametrize("text", [f"{KEY}\n", f"\ufeff {KEY:#x}\r\n"])
def test_a_key_file(tmp_path, text):
    (tmp_path / "key").write_text(text)
    assert parse_watermark_config({"key_file": str(tmp_path / "key")}).key == KEY


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, "either key or key_file"),
        ({"key": KEY, "key_file": "key"}, "either key or key_file"),
        ({"key": -KEY}, "whole number"),
        ({"key": KEY * 10}, "whole number"),
        ({"key": True}, "whole number"),
        ({"key_file": str(KEY)}, "No such file"),
        ({"key_file": KEY}, "must name a file"),
        ({"key_file": "wordy"}, "whole number"),
        ({"key_file": "binary"}, "UTF-8"),
        ({"key": 1, "alpha": KEY}, "alpha must be a number from 0 to 1"),
        ({"key": 1, "alpha": math.nan}, "alpha must be"),
        ({"key": 1, "context_width": 2.0}, "context_width must be a whole number"),
        ({"key": 1, "algorithm": [KEY]}, "algorithm must be one of"),
        ({"key": 1, "enforce": str(KEY)}, "enforce must be true or false"),
        ({"key": 1, "enforced": True}, "did you mean enforce"),
        ({"key": 1, f"key:{KEY}": 1}, "unknown"),
    ],
)
def test_bad_settings_name_their_cause_and_never_the_key(tmp_path, monkeypatch, given, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wordy").write_text(f"key = {KEY}")
    (tmp_path / "binary").write_bytes(b"%d\xff" % KEY)
    with pytest.raises(StartupError, match=cause) as refusal:
        parse_watermark_config(given)
    assert str(KEY) not in "".join(traceback.format_exception(refusal.value))


def test_no_repr_shows_the_key():
    assert str(KEY) not in repr((Watermark(key=KEY), EngineConfig(model="m", watermark_config={"key": KEY})))


def test_choices_that_begin_alike_part_ways(start):
    """The first token, which takes the seed's noise, can be one of only two."""
    engine = start(watermark_config={"key": KEY, "context_width": 1, "deduplicate_contexts": "none"})
    texts = [tuple(replies(engine, PROMPTS[:1], seed=seed, top_k=2)[0]) for seed in range(12)]
    assert len({text[0] for text in texts}) <= 2 and len(set(texts)) == 12
