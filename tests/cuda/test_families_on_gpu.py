"""Families with windows or recurrent layers, on a real GPU."""

import pytest
import torch

import published
from deepseek_v4 import save_v4, save_v41
from layouts import WIDE, as_mxfp4, mtp_inputs, qwen_with_mtp, step_with_mtp, write
from on_gpu import TOLERANCES, started
from pressure import FAMILIES_WITH_GROUPS, PRESSED, assert_right_under_pressure
from spillgate.engine import SamplingParams
from spillgate.engine.startup.expert_sizing import ExpertSizing
from tiny import prompt_errors, prompt_scores, random_prompt, rounding_error, save_tiny_model

pytestmark = pytest.mark.gpu

PROMPT = random_prompt(0, 200)
GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
@pytest.mark.parametrize("family", FAMILIES_WITH_GROUPS)
def test_equal_to_transformers_through_hits_preemption_spill_and_drafts(tmp_path, family, eager):
    model = save_tiny_model(tmp_path, family, **WIDE)
    with started(tmp_path, "triton", "float32", enforce_eager=eager, **PRESSED) as engine:
        assert_right_under_pressure(engine, model, TOLERANCES["float32"])


@pytest.mark.parametrize("family", FAMILIES_WITH_GROUPS)
def test_sixteen_bits_with_quantized_weights_and_kv(tmp_path, family):
    """The median, as a rounding can send a token to other experts."""
    model = save_tiny_model(tmp_path, family, **WIDE)
    with started(tmp_path, "triton", "bfloat16", quantization="int8", kv_cache_dtype="fp8") as engine:
        assert prompt_errors(engine, model, PROMPT).median() < 3 * rounding_error(model, PROMPT, bits=8)


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
@pytest.mark.parametrize("save", [save_v4, save_v41])
def test_compressed_attention_equals_its_oracle(tmp_path, save, eager):
    oracle = save(tmp_path)
    with started(tmp_path, "triton", "float32", enforce_eager=eager) as engine:
        (tokens,), scores = engine.generate([PROMPT], GREEDY), prompt_scores(engine, PROMPT)
    expected = oracle(PROMPT + tokens[:-1])
    assert (scores - expected[range(199), PROMPT[1:]]).abs().median() < TOLERANCES["float32"]
    assert tokens == expected[199:].argmax(1).tolist()


@pytest.mark.parametrize("on_host", [40, 9], ids=["pinned", "disk"])
def test_offloaded_experts_give_the_resident_bits(tmp_path, monkeypatch, on_host):
    monkeypatch.setattr(ExpertSizing, "count_on_host", lambda *_: on_host)
    save_tiny_model(tmp_path, "qwen3_moe", **WIDE)
    results = []
    for settings in {}, {"cpu_offload_gb": 1, "expert_disk_dir": str(tmp_path)}:
        with started(tmp_path, "triton", "float32", enforce_eager=on_host < 40, **settings) as engine:
            results.append((prompt_scores(engine, PROMPT).tolist(), engine.generate([PROMPT], GREEDY)))
            assert bool(engine.stats().experts.guessed) == bool(settings)
    assert results[0] == results[1]


def test_mxfp4_experts(tmp_path):
    config, tensors, model = as_mxfp4(tmp_path)
    with started(write(tmp_path, config, tensors), "triton", "float32") as engine:
        assert prompt_errors(engine, model, PROMPT).max() < TOLERANCES["float32"]


@pytest.mark.parametrize("save", [step_with_mtp, qwen_with_mtp])
def test_an_mtp_layer_changes_no_answer(tmp_path, save):
    save(tmp_path, mtp_inputs())
    with started(tmp_path, "triton", "float32") as engine:
        plain = engine.generate([PROMPT], GREEDY)
    drafting = {"method": "mtp", "num_speculative_tokens": 2}
    with started(tmp_path, "triton", "float32", speculative_config=drafting) as engine:
        assert engine.generate([PROMPT], GREEDY) == plain
        assert engine.stats().speculation.draft_tokens


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        (published.gemma_3_1b, 6),
        (published.gemma_3_27b, 6),
        (published.gpt_oss_20b, 2),
        (published.step_3_5_flash, 4),
        (published.granite_4_h_tiny, 6),
        (published.qwen3_next_80b, 4),
        (published.qwen3_5_0_8b, 4),
    ],
)
def test_the_first_layers_of_a_published_model_equal_the_reference(tmp_path, config, layers):
    """With random weights, past the longest window, on the back end that a user would get."""
    folder, prompt, scores = write(tmp_path, config(layers)), random_prompt(0, 1100), []
    settings = {"load_format": "dummy", "max_model_len": 2048, "max_num_batched_tokens": 512}
    for backend in "auto", "reference":
        with started(folder, "triton", "bfloat16", attention_backend=backend, **settings) as engine:
            assert not engine.info.failed_backends
            scores.append(prompt_scores(engine, prompt))
            assert len(engine.generate([prompt], GREEDY)[0]) == GREEDY.max_tokens
    assert torch.isfinite(scores[0]).all()
    assert (scores[0] - scores[1]).abs().median() < 0.1 * scores[1].std()
