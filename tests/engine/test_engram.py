"""Engram's hashes are the published ones, its rows are right whatever a step holds, and its tables are never loaded."""

import json
import os
import shutil
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models

from deepseek_v4_parts import FLASH_ENGRAM, save_whole_v41, save_with_tables
from pressure import FAVOURED, PRESSED, SAMPLING, interrupting
from spillgate.engine import StartupError
from spillgate.engine.checkpoints import mapped
from spillgate.engine.devices import machine
from spillgate.engine.models.ngrams import engram_spec, fold_vocabulary
from spillgate.engine.runner.runner import Runner
from tiny import VOCAB, prompt_scores, random_prompt, tokens_in

SHORT = replace(SAMPLING, max_tokens=3)
pytestmark = pytest.mark.usefixtures("unchecked", "always_load")


@pytest.fixture(scope="module")
def v41(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("engram")), save_whole_v41(folder)


@pytest.fixture
def copy(v41, tmp_path):
    return shutil.copytree(v41[0], tmp_path / "model")


def test_the_hashes_have_v41_flashs_constants():
    spec = engram_spec(SimpleNamespace(**FLASH_ENGRAM, num_hidden_layers=40, vocab_size=129280))
    assert (spec.primes.min(), spec.primes.max()) == (16000057, 16000889)
    assert spec.primes.sum((1, 2)).tolist() == FLASH_ENGRAM["engram_num_embeddings"]
    assert spec.multipliers[0].tolist() == [76632096046245, 4839876093313, 35959672319349, 73987337458391]


def test_tokens_fold_by_case_accents_and_spaces_but_parts_of_characters_do_not(tmp_path):
    alike = [["fi", "\ufb01", "▁FÍ\n"], ["▁", "\n\n", "\t▁"], ["a▁b", "A\n\tb"], ["\u0301"], ["\u0300"]]
    alike += [["<0xC3>"], ["<0xC4>"]]
    words = [(word, number) for number, group in enumerate(alike) for word in group]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, (word, _) in enumerate(words)}, "fi"))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert fold_vocabulary(tmp_path / "tokenizer.json").tolist() == [number for _, number in words]


def test_v41_and_its_plain_forward_pass_equal_llama_cpp(start, v41):
    answers = json.loads((Path(__file__).with_name("published") / "deepseek_v41.json").read_text())
    (folder, oracle), prompt, theirs = v41, answers["prompt"], torch.tensor(answers["logprobs"])
    assert (prompt_scores(start(folder), prompt) - theirs).abs().max() < 1e-4
    assert (oracle(prompt)[range(len(theirs)), prompt[1:]] - theirs).abs().max() < 1e-4


@pytest.mark.parametrize("drafts", [False, True])
def test_rows_are_right_through_chunks_hits_preemption_overlap_and_drafts(start, v41, monkeypatch, drafts):
    (folder, oracle), in_flight, launch = v41, set(), Runner.launch
    monkeypatch.setattr(Runner, "launch", lambda self, step: (launch(self, step), in_flight.add(self.steps_in_flight)))
    settings = PRESSED | {"block_size": 2, "max_num_batched_tokens": 13, "num_gpu_blocks_override": 48}
    engine = start(folder, **settings | ({} if drafts else {"speculative_config": {"method": "none"}}))
    bias = torch.tensor([FAVOURED.get(token, 0.0) for token in range(VOCAB)])
    prompts = [[9], *(random_prompt(0, 31 + seed) + random_prompt(seed, seed) for seed in range(1, 5))]
    for prompt, outputs in zip(prompts, interrupting(engine, prompts), strict=True):
        reply, scores = tokens_in(outputs), [each.logprob for output in outputs for each in output.logprobs]
        right = oracle(prompt + reply[:-1])[len(prompt) - 1 :]
        assert reply == (right + bias).argmax(1).tolist()
        assert (torch.tensor(scores) - right[range(len(reply)), reply]).abs().max() < 1e-4
    stats = engine.stats()
    assert stats.preemptions and stats.prefix_hit_tokens and 2 in in_flight
    assert not drafts or 0 < stats.speculation.accepted_tokens < stats.speculation.draft_tokens


