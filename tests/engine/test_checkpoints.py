"""Published quantized layouts, against what their own libraries decode (see published/write.py)."""

import json
import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from pressure import PRESSED, assert_right_under_pressure
from spillgate.engine import EngineConfig, Request, SamplingParams, StartupError
from spillgate.engine.checkpoints import hub, tensor_files, unpacking
from spillgate.engine.checkpoints.checkpoint import RandomCheckpoint, SafetensorsCheckpoint
from spillgate.engine.checkpoints.schemes import read_scheme
from spillgate.engine.startup.loading import open_checkpoint
from spillgate.kernels import quantized
from spillgate.kernels.blocks import MXFP4, MXFP8, NVFP4
from spillgate.kernels.quantized import Quantized
from tiny import logprobs_of, prompt_scores, random_prompt, run, save_tiny_model

PUBLISHED = Path(__file__).parent / "published"
CONFIGS = {name: each["quantization_config"] for name, each in hub.read_json(PUBLISHED / "layouts.json").items()}
SHAPE = (32, 96)
TOLERANCE = 0.05  # of a logprob, for rounded activations and FP8 rounded to int8. Misread zero points gave 0.7
MODULE = "model.layers.0.mlp.up_proj"

# The layouts whose codes a packed form keeps, and its bits. All others come as floats, for 8 bits.
KEPT = {
    **dict.fromkeys(["awq", "gptq-4-sym", "gptq-4-short-last-group", "gptq-v1-4-asym", "gptq-v2-4-asym"], 4),
    **dict.fromkeys(["ct-packed-4-group", "ct-packed-4-group-asym", "ct-int-4-group"], 4),
    **dict.fromkeys(["gptq-8-sym-channel", "gptq-v2-8-sym", "ct-packed-8-channel", "ct-int-8-channel"], 8),
    **dict.fromkeys(["fp8-block", "fp8-block-ue8m0", "fp8-tensor", "ct-float-tensor", "ct-float-channel"], 8),
    **dict.fromkeys(["ct-float-ragged-block", "modelopt-fp8-block"], 8),
    **dict.fromkeys(["gptq-4-act-order", "ct-packed-4-act-order"], 4),
}
FORMS = {layout: form for form in (NVFP4, MXFP4, MXFP8) for layout in CONFIGS if layout.endswith(form.name)}


def written(layout):
    """The module's tensors, and its writer's own dequantized weight."""
    everything = load_file(PUBLISHED / "layouts.safetensors")
    tensors = {name.partition("/")[2]: each for name, each in everything.items() if name.startswith(f"{layout}/")}
    answer = tensors.pop("answer").float()
    return tensors, answer


@pytest.fixture
def stored(tmp_path):
    def stored(config, tensors):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors"
        save_file({f"{MODULE}.{kind}": each.contiguous() for kind, each in tensors.items() if each is not None}, path)
        return SafetensorsCheckpoint([path], read_scheme(config))

    return stored


def assert_decodes(checkpoint, answer, rtol=2**-10):
    # The answer was rounded to float16, at most twice.
    torch.testing.assert_close(checkpoint.read(f"{MODULE}.weight", SHAPE), answer, rtol=rtol, atol=1e-7)


