"""Families with windows or recurrent layers: in the cache, as they are published, quantized and drafting."""

import inspect
import re
from functools import cache
from pathlib import Path

import pytest
import torch

import published
from layouts import WIDE, as_mxfp4, config_in, mtp_inputs, qwen_with_mtp, step_with_mtp, tensors_in, write
from pressure import FAMILIES_WITH_GROUPS, PRESSED, assert_right_under_pressure, interrupting
from schemes import by_channel, encoded, fp8_by_block, fp8_by_channel, packed
from spillgate.engine import EngineConfig, SamplingParams, StartupError
from spillgate.engine.models.families import FAMILIES
from spillgate.engine.models.spec import NotNativeError, load_spec
from spillgate.engine.scheduler.sequence import Sequence
from spillgate.engine.startup.capacity import Planner, meta_device
from tiny import (
    ask,
    greedy_tokens,
    logprobs_of,
    prompt_errors,
    prompt_scores,
    random_prompt,
    rounding_error,
    save_tiny_model,
    tokens_in,
)

PROMPT = random_prompt(0, 70)
GREEDY = SamplingParams(temperature=0, max_tokens=10, ignore_eos=True)
MTP = {"method": "mtp"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A family's folder, which is not to be changed, and its model."""

    @cache
    def saved(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, save_tiny_model(folder, family, **WIDE)

    return saved


@pytest.mark.parametrize("family", FAMILIES_WITH_GROUPS)
def test_equal_to_transformers_through_hits_preemption_spill_and_drafts(start, saved, family):
    folder, model = saved(family)
    assert_right_under_pressure(start(folder, **PRESSED, model_impl="native"), model, tolerance=1e-4)


@pytest.mark.parametrize("family", ["kimi_k25", "glm4_moe", "glm4_moe_lite", "minimax_m2", "granite"])
def test_so_are_families_with_one_cache_group(start, unchecked, tmp_path, family):
    model = save_tiny_model(tmp_path, family, num_key_value_heads=4)
    if family == "kimi_k25":  # as it is published
        config, tensors = config_in(tmp_path), tensors_in(tmp_path)
        config["architectures"], config["text_config"]["model_type"] = ["KimiK25ForConditionalGeneration"], "kimi_k2"
        write(tmp_path, config, {name.replace("model.blocks", "model.layers"): each for name, each in tensors.items()})
    assert_right_under_pressure(
        start(tmp_path, **PRESSED | {"num_gpu_blocks_override": 26}, model_impl="native"), model, tolerance=1e-4
    )


@pytest.mark.usefixtures("unchecked")
def test_long_rope_changes_its_frequencies_with_each_sequences_own_length(start, tmp_path):
    """Short and long sequences have the same prefix, and some pass the bound as they draft."""
    factors = {"short_factor": [1.0, 1.5] * 4, "long_factor": [3.0, 2.0] * 4, "rope_type": "longrope"}
    model = save_tiny_model(tmp_path, "phi3", rope_parameters=factors, original_max_position_embeddings=60)
    engine = start(tmp_path, **PRESSED | {"num_gpu_blocks_override": 20})
    prompts = [random_prompt(0, 80)[:length] for length in (18, 45, 60, 61, 80, 45)]
    for prompt, outputs in zip(prompts, interrupting(engine, prompts), strict=True):
        reply, scores = tokens_in(outputs), [each.logprob for output in outputs for each in output.logprobs]
        short, long = (logprobs_of(model, (prompt + reply)[:length]) for length in (60, None))
        rows = torch.cat([short, long[60:]])[len(prompt) - 1 : -1]
        assert len(reply) == 40 and (torch.tensor(scores) - rows[range(40), reply]).abs().max() < 1e-4
    stats = engine.stats()
    assert stats.tiers["device"].hit_tokens and stats.speculation.accepted_tokens and stats.kv_usage == 0
    assert engine.info.max_model_len > 60


@pytest.mark.parametrize("family", ["granite", "gemma4_small", "minimax_m2", "glm4_moe"])
def test_pages_that_transformers_modules_stored_are_hits_for_ours(start, tmp_path, always_load, unchecked, family):
    model = save_tiny_model(folder := tmp_path / "model", family)
    disk = {"kv_disk_dir": str(tmp_path), "kv_disk_size": 0.01}
    with start(folder, model_impl="transformers", **disk) as theirs:
        ask(theirs, PROMPT)
    assert ask(start(folder, **disk, model_impl="native"), PROMPT) == (greedy_tokens(model, PROMPT, 6), {"disk": 64})


def test_a_family_whose_pages_were_laid_out_otherwise_still_hits_them(start, saved, tmp_path, always_load, unchecked):
    (folder, model), disk = saved("glm4_moe_lite"), {"kv_disk_dir": str(tmp_path), "kv_disk_size": 0.01}
    with start(folder, model_impl="transformers", **disk) as theirs:
        ask(theirs, PROMPT)
    assert ask(start(folder, **disk), PROMPT) == (greedy_tokens(model, PROMPT, 6), {"disk": 64})
    assert start(folder).info.model_impl == "native"


def test_qwens_experts_load_stacked_too(start, saved, tmp_path, caplog):
    folder, model = saved("qwen3_5_moe")
    stacked = {name.replace("model.", "model.language_model."): each for name, each in model.state_dict().items()}
    assert stacked["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (6, 64, 64)
    assert prompt_errors(start(write(tmp_path, config_in(folder), stacked)), model, PROMPT).max() < 1e-4
    assert "no place" not in caplog.text


@pytest.mark.parametrize("family", ["gemma3_vl", "qwen3_5_vl"])
def test_what_reads_images_is_left_on_disk_without_a_warning(start, saved, family, caplog):
    assert any("vis" in name for name in tensors_in(saved(family)[0]))
    start(saved(family)[0])
    assert "no place" not in caplog.text


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("deepseek_v3", {"model_type": "kimi_k2"}),
        ("qwen2", {"model_type": "mimo", "architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}),
    ],
)
@pytest.mark.usefixtures("unchecked")
def test_a_known_family_under_a_name_that_transformers_lacks(start, saved, tmp_path, family, names):
    """Their makers' code is that family's, and MiMo's MTP layer is no part of its forward pass."""
    folder, model = saved(family)
    write(tmp_path, config_in(folder) | names | {"auto_map": {"AutoConfig": "theirs.Config"}}, tensors_in(folder))
    assert prompt_errors(start(tmp_path), model, PROMPT).max() < 1e-4
    with pytest.raises(StartupError, match="MTP layers"):
        start(write(tmp_path, config_in(tmp_path) | {"num_nextn_predict_layers": 0}), speculative_config=MTP)


def test_granites_experts_load_unstacked_too(start, saved, tmp_path):
    folder, model = saved("granite_hybrid")
    tensors = tensors_in(folder)
    for name in [name for name in tensors if re.search("moe.(in|out)put_linear", name)]:
        layer, modules = name.rsplit(".", 2)[0], ["gate_proj", "up_proj"] if "input" in name else ["down_proj"]
        for expert, weight in enumerate(tensors.pop(name)):
            for module, part in zip(modules, weight.chunk(len(modules)), strict=True):
                tensors[f"{layer}.experts.{expert}.{module}.weight"] = part.clone()
    assert prompt_errors(start(write(tmp_path, config_in(folder), tensors)), model, PROMPT).max() < 1e-4


def test_granites_published_names_for_its_layers(saved, tmp_path):
    config = config_in(saved("granite_hybrid")[0]) | {"layer_types": ["mamba", "mamba", "attention"]}
    assert load_spec(write(tmp_path, config)).recurrence.layers == (0, 1)


def test_mxfp4_experts_stay_as_published(start, saved, tmp_path, caplog):
    config, tensors, model = as_mxfp4(tmp_path)
    engine = start(write(tmp_path, config, tensors), quantization="mxfp4")
    assert engine.info.backend.startswith("cpu-") and "mxfp4" in engine.info.quantization
    assert prompt_errors(engine, model, PROMPT).max() < 1e-4
    assert "no place" not in caplog.text

    weights, count = engine.info.memory["weights"], 3 * 6 * 3 * 64 * 96
    assert 32 - 8 * (start(saved("gpt_oss")[0]).info.memory["weights"] - weights) / count == pytest.approx(4.25, 0.01)
    assert start(tmp_path, load_format="dummy").info.memory["weights"] == weights


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda blocks: blocks[:5], "holds 5 experts"),
        (lambda blocks: blocks[:, :, :2], r"an expert of .*down_proj_blocks has shape \[64, 2, 16\]"),
        (lambda blocks: blocks.half(), "not stored as bytes"),
    ],
)
def test_damaged_mxfp4_is_refused(start, tmp_path, damage, message):
    (config, tensors, _), name = as_mxfp4(tmp_path), "model.layers.1.mlp.experts.down_proj_blocks"
    with pytest.raises(StartupError, match=message):
        start(write(tmp_path, config, tensors | {name: damage(tensors[name])}))