def test_tables_of_200_gb_take_no_memory_and_are_not_read(start, tmp_path, monkeypatch):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    small = start(save_with_tables(tmp_path / "small", 50, [2**13] * 2), enforce_eager=True)
    huge, before = save_with_tables(tmp_path / "huge", 16_000_000, FLASH_ENGRAM["engram_num_embeddings"]), resident()
    assert (huge / "model.safetensors").stat().st_size > 200e9
    engine = start(huge, enforce_eager=True)
    assert engine.info.memory == small.info.memory
    assert engine.generate([random_prompt(0, 12)], SHORT) == small.generate([random_prompt(0, 12)], SHORT)
    assert resident() - before < 2**28
    monkeypatch.setattr(machine, "available_memory", lambda: 2**36)
    with pytest.raises(StartupError, match="cpu_offload needs 188"):
        start(huge, engram_config={"cpu_offload": True})


def test_cpu_offload_locks_all_of_the_tables(start, v41, monkeypatch, caplog):
    locked = []
    library = SimpleNamespace(mlock=lambda address, size: locked.append(size.value))
    monkeypatch.setattr(mapped, "ctypes", SimpleNamespace(**vars(mapped.ctypes) | {"CDLL": lambda _: library}))
    monkeypatch.setattr(mapped, "_CHUNK", 4096)
    start(v41[0], enforce_eager=True, engram_config={"cpu_offload": True, "use_thp": True})
    for thread in threading.enumerate():
        if thread.name == "spillgate-engram":
            thread.join()
    assert sum(locked) == sum(tensor.numel() for name, tensor in v41[1].tensors.items() if "engram.embed" in name)
    assert "ignored: use_thp" in caplog.text


def test_a_table_may_be_deleted_but_not_written_over(start, copy):
    engine, prompts = start(copy, enforce_eager=True, enable_prefix_caching=False), [random_prompt(0, 9)]
    first = engine.generate(prompts, SHORT)
    with (copy / "model.safetensors").open("r+b") as file:
        shutil.rmtree(copy)
        assert engine.generate(prompts, SHORT) == first
        file.truncate(100)  # reading it now would be a bus error
    with pytest.raises(RuntimeError, match="was written to while it is being served"):
        engine.generate(prompts, SHORT)


def test_stored_pages_are_named_by_the_folding(start, copy, tmp_path):
    def hits():
        with start(copy, enforce_eager=True, kv_disk_dir=str(tmp_path), kv_disk_size=0.1) as engine:
            engine.generate([random_prompt(0, 40)], SHORT)
            return engine.stats().prefix_hit_tokens

    assert (hits(), hits()) == (0, 32)
    path = copy / "tokenizer.json"
    path.write_text(path.read_text().replace('"e7"', '"E8"'))
    assert hits() == 0


@pytest.mark.parametrize(
    ("fields", "settings", "reason"),
    [
        ({"engram_compressed_vocab_size": 99}, {}, "folds to 106 tokens"),
        ({"engram_num_embeddings": [9, 9]}, {}, r"the hashes need \[384, 552\] rows"),
        ({"engram_layer_ids": [1, 7]}, {}, "layers of the model"),
        ({"engram_pad_token_id": -1}, {}, "is not in the vocabulary"),
        ({"engram_head_dim": 32}, {}, r"config.json calls for \[384, 32\]"),
        ({}, {"engram_config": {"cpu_offload": False}}, "never on the device"),
    ],
)
def test_what_does_not_fit_is_refused(start, v41, fields, settings, reason):
    with pytest.raises(StartupError, match=reason):
        start(v41[0], hf_overrides={"text_config": fields}, **settings)


def test_a_table_without_scales_is_refused_unless_it_is_unquantized(start, v41, copy):
    tensors, table, prompt = load_file(v41[0] / "model.safetensors"), "layers.1.engram.embed", random_prompt(0, 12)
    scales = tensors.pop(f"{table}.scale").float().repeat_interleave(32, 1)
    save_file(tensors, copy / "model.safetensors")
    with pytest.raises(StartupError, match=f"no tensor {table}.scale"):
        start(copy)
    widened = (tensors[f"{table}.weight"].float() * scales).bfloat16()
    save_file(tensors | {f"{table}.weight": widened}, copy / "model.safetensors")
    ours = prompt_scores(start(copy, enforce_eager=True), prompt)
    assert (ours - v41[1](prompt)[range(11), prompt[1:]]).abs().max() < 1e-4
