"""GGUF files that llama.cpp's tools wrote, against what llama.cpp makes of them (see published/write_gguf.py)."""

import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import tokenizers
import torch
from huggingface_hub import constants

from pressure import PRESSED, interrupting
from spillgate.engine import EngineConfig, StartupError
from spillgate.engine.api import Source
from spillgate.engine.checkpoints import hub
from spillgate.engine.checkpoints.gguf.files import choose
from spillgate.engine.checkpoints.gguf.header import read_header
from spillgate.engine.checkpoints.gguf.tokenizer import Vocabulary
from spillgate.engine.checkpoints.gguf_weights import decoding
from spillgate.engine.checkpoints.gguf_weights.checkpoint import GgufCheckpoint
from spillgate.engine.startup.capacity import MetaCpu, Planner
from spillgate.kernels.blocks import GGUF_FORMATS
from tiny import ask, prompt_scores

FOLDER = Path(__file__).parent / "published" / "gguf"
ANSWERS = json.loads((FOLDER / "answers.json").read_text())
PROMPT, TEXTS, TOKENS = (ANSWERS.pop(name) for name in ("prompt", "texts", "tokens"))
# llama.cpp looks its GELU up in a table of float16s.
TOLERANCES = dict.fromkeys(["gemma3", "gemma4", "gemma4_small"], 0.02)


@pytest.fixture(autouse=True)
def assets(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


def path_of(name):
    return min([*FOLDER.glob(f"{name}.gguf"), *FOLDER.glob(f"{name}-0*")])


def header_of(path):
    return read_header([str(path)], lambda name: Path(name).open("rb"))


def errors(engine, name):
    return (prompt_scores(engine, PROMPT) - torch.tensor(ANSWERS[name])).abs()


def planned(model, **settings):
    return Planner(EngineConfig(model=str(model), **settings), MetaCpu(2**33), 2**33)


def rewritten(folder, name, settings=None, tensors=None):
    """A copy with other settings and tensors, where None leaves one out."""
    reader, path = gguf.GGUFReader(path_of(name)), folder / "changed.gguf"
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    fields |= settings or {}
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture"))
    for key, value in fields.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, data in ({each.name: each for each in reader.tensors} | (tensors or {})).items():
        if isinstance(data, torch.Tensor):
            writer.add_tensor(key, data.numpy())
        elif data is not None:
            writer.add_tensor(key, data.data, raw_dtype=data.tensor_type)
    for step in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        step()
    return path


@pytest.mark.parametrize("name", ANSWERS)
def test_each_family_scores_as_in_llama_cpp(name, start, unchecked, monkeypatch, caplog):
    monkeypatch.setattr(GgufCheckpoint, "stored_bits", lambda *_: None)  # as floats, no activation is rounded
    assert errors(start(path_of(name), enforce_eager=True), name).max() < TOLERANCES.get(name, 2e-4)
    assert "no place" not in caplog.text


@pytest.mark.parametrize("name", ["types", "llama", "qwen3_5_moe", "gpt_oss"])
def test_codes_are_kept_and_planned_for(name, start, unchecked):
    engine = start(path_of(name), quantization="gguf")
    assert errors(engine, name).median() < 0.1  # for rounded activations
    assert {"types": "Q6_K", "gpt_oss": "mxfp4"}.get(name, "Q4_0") in engine.info.quantization
    weights = planned(path_of(name), dtype="float32").plan(None, "auto").weights
    assert weights == engine.info.memory["weights"] == start(path_of(name), load_format="dummy").info.memory["weights"]


@pytest.mark.parametrize("name", ["types", "llama"])
def test_chunks_hits_preemption_spill_and_drafts_change_no_bit(name, start, unchecked):
    prompts = [(PROMPT * 80)[:75] + PROMPT[seed:][: 6 * seed] for seed in range(1, 6)]
    pressed, plain = start(path_of(name), **PRESSED | {"num_gpu_blocks_override": 26}), start(path_of(name))
    ours, theirs = (
        [[(each.token_ids, each.logprobs) for each in outputs] for outputs in interrupting(engine, prompts * 2)]
        for engine in (pressed, plain)
    )
    assert [[pair for step in reply for pair in zip(*step, strict=True)] for reply in ours] == [
        [pair for step in reply for pair in zip(*step, strict=True)] for reply in theirs
    ]
    stats = pressed.stats()
    assert stats.preemptions and stats.tiers["host"].hit_tokens and stats.speculation.accepted_tokens


def test_each_type_has_the_values_that_the_gguf_package_gives(monkeypatch):
    monkeypatch.setattr(decoding, "_SLAB", 500)
    ours, seen = header_of(path_of("types")).tensors, set()
    for tensor in gguf.GGUFReader(path_of("types")).tensors:
        kind, rows = tensor.tensor_type.name, torch.tensor(tensor.data).view(torch.uint8)
        assert ours[tensor.name] == (kind, tuple(tensor.shape[::-1]), 0, tensor.data_offset, tensor.n_bytes)
        weight = decoding.decode(kind, rows.view(-1, rows.shape[-1]))
        if kind in GGUF_FORMATS:
            assert weight.form == GGUF_FORMATS[kind]
            weight = weight.dequantize()
        assert torch.equal(weight.flatten(), torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).flatten())
        seen.add(kind)
    assert seen > GGUF_FORMATS.keys() | {"IQ3_S", "TQ2_0"}