@pytest.mark.parametrize("layout", CONFIGS)
def test_each_layout_decodes_as_in_its_own_library(layout, stored, caplog, monkeypatch):
    for module in unpacking, quantized:
        monkeypatch.setattr(module, "SLAB", 500)
    tensors, answer = written(layout)
    assert answer.std() > 0.05
    checkpoint = stored(CONFIGS[layout], tensors)
    dummy = RandomCheckpoint(0, torch.device("cpu"), read_scheme(CONFIGS[layout]))
    assert f"{MODULE}.weight" in checkpoint
    assert checkpoint.stored_bits(MODULE) == dummy.stored_bits(MODULE) == (KEPT | FORMS).get(layout, 8)
    assert_decodes(checkpoint, answer, 2**-7 if layout == "ct-nvfp4" else 2**-10)  # that library decodes in bfloat16

    matrix, made_up = checkpoint.read_matrix(MODULE, SHAPE), dummy.read_matrix(MODULE, SHAPE)
    assert isinstance(matrix, Quantized) == isinstance(made_up, Quantized) == (layout in KEPT)
    if layout in KEPT:
        assert made_up.form == matrix.form and matrix.form.reordered == layout.endswith("act-order")
        assert (matrix.bits, matrix.codes.dtype, matrix.zeros.dtype) == (KEPT[layout], torch.uint8, torch.uint8)
        assert int(matrix.codes.max()) < 2**matrix.bits
        assert SHAPE[1] / matrix.scales.shape[1] % 32 == 0
    if layout in FORMS:
        assert made_up.form == matrix.form == FORMS[layout]
    if layout in KEPT | FORMS:
        matrix = matrix.dequantize()
    assert torch.equal(matrix, checkpoint.read(f"{MODULE}.weight", SHAPE))
    checkpoint.report_unread()
    assert not caplog.records


def mixed_precision(layers):
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def other_spellings():
    """Other writers' ways to store the same numbers: a layout, a config for it, and changes to its tensors."""
    one, fp8 = torch.ones(()), {"quant_method": "fp8", "activation_scheme": "static"}
    unused = {"input_scale": one, "output_scale": one.clone(), "k_scale": one.clone(), "kv_scale": one.clone()}
    yield "ct-float-tensor", fp8, lambda t: {**unused, "weight_scale": t["weight_scale"].reshape(())}
    yield "ct-float-channel", fp8, lambda t: {"weight_scale": t["weight_scale"].flatten()}
    yield "ct-float-channel", {"quant_method": "fbgemm_fp8"}, lambda t: {}
    deepseek = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [24, 64]}
    yield "ct-float-ragged-block", deepseek, lambda t: {"weight_scale": None, "weight_scale_inv": t["weight_scale"]}
    yield "fp8-block-ue8m0", None, lambda t: {"weight_scale_inv": t["weight_scale_inv"].view(torch.uint8)}
    yield "ct-float-tensor", {"quant_method": "modelopt", "quant_algo": "FP8"}, lambda t: unused
    yield "gptq-4-sym", None, lambda t: {"g_idx": None, "bias": torch.zeros(32)}
    yield "gptq-4-sym", CONFIGS["gptq-4-sym"] | {"desc_act": True}, lambda t: {}
    mixed = CONFIGS["gptq-v2-4-asym"] | {"group_size": 128, "dynamic": {r"+:.*\.up_": {"bits": 8, "group_size": 32}}}
    yield "gptq-v2-8-sym", mixed, lambda t: {}
    yield (
        "modelopt-mxfp8",
        {"quant_method": "mxfp8"},
        lambda t: {"weight_scale": None, "weight_scale_inv": t["weight_scale"]},
    )
    yield "modelopt-nvfp4", None, lambda t: {"weight_scale_2": t["weight_scale_2"].expand(32)}
    layers = {"model.language_model.layers.0.mlp": {"quant_algo": "NVFP4"}, "model.layers.0": {"quant_algo": "FP8"}}
    yield "modelopt-nvfp4", mixed_precision(layers | {MODULE: {"quant_algo": "W4A16_NVFP4"}}), lambda t: {}
    yield "modelopt-nvfp4", fp8 | {"quantized_layers": dict(list(layers.items())[:1])}, lambda t: {}
    placeholders = {"weight_g_idx": torch.full((96,), -1), "weight_zero_point": torch.zeros(32, 3, dtype=torch.int8)}
    yield "ct-packed-4-group", None, lambda t: placeholders


@pytest.mark.parametrize(("layout", "config", "change"), list(other_spellings()))
def test_other_spellings_decode_alike(layout, config, change, stored, caplog):
    tensors, answer = written(layout)
    checkpoint = stored(config or CONFIGS[layout], tensors | change(tensors))
    assert_decodes(checkpoint, answer)
    assert checkpoint.stored_bits(MODULE) == (KEPT | FORMS).get(layout, 8)
    checkpoint.report_unread()
    assert not caplog.records