@pytest.mark.parametrize(
    ("family", "encode"),
    [("granite_hybrid", packed), ("step", by_channel), ("qwen3_next", packed), ("nemotron_h", packed)],
)
def test_stacked_and_fused_modules_keep_their_published_codes(start, saved, tmp_path, family, encode):
    folder, model = saved(family)
    quantized, rounded = encoded(folder, tmp_path, encode)
    engine = start(quantized, attention_backend="reference")
    assert int(engine.info.quantization.partition("% int")[0]) > 70
    assert prompt_errors(engine, type(model).from_pretrained(rounded), PROMPT).max() < 1e-4


@pytest.mark.parametrize(
    ("family", "encode"), [("granitemoe", fp8_by_channel), ("step", fp8_by_block), ("qwen3_5_moe", fp8_by_block)]
)
@pytest.mark.usefixtures("unchecked")
def test_stacked_and_fused_fp8_is_decoded_exactly(start, saved, tmp_path, family, encode):
    """It is then rounded to int8, as the plain weights are here."""
    folders = encoded(saved(family)[0], tmp_path, encode)
    assert torch.equal(*(prompt_scores(start(each, quantization="int8"), PROMPT) for each in folders))


@pytest.mark.parametrize(
    ("family", "bits"),
    [
        ("gemma3", 8),
        ("gpt_oss", 4),
        ("step", 8),
        ("granite_hybrid", 4),
        ("qwen3_5_moe", 8),
        ("gemma4_small", 8),
        ("llama4", 8),
        ("mimo_v2", 8),
    ],
)
def test_our_quantization_of_weights_and_kv_costs_what_rounding_does(start, unchecked, saved, family, bits):
    folder, model = saved(family)
    error = prompt_errors(start(folder, quantization=f"int{bits}", kv_cache_dtype="fp8"), model, PROMPT).median()
    assert 0.3 < error / rounding_error(model, PROMPT, bits) < 2