# llama.cpp only comes near Kimi's own rule, which is the one that we follow.
@pytest.mark.parametrize("rule", [rule for rule in TOKENS if rule != "kimi-k2"])
def test_text_is_cut_as_in_llama_cpp(rule):
    settings = header_of(path_of("sentencepiece" if rule == "sentencepiece" else "bytes")).settings
    vocabulary = Vocabulary(settings | {"tokenizer.ggml.pre": rule})
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(vocabulary.tokenizer()))
    assert [tokenizer.encode(text).ids for text in TEXTS] == TOKENS[rule]
    assert tokenizer.decode(TOKENS[rule][1]) == TEXTS[1]
    assert [tokenizer.id_to_token(token) for token in vocabulary.endings()] == ["</s>", "<|end|>"]


def vocabulary_of(name):
    return {key: value for key, value in header_of(path_of(name)).settings.items() if key.startswith("tokenizer.")}


def test_the_frontend_has_its_tokenizer_and_template_without_torch(tmp_path):
    template = {"tokenizer.chat_template": "{{ bos_token }}[INST] {{ messages[0].content }}"}
    path = rewritten(tmp_path, "qwen3", vocabulary_of("sentencepiece") | template)
    script = f"""
import sys
from spillgate.server.config import ServerConfig
from spillgate.server.text.loading import load_text_tools
tokenizer, template = load_text_tools(ServerConfig(model={str(path)!r}))
assert tokenizer.encode({TEXTS[2]!r}, True) == {TOKENS["sentencepiece"][2]} and "[INST]" in template.source
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-P", "-c", script], check=True)


def test_a_files_sampling_settings_and_endings_are_the_defaults(start, unchecked, tmp_path):
    settings = vocabulary_of("sentencepiece") | {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    defaults = start(rewritten(tmp_path, "qwen3", settings)).info
    assert defaults.sampling_defaults == {"temperature": 0.6, "top_k": 20} and defaults.eos_token_ids == (2, 3)


def test_an_unknown_tokenizer_is_refused_only_where_it_is_needed(tmp_path):
    source = Source(str(rewritten(tmp_path, "qwen3", vocabulary_of("bytes") | {"tokenizer.ggml.pre": "new"})))
    assert hub.read_json(hub.fetch(source, hub.DESCRIPTION_FILES) / "config.json")["model_type"] == "qwen3"
    with pytest.raises(StartupError, match=r"pre-tokenizer new, is not supported; .* --tokenizer"):
        hub.fetch(source, hub.TOKENIZER_FILES)
    with pytest.raises(StartupError, match="pre-tokenizer new"):
        pytest.importorskip("spillgate.server.cli.plan").main([source.name])
    (tmp_path / "tokenizer.json").write_text("{}")
    assert hub.fetch(Source(str(tmp_path), has_weights=False), hub.TOKENIZER_FILES) == tmp_path


REFUSED = {
    "the architecture rwkv7 is not supported; these are: llama": ({"general.architecture": "rwkv7"}, None),
    "only an adapter": ({"general.type": "adapter"}, None),
    "lacks the setting qwen3.block_count": ({"qwen3.block_count": None}, None),
    "too few tensors for 2000000000 layers": ({"qwen3.block_count": 2 * 10**9}, None),
    "its settings are damaged": ({"qwen3.attention.key_length": "wide"}, None),
    "qwen3.attention.causal = False": ({"qwen3.attention.causal": False}, None),
    "rope.scaling.type = new": ({"qwen3.rope.scaling.type": "new", "qwen3.rope.scaling.factor": 2.0}, None),
    "rope_freqs are not those": (None, {"rope_freqs.weight": torch.arange(8.0, 0, -1)}),
    "one of 3 files": ({"split.count": 3}, None),
    "with the tensor blk.0.ffn_up.scale is not": (None, {"blk.0.ffn_up.scale": torch.ones(1)}),
    "has the GGUF type I32": (None, {"output.weight": torch.ones(48, 32, dtype=torch.int32)}),
    "no tensor for model.layers.1.mlp.up_proj": (None, {"blk.1.ffn_up.weight": None}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_not_run_correctly_is_refused_by_name_in_a_plan_too(message, start, unchecked, tmp_path):
    path = rewritten(tmp_path, "qwen3", *REFUSED[message])
    for run in planned, start:
        with pytest.raises(StartupError, match=message):
            run(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: whole[:-1], "missing or truncated"),
        (lambda whole: whole[:500], "header is truncated"),
        (lambda whole: b"", "no GGUF"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda whole: whole[:4] + struct.pack(">I", 3) + whole[8:], "big-endian"),
        (lambda whole: whole[:24] + struct.pack("<Q", 2**62) + whole[32:], "damaged, or larger than 256 MiB"),
    ],
)
def test_a_damaged_file_is_named(damage, message, start, unchecked, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(damage(path_of("qwen3").read_bytes()))
    with pytest.raises(StartupError, match=f"model.gguf.*{message}"):
        start(path)


def test_pages_are_keyed_by_contents_and_not_by_place(start, unchecked, always_load, tmp_path):
    def hits(path):
        with start(path, kv_disk_dir=str(tmp_path / "kv"), kv_offloading_size=0.01, kv_disk_size=0.01) as engine:
            return ask(engine, PROMPT)[1]

    assert hits(path_of("qwen3")) == {}
    copy = shutil.copy(path_of("qwen3"), tmp_path / "sha256-1234")
    assert hits(copy) == {"disk": 32}
    copy.write_bytes(copy.read_bytes()[:-1] + b"\x55")
    assert hits(copy) == {}


LISTING = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m.q8_0.gguf", "m-BF16.gguf", "m-IQ4_XS.gguf"]
LISTING += ["mmproj-F16.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf", "Q6_K/m-Q6_K-00001-of-00002.gguf", "README.md"]


def test_a_quantization_is_found_by_its_name():
    found = {"": 0, "q4_k_m": 0, "UD-Q4_K_M": 1, "Q4_K_XL": 2, "Q8_0": 3, "BF16": 4, "m-IQ4_XS.gguf": 5}
    assert {wanted: choose(LISTING, wanted, "it") for wanted in found} == {w: [LISTING[at]] for w, at in found.items()}
    assert choose(LISTING, "Q6_K", "it") == [LISTING[8], LISTING[7]]
    assert choose(LISTING[3:4], "", "it") == LISTING[3:4]
    for wanted in "F16", "Q4_XS", "Q4_K", "M", "0":
        with pytest.raises(StartupError, match=f"no GGUF for {wanted}; .* m-BF16.gguf, m-IQ4_XS"):
            choose(LISTING, wanted, "it")