@pytest.mark.parametrize("kind", ["bias", "weight_zero_point", "lora_A"])
def test_a_tensor_that_would_have_changed_the_answer_is_still_reported(kind, stored, caplog):
    checkpoint = stored(CONFIGS["ct-int-8-channel"], written("ct-int-8-channel")[0] | {kind: torch.ones(32)})
    checkpoint.read_matrix(MODULE, SHAPE)
    checkpoint.report_unread()
    assert f"no place for 1 stored tensors, such as {MODULE}.{kind}" in caplog.text


@pytest.mark.parametrize(
    ("layout", "config", "changes", "message"),
    [
        ("awq", {}, {}, "up_proj is stored quantized, but config.json has no quantization_config"),
        ("awq", CONFIGS["gptq-4-sym"], {}, r"qweight has shape \[96, 4\], but config.json calls for \[12, 32\]"),
        ("modelopt-nvfp4", None, {"weight_scale_2": None}, "with no weight_scale_2 or weight_global_scale"),
        ("ct-nvfp4", None, {"weight_global_scale": torch.zeros(1)}, "weight_global_scale is not one finite scale"),
        ("modelopt-nvfp4", None, {"weight_scale": torch.ones(32, 6)}, "not stored as bytes of nvfp4"),
        ("modelopt-mxfp4", CONFIGS["modelopt-nvfp4"], {}, r"weight_scale has shape \[32, 3\], but .* \[32, 6\]"),
        ("awq", None, {"qzeros": None}, "has no tensor .*qzeros"),
        ("awq", None, {"qweight": torch.zeros(96, 4)}, "qweight is stored as torch.float32"),
        ("gptq-4-sym", None, {"g_idx": torch.arange(96)}, "groups that it has no scales for"),
        ("fp8-block", None, {"weight_scale_inv": torch.ones(3, 2)}, r"has shape \[3, 2\], but .* \[2, 3\]"),
        ("fp8-block", None, {"weight_scale_inv": None}, "float8_e4m3fn, with no scales"),
        ("ct-int-8-channel", CONFIGS["ct-float-channel"], {}, "stored as torch.int8, against what config.json says"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(layout, config, changes, message, stored):
    checkpoint = stored(CONFIGS[layout] if config is None else config, written(layout)[0] | changes)
    with pytest.raises(StartupError, match=message):
        checkpoint.read_matrix(MODULE, SHAPE)


def compressed(*groups, **fields):
    config_groups = {f"group_{index}": {"targets": ["Linear"]} | group for index, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": config_groups} | fields


INT4, INT8 = {"weights": {"num_bits": 4, "group_size": 128}}, {"weights": {"strategy": "channel"}}
GPTQ = {"quant_method": "gptq", "bits": 4}
ONLINE_ROTATION = {"config_groups": {"u": {"apply": [{"location": "weight_input"}, {"location": "input"}]}}}
REFUSED = {
    "method bitsandbytes is not supported; these are: awq": {"quant_method": "bitsandbytes"},
    "awq checkpoints with version = gemv": {"quant_method": "awq", "version": "GEMV"},
    "llm-awq": {"quant_method": "awq", "backend": "llm-awq"},
    "bits = 3 are not supported, only 4, 8": GPTQ | {"bits": 3},
    "bits = 2": GPTQ | {"dynamic": {".*down_proj": {"bits": 2}}},
    "checkpoint_format = marlin": GPTQ | {"checkpoint_format": "marlin"},
    "rotation": GPTQ | {"rotation": "hadamard"},
    "pack_dtype = int16": GPTQ | {"pack_dtype": "int16"},
    "expert_dtype = fp6": {"quant_method": "fp8", "expert_dtype": "fp6"},
    "weight_scale_semantics": {"quant_method": "fp8", "weight_scale_semantics": "inverse"},
    "format = mxfp6-pack-quantized": compressed(INT4, format="mxfp6-pack-quantized"),
    "nvfp4 and weights of type = int4": compressed(INT4, format="nvfp4-pack-quantized"),
    "quant_algo = NVFP4_AWQ": mixed_precision({"lm_head": {"quant_algo": "NVFP4_AWQ"}}),
    "nvfp4 and group_size = 64": CONFIGS["modelopt-nvfp4"] | {"group_size": 64},
    "format = dense": compressed(INT4 | {"format": "dense"}),
    "type = int6": compressed({"weights": {"num_bits": 6}}),
    "strategy = tensor_group": compressed({"weights": {"strategy": "tensor_group"}}),
    "sparse-24-bitmask": compressed(INT4, sparsity_config={"format": "sparse-24-bitmask"}),
    "transform location = input": compressed(INT4, transform_config=ONLINE_ROTATION),
    "cannot be read: it lacks 'bits'": {"quant_method": "gptq"},
    "cannot be read: .*not the size of a group": GPTQ | {"group_size": 0},
    "cannot be read: .*unterminated": compressed(INT4, ignore=["re:("]),
    "cannot be read": "int4",
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_decoded_is_refused_by_name_before_any_weights_are_looked_for(message, llama, start, tmp_path):
    config = hub.read_json(llama[0] / "config.json") | {"quantization_config": REFUSED[message]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=message):
        start(tmp_path)


@pytest.mark.parametrize(
    ("config", "bits"),
    [
        (compressed(INT4), [None, 4, 4, None, 4]),
        (compressed(INT4, ignore=["lm_head", "re:.*q_proj"]), [None, None, 4, None, None]),
        (
            compressed(INT4, INT8 | {"targets": ["re:.*up_proj$", "Embedding"]}, ignore=["re:.*gate$"]),
            [8, 4, 8, None, 4],
        ),
        (compressed(kv_cache_scheme={"num_bits": 8}, format="dense"), [None] * 5),
        (GPTQ | {"lm_head": True, "dynamic": {"-:.*attn": {}}}, [None, None, 4, None, 4]),
        ({"quant_method": "awq", "modules_to_not_convert": ["self_attn", "up"]}, [None, None, 4, None, None]),
        ({"quant_method": "fp8", "ignored_layers": [MODULE]}, [None, 8, None, None, None]),
        ({"quant_algo": "NVFP4"}, [None, NVFP4, NVFP4, None, None]),
        ({"quant_algo": "MXFP8", "ignore": ["language_model.model.*_attn*"]}, [None, None, MXFP8, None, MXFP8]),
        (
            mixed_precision({"lm_head": {"quant_algo": "NVFP4"}, "model.layers.0.self_attn": {"quant_algo": "FP8"}}),
            [None, 8, None, None, NVFP4],
        ),
    ],
)
def test_a_config_alone_says_which_modules_are_quantized(config, bits, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    checkpoint = open_checkpoint(tmp_path, EngineConfig(model="any", load_format="dummy"), torch.device("cpu"))
    modules = "model.embed_tokens", "model.layers.0.self_attn.q_proj", MODULE, "model.layers.0.mlp.gate", "lm_head"
    assert list(map(checkpoint.stored_bits, modules)) == bits


def test_embeddings_and_routers_are_not_taken_for_quantized_under_other_names():
    scheme = read_scheme({"quant_method": "modelopt", "quant_algo": "NVFP4"})
    plain = "backbone.embeddings", "model.embed_tokens_per_layer", "model.layers.0.router.proj"
    assert not any(map(scheme.likely_encoding, plain)) and scheme.likely_encoding("backbone.layers.0.mixer.in_proj")


def test_a_file_of_many_tensors_is_not_opened_for_each(tmp_path, monkeypatch):
    save_file({str(index): torch.zeros(25) for index in range(30)}, path := tmp_path / "model.safetensors")
    files, opened, safe_open = tensor_files.TensorFiles([path]), [], tensor_files.safe_open
    monkeypatch.setattr(tensor_files, "_REMAP_AFTER", 999)
    monkeypatch.setattr(tensor_files, "safe_open", lambda *args: opened.append(args) or safe_open(*args))
    for name in files:
        files.read(name)
    assert len(opened) == 3


@pytest.mark.parametrize("layout", ["awq", "gptq-4-act-order", "fp8-block", "ct-int-8-channel"])
def test_a_model_with_quantized_modules_scores_as_transformers_does_with_their_answers(layout, start, tmp_path, caplog):
    model = save_tiny_model(tmp_path, hidden_size=96, intermediate_size=32, num_attention_heads=6)
    weights, (tensors, answer) = load_file(tmp_path / "model.safetensors"), written(layout)
    for module in (f"model.layers.{layer}.mlp.{name}_proj" for layer in (0, 1) for name in ("gate", "up")):
        del weights[f"{module}.weight"]
        weights |= {f"{module}.{kind}": tensor.clone() for kind, tensor in tensors.items()}
        model.get_submodule(module).weight.data = answer
    save_file(weights, tmp_path / "model.safetensors")
    declare(tmp_path, CONFIGS[layout])

    assert_scores_alike(start(tmp_path), model)
    assert "no place" not in caplog.text


def test_fused_modules_each_keep_their_own_format_and_scale(start, tmp_path, caplog):
    """Queries, keys and values are one product here, and so are gate and up."""
    sizes = {"hidden_size": 96, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}
    model, layers = save_tiny_model(tmp_path, **sizes, num_hidden_layers=1), {}
    weights = load_file(tmp_path / "model.safetensors")
    for name, layout, gain in [
        ("self_attn.q_proj", "modelopt-nvfp4", 0.5),
        ("self_attn.k_proj", "modelopt-mxfp8", 1),
        ("mlp.gate_proj", "modelopt-nvfp4", 3),
        ("mlp.up_proj", "modelopt-nvfp4", 1),
    ]:
        (tensors, answer), module = written(layout), f"model.layers.0.{name}"
        tensors |= {"weight_scale_2": tensors["weight_scale_2"] * gain} if gain != 1 else {}
        weights |= {f"{module}.{kind}": tensor.clone() for kind, tensor in tensors.items()}
        model.get_submodule(module).weight.data, layers[module] = answer * gain, CONFIGS[layout]
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": mixed_precision(layers)}))

    engine = start(tmp_path, quantization="modelopt_mixed")
    assert_scores_alike(engine, model)
    assert "no place" not in caplog.text
    assert start(tmp_path, load_format="dummy").info.memory["weights"] == engine.info.memory["weights"]


@pytest.mark.parametrize("layout", ["modelopt-nvfp4", "modelopt-mxfp4", "modelopt-mxfp8"])
def test_a_float_format_is_its_writers_through_hits_preemption_spill_and_drafts(
    start, unchecked, stored, tmp_path, layout
):
    model = save_tiny_model(tmp_path, hidden_size=96, intermediate_size=32, num_attention_heads=2, head_dim=16)
    weights, (tensors, answer) = load_file(tmp_path / "model.safetensors"), written(layout)
    values = stored(CONFIGS[layout], tensors).read_matrix(MODULE, SHAPE).dequantize()
    assert torch.equal(values.half(), answer.half())  # which is all that was kept of the writer's
    modules = [f"model.layers.{layer}.{name}" for layer in range(2) for name in ("self_attn.q_proj", "mlp.up_proj")]
    for module in modules:
        weights |= {f"{module}.{kind}": tensor.clone() for kind, tensor in tensors.items()}
        model.get_submodule(module).weight.data = values
    save_file(weights, tmp_path / "model.safetensors")
    declared = mixed_precision(dict.fromkeys(modules, CONFIGS[layout]))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": declared}))
    backend = "reference" if layout.endswith("nvfp4") else "auto"  # the CPU's integer products round their activations
    engine = start(tmp_path, **PRESSED | {"num_gpu_blocks_override": 26}, attention_backend=backend)
    assert_right_under_pressure(engine, model, 1e-3)


def test_nvfp4_of_a_width_that_cannot_be_packed_is_widened(stored):
    tensors, answer = written("modelopt-nvfp4")
    narrow = tensors | {"weight": tensors["weight"][:, :40], "weight_scale": tensors["weight_scale"][:, :5]}
    weight = stored(CONFIGS["modelopt-nvfp4"], narrow).read_matrix(MODULE, (32, 80))
    torch.testing.assert_close(weight, answer[:, :80], rtol=2**-10, atol=1e-7)


def test_deepseek_runs_in_fp8_blocks_that_its_matrices_do_not_fill(start, tmp_path, caplog):
    save_tiny_model(tmp_path, "deepseek_v3")
    weights, answers = load_file(path := tmp_path / "model.safetensors"), {}
    for name in [name for name in weights if "_proj" in name]:
        (rows, columns), generator = weights[name].shape, torch.Generator().manual_seed(len(answers))
        scales = (torch.rand(-(-rows // 20), -(-columns // 20), generator=generator) + 0.5) / 200
        spread = torch.kron(scales, torch.ones(20, 20))[:rows, :columns]
        weights |= {name: (weights[name] / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        answers[name] = weights[name].float() * spread
    save_file(load_file(path) | answers, path, {"format": "pt"})
    model = deepcopy(AutoModelForCausalLM.from_pretrained(tmp_path))
    save_file(weights, path)
    declare(tmp_path, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [20, 20]})

    assert_scores_alike(start(tmp_path), model)
    assert "no place" not in caplog.text


def declare(folder, quantization_config):
    config = hub.read_json(folder / "config.json") | {"quantization_config": quantization_config}
    (folder / "config.json").write_text(json.dumps(config))


def assert_scores_alike(engine, model):
    prompt = random_prompt(0, 40)
    request = Request(id="a", prompt=prompt, sampling=SamplingParams(max_tokens=1, prompt_logprobs=0))
    scores = torch.tensor([score.logprob for score in run(engine, request)["a", 0][0].prefill.logprobs])
    assert (scores - logprobs_of(model, prompt)[range(len(prompt) - 1), prompt[1:]]).abs().mean() < TOLERANCE


def test_every_fp8_number_is_widened_exactly(stored):
    numbers = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).view(8, 32)
    checkpoint = stored({"quant_method": "fp8"}, {"weight": numbers, "weight_scale": torch.ones(())})
    real = ~numbers.float().isnan()
    assert torch.equal(checkpoint.read_matrix(MODULE, (8, 32)).dequantize()[real], numbers.float()[real])


@pytest.mark.parametrize(("layout", "label"), [("gptq-4-sym", "gptq_v2"), ("gptq-v2-8-sym", "gptq")])
def test_symmetric_zeros_under_the_other_versions_label(layout, label, stored):
    tensors, answer = written(layout)
    mislabelled = stored(CONFIGS[layout] | {"checkpoint_format": label}, tensors)
    assert_decodes(mislabelled, answer)
    assert stored(CONFIGS[layout], tensors).label == "safetensors" != mislabelled.label


def test_fp8_that_only_a_file_beside_the_config_declares(start, llama, tmp_path):
    shutil.copytree(llama[0], folder := tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[f"{name}_scale"] = scale = tensors[name].abs().max() / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for impl in "native", "transformers":
        with pytest.raises(StartupError, match="stored quantized"):
            start(folder, model_impl=impl)

    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    beside = prompt_scores(start(folder), random_prompt(0, 20))
    on_transformers = prompt_scores(start(folder, model_impl="transformers"), random_prompt(0, 20))
    assert (on_transformers - beside).abs().mean() < TOLERANCE
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    with pytest.raises(StartupError, match="W4A8_AWQ are not supported"):
        start(folder)
    config = hub.read_json(folder / "config.json") | {"quantization_config": {"quant_method": "fp8"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(beside, prompt_scores(start(folder), random_prompt(0, 20)))