def test_keys_are_not_centered_beside_sinks(start, tmp_path):
    """Keys with a large mean, which would be taken from every logit but the sink's."""
    model = save_tiny_model(tmp_path, "gpt_oss")
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.data *= 15
    model.save_pretrained(tmp_path)
    error = prompt_errors(start(tmp_path, kv_cache_dtype="fp8"), model, PROMPT).median()
    assert error < 1.5 * rounding_error(model, PROMPT)


@pytest.mark.parametrize("save", [step_with_mtp, qwen_with_mtp])
@torch.no_grad()
def test_an_mtp_layer_drafts_what_its_modules_would(start, tmp_path, save, monkeypatch, caplog):
    token_norm, state_norm, projection = own = mtp_inputs()
    target, head, output = save(tmp_path, own)

    def run(model, **inputs):
        """The states that go on, of which Step's have not been normed, and the final ones."""
        entering = []
        with model.norm.register_forward_pre_hook(lambda _, given: entering.extend(given)):
            final = model(**inputs, use_cache=False).last_hidden_state
        return entering[0] if save is step_with_mtp else final, final

    def draft(tokens):
        states, drafts = run(target, input_ids=torch.tensor([tokens[:-1]]))[0], []
        for _ in range(2):
            pair = (target.embed_tokens(torch.tensor([tokens[1:] + drafts])), token_norm), (states, state_norm)
            both = torch.cat([torch.rms_norm(x, [64], 1 + gain, target.norm.eps) for x, gain in pair], -1)
            left, final = run(head, inputs_embeds=both @ projection.T)
            states, drafts = torch.cat([states, left[:, -1:]], 1), [*drafts, int(output(final)[0, -1].argmax())]
        return drafts

    seen, propose = [], Sequence.propose

    def watch(sequence, drafts, longest):
        seen.append((list(sequence.tokens), drafts))
        propose(sequence, drafts, longest)

    monkeypatch.setattr(Sequence, "propose", watch)
    engine = start(tmp_path, **PRESSED | {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}})
    engine.generate([PROMPT], GREEDY)
    whole = [(tokens, drafts) for tokens, drafts in seen if len(drafts) == 2]
    assert len(whole) > 4 and [drafts for _, drafts in whole] == [draft(tokens) for tokens, _ in whole]
    assert "no place" not in caplog.text

    prompts = [PROMPT + random_prompt(seed, 9) for seed in range(4)]
    drafted, plain = (list(map(tokens_in, interrupting(each, prompts))) for each in (engine, start(tmp_path)))
    assert drafted == plain and engine.stats().preemptions


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping 30.0"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "relu"}, "activation relu"),
        ("gpt_oss", {"layer_types": ["chunked_attention"] * 3}, "layer type chunked_attention"),
        ("granite_hybrid", {"time_step_limit": [0.0, 9.0]}, "time_step_limit"),
        ("llama4", {"num_experts_per_tok": 2}, "num_experts_per_tok 2"),
        ("llama4", {"no_rope_layers": [1, 1, 1]}, "RoPE in layers without chunked attention"),
        ("mimo_v2", {"swa_num_key_value_heads": 2}, "swa_num_key_value_heads 2"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "activation silu"),
        ("granite_hybrid", {"layer_types": ["mamba"] * 3}, "no attention layer"),
    ],
)
def test_what_the_decoder_lacks_is_told_apart_from_a_bad_config(saved, tmp_path, family, changes, message):
    with pytest.raises(NotNativeError, match=message):
        load_spec(write(tmp_path, config_in(saved(family)[0]) | changes))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt_oss", {"sliding_window": 0}, "window cannot hold 0 tokens"),
        ("gemma3", {"sliding_window": None}, "window cannot hold None tokens"),
        ("qwen3_5_moe", {"linear_num_key_heads": 3}, "4 recurrent heads cannot share 3"),
    ],
)
def test_a_bad_config_is_blamed(saved, tmp_path, family, changes, message):
    with pytest.raises(StartupError, match=f"config.json does not describe .*{message}") as refusal:
        load_spec(write(tmp_path, config_in(saved(family)[0]) | changes))
    assert not isinstance(refusal.value, NotNativeError)


@pytest.mark.parametrize(("family", "layers"), [("gemma3", "sliding windows"), ("granite_hybrid", "recurrent layers")])
def test_pairs_that_cannot_work_are_refused(start, saved, family, layers):
    folder, _ = saved(family)
    with pytest.raises(StartupError, match=f"--sparse-attention-tokens does not apply: .* has {layers}"):
        start(folder, sparse_attention_tokens=8)
    with pytest.raises(StartupError, match=f"a draft model with {layers}"):
        start(speculative_config={"model": str(folder)})


def planner(folder, device="cpu", **settings):
    return Planner(EngineConfig(model=str(folder), **settings), meta_device(device, 2**40), host_memory=0)


def test_gemma_refuses_float16_where_activations_would_have_it(saved):
    planner(saved("gemma3")[0], dtype="float16")
    with pytest.raises(StartupError, match="overflow float16"):
        planner(saved("gemma3")[0], "cuda", dtype="float16")


@pytest.mark.parametrize(("config", "size"), published.SIZES)
def test_a_published_config_calls_for_the_bytes_of_its_files(tmp_path, config, size):
    """Ours are a few more, as vectors are widened and matrices padded."""
    assert size < planner(write(tmp_path, config()), max_num_seqs=1).plan(1024).weights < 1.002 * size


@pytest.mark.parametrize(
    ("config", "window", "rotated"),
    [(published.gemma_3_27b, 1024, 128), (published.qwen3_next_80b, None, 64), (published.qwen3_5_0_8b, None, 64)],
)
def test_published_configs_that_leave_things_to_defaults(tmp_path, config, window, rotated):
    spec = load_spec(write(tmp_path, config(24)))
    assert (spec.window, spec.attention_kinds[0].rotated) == (window, rotated)
    assert len(spec.attention_groups[0].layers) == (4 if window else 6)


def test_steps_published_config(tmp_path):
    spec = load_spec(write(tmp_path, published.step_3_5_flash()))
    kinds = [(each.window, each.heads, each.kv_heads, each.rotated) for each in spec.attention_kinds]
    assert kinds == [(0, 64, 8, 64), (512, 96, 8, 128)]
    assert (spec.experts.dense_layers, list(spec.experts.activations)) == ({0, 1, 2, 45, 46, 47}, [43, 44])
    assert spec.windows[45].size == 512  # the MTP layer's


def test_the_manuals_example_is_the_real_family():
    root = Path(__file__).parents[2]
    manual = (root / "docs/architecture.md").read_text()
    assert inspect.getsource(FAMILIES["Glm4MoeForCausalLM"]) in manual
    files = "engine/models/families/__init__.py", "tests/support/tiny.py", "tests/engine/test_models.py"
    for line, file in zip(re.findall(r'`("glm4_?moe.*?)`', manual, re.IGNORECASE), files, strict=True):
        assert line in (root / file).read_text()
